//! Cyphal v1.0 on UDP and on CAN, with no `std` and no heap.
//!
//! A [`Protocol`] is the lizard that cuts transfers into frames, and a [`Reassembler`] turns the
//! frames of any number of interfaces, of either protocol, back into transfers.

pub mod can;
mod crc;
mod order;
mod receive;
mod session;
pub mod udp;

use core::ops::Range;

use twinlane_media::{Filter, Instant, Limits, Route, Run, TxItem};
use twinlane_memory::{Buffer, Gather, Scattered};

pub use self::crc::Checksums;
pub use self::receive::{Drops, Reassembler, Subscription};
use super::{Cut, Lizard, Pack, Packed};
use crate::transport::Priority;

/// The highest node-ID on UDP. On CAN it is [`can::MAX_NODE`].
pub const MAX_NODE: u16 = 65_534;

/// What a transfer is, and its subject-ID (up to 8191) or service-ID (up to 511).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    /// A message, for all who subscribe.
    Message(u16),
    /// A request to one server.
    Request(u16),
    /// A response to one client.
    Response(u16),
}

impl Port {
    /// Whether the ID is in range.
    #[inline]
    pub fn is_valid(self) -> bool {
        matches!(self, Self::Message(..8192) | Self::Request(..512) | Self::Response(..512))
    }

    /// One number for each port, to search by.
    #[inline]
    pub(crate) fn key(self) -> u32 {
        match self {
            Self::Message(id) => u32::from(id) << 16,
            Self::Request(id) => u32::from(id) << 16 | 1,
            Self::Response(id) => u32::from(id) << 16 | 2,
        }
    }
}

/// All that frames say of their transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// The subject or service.
    pub port: Port,
    /// How urgent it is.
    pub priority: Priority,
    /// The sender, unless it is anonymous.
    pub source: Option<u16>,
    /// The receiver of a request or response.
    pub destination: Option<u16>,
    /// The number of the transfer in its stream. CAN carries only the low five bits.
    pub transfer_id: u64,
}

impl Metadata {
    /// Whether a response is from `server` to the request of this transfer-ID. If the request
    /// also went `on_can`, the server may know only its low bits, wherever it answers.
    pub fn answers(&self, server: u16, request: u64, on_can: bool) -> bool {
        self.source == Some(server)
            && (self.transfer_id == request || on_can && self.transfer_id == request % 32)
    }

    /// Whether all is in range, and only requests and responses have a destination.
    #[inline(always)]
    pub fn is_valid(&self) -> bool {
        let addressed = match (self.port, self.source, self.destination) {
            (Port::Message(_), _, destination) => destination.is_none(),
            (_, Some(source), Some(destination)) => source != destination,
            _ => false,
        };
        addressed && self.port.is_valid() && self.nodes_are_within(MAX_NODE)
    }

    #[inline(always)]
    fn nodes_are_within(&self, highest: u16) -> bool {
        self.source.unwrap_or(0) <= highest && self.destination.unwrap_or(0) <= highest
    }
}

/// A transfer that has arrived.
#[derive(Debug)]
pub struct Received {
    /// What its frames said.
    pub metadata: Metadata,
    /// When the first of them arrived.
    pub timestamp: Instant,
    /// What carried it.
    pub protocol: Protocol,
    /// Up to the subscription's extent. CAN FD can add zeros at the end.
    pub payload: Scattered,
}

/// A transfer to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// What its frames say.
    pub metadata: Metadata,
    /// Of its payload, computed once for all interfaces.
    pub checksums: Checksums,
}

/// The [`Lizard`] of an interface. Its MTU follows from the media's frame size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Cyphal/UDP: a frame is a datagram.
    Udp,
    /// Cyphal/CAN: a frame is the identifier as four little-endian bytes, and then the data.
    Can,
}

impl Protocol {
    /// The most payload that one frame holds, if the media's frames are of any use.
    #[inline]
    pub fn single_frame(self, limits: &Limits) -> Option<usize> {
        match self {
            Self::Udp => udp::stride(limits).checked_sub(udp::CRC_SIZE),
            Self::Can => can::stride(limits),
        }
    }

    /// Whether a valid transfer of `len` bytes can go through a media with this `single_frame`.
    #[inline(always)]
    pub fn carries(self, metadata: &Metadata, len: usize, single_frame: Option<usize>) -> bool {
        (self == Self::Udp || metadata.nodes_are_within(can::MAX_NODE))
            && single_frame.is_some_and(|most| metadata.source.is_some() || len <= most)
    }

