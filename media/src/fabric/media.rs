//! A fabric as a media: its side channel, and one connection after another.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use twinlane_memory::{Gather, LiveView, Pool, PoolMonitor, Shared, View};

use super::connection::Connection;
use super::rings::Rings;
use super::setup::{Ends, Resources, Setup};
use super::wire::Side;
use super::{Config, FabricError};
use crate::stream::{Listener, Stream, StreamError};
use crate::{Counters, Instant, Limits, Link, Media, Receiver, Revoker, TxItem, tcp};

/// How long the two ends have to connect once they have met, and how often they look meanwhile.
const SETUP: Duration = Duration::from_secs(3);
const SETUP_POLL: Duration = Duration::from_millis(2);
/// How long an end that dials waits after an attempt has failed.
const REST: Duration = Duration::from_millis(250);
/// While the fabric is busy, the side channel is read at one poll in this many.
const SIDE_TURN: u32 = 32;

enum Stage {
    /// The side channel is not up, and is left alone until then.
    Apart(Instant),
    /// Until a deadline.
    Meeting(Setup, Instant),
    /// This end has said why it cannot, and waits for the peer to hang up.
    Refusing(Instant),
    Up(Box<Connection>),
}

/// One connection through libfabric as a [`Media`]. The header of a placed item is up to 64 bytes.
pub struct Fabric {
    resources: Resources,
    stage: Stage,
    side: Option<Stream>,
    dialled: bool,
    via: Option<IpAddr>,
    listener: Option<Listener>,
    rings: Rings,
    heard: Vec<Shared>,
    polls: u32,
    polled_at: Instant,
    epoch: u32,
    counters: Counters,
    fault: Option<FabricError>,
}

impl Fabric {
    /// One that meets its peer at `address`, from the interface with the address `via`, and
    /// reconnects whenever it has to.
    pub fn connect(
        address: SocketAddr,
        via: Option<IpAddr>,
        config: Config,
    ) -> Result<Self, FabricError> {
        config.check()?;
        let mut fabric = Self::accept(tcp::connect(address, via)?, config)?;
        (fabric.dialled, fabric.via) = (true, via);
        Ok(fabric)
    }

    /// One for the peer of a stream that a [`tcp::listen`] has accepted. It closes with that. The
    /// settings have passed their [check](Config::check).
    pub fn accept(side: Stream, config: Config) -> Result<Self, FabricError> {
        let mut fabric = Self::new(config)?;
        fabric.adopt(side)?;
        Ok(fabric)
    }

    /// One that listens at `address` for one peer at a time. A new one replaces the last.
    pub fn listen(address: SocketAddr, config: Config) -> Result<Self, FabricError> {
        config.check()?;
        let (mut fabric, listener) = (Self::new(config)?, tcp::listen(address)?);
        fabric.watch(listener.as_fd())?;
        fabric.listener = Some(listener);
        Ok(fabric)
    }

    /// The address that it listens at.
    pub fn address(&self) -> Option<SocketAddr> {
        self.listener.as_ref()?.address()
    }

    fn new(config: Config) -> Result<Self, FabricError> {
        Ok(Self {
            resources: Resources::new(config)?,
            stage: Stage::Apart(Instant(0)),
            side: None,
            dialled: false,
            via: None,
            listener: None,
            rings: Rings::default(),
            heard: Vec::with_capacity(64),
            polls: 0,
            polled_at: Instant(0),
            epoch: 0,
            counters: Counters::default(),
            fault: None,
        })
    }

    fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<(), FabricError> {
        Ok(epoll::add(&self.resources.set, descriptor, EventData::new_u64(0), EventFlags::IN)?)
    }

    fn adopt(&mut self, side: Stream) -> Result<(), FabricError> {
        side.descriptor().map_or(Ok(()), |descriptor| self.watch(descriptor))?;
        self.side = Some(side);
        Ok(())
    }

    fn work(&mut self, now: Instant, receiver: &mut dyn Receiver) -> Result<(), FabricError> {
        self.polls = self.polls.wrapping_add(1);
        let mut busy = false;
        if let Stage::Up(connection) = &mut self.stage {
            connection.poll(now, &self.resources.gate, receiver, &mut self.counters)?;
            busy = !connection.drained || connection.is_spinning(now);
            if self.rings.has_leaving() {
                connection.retire(&self.resources.gate, &mut self.rings)?;
            }
        }
        if !busy || !self.side.as_ref().is_some_and(is_up) || self.polls.is_multiple_of(SIDE_TURN) {
            if let Some((side, _)) =
                self.listener.as_ref().map(Listener::accept).transpose()?.flatten()
            {
                self.reset(now);
                self.adopt(side)?;
            }
            self.read_side(now)?;
        }
        self.ring_bell(now);
        Ok(())
    }

