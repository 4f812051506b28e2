//! The test signal: every byte follows from its index and place, so any reader can check it.

use std::f64::consts::TAU;
use std::ops::Range;
use std::time::Instant;

use twinlane::ring::{AccessError, Essence, FlowInfo, FlowKind, FlowWriter, GrainMut};

/// A prime, so that neither a ring's length nor a line's is a multiple of the period.
const PERIOD: usize = 1021;
/// How many periods are written or compared at once.
const REPEATS: usize = 16;
/// The RFC 8331 fields that, as zeros, make a data grain an empty packet.
const EMPTY_PACKET: [u8; 8] = [0; 8];

/// Moving ramps in legal v210 words, or a tone of its own in each audio channel.
pub struct Pattern {
    info: FlowInfo,
    table: Vec<u8>,
}

impl Pattern {
    pub fn new(info: &FlowInfo) -> Self {
        let sine = |step: usize| (step as f64 / PERIOD as f64 * TAU).sin() / 8.0;
        let ramp = |step: usize, speed: usize| 64 + (step * speed % PERIOD * 876 / PERIOD) as u32;
        let word = |step| (ramp(step, 1) | ramp(step, 2) << 10 | ramp(step, 3) << 20).to_le_bytes();
        let table = match info.essence {
            Essence::Grains(_) => (0..PERIOD * (REPEATS + 1)).flat_map(word).collect(),
            Essence::Samples(shape) if shape.word == 4 => {
                (0..PERIOD).flat_map(|step| (sine(step) as f32).to_ne_bytes()).collect()
            }
            Essence::Samples(_) => (0..PERIOD).flat_map(|step| sine(step).to_ne_bytes()).collect(),
        };
        Self { info: *info, table }
    }

    /// Writes `range` of a grain's payload.
    pub fn fill(
        &self,
        grain: &mut GrainMut<'_>,
        index: u64,
        range: Range<usize>,
    ) -> Result<(), AccessError> {
        self.pieces(index, range).try_for_each(|(offset, bytes)| grain.write(offset, bytes))
    }

    /// Writes and commits a whole grain or a batch of samples, and gives the time of the commit.
    pub fn write(
        &self,
        writer: &mut FlowWriter,
        indices: Range<u64>,
    ) -> Result<Instant, AccessError> {
        if self.info.kind == FlowKind::Audio {
            let (planar, now) = (self.samples(indices.clone()), Instant::now());
            return writer.write_samples(indices.end, &planar).map(|()| now);
        }
        let mut grain = writer.open_grain(indices.start)?;
        self.fill(&mut grain, indices.start, 0..self.info.unit_size())?;
        let now = Instant::now();
        grain.commit();
        Ok(now)
    }

    /// Whether `bytes` are the grain, or the planar samples, of `indices`.
    pub fn matches(&self, indices: Range<u64>, bytes: &[u8]) -> bool {
        if self.info.kind == FlowKind::Audio {
            return self.samples(indices) == bytes;
        }
        self.pieces(indices.start, 0..bytes.len())
            .all(|(offset, piece)| bytes[offset..].starts_with(piece))
    }

    fn samples(&self, indices: Range<u64>) -> Vec<u8> {
        let word = self.table.len() / PERIOD;
        let mut planar = Vec::with_capacity(self.info.unit_size() * indices.clone().count());
        for channel in 0..self.info.unit_size() / word {
            for index in indices.clone() {
                let step = ((index % PERIOD as u64) as usize * (10 + channel % 100)
                    + channel / 100)
                    % PERIOD;
                planar.extend_from_slice(&self.table[step * word..][..word]);
            }
        }
        planar
    }

    /// The bytes of `range` of a grain, each piece with its offset.
    fn pieces(&self, index: u64, range: Range<usize>) -> impl Iterator<Item = (usize, &[u8])> {
        let zeros = if self.info.kind == FlowKind::Data { EMPTY_PACKET.len() } else { 0 };
        let (start, piece) = (zeros.clamp(range.start, range.end), PERIOD * 4 * REPEATS);
        let phase = ((index % PERIOD as u64) as usize * 4 * 6 + start) % (PERIOD * 4);
        let ramps = (start..range.end)
            .step_by(piece)
            .map(move |at| (at, &self.table[phase..][..piece.min(range.end - at)]));
        [(range.start, &EMPTY_PACKET[..start - range.start])].into_iter().chain(ramps)
    }
}