    /// What a media must receive for a node to get the transfers of `port`.
    pub fn filter(self, port: Port, node: Option<u16>) -> Option<Filter> {
        let destination = if let Port::Message(_) = port { None } else { Some(node?) };
        Some(match self {
            Self::Udp => Filter { id: udp::group(port, destination), mask: u32::MAX },
            Self::Can => can::filter(port, destination),
        })
    }

    /// Returns the destination.
    #[inline(always)]
    fn write_framing(
        self,
        outgoing: &Outgoing,
        piece: &Piece,
        headers: &mut [u8],
        tail: &mut [u8],
    ) -> u32 {
        match self {
            Self::Udp => udp::write_framing(outgoing, piece, headers, tail),
            Self::Can => can::write_framing(outgoing, piece, headers, tail),
        }
    }

    #[inline(always)]
    fn piece(self, len: usize, offset: usize, limits: &Limits) -> Option<Piece> {
        let (stride, tail, header, trailer) = match self {
            Self::Udp => (udp::stride(limits), udp::CRC_SIZE, udp::Header::SIZE, 0),
            Self::Can => can::stride(limits)
                .map(|stride| (stride, can::tail_size(len, stride), can::ID_SIZE, 1))?,
        };
        let left = (len + tail - offset).min(stride * limits.run.min(u16::MAX.into()));
        // Most transfers are one frame, and a division costs as much as the rest of this.
        let frames = if left <= stride { 1 } else { left.div_ceil(stride) };
        let first = if offset == 0 { 0 } else { offset.checked_div(stride)? };
        let run =
            Run { frames: frames as u16, header: header as u16, trailer, stride: stride as u16 };
        let end = offset + left;
        (stride > 0).then_some(Piece {
            run,
            first,
            bytes: offset..end,
            len,
            is_last: end == len + tail,
        })
    }
}

/// The frames of one item. On both protocols they share out the payload and a tail after it.
struct Piece {
    run: Run,
    /// The number of the first frame in the transfer.
    first: usize,
    bytes: Range<usize>,
    /// The length of the payload.
    len: usize,
    is_last: bool,
}

impl Piece {
    /// The part of the transfer's tail that is in these frames.
    #[inline]
    fn tail(&self) -> Range<usize> {
        self.bytes.start.saturating_sub(self.len)..self.bytes.end.saturating_sub(self.len)
    }

    #[inline]
    fn headers_size(&self) -> usize {
        self.run.tail_start()
    }

    /// Each frame's number, and whether it ends the transfer.
    #[inline]
    fn frames(&self) -> impl Iterator<Item = (usize, bool)> {
        let end = self.first + usize::from(self.run.frames);
        (self.first..end).map(move |frame| (frame, self.is_last && frame + 1 == end))
    }
}

impl Lizard for Protocol {
    type Metadata = Outgoing;

    #[inline(always)]
    fn framing_size(&self, _: &Outgoing, len: usize, offset: usize, limits: &Limits) -> usize {
        self.piece(len, offset, limits).map_or(0, |piece| piece.headers_size() + piece.tail().len())
    }

    #[inline(always)]
    fn cut(
        &self,
        outgoing: &Outgoing,
        payload: &mut Gather,
        offset: usize,
        limits: &Limits,
        mut framing: Buffer,
    ) -> Option<Cut> {
        let piece = self.piece(payload.len(), offset, limits)?;
        let (headers, tail) = framing.split_at_mut_checked(piece.headers_size())?;
        let destination = self.write_framing(outgoing, &piece, headers, tail);
        let views = match offset == 0 && piece.is_last {
            true => core::mem::take(payload),
            false => payload.slice(offset.min(piece.len)..piece.bytes.end.min(piece.len)),
        };
        let item = TxItem::run(framing, piece.run, views, Route::to(destination));
        Some(Cut { item, next: (!piece.is_last).then_some(piece.bytes.end) })
    }
}

impl Pack for Protocol {
    #[inline(always)]
    fn pack<'a>(
        &self,
        outgoing: &Outgoing,
        fragments: &[&[u8]],
        len: usize,
        limits: &Limits,
        memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
    ) -> Option<Packed<'a>> {
        match self {
            Self::Udp => udp::pack(outgoing, fragments, len, limits, memory),
            Self::Can => can::pack(outgoing, fragments, len, limits, memory),
        }
    }
}
