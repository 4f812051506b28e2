//! The flow protocol, as `docs/protocol.md` specifies it.
//!
//! [`FlowLizard`] cuts [`Record`]s into items. At the initiator, [`Offers`] says what each leg
//! sends next. At the target, [`GrainMerge`] and [`SampleMerge`] merge the legs into a store, and
//! [`Chase`] asks for what they have all lost.

mod chase;
mod claims;
mod coverage;
mod grains;
mod offers;
mod record;
#[cfg(feature = "alloc")]
mod repairs;
mod samples;
mod shape;

use twinlane_media::{Limits, Route, Run, TxItem};
use twinlane_memory::{Buffer, Gather};

pub use self::chase::{Chase, Errand, Lanes, MAX_LEGS};
pub use self::claims::Writer;
pub use self::grains::{Admission, Assembly, GrainMerge, GrainStore, Offer};
pub use self::offers::{Next, Offers, Position};
pub use self::record::*;
#[cfg(feature = "alloc")]
pub use self::repairs::Repairs;
pub use self::samples::{SampleMerge, SampleStore};
pub use self::shape::GrainShape;
use super::{Cut, Lizard};

/// A payload up to this size is cheaper to copy than to send as a view and confirm.
pub const SMALL_PAYLOAD: usize = 32 << 10;

/// Why grains or samples are missing at the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// The source did not have them either, or marked them invalid.
    Source,
    /// They did not get through in time.
    Lost,
}

/// The [`Lizard`] of flows.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowLizard;

/// A record to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// The header of the first item.
    pub record: Record,
    /// For slices of two planes: where the second starts in the payload, and in the grain.
    pub second_plane: Option<(usize, u32)>,
}

impl From<Record> for Outgoing {
    fn from(record: Record) -> Self {
        Self { record, second_plane: None }
    }
}

/// The part of a transfer of slices that one item carries.
struct Part {
    /// Where it starts in the grain, and where it ends in the payload.
    at: u32,
    end: usize,
    /// The bytes in each frame, unless they are placed.
    stride: Option<usize>,
}

impl Part {
    fn of(outgoing: &Outgoing, first: u32, len: usize, offset: usize, limits: &Limits) -> Self {
        let (at, plane_end) = match outgoing.second_plane {
            Some((split, second)) if offset >= split => (second + (offset - split) as u32, len),
            planes => (first + offset as u32, planes.map_or(len, |(split, _)| split)),
        };
        let (placement, room) = (
            limits.placement.filter(|_| len > SMALL_PAYLOAD),
            limits.frame.saturating_sub(Slices::SIZE),
        );
        let end = plane_end.min(offset + placement.unwrap_or(room * limits.run));
        Self { at, end, stride: placement.is_none().then_some(room.max(1)) }
    }
}

impl Lizard for FlowLizard {
    type Metadata = Outgoing;

    fn framing_size(
        &self,
        outgoing: &Outgoing,
        len: usize,
        offset: usize,
        limits: &Limits,
    ) -> usize {
        let Record::Slices(slices) = outgoing.record else { return outgoing.record.size() };
        let Part { end, stride, .. } = Part::of(outgoing, slices.offset, len, offset, limits);
        Slices::SIZE * stride.map_or(1, |stride| (end - offset).div_ceil(stride).max(1))
    }

    fn cut(
        &self,
        outgoing: &Outgoing,
        payload: &mut Gather,
        offset: usize,
        limits: &Limits,
        mut framing: Buffer,
    ) -> Option<Cut> {
        let Record::Slices(slices) = outgoing.record else {
            let size = framing.len();
            outgoing.record.encode(&mut framing);
            let fits = size + payload.len() <= limits.largest;
            return fits.then(|| Cut {
                item: TxItem::new(framing, size, core::mem::take(payload)),
                next: None,
            });
        };
        let Part { at, end, stride } =
            Part::of(outgoing, slices.offset, payload.len(), offset, limits);
        if end == offset {
            return None;
        }
        let headers = framing.as_chunks_mut::<{ Slices::SIZE }>().0;
        for (frame, header) in headers.iter_mut().enumerate() {
            let offset = at + (frame * stride.unwrap_or(0)) as u32;
            Record::Slices(Slices { offset, ..slices }).encode(header);
        }
        let (frames, views) = (headers.len() as u16, payload.slice(offset..end));
        let item = match stride {
            None => TxItem::placed(framing, views),
            Some(_) if frames == 1 => TxItem::new(framing, Slices::SIZE, views),
            Some(stride) => {
                let run =
                    Run { frames, header: Slices::SIZE as u16, trailer: 0, stride: stride as u16 };
                TxItem::run(framing, run, views, Route::to(0))
            }
        };
        Some(Cut { item, next: (end < payload.len()).then_some(end) })
    }
}
