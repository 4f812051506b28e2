//! Cyphal/CAN, Classic and FD.

pub(super) mod partial;

use twinlane_media::{Filter, Limits};

use super::crc::crc16;
use super::{Metadata, Outgoing, Piece, Port};
use crate::transport::Priority;

/// The highest node-ID.
pub const MAX_NODE: u16 = 127;
/// The bytes of a frame before its data.
pub const ID_SIZE: usize = 4;

pub(super) const CRC_SIZE: usize = 2;
pub(super) const FIRST: u8 = 0x80;
pub(super) const LAST: u8 = 0x40;
pub(super) const TOGGLE: u8 = 0x20;
pub(super) const TRANSFER_ID: u8 = 0x1f;

const SERVICE: u32 = 1 << 25;
/// Of a message, and of a service.
const ANONYMOUS: u32 = 1 << 24;
const REQUEST: u32 = 1 << 24;
const RESERVED: u32 = 1 << 23;
const MESSAGE_ONES: u32 = 0b11 << 21;
const MESSAGE_RESERVED: u32 = 1 << 7;
const SUBJECT: u32 = 0x1fff << 8;
const SERVICE_AND_DESTINATION: u32 = 0xffff << 7;

/// The shortest legal length of a frame's data that holds `len` bytes.
#[inline]
fn legal(len: usize) -> usize {
    match len {
        ..=8 => len,
        9..=24 => len.next_multiple_of(4),
        _ => len.next_multiple_of(16),
    }
}

/// The bytes of a full frame before its tail byte.
#[inline]
pub(super) fn stride(limits: &Limits) -> Option<usize> {
    match limits.frame.checked_sub(ID_SIZE)? {
        64.. => Some(63),
        room @ 32.. => Some(room / 16 * 16 - 1),
        room @ 8.. => Some((room / 4 * 4).min(24) - 1),
        _ => None,
    }
}

/// The padding and CRC that follow a payload of `len` bytes.
#[inline]
pub(super) fn tail_size(len: usize, stride: usize) -> usize {
    let crc = if len > stride { CRC_SIZE } else { 0 };
    let in_last = match stride {
        7 => return crc,
        _ if crc == 0 => len,
        63 => (len + crc - 1) % 63 + 1,
        _ => (len + crc - 1) % stride + 1,
    };
    legal(in_last + 1) - (in_last + 1) + crc
}

#[inline]
fn port_bits(port: Port, destination: Option<u16>) -> u32 {
    let service =
        |id: u16| SERVICE | u32::from(id) << 14 | u32::from(destination.unwrap_or(0)) << 7;
    match port {
        Port::Message(subject) => MESSAGE_ONES | u32::from(subject) << 8,
        Port::Request(id) => REQUEST | service(id),
        Port::Response(id) => service(id),
    }
}

/// What an identifier says, with no transfer-ID yet, unless it is not Cyphal v1.0.
#[inline(always)]
pub(super) fn decode(id: u32) -> Option<Metadata> {
    let (source, service) = ((id & 0x7f) as u16, (id >> 14 & 0x1ff) as u16);
    let (port, source, destination) = match id & SERVICE != 0 {
        false if id & MESSAGE_RESERVED != 0 => return None,
        false => (
            Port::Message(((id & SUBJECT) >> 8) as u16),
            (id & ANONYMOUS == 0).then_some(source),
            None,
        ),
        true => {
            let port =
                if id & REQUEST != 0 { Port::Request(service) } else { Port::Response(service) };
            (port, Some(source), Some((id >> 7 & 0x7f) as u16))
        }
    };
    let metadata = Metadata {
        port,
        priority: Priority::from_level((id >> 26) as u8),
        source,
        destination,
        transfer_id: 0,
    };
    (id & RESERVED == 0 && id >> 29 == 0 && (source.is_none() || source != destination))
        .then_some(metadata)
}

pub(super) fn filter(port: Port, destination: Option<u16>) -> Filter {
    let mask = SERVICE
        | RESERVED
        | if destination.is_some() {
            REQUEST | SERVICE_AND_DESTINATION
        } else {
            SUBJECT | MESSAGE_RESERVED
        };
    Filter { id: port_bits(port, destination) & mask, mask }
}

/// Merges `filters` until at most `most` are left, for a controller that has no more. They still
/// pass all that they did, and as little else as may be. Returns those that are left.
pub fn coalesce(mut filters: &mut [Filter], most: usize) -> &[Filter] {
    let merged = |a: Filter, b: Filter| {
        let mask = a.mask & b.mask & !(a.id ^ b.id);
        Filter { id: a.id & mask, mask }
    };
    while filters.len() > most.max(1) {
        let pairs =
            (1..filters.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        let best = pairs.max_by_key(|(first, second)| {
            merged(filters[*first], filters[*second]).mask.count_ones()
        });
        let ((first, second), last) = (best.unwrap_or((0, 1)), filters.len() - 1);
        filters[first] = merged(filters[first], filters[second]);
        filters.swap(second, last);
        filters = &mut filters[..last];
    }
    filters
}

/// Returns the identifier.
#[inline(always)]
pub(super) fn write_framing(
    outgoing: &Outgoing,
    piece: &Piece,
    frames: &mut [u8],
    tail: &mut [u8],
) -> u32 {
    let Metadata { port, priority, source, destination, transfer_id } = outgoing.metadata;
    let (crc, stride) = (outgoing.checksums.can.unwrap_or_default(), piece.run.stride.into());
    // Anonymous senders of different data should not collide on the bus.
    let source = source.map_or(ANONYMOUS | u32::from(crc & MAX_NODE), u32::from);
    let id = (priority as u32) << 26 | port_bits(port, destination) | source;
    let [a, b, c, d] = id.to_le_bytes();
    for (bytes, (index, is_last)) in frames.as_chunks_mut().0.iter_mut().zip(piece.frames()) {
        let flag = |set: bool, flag| if set { flag } else { 0 };
        let flags = flag(index == 0, FIRST) | flag(is_last, LAST) | flag(index % 2 == 0, TOGGLE);
        *bytes = [a, b, c, d, flags | transfer_id as u8 & TRANSFER_ID];
    }
    if !tail.is_empty() {
        let mut whole = [0; 16 + CRC_SIZE];
        if piece.len > stride {
            let padding = tail_size(piece.len, stride) - CRC_SIZE;
            let crc = if padding == 0 { crc } else { crc16(crc, &whole[..padding]) };
            whole[padding..padding + CRC_SIZE].copy_from_slice(&crc.to_be_bytes());
        }
        twinlane_memory::copy_short(tail, &whole[piece.tail()]);
    }
    id
}
