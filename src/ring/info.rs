//! The geometry of a flow.

use std::time::Duration;

use uuid::Uuid;

use super::format::{GRAIN_PAYLOAD, HEADER_SIZE};
use super::{FlowDefinition, FlowError, GrainShape, Rate, WriterOptions};

/// The most grains in a ring.
pub const MAX_SLOTS: u32 = 16_384;
/// The most channels in an audio flow.
pub const MAX_CHANNELS: u32 = 4096;
/// The most samples per channel in a ring: over eleven minutes at 192 kHz.
pub(super) const MAX_SAMPLES: u32 = 1 << 28;
/// With fewer, a writer would overwrite the only grain that there is to read.
const MIN_SLOTS: u64 = 2;

/// What a flow carries.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum FlowKind {
    Video = 1,
    Audio = 2,
    Data = 3,
}

/// The channels of an audio flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleShape {
    /// How many there are.
    pub channels: u32,
    /// Bytes in one sample of one channel.
    pub word: u32,
}

impl SampleShape {
    /// Bytes in one sample of every channel.
    pub fn size(&self) -> usize {
        self.channels as usize * self.word as usize
    }
}

/// What a flow is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Essence {
    /// Video and data.
    Grains(GrainShape),
    /// Audio.
    Samples(SampleShape),
}

/// A flow's geometry: a private copy of its header, checked once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowInfo {
    /// The flow's ID.
    pub id: Uuid,
    /// What it carries.
    pub kind: FlowKind,
    /// Grains or samples per second. For interlaced video a grain is a field.
    pub rate: Rate,
    /// What it is made of.
    pub essence: Essence,
    /// The grains in the ring, or its samples per channel.
    pub length: u32,
    /// The most slices or samples that the writer commits at once.
    pub commit_hint: u32,
    /// The slices or samples that are best sent at once.
    pub sync_hint: u32,
}

impl FlowInfo {
    pub(super) fn new(
        definition: &FlowDefinition,
        history: Duration,
        options: &WriterOptions,
    ) -> Result<Self, FlowError> {
        let (rate, essence) = (definition.rate(), definition.essence());
        let (length, limit, unit, batch) = match essence {
            Essence::Grains(shape) => {
                (rate.count_in(history).max(MIN_SLOTS), MAX_SLOTS, "grains", shape.slices.into())
            }
            Essence::Samples(shape) => {
                let page = u64::from(4096 / shape.word);
                let length = rate.count_in(history * 2).max(1).div_ceil(page).saturating_mul(page);
                (
                    length,
                    MAX_SAMPLES,
                    "samples",
                    rate.count_in(Duration::from_millis(10)).max(1) as u32,
                )
            }
        };
        if length > limit.into() {
            return Err(FlowError::TooLong { wanted: length, limit: limit.into(), unit });
        }
        let hints = (options.commit_hint, options.sync_hint);
        if matches!(hints, (Some(0), _) | (_, Some(0)))
            || hints.0.zip(hints.1).is_some_and(|(c, s)| s % c != 0)
        {
            return Err(FlowError::Hints);
        }
        let (commit_hint, sync_hint) = (hints.0.unwrap_or(batch), hints.1.unwrap_or(batch));
        let (id, kind) = (definition.id(), definition.kind());
        Ok(Self { id, kind, rate, essence, length: length as u32, commit_hint, sync_hint })
    }

    /// How many grains or samples back from the head can be read.
    pub fn capacity(&self) -> u32 {
        match self.essence {
            Essence::Grains(_) => self.length,
            Essence::Samples(_) => self.length / 2,
        }
    }

    /// How long a grain or sample stays readable.
    pub fn history(&self) -> Duration {
        self.rate.duration_of(self.capacity().into())
    }

    /// The bytes of one grain, or of one sample of every channel.
    pub fn unit_size(&self) -> usize {
        match self.essence {
            Essence::Grains(shape) => shape.size(),
            Essence::Samples(shape) => shape.size(),
        }
    }

    /// The size of the flow's files together.
    pub fn ring_size(&self) -> u64 {
        HEADER_SIZE as u64 + u64::from(self.ring_files()) * self.file_size() as u64
    }

    /// How many files hold the essence.
    pub(crate) fn ring_files(&self) -> u32 {
        if self.kind == FlowKind::Audio { 1 } else { self.length }
    }

    pub(super) fn file_size(&self) -> usize {
        match self.essence {
            Essence::Grains(shape) => GRAIN_PAYLOAD + shape.size(),
            Essence::Samples(shape) => shape.size() * self.length as usize,
        }
    }

    /// Whether the flow has the format that `definition` gives.
    pub(crate) fn has_format_of(&self, definition: &FlowDefinition) -> bool {
        (self.kind, self.rate, self.essence)
            == (definition.kind(), definition.rate(), definition.essence())
    }
}
