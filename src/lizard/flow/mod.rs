//! The flow protocol, as `docs/protocol.md` specifies it.
//!
//! [`FlowLizard`] cuts [`Record`]s into items. At the initiator, [`Offers`] says what each leg
//! sends next. At the target, [`GrainMerge`] and [`SampleMerge`] merge the legs into a store.

mod claims;
mod coverage;
mod grains;
mod offers;
mod record;
mod samples;
mod shape;

use twinlane_media::{Limits, TxItem};
use twinlane_memory::{Buffer, Gather};

pub use self::claims::Writer;
pub use self::grains::{Admission, Assembly, GrainMerge, GrainStore, Offer};
pub use self::offers::{Next, Offers, Position};
pub use self::record::*;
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

impl Lizard for FlowLizard {
    type Metadata = Outgoing;

    fn framing_size(&self, outgoing: &Outgoing, _: usize, _: usize, _: &Limits) -> usize {
        outgoing.record.size()
    }

    fn cut(
        &self,
        outgoing: &Outgoing,
        payload: &mut Gather,
        offset: usize,
        limits: &Limits,
        mut header: Buffer,
    ) -> Option<Cut> {
        let header_size = header.len();
        let room = limits.frame.checked_sub(header_size)?;
        let Record::Slices(slices) = outgoing.record else {
            if payload.len() > room {
                return None;
            }
            outgoing.record.encode(&mut header);
            return Some(Cut {
                item: TxItem::new(header, header_size, core::mem::take(payload)),
                next: None,
            });
        };

        let (at, plane_end) = match outgoing.second_plane {
            Some((split, second)) if offset >= split => {
                (second + (offset - split) as u32, payload.len())
            }
            planes => {
                (slices.offset + offset as u32, planes.map_or(payload.len(), |(split, _)| split))
            }
        };
        let placement = limits.placement.filter(|_| payload.len() > SMALL_PAYLOAD);
        let end = plane_end.min(offset + placement.unwrap_or(room));
        if end == offset {
            return None;
        }
        Record::Slices(Slices { offset: at, ..slices }).encode(&mut header);
        let views = payload.slice(offset..end);
        let item = match placement {
            Some(_) => TxItem::placed(header, views),
            None => TxItem::new(header, header_size, views),
        };
        Some(Cut { item, next: (end < payload.len()).then_some(end) })
    }
}
