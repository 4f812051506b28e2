//! The receiving half of a stream.

use std::io;
use std::os::fd::OwnedFd;

use socket2::Socket;
use twinlane_memory::{Buffer, Pool, Shared, SpanMut};

use super::burst::{HEAD_SIZE, Head, LENGTH_SIZE};
use super::files::Files;
use super::{StreamError, sys};
use crate::{Body, Counters, InMemory, Instant, Receiver};

/// The bytes and bursts after which one `poll` gives the other legs their turn.
const BYTE_BUDGET: u64 = 2 << 20;
const BURST_BUDGET: usize = 64;
/// Waiting for more than this before reading would cost more latency than it saves work.
const MOST_AWAITED: usize = 1 << 20;

#[derive(Debug)]
pub struct Inbound {
    stage: Stage,
    reader: Reader,
    files: Files,
    low_water: usize,
}

#[derive(Debug)]
enum Stage {
    Head,
    Frames { head: Head, buffer: Buffer, filled: usize, file: Option<OwnedFd> },
    Placed { header: Shared, size: usize, taken: usize, wanted: bool },
}

/// Reads a burst's last bytes and the next head in one call.
#[derive(Debug)]
struct Reader {
    same_host: bool,
    head: [u8; HEAD_SIZE],
    head_filled: usize,
    /// The descriptor that came with `head`.
    file: Option<OwnedFd>,
    /// Whether the socket had less than was asked for, so that asking again would be in vain.
    drained: bool,
}

impl Inbound {
    pub fn new(same_host: bool) -> Self {
        let reader =
            Reader { same_host, head: [0; HEAD_SIZE], head_filled: 0, file: None, drained: false };
        Self { stage: Stage::Head, reader, files: Files::default(), low_water: 1 }
    }

    /// Hands over what has arrived. Returns false if it stopped for want of RX memory.
    pub fn read(
        &mut self,
        socket: &Socket,
        now: Instant,
        memory: &Pool,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> Result<bool, StreamError> {
        let (reader, limit, mut bursts) =
            (&mut self.reader, counters.bytes_received + BYTE_BUDGET, 0);
        reader.drained = false;
        self.files.forget_unused(now);
        let mut had_memory = true;
        while !reader.drained {
            match &mut self.stage {
                Stage::Head if bursts == BURST_BUDGET || counters.bytes_received >= limit => break,
                Stage::Head => {
                    let Some(head) = reader.read_head(socket)? else { break };
                    let Ok(buffer) = memory.buffer(head.frames_size) else {
                        had_memory = false;
                        break;
                    };
                    (reader.head_filled, bursts) = (0, bursts + 1);
                    self.stage =
                        Stage::Frames { head, buffer, filled: 0, file: reader.file.take() };
                }
                Stage::Frames { head, buffer, filled, .. } if *filled < buffer.len() => {
                    let ends_burst = head.placed_size == 0 || head.file_offset.is_some();
                    let len = reader.read(socket, (&mut buffer[*filled..]).into(), ends_burst)?;
                    *filled += len;
                    counters.bytes_received += len as u64;
                }
                Stage::Frames { .. } => {}
                Stage::Placed { header, size, taken, wanted } => {
                    let mut body =
                        Arriving { socket, reader, size: *size, taken: *taken, error: None };
                    if *wanted {
                        receiver.place(header, &mut body);
                        *wanted = body.reader.drained;
                    }
                    while body.skip(body.remaining()) > 0 {}
                    counters.bytes_received += (body.taken - *taken) as u64;
                    *taken = body.taken;
                    body.error.map_or(Ok(()), Err)?;
                }
            }
            self.stage = match std::mem::replace(&mut self.stage, Stage::Head) {
                Stage::Frames { head, buffer, filled, file } if filled == buffer.len() => {
                    match (
                        deliver(buffer.freeze(), head.placed_size > 0, receiver, counters)?,
                        head.file_offset,
                    ) {
                        (None, _) => Stage::Head,
                        (Some(header), None) => {
                            Stage::Placed { header, size: head.placed_size, taken: 0, wanted: true }
                        }
                        (Some(header), Some(offset)) => {
                            let file = file.ok_or(StreamError::Garbage)?;
                            let mut body = InMemory::new(self.files.span(
                                file,
                                offset,
                                head.placed_size,
                                now,
                            )?);
                            receiver.place(&header, &mut body);
                            counters.bytes_received += head.placed_size as u64;
                            counters.bytes_copied += body.copied() as u64;
                            Stage::Head
                        }
                    }
                }
                Stage::Placed { size, taken, .. } if taken == size => Stage::Head,
                unfinished => unfinished,
            };
        }
        self.set_low_water(socket)?;
        Ok(had_memory)
    }

    /// Waking for much of a payload rather than for each segment saves a quarter of the work.
    fn set_low_water(&mut self, socket: &Socket) -> io::Result<()> {
        let wanted = match self.stage {
            Stage::Placed { size, taken, .. } if !self.reader.same_host => {
                MOST_AWAITED.min(size - taken)
            }
            _ => 1,
        };
        if std::mem::replace(&mut self.low_water, wanted) == wanted {
            Ok(())
        } else {
            sys::set_low_water(socket, wanted)
        }
    }
}

/// Hands over a burst's frames, but returns the last one if it heads a placed payload.
fn deliver(
    frames: Shared,
    last_is_header: bool,
    receiver: &mut dyn Receiver,
    counters: &mut Counters,
) -> Result<Option<Shared>, StreamError> {
    let mut offset = 0;
    while offset < frames.len() {
        let (length, rest) = frames[offset..].split_first_chunk().ok_or(StreamError::Garbage)?;
        let length = u32::from_le_bytes(*length) as usize;
        if length == 0 || length > rest.len() {
            return Err(StreamError::Garbage);
        }
        offset += LENGTH_SIZE + length;
        counters.bytes_received -= LENGTH_SIZE as u64;
        let frame = frames.slice(offset - length..offset);
        if last_is_header && offset == frames.len() {
            return Ok(Some(frame));
        }
        receiver.frame(frame);
    }
    Ok(None)
}

impl Reader {
    fn read_head(&mut self, socket: &Socket) -> Result<Option<Head>, StreamError> {
        if self.head_filled < HEAD_SIZE {
            self.read(socket, SpanMut::from(&mut [][..]), true)?;
        }
        match self.head_filled {
            HEAD_SIZE => Head::decode(&self.head).map(Some).ok_or(StreamError::Garbage),
            filled if Head::can_start_with(&self.head[..filled]) => Ok(None),
            _ => Err(StreamError::Garbage),
        }
    }

