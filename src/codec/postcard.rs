//! serde, in postcard's format and nothing more.

use core::ops::Range;

use postcard::{de_flavors, ser_flavors};
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use twinlane_memory::{Buffer, Gather, MAX_VIEWS, Pool, Scattered, Shared};

use super::{CodecError, Decode, Encode};

/// Anything shorter is quicker to copy.
const LEAST_VIEW: usize = 256;

/// Encodes any serde type. Byte strings and text that lie in one of the given blobs go as views,
/// as far as a gather list has room: one anywhere, and a second if it ends the value.
///
/// It decodes from the fragments as they are, but for a string that spans two of them.
#[derive(Clone, Copy, Debug)]
pub struct Postcard;

/// Bytes that serde takes as one string, where it would take a slice byte by byte. They decode as
/// any sequence of `u8`.
#[derive(Clone, Copy, Debug)]
pub struct Blob<'a>(pub &'a [u8]);

impl Serialize for Blob<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<T: Serialize + ?Sized> Encode<T> for Postcard {
    fn encode(value: &T, blobs: &[Shared], buffer: Buffer, _: &Pool) -> Result<Gather, CodecError> {
        let most = buffer.len();
        let output = Output { buffer, len: 0, blobs, views: heapless::Vec::new() };
        postcard::serialize_with_flavor(value, output).map_err(|error| match error {
            postcard::Error::SerializeBufferFull => CodecError::TooLarge(most),
            _ => CodecError::Invalid,
        })
    }
}

struct Output<'a> {
    buffer: Buffer,
    len: usize,
    blobs: &'a [Shared],
    /// Each with the place in the buffer that it belongs at.
    views: heapless::Vec<(usize, Shared), { MAX_VIEWS / 2 }>,
}

impl Output<'_> {
    /// Makes room for `len` more bytes of the buffer.
    fn take(&mut self, len: usize) -> postcard::Result<&mut [u8]> {
        // A gather list has no room for bytes after a second view, so that is copied after all.
        if let Some((_, view)) = self.views.is_full().then(|| self.views.pop()).flatten() {
            self.take(view.len())?.copy_from_slice(&view);
        }
        self.len += len;
        self.buffer.get_mut(self.len - len..self.len).ok_or(postcard::Error::SerializeBufferFull)
    }
}

fn place_in(blob: &[u8], bytes: &[u8]) -> Option<Range<usize>> {
    let start = bytes.as_ptr().addr().checked_sub(blob.as_ptr().addr())?;
    (start + bytes.len() <= blob.len()).then_some(start..start + bytes.len())
}

impl ser_flavors::Flavor for Output<'_> {
    type Output = Gather;

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        let blobs =
            if bytes.len() >= LEAST_VIEW && !self.views.is_full() { self.blobs } else { &[] };
        match blobs.iter().find_map(|blob| Some(blob.slice(place_in(blob, bytes)?))) {
            Some(view) => self.views.extend([(self.len, view)]),
            None => self.take(bytes.len())?.copy_from_slice(bytes),
        }
        Ok(())
    }

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.take(1).map(|room| room[0] = byte)
    }

    fn finalize(self) -> postcard::Result<Gather> {
        let (own, mut payload, mut start) = (self.buffer.freeze(), Gather::new(), 0);
        let mut push =
            |view: Shared| payload.push(view).or(Err(postcard::Error::SerializeBufferFull));
        for (end, view) in self.views {
            push(own.slice(start..end)).and_then(|()| push(view))?;
            start = end;
        }
        push(own.into_slice(start..self.len)).map(|()| payload)
    }
}

impl<T: DeserializeOwned> Decode<T> for Postcard {
    type Value<'a>
        = T
    where
        T: 'a;

    fn decode<'a>(payload: &'a mut Scattered, scratch: &Pool) -> Result<T, CodecError>
    where
        T: 'a,
    {
        let input = Input {
            current: &[],
            rest: payload.fragments().map(|fragment| &**fragment),
            left: payload.len(),
            pool: scratch,
            joined: None,
        };
        let mut deserializer = postcard::Deserializer::from_flavor(input);
        match T::deserialize(&mut deserializer) {
            Ok(value) => Ok(value),
            // The type insists on borrowing a string that spans two fragments.
            Err(postcard::Error::WontImplement) => {
                drop(deserializer);
                postcard::from_bytes(payload.flatten(scratch, 1)?).or(Err(CodecError::Invalid))
            }
            Err(_) => Err(CodecError::Invalid),
        }
    }
}

struct Input<'a, 'p, I> {
    current: &'a [u8],
    rest: I,
    left: usize,
    pool: &'p Pool,
    /// The last value that spanned two fragments.
    joined: Option<Buffer>,
}

impl<'a, I: Iterator<Item = &'a [u8]>> Input<'a, '_, I> {
    /// Up to `len` bytes, as far as they are in one piece.
    fn piece(&mut self, len: usize) -> postcard::Result<&'a [u8]> {
        if len > self.left {
            return Err(postcard::Error::DeserializeUnexpectedEnd);
        }
        if self.current.is_empty() {
            self.current = self.rest.next().unwrap_or_default();
        }
        let piece;
        (piece, self.current) = self.current.split_at(len.min(self.current.len()));
        self.left -= piece.len();
        Ok(piece)
    }
}

impl<'a, 'p: 'a, I: Iterator<Item = &'a [u8]> + 'a> de_flavors::Flavor<'a> for Input<'a, 'p, I> {
    type Remainder = ();
    type Source = ();

    fn pop(&mut self) -> postcard::Result<u8> {
        self.piece(1).map(|piece| piece[0])
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }

    fn try_take_n(&mut self, len: usize) -> postcard::Result<&'a [u8]> {
        Some(self.piece(len)?)
            .filter(|piece| piece.len() == len)
            .ok_or(postcard::Error::WontImplement)
    }

    fn try_take_n_temp<'b>(&'b mut self, len: usize) -> postcard::Result<&'b [u8]>
    where
        'a: 'b,
    {
        let (mut piece, mut filled) = (self.piece(len)?, 0);
        if piece.len() == len {
            return Ok(piece);
        }
        let mut joined = self.pool.buffer(len).or(Err(postcard::Error::WontImplement))?;
        while !piece.is_empty() {
            joined[filled..filled + piece.len()].copy_from_slice(piece);
            filled += piece.len();
            piece = self.piece(len - filled)?;
        }
        Ok(self.joined.insert(joined))
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
