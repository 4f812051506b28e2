//! A target's connections, and the sessions that they make up.

use twinlane_media::fabric::FabricError;
use twinlane_media::stream::StreamError;
use twinlane_media::{self as media, Instant, Media};

use super::Target;
use super::reception::Reception;
use crate::lizard::flow::{DecodeError, Hello, Writer};
use crate::replicate::connection::{Connection, Fault};
use crate::replicate::poller::Turn;
use crate::replicate::{LegStatus, MAX_LEGS, PeerId};

pub struct Link {
    pub connection: Connection,
    pub peer: Option<PeerId>,
    /// Its name while it is in a session.
    writer: Writer,
    bytes_first: u64,
}

impl Link {
    pub fn new(connection: Connection) -> Self {
        Self { connection, peer: None, writer: Writer(0), bytes_first: 0 }
    }

    pub fn status(&self) -> LegStatus {
        LegStatus { bytes_first: self.bytes_first, ..self.connection.status() }
    }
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
        let mut reception = Reception::new(&mut self.flows, peer, link.writer, now);
        link.connection.poll(now, &mut reception);
        link.bytes_first += reception.bytes_first;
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
        link.connection.join();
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

    /// Sends what the flows have to say, on every leg of their sessions.
    pub(super) fn reply(&mut self, now: Instant) {
        if std::mem::take(&mut self.flows.rings_changed) {
            for link in &mut self.links {
                link.connection.leg.media_mut().set_rings(&mut self.flows.rings(link.peer));
            }
        }
        self.flows.replies(|peer, record, payload| {
            let links = self
                .links
                .iter_mut()
                .filter(|link| link.peer == Some(peer) && link.connection.joined);
            links.for_each(|link| link.connection.send(now, record, payload));
        });
        for link in &mut self.links {
            link.connection.leg.flush(now);
        }
    }
}
