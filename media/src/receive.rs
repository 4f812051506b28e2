//! How a media hands over what arrives.

use core::ops::Range;

use twinlane_memory::{Pool, Shared, Span, SpanMut};

/// Takes what a media receives. Any `FnMut(Shared)` is one that discards placed payloads.
pub trait Receiver {
    /// A whole frame, in the media's RX memory, to which it returns when dropped.
    fn frame(&mut self, frame: Shared);

    /// A frame that is still in the media's own hands, as a CAN controller's are, with the RX
    /// memory to copy it to. With none free, it is lost.
    fn borrowed_frame(&mut self, frame: &[u8], memory: &Pool) {
        if let Ok(copy) = memory.copy_of(frame) {
            self.frame(copy.freeze());
        }
    }

    /// More of a placed payload has arrived.
    ///
    /// This is called again for each part, so that the receiver decides anew whether the bytes
    /// may still land. It should take from `body` until that yields nothing: if it returns
    /// earlier, the rest of the payload is discarded.
    fn place(&mut self, header: &[u8], body: &mut dyn Body) {
        let _ = (header, body);
    }

    /// The peer offers to write a placed payload of `len` bytes itself, up to `most` at a time. This
    /// is asked again and again, until the answer is [`Landing::Done`].
    ///
    /// A remote write cannot be filtered. It may land in a window that was given at any time until
    /// [`landed`](Self::landed) is called for it, the epoch ends, or the media's revoker is called.
    fn admit(&mut self, header: &[u8], len: usize, most: usize) -> Landing<'_> {
        let _ = (header, len, most);
        Landing::Staged
    }

    /// The write that was admitted at `part.start` is over. It filled its window, or `part` is empty.
    fn landed(&mut self, header: &[u8], part: Range<usize>) {
        let _ = (header, part);
    }
}

/// Where more of an offered payload goes.
#[derive(Debug)]
pub enum Landing<'a> {
    /// The bytes from this offset on go to this window, which is not empty.
    At(usize, SpanMut<'a>),
    /// Nothing for now.
    Later,
    /// No more of it is wanted.
    Done,
    /// All of it goes to the media's memory, and then through [`Receiver::place`].
    Staged,
}

impl<F: FnMut(Shared)> Receiver for F {
    fn frame(&mut self, frame: Shared) {
        self(frame);
    }
}

/// A payload on its way in.
pub trait Body {
    /// Bytes taken so far.
    fn offset(&self) -> usize;

    /// Bytes left, whether they have arrived or not.
    fn remaining(&self) -> usize;

    /// Lands the next bytes at the start of `window`, and says how many: none, if no more have
    /// arrived yet.
    fn write_to(&mut self, window: SpanMut<'_>) -> usize;

    /// Discards up to `len` bytes, and says how many.
    fn skip(&mut self, len: usize) -> usize;
}

/// A payload that is all in memory, and lands by a copy.
#[derive(Debug)]
pub struct InMemory<'a> {
    bytes: Span<'a>,
    offset: usize,
    copied: usize,
}

impl<'a> InMemory<'a> {
    /// From this size on, a payload would only push other data out of the cache.
    const STREAMED: usize = 256 << 10;

    /// A body of `bytes`.
    pub fn new(bytes: impl Into<Span<'a>>) -> Self {
        Self { bytes: bytes.into(), offset: 0, copied: 0 }
    }

    /// Bytes that were written, rather than skipped.
    pub fn copied(&self) -> usize {
        self.copied
    }
}

impl Body for InMemory<'_> {
    fn offset(&self) -> usize {
        self.offset
    }

    fn remaining(&self) -> usize {
        self.bytes.len() - self.offset
    }

    fn write_to(&mut self, window: SpanMut<'_>) -> usize {
        let len = self.skip(window.len());
        let (to, from) = (window.slice(0..len), self.bytes.slice(self.offset - len..self.offset));
        if len >= Self::STREAMED {
            to.stream_from(from)
        } else {
            to.copy_from(from)
        }
        self.copied += len;
        len
    }

    fn skip(&mut self, len: usize) -> usize {
        let len = len.min(self.remaining());
        self.offset += len;
        len
    }
}
