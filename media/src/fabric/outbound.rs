//! The sending half of a connection: frames and offers in messages, and the writes that are granted.

use heapless::Deque;
use twinlane_memory::{Gather, Pool, concatenate};

use super::FabricError;
use super::endpoint::Endpoint;
use super::inbound::{GRANTS, MAX_HEADER, OFFERS, Reply};
use super::memory::addresses;
use super::operations::{Destination, Parts};
use super::wire::{self, Envelope, Grant, Terms};
use crate::{Counters, Limits, TxItem};

/// The size of a message that small frames share.
pub const ENVELOPE: usize = 64 << 10;
/// Up to this size, a frame is copied so that it can share a message.
const COALESCED: usize = 4096 + 128;

/// What an operation was for.
#[derive(Debug)]
pub enum Purpose {
    Message { frames: u64, bytes: u64 },
    Write { offer: u8, bytes: u64 },
}

/// An item whose payload waits for the peer to say where it goes.
struct Offer {
    item: TxItem,
    /// Those that are granted and have not completed.
    writes: usize,
    done: bool,
}

pub struct Outbound {
    pub limits: Limits,
    envelopes: Pool,
    peer: Terms,
    gather: usize,
    pub confirm: bool,
    /// Whether it sends a first message even if it has nothing to say.
    pub greets: bool,
    /// The messages that the peer has receives for.
    credits: usize,
    /// The receives that were posted again since the peer was last told, and how many are worth a message.
    pub owed: usize,
    owed_at_most: usize,
    /// An item that was taken, and is for the next message.
    carried: Option<TxItem>,
    /// What the provider had no room for.
    next: Option<(Parts, Destination, Purpose)>,
    offers: Box<[Option<Offer>]>,
    grants: Deque<(u8, Grant), GRANTS>,
    pub replies: Deque<Reply, { OFFERS + GRANTS }>,
    /// Messages and writes so far.
    pub posted: u64,
}

impl Outbound {
    pub fn new(limits: Limits, envelopes: Pool, gather: usize, own: &Terms, peer: Terms) -> Self {
        Self {
            limits,
            envelopes,
            gather,
            confirm: false,
            greets: false,
            credits: peer.depth as usize,
            peer,
            owed: 0,
            owed_at_most: own.depth as usize / 2,
            carried: None,
            next: None,
            offers: (0..OFFERS).map(|_| None).collect(),
            grants: Deque::new(),
            replies: Deque::new(),
            posted: 0,
        }
    }

    /// Whether the provider has refused something for now.
    pub fn is_blocked(&self) -> bool {
        self.next.is_some()
    }

    /// Whether anything that it holds lies at these addresses.
    pub fn is_reading(&self, range: &std::ops::Range<usize>) -> bool {
        let items = self.offers.iter().flatten().map(|offer| &offer.item).chain(&self.carried);
        let lists = items.map(TxItem::payload).chain(self.next.iter().map(|next| &next.0.views));
        lists.flat_map(Gather::views).any(|view| range.contains(&addresses(view.span()).start))
    }

