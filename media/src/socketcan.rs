//! A CAN interface of Linux.
//!
//! A frame is its 29-bit identifier as four little-endian bytes, and then its data.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use socketcan::{CanFdSocket, Socket, SocketOptions};
use twinlane_memory::{Pool, PoolMonitor, SizeClass, View};

use crate::{
    Counters, Filter, FilterError, Frames, Instant, Limits, Link, Media, Receiver, TxItem,
};

const ID_SIZE: usize = 4;
/// Where the data starts in the kernel's frames, and the sizes of those.
const DATA: usize = 8;
const CLASSIC_SIZE: usize = 16;
const FD_SIZE: usize = 72;
/// The flags of an identifier: extended, remote and error.
const EXTENDED: u32 = 1 << 31;
const FLAGS: u32 = 0b111 << 29;
const BIT_RATE_SWITCH: u8 = 1;
/// The kernel's limit.
const MOST_FILTERS: usize = 512;
/// A full queue of the driver does not show on the socket, so it has to be tried again.
const RETRY: Duration = Duration::from_micros(500);

/// What a [`SocketCan`] sends. It receives both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Up to 8 bytes.
    Classic,
    /// Up to 64 bytes, at the data bit rate.
    Fd,
}

/// One CAN interface as a [`Media`]. It holds at most one frame that the driver has no room for,
/// and tries that again until its deadline.
#[derive(Debug)]
pub struct SocketCan {
    socket: CanFdSocket,
    format: Format,
    held: Option<(TxItem, Instant)>,
    tx: Pool,
    rx: Pool,
    epoch: u32,
    counters: Counters,
    fault: Option<io::Error>,
}

impl SocketCan {
    /// Opens an interface, such as `can0`.
    pub fn open(interface: &str, format: Format) -> io::Result<Self> {
        let socket = CanFdSocket::open(interface)?;
        socket.set_nonblocking(true)?;
        let classes = [(64, 4096), (512, 512), (4096, 256), (65 << 10, 32), (2 << 20, 4)]
            .map(|(size, count)| SizeClass { size, count });
        let (tx, rx) = (Pool::in_pages(&classes)?, Pool::in_pages(&classes)?);
        Ok(Self {
            socket,
            format,
            held: None,
            tx,
            rx,
            epoch: 0,
            counters: Counters::default(),
            fault: None,
        })
    }

    /// Sends the frame that `fill` copies, and gives the length of.
    fn write(&self, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<(), Errno> {
        let mut frame = [0; FD_SIZE];
        let len = fill(&mut frame[DATA - ID_SIZE..]).checked_sub(ID_SIZE).ok_or(Errno::INVAL)?;
        let id = u32::from_le_bytes([frame[4], frame[5], frame[6], frame[7]]) & !FLAGS | EXTENDED;
        let (size, flags) =
            if self.format == Format::Fd { (FD_SIZE, BIT_RATE_SWITCH) } else { (CLASSIC_SIZE, 0) };
        frame[..4].copy_from_slice(&id.to_ne_bytes());
        frame[4..DATA].copy_from_slice(&[len as u8, flags, 0, 0]);
        rustix::io::write(&self.socket, &frame[..size]).map(drop)
    }
}

impl Media for SocketCan {
    fn limits(&self) -> Limits {
        Limits::of(ID_SIZE + if self.format == Format::Fd { 64 } else { 8 }, 1, None)
    }

    fn tx_memory(&self) -> &Pool {
        &self.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.rx.monitor()
    }

    fn reaches(&self, _: &View) -> bool {
        true
    }

    fn link(&self) -> Link {
        Link::Up { epoch: self.epoch }
    }

    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.fault.as_ref().map(|fault| fault as _)
    }

    fn set_filters(
        &mut self,
        filters: &mut dyn Iterator<Item = Filter>,
    ) -> Result<(), FilterError> {
        let filters: Vec<_> =
            filters.map(|filter| (filter.id | EXTENDED, filter.mask | EXTENDED)).collect();
        let filters =
            if filters.len() > MOST_FILTERS { &[(EXTENDED, EXTENDED)] } else { &filters[..] };
        self.socket
            .set_filters(filters)
            .map_err(|error| self.fault = Some(error))
            .or(Err(FilterError))
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        while let Some(item) = self
            .held
            .take()
            .map(|(item, _)| item)
            .or_else(|| items.next().inspect(|_| self.counters.accepted += 1))
        {
            let result = match self.limits().allow(&item) {
                true if now > item.route.deadline => Err(Errno::TIMEDOUT),
                true => self.write(|frame| item.copy_frame(0, frame)),
                false => Err(Errno::MSGSIZE),
            };
            match result {
                Err(Errno::AGAIN | Errno::NOBUFS) => return self.held = Some((item, now + RETRY)),
                Err(_) => self.counters.failed += 1,
                Ok(()) => self.counters.count_sent(&item),
            }
            self.fault = result.err().map(Into::into);
        }
    }

    fn injects(&self) -> bool {
        self.held.is_none()
    }

    fn inject(&mut self, frames: Frames<'_>) -> bool {
        let len = frames.bytes.len();
        let fill = |frame: &mut [u8]| {
            frame[..len].copy_from_slice(frames.bytes);
            len
        };
        let sent = len <= frames.size.min(self.limits().frame) && self.write(fill).is_ok();
        if sent {
            self.counters.count_injected(frames);
            self.fault = None;
        }
        sent
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        self.submit(now, &mut std::iter::empty());
        let mut frame = [0; FD_SIZE];
        for _ in 0..64 {
            match rustix::io::read(&self.socket, &mut frame) {
                Ok(_) => {}
                Err(Errno::AGAIN) => break,
                Err(error) => return self.fault = Some(error.into()),
            }
            let (id, len) = (
                u32::from_ne_bytes([frame[0], frame[1], frame[2], frame[3]]),
                usize::from(frame[4]).min(64),
            );
            if id & FLAGS == EXTENDED {
                frame[DATA - ID_SIZE..DATA].copy_from_slice(&(id & !FLAGS).to_le_bytes());
                self.counters.bytes_received += (ID_SIZE + len) as u64;
                receiver.borrowed_frame(&frame[DATA - ID_SIZE..DATA + len], &self.rx);
            }
        }
    }

    fn poll_at(&self) -> Instant {
        self.held.as_ref().map_or(Instant::NEVER, |(_, retry_at)| *retry_at)
    }

    fn reset(&mut self, _: Instant) {
        self.counters.failed += u64::from(self.held.take().is_some());
        self.epoch = self.epoch.wrapping_add(1);
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}
