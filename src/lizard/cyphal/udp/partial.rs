//! The datagrams of one transfer from one interface, and merging those of several.
//!
//! Each interface's frames are kept apart, and a merge changes none of them. So a damaged or
//! differently cut copy cannot spoil a transfer that is whole on another interface.

use twinlane_media::Instant;
use twinlane_memory::{List, OutOfMemory, Pool, Scattered, Shared};

use super::super::Metadata;
use super::super::crc::{CRC32_RESIDUE, crc32};
use super::{CRC_SIZE, Header};

/// How many frames past the extent may wait for an earlier one.
const MOST_AHEAD: usize = 1024;

#[derive(Debug)]
pub struct Partial {
    pub metadata: Metadata,
    pub interface: u8,
    pub started: Instant,
    pub touched: Instant,
    extent: usize,
    /// By index.
    frames: List<(u32, Shared)>,
    /// The size of every frame but the last; zero until one has come.
    stride: usize,
    /// How many frames it takes to fill the extent.
    kept: usize,
    last: Option<u32>,
    /// How many frames after those were needed only for the CRC, and the CRC up to their end.
    folded: (u32, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A frame is still missing.
    Incomplete,
    Duplicate,
    /// The frame contradicts the others.
    Malformed,
    Crc,
    Memory,
}

impl From<OutOfMemory> for Failure {
    fn from(_: OutOfMemory) -> Self {
        Self::Memory
    }
}

impl Partial {
    pub fn new(metadata: Metadata, interface: u8, extent: usize, now: Instant) -> Self {
        let frames = List::new();
        Self {
            metadata,
            interface,
            started: now,
            touched: now,
            extent,
            frames,
            stride: 0,
            kept: 0,
            last: None,
            folded: (0, 0),
        }
    }

    /// Whether it is of the same stream as `other`.
    #[inline]
    pub fn is_from(&self, other: &Metadata) -> bool {
        self.metadata.source == other.source && self.metadata.port == other.port
    }

    #[inline]
    pub fn is_of(&self, other: &Metadata) -> bool {
        self.metadata.transfer_id == other.transfer_id && self.is_from(other)
    }

    pub fn is_complete(&self) -> bool {
        self.last.is_some_and(|last| self.count() == last as usize + 1)
    }

    pub fn add(&mut self, header: &Header, body: Shared, state: &Pool) -> Result<(), Failure> {
        let index = header.index;
        let in_order = self.frames.last().is_none_or(|(latest, _)| *latest < index);
        let place = if in_order {
            Err(self.frames.len())
        } else {
            self.frames.binary_search_by_key(&index, |frame| frame.0)
        };
        let (Err(place), false) = (place, self.is_folded(index)) else {
            return Err(Failure::Duplicate);
        };
        let consistent = match header.is_last {
            true => self.last.is_none() && in_order && index as usize >= self.count(),
            false => {
                self.last.is_none_or(|last| index < last)
                    && (self.stride == 0 || self.stride == body.len())
            }
        };
        if !consistent {
            return Err(Failure::Malformed);
        }
        if self.frames.len() > self.kept.saturating_add(MOST_AHEAD) {
            return Err(Failure::Memory);
        }
        if !header.is_last && self.stride == 0 {
            (self.stride, self.kept) = (body.len(), self.extent.div_ceil(body.len()));
        }
        self.frames.insert(state, place, (index, body))?;
        self.last = self.last.or(header.is_last.then_some(index));
        self.fold();
        Ok(())
    }

    /// The payload, from this interface's frames alone.
    pub fn finish(mut self, state: &Pool) -> Result<Scattered, Failure> {
        let last = self.frames.last().ok_or(Failure::Incomplete)?;
        let len = self.check(last, |index| self.frame(index))?;
        let mut payload = Scattered::default();
        payload.reserve(state, self.frames.len().min(self.kept))?;
        for (index, frame) in self.frames.iter_mut().take(self.kept) {
            let share = frame.len().min(len.saturating_sub(*index as usize * self.stride));
            payload.push(
                state,
                core::mem::replace(frame, Shared::from_static(&[])).into_slice(0..share),
            )?;
        }
        Ok(payload)
    }

