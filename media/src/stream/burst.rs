//! The framing of a stream: a head, some frames, and perhaps the last frame's placed payload.
//!
//! The head says how many bytes are frames, so a receiver reads all of those in one call and
//! still never reads into a placed payload.

use crate::Limits;

pub const HEAD_SIZE: usize = 24;
/// Each frame is preceded by its length.
pub const LENGTH_SIZE: usize = 4;
/// The most bytes of frames in a burst, with their lengths.
pub const MAX_FRAMES_SIZE: usize = (256 << 10) + 4096;
/// The most that a stream takes. While it is slow, it asks for smaller placed payloads.
pub const LIMITS: Limits = Limits::of(MAX_FRAMES_SIZE - LENGTH_SIZE, 1, Some(super::pace::MOST));

const MAGIC: [u8; 4] = *b"twl1";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub frames_size: usize,
    pub placed_size: usize,
    /// Where the placed payload is, in a file that is passed in place of it.
    pub file_offset: Option<u64>,
}

impl Head {
    pub fn encode(&self) -> [u8; HEAD_SIZE] {
        let mut bytes = [0; HEAD_SIZE];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..8].copy_from_slice(&(self.frames_size as u32).to_le_bytes());
        bytes[8..12].copy_from_slice(&(self.placed_size as u32).to_le_bytes());
        bytes[12] = self.file_offset.is_some().into();
        bytes[16..].copy_from_slice(&self.file_offset.unwrap_or(0).to_le_bytes());
        bytes
    }

    /// Whether a head can begin with `bytes`.
    pub fn can_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic)
    }

    pub fn decode(bytes: &[u8; HEAD_SIZE]) -> Option<Self> {
        let word =
            |at: usize| bytes[at..].first_chunk().map(|word| u32::from_le_bytes(*word) as usize);
        let offset = u64::from_le_bytes(*bytes.last_chunk()?);
        let head = Self {
            frames_size: word(4)?,
            placed_size: word(8)?,
            file_offset: (word(12)? == 1).then_some(offset),
        };
        let valid = Self::can_start_with(bytes)
            && word(12)? <= usize::from(head.placed_size > 0)
            && (LENGTH_SIZE + 1..=MAX_FRAMES_SIZE).contains(&head.frames_size)
            && Some(head.placed_size) <= LIMITS.placement;
        valid.then_some(head)
    }
}
