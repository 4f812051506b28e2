//! What a media sends.

use twinlane_memory::{Buffer, Gather, Span, View};

/// One frame: a header, views of the payload, and a tail.
#[derive(Debug)]
pub struct TxItem {
    framing: Buffer,
    header_len: usize,
    payload: Gather,
    placed: bool,
}

impl TxItem {
    /// An item that arrives whole, through [`Receiver::frame`](crate::Receiver::frame).
    ///
    /// `framing` comes from the media's TX memory. Its first `header_len` bytes go before the
    /// payload, and the rest after it.
    #[inline]
    pub fn new(framing: Buffer, header_len: usize, payload: Gather) -> Self {
        Self { header_len: header_len.min(framing.len()), framing, payload, placed: false }
    }

    /// An item whose payload lands where the receiver says, through
    /// [`Receiver::place`](crate::Receiver::place). Only for media with
    /// [`Limits::placement`](crate::Limits::placement).
    #[inline]
    pub fn placed(header: Buffer, payload: Gather) -> Self {
        Self { header_len: header.len(), placed: !payload.is_empty(), framing: header, payload }
    }

    /// The bytes before the payload.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.framing[..self.header_len]
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &Gather {
        &self.payload
    }

    /// The bytes after the payload.
    #[inline]
    pub fn tail(&self) -> &[u8] {
        &self.framing[self.header_len..]
    }

    /// Whether the payload is to be placed.
    #[inline]
    pub fn is_placed(&self) -> bool {
        self.placed
    }

    /// The length of header, payload and tail together.
    #[inline]
    pub fn size(&self) -> usize {
        self.framing.len() + self.payload.len()
    }

    /// The length of what arrives in RX memory: all but a placed payload.
    #[inline]
    pub fn frame_size(&self) -> usize {
        if self.placed { self.framing.len() } else { self.size() }
    }

    /// What arrives in RX memory, in order, with no empty span.
    pub fn frame_spans(&self) -> impl Iterator<Item = Span<'_>> {
        let views = if self.placed { &[] } else { self.payload.views() };
        let spans = [self.header().into()].into_iter().chain(views.iter().map(View::span));
        spans.chain([self.tail().into()]).filter(|span| !span.is_empty())
    }

    /// Copies what arrives in RX memory to the start of `destination`.
    ///
    /// # Panics
    /// If that is shorter than [`frame_size`](Self::frame_size).
    pub fn copy_frame_to(&self, destination: &mut [u8]) {
        self.frame_spans().fold(0, |offset, span| {
            span.copy_to(&mut destination[offset..offset + span.len()]);
            offset + span.len()
        });
    }
}
