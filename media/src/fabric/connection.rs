//! A connection that is up: messages in both directions, and remote writes.

use std::collections::VecDeque;
use std::iter;
use std::time::Duration;

use twinlane_memory::{Pool, Shared, View};

use super::endpoint::Endpoint;
use super::gate::Gate;
use super::inbound::Inbound;
use super::operations::{BATCH, Completion};
use super::outbound::{Outbound, Purpose};
use super::rings::Rings;
use super::wire::{self, Grant, Side, Terms};
use super::{FabricError, Provider};
use crate::{Counters, Instant, Receiver, TxItem};

/// How soon to look again at what no descriptor will announce.
const RETRY: Duration = Duration::from_millis(1);
/// How long an endpoint with no descriptor is polled after it last had anything.
const SPIN: Duration = Duration::from_micros(50);

pub struct Connection {
    pub outbound: Outbound,
    inbound: Inbound,
    own: Terms,
    rx: Pool,
    done: VecDeque<Completion<Purpose>>,
    pub local_registration: bool,
    /// Receives that were handed over, and have not been replaced.
    unposted: usize,
    /// Messages and writes that have arrived.
    seen: u64,
    active_at: Instant,
    /// For a provider with no descriptor: what each end had seen when it said that it sleeps.
    asleep: Option<u64>,
    peer_asleep: Option<u64>,
    pub poll_at: Instant,
    /// Whether the last poll found nothing.
    pub drained: bool,
}

impl Connection {
    pub fn new(
        outbound: Outbound,
        inbound: Inbound,
        own: Terms,
        rx: Pool,
        local_registration: bool,
    ) -> Self {
        Self {
            done: VecDeque::with_capacity(2 * BATCH + own.depth as usize),
            outbound,
            inbound,
            own,
            rx,
            local_registration,
            unposted: 0,
            seen: 0,
            active_at: Instant(0),
            asleep: None,
            peer_asleep: None,
            poll_at: Instant(0),
            drained: false,
        }
    }

    pub fn submit(
        &mut self,
        now: Instant,
        gate: &Gate,
        items: &mut dyn Iterator<Item = TxItem>,
        counters: &mut Counters,
    ) -> Result<(), FabricError> {
        gate.with(|endpoint| {
            let before = self.outbound.posted;
            self.outbound.submit(endpoint, items, counters)?;
            if self.outbound.posted != before || self.outbound.is_blocked() {
                self.active_at = now;
                self.poll_at = self.poll_at.min(self.next_poll(now, endpoint));
            }
            Ok(())
        })
    }