    fn read_side(&mut self, now: Instant) -> Result<(), FabricError> {
        let was_up = self.side.as_ref().is_some_and(is_up);
        let resting = matches!(self.stage, Stage::Apart(until) if now < until);
        let Some(side) = self.side.as_mut().filter(|_| !resting) else { return Ok(()) };
        let mut heard = std::mem::take(&mut self.heard);
        // One that was lost while sending must not be dialled again before that is noticed.
        if matches!(self.stage, Stage::Apart(_)) || side.link() != Link::Down {
            side.poll(now, &mut |frame| heard.push(frame));
        }
        if let Stage::Apart(_) = self.stage
            && let Some((local, peer)) = side.addresses()
        {
            self.stage = Stage::Refusing(now + SETUP);
            let (setup, hello) = Setup::new(
                Ends { local, peer, dialled: self.dialled, via: self.via },
                &self.resources,
            )?;
            self.stage = Stage::Meeting(setup, now + SETUP);
            hello.iter().for_each(|hello| self.say(now, hello));
        }
        let outcome = heard.drain(..).try_for_each(|frame| self.hear(now, &frame));
        self.heard = heard;
        outcome?;
        self.meet(now)?;
        match (self.side.as_ref().filter(|side| !is_up(side)), &self.stage) {
            (Some(side), Stage::Apart(_)) => {
                self.fault = side.fault().map(loss).or(self.fault.take())
            }
            // A plain tcp leg does this, and so does a peer that is just ending.
            (Some(_), Stage::Meeting(..)) if self.dialled => {
                return Err(FabricError::Connect(
                    "the peer hung up; if it is running, both ends of a leg must be fabric legs"
                        .into(),
                ));
            }
            // What the peer sent before it went is still to be read.
            (Some(_), Stage::Up(connection)) if was_up || !connection.drained => {}
            (Some(side), Stage::Meeting(..) | Stage::Up(_)) => {
                let fault = side.fault().map_or(FabricError::Closed, loss);
                self.reset(now);
                self.fault = Some(fault);
            }
            (Some(_), Stage::Refusing(_)) => self.reset(now),
            (None, Stage::Refusing(deadline)) if now >= *deadline => self.reset(now),
            (None, Stage::Meeting(_, deadline)) if now >= *deadline => {
                return Err(FabricError::Connect("the peer did not answer in time".into()));
            }
            _ => {}
        }
        Ok(())
    }

    fn hear(&mut self, now: Instant, frame: &[u8]) -> Result<(), FabricError> {
        let frame = Side::decode(frame).ok_or(FabricError::Garbage);
        match &mut self.stage {
            Stage::Meeting(setup, _) => {
                let answer = setup.heard(frame?, &self.resources)?;
                answer.iter().for_each(|answer| self.say(now, answer));
                self.meet(now)
            }
            Stage::Up(connection) => connection.heard(now, frame?),
            Stage::Apart(_) | Stage::Refusing(_) => Ok(()),
        }
    }

    /// Goes on with a connection that is being made.
    fn meet(&mut self, now: Instant) -> Result<(), FabricError> {
        let Stage::Meeting(setup, _) = &mut self.stage else { return Ok(()) };
        if let Some(connection) = setup.poll(&self.resources)? {
            (self.stage, self.epoch) = (Stage::Up(connection.into()), self.epoch.wrapping_add(1));
            self.register_rings();
        }
        self.polled_at = now;
        Ok(())
    }

    fn register_rings(&mut self) {
        let registered =
            self.resources.gate.with(|endpoint| endpoint.memory.add_rings(self.rings.wanted()));
        self.fault = registered.err();
    }

    fn ring_bell(&mut self, now: Instant) {
        while let Stage::Up(connection) = &mut self.stage
            && let Some(frame) = connection.bell(now)
        {
            self.say(now, &frame);
        }
    }

    fn say(&mut self, now: Instant, frame: &Side) {
        let Some(side) = &mut self.side else { return };
        frame.encode(|parts| {
            let len = parts.iter().map(|part| part.len()).sum();
            // Only a side channel that has stalled has no room, and then the peer falls silent.
            let item = side.tx_memory().buffer(len).map(|mut bytes| {
                twinlane_memory::concatenate(&mut bytes, parts);
                TxItem::new(bytes, len, Gather::new())
            });
            side.submit(now, &mut item.into_iter());
        });
    }

