//! The receiving half of a connection: deciding where the payloads that the peer offers go.

use std::ops::Range;
use std::time::Duration;

use twinlane_memory::{LiveView, SpanMut};

use super::memory::Remote;
use super::wire::{self, Envelope, Grant};
use crate::{Body, Counters, InMemory, Instant, Landing, Receiver};

/// The most payloads on offer, and the most writes that are granted, at once.
pub const OFFERS: usize = 64;
pub const GRANTS: usize = 3;
/// The longest header of a placed item.
pub const MAX_HEADER: usize = 64;

/// The bounds on a granted write. Nothing overtakes one, so a slow path gets small ones.
const LEAST_PIECE: usize = 64 << 10;
const MOST_PIECE: usize = 4 << 20;
/// The size of the memory for payloads whose destination the peer cannot write to.
pub const STAGING: usize = 1 << 20;

/// An answer to an offer.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    Grant(u8, Grant),
    Done(u8),
}

impl Reply {
    pub fn add_to(&self, envelope: &mut Envelope) -> Option<()> {
        match *self {
            Self::Grant(offer, grant) => {
                envelope.record(wire::GRANT, offer, Grant::SIZE, 0).map(|body| grant.encode(body))
            }
            Self::Done(offer) => envelope.record(wire::DONE, offer, 0, 0).map(drop),
        }
    }
}

struct Offer {
    id: u8,
    header: heapless::Vec<u8, MAX_HEADER>,
    len: usize,
    /// How much has come through the staging area, if it comes that way.
    staged: Option<usize>,
}

struct Granted {
    offer: u8,
    offset: usize,
    addresses: Range<usize>,
    at: Instant,
}

pub struct Inbound {
    offers: Vec<Offer>,
    granted: [Option<Granted>; GRANTS],
    staging: LiveView,
    max_write: usize,
    piece: usize,
    /// The least time that a write has taken from its grant.
    quickest: Duration,
}

impl Inbound {
    pub fn new(staging: LiveView, max_write: usize) -> Self {
        let (offers, piece) = (Vec::with_capacity(OFFERS), 4 * LEAST_PIECE);
        Self {
            offers,
            granted: Default::default(),
            staging,
            max_write,
            piece,
            quickest: Duration::MAX,
        }
    }

    /// Whether an offer waits for something else than a write of this peer.
    pub fn is_waiting(&self) -> bool {
        !self.offers.is_empty() && self.granted.iter().all(Option::is_none)
    }

    /// Whether the peer may be writing to these addresses.
    pub fn is_writing(&self, range: &Range<usize>) -> bool {
        self.granted.iter().flatten().any(|granted| range.contains(&granted.addresses.start))
    }

    pub fn offered(&mut self, id: u8, mut body: &[u8], counters: &mut Counters) -> Option<()> {
        let len = u32::from_le_bytes(wire::take(&mut body)?) as usize;
        let new = usize::from(id) < OFFERS && self.offers.iter().all(|offer| offer.id != id);
        let header = heapless::Vec::from_slice(body).ok().filter(|_| new && self.max_write > 0)?;
        counters.bytes_received += body.len() as u64;
        self.offers.push(Offer { id, header, len, staged: None });
        Some(())
    }

    /// A granted write is all there.
    pub fn written(
        &mut self,
        now: Instant,
        immediate: u32,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> Option<()> {
        let Granted { offer, offset, addresses, at } =
            self.granted.get_mut(immediate as usize)?.take()?;
        let (offer, len) =
            (self.offers.iter_mut().find(|other| other.id == offer)?, addresses.len());
        counters.bytes_received += len as u64;
        if let Some(staged) = &mut offer.staged {
            let arrived = InMemory::new(self.staging.span().slice(0..len));
            let mut body = Part { arrived, before: offset, after: offer.len - offset - len };
            receiver.place(&offer.header, &mut body);
            counters.bytes_copied += body.arrived.copied() as u64;
            *staged = if body.arrived.remaining() == 0 { offset + len } else { offer.len };
        } else {
            receiver.landed(&offer.header, offset..offset + len);
        }
        self.adapt(now - at, len);
        Some(())
    }

    /// Answers offers in order, for as long as there is a write to grant.
    pub fn answer(
        &mut self,
        now: Instant,
        receiver: &mut dyn Receiver,
        remote: impl Fn(Range<usize>) -> Option<Remote>,
        mut reply: impl FnMut(Reply),
    ) {
        let (mut place, most) = (0, self.piece.min(self.max_write));
        while let Some(slot) = self.granted.iter().position(Option::is_none)
            && let Some(offer) = self.offers.get_mut(place)
        {
            let staging = super::memory::addresses(self.staging.span());
            let landing = match offer.staged {
                Some(staged) if staged == offer.len => Landing::Done,
                Some(_) => Landing::Staged,
                None => receiver.admit(&offer.header, offer.len, most),
            };
            let writing = self.granted.iter().flatten().any(|granted| granted.offer == offer.id);
            let (offset, addresses) = match landing {
                Landing::Done if !writing => {
                    reply(Reply::Done(self.offers.remove(place).id));
                    continue;
                }
                Landing::At(offset, window) => {
                    (offset, window.as_ptr().addr()..window.as_ptr().addr() + window.len())
                }
                Landing::Staged if !writing => {
                    // One at a time, as the receiver takes the parts of a payload in order.
                    if self
                        .granted
                        .iter()
                        .flatten()
                        .any(|granted| granted.addresses.start == staging.start)
                    {
                        return;
                    }
                    let offset = *offer.staged.get_or_insert(0);
                    (
                        offset,
                        staging.start..staging.start + (offer.len - offset).min(most).min(STAGING),
                    )
                }
                Landing::Staged => return,
                Landing::Done | Landing::Later => {
                    place += 1;
                    continue;
                }
            };
            let Some(to) = remote(addresses.clone()) else {
                if offer.staged.is_none() {
                    receiver.landed(&offer.header, offset..offset);
                }
                if writing || offer.staged.replace(0).is_some() {
                    return;
                }
                continue;
            };
            reply(Reply::Grant(
                offer.id,
                Grant {
                    offset: offset as u32,
                    len: addresses.len() as u32,
                    to,
                    immediate: slot as u32,
                },
            ));
            self.granted[slot] = Some(Granted { offer: offer.id, offset, addresses, at: now });
        }
    }

    /// Keeps the writes that are granted to about a millisecond's worth beyond the round trip.
    fn adapt(&mut self, took: Duration, len: usize) {
        self.quickest = self.quickest.min(took);
        if took > self.quickest * 3 + Duration::from_millis(3) {
            self.piece = (self.piece / 2).max(LEAST_PIECE);
        } else if took < self.quickest * 2 + Duration::from_millis(1) && len == self.piece {
            self.piece = (self.piece * 2).min(MOST_PIECE);
        }
    }
}

/// The part of a payload that is in the staging area.
struct Part<'a> {
    arrived: InMemory<'a>,
    before: usize,
    after: usize,
}

impl Body for Part<'_> {
    fn offset(&self) -> usize {
        self.before + self.arrived.offset()
    }

    fn remaining(&self) -> usize {
        self.arrived.remaining() + self.after
    }

    fn write_to(&mut self, window: SpanMut<'_>) -> usize {
        self.arrived.write_to(window)
    }

    fn skip(&mut self, len: usize) -> usize {
        self.arrived.skip(len)
    }
}