    pub fn poll(
        &mut self,
        now: Instant,
        gate: &Gate,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> Result<(), FabricError> {
        let (busy, seen) = (gate.with(|endpoint| endpoint.reap(&mut self.done))?, self.seen);
        self.drained = !busy;
        while let Some(completion) = self.done.pop_front() {
            self.seen += u64::from(!matches!(completion, Completion::Sent(_)));
            let understood = match completion {
                Completion::Sent(purpose) => {
                    self.outbound.completed(purpose, counters);
                    Some(())
                }
                Completion::Received(message) => {
                    self.unpack(message.freeze(), receiver, counters)?
                }
                Completion::Written(immediate) => {
                    self.inbound.written(now, immediate, receiver, counters)
                }
            };
            understood.ok_or(FabricError::Garbage)?;
        }
        let (replies, mut overflowed) = (&mut self.outbound.replies, false);
        let remote =
            |addresses| gate.with(|endpoint| Ok(endpoint.memory.remote(addresses))).ok()?;
        if gate.is_open() {
            self.inbound.answer(now, receiver, remote, |reply| {
                overflowed |= replies.push_back(reply).is_err()
            });
        }
        if overflowed {
            return Err(FabricError::Garbage);
        }
        gate.with(|endpoint| {
            let before = self.outbound.posted;
            while self.unposted > 0
                && let Ok(buffer) = self.rx.buffer(self.own.message_size as usize)
                && endpoint.receive(buffer)?
            {
                (self.unposted, self.outbound.owed) = (self.unposted - 1, self.outbound.owed + 1);
            }
            self.outbound.submit(endpoint, &mut iter::empty(), counters)?;
            if busy || self.outbound.posted != before {
                self.active_at = now;
            }
            self.poll_at = self.next_poll(now, endpoint);
            if seen == 0 && self.seen > 0 {
                endpoint.unlink();
            }
            Ok(())
        })
    }

    /// On shm the peer fetches a write itself, even after this end has given up and let go of it.
    /// A ring is judged afterwards, but another media's block would pass with what it holds by then.
    pub fn may_lend(&self, view: &View) -> bool {
        self.own.provider != Provider::Shm
            || self.outbound.limits.placement.is_none()
            || view.as_bytes().is_none()
    }

    /// Takes a frame of the side channel.
    pub fn heard(&mut self, now: Instant, frame: Side) -> Result<(), FabricError> {
        match frame {
            Side::Asleep(seen) => self.peer_asleep = Some(seen),
            Side::Wake => (self.asleep, self.active_at, self.poll_at) = (None, now, Instant(0)),
            _ => return Err(FabricError::Garbage),
        }
        Ok(())
    }

    /// The next frame for the side channel, which stands in for a descriptor that a provider lacks.
    pub fn bell(&mut self, now: Instant) -> Option<Side> {
        let unseen = |seen: &mut u64| *seen != self.outbound.posted || self.outbound.is_blocked();
        if self.peer_asleep.take_if(unseen).is_some() {
            return Some(Side::Wake);
        }
        let sleepy = !self.own.provider.is_connected() && now - self.active_at >= SPIN;
        (sleepy && self.asleep.is_none()).then(|| Side::Asleep(*self.asleep.insert(self.seen)))
    }

    /// Whether the side channel is all that there is to wait for.
    pub fn is_spinning(&self, now: Instant) -> bool {
        !self.own.provider.is_connected() && self.asleep.is_none() && now - self.active_at < SPIN
    }

    pub fn retire(&self, gate: &Gate, rings: &mut Rings) -> Result<(), FabricError> {
        gate.with(|endpoint| {
            let in_use = |range: &_| {
                self.inbound.is_writing(range)
                    || self.outbound.is_reading(range)
                    || endpoint.is_reading(range)
            };
            rings.retire(in_use).iter().for_each(|ring| endpoint.memory.remove_ring(ring));
            Ok(())
        })
    }

    fn next_poll(&self, now: Instant, endpoint: &Endpoint<Purpose>) -> Instant {
        let connected = self.own.provider.is_connected();
        let at_once =
            if connected { !endpoint.prepare_to_wait() } else { now - self.active_at < SPIN };
        let unannounced = self.inbound.is_waiting()
            || self.unposted > 0
            || self.outbound.is_blocked()
            || !connected && endpoint.transmitting() > 0;
        match (at_once, unannounced) {
            (true, _) => Instant(0),
            (_, true) => now + RETRY,
            _ => Instant::NEVER,
        }
    }

    fn unpack(
        &mut self,
        message: Shared,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> Result<Option<()>, FabricError> {
        // On shm, a message that the peer had given up before it was read.
        let (len, credits) = wire::unseal(&message, self.own.token).ok_or(FabricError::Closed)?;
        self.unposted += 1;
        let mut end = 0;
        let mut records = || {
            self.outbound.credit(credits)?;
            while end < len {
                let (kind, offer, body) = wire::record(&message[..len], end)?;
                end = body.end;
                match kind {
                    wire::FRAME => {
                        counters.bytes_received += body.len() as u64;
                        receiver.frame(message.slice(body));
                    }
                    wire::OFFER => self.inbound.offered(offer, &message[body], counters)?,
                    wire::GRANT => self.outbound.granted(
                        offer,
                        Grant::decode(&message[body])?,
                        self.own.max_write,
                    )?,
                    wire::DONE => self.outbound.finish(offer, counters)?,
                    _ => return None,
                }
            }
            Some(())
        };
        Ok(records())
    }
}
