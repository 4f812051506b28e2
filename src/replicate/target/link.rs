//! A target's connections, and the sessions that they make up.

use twinlane_media::stream::StreamError;
use twinlane_media::{self as media, Body, InMemory, Instant, Media, Receiver};
use twinlane_memory::Shared;

use super::Target;
use super::flows::{Claim, Flows};
use crate::lizard::flow::{DecodeError, Hello, Record};
use crate::replicate::connection::{Connection, Fault};
use crate::replicate::poller::Turn;
use crate::replicate::{LegStatus, MAX_LEGS, PeerId};

pub struct Link {
    pub connection: Connection,
    pub peer: Option<PeerId>,
    bytes_first: u64,
}

impl Link {
    pub fn new(connection: Connection) -> Self {
        Self { connection, peer: None, bytes_first: 0 }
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

/// Takes in one poll's worth of one link.
struct Reception<'a> {
    flows: &'a mut Flows,
    peer: Option<PeerId>,
    now: Instant,
    hello: Option<Hello>,
    error: Option<DecodeError>,
    bytes_first: u64,
}

impl Reception<'_> {
    fn take(&mut self, frame: &[u8], placed: Option<&mut dyn Body>) -> Result<(), DecodeError> {
        let (record, payload) = Record::decode(frame)?;
        let (now, flows) = (self.now, &mut *self.flows);
        let Some(peer) = self.peer.filter(|_| !matches!(record, Record::Hello(_))) else {
            if let Record::Hello(hello) = record {
                self.hello = Some(hello);
            }
            return Ok(());
        };
        let claim = |channel| Claim { peer, channel };
        let written = match (record, placed) {
            (Record::Slices(slices), Some(body)) => {
                flows.with(claim(slices.channel), now, |sink| sink.land(&slices, body, false))
            }
            (Record::Slices(slices), None) => flows.with(claim(slices.channel), now, |sink| {
                sink.land(&slices, &mut InMemory::new(payload), true)
            }),
            (_, Some(_)) => Err(DecodeError::Malformed),
            (Record::Samples(samples), _) => {
                flows.with(claim(samples.channel), now, |sink| sink.land_samples(&samples, payload))
            }
            (Record::Verdict(verdict), _) => {
                flows.with(claim(verdict.channel), now, |sink| sink.judge(&verdict).map(|()| 0))
            }
            (Record::Skip(skip), _) => flows.with(claim(skip.channel), now, |sink| {
                sink.skip_to(skip.index, skip.absence);
                Ok(0)
            }),
            (Record::Begin(begin), _) => flows.with(claim(begin.channel), now, |sink| {
                sink.begin(begin.index);
                Ok(0)
            }),
            (Record::Describe(describe), _) => {
                flows.describe(claim(describe.channel), &describe, payload, now).map(|()| 0)
            }
            (Record::End(end), _) => {
                flows.end(claim(end.channel), now);
                Ok(0)
            }
            _ => Ok(0),
        };
        self.bytes_first += written? as u64;
        Ok(())
    }

    fn take_unless_failed(&mut self, frame: &[u8], placed: Option<&mut dyn Body>) {
        if self.error.is_none() {
            self.error = self
                .take(frame, placed)
                .err()
                .filter(|error| !matches!(error, DecodeError::Unknown(_)));
        }
    }
}

impl Receiver for Reception<'_> {
    fn frame(&mut self, frame: Shared) {
        self.take_unless_failed(&frame, None);
    }

    fn place(&mut self, header: &[u8], body: &mut dyn Body) {
        self.take_unless_failed(header, Some(body));
    }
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
        let mut reception = Reception {
            flows: &mut self.flows,
            peer,
            now,
            hello: None,
            error: None,
            bytes_first: 0,
        };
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
        self.flows.report_all();
    }

    /// Takes the links that went down out of their sessions, and ends the sessions left with none.
    pub(super) fn close_links(&mut self, now: Instant) {
        for place in (0..self.links.len()).rev() {
            let link = &mut self.links[place];
            let left = link.peer.take_if(|_| !link.connection.joined);
            if let Some(peer) = left
                && let Some(session) = self.sessions.get_mut(&peer)
            {
                let last = &mut session.legs[usize::from(link.connection.place.0)];
                *last = LegStatus { connects: last.connects, ..link.status() };
                if !self.links.iter().any(|link| link.peer == Some(peer)) {
                    self.sessions.remove(&peer);
                    self.flows.orphan(peer, now);
                }
            }
            if self.links[place].connection.leg.link() == media::Link::Closed {
                let Link { connection, .. } = self.links.remove(place);
                connection.close(&self.poller);
                // Initiators hang up on their spare attempts, and so do health checks.
                let fault = connection.leg.media().fault().and_then(|fault| fault.downcast_ref());
                let hung_up =
                    connection.fault.is_none() && !matches!(fault, Some(StreamError::Garbage));
                if let (None, false, Some(problem)) = (left, hung_up, connection.problem()) {
                    self.reject(format!("{}: {problem}", connection.address));
                }
            }
        }
    }

    /// Sends what the flows have to say, on every leg of their sessions.
    pub(super) fn reply(&mut self, now: Instant) {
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
