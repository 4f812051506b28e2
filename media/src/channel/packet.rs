//! The header of every datagram, as `docs/udp.md` specifies it.

use twinlane_memory::{Gather, Pool, concatenate};

use crate::TxItem;

/// The bytes that a channel puts before each frame.
pub const HEADER: usize = 12;
/// What the bodies of the handshake start with. Its last byte is the version.
pub const MAGIC: [u8; 4] = *b"twu1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A frame, or the parts of one that is too large.
    Whole,
    First,
    Middle,
    Last,
    Ack,
    Ping,
    // Those from here on have no number.
    Connect,
    Challenge,
    Accept,
    Close,
    Beacon,
    Join,
    Feedback,
}

const KINDS: [Kind; 13] = {
    use Kind::*;
    [
        Whole, First, Middle, Last, Ack, Ping, Connect, Challenge, Accept, Close, Beacon, Join,
        Feedback,
    ]
};

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: Kind,
    /// Of the connection.
    pub id: u32,
    pub number: u32,
}

impl Header {
    /// For a datagram of `len` bytes in all.
    #[inline]
    pub fn encode(&self, len: usize) -> [u8; HEADER] {
        let mut bytes = [self.kind as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        bytes[2..4].copy_from_slice(&(len as u16).to_le_bytes());
        bytes[4..8].copy_from_slice(&self.id.to_le_bytes());
        bytes[8..].copy_from_slice(&self.number.to_le_bytes());
        bytes
    }

    /// The header and the body of a datagram that is whole.
    #[inline]
    pub fn decode(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (&[kind, _, low, high, a, b, c, d, number @ ..], body) =
            datagram.split_first_chunk::<HEADER>()?;
        let (id, number) = (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes(number));
        let header = Self { kind: *KINDS.get(usize::from(kind))?, id, number };
        (usize::from(u16::from_le_bytes([low, high])) == datagram.len()).then_some((header, body))
    }

    /// Writes a datagram of `body`, padded with zeros to fill `datagram`.
    pub fn write(&self, body: &[&[u8]], datagram: &mut [u8]) {
        let header = self.encode(datagram.len());
        datagram.fill(0);
        datagram[..HEADER].copy_from_slice(&header);
        concatenate(&mut datagram[HEADER..], body);
    }

    /// A datagram of `body`, padded to `least` bytes.
    pub fn item(&self, body: &[&[u8]], least: usize, memory: &Pool) -> Option<TxItem> {
        let len = least.max(HEADER + body.iter().map(|part| part.len()).sum::<usize>());
        let mut datagram = memory.buffer(len).ok()?;
        self.write(body, &mut datagram);
        Some(TxItem::new(datagram, len, Gather::new()))
    }
}

/// The words that a body starts with.
pub fn words<const N: usize>(body: &[u8]) -> Option<[u32; N]> {
    Some(body.as_chunks().0.first_chunk::<N>()?.map(u32::from_le_bytes))
}

/// The words that a body of the handshake starts with.
pub fn greeting<const N: usize>(body: &[u8]) -> Option<[u32; N]> {
    words(body.strip_prefix(&MAGIC)?)
}
