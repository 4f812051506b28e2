//! The bytes of MXL's flow header and grain headers, in host order.

use uuid::Uuid;

use super::info::MAX_SAMPLES;
use super::{Essence, FlowInfo, FlowKind, GrainShape, MAX_CHANNELS, MAX_SLOTS, Rate, SampleShape};

pub const HEADER_SIZE: usize = 2064;
const VERSION: u32 = 1;

const SIZE: usize = 4;
const ID: usize = 8;
const KIND: usize = 24;
const NUMERATOR: usize = 32;
const DENOMINATOR: usize = 40;
const COMMIT_HINT: usize = 48;
const SYNC_HINT: usize = 52;
const PAYLOAD_LOCATION: usize = 56;
const DEVICE: usize = 60;
const SLICE_SIZES: usize = 136;
const SLOTS: usize = 152;
const CHANNELS: usize = 136;
const SAMPLES: usize = 140;
pub const HEAD: usize = 200;
pub const LAST_WRITE: usize = 208;
pub const LAST_READ: usize = 216;
pub const INODE: usize = 2048;
pub const COUNTER: usize = 2056;

/// The part of a grain's header that is not reserved.
pub const GRAIN_FIELDS: usize = 28;
pub const GRAIN_INDEX: usize = 8;
pub const GRAIN_FLAGS: usize = 16;
const GRAIN_SIZE: usize = 20;
const GRAIN_SLICES: usize = 24;
pub const GRAIN_VALID: usize = 26;
pub const GRAIN_PAYLOAD: usize = 8192;
pub const INVALID: u32 = 1;

/// An 8K grain with alpha is half of this.
const MAX_GRAIN_SIZE: u64 = 255 << 20;

fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}

fn get<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| bytes[at + byte])
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(get(bytes, at))
}

pub fn encode_header(info: &FlowInfo, inode: u64, now: u64) -> [u8; HEADER_SIZE] {
    let mut bytes = [0; HEADER_SIZE];
    let geometry = match info.essence {
        Essence::Grains(GrainShape { slice_sizes: [first, second], .. }) => {
            [(SLICE_SIZES, first), (SLICE_SIZES + 4, second), (SLOTS, info.length)]
        }
        Essence::Samples(shape) => [(CHANNELS, shape.channels), (SAMPLES, info.length), (SLOTS, 0)],
    };
    let common = [
        (0, VERSION),
        (SIZE, INODE as u32),
        (KIND, info.kind as u32),
        (COMMIT_HINT, info.commit_hint),
        (SYNC_HINT, info.sync_hint),
        (DEVICE, u32::MAX),
    ];
    common
        .into_iter()
        .chain(geometry)
        .for_each(|(at, value)| put(&mut bytes, at, value.to_ne_bytes()));
    let (numerator, denominator) = (info.rate.numerator().into(), info.rate.denominator().into());
    let wide = [
        (NUMERATOR, numerator),
        (DENOMINATOR, denominator),
        (LAST_WRITE, now),
        (LAST_READ, now),
        (INODE, inode),
    ];
    wide.into_iter().for_each(|(at, value)| put(&mut bytes, at, value.to_ne_bytes()));
    put(&mut bytes, ID, info.id.into_bytes());
    bytes
}

pub fn encode_grain_header(shape: GrainShape) -> [u8; GRAIN_FIELDS] {
    let mut bytes = [0; GRAIN_FIELDS];
    for (at, value) in [(0, VERSION), (SIZE, 4096), (GRAIN_SIZE, shape.size() as u32)] {
        put(&mut bytes, at, value.to_ne_bytes());
    }
    put(&mut bytes, GRAIN_SLICES, shape.slices.to_ne_bytes());
    bytes
}

/// The header of a slot that holds a grain.
pub fn encode_grain_state(
    shape: GrainShape,
    index: u64,
    flags: u32,
    valid: u16,
) -> [u8; GRAIN_FIELDS] {
    let mut bytes = encode_grain_header(shape);
    put(&mut bytes, GRAIN_INDEX, index.to_ne_bytes());
    put(&mut bytes, GRAIN_FLAGS, flags.to_ne_bytes());
    put(&mut bytes, GRAIN_VALID, valid.to_ne_bytes());
    bytes
}

/// The geometry in a header. The slice count of grains and the word size of samples are not
/// there, and are left zero.
pub fn decode_header(bytes: &[u8; HEADER_SIZE]) -> Result<FlowInfo, String> {
    let in_range = |name: &str, at, most: u32| match word(bytes, at) {
        value if (1..=most).contains(&value) => Ok(value),
        value => Err(format!("its {name} is {value}, and must be 1 to {most}")),
    };
    check_version(bytes)?;
    if word(bytes, PAYLOAD_LOCATION) != 0 {
        return Err("its payload is in device memory".into());
    }
    let kind = [FlowKind::Video, FlowKind::Audio, FlowKind::Data]
        [in_range("format", KIND, 3)? as usize - 1];
    let part = |at| u32::try_from(i64::from_ne_bytes(get(bytes, at))).unwrap_or(0);
    let rate = Rate::new(part(NUMERATOR), part(DENOMINATOR))
        .ok_or("its rate is zero, negative or too large")?;
    let (essence, length) = if kind == FlowKind::Audio {
        let channels = in_range("channel count", CHANNELS, MAX_CHANNELS)?;
        (
            Essence::Samples(SampleShape { channels, word: 0 }),
            in_range("buffer length", SAMPLES, MAX_SAMPLES)?,
        )
    } else {
        if get(bytes, SLICE_SIZES + 8) != [0; 8] {
            return Err("it has more than two planes".into());
        }
        let slice_sizes =
            [in_range("slice size", SLICE_SIZES, u32::MAX)?, word(bytes, SLICE_SIZES + 4)];
        (
            Essence::Grains(GrainShape { slice_sizes, slices: 0 }),
            in_range("grain count", SLOTS, MAX_SLOTS)?,
        )
    };
    let (commit_hint, sync_hint) = (word(bytes, COMMIT_HINT).max(1), word(bytes, SYNC_HINT).max(1));
    Ok(FlowInfo {
        id: Uuid::from_bytes(get(bytes, ID)),
        kind,
        rate,
        essence,
        length,
        commit_hint,
        sync_hint,
    })
}

/// The shape that a grain's header gives, if it agrees with the flow's slice sizes.
pub fn decode_grain_header(
    bytes: &[u8; GRAIN_FIELDS],
    slice_sizes: [u32; 2],
) -> Result<GrainShape, String> {
    check_version(bytes)?;
    let slices = u16::from_ne_bytes(get(bytes, GRAIN_SLICES));
    let size = u64::from(slices) * slice_sizes.map(u64::from).iter().sum::<u64>();
    if size != u64::from(word(bytes, GRAIN_SIZE)) || !(1..=MAX_GRAIN_SIZE).contains(&size) {
        return Err(format!(
            "{slices} slices do not make a grain of {} bytes",
            word(bytes, GRAIN_SIZE)
        ));
    }
    Ok(GrainShape { slice_sizes, slices })
}

fn check_version(bytes: &[u8]) -> Result<(), String> {
    match word(bytes, 0) {
        VERSION => Ok(()),
        version => Err(format!("its version is {version}, and only {VERSION} is known")),
    }
}
