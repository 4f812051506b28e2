//! The sending half: items that follow each other to one place leave as one run.

use std::io;
use std::net::SocketAddrV4;

use socket2::Socket;
use twinlane_memory::{MAX_VIEWS, Span};

use super::{Config, MAX_BYTES, MAX_SEGMENTS, Mode, SURE_SEGMENTS, sys};
use crate::{Counters, Frames, Instant, Limits, Route, TxItem};

/// In a run of frames up to this size, one copy is quicker than the kernel's gathering.
const COALESCED: usize = 512;

pub struct Sending<'a> {
    pub socket: &'a Socket,
    pub config: &'a Config,
    pub limits: Limits,
    pub peer: Option<SocketAddrV4>,
}

impl Sending<'_> {
    /// Says whether the socket took `spans`, as one datagram or as several of `segment` bytes.
    fn send(&self, route: Route, spans: &[Span<'_>], segment: Option<usize>) -> io::Result<bool> {
        let to = match (self.peer, self.config.mode) {
            (Some(peer), _) => peer,
            (None, Mode::Multicast(port)) => SocketAddrV4::new(route.destination.into(), port),
            (None, Mode::Unicast { .. }) => return Err(io::ErrorKind::NotConnected.into()),
        };
        let dscp = self.config.dscp[usize::from(route.priority & 7)];
        Ok(sys::send(self.socket, to, spans, dscp, segment)?.is_some())
    }
}

/// Frames of one size, but for the very last, with one route.
#[derive(Clone, Copy, Debug)]
struct Batch {
    /// With the latest of the items' deadlines.
    route: Route,
    size: usize,
    items: u64,
    frames: usize,
    bytes: usize,
    /// How many of the frames have left.
    done: usize,
}

impl Batch {
    const EMPTY: Self =
        Self { route: Route::to(0), size: 0, items: 0, frames: 0, bytes: 0, done: 0 };

    /// Whether an item with frames of `size` can follow.
    #[inline]
    fn admits(&self, item: &TxItem, size: usize) -> bool {
        let route = |route: Route| (route.destination, route.priority);
        (size == self.size || size < self.size && item.frames() == 1)
            && route(item.route) == route(self.route)
            && self.bytes == self.frames * self.size
            && self.frames + item.frames() <= MAX_SEGMENTS
            && self.bytes + item.size() <= MAX_BYTES
    }
}

#[derive(Debug)]
pub struct Outbound {
    /// The most datagrams that one call takes.
    segments: usize,
    batch: Batch,
    /// The batch is in one of these, by the size of its frames.
    items: Vec<TxItem>,
    scratch: Box<[u8]>,
    /// An item that was taken, but has to start the next batch.
    carried: Option<TxItem>,
}

impl Outbound {
    pub fn new(offload: bool) -> Self {
        let (items, scratch) =
            (Vec::with_capacity(MAX_SEGMENTS), vec![0; COALESCED * MAX_SEGMENTS].into());
        Self {
            segments: if offload { MAX_SEGMENTS } else { 1 },
            batch: Batch::EMPTY,
            items,
            scratch,
            carried: None,
        }
    }

    /// Says whether the frames have left. If not, the queued way finds out why.
    pub fn inject(&self, sending: &Sending<'_>, frames: Frames<'_>) -> bool {
        let segment = (frames.bytes.len() > frames.size).then_some(frames.size);
        frames.size <= sending.limits.frame
            && (self.segments > 1 || segment.is_none())
            && matches!(sending.send(frames.route, &[frames.bytes.into()], segment), Ok(true))
    }

    /// Says whether the socket is full.
    pub fn submit(
        &mut self,
        now: Instant,
        sending: &Sending<'_>,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
        fault: &mut Option<io::Error>,
    ) -> bool {
        while self.batch.items > 0 || self.gather(&sending.limits, items, counters) {
            let overdue = now > self.batch.route.deadline;
            match if overdue { Err(io::ErrorKind::TimedOut.into()) } else { self.write(sending) } {
                Ok(false) => return true,
                Ok(true) => {
                    counters.bytes_sent += self.batch.bytes as u64;
                    counters.sent += self.clear();
                    *fault = None;
                }
                // The driver cannot segment.
                Err(error) if self.segments > 1 && error.raw_os_error() == Some(libc::EIO) => {
                    self.segments = 1
                }
                Err(error)
                    if self.segments.min(self.batch.frames) > SURE_SEGMENTS
                        && error.raw_os_error() == Some(libc::EINVAL) =>
                {
                    self.segments = SURE_SEGMENTS
                }
                Err(error) => {
                    counters.failed += self.clear();
                    *fault = Some(error);
                }
            }
        }
        false
    }

    pub fn fail_all(&mut self, counters: &mut Counters) {
        counters.failed += self.clear() + u64::from(self.carried.take().is_some());
    }

    /// Says how many items there were.
    fn clear(&mut self) -> u64 {
        self.items.clear();
        std::mem::replace(&mut self.batch, Batch::EMPTY).items
    }

    fn gather(
        &mut self,
        limits: &Limits,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> bool {
        if let Some(item) = self.carried.take() {
            self.add(&mut Some(item), limits, counters);
        }
        while self.carried.is_none()
            && let next @ Some(_) = &mut items.next()
        {
            counters.accepted += 1;
            self.add(next, limits, counters);
        }
        self.batch.items > 0
    }

    /// Items are large, so one is moved out of `next` only if it has to be kept.
    #[inline(always)]
    fn add(&mut self, next: &mut Option<TxItem>, limits: &Limits, counters: &mut Counters) {
        let (Some(item), batch) = (&*next, &mut self.batch) else { return };
        let size = item.frame_size(0);
        if !limits.allow(item) || item.size() > size * item.frames() {
            return counters.failed += 1;
        } else if batch.items == 0 {
            (batch.route, batch.size) = (item.route, size);
        } else if !batch.admits(item, size) {
            return self.carried = next.take();
        }
        let start = batch.bytes;
        batch.route.deadline = batch.route.deadline.max(item.route.deadline);
        batch.items += 1;
        batch.frames += item.frames();
        batch.bytes += item.size();
        if batch.size > COALESCED {
            return self.items.extend(next.take());
        }
        item.copy_frames(&mut self.scratch[start..batch.bytes]);
        counters.bytes_copied += item.size() as u64;
    }

    /// Says whether the whole batch has left.
    fn write(&mut self, sending: &Sending<'_>) -> io::Result<bool> {
        let Batch { route, size, frames, bytes, ref mut done, .. } = self.batch;
        while *done < frames {
            let count = self.segments.min(frames - *done);
            let mut spans = heapless::Vec::<_, { MAX_SEGMENTS * (MAX_VIEWS + 3) }>::new();
            if size <= COALESCED {
                spans
                    .extend([self.scratch[*done * size..bytes.min((*done + count) * size)].into()]);
            }
            let all = self
                .items
                .iter()
                .flat_map(|item| (0..item.frames()).map(move |frame| (item, frame)));
            for (item, frame) in all.skip(*done).take(count) {
                item.frame_spans(frame, |span| spans.extend([span]));
            }
            if !sending.send(route, &spans, (count > 1).then_some(size))? {
                return Ok(false);
            }
            *done += count;
        }
        Ok(true)
    }
}
