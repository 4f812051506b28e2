//! The sending half of a stream.

use std::io;
use std::os::fd::BorrowedFd;

use socket2::Socket;
use twinlane_memory::{Span, View};

use super::burst::{HEAD_SIZE, Head, LENGTH_SIZE, LIMITS, MAX_FRAMES_SIZE};
use super::pace::{self, Pace};
use super::{StreamError, sys};
use crate::{Counters, Instant, TxItem};

const MAX_ITEMS: usize = 64;
/// A burst that holds this much takes no more frames, so that the peer can start on it.
const FULL: usize = 128 << 10;
/// The spans that one call gathers.
const MAX_SPANS: usize = 4 * MAX_ITEMS;
/// The bytes after which one `submit` gives the other legs their turn.
const BUDGET: u64 = 2 << 20;

#[derive(Debug)]
pub struct Outbound {
    passes_files: bool,
    /// The burst that is being written: each frame's length, and its item.
    items: Vec<([u8; LENGTH_SIZE], TxItem)>,
    head: Head,
    written: usize,
    /// An item that was taken, but has to start the next burst.
    carried: Option<TxItem>,
    /// Whether the last `submit` ran out of budget rather than of items.
    yielded: bool,
    pace: Pace,
    /// The most bytes of one placed payload, and that wait unsent in the kernel.
    pub amount: usize,
}

impl Outbound {
    pub fn new(socket: &Socket, passes_files: bool) -> io::Result<Self> {
        let mut outbound = Self {
            passes_files,
            items: Vec::with_capacity(MAX_ITEMS),
            head: Head::default(),
            written: 0,
            carried: None,
            yielded: false,
            pace: Pace::default(),
            amount: pace::MOST,
        };
        outbound.set_amount(socket, pace::LEAST)?;
        Ok(outbound)
    }

    pub fn wants_to_write(&self) -> bool {
        self.yielded || !self.items.is_empty() || self.carried.is_some()
    }

    pub fn submit(
        &mut self,
        socket: &Socket,
        now: Instant,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> Result<(), StreamError> {
        let limit = counters.bytes_sent + BUDGET;
        // A burst left over means that the socket is full, until `resume` finds otherwise.
        while self.items.is_empty() {
            self.yielded = counters.bytes_sent >= limit;
            if self.yielded {
                break;
            }
            if !self.gather(items, counters) {
                self.pace.idle();
                break;
            }
            self.advance(socket, now, counters)?;
        }
        Ok(())
    }

    /// Goes on with what has been taken.
    pub fn resume(
        &mut self,
        socket: &Socket,
        now: Instant,
        counters: &mut Counters,
    ) -> Result<(), StreamError> {
        self.yielded = false;
        if self.items.is_empty() && !self.gather(&mut std::iter::empty(), counters) {
            return Ok(());
        }
        self.advance(socket, now, counters)
    }

    fn advance(
        &mut self,
        socket: &Socket,
        now: Instant,
        counters: &mut Counters,
    ) -> Result<(), StreamError> {
        let before = self.written;
        self.write(socket, counters)?;
        self.pace.wrote(self.written - before);
        if !self.items.is_empty()
            && let Some(amount) = self.pace.full(now)
        {
            self.set_amount(socket, amount)?;
        }
        Ok(())
    }

    fn set_amount(&mut self, socket: &Socket, amount: usize) -> io::Result<()> {
        // A file that is passed takes no time to send, whatever its size.
        if self.passes_files || std::mem::replace(&mut self.amount, amount) == amount {
            return Ok(());
        }
        socket.set_tcp_notsent_lowat(amount as u32)
    }

    /// Starts a burst, if there is anything to put in it.
    fn gather(&mut self, items: &mut dyn Iterator<Item = TxItem>, counters: &mut Counters) -> bool {
        (self.head, self.written) = (Head::default(), 0);
        while self.items.len() < MAX_ITEMS
            && self.head.frames_size < FULL
            && self.head.placed_size == 0
        {
            let fresh = || items.next().inspect(|_| counters.accepted += 1);
            let Some(item) = self.carried.take().or_else(fresh) else { break };
            if !LIMITS.allow(&item) {
                counters.failed += 1;
                continue;
            }
            let frames_size = self.head.frames_size + LENGTH_SIZE + item.frame_size(0);
            if frames_size > MAX_FRAMES_SIZE {
                self.carried = Some(item);
                break;
            }
            self.head.frames_size = frames_size;
            if item.is_placed() {
                self.head.placed_size = item.payload().len();
                self.head.file_offset =
                    placed_file(&item).filter(|_| self.passes_files).map(|(_, offset)| offset);
            }
            self.items.push(((item.frame_size(0) as u32).to_le_bytes(), item));
        }
        !self.items.is_empty()
    }

    /// Writes what the socket takes of the burst, and completes it if that was all.
    fn write(&mut self, socket: &Socket, counters: &mut Counters) -> Result<(), StreamError> {
        let Some((_, last)) = self.items.last() else { return Ok(()) };
        let file = placed_file(last);
        let gathered = HEAD_SIZE
            + self.head.frames_size
            + if file.is_some() { 0 } else { self.head.placed_size };
        let spliced = file.filter(|_| !self.passes_files);

        while self.written < gathered {
            let head = self.head.encode();
            let placed =
                if last.is_placed() && file.is_none() { last.payload().views() } else { &[] };
            let mut spans = Unwritten { spans: heapless::Vec::new(), written: self.written };
            spans.push(head[..].into());
            for (length, item) in &self.items {
                spans.push(length[..].into());
                item.frame_spans(0, |span| spans.push(span));
            }
            placed.iter().for_each(|view| spans.push(view.span()));
            let passed =
                file.filter(|_| self.passes_files && self.written == 0).map(|(file, _)| file);
            let Some(len) = sys::send(socket, &spans.spans, passed, spliced.is_some())? else {
                return Ok(());
            };
            self.written += len;
        }
        if let Some((file, start)) = spliced {
            while let left @ 1.. = gathered + self.head.placed_size - self.written {
                let mut offset = start + (self.written - gathered) as u64;
                let sent = rustix::fs::sendfile(socket, file, Some(&mut offset), left);
                match sent.map(Some).or_else(|error| sys::blocked(error.into()))? {
                    None => return Ok(()),
                    Some(0) => return Err(StreamError::Truncated),
                    Some(len) => self.written += len,
                }
            }
        }
        self.items.drain(..).for_each(|(_, item)| counters.count_sent(&item));
        Ok(())
    }
}

/// The file that holds the whole of a placed payload, and the offset in it.
fn placed_file(item: &TxItem) -> Option<(BorrowedFd<'_>, u64)> {
    match item.payload().views() {
        [View::Live(view)] if item.is_placed() => view.file(),
        _ => None,
    }
}

/// As much of a burst as one call takes, after the part that has been written.
struct Unwritten<'a> {
    spans: heapless::Vec<Span<'a>, MAX_SPANS>,
    written: usize,
}

impl<'a> Unwritten<'a> {
    fn push(&mut self, span: Span<'a>) {
        let skipped = self.written.min(span.len());
        self.written -= skipped;
        if skipped < span.len() {
            // What does not fit is for the next call.
            let _ = self.spans.push(span.slice(skipped..span.len()));
        }
    }
}