    /// Fills `window`, and then the next head if the burst ends with it. Says how much of
    /// `window` was filled.
    fn read(
        &mut self,
        socket: &Socket,
        window: SpanMut<'_>,
        ends_burst: bool,
    ) -> Result<usize, StreamError> {
        let ahead =
            SpanMut::from(if ends_burst { &mut self.head[self.head_filled..] } else { &mut [] });
        let (own, asked) = (window.len(), window.len() + ahead.len());
        let received = sys::receive(socket, &mut [window, ahead], &mut self.file)?;
        let len = self.account(received, asked)?;
        self.head_filled += len.saturating_sub(own);
        Ok(len.min(own))
    }

    fn discard(&mut self, socket: &Socket, len: usize) -> Result<usize, StreamError> {
        if self.same_host {
            let mut scratch = [0; 4096];
            return self.read(socket, (&mut scratch[..len.min(4096)]).into(), false);
        }
        self.account(sys::discard(socket, len)?, len)
    }

    fn account(&mut self, received: Option<usize>, asked: usize) -> Result<usize, StreamError> {
        self.drained = received < Some(asked);
        if received == Some(0) { Err(StreamError::Closed) } else { Ok(received.unwrap_or(0)) }
    }
}

/// A placed payload that is still in the socket.
struct Arriving<'a> {
    socket: &'a Socket,
    reader: &'a mut Reader,
    size: usize,
    taken: usize,
    error: Option<StreamError>,
}

impl Arriving<'_> {
    fn take(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut Reader, &Socket) -> Result<usize, StreamError>,
    ) -> usize {
        if len == 0 || self.reader.drained || self.error.is_some() {
            return 0;
        }
        let len =
            read(self.reader, self.socket).map_err(|error| self.error = Some(error)).unwrap_or(0);
        self.taken += len;
        len
    }
}

impl Body for Arriving<'_> {
    fn offset(&self) -> usize {
        self.taken
    }

    fn remaining(&self) -> usize {
        self.size - self.taken
    }

    fn write_to(&mut self, window: SpanMut<'_>) -> usize {
        let len = window.len().min(self.remaining());
        let ends_burst = len == self.remaining();
        self.take(len, |reader, socket| reader.read(socket, window.slice(0..len), ends_burst))
    }

    fn skip(&mut self, len: usize) -> usize {
        let len = len.min(self.remaining());
        self.take(len, |reader, socket| reader.discard(socket, len))
    }
}
