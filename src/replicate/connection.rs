//! A leg with its greeting and heartbeat, as both ends keep it.

use std::time::Duration;

use twinlane_media::{Instant, Link, Media, Packets, Receiver};
use twinlane_memory::Gather;

use super::poller::{Poller, Turn};
use super::{BoxedMedia, Error, LegStatus, PacketStatus};
use crate::lizard::flow::{Beat, DecodeError, FlowLizard, Hello, Record, VERSION};
use crate::transport::{Delivery, Health, Leg, Mode, Payload, Priority, Transfer, fan_out};

pub const QUEUE: usize = 256;
pub type FlowLeg = Leg<BoxedMedia, FlowLizard, QUEUE>;

/// The bytes of TX memory that one leg's queue may keep in use.
const QUOTA: usize = 1 << 20;
/// Every control record is repeated sooner than this if it still matters.
const CONTROL_LIFETIME: Duration = Duration::from_secs(1);

/// A group of up to this many members reports as often as one target, and a larger one no more in all.
const SMALL_GROUP: u16 = 8;

/// Why this end does not use a link that is up, or ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the peer fell silent")]
    Silent,
    #[error("the peer did not answer")]
    NoAnswer,
    #[error("it reaches another receiver than the other legs do")]
    OtherTarget,
    #[error(transparent)]
    Protocol(#[from] DecodeError),
}

pub struct Connection {
    pub leg: Box<FlowLeg>,
    pub address: String,
    /// This leg's number, and how many legs the initiator has to the target.
    pub place: (u8, u8),
    /// Whether the greeting is done, so that records on it count.
    pub joined: bool,
    pub fault: Option<Fault>,
    /// Whether its heartbeats are probes, and when one was last answered.
    pub probing: bool,
    pub answered_at: Instant,
    /// Whether it sends to a group, which is up whoever listens, and how many members that has.
    pub leading: bool,
    pub members: u16,
    owes_answer: bool,
    health: Health,
    link: Link,
    connects: u64,
    last_fault: Option<String>,
}

impl Connection {
    pub fn new(media: BoxedMedia, address: String, poller: &Poller) -> Result<Self, Error> {
        media.descriptor().map_or(Ok(()), |descriptor| poller.watch(descriptor))?;
        let (leg, health) =
            (Box::new(Leg::new(media, FlowLizard, QUOTA)), Health::new(poller.clock.now()));
        Ok(Self {
            link: leg.link(),
            leg,
            address,
            place: (0, 0),
            joined: false,
            fault: None,
            probing: false,
            answered_at: Instant(0),
            leading: false,
            members: 0,
            owes_answer: false,
            health,
            connects: 0,
            last_fault: None,
        })
    }

    pub fn close(&self, poller: &Poller) {
        self.leg.media().descriptor().into_iter().for_each(|descriptor| poller.forget(descriptor));
    }

    /// Notices a new epoch, in which the greeting starts over.
    pub fn follow_link(&mut self, now: Instant) {
        self.leg.follow_link();
        if std::mem::replace(&mut self.link, self.leg.link()) != self.link {
            if self.joined {
                self.last_fault = self.problem();
            }
            (self.health, self.joined) = (Health::new(now), false);
        }
        if self.leading && !self.joined && matches!(self.link, Link::Up { .. }) {
            self.join(now);
        }
    }

    pub fn is_group(&self) -> bool {
        self.leg.media().packets().is_some_and(|packets| packets.group)
    }

    /// How many times more seldom than one target each member of its group reports.
    pub fn crowd(&self) -> u32 {
        self.members.div_ceil(SMALL_GROUP).max(1).into()
    }

    pub fn member_interval(&self) -> Duration {
        Health::INTERVAL * self.crowd()
    }

    /// When it has work that neither a descriptor nor a tick announces.
    pub fn poll_at(&self) -> Instant {
        let probing = self.probing && matches!(self.link, Link::Up { .. });
        self.leg.media().poll_at().min(if probing { self.health.beat_at() } else { Instant::NEVER })
    }

    /// Whether there is any point in polling.
    pub fn is_due(&self, turn: Turn, poller: &Poller) -> bool {
        let media = self.leg.media();
        turn.tick
            || turn.now >= self.poll_at()
            || media.descriptor().is_none_or(|descriptor| poller.is_ready(descriptor))
    }

