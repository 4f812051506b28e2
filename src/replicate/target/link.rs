//! A target's connections, and the sessions that they make up.

use twinlane_media::fabric::FabricError;
use twinlane_media::stream::StreamError;
use twinlane_media::{self as media, Instant, Media};

use super::Target;
use super::reception::{Brought, Origin, Reception};
use crate::lizard::flow::{DecodeError, Hello, Lanes, Record, Writer};
use crate::replicate::connection::{Connection, Fault};
use crate::replicate::poller::Turn;
use crate::replicate::{LegStatus, MAX_LEGS, PacketStatus, PeerId};
use crate::transport::Payload;

pub struct Link {
    pub connection: Connection,
    pub peer: Option<PeerId>,
    /// Its name while it is in a session.
    writer: Writer,
    brought: Brought,
}

impl Link {
    pub fn new(connection: Connection) -> Self {
        Self { connection, peer: None, writer: Writer(0), brought: Brought::default() }
    }

    pub fn status(&self) -> LegStatus {
        let (Brought { bytes_first, late, duplicate, repaired }, status) =
            (self.brought, self.connection.status());
        let packets = status.packets.map(|own| PacketStatus {
            late,
            duplicate: own.duplicate + duplicate,
            repaired,
            ..own
        });
        LegStatus { bytes_first, packets, ..status }
    }

    fn is_of(&self, peer: PeerId) -> bool {
        self.peer == Some(peer) && self.connection.joined
    }
}

pub fn lanes(links: &[Link], peer: PeerId) -> Lanes {
    let own = links.iter().filter(|link| link.is_of(peer)).map(|link| &link.connection);
    let round_trip = own.clone().map(Connection::round_trip).min().unwrap_or_default();
    let mut lanes = Lanes { round_trip, ..Lanes::default() };
    own.clone().for_each(|connection| {
        lanes.skews[usize::from(connection.place.0)] = connection.skew(own.clone())
    });
    lanes
}

fn send(link: &mut Link, now: Instant, record: Record, payload: &[u8]) {
    link.connection.send(now, record, Payload::Borrowed(&&[payload][..]));
}

/// One initiator, for as long as it has a leg up.
pub struct Session {
    /// The initiator's number for it.
    theirs: u64,
    /// Ours. An initiator that sees a new one knows that it must describe its flows again.
    epoch: u64,
    /// How each leg was when it last went down.
    pub legs: Vec<LegStatus>,
}

impl Target {
    /// Takes in what has arrived on one link, and keeps it alive.
    pub(super) fn serve(&mut self, place: usize, turn: Turn) {
        let (link, now) = (&mut self.links[place], turn.now);
        if !link.connection.is_due(turn, &self.poller) {
            return;
        }
        link.connection.follow_link(now);
        let peer = link.peer.filter(|_| link.connection.joined);
        let (leg, group) = (link.connection.place.0, link.connection.is_group());
        let origin = Origin { peer, leg, group, writer: link.writer };
        let mut reception = Reception::new(&mut self.flows, origin, &mut link.brought, now);
        link.connection.poll(now, &mut reception);
        match (reception.error, reception.hello) {
            (Some(error @ DecodeError::Version(_)), _) => {
                // Our own greeting tells the peer why, and the link then times out.
                link.connection.fault = Some(error.into());
                return link.connection.keep_alive(now, Some(0));
            }
            (Some(error), _) => link.connection.fail(now, error.into()),
            (None, Some(hello)) => self.greeted(place, now, &hello),
            (None, None) => {}
        }
        let link = &mut self.links[place];
        let session =
            link.peer.filter(|_| link.connection.joined).and_then(|peer| self.sessions.get(&peer));
        link.connection.keep_alive(now, session.map(|session| session.epoch));
    }

