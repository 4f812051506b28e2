//! The records of the flow protocol, and their bytes.

/// The version of the protocol that this crate speaks.
pub const VERSION: u16 = 1;

/// Indices stay below this, so that adding a count to one cannot overflow.
pub const INDEX_LIMIT: u64 = 1 << 63;

/// Bytes that are not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// A kind from a later release, to be skipped.
    #[error("a record of the unknown kind {0}")]
    Unknown(u8),
    /// A greeting in another version of the protocol.
    #[error("the peer speaks version {0} of the flow protocol, and this end version {VERSION}")]
    Version(u16),
    /// Too short, or with a value out of range.
    #[error("the peer sent a malformed record")]
    Malformed,
}

/// A fixed-size, little-endian part of a record.
trait Field: Sized {
    const SIZE: usize;

    fn put(self, bytes: &mut [u8]);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            const SIZE: usize = size_of::<Self>();

            fn put(self, bytes: &mut [u8]) {
                bytes[..Self::SIZE].copy_from_slice(&self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (field, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*field))
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, u64);

/// Types that travel as one byte: the position of their value in a list.
macro_rules! listed_fields {
    ($($listed:ty = $values:expr;)*) => {$(
        impl Field for $listed {
            const SIZE: usize = 1;

            fn put(self, bytes: &mut [u8]) {
                bytes[0] = self as u8;
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                $values.get(usize::from(u8::take(bytes)?)).copied()
            }
        }
    )*};
}

listed_fields! {
    bool = [false, true];
    super::Absence = [super::Absence::Source, super::Absence::Lost];
    Beat = [Beat::Plain, Beat::Probe, Beat::Answer];
    Finding = [Finding::Intact, Finding::Invalid, Finding::Overwritten];
}

/// Why a [`Hello`] is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Beat {
    /// It is due.
    Plain,
    /// To have an answer at once.
    Probe,
    /// A probe has come.
    Answer,
}

/// One entry in the payload of [`Missing`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hole {
    /// The grain, or the sample that the range counts from.
    pub index: u64,
    /// The bytes of the grain, or the samples.
    pub range: core::ops::Range<u32>,
}

impl Hole {
    /// Its bytes, in a record whose index is `base`.
    pub fn encode(&self, base: u64) -> [[u8; 4]; 3] {
        [(self.index - base) as u32, self.range.start, self.range.end].map(u32::to_le_bytes)
    }

    /// The holes in the payload of a record whose index is `base`.
    pub fn decode_all(payload: &[u8], base: u64) -> impl Iterator<Item = Self> + Clone {
        payload.as_chunks().0.as_chunks().0.iter().map(move |words: &[_; 3]| {
            let [ahead, start, end] = words.map(u32::from_le_bytes);
            Self { index: base + u64::from(ahead), range: start..end }
        })
    }
}

/// What the initiator found when it looked at a grain in the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// Still there, so whatever has landed is what the source wrote.
    Intact,
    /// The source marked it invalid, skipped it, or left it unfinished.
    Invalid,
    /// Its slot has been reused.
    Overwritten,
}

macro_rules! records {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }

            impl $name {
                /// The size on the wire, with the kind and without the payload.
                pub const SIZE: usize = 1 $(+ <$type>::SIZE)*;
            }

            impl From<$name> for Record {
                fn from(record: $name) -> Self {
                    Self::$name(record)
                }
            }
        )*

        /// The header of a frame.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Record {
            $($(#[$doc])* $name($name),)*
        }

        impl Record {
            /// The size on the wire, without the payload.
            pub fn size(&self) -> usize {
                match self {
                    $(Self::$name(_) => $name::SIZE,)*
                }
            }

            /// Writes the record to the start of `bytes`.
            ///
            /// # Panics
            /// If `bytes` is shorter than [`size`](Self::size).
            #[inline]
            pub fn encode(&self, bytes: &mut [u8]) {
                match self {
                    $(Self::$name(record) => {
                        bytes[0] = $kind;
                        let mut end = 1;
                        $(
                            end += <$type>::SIZE;
                            record.$field.put(&mut bytes[end - <$type>::SIZE..]);
                        )*
                    })*
                }
            }

            #[inline]
            fn take(bytes: &mut &[u8]) -> Result<Self, DecodeError> {
                match u8::take(bytes).ok_or(DecodeError::Malformed)? {
                    $($kind => Ok(Self::$name($name {
                        $($field: Field::take(bytes).ok_or(DecodeError::Malformed)?,)*
                    })),)*
                    kind => Err(DecodeError::Unknown(kind)),
                }
            }
        }
    };
}

