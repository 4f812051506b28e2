//! The receiving end.

mod builder;
mod flows;
mod link;
mod reception;
mod sink;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use twinlane_media::Instant;
use uuid::Uuid;

use self::flows::Flows;
use self::link::{Link, Session};
use super::connection::Connection;
use super::opening::{Listener, Opening};
use super::poller::{Poller, Turn};
use super::{
    BoxedMedia, Error, LegAddress, LegStatus, Options, PeerId, PeerStatus, Status, TargetInfo,
};
use crate::ring::{Domain, FlowWriter};

/// The most connections at once.
const MAX_LINKS: usize = 256;
/// The most of them that have not greeted yet. A new one displaces the oldest.
const MAX_STRANGERS: usize = 64;
/// How often every flow's progress is repeated.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

/// Something that a target has committed to a flow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrival {
    /// A grain, or more slices of one.
    Grain {
        /// The flow.
        flow: Uuid,
        /// The grain.
        index: u64,
        /// The slices that it now has.
        valid_slices: u16,
    },
    /// Samples.
    Samples {
        /// The flow.
        flow: Uuid,
        /// The index after the last.
        end: u64,
        /// How many there are.
        count: usize,
    },
    /// Invalid grains, or silence.
    Missing {
        /// The flow.
        flow: Uuid,
        /// The grains or samples.
        indices: Range<u64>,
        /// Whether they were lost on the way, rather than missing at the source.
        lost: bool,
    },
}

/// Receives flows and commits them, each grain and sample once, in order and never torn.
///
/// [`progress`](Self::progress) or [`read`](Self::read) must be called, or the descriptor
/// ([`AsFd`]) polled and then one of them called, at least every few hundred milliseconds.
/// Dropping a target deletes its flows.
pub struct Target {
    options: Options,
    poller: Poller,
    listeners: Vec<(Listener, LegAddress)>,
    /// What it listens on, and the groups that it has joined.
    legs: Vec<LegAddress>,
    links: Vec<Link>,
    sessions: BTreeMap<PeerId, Session>,
    flows: Flows,
    /// Whether the listeners are left alone until the next tick, after a failure to accept.
    resting: bool,
    report_at: Instant,
    reports: u64,
    last_peer: u64,
    last_writer: u64,
    rejected: u64,
    last_rejection: Option<String>,
}

impl Target {
    /// A target that creates in `domain` whatever flows it is sent, within the limits of
    /// `options`. A thread makes and deletes the rings, so that other flows are not held up.
    pub fn new(domain: Domain, options: Options) -> Result<Self, Error> {
        Self::build(Some(domain), options)
    }

    /// A target that takes only the flow of `writer`.
    pub fn over(writer: FlowWriter, options: Options) -> Result<Self, Error> {
        let mut target = Self::build(None, options)?;
        target.attach(writer.info().id, writer);
        Ok(target)
    }

    fn build(domain: Option<Domain>, options: Options) -> Result<Self, Error> {
        let poller = Poller::new(options.clock.clone())?;
        Ok(Self {
            flows: Flows::new(domain, &options, &poller)?,
            options,
            poller,
            listeners: Vec::new(),
            legs: Vec::new(),
            links: Vec::new(),
            sessions: BTreeMap::new(),
            resting: false,
            report_at: Instant(0),
            reports: 0,
            last_peer: 0,
            last_writer: 0,
            rejected: 0,
            last_rejection: None,
        })
    }

    /// Sends the flow that initiators know as `source` to `writer`, which must have the same
    /// format but can have another ID and history. Any other use of either ends.
    pub fn attach(&mut self, source: Uuid, writer: FlowWriter) {
        self.flows.attach(source, writer);
    }

    /// Takes back the writer that was attached for `source`.
    pub fn detach(&mut self, source: Uuid) -> Option<FlowWriter> {
        self.flows.detach(source)
    }

    /// Listens on one more leg or joins its group, and returns its address, with the port that was chosen for 0.
    pub fn listen(&mut self, leg: &LegAddress) -> Result<LegAddress, Error> {
        let (opening, bound) = leg.listen(&self.options)?;
        match opening {
            Opening::Member(media) => self.accept_over(bound.to_string(), media)?,
            Opening::Listener(listener) => {
                self.poller.watch(listener.as_fd())?;
                self.listeners.push((listener, bound.clone()));
            }
        }
        self.legs.push(bound.without_via());
        Ok(bound)
    }

    /// Takes an initiator's leg over any media, with a name for its status.
    pub fn accept_over(&mut self, name: String, media: BoxedMedia) -> Result<(), Error> {
        self.links.push(Link::new(Connection::new(media, name, &self.poller)?));
        Ok(())
    }