    fn greeted(&mut self, place: usize, now: Instant, hello: &Hello) {
        let link = &mut self.links[place];
        link.connection.heard(now, hello);
        // A link that is still counted in a session must leave it first.
        if link.peer.is_some() {
            return;
        }
        let known = self.sessions.iter().find(|(_, session)| session.theirs == hello.session);
        let legs = known.map_or(hello.legs.into(), |(_, session)| session.legs.len());
        if usize::from(hello.leg) >= legs || legs > MAX_LEGS {
            return link.connection.fail(now, DecodeError::Malformed.into());
        }
        let peer = known.map(|(peer, _)| *peer).unwrap_or_else(|| {
            self.last_peer += 1;
            PeerId(self.last_peer)
        });
        let session = self.sessions.entry(peer).or_insert_with(|| {
            let waiting =
                LegStatus { fault: Some("it has not connected".into()), ..LegStatus::default() };
            Session {
                theirs: hello.session,
                epoch: crate::replicate::random_session(),
                legs: vec![waiting; legs],
            }
        });
        session.legs[usize::from(hello.leg)].connects += 1;
        // The initiator has given up on any earlier connection of this leg.
        let earlier = self
            .links
            .iter_mut()
            .filter(|link| link.peer == Some(peer) && link.connection.place.0 == hello.leg);
        earlier.for_each(|link| link.connection.fail(now, Fault::Silent));

        let link = &mut self.links[place];
        (link.peer, link.connection.place) = (Some(peer), (hello.leg, hello.legs));
        link.connection.join(now);
        self.last_writer += 1;
        link.writer = Writer(self.last_writer);
        self.flows
            .common
            .revokers
            .extend(link.connection.leg.media().revoker().map(|revoker| (link.writer, revoker)));
        self.flows.rings_changed = true;
        self.flows.report_all();
    }

    /// Takes the links that went down out of their sessions, and ends the sessions left with none.
    pub(super) fn close_links(&mut self, now: Instant) {
        for place in (0..self.links.len()).rev() {
            let link = &mut self.links[place];
            // It may have gone down while it was sending.
            link.connection.follow_link(now);
            let left = link.peer.take_if(|_| !link.connection.joined);
            if let Some(peer) = left
                && let Some(session) = self.sessions.get_mut(&peer)
            {
                let last = &mut session.legs[usize::from(link.connection.place.0)];
                *last = LegStatus { connects: last.connects, ..link.status() };
                self.flows.release_writer(link.writer, now);
                if !self.links.iter().any(|link| link.peer == Some(peer)) {
                    self.sessions.remove(&peer);
                    self.flows.orphan(peer, now);
                }
            }
            if self.links[place].connection.leg.link() == media::Link::Closed {
                let Link { connection, .. } = self.links.remove(place);
                connection.close(&self.poller);
                // Initiators hang up on their spare attempts, and so do health checks.
                let at_fault = connection.leg.media().fault().is_some_and(|fault| {
                    matches!(fault.downcast_ref(), Some(StreamError::Garbage))
                        || fault
                            .downcast_ref()
                            .is_some_and(|fault| !matches!(fault, FabricError::Closed))
                });
                let hung_up = connection.fault.is_none() && !at_fault;
                if let (None, false, Some(problem)) = (left, hung_up, connection.problem()) {
                    self.reject(format!("{}: {problem}", connection.address));
                }
            }
        }
    }

    /// Runs the timers of the flows, and says when to call again.
    pub(super) fn attend(&mut self, now: Instant) -> Instant {
        let mut next = Instant::NEVER;
        self.flows.with_busy(now, |claim, sink| {
            next = next.min(sink.revoke_overdue());
            let Some((claim, session)) =
                claim.and_then(|claim| Some((claim, self.sessions.get(&claim.peer)?)))
            else {
                return;
            };
            let lanes = lanes(&self.links, claim.peer);
            let mut ask = |record, payload: &[u8]| {
                self.links
                    .iter_mut()
                    .filter(|link| link.is_of(claim.peer))
                    .for_each(|link| send(link, now, record, payload))
            };
            next = next.min(sink.chase(claim.channel, session.epoch, &lanes, &mut ask));
        });
        next
    }

    /// Sends what the flows have to say, on every leg of their sessions. `round` counts the regular
    /// reports, in which alone the members of a group take turns to speak.
    pub(super) fn reply(&mut self, now: Instant, round: Option<u64>) {
        if std::mem::take(&mut self.flows.rings_changed) {
            for link in &mut self.links {
                link.connection.leg.media_mut().set_rings(&mut self.flows.rings(link.peer));
            }
        }
        self.flows.replies(|peer, record, payload| {
            let own_turn = |link: &Link| {
                let turn = round
                    .zip(self.sessions.get(&peer))
                    .map(|(round, session)| round.wrapping_add(session.epoch));
                matches!(record, Record::Progress(_))
                    && turn.is_some_and(|turn| turn.is_multiple_of(link.connection.crowd().into()))
            };
            let links = self
                .links
                .iter_mut()
                .filter(|link| link.is_of(peer) && (!link.connection.is_group() || own_turn(link)));
            links.for_each(|link| send(link, now, record, payload));
        });
        for link in &mut self.links {
            link.connection.leg.flush(now);
        }
    }
}
