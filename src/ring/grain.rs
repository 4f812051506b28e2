//! One grain in a ring, to read or to write.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use twinlane_memory::{LiveView, Mapping, SpanMut};

use super::format::{GRAIN_FLAGS, GRAIN_INDEX, GRAIN_PAYLOAD, GRAIN_VALID, INVALID};
use super::{AccessError, FlowWriter, GrainShape};

/// A grain as it was when it was asked for. The writer may reuse its slot at any time.
#[derive(Clone, Copy, Debug)]
pub struct Grain<'a> {
    slot: &'a Arc<Mapping>,
    shape: GrainShape,
    index: u64,
    flags: u32,
    valid_slices: u16,
}

impl<'a> Grain<'a> {
    pub(super) fn new(
        slot: &'a Arc<Mapping>,
        shape: GrainShape,
        index: u64,
    ) -> Result<Self, AccessError> {
        let valid_slices = slot.load::<u16>(GRAIN_VALID).min(shape.slices);
        let grain = Self { slot, shape, index, flags: slot.load(GRAIN_FLAGS), valid_slices };
        match slot.load::<u64>(GRAIN_INDEX) {
            held if held == index => Ok(grain),
            held if held < index => Ok(Self { flags: INVALID, valid_slices: 0, ..grain }),
            _ => Err(AccessError::TooLate),
        }
    }

    /// The grain's index.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The grain's flags.
    pub fn flags(&self) -> u32 {
        self.flags
    }

    /// Whether the grain is marked as not to be used.
    pub fn is_invalid(&self) -> bool {
        self.flags & INVALID != 0
    }

    /// The slices, from the top, that have been committed.
    pub fn valid_slices(&self) -> u16 {
        self.valid_slices
    }

    /// Whether every slice has been committed, and the grain is not invalid.
    pub fn is_whole(&self) -> bool {
        self.valid_slices == self.shape.slices && !self.is_invalid()
    }

    /// Copies the payload from `offset` on, and checks that it was not overwritten meanwhile.
    pub fn copy_to(&self, offset: usize, destination: &mut [u8]) -> Result<(), AccessError> {
        self.slot
            .span()
            .slice(payload_range(self.shape, offset, destination.len())?)
            .copy_to(destination);
        self.check()
    }

    /// A view of part of the payload, for the kernel or a NIC. What was read from it counts only
    /// if [`check`](Self::check) passes afterwards.
    pub fn view(&self, range: Range<usize>) -> Result<LiveView, AccessError> {
        Ok(LiveView::new(self.slot.clone(), payload_range(self.shape, range.start, range.len())?))
    }

    /// Whether all that has been read of the grain so far is what the writer committed.
    pub fn check(&self) -> Result<(), AccessError> {
        fence(Ordering::Acquire);
        let same = self.slot.load::<u64>(GRAIN_INDEX) == self.index;
        if same && self.slot.load::<u16>(GRAIN_VALID) >= self.valid_slices {
            Ok(())
        } else {
            Err(AccessError::TooLate)
        }
    }
}

/// A grain that is open for writing. It stays open until it is committed whole or invalid, and
/// [`FlowWriter::open_grain`] gives it again.
#[derive(Debug)]
pub struct GrainMut<'a> {
    pub(super) writer: &'a mut FlowWriter,
    pub(super) shape: GrainShape,
    pub(super) index: u64,
}

impl<'a> GrainMut<'a> {
    /// Copies `bytes` into the payload at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), AccessError> {
        let range = payload_range(self.shape, offset, bytes.len())?;
        self.slot().span_mut().slice(range).copy_from(bytes.into());
        Ok(())
    }

    /// The payload, for the kernel or a NIC to fill.
    pub fn into_payload(self) -> SpanMut<'a> {
        self.writer
            .files
            .slot(self.index)
            .span_mut()
            .slice(GRAIN_PAYLOAD..GRAIN_PAYLOAD + self.shape.size())
    }

    /// Sets the flags that readers see from the next commit on. Bit 0 is not among them: see
    /// [`commit_invalid`](Self::commit_invalid).
    pub fn set_flags(&mut self, flags: u32) {
        self.slot().store(GRAIN_FLAGS, flags & !INVALID);
    }

    /// Commits the whole grain.
    pub fn commit(mut self) {
        self.commit_slices(u16::MAX);
    }

    /// Commits the first `slices`.
    pub fn commit_slices(&mut self, slices: u16) {
        let slices = slices.min(self.shape.slices);
        self.slot().store(GRAIN_VALID, slices);
        self.writer.publish_grain(self.index, slices == self.shape.slices);
    }

    /// Commits the grain as not to be used.
    pub fn commit_invalid(self) {
        mark_invalid(self.slot());
        self.writer.publish_grain(self.index, true);
    }

    fn slot(&self) -> &Mapping {
        self.writer.files.slot(self.index)
    }
}

/// Gives a slot to `index`. Unlike MXL's writer, this leaves nothing of the previous grain valid.
pub(super) fn reuse_slot(slot: &Mapping, index: u64) {
    slot.store(GRAIN_INDEX, index);
    slot.store(GRAIN_VALID, 0u16);
    slot.store(GRAIN_FLAGS, 0u32);
    // No byte of the new payload may show before the new index does.
    fence(Ordering::Release);
}

pub(super) fn mark_invalid(slot: &Mapping) {
    slot.store(GRAIN_FLAGS, slot.load::<u32>(GRAIN_FLAGS) | INVALID);
}

/// Where `len` bytes at `offset` of the payload are in the file.
fn payload_range(
    shape: GrainShape,
    offset: usize,
    len: usize,
) -> Result<Range<usize>, AccessError> {
    let end = offset
        .checked_add(len)
        .filter(|end| *end <= shape.size())
        .ok_or(AccessError::OutOfRange)?;
    Ok(GRAIN_PAYLOAD + offset..GRAIN_PAYLOAD + end)
}
