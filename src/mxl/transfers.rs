//! The writes by which a flow gets to an MXL target.
//!
//! That commits a grain as soon as a write says so. Here the word is a write of its own, made once
//! the payload is there and the source still has the grain, so none arrives torn.

use std::collections::VecDeque;

use twinlane_media::fabric::FabricError;
use twinlane_media::fabric::one_sided::Writer;
use twinlane_memory::{Buffer, Pool};

use super::{ENTRY_HEADER, Error, Region, TargetInfo};
use crate::lizard::flow::{Position, SMALL_PAYLOAD};
use crate::replicate::Tally;
use crate::ring::format::{GRAIN_FIELDS, GRAIN_PAYLOAD, GRAIN_VALID, INVALID, encode_grain_state};
use crate::ring::{AccessError, Essence, FlowReader, Grain, GrainShape, SampleShape};

/// The most transfers on their way. MXL's target has room for 8 that it has not seen.
pub const WINDOW: usize = 4;

/// What a write was for.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Part of the transfer of this number.
    Part(u64),
    /// The one that makes the target commit.
    Commit(Tally),
}

/// Slices that are being written, and are not committed yet.
struct Unconfirmed {
    index: u64,
    slices: u16,
    writes: usize,
}

pub struct Connection {
    pub writer: Writer<Step>,
    /// What is sent next, once that is known.
    cursor: Option<Position>,
    /// The source has lapped the cursor, which has yet to get well clear of it.
    lapped: bool,
    unconfirmed: VecDeque<Unconfirmed>,
    /// Transfers that were begun, that were confirmed, and that the target has.
    begun: u64,
    confirmed: u64,
    pub finished: u64,
}

impl Connection {
    pub fn new(writer: Writer<Step>) -> Self {
        let unconfirmed = VecDeque::with_capacity(WINDOW);
        Self {
            writer,
            cursor: None,
            lapped: false,
            unconfirmed,
            begun: 0,
            confirmed: 0,
            finished: 0,
        }
    }

    pub fn in_flight(&self) -> usize {
        (self.begun - self.finished) as usize
    }
}

pub struct Sending<'a> {
    pub connection: &'a mut Connection,
    pub reader: &'a FlowReader,
    pub target: &'a TargetInfo,
    pub pool: &'a Pool,
}

