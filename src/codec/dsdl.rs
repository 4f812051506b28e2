//! DSDL, through the types that `canadensis_codegen_rust` or `canadensis_macro` generate.

use canadensis_encoding::{Deserialize, Serialize};
use twinlane_memory::{Buffer, Gather, Pool, Scattered, Shared};

use super::{CodecError, Decode, Encode};

/// Cyphal's own serialization, which other Cyphal nodes expect.
///
/// canadensis 0.6 panics on a bit array that claims more bits than its type allows. With `std` that
/// becomes an error; without, do not decode types that have variable-length bit arrays.
#[derive(Clone, Copy, Debug)]
pub struct Dsdl;

impl<T: Serialize> Encode<T> for Dsdl {
    fn size(value: &T) -> Option<usize> {
        Some(value.size_bits().div_ceil(8))
    }

    fn encode(value: &T, _: &[Shared], mut buffer: Buffer, _: &Pool) -> Result<Gather, CodecError> {
        let size = value.size_bits().div_ceil(8);
        if size > buffer.len() {
            return Err(CodecError::TooLarge(buffer.len()));
        }
        buffer.truncate(size);
        // Padding bits must not show what the block held before.
        buffer.fill(0);
        value.serialize_to_bytes(&mut buffer);
        Ok(buffer.into())
    }
}

impl<T: Deserialize> Decode<T> for Dsdl {
    type Value<'a>
        = T
    where
        T: 'a;

    fn decode<'a>(payload: &'a mut Scattered, scratch: &Pool) -> Result<T, CodecError>
    where
        T: 'a,
    {
        let bytes = payload.flatten(scratch, 1)?;
        let decode = || T::deserialize_from_bytes(bytes).ok();
        #[cfg(feature = "std")]
        let decode = || std::panic::catch_unwind(decode).ok().flatten();
        decode().ok_or(CodecError::Invalid)
    }
}
