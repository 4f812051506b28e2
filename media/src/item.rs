//! What a media sends.

use twinlane_memory::{Buffer, Gather, OutOfMemory, Pool, Span, copy_short};

use crate::Instant;

/// Where an item goes, and how urgently. A media with one peer and no priorities ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address on the media, such as an IPv4 multicast group.
    pub destination: u32,
    /// From 0, the most urgent, to 7.
    pub priority: u8,
    /// A media that holds the item gives it up after this.
    pub deadline: Instant,
}

impl Route {
    /// At the nominal priority, with no deadline.
    pub const fn to(destination: u32) -> Self {
        Self { destination, priority: 4, deadline: Instant::NEVER }
    }
}

/// Whole frames, back to back, that a media may only borrow.
#[derive(Clone, Copy, Debug)]
pub struct Frames<'a> {
    /// All of them.
    pub bytes: &'a [u8],
    /// The length of each but the last.
    pub size: usize,
    /// Where they go.
    pub route: Route,
}

/// How one item divides into frames.
///
/// The item's framing holds each frame's header and trailer in turn, and then the tail. The
/// payload and the tail are one run of bytes, of which each frame takes `stride` and the last
/// what is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// How many frames there are.
    pub frames: u16,
    /// The bytes before each frame's share.
    pub header: u16,
    /// The bytes after it.
    pub trailer: u16,
    /// The share of each frame but the last.
    pub stride: u16,
}

impl Run {
    /// Where the tail is in the framing.
    #[inline]
    pub fn tail_start(self) -> usize {
        usize::from(self.frames) * (usize::from(self.header) + usize::from(self.trailer))
    }
}

/// One frame or a run of them: headers, views of the payload, and a tail.
#[derive(Debug)]
pub struct TxItem {
    framing: Buffer,
    payload: Gather,
    payload_len: usize,
    run: Run,
    placed: bool,
    /// Where it goes.
    pub route: Route,
}

impl TxItem {
    /// One frame that arrives whole, through [`Receiver::frame`](crate::Receiver::frame).
    ///
    /// `framing` comes from the media's TX memory. Its first `header_len` bytes go before the
    /// payload, and the rest after it.
    #[inline]
    pub fn new(framing: Buffer, header_len: usize, payload: Gather) -> Self {
        let header = header_len.min(framing.len()).min(u16::MAX.into()) as u16;
        Self::run(framing, Run { frames: 1, header, trailer: 0, stride: 0 }, payload, Route::to(0))
    }

    /// Frames that arrive one by one. Only for media whose [`Limits::run`](crate::Limits::run)
    /// allows as many.
    ///
    /// # Panics
    /// If there is no frame, or the framing or the bytes are too short for all.
    #[inline(always)]
    pub fn run(framing: Buffer, run: Run, payload: Gather, route: Route) -> Self {
        let (payload_len, before_last) =
            (payload.len(), usize::from(run.frames.wrapping_sub(1)) * usize::from(run.stride));
        assert!(run.frames > 0 && run.tail_start() <= framing.len(), "the framing is too short");
        assert!(
            before_last <= payload_len + framing.len() - run.tail_start(),
            "the payload is too short"
        );
        Self { payload_len, framing, payload, run, placed: false, route }
    }

    /// An item whose payload lands where the receiver says, through
    /// [`Receiver::place`](crate::Receiver::place). Only for media with
    /// [`Limits::placement`](crate::Limits::placement).
    #[inline]
    pub fn placed(header: Buffer, payload: Gather) -> Self {
        let (placed, header_len) = (!payload.is_empty(), header.len());
        Self { placed, ..Self::new(header, header_len, payload) }
    }

    /// The same, with what `prefix` gives for each frame's length before that frame.
    #[inline]
    pub fn prefixed<const N: usize>(
        self,
        memory: &Pool,
        mut prefix: impl FnMut(usize) -> [u8; N],
    ) -> Result<Self, OutOfMemory> {
        let (own, run) =
            (self.framing_stride(), Run { header: self.run.header + N as u16, ..self.run });
        let mut framing = memory.buffer(self.framing.len() + self.frames() * N)?;
        let (frames, tail) = framing.split_at_mut(run.tail_start());
        for (frame, bytes) in frames.chunks_exact_mut(N + own).enumerate() {
            bytes[..N].copy_from_slice(&prefix(self.frame_size(frame)));
            bytes[N..].copy_from_slice(&self.framing[frame * own..][..own]);
        }
        tail.copy_from_slice(&self.framing[self.tail_start()..]);
        Ok(Self { framing, run, ..self })
    }

