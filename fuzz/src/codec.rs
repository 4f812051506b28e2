//! Encoding, and decoding from fragments.

use arbitrary::Arbitrary;
use twinlane::codec::{CodecError, Decode, Encode};
use twinlane::memory::{Pool, Scattered, Shared};

use crate::{assert_empty, wire};

thread_local! {
    // Kept between runs, so that blocks hold stale bytes as they do in use.
    static POOL: Pool = wire::pool(&[(320, 64), (16 << 10, 8), (256 << 10, 4)]);
}

/// What happens to a payload between two codecs.
#[derive(Arbitrary, Debug)]
pub struct Journey {
    room: u16,
    zeros: u8,
    /// The misalignment and length of each fragment but the last.
    cuts: [(u8, u8); 8],
}

impl Journey {
    /// The bytes of `value`, unless there is no room for them.
    pub fn encode<C: Encode<T>, T: ?Sized>(&self, value: &T, blobs: &[Shared]) -> Option<Vec<u8>> {
        POOL.with(|pool| {
            let buffer = pool.buffer(self.room()).unwrap();
            let bytes = match C::encode(value, blobs, buffer, pool) {
                Ok(payload) => {
                    let mut bytes = vec![0; payload.len()];
                    payload.copy_to(&mut bytes);
                    assert!(C::size(value).is_none_or(|size| size == bytes.len()));
                    Some(bytes)
                }
                Err(error) => {
                    assert_eq!(error, CodecError::TooLarge(self.room()));
                    assert!(C::size(value).is_none_or(|size| size > self.room()));
                    None
                }
            };
            assert_empty([pool]);
            bytes
        })
    }

    /// The size of the buffer that `encode` offers.
    pub fn room(&self) -> usize {
        self.room.into()
    }

    /// `bytes` as they are, and with zeros such as CAN FD adds.
    pub fn paddings(&self, bytes: &[u8]) -> [Vec<u8>; 2] {
        [0, self.zeros].map(|zeros| [bytes, &vec![0; zeros.into()]].concat())
    }

    /// Cuts `bytes` into fragments, and shows `check` what they decode to.
    pub fn decode<C: Decode<T>, T: ?Sized>(
        &self,
        mut bytes: &[u8],
        check: impl FnOnce(Option<C::Value<'_>>),
    ) {
        POOL.with(|pool| {
            let mut payload = Scattered::default();
            let cuts = self.cuts.map(|(skew, len)| (usize::from(skew % 16), usize::from(len)));
            for (skew, len) in cuts.into_iter().chain([(cuts[0].0, usize::MAX)]) {
                let part = bytes.split_off(..len.min(bytes.len())).unwrap();
                let mut block = pool.buffer(skew + part.len()).unwrap();
                block[skew..].copy_from_slice(part);
                payload.push(pool, block.freeze().into_slice(skew..skew + part.len())).unwrap();
            }
            check(C::decode(&mut payload, pool).ok());
            drop(payload);
            assert_empty([pool]);
        });
    }
}