impl Sending<'_> {
    /// Takes in completions and begins what there is room for. Says whether there was any of either.
    pub fn pump(mut self, tally: &mut Tally) -> Result<bool, Error> {
        let (window, before) = (
            WINDOW.min(self.target.regions.len().div_ceil(2)),
            (self.connection.begun, self.connection.finished),
        );
        loop {
            while self.connection.writer.is_connected()
                && self.connection.in_flight() < window
                && self.begin(tally)?
            {
                self.connection.begun += 1;
            }
            // A source that never pauses must not keep the caller here.
            if self.connection.finished > before.1 + 64 {
                return Ok(true);
            }
            match self.connection.writer.poll()? {
                Some(Step::Part(number)) => self.confirm(number)?,
                Some(Step::Commit(more)) => {
                    *tally += more;
                    self.connection.finished += 1;
                }
                None => return Ok((self.connection.begun, self.connection.finished) != before),
            }
        }
    }

    /// Begins the next transfer, if there is one.
    fn begin(&mut self, tally: &mut Tally) -> Result<bool, Error> {
        let Some(head) = self.reader.head() else { return Ok(false) };
        // A writer that goes back in time starts the flow anew.
        let cursor = self
            .connection
            .cursor
            .filter(|cursor| cursor.index <= head.saturating_add(self.is_discrete().into()));
        let cursor = cursor.unwrap_or_else(|| Position::at(self.reader.start().unwrap_or(head)));
        let next = match self.reader.info().essence {
            Essence::Grains(shape) => {
                // MXL's target leaves old grains valid in the slots that are skipped, so each gets a word.
                let slots = self.target.regions.len().max(self.reader.info().length as usize);
                let next = cursor.max(Position::at(head.saturating_sub(slots as u64)));
                // After a jump, a commit on its way could be taken for that of its slot's next grain.
                if Some(next) != self.connection.cursor && self.connection.in_flight() > 0 {
                    return Ok(false);
                }
                tally.lost += next.index - cursor.index;
                self.connection.cursor = Some(next);
                self.begin_grain(shape, next, head)?
            }
            Essence::Samples(shape) => {
                self.connection.cursor = Some(cursor);
                self.begin_samples(shape, cursor.index, head)?
            }
        };
        self.connection.cursor = next.or(self.connection.cursor);
        Ok(next.is_some())
    }

    fn begin_grain(
        &mut self,
        shape: GrainShape,
        cursor: Position,
        head: u64,
    ) -> Result<Option<Position>, Error> {
        let (index, grain) = (cursor.index, self.reader.peek_grain(cursor.index));
        // On a slow link the oldest grain is overwritten on its way, and so would each after it be.
        let old = head.saturating_sub(index) > u64::from(self.reader.info().length / 2);
        self.connection.lapped =
            matches!(grain, Err(AccessError::TooLate)) || self.connection.lapped && old;
        let slices = match grain {
            _ if self.connection.lapped => 0,
            Ok(grain) if grain.is_invalid() || !grain.is_whole() && index < head => 0,
            Ok(grain) if grain.valid_slices() > cursor.slice => grain.valid_slices(),
            _ => return Ok(None),
        };
        let grain = grain.ok().filter(|_| slices > 0);
        if shape.size() <= SMALL_PAYLOAD {
            let mut file = self.buffer(GRAIN_PAYLOAD + shape.size())?;
            file.fill(0);
            let copied = grain.filter(|grain| grain.copy_to(0, &mut file[GRAIN_PAYLOAD..]).is_ok());
            self.commit_grain(shape, cursor, slices, copied, file);
        } else {
            self.write_slices(shape, cursor, slices, grain)?;
        }
        self.reader.touch();
        Ok(Some(if slices.is_multiple_of(shape.slices) {
            Position::at(index + 1)
        } else {
            Position { index, slice: slices }
        }))
    }

    fn write_slices(
        &mut self,
        shape: GrainShape,
        Position { index, slice }: Position,
        slices: u16,
        grain: Option<Grain<'_>>,
    ) -> Result<(), Error> {
        let (region, step, mut writes) = (self.region(index), Step::Part(self.connection.begun), 0);
        // The slot's old grain must end before the first new byte shows.
        if slice == 0 && slices > 0 {
            let mut header = self.buffer(GRAIN_FIELDS)?;
            header.copy_from_slice(&encode_grain_state(shape, index, 0, 0));
            self.connection.writer.write(header.into(), region.at(0), None, step);
            writes += 1;
        }
        let planes =
            grain.iter().flat_map(|grain| shape.planes(slice..slices).map(|plane| (grain, plane)));
        for (grain, plane) in planes.filter(|(_, plane)| !plane.is_empty()) {
            let to = region.at(GRAIN_PAYLOAD + plane.start);
            self.connection.writer.write(grain.view(plane)?.into(), to, None, step);
            writes += 1;
        }
        self.connection.unconfirmed.push_back(Unconfirmed { index, slices, writes });
        self.commit_confirmed(shape)
    }

    fn confirm(&mut self, number: u64) -> Result<(), Error> {
        self.connection.unconfirmed[(number - self.connection.confirmed) as usize].writes -= 1;
        match self.reader.info().essence {
            Essence::Grains(shape) => self.commit_confirmed(shape),
            Essence::Samples(_) => Ok(()),
        }
    }

    /// The bytes have left the source for good, so if its slot is intact now, they are right.
    fn commit_confirmed(&mut self, shape: GrainShape) -> Result<(), Error> {
        while let Some(Unconfirmed { index, slices, .. }) =
            self.connection.unconfirmed.pop_front_if(|transfer| transfer.writes == 0)
        {
            let intact = self
                .reader
                .peek_grain(index)
                .ok()
                .filter(|grain| slices > 0 && grain.valid_slices() >= slices);
            let header = self.buffer(if intact.is_some() { GRAIN_VALID } else { GRAIN_FIELDS })?;
            self.commit_grain(shape, Position::at(index), slices, intact, header);
            self.connection.confirmed += 1;
        }
        Ok(())
    }

    /// Writes `file` from the start of the slot, as `slices` of the grain if that is `intact`.
    ///
    /// The header lands ahead of the payload, so it counts only the slices that were there before.
    /// The target stores the new count.
    fn commit_grain(
        &mut self,
        shape: GrainShape,
        Position { index, slice }: Position,
        slices: u16,
        intact: Option<Grain<'_>>,
        mut file: Buffer,
    ) {
        // A grain is counted once, with its last transfer.
        let failed = intact.is_none() && slices.is_multiple_of(shape.slices);
        let (flags, slices) =
            intact.map_or((INVALID, 0), |grain| (grain.flags() & !INVALID, slices));
        let (header, len) = (
            encode_grain_state(shape, index, flags, slice.min(slices)),
            file.len().min(GRAIN_FIELDS),
        );
        file[..len].copy_from_slice(&header[..len]);
        let lost = failed && !self.reader.peek_grain(index).is_ok_and(|grain| !grain.is_whole());
        let (delivered, invalid) = ((slices == shape.slices).into(), (failed && !lost).into());
        let immediate = (index % self.target.regions.len() as u64) as u32 | u32::from(slices) << 16;
        let (to, step) = (
            self.region(index).at(0),
            Step::Commit(Tally { delivered, invalid, lost: lost.into() }),
        );
        self.connection.writer.write(file.into(), to, Some(immediate), step);
    }

    /// What the source no longer has goes as silence, as the target would keep old samples there.
    fn begin_samples(
        &mut self,
        shape: SampleShape,
        cursor: u64,
        head: u64,
    ) -> Result<Option<Position>, Error> {
        let (number, oldest) = (self.connection.begun, self.reader.oldest().unwrap_or(0));
        let (region, regions) = (self.region(number), self.target.regions.len() as u64);
        let batch = ((region.len.min(self.pool.largest()) - ENTRY_HEADER) / shape.size()) as u64;
        let start = cursor.max(oldest.saturating_sub(batch * regions));
        let count = if start < oldest { oldest - start } else { head - start }
            .min(batch)
            .min(self.reader.info().capacity().into());
        if count == 0 {
            return Ok(None);
        }
        let mut entry = self.buffer(ENTRY_HEADER + count as usize * shape.size())?;
        let (header, planar) = entry.split_at_mut(ENTRY_HEADER);
        header.copy_from_slice([start + count, count].map(u64::to_ne_bytes).as_flattened());
        let mut tally = Tally { delivered: count, invalid: 0, lost: start - cursor };
        if self
            .reader
            .samples(start + count, count as usize)
            .and_then(|samples| samples.copy_to(planar))
            .is_err()
        {
            planar.fill(0);
            (tally.delivered, tally.lost) = (0, tally.lost + count);
        }
        self.connection.writer.write(
            entry.into(),
            region.at(0),
            Some((number % regions) as u32),
            Step::Commit(tally),
        );
        Ok(Some(Position::at(start + count)))
    }

    fn is_discrete(&self) -> bool {
        matches!(self.reader.info().essence, Essence::Grains(_))
    }

    fn region(&self, number: u64) -> Region {
        self.target.regions[(number % self.target.regions.len() as u64) as usize]
    }

    fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Ok(self.pool.buffer(len).map_err(|error| FabricError::Io(std::io::Error::other(error)))?)
    }
}