    /// What an initiator needs to reach the legs that this target listens on.
    pub fn info(&self) -> TargetInfo {
        self.legs.iter().cloned().collect()
    }

    /// Waits up to `timeout` for something to do, and does it. A zero timeout never blocks.
    pub fn progress(&mut self, timeout: Duration) -> Result<(), Error> {
        let turn = self.poller.wait(timeout)?;
        self.accept(turn)?;
        for link in 0..self.links.len() {
            self.serve(link, turn);
        }
        let overdue_at = self.attend(turn.now);
        self.close_links(turn.now);
        self.flows.collect_rings(turn.now, &self.poller);
        if turn.tick {
            self.flows.tick(turn.now);
        }
        let reporting = turn.tick && turn.now >= self.report_at;
        if reporting {
            (self.report_at, self.reports) = (turn.now + REPORT_INTERVAL, self.reports + 1);
            self.flows.report_all();
        }
        self.reply(turn.now, reporting.then_some(self.reports));
        let due = self.links.iter().map(|link| link.connection.poll_at());
        self.poller.wake_at(due.fold(overdue_at, Instant::min))
    }

    /// Makes progress until something has been committed, or for `timeout`. The last 8192
    /// arrivals are kept for this, so a program that only reads the rings need not call it.
    pub fn read(&mut self, timeout: Duration) -> Result<Option<Arrival>, Error> {
        let give_up = self.poller.clock.now() + timeout;
        while self.flows.common.arrivals.is_empty() {
            let left = give_up - self.poller.clock.now();
            self.progress(left)?;
            if left.is_zero() || self.poller.clock.is_manual() {
                break;
            }
        }
        Ok(self.flows.common.arrivals.pop_front())
    }

    /// The state of every flow, initiator and leg.
    pub fn status(&self) -> Status {
        let peer = |(id, session): (&PeerId, &Session)| {
            let skews = link::lanes(&self.links, *id).skews;
            let leg = |(number, last): (usize, &LegStatus)| {
                let link = self.links.iter().find(|link| {
                    link.peer == Some(*id) && usize::from(link.connection.place.0) == number
                });
                let now = link.map_or_else(|| last.clone(), Link::status);
                let skew_us = skews[number].map(|skew| skew.as_micros() as u64);
                LegStatus {
                    skew_us,
                    connects: last.connects,
                    last_fault: last.last_fault.clone(),
                    ..now
                }
            };
            PeerStatus::new(*id, session.legs.iter().enumerate().map(leg).collect())
        };
        let peers: Vec<_> = self.sessions.iter().map(peer).collect();
        let flows = self.flows.status(&peers, self.poller.clock.now());
        Status {
            flows,
            peers,
            rejected: self.rejected,
            last_rejection: self.last_rejection.clone(),
            stray: self.listeners.iter().map(|(listener, _)| listener.stray()).sum(),
        }
    }

    fn accept(&mut self, turn: Turn) -> Result<(), Error> {
        if turn.tick && std::mem::take(&mut self.resting) {
            self.listeners
                .iter()
                .try_for_each(|(listener, _)| self.poller.watch(listener.as_fd()))?;
        }
        for place in 0..self.listeners.len() {
            let (listener, own) = &mut self.listeners[place];
            if !self.poller.is_ready(listener.as_fd()) {
                continue;
            }
            let admitted = own.accept(listener, turn.now).and_then(|leg| {
                leg.map_or(Ok(()), |(name, media)| self.admit(name, media, turn.now))
            });
            if let Err(error) = admitted {
                // The connection is still waiting, so watching on would only spin.
                self.listeners
                    .iter()
                    .for_each(|(listener, _)| self.poller.forget(listener.as_fd()));
                self.resting = true;
                self.reject(format!("cannot accept a connection: {error}"));
            }
        }
        Ok(())
    }

    fn admit(&mut self, name: String, media: BoxedMedia, now: Instant) -> Result<(), Error> {
        let is_stranger = |link: &Link| link.peer.is_none() && !link.connection.is_group();
        let strangers = self.links.iter().filter(|link| is_stranger(link)).count();
        if strangers >= MAX_STRANGERS || self.links.len() >= MAX_LINKS {
            let Some(oldest) = self.links.iter_mut().find(|link| is_stranger(link)) else {
                self.reject(format!("{name}: the limit of {MAX_LINKS} connections is reached"));
                return Ok(());
            };
            oldest.connection.fail(now, super::connection::Fault::NoAnswer);
        }
        self.accept_over(name, media)
    }

    fn reject(&mut self, reason: String) {
        self.rejected += 1;
        self.last_rejection = Some(reason);
    }
}

/// Readable when [`Target::progress`] has something to do.
impl AsFd for Target {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