    /// The first frame's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.framing[..self.run.header.into()]
    }

    /// What is before and after the payload, if it is one frame with no trailer.
    pub fn header_and_tail(&self) -> Option<(&[u8], &[u8])> {
        (self.run.frames == 1 && self.run.trailer == 0)
            .then(|| self.framing.split_at(self.run.header.into()))
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &Gather {
        &self.payload
    }

    /// Whether the payload is to be placed.
    #[inline]
    pub fn is_placed(&self) -> bool {
        self.placed
    }

    /// How many frames it is.
    #[inline]
    pub fn frames(&self) -> usize {
        self.run.frames.into()
    }

    /// The length of all frames together, with any placed payload.
    #[inline]
    pub fn size(&self) -> usize {
        self.framing.len() + self.payload_len
    }

    /// The length of one frame, without a placed payload.
    #[inline]
    pub fn frame_size(&self, frame: usize) -> usize {
        self.framing_stride() + self.share(frame).len()
    }

    /// Gives `take` one frame, in order, with no empty span.
    #[inline(always)]
    pub fn frame_spans<'a>(&'a self, frame: usize, mut take: impl FnMut(Span<'a>)) {
        let mut take = |span: Span<'a>| {
            if !span.is_empty() {
                take(span)
            }
        };
        if let Some(parts) = self.simple_frame(frame) {
            return parts.into_iter().for_each(|part| take(part.into()));
        }
        let ((header, trailer), share, carried) =
            (self.framing_of(frame), self.share(frame), self.carried());
        take(header.into());
        self.payload.spans(share.start.min(carried)..share.end.min(carried)).for_each(&mut take);
        take(
            self.framing[self.tail_start()..]
                [share.start.saturating_sub(carried)..share.end.saturating_sub(carried)]
                .into(),
        );
        take(trailer.into());
    }

    /// Copies one frame to the start of `destination`, and returns its length.
    ///
    /// # Panics
    /// If that is too short.
    #[inline(always)]
    pub fn copy_frame(&self, frame: usize, destination: &mut [u8]) -> usize {
        let Some([header, share, trailer]) = self.simple_frame(frame) else {
            return self.gather_frame(frame, destination);
        };
        let (first, rest) = destination.split_at_mut(header.len());
        let (second, rest) = rest.split_at_mut(share.len());
        copy_short(first, header);
        copy_short(second, share);
        copy_short(&mut rest[..trailer.len()], trailer);
        header.len() + share.len() + trailer.len()
    }

    /// Copies all its frames, back to back.
    ///
    /// # Panics
    /// If `destination` is too short.
    #[inline]
    pub fn copy_frames(&self, destination: &mut [u8]) {
        if self.framing_stride() == 0 && self.carried() == 0 {
            return destination[..self.framing.len()].copy_from_slice(&self.framing);
        }
        (0..self.frames()).fold(0, |at, frame| at + self.copy_frame(frame, &mut destination[at..]));
    }

    /// The parts of a frame whose share is all in the tail or in the first view, as most are.
    #[inline(always)]
    fn simple_frame(&self, frame: usize) -> Option<[&[u8]; 3]> {
        let (share, (header, trailer)) = (self.share(frame), self.framing_of(frame));
        let bytes = match self.payload.views().first().filter(|_| !self.placed) {
            Some(view) => view.as_bytes()?,
            None => &self.framing[self.tail_start()..],
        };
        Some([header, bytes.get(share)?, trailer])
    }

    fn gather_frame(&self, frame: usize, destination: &mut [u8]) -> usize {
        let mut len = 0;
        self.frame_spans(frame, |span| {
            span.copy_to(&mut destination[len..len + span.len()]);
            len += span.len();
        });
        len
    }

    #[inline]
    fn framing_stride(&self) -> usize {
        usize::from(self.run.header) + usize::from(self.run.trailer)
    }

    #[inline]
    fn framing_of(&self, frame: usize) -> (&[u8], &[u8]) {
        self.framing[frame * self.framing_stride()..][..self.framing_stride()]
            .split_at(self.run.header.into())
    }

    #[inline]
    fn tail_start(&self) -> usize {
        self.run.tail_start()
    }

    /// The payload bytes that are in frames.
    #[inline]
    fn carried(&self) -> usize {
        if self.placed { 0 } else { self.payload_len }
    }

    #[inline]
    fn body_len(&self) -> usize {
        self.carried() + self.framing.len() - self.tail_start()
    }

    /// A frame's part of the payload and the tail.
    #[inline]
    fn share(&self, frame: usize) -> core::ops::Range<usize> {
        let start = frame * usize::from(self.run.stride);
        start..if frame + 1 < self.frames() {
            start + usize::from(self.run.stride)
        } else {
            self.body_len()
        }
    }
}
