//! The header of a datagram, version 1. Nothing outside this file knows its bytes.

use super::super::crc::crc16;
use super::super::{Metadata, Port};
use crate::transport::Priority;

const VERSION: u8 = 1;
const NOBODY: u16 = u16::MAX;
const SERVICE: u16 = 0x8000;
const REQUEST: u16 = 0xc000;
const LAST: u32 = 1 << 31;

/// What a datagram says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Of its transfer.
    pub metadata: Metadata,
    /// Its number in the transfer, below 2^31.
    pub index: u32,
    /// Whether it ends the transfer.
    pub is_last: bool,
}

/// Why a datagram has no header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadHeader {
    /// It is of another version.
    Version,
    /// The header's CRC is wrong.
    Crc,
    /// It is too short, or says what cannot be.
    Malformed,
}

impl Header {
    /// The bytes that it takes.
    pub const SIZE: usize = 24;

    /// Its bytes.
    #[inline(always)]
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let Metadata { port, priority, source, destination, transfer_id } = self.metadata;
        let specifier = match port {
            Port::Message(subject) => subject,
            Port::Response(service) => SERVICE | service,
            Port::Request(service) => REQUEST | service,
        };
        let mut bytes = [0; Self::SIZE];
        (bytes[0], bytes[1]) = (VERSION, priority as u8);
        bytes[2..4].copy_from_slice(&source.unwrap_or(NOBODY).to_le_bytes());
        bytes[4..6].copy_from_slice(&destination.unwrap_or(NOBODY).to_le_bytes());
        bytes[6..8].copy_from_slice(&specifier.to_le_bytes());
        bytes[8..16].copy_from_slice(&transfer_id.to_le_bytes());
        bytes[16..20]
            .copy_from_slice(&(self.index | if self.is_last { LAST } else { 0 }).to_le_bytes());
        let crc = crc_of(&bytes);
        bytes[22..].copy_from_slice(&crc);
        bytes
    }

    /// The header that a datagram starts with.
    #[inline(always)]
    pub fn decode(datagram: &[u8]) -> Result<Self, BadHeader> {
        if datagram.first().is_some_and(|version| version & 0xf != VERSION) {
            return Err(BadHeader::Version);
        }
        let bytes: &[u8; Self::SIZE] = datagram.first_chunk().ok_or(BadHeader::Malformed)?;
        if crc_of(bytes) != bytes[22..] {
            return Err(BadHeader::Crc);
        }
        let half = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let word = |at| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
        let node = |at| Some(half(at)).filter(|node| *node != NOBODY);
        let port = match half(6) {
            specifier @ REQUEST.. => Port::Request(specifier - REQUEST),
            specifier @ SERVICE.. => Port::Response(specifier - SERVICE),
            subject => Port::Message(subject),
        };
        let (priority, transfer_id) =
            (Priority::from_level(bytes[1]), u64::from(word(8)) | u64::from(word(12)) << 32);
        let metadata =
            Metadata { port, priority, source: node(2), destination: node(4), transfer_id };
        let header = Self { metadata, index: word(16) & !LAST, is_last: word(16) & LAST != 0 };
        let whole = header.index == 0 && header.is_last;
        if metadata.is_valid() && (whole || metadata.source.is_some()) {
            Ok(header)
        } else {
            Err(BadHeader::Malformed)
        }
    }
}

/// The CRC of all but a header's last two bytes.
///
/// It is padded to whole blocks as in [`crc16`], but in one go, while the fields are in registers.
#[inline(always)]
fn crc_of(header: &[u8; Header::SIZE]) -> [u8; 2] {
    let mut blocks = [0; 32];
    blocks[10..].copy_from_slice(&header[..22]);
    (blocks[10], blocks[11]) = (!header[0], !header[1]);
    crc16(0, &blocks).to_be_bytes()
}
