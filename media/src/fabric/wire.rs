//! The bytes of messages and of the side channel, as `docs/fabric.md` specifies them.

use std::ops::Range;

use twinlane_memory::Buffer;

use super::Provider;
use super::memory::Remote;

pub const VERSION: u8 = 1;
/// The bytes before a record's body, and those after a message's last.
pub const HEAD: usize = 8;
pub const TRAILER: usize = 12;
/// Records start on multiples of this, which lets a Cyphal payload be used in place.
const ALIGN: usize = 16;
/// What a message holds besides its largest frame.
pub const OVERHEAD: usize = 128;

pub const FRAME: u8 = 0;
pub const OFFER: u8 = 1;
pub const GRANT: u8 = 2;
pub const DONE: u8 = 3;

/// Takes a field off the front of `bytes`.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

/// Where part of an offered payload may be written.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub offset: u32,
    pub len: u32,
    pub to: Remote,
    pub immediate: u32,
}

impl Grant {
    pub const SIZE: usize = 28;

    pub fn encode(&self, body: &mut [u8]) {
        let Self { offset, len, to, immediate } = self;
        let fields: [&[u8]; 5] = [
            &offset.to_le_bytes(),
            &len.to_le_bytes(),
            &to.address.to_le_bytes(),
            &to.key.to_le_bytes(),
            &immediate.to_le_bytes(),
        ];
        twinlane_memory::concatenate(body, &fields);
    }

    pub fn decode(mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        Some(Self {
            offset: u32::from_le_bytes(take(body)?),
            len: u32::from_le_bytes(take(body)?),
            to: Remote {
                address: u64::from_le_bytes(take(body)?),
                key: u64::from_le_bytes(take(body)?),
            },
            immediate: u32::from_le_bytes(take(body)?),
        })
    }
}

/// A message that is being filled.
pub struct Envelope {
    block: Buffer,
    pub len: usize,
    /// The most bytes that the peer receives at once.
    most: usize,
}

impl Envelope {
    pub fn new(block: Buffer, most: usize) -> Self {
        Self { block, len: 0, most }
    }

    /// Adds a record whose body has `own` bytes here and `viewed` elsewhere, and gives the former.
    pub fn record(&mut self, kind: u8, offer: u8, own: usize, viewed: usize) -> Option<&mut [u8]> {
        let start = self.len.next_multiple_of(ALIGN);
        let end = start + HEAD + own;
        if end + TRAILER > self.block.len() || end + viewed + TRAILER > self.most {
            return None;
        }
        // The padding must not show what the block held before.
        self.block[self.len..start].fill(0);
        self.len = end;
        let (head, body) = self.block[start..end].split_at_mut(HEAD);
        twinlane_memory::concatenate(
            head,
            &[&[kind, offer, 0, 0], &((own + viewed) as u32).to_le_bytes()],
        );
        Some(body)
    }

    pub fn seal(mut self, credits: usize, token: u64) -> Buffer {
        twinlane_memory::concatenate(
            &mut self.block[self.len..],
            &[&(credits as u32).to_le_bytes(), &token.to_le_bytes()],
        );
        self.block.truncate(self.len + TRAILER);
        self.block
    }
}

/// The length of a message's records, and the credits that it returns, if it has `token`.
pub fn unseal(message: &[u8], token: u64) -> Option<(usize, usize)> {
    let (rest, theirs) = message.split_last_chunk()?;
    let (records, credits) = rest.split_last_chunk()?;
    (u64::from_le_bytes(*theirs) == token)
        .then_some((records.len(), u32::from_le_bytes(*credits) as usize))
}

/// The kind, offer and body of the first record that starts at `after` or later.
pub fn record(records: &[u8], after: usize) -> Option<(u8, u8, Range<usize>)> {
    let start = after.next_multiple_of(ALIGN);
    let [kind, offer, _, _, len @ ..] = *records.get(start..)?.first_chunk::<HEAD>()?;
    let end = (start + HEAD).checked_add(u32::from_le_bytes(len) as usize)?;
    (end <= records.len()).then_some((kind, offer, start + HEAD..end))
}

/// What one end can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    pub provider: Provider,
    /// The most bytes in a remote write, or zero.
    pub max_write: u32,
    /// The messages that it can receive before it returns a credit, and their size.
    pub depth: u32,
    pub message_size: u32,
    pub library: u32,
    /// What every message to it ends with.
    pub token: u64,
    pub name: Vec<u8>,
}

/// A frame of the side channel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Side {
    /// From the end that dials: the providers that it has, as bits.
    Hello {
        version: u8,
        providers: u8,
    },
    Terms(Terms),
    Refusal(String),
    /// It polls no more, having seen this many messages and writes.
    Asleep(u64),
    Wake,
}

impl Side {
    pub fn encode(&self, mut put: impl FnMut(&[&[u8]])) {
        match self {
            Self::Hello { version, providers } => put(&[&[0xf0, *version, *providers]]),
            Self::Terms(terms) => {
                let words = [terms.max_write, terms.depth, terms.message_size, terms.library]
                    .map(u32::to_le_bytes);
                put(&[
                    &[0xf1, terms.provider as u8],
                    words.as_flattened(),
                    &terms.token.to_le_bytes(),
                    &terms.name,
                ])
            }
            Self::Refusal(reason) => put(&[&[0xf2], reason.as_bytes()]),
            Self::Asleep(seen) => put(&[&[0xf3], &seen.to_le_bytes()]),
            Self::Wake => put(&[&[0xf4]]),
        }
    }

    pub fn decode(frame: &[u8]) -> Option<Self> {
        let (kind, mut body) = frame.split_first().filter(|_| frame.len() <= 1024)?;
        let body = &mut body;
        Some(match kind {
            0xf0 => take(body).map(|[version, providers]| Self::Hello { version, providers })?,
            0xf1 => Self::Terms(Terms {
                provider: *Provider::ALL.get(usize::from(u8::from_le_bytes(take(body)?)))?,
                max_write: u32::from_le_bytes(take(body)?),
                depth: u32::from_le_bytes(take(body)?),
                message_size: u32::from_le_bytes(take(body)?),
                library: u32::from_le_bytes(take(body)?),
                token: u64::from_le_bytes(take(body)?),
                name: body.to_vec(),
            }),
            0xf2 => Self::Refusal(String::from_utf8_lossy(body).into()),
            0xf3 => Self::Asleep(u64::from_le_bytes(take(body)?)),
            0xf4 => Self::Wake,
            _ => return None,
        })
    }
}
