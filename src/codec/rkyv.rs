//! rkyv: the archive, its length as a little-endian u32, and one byte that is never zero.
//!
//! An archive's root is at its end, so padding or a cut would give wrong values that validate. And
//! any crate in a build can change rkyv's format for all. The trailer shows both.

use core::mem::MaybeUninit;

use rkyv::api::low::{LowSerializer, LowValidator, access, to_bytes_in_with_alloc};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::Failure;
use rkyv::ser::allocator::SubAllocator;
use rkyv::ser::writer;
use rkyv::{Archive, Archived, Serialize};
use twinlane_memory::{Buffer, Gather, Pool, Scattered, Shared};

use super::{CodecError, Decode, Encode};

const TRAILER: usize = 5;
/// The largest alignment of rkyv's own types.
const ALIGN: usize = 16;
/// For the resolvers of collections, if the stack's share is too small.
const STACK_SCRATCH: usize = 256;

/// Serializes straight into TX memory, and validates and reads in place on receipt. A payload of
/// several frames, or one that is not aligned, is copied once first.
#[derive(Clone, Copy, Debug)]
pub struct Rkyv;

/// The pointer width in bytes, then bits for alignment and for big-endian numbers.
fn format() -> u8 {
    let aligned = align_of::<Archived<u32>>() > 1;
    let mut probe = [MaybeUninit::uninit(); 2 * ALIGN];
    let skip = probe.as_ptr().align_offset(ALIGN);
    let one = serialize(&1u16, writer::Buffer::from(&mut probe[skip..]), SubAllocator::empty());
    0x80 | size_of::<Archived<usize>>() as u8
        | u8::from(aligned) << 4
        | u8::from(one.is_ok_and(|one| one[0] == 0)) << 5
}

type Serializer<'a, 'b> = LowSerializer<writer::Buffer<'a>, SubAllocator<'b>, Failure>;

fn serialize<'a, 'b>(
    value: &impl Serialize<Serializer<'a, 'b>>,
    output: writer::Buffer<'a>,
    scratch: SubAllocator<'b>,
) -> Result<writer::Buffer<'a>, Failure> {
    to_bytes_in_with_alloc(value, output, scratch)
}

impl<T: for<'a, 'b> Serialize<Serializer<'a, 'b>>> Encode<T> for Rkyv {
    fn encode(
        value: &T,
        _: &[Shared],
        mut buffer: Buffer,
        scratch: &Pool,
    ) -> Result<Gather, CodecError> {
        let (most, mut on_stack) = (buffer.len(), [MaybeUninit::uninit(); STACK_SCRATCH]);
        let mut write = |space: &mut [MaybeUninit<u8>]| {
            let room = &mut buffer[..most.saturating_sub(TRAILER)];
            serialize(value, writer::Buffer::from(room), SubAllocator::new(space))
                .map(|written| written.len())
        };
        let len = match write(&mut on_stack) {
            Ok(len) if most >= TRAILER => len,
            // No resolver is larger than a few times what it resolves to.
            _ => twinlane_memory::Arena::new(scratch.buffer(most.saturating_mul(2))?)
                .lend(write)
                .or(Err(CodecError::TooLarge(most)))?,
        };
        let [a, b, c, d] = u32::try_from(len).or(Err(CodecError::TooLarge(most)))?.to_le_bytes();
        buffer.get_mut(len..len + TRAILER).ok_or(CodecError::TooLarge(most))?.copy_from_slice(&[
            a,
            b,
            c,
            d,
            format(),
        ]);
        buffer.truncate(len + TRAILER);
        Ok(buffer.into())
    }
}

impl<T: Archive<Archived: for<'a> CheckBytes<LowValidator<'a, Failure>>>> Decode<T> for Rkyv {
    type Value<'a>
        = &'a T::Archived
    where
        T: 'a;

    fn decode<'a>(payload: &'a mut Scattered, scratch: &Pool) -> Result<&'a T::Archived, CodecError>
    where
        T: 'a,
    {
        let bytes = payload.flatten(scratch, ALIGN)?;
        let unpadded =
            &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
        let (archive, [a, b, c, d, theirs]) =
            unpadded.split_last_chunk().ok_or(CodecError::Invalid)?;
        if u32::from_le_bytes([*a, *b, *c, *d]) as usize != archive.len() {
            return Err(CodecError::Invalid);
        }
        if *theirs != format() {
            return Err(CodecError::Format { theirs: *theirs, ours: format() });
        }
        access::<T::Archived, Failure>(archive).or(Err(CodecError::Invalid))
    }
}
