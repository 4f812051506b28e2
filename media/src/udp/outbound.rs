//! The sending half: items that follow each other to one place leave as one run.

use std::io;
use std::net::SocketAddrV4;

use socket2::Socket;
use twinlane_memory::{MAX_VIEWS, Span};

use super::{Config, MAX_BYTES, MAX_SEGMENTS, Mode, sys};
use crate::{Counters, Instant, Limits, TxItem};

/// In a run of frames up to this size, one copy is quicker than the kernel's gathering.
const COALESCED: usize = 256;

pub struct Sending<'a> {
    pub socket: &'a Socket,
    pub config: &'a Config,
    pub limits: Limits,
    pub now: Instant,
}

#[derive(Debug)]
pub struct Outbound {
    offload: bool,
    /// Frames of one size, but for the very last, with one route.
    run: Vec<TxItem>,
    /// How many of the run's frames have left.
    done: usize,
    /// An item that was taken, but has to start the next run.
    carried: Option<TxItem>,
    scratch: Box<[u8]>,
}

impl Outbound {
    pub fn new(offload: bool) -> Self {
        let scratch = vec![0; COALESCED * MAX_SEGMENTS].into();
        Self { offload, run: Vec::with_capacity(MAX_SEGMENTS), done: 0, carried: None, scratch }
    }

    /// Says whether the socket is full.
    pub fn submit(
        &mut self,
        sending: &Sending<'_>,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
        fault: &mut Option<io::Error>,
    ) -> bool {
        while !self.run.is_empty() || self.gather(sending, items, counters) {
            let overdue = self.run.iter().all(|item| sending.now > item.route.deadline);
            match if overdue {
                Err(io::ErrorKind::TimedOut.into())
            } else {
                self.write(sending, counters)
            } {
                Ok(false) => return true,
                Ok(true) => {
                    self.run.drain(..).for_each(|item| counters.count_sent(&item));
                    *fault = None;
                }
                // The driver cannot segment.
                Err(error) if self.offload && error.raw_os_error() == Some(libc::EIO) => {
                    self.offload = false
                }
                Err(error) => {
                    counters.failed += self.run.drain(..).count() as u64;
                    *fault = Some(error);
                }
            }
        }
        false
    }

    pub fn fail_all(&mut self, counters: &mut Counters) {
        counters.failed += self.run.drain(..).chain(self.carried.take()).count() as u64;
    }

    fn gather(
        &mut self,
        sending: &Sending<'_>,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> bool {
        let (mut frames, mut bytes) = (0, 0);
        self.done = 0;
        while let Some(item) =
            self.carried.take().or_else(|| items.next().inspect(|_| counters.accepted += 1))
        {
            let (size, last) = (item.frame_size(0), item.frame_size(item.frames() - 1));
            if !sending.limits.allow(&item) || last > size {
                counters.failed += 1;
                continue;
            }
            let follows = |first: &TxItem| {
                let fits =
                    frames + item.frames() <= MAX_SEGMENTS && bytes + item.size() <= MAX_BYTES;
                let alike =
                    size == first.frame_size(0) || size < first.frame_size(0) && item.frames() == 1;
                let route = |item: &TxItem| (item.route.destination, item.route.priority);
                fits && alike
                    && bytes == frames * first.frame_size(0)
                    && route(&item) == route(first)
            };
            if !self.run.first().is_none_or(follows) {
                self.carried = Some(item);
                break;
            }
            (frames, bytes) = (frames + item.frames(), bytes + item.size());
            self.run.push(item);
        }
        !self.run.is_empty()
    }

    /// Says whether the whole run has left.
    fn write(&mut self, sending: &Sending<'_>, counters: &mut Counters) -> io::Result<bool> {
        let (route, size) = (self.run[0].route, self.run[0].frame_size(0));
        let to = match sending.config.mode {
            Mode::Multicast(port) => SocketAddrV4::new(route.destination.into(), port),
            Mode::Unicast { peer, .. } => peer.ok_or(io::ErrorKind::NotConnected)?,
        };
        let dscp = sending.config.dscp[usize::from(route.priority & 7)];
        let total: usize = self.run.iter().map(TxItem::frames).sum();
        while self.done < total {
            let count = if self.offload { total - self.done } else { 1 };
            let all =
                self.run.iter().flat_map(|item| (0..item.frames()).map(move |frame| (item, frame)));
            let frames = all.skip(self.done).take(count);
            let send = |spans: &[Span<'_>]| {
                sys::send(sending.socket, to, spans, dscp, (count > 1).then_some(size))
            };
            let sent = if count > 1 && size <= COALESCED {
                let len = frames.fold(0, |len, (item, frame)| {
                    len + item.copy_frame(frame, &mut self.scratch[len..])
                });
                counters.bytes_copied += len as u64;
                send(&[self.scratch[..len].into()])
            } else {
                let mut spans = heapless::Vec::<_, { MAX_SEGMENTS * (MAX_VIEWS + 3) }>::new();
                frames
                    .for_each(|(item, frame)| item.frame_spans(frame, |span| spans.extend([span])));
                send(&spans)
            };
            if sent?.is_none() {
                return Ok(false);
            }
            self.done += count;
        }
        Ok(true)
    }
}
