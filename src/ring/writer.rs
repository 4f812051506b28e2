//! Writing a flow.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use twinlane_memory::{Access, LiveView, Mapping};

use super::files::{self, Files};
use super::grain::{mark_invalid, reuse_slot};
use super::samples::pieces;
use super::{
    AccessError, FlowDefinition, FlowError, FlowInfo, GrainMut, SampleShape, SamplesMut, format,
    lock, tai_now,
};
use crate::lizard::flow::INDEX_LIMIT;

/// How often, in nanoseconds, a writer looks whether anybody has read.
const READ_CHECK_INTERVAL: u64 = 100_000_000;

/// Hints for a flow's readers. Each defaults to a whole grain, or to 10 ms of samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriterOptions {
    /// The most slices or samples that will be committed at once.
    pub commit_hint: Option<u32>,
    /// The slices or samples that are best sent at once.
    pub sync_hint: Option<u32>,
}

/// Writes one flow. Dropping it deletes the flow, unless another writer has joined.
#[derive(Debug)]
pub struct FlowWriter {
    pub(super) files: Files,
    /// Holds the lock by which others know that the flow is active.
    header: File,
    /// The grain that each slot is open for.
    open: Vec<Option<u64>>,
    /// The file whose time readers set, and that time as last seen.
    access: Option<(File, Option<std::time::SystemTime>)>,
    read_check_at: u64,
    /// The end of the samples so far, which before the first commit is where they begin.
    sample_end: Option<u64>,
}

impl FlowWriter {
    pub(super) fn new(files: Files, header: File) -> Result<Self, FlowError> {
        let access = files
            .grain_shape()
            .ok()
            .map(|_| files::open(&files.directory.join(files::ACCESS), Access::Read));
        let access = access
            .transpose()?
            .map(|file| (accessed(&file), file))
            .map(|(time, file)| (file, time));
        let (open, sample_end) = (vec![None; files.essence.len()], files.head());
        Ok(Self { files, header, open, access, read_check_at: 0, sample_end })
    }

    /// The flow's geometry.
    pub fn info(&self) -> &FlowInfo {
        &self.files.info
    }

    /// The flow's definition.
    pub fn definition(&self) -> &FlowDefinition {
        &self.files.definition
    }

    /// The last grain committed, or the end of the last samples; `None` before the first commit.
    pub fn head(&self) -> Option<u64> {
        self.files.head()
    }

    /// Whether somebody else has deleted or replaced the flow.
    pub fn is_gone(&self) -> bool {
        self.files.is_gone()
    }