    pub fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        let before = self.leg.media().counters().bytes_received;
        self.leg.poll(now, receiver);
        if self.leg.media().counters().bytes_received != before {
            self.health.heard(now);
        }
    }

    pub fn heard(&mut self, now: Instant, hello: &Hello) {
        self.health.heartbeat(now, hello.clock, hello.echo);
        self.members = hello.members;
        match hello.beat {
            Beat::Plain => {}
            Beat::Probe => {
                self.owes_answer = true;
                self.health.hurry();
            }
            Beat::Answer => self.answered_at = now,
        }
    }

    pub fn join(&mut self, now: Instant) {
        (self.joined, self.fault, self.answered_at) = (true, None, now);
        self.connects += 1;
    }

    /// Ends the epoch if the peer is silent, and otherwise sends a heartbeat if one is due and
    /// there is a `session` to send it for.
    pub fn keep_alive(&mut self, now: Instant, session: Option<u64>) {
        self.follow_link(now);
        if !matches!(self.link, Link::Up { .. }) {
            return;
        }
        if !self.leading && self.health.is_silent(now) {
            return self.fail(
                now,
                if self.joined { Fault::Silent } else { self.fault.unwrap_or(Fault::NoAnswer) },
            );
        }
        let (beat, interval) = match (self.probing, self.owes_answer) {
            (true, _) => (Beat::Probe, Mode::PROBE_INTERVAL),
            (_, true) => (Beat::Answer, Health::INTERVAL),
            _ => {
                (Beat::Plain, if self.leading { Health::INTERVAL } else { self.member_interval() })
            }
        };
        if let Some(session) = session
            && let Some((clock, echo)) = self.health.beat(now, interval)
        {
            let ((leg, legs), members) = (self.place, self.members);
            self.owes_answer = false;
            let hello = Hello { version: VERSION, session, leg, legs, clock, echo, beat, members };
            self.send(now, hello.into(), Payload::Views(&Gather::new()));
        }
    }

    pub fn fail(&mut self, now: Instant, fault: Fault) {
        self.fault = Some(fault);
        self.leg.reset(now);
        self.follow_link(now);
    }

    /// Queues a control record ahead of all essence.
    pub fn send(&mut self, now: Instant, record: Record, payload: Payload<'_>) {
        if self.leg.admits(Priority::Immediate).is_err() {
            self.leg.flush(now);
        }
        // The leg counts a refusal, and the record is repeated if it matters.
        self.send_at(now, Priority::Immediate, record, payload);
    }

    /// Says whether the control record is queued.
    pub fn send_at(
        &mut self,
        now: Instant,
        priority: Priority,
        record: Record,
        payload: Payload<'_>,
    ) -> bool {
        let transfer =
            Transfer { metadata: record.into(), priority, deadline: now + CONTROL_LIFETIME };
        fan_out(&mut [&mut *self.leg], &mut [Delivery::Wanted], &transfer, payload).is_ok()
    }

    pub fn round_trip(&self) -> Duration {
        self.measured_round_trip().unwrap_or_default()
    }

    /// A member has only that of its joining.
    fn measured_round_trip(&self) -> Option<Duration> {
        let of_media = || {
            self.leg
                .media()
                .packets()
                .map(|packets| packets.round_trip)
                .filter(|time| !time.is_zero())
        };
        self.health.round_trip().or_else(of_media)
    }

    /// How much longer than the quickest of `all` it takes to bring the peer's heartbeats.
    pub fn skew<'a>(&self, all: impl Iterator<Item = &'a Self>) -> Option<Duration> {
        let transit = |connection: &Self| connection.health.transit().filter(|_| connection.joined);
        Some(Duration::from_nanos(transit(self)?.abs_diff(all.filter_map(transit).min()?)))
    }

    /// What is wrong with the leg, if anything is known to be.
    pub fn problem(&self) -> Option<String> {
        let of_media = self.leg.media().fault().map(ToString::to_string);
        let own = self.fault.map(|fault| fault.to_string());
        // A peer that this end cannot talk to then hangs up, which is only the consequence.
        if matches!(self.fault, Some(Fault::Protocol(_))) { own } else { of_media.or(own) }
    }

    pub fn status(&self) -> LegStatus {
        let (media, queue) = (self.leg.media().counters(), self.leg.counters());
        LegStatus {
            address: self.address.clone(),
            up: self.joined,
            fault: self.problem(),
            last_fault: self.last_fault.clone(),
            connects: self.connects,
            carrying: self.joined,
            round_trip_us: self.measured_round_trip().map(|time| time.as_micros() as u64),
            skew_us: None,
            members: self.is_group().then_some(self.members),
            packets: self.leg.media().packets().map(|packets| {
                let Packets {
                    sent,
                    lost_at_peer,
                    received,
                    lost,
                    reordered,
                    repeated: duplicate,
                    stray,
                    ..
                } = packets;
                PacketStatus {
                    sent,
                    lost_at_peer,
                    received,
                    lost,
                    reordered,
                    late: 0,
                    duplicate,
                    repaired: 0,
                    stray,
                }
            }),
            bytes_sent: media.bytes_sent,
            bytes_received: media.bytes_received,
            bytes_first: 0,
            queued: self.leg.queued(),
            dropped: queue.expired + queue.failed + media.failed,
            copies: queue.copies,
            bytes_copied: queue.bytes_copied + media.bytes_copied,
        }
    }
}
