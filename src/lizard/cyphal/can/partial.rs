//! The frames so far of one transfer from one bus, copied into one buffer.

use twinlane_media::Instant;
use twinlane_memory::{Buffer, Shared, copy_short};

use super::super::crc::{CRC16_START, crc16};
use super::{CRC_SIZE, FIRST, LAST, TOGGLE};

/// The most data in a frame, so that the first is always kept whole.
pub const LEAST_BUFFER: usize = 64;

#[derive(Debug)]
pub struct Partial {
    pub id: u32,
    pub interface: u8,
    pub started: Instant,
    pub touched: Instant,
    /// The toggle and transfer-ID that the next frame must have.
    expected: u8,
    extent: usize,
    buffer: Buffer,
    /// All bytes so far, kept or not.
    len: usize,
    /// Once the buffer has overflowed: the CRC of all bytes so far.
    crc: Option<u16>,
}

impl Partial {
    /// Starts with the first frame.
    #[inline(always)]
    pub fn new(
        id: u32,
        interface: u8,
        now: Instant,
        extent: usize,
        buffer: Buffer,
        data: &[u8],
        tail: u8,
    ) -> Self {
        let (started, touched, expected) = (now, now, tail & !FIRST);
        let mut partial =
            Self { id, interface, started, touched, expected, extent, buffer, len: 0, crc: None };
        partial.add(now, data, tail);
        partial
    }

    #[inline(always)]
    pub fn is_of(&self, id: u32, interface: u8) -> bool {
        self.id == id && self.interface == interface
    }

    /// Whether all that it has is this same first frame.
    pub fn is_only(&self, data: &[u8], tail: u8) -> bool {
        self.expected == (tail & !FIRST) ^ TOGGLE && self.buffer.get(..self.len) == Some(data)
    }

    /// Adds a frame, unless it is a repeat or of another transfer.
    #[inline(always)]
    pub fn add(&mut self, now: Instant, data: &[u8], tail: u8) -> bool {
        if tail & !(FIRST | LAST) != self.expected {
            return false;
        }
        (self.expected, self.touched) = (self.expected ^ TOGGLE, now);
        let len = self.len.saturating_add(data.len());
        match self.buffer.get_mut(self.len..len) {
            Some(room) => copy_short(room, data),
            None => self.crc = Some(overflow(&mut self.buffer, self.len, self.crc, data)),
        }
        self.len = len;
        true
    }

    /// Whether the CRC is right.
    #[inline(always)]
    pub fn is_sound(&self) -> bool {
        self.len >= CRC_SIZE
            && self.crc.unwrap_or_else(|| crc16(CRC16_START, &self.buffer[..self.len])) == 0
    }

    /// The payload, unless the buffer was too small for what the extent allows.
    #[inline(always)]
    pub fn finish(mut self) -> Option<Shared> {
        let len = self.len.saturating_sub(CRC_SIZE).min(self.extent);
        self.buffer.truncate(len);
        (self.buffer.len() == len).then(|| self.buffer.freeze())
    }
}

/// Keeps what fits of `data` after `len` bytes, and gives the CRC of all.
#[cold]
fn overflow(buffer: &mut [u8], len: usize, crc: Option<u16>, data: &[u8]) -> u16 {
    let (kept, room) = buffer.split_at_mut(len.min(buffer.len()));
    room.copy_from_slice(&data[..room.len()]);
    crc16(crc.unwrap_or_else(|| crc16(CRC16_START, kept)), data)
}