    /// Opens a grain, which ends the one that had its slot. A grain that is open stays as it is.
    ///
    /// Committing it also commits, as invalid, any grains between the head and it.
    pub fn open_grain(&mut self, index: u64) -> Result<GrainMut<'_>, AccessError> {
        let shape = self.files.grain_shape()?;
        if index >= INDEX_LIMIT {
            return Err(AccessError::OutOfRange);
        }
        if self.open[self.files.slot_number(index)].replace(index) != Some(index) {
            reuse_slot(self.files.slot(index), index);
        }
        Ok(GrainMut { writer: self, shape, index })
    }

    /// Commits the samples before the index `end`, given one channel after another. They can be
    /// up to [`FlowInfo::capacity`]. Any samples between the head and them become silence.
    pub fn write_samples(&mut self, end: u64, planar: &[u8]) -> Result<(), AccessError> {
        let size = self.files.sample_shape()?.size();
        let count = planar.len().is_multiple_of(size).then_some(planar.len() / size);
        let SamplesMut { range, .. } =
            self.open_samples(end, count.ok_or(AccessError::OutOfRange)?)?;
        self.stage_samples(range.clone(), range, planar);
        self.publish_samples(end);
        Ok(())
    }

    /// Opens the `count` samples before the index `end`, to write them a channel at a time. They
    /// hold whatever the ring held there. Otherwise as [`write_samples`](Self::write_samples).
    pub fn open_samples(&mut self, end: u64, count: usize) -> Result<SamplesMut<'_>, AccessError> {
        let (shape, count) = (self.files.sample_shape()?, count as u64);
        if count > end.min(self.info().capacity().into()) || end >= INDEX_LIMIT {
            return Err(AccessError::OutOfRange);
        }
        self.seek_samples(end - count);
        Ok(SamplesMut { writer: self, shape, range: end - count..end })
    }

    pub(super) fn publish_grain(&mut self, index: u64, finished: bool) {
        let (length, slices) = (
            u64::from(self.info().length),
            self.files.grain_shape().map_or(0, |shape| shape.slices),
        );
        let head = self.head().unwrap_or(index);
        // MXL's readers would take what a skipped slot holds for the grain that they asked for.
        for skipped in head.max((index + 1).saturating_sub(length))..index {
            let (slot, open) =
                (self.files.slot(skipped), &mut self.open[self.files.slot_number(skipped)]);
            if *open > Some(skipped) {
                continue;
            }
            if skipped > head || slot.load::<u64>(format::GRAIN_INDEX) != skipped {
                reuse_slot(slot, skipped);
            }
            if slot.load::<u16>(format::GRAIN_VALID) < slices {
                mark_invalid(slot);
            }
            *open = None;
        }
        if finished {
            self.open[self.files.slot_number(index)] = None;
        }
        let now = tai_now();
        self.files.header.store(format::LAST_WRITE, now);
        self.move_head(index);
        self.note_reads(now);
    }

    /// Makes `index` the next sample, with silence up to it if it is ahead.
    pub(crate) fn seek_samples(&mut self, index: u64) {
        let (Ok(shape), info) = (self.files.sample_shape(), *self.info()) else { return };
        let Some(mut end) = self.sample_end.replace(index) else {
            // Nothing else says where the samples begin: see `FlowReader::start`.
            return self.files.header.store(format::LAST_WRITE, info.rate.time_of(index));
        };
        if end > index {
            return self.publish_samples(index);
        }
        // Half a ring at a time, as readers may be using the other half.
        let mut silent = 0;
        while end < index {
            let step = (index - end).min(info.capacity().max(1).into());
            let gap = (0..shape.channels as usize).flat_map(pieces(
                shape,
                info.length,
                &(end..end + step),
            ));
            gap.for_each(|piece| self.samples().span_mut().slice(piece).zero());
            silent += step;
            end = if silent >= info.length.into() { index } else { end + step };
            self.publish_samples(end);
        }
    }

    /// Stores `wanted`, out of the `batch` that `planar` holds. It must lie in the half of the
    /// ring that follows the head.
    pub(crate) fn stage_samples(&mut self, wanted: Range<u64>, batch: Range<u64>, planar: &[u8]) {
        let Ok(shape @ SampleShape { word, .. }) = self.files.sample_shape() else { return };
        let bytes = |samples: u64| samples as usize * word as usize;
        let pieces = pieces(shape, self.info().length, &wanted);
        for (channel, samples) in planar.chunks(bytes(batch.end - batch.start).max(1)).enumerate() {
            let mut samples = &samples[bytes(wanted.start - batch.start)..];
            for piece in pieces(channel).into_iter().filter(|piece| !piece.is_empty()) {
                let (part, rest) = samples.split_at(piece.len());
                self.samples().span_mut().slice(piece).copy_from(part.into());
                samples = rest;
            }
        }
    }

    pub(crate) fn publish_samples(&mut self, end: u64) {
        self.sample_end = Some(end);
        self.move_head(end);
    }

    /// Closes every open grain, and says where the flow would go on.
    pub(crate) fn resume_at(&mut self) -> Option<u64> {
        self.open.fill(None);
        let head = self.head().filter(|head| *head < INDEX_LIMIT - 1)?;
        let finished = self.files.grain_shape().is_ok_and(|shape| {
            super::Grain::new(self.files.slot(head), shape, head)
                .is_ok_and(|grain| grain.is_whole() || grain.is_invalid())
        });
        Some(head + u64::from(finished))
    }

    /// The whole file of each slot.
    pub(crate) fn slots(&self) -> impl Iterator<Item = LiveView> {
        self.files.essence.iter().map(|slot| LiveView::new(slot.clone(), 0..slot.span().len()))
    }

    /// Commits `slices` of the grain that a peer has written to a slot, header and all, and gives its
    /// index and whether it is invalid. A header that cannot be is made that of an invalid grain.
    pub(crate) fn adopt_grain(&mut self, number: usize, slices: u16) -> Option<(u64, bool)> {
        let (shape, slot) = (self.files.grain_shape().ok()?, self.files.essence.get(number)?);
        let (index, mut header) = (slot.load(format::GRAIN_INDEX), [0; format::GRAIN_FIELDS]);
        slot.span().slice(0..header.len()).copy_to(&mut header);
        let alike = format::decode_grain_header(&header, shape.slice_sizes) == Ok(shape);
        if !alike
            || slices > shape.slices
            || index >= INDEX_LIMIT
            || self.files.slot_number(index) != number
        {
            let header = format::encode_grain_state(shape, 0, format::INVALID, 0);
            slot.span_mut().slice(0..header.len()).copy_from(header[..].into());
            return None;
        }
        let invalid = slot.load::<u32>(format::GRAIN_FLAGS) & format::INVALID != 0;
        slot.store(format::GRAIN_VALID, slices);
        // The slots from the head on are about to be closed, but the peer may have refilled some.
        let length = u64::from(self.info().length);
        let next_lap = self.head().unwrap_or(index).saturating_add(length);
        for later in next_lap.max(index + 1)..index + length {
            if self.files.slot(later).load::<u64>(format::GRAIN_INDEX) == later {
                self.open[self.files.slot_number(later)] = Some(later);
            }
        }
        self.open[number] = Some(index);
        self.publish_grain(index, invalid || slices == shape.slices);
        Some((index, invalid))
    }

    pub(crate) fn large_payloads(&self) -> impl Iterator<Item = LiveView> {
        self.files.large_payloads()
    }

    /// Notes the domains that the flow now comes through.
    pub(crate) fn set_route(&self, route: &[u64]) -> Result<(), FlowError> {
        super::create::write_route(&self.files.directory, route)
    }

    /// Fails if the flow was deleted, or another writer has joined it, which MXL allows.
    pub(crate) fn check_sole(&self) -> Result<(), FlowError> {
        let id = self.info().id;
        if self.files.is_gone() {
            return Err(FlowError::NotFound(id));
        }
        let sole = lock::exclusive(&self.header, &self.files.directory);
        lock::share(&self.header, &self.files.directory)?;
        if sole? { Ok(()) } else { Err(FlowError::Conflict(id)) }
    }

    fn samples(&self) -> &Mapping {
        &self.files.essence[0]
    }

    fn move_head(&self, head: u64) {
        self.files.header.store(format::HEAD, head);
        // No later sample may show before the head that tells readers it could.
        fence(Ordering::Release);
        self.files.header.signal(format::COUNTER);
    }

    fn note_reads(&mut self, now: u64) {
        let Some((file, seen)) = self.access.as_mut().filter(|_| now >= self.read_check_at) else {
            return;
        };
        self.read_check_at = now + READ_CHECK_INTERVAL;
        if std::mem::replace(seen, accessed(file)) != *seen {
            let age = seen.and_then(|time| time.elapsed().ok()).unwrap_or_default();
            self.files.header.store(format::LAST_READ, now.saturating_sub(age.as_nanos() as u64));
        }
    }
}

fn accessed(file: &File) -> Option<std::time::SystemTime> {
    file.metadata().and_then(|file| file.accessed()).ok()
}

impl Drop for FlowWriter {
    fn drop(&mut self) {
        if lock::exclusive(&self.header, &self.files.directory).unwrap_or(false) {
            // What cannot be deleted now is garbage for a later collection.
            let _ = lock::delete(&self.files.directory, &self.header);
        }
    }
}