records! {
    /// The greeting and heartbeat, in both directions.
    1 Hello {
        /// [`VERSION`]. It and the kind keep their place in every version.
        version: u16,
        /// A random number that stands for this end's state, the same on all legs.
        session: u64,
        /// This leg's number, from 0.
        leg: u8,
        /// How many legs the initiator has to this target.
        legs: u8,
        /// The sender's clock in nanoseconds.
        clock: u64,
        /// The peer's last `clock` plus the time since it arrived, or zero.
        echo: u64,
        /// Why it is sent.
        beat: Beat,
        /// How many members the initiator knows of, if the leg is a group.
        members: u16,
    }
    /// Offers a flow. The payload is the route, then the definition.
    2 Describe {
        /// Names the flow in the session. It grows, and is never reused.
        channel: u32,
        /// The source's commit batch hint.
        commit_hint: u32,
        /// The source's sync batch hint.
        sync_hint: u32,
        /// Whether the source has just been committed to.
        live: bool,
        /// How many 8-byte domain identities the route has.
        hops: u8,
    }
    /// Names the first grain or sample.
    3 Begin {
        /// The flow.
        channel: u32,
        /// Its index.
        index: u64,
    }
    /// Bytes of a grain, which are the payload.
    4 Slices {
        /// The flow.
        channel: u32,
        /// The grain.
        index: u64,
        /// Where the bytes go in the grain.
        offset: u32,
        /// The slices that the grain has once this transfer is whole.
        slices: u16,
        /// Whether the bytes were copied, and the grain then found intact.
        checked: bool,
        /// Whether they answer [`Missing`].
        resent: bool,
        /// The grain's flags.
        flags: u32,
        /// When the slices were offered, in TAI nanoseconds.
        stamp: u64,
    }
    /// Samples of every channel, which are the payload, one channel after another.
    5 Samples {
        /// The flow.
        channel: u32,
        /// The first sample.
        index: u64,
        /// Samples in each channel.
        count: u32,
        /// Whether they answer [`Missing`].
        resent: bool,
        /// When they were offered, in TAI nanoseconds.
        stamp: u64,
    }
    /// Answers [`Landed`], or stands alone for an invalid grain.
    6 Verdict {
        /// The flow.
        channel: u32,
        /// The grain.
        index: u64,
        /// The slices in question.
        slices: u16,
        /// What the initiator found.
        finding: Finding,
    }
    /// Nothing more will come from before an index.
    7 Skip {
        /// The flow.
        channel: u32,
        /// Where the flow goes on.
        index: u64,
        /// Why.
        absence: super::Absence,
    }
    /// The flow is gone.
    8 End {
        /// The flow.
        channel: u32,
    }
    /// Accepts a flow, and says how far the target has published it.
    9 Progress {
        /// The flow.
        channel: u32,
        /// Whether [`Begin`] has arrived; until then, `index` and `slices` mean nothing.
        begun: bool,
        /// The first grain or sample that is not finished.
        index: u64,
        /// The slices of that grain that are published.
        slices: u16,
        /// How many grains or samples from `index` on the target can hold.
        window: u32,
        /// Grains or samples published whole.
        delivered: u64,
        /// Grains or samples that the source did not have.
        invalid: u64,
        /// Grains or samples that were lost.
        lost: u64,
        /// The smoothed time from offer to publication, in microseconds.
        latency: u32,
    }
    /// Slices have landed unchecked, and wait for a [`Verdict`].
    10 Landed {
        /// The flow.
        channel: u32,
        /// The grain.
        index: u64,
        /// Its slices that have landed.
        slices: u16,
    }
    /// Refuses a flow. The payload is the reason in UTF-8, unless that was given before.
    11 Refuse {
        /// The flow.
        channel: u32,
        /// When to offer it again, in milliseconds.
        retry: u16,
    }
    /// This leg has sent all that it will of what is before a position.
    12 Sent {
        /// The flow.
        channel: u32,
        /// The grain or sample.
        index: u64,
        /// The slices of that grain.
        slices: u16,
        /// The legs that carry the flow, as one bit each.
        carriers: u8,
    }
    /// Asks for what every leg has lost. The payload is a list of [`Hole`]s.
    13 Missing {
        /// The flow.
        channel: u32,
        /// The target's session, which tells the members of a group apart.
        asker: u64,
        /// The first grain or sample that is not finished.
        index: u64,
    }
}

impl Record {
    /// Splits a frame into its record and its payload.
    #[inline]
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8]), DecodeError> {
        if let [1, low, high, ..] = *frame
            && let version = u16::from_le_bytes([low, high])
            && version != VERSION
        {
            return Err(DecodeError::Version(version));
        }
        let mut payload = frame;
        let record = Self::take(&mut payload)?;
        match record {
            Self::Begin(Begin { index, .. })
            | Self::Slices(Slices { index, .. })
            | Self::Samples(Samples { index, .. })
            | Self::Verdict(Verdict { index, .. })
            | Self::Skip(Skip { index, .. })
            | Self::Progress(Progress { index, .. })
            | Self::Landed(Landed { index, .. })
            | Self::Sent(Sent { index, .. })
            | Self::Missing(Missing { index, .. })
                if index >= INDEX_LIMIT =>
            {
                Err(DecodeError::Malformed)
            }
            _ => Ok((record, payload)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_of_the_specification() {
        let landed = Record::from(Landed { channel: 7, index: 90_000_000_000, slices: 1080 });
        let bytes = [0x0a, 7, 0, 0, 0, 0x00, 0x04, 0x6b, 0xf4, 0x14, 0, 0, 0, 0x38, 0x04];
        assert_eq!(Record::decode(&bytes), Ok((landed, &[][..])));
        assert_eq!(Record::decode(&bytes[..14]), Err(DecodeError::Malformed));
        assert_eq!(Record::decode(&[1, 2, 0]), Err(DecodeError::Version(2)));
        assert_eq!(Record::decode(&[200]), Err(DecodeError::Unknown(200)));
    }

    #[test]
    fn whatever_decodes_encodes_to_the_same_bytes() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut kinds = [false; 14];
        for _ in 0..100_000 {
            let mut frame =
                [0; 64].map(|_| if random.bool() { random.u8(..2) } else { random.u8(..) });
            frame[0] = random.u8(..15);
            let frame = &frame[..random.usize(..=64)];
            let Ok((record, payload)) = Record::decode(frame) else { continue };
            let mut again = [0; 64];
            record.encode(&mut again);
            assert_eq!((&again[..record.size()], payload), frame.split_at(record.size()));
            kinds[usize::from(frame[0])] = true;
        }
        assert_eq!(kinds[1..], [true; 13]);
    }
}
