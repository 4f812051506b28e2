//! Cyphal/CAN, Classic and FD.

pub(super) mod partial;

use twinlane_media::{Filter, Limits};
use twinlane_memory::{concatenate, copy_short};

use super::crc::crc16;
use super::{Metadata, Outgoing, Piece, Port};
use crate::lizard::Packed;
use crate::transport::{Priority, SMALL};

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
#[inline(always)]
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

#[inline(always)]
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

#[inline(always)]
fn identifier(outgoing: &Outgoing) -> u32 {
    let Metadata { port, priority, source, destination, .. } = outgoing.metadata;
    // Anonymous senders of different data should not collide on the bus.
    let pseudonym = ANONYMOUS | u32::from(outgoing.checksums.can.unwrap_or_default() & MAX_NODE);
    (priority as u32) << 26 | port_bits(port, destination) | source.map_or(pseudonym, u32::from)
}

#[inline(always)]
fn tail_byte(outgoing: &Outgoing, index: usize, is_last: bool) -> u8 {
    let flag = |set: bool, flag| if set { flag } else { 0 };
    let flags =
        flag(index == 0, FIRST) | flag(is_last, LAST) | flag(index.is_multiple_of(2), TOGGLE);
    flags | outgoing.metadata.transfer_id as u8 & TRANSFER_ID
}

/// Writes the padding and CRC that follow the payload of several frames.
#[inline(always)]
fn write_ending(outgoing: &Outgoing, ending: &mut [u8]) {
    let Some((padding, place)) = ending.split_last_chunk_mut() else { return };
    let mut crc = outgoing.checksums.can.unwrap_or_default();
    if !padding.is_empty() {
        padding.fill(0);
        crc = crc16(crc, padding);
    }
    *place = crc.to_be_bytes();
}

/// Returns the identifier.
#[inline(always)]
pub(super) fn write_framing(
    outgoing: &Outgoing,
    piece: &Piece,
    frames: &mut [u8],
    tail: &mut [u8],
) -> u32 {
    let (id, stride) = (identifier(outgoing), piece.run.stride.into());
    let [a, b, c, d] = id.to_le_bytes();
    for (bytes, (index, is_last)) in frames.as_chunks_mut().0.iter_mut().zip(piece.frames()) {
        *bytes = [a, b, c, d, tail_byte(outgoing, index, is_last)];
    }
    if !tail.is_empty() {
        let mut whole = [0; 16 + CRC_SIZE];
        if piece.len > stride {
            write_ending(outgoing, &mut whole[..tail_size(piece.len, stride)]);
        }
        copy_short(tail, &whole[piece.tail()]);
    }
    id
}

#[inline(always)]
pub(super) fn pack<'a>(
    outgoing: &Outgoing,
    fragments: &[&[u8]],
    len: usize,
    limits: &Limits,
    memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
) -> Option<Packed<'a>> {
    // The two MTUs in use get code of their own, with no division and no call to copy.
    match stride(limits)? {
        stride if len <= stride => pack_single(outgoing, fragments, len, memory),
        7 => pack_several::<7>(outgoing, fragments, len, limits.run, memory),
        63 => pack_several::<63>(outgoing, fragments, len, limits.run, memory),
        _ => None,
    }
}

#[inline(always)]
fn pack_single<'a>(
    outgoing: &Outgoing,
    fragments: &[&[u8]],
    len: usize,
    memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
) -> Option<Packed<'a>> {
    let (size, id) = (ID_SIZE + legal(len + 1), identifier(outgoing));
    let bytes = memory(size)?;
    // Any padding lies within this, and the rest is overwritten.
    if let Some(end) = bytes.last_chunk_mut() {
        *end = [0; 16];
    }
    let (head, [data @ .., tail]) = bytes.split_first_chunk_mut()? else { return None };
    concatenate(data, fragments);
    (*head, *tail) = (id.to_le_bytes(), tail_byte(outgoing, 0, true));
    Some(Packed { bytes, frames: 1, size: size as u16, destination: id })
}

/// Puts payload and ending at the back of the block, and moves each frame's share forward.
#[inline(always)]
fn pack_several<'a, const STRIDE: usize>(
    outgoing: &Outgoing,
    fragments: &[&[u8]],
    len: usize,
    most_frames: usize,
    memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
) -> Option<Packed<'a>> {
    const FRAMING: usize = ID_SIZE + 1;
    let body = (len <= SMALL).then(|| len + tail_size(len, STRIDE))?;
    let full = usize::from((body as u8 - 1) / STRIDE as u8);
    let block = (full < most_frames).then(|| memory((full + 1) * FRAMING + body))??;
    let ((last, bytes), id) = (block.split_last_mut()?, identifier(outgoing));
    *last = tail_byte(outgoing, full, true);
    let start = full * FRAMING + ID_SIZE;
    let (payload, ending) = bytes[start..].split_at_mut(len);
    concatenate(payload, fragments);
    write_ending(outgoing, ending);
    for index in 0..full {
        let share: [u8; STRIDE] = *bytes[start + index * STRIDE..].first_chunk()?;
        let frame = &mut bytes[index * (STRIDE + FRAMING)..][..STRIDE + FRAMING];
        frame[..ID_SIZE].copy_from_slice(&id.to_le_bytes());
        frame[ID_SIZE..][..STRIDE].copy_from_slice(&share);
        frame[ID_SIZE + STRIDE] = tail_byte(outgoing, index, false);
    }
    *bytes[full * (STRIDE + FRAMING)..].first_chunk_mut()? = id.to_le_bytes();
    let size = (STRIDE + FRAMING) as u16;
    Some(Packed { bytes: block, frames: full as u16 + 1, size, destination: id })
}