    fn fail(&mut self, now: Instant, fault: FabricError) {
        match (&self.stage, &fault) {
            (Stage::Up(_), _) => self.reset(now),
            (Stage::Apart(_), _) | (_, FabricError::Refused(_)) => self.rest(now),
            _ => {
                self.resources.gate.close();
                self.say(now, &Side::Refusal(fault.to_string()));
                self.stage = Stage::Refusing(now + SETUP);
            }
        }
        self.fault = Some(fault);
    }

    fn rest(&mut self, now: Instant) {
        self.reset(now);
        self.stage = Stage::Apart(if self.dialled { now + REST } else { now });
    }
}

fn is_up(side: &Stream) -> bool {
    matches!(side.link(), Link::Up { .. })
}

/// Why the side channel is not up.
fn loss(fault: &(dyn Error + 'static)) -> FabricError {
    match fault.downcast_ref() {
        Some(StreamError::Garbage) => FabricError::Garbage,
        Some(StreamError::Connect(error)) => FabricError::Connect(error.to_string()),
        _ => FabricError::Closed,
    }
}

impl Media for Fabric {
    fn limits(&self) -> Limits {
        if let Stage::Up(connection) = &self.stage {
            connection.outbound.limits
        } else {
            self.resources.limits
        }
    }

    fn tx_memory(&self) -> &Pool {
        &self.resources.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.resources.rx.monitor()
    }

    fn reaches(&self, view: &View) -> bool {
        let registered = || {
            self.resources
                .gate
                .with(|endpoint| Ok(endpoint.memory.descriptor(view.span()).is_some()))
        };
        self.resources.tx.contains(view.span())
            || matches!(&self.stage, Stage::Up(connection) if connection.may_lend(view)
                && (!connection.local_registration || matches!(registered(), Ok(true))))
    }

    fn set_rings(&mut self, rings: &mut dyn Iterator<Item = LiveView>) {
        self.rings.set(rings);
        if let Stage::Up(connection) = &self.stage {
            // A revocation is found by the next poll.
            let _ = connection.retire(&self.resources.gate, &mut self.rings);
            self.register_rings();
        } else {
            self.rings.retire(|_| false);
        }
    }

    fn revoker(&self) -> Option<Revoker> {
        let gate = self.resources.gate.clone();
        Some(Arc::new(move || gate.close()))
    }

    fn link(&self) -> Link {
        let closed = self.listener.is_none()
            && self.side.as_ref().is_none_or(|side| side.link() == Link::Closed);
        match self.stage {
            Stage::Up(_) => Link::Up { epoch: self.epoch },
            Stage::Apart(_) if closed => Link::Closed,
            _ => Link::Down,
        }
    }

    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.fault.as_ref().map(|fault| fault as _)
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        let Stage::Up(connection) = &mut self.stage else { return };
        match connection.submit(now, &self.resources.gate, items, &mut self.counters) {
            Ok(()) => self.ring_bell(now),
            Err(fault) => self.fail(now, fault),
        }
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        self.work(now, receiver).unwrap_or_else(|fault| self.fail(now, fault));
    }

    fn poll_at(&self) -> Instant {
        let side = self.side.as_ref().map_or(Instant::NEVER, Stream::poll_at);
        match &self.stage {
            Stage::Apart(until) => side.max(*until),
            Stage::Meeting(..) => self.polled_at + SETUP_POLL,
            Stage::Refusing(deadline) => *deadline,
            Stage::Up(connection)
                if self.resources.gate.is_open() && self.side.as_ref().is_some_and(is_up) =>
            {
                connection.poll_at.min(side)
            }
            Stage::Up(_) => Instant(0),
        }
    }

    fn reset(&mut self, now: Instant) {
        self.resources.gate.close();
        let was_refusing = matches!(
            std::mem::replace(&mut self.stage, Stage::Apart(Instant(0))),
            Stage::Refusing(_)
        );
        if was_refusing && self.dialled {
            self.stage = Stage::Apart(now + REST);
        }
        self.side.iter_mut().for_each(|side| side.reset(now));
        self.rings.retire(|_| false);
        self.counters.failed += self.counters.in_flight();
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.resources.set.as_fd())
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        // A revoker may outlive it.
        self.resources.gate.close();
    }
}
