//! Cyphal/UDP.

mod header;
pub(super) mod partial;

use twinlane_media::Limits;
use twinlane_memory::{concatenate, copy_short};

pub use self::header::{BadHeader, Header};
use super::{Outgoing, Piece, Port};
use crate::lizard::Packed;

pub(super) const CRC_SIZE: usize = 4;

/// The IPv4 multicast group of a message, or of a request or response to `destination`.
#[inline]
pub fn group(port: Port, destination: Option<u16>) -> u32 {
    match port {
        Port::Message(subject) => 0xef00_0000 | u32::from(subject),
        Port::Request(_) | Port::Response(_) => {
            0xef01_0000 | u32::from(destination.unwrap_or(u16::MAX))
        }
    }
}

/// The bytes of a datagram after its header.
#[inline]
pub(super) fn stride(limits: &Limits) -> usize {
    limits.frame.min(u16::MAX.into()).saturating_sub(Header::SIZE)
}

/// Returns the group.
#[inline(always)]
pub(super) fn write_framing(
    outgoing: &Outgoing,
    piece: &Piece,
    headers: &mut [u8],
    tail: &mut [u8],
) -> u32 {
    let metadata = outgoing.metadata;
    for (bytes, (index, is_last)) in headers.as_chunks_mut().0.iter_mut().zip(piece.frames()) {
        *bytes = Header { metadata, index: index as u32, is_last }.encode();
    }
    copy_short(tail, &outgoing.checksums.udp.unwrap_or_default().to_le_bytes()[piece.tail()]);
    group(metadata.port, metadata.destination)
}

/// Packs a transfer of one datagram.
#[inline(always)]
pub(super) fn pack<'a>(
    outgoing: &Outgoing,
    fragments: &[&[u8]],
    len: usize,
    limits: &Limits,
    memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
) -> Option<Packed<'a>> {
    let size = u16::try_from(Header::SIZE + len + CRC_SIZE).ok()?;
    let block = (usize::from(size) <= limits.frame).then(|| memory(size.into()))??;
    let (header, body) = block.split_first_chunk_mut()?;
    let ((payload, crc), metadata) = (body.split_last_chunk_mut()?, outgoing.metadata);
    *header = Header { metadata, index: 0, is_last: true }.encode();
    concatenate(payload, fragments);
    *crc = outgoing.checksums.udp.unwrap_or_default().to_le_bytes();
    Some(Packed {
        bytes: block,
        frames: 1,
        size,
        destination: group(metadata.port, metadata.destination),
    })
}