    /// Posts all that there is room for.
    pub fn submit(
        &mut self,
        endpoint: &mut Endpoint<Purpose>,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> Result<(), FabricError> {
        while endpoint.can_transmit() {
            // Messages go first: they are small, and the peer's writes wait for some of them.
            if self.next.is_none() {
                self.next = self.message(items, counters).or_else(|| self.write());
            }
            if !endpoint.transmit(&mut self.next)? {
                break;
            }
            self.posted += 1;
        }
        Ok(())
    }

    pub fn credit(&mut self, credits: usize) -> Option<()> {
        self.credits += credits;
        (self.credits <= self.peer.depth as usize).then_some(())
    }

    pub fn granted(&mut self, offer: u8, grant: Grant, max_write: u32) -> Option<()> {
        let held = self.offers.get_mut(usize::from(offer))?.as_mut().filter(|held| !held.done)?;
        let end =
            grant.offset.checked_add(grant.len).filter(|_| (1..=max_write).contains(&grant.len))?;
        held.writes += 1;
        (end as usize <= held.item.payload().len())
            .then(|| self.grants.push_back((offer, grant)).ok())?
    }

    /// The peer wants no more of an offer.
    pub fn finish(&mut self, offer: u8, counters: &mut Counters) -> Option<()> {
        self.offers.get_mut(usize::from(offer))?.as_mut()?.done = true;
        self.settle(offer, counters);
        Some(())
    }

    pub fn completed(&mut self, purpose: Purpose, counters: &mut Counters) {
        match purpose {
            Purpose::Message { frames, bytes } => {
                counters.sent += frames;
                counters.bytes_sent += bytes;
            }
            Purpose::Write { offer, bytes } => {
                counters.bytes_sent += bytes;
                self.offers[usize::from(offer)].iter_mut().for_each(|held| held.writes -= 1);
                self.settle(offer, counters);
            }
        }
    }

    fn settle(&mut self, offer: u8, counters: &mut Counters) {
        let settled = self.offers[usize::from(offer)].take_if(|held| held.done && held.writes == 0);
        counters.sent += u64::from(settled.is_some());
    }

    fn write(&mut self) -> Option<(Parts, Destination, Purpose)> {
        let (offer, Grant { offset, len, to, immediate }) = self.grants.pop_front()?;
        let payload = self.offers[usize::from(offer)].as_ref()?.item.payload();
        let views = payload.slice(offset as usize..(offset + len) as usize);
        let destination = Destination::Write { to, immediate: Some(immediate), confirmed: false };
        Some((
            Parts { views, ..Parts::default() },
            destination,
            Purpose::Write { offer, bytes: len.into() },
        ))
    }

    fn message(
        &mut self,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> Option<(Parts, Destination, Purpose)> {
        // The last credit is kept for returning credits, or both ends could be left with none.
        if self.credits <= usize::from(self.owed == 0) {
            return None;
        }
        self.refill(items, counters);
        let first =
            self.carried.as_ref().filter(|item| !item.is_placed() || self.free_offer().is_some());
        let greets = self.greets && self.posted == 0;
        if first.is_none() && self.replies.is_empty() && self.owed < self.owed_at_most && !greets {
            return None;
        }
        let copied = first.filter(|item| !item.is_placed() && self.gathered(item).is_none());
        let most = self.peer.message_size as usize;
        let size = copied.map_or(0, |item| item.size() + wire::OVERHEAD).max(ENVELOPE).min(most);
        let mut envelope = Envelope::new(self.envelopes.buffer(size).ok()?, most);
        while self.replies.front().is_some_and(|reply| reply.add_to(&mut envelope).is_some()) {
            self.replies.pop_front();
        }
        let (mut parts, mut frames, mut bytes) = (Parts::default(), 0, 0);
        while let Some(item) = &self.carried {
            if item.is_placed() {
                let (Some(offer), header) = (self.free_offer(), item.header()) else { break };
                let Some(body) = envelope.record(wire::OFFER, offer, 4 + header.len(), 0) else {
                    break;
                };
                concatenate(body, &[&(item.payload().len() as u32).to_le_bytes(), header]);
                bytes += header.len() as u64;
                self.offers[usize::from(offer)] =
                    self.carried.take().map(|item| Offer { item, writes: 0, done: false });
            } else if let Some((header, tail)) = self.gathered(item) {
                let Some(body) = envelope.record(
                    wire::FRAME,
                    0,
                    header.len() + tail.len(),
                    item.payload().len(),
                ) else {
                    break;
                };
                concatenate(body, &[header, tail]);
                (parts.split, parts.views) = (envelope.len - tail.len(), item.payload().clone());
                (frames, bytes) = (frames + 1, bytes + item.size() as u64);
                self.carried = None;
                break;
            } else {
                let Some(body) = envelope.record(wire::FRAME, 0, item.size(), 0) else { break };
                item.copy_frame(0, body);
                counters.bytes_copied += item.payload().len() as u64;
                (frames, bytes) = (frames + 1, bytes + item.size() as u64);
                self.carried = None;
            }
            self.refill(items, counters);
        }
        self.credits -= 1;
        parts.envelope = Some(envelope.seal(std::mem::take(&mut self.owed), self.peer.token));
        Some((
            parts,
            Destination::Message { confirmed: self.confirm },
            Purpose::Message { frames, bytes },
        ))
    }

    /// Carries the next item that can be sent.
    fn refill(&mut self, items: &mut dyn Iterator<Item = TxItem>, counters: &mut Counters) {
        while self.carried.is_none()
            && let Some(item) = items.next()
        {
            let offerable =
                || item.header().len() <= MAX_HEADER && item.payload().views().len() <= self.gather;
            counters.accepted += 1;
            if self.limits.allow(&item) && (!item.is_placed() || offerable()) {
                self.carried = Some(item);
            } else {
                counters.failed += 1;
            }
        }
    }

    /// What surrounds the payload of a frame, if that is to go as views.
    fn gathered<'a>(&self, item: &'a TxItem) -> Option<(&'a [u8], &'a [u8])> {
        let (payload, around) = (item.payload(), item.header_and_tail()?);
        let fits =
            payload.views().len() + 2 <= self.gather && item.size() - payload.len() <= COALESCED;
        (payload.len() > COALESCED && fits).then_some(around)
    }

    fn free_offer(&self) -> Option<u8> {
        self.offers.iter().position(Option::is_none).map(|offer| offer as u8)
    }
}
