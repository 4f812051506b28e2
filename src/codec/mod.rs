//! Values to payloads and back, with no `std` and no heap.
//!
//! | Codec | Feature | Encodes | Decodes |
//! |---|---|---|---|
//! | [`Raw`] | | `[u8]` | the fragments as they are |
//! | `Rkyv` | `rkyv` | straight into TX memory | validated, in place |
//! | `Postcard` | `postcard` | serde, with large blobs as views | from the fragments |
//! | `Dsdl` | `dsdl` | types that canadensis generates | the same |

#[cfg(feature = "dsdl")]
mod dsdl;
#[cfg(feature = "postcard")]
mod postcard;
#[cfg(feature = "rkyv")]
mod rkyv;

use twinlane_memory::{Buffer, Gather, OutOfMemory, Pool, Scattered, Shared};

#[cfg(feature = "dsdl")]
pub use self::dsdl::Dsdl;
#[cfg(feature = "postcard")]
pub use self::postcard::{Blob, Postcard};
#[cfg(feature = "rkyv")]
pub use self::rkyv::Rkyv;

/// A value cannot be encoded or decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// It takes more bytes than its sender allows.
    #[error("the value does not fit in the {0} bytes allowed for it")]
    TooLarge(usize),
    /// The value refused to be encoded, or the payload is not one of the type.
    #[error("the payload is not a valid value of the type")]
    Invalid,
    /// The sender was built with other format features of rkyv.
    #[error("the sender's rkyv format is {theirs:#04x}, and this one {ours:#04x}")]
    Format {
        /// The sender's mark.
        theirs: u8,
        /// Ours.
        ours: u8,
    },
    /// There is no scratch space.
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
}

/// Turns a `T` into a payload.
pub trait Encode<T: ?Sized> {
    /// The bytes that it will take, if that is cheap to know.
    fn size(value: &T) -> Option<usize> {
        let _ = value;
        None
    }

    /// Encodes into `buffer`. Bytes of the value that lie in `blobs` may become views of those.
    fn encode(
        value: &T,
        blobs: &[Shared],
        buffer: Buffer,
        scratch: &Pool,
    ) -> Result<Gather, CodecError>;
}

/// Turns a payload, which may end in zeros that CAN FD added, into a `T` or a view of one.
pub trait Decode<T: ?Sized> {
    /// What is read.
    type Value<'a>
    where
        T: 'a;

    /// Decodes. It may flatten the payload into `scratch`.
    fn decode<'a>(
        payload: &'a mut Scattered,
        scratch: &Pool,
    ) -> Result<Self::Value<'a>, CodecError>
    where
        T: 'a;
}

/// Bytes as they are.
#[derive(Clone, Copy, Debug)]
pub struct Raw;

impl Encode<[u8]> for Raw {
    fn size(bytes: &[u8]) -> Option<usize> {
        Some(bytes.len())
    }

    #[inline]
    fn encode(
        bytes: &[u8],
        _: &[Shared],
        mut buffer: Buffer,
        _: &Pool,
    ) -> Result<Gather, CodecError> {
        let room = buffer.len();
        buffer.get_mut(..bytes.len()).ok_or(CodecError::TooLarge(room))?.copy_from_slice(bytes);
        buffer.truncate(bytes.len());
        Ok(buffer.into())
    }
}

impl Decode<[u8]> for Raw {
    type Value<'a> = &'a Scattered;

    fn decode<'a>(payload: &'a mut Scattered, _: &Pool) -> Result<&'a Scattered, CodecError>
    where
        [u8]: 'a,
    {
        Ok(payload)
    }
}