    /// The payload, from the frames of all `copies` of a transfer that are cut alike.
    pub fn merge<'a>(
        copies: impl Iterator<Item = &'a Self> + Clone,
        state: &Pool,
    ) -> Option<Scattered> {
        let held: usize = copies.clone().map(Self::count).sum();
        copies.clone().filter(|base| base.stride > 0).find_map(|base| {
            let alike =
                copies.clone().filter(|other| other.stride == base.stride || other.stride == 0);
            // The base's own first, as its folded CRC vouches for no others.
            let frame = |index| {
                [base]
                    .into_iter()
                    .chain(alike.clone())
                    .filter(|other| other.last != Some(index))
                    .find_map(|other| other.frame(index))
            };
            alike
                .clone()
                .filter(|other| other.last.is_some_and(|last| (last as usize) < held))
                .find_map(|ending| {
                    let last = ending.frames.last()?;
                    let len = base.check(last, frame).ok()?;
                    let mut payload = Scattered::default();
                    for (index, start) in (0..=last.0).zip((0..len).step_by(base.stride)) {
                        let bytes = if index == last.0 { &last.1 } else { frame(index)? };
                        payload.push(state, bytes.slice(0..bytes.len().min(len - start))).ok()?;
                    }
                    Some(payload)
                })
        })
    }

    /// Checks the transfer that ends with `last`, and gives the length of what is delivered.
    fn check<'a>(
        &self,
        last: &(u32, Shared),
        frame: impl Fn(u32) -> Option<&'a Shared>,
    ) -> Result<usize, Failure> {
        let (first, crc) = if self.folded.0 > 0 {
            (self.kept as u32 + self.folded.0, self.folded.1)
        } else {
            (0, 0)
        };
        if first > last.0 || !(first..last.0).all(|index| frame(index).is_some()) {
            return Err(Failure::Incomplete);
        }
        let total = u64::from(last.0) * self.stride as u64 + last.1.len() as u64;
        let len = total
            .checked_sub(CRC_SIZE as u64)
            .filter(|_| last.1.len() <= self.stride)
            .ok_or(Failure::Malformed)?;
        let crc = (first..last.0).filter_map(frame).fold(crc, |crc, bytes| crc32(crc, bytes));
        if crc32(crc, &last.1) == CRC32_RESIDUE {
            Ok(len.min(self.extent as u64) as usize)
        } else {
            Err(Failure::Crc)
        }
    }

    /// Lets go of frames past the extent, so that a long transfer pins no more than a short one.
    fn fold(&mut self) {
        let kept = self.kept;
        while let Some((index, bytes)) = self.frames.get(kept)
            && *index as usize == kept + self.folded.0 as usize
            && Some(*index) != self.last
            && kept.checked_sub(1).is_none_or(|before| self.frames[before].0 as usize == before)
        {
            let start = || self.frames[..kept].iter().fold(0, |crc, (_, bytes)| crc32(crc, bytes));
            self.folded = (
                self.folded.0 + 1,
                crc32(if self.folded.0 == 0 { start() } else { self.folded.1 }, bytes),
            );
            self.frames.remove(kept);
        }
    }

    #[inline]
    fn frame(&self, index: u32) -> Option<&Shared> {
        let unmoved = self.frames.get(index as usize).filter(|frame| frame.0 == index);
        let search =
            || self.frames.get(self.frames.binary_search_by_key(&index, |frame| frame.0).ok()?);
        unmoved.or_else(search).map(|frame| &frame.1)
    }

    fn count(&self) -> usize {
        self.frames.len() + self.folded.0 as usize
    }

    fn is_folded(&self, index: u32) -> bool {
        (index as usize).checked_sub(self.kept).is_some_and(|past| past < self.folded.0 as usize)
    }
}
