//! A leg to a target, and whether it carries.

use std::collections::BTreeMap;
use std::time::Duration;

use twinlane_media::{Instant, Media};

use super::Initiator;
use super::feed::MAX_COPY;
use crate::lizard::flow::{Position, Samples};
use crate::replicate::LegStatus;
use crate::replicate::connection::{Connection, FlowLeg};
use crate::ring::FlowInfo;
use crate::transport::Mode;

/// The bounds on how long a leg may leave its probes unanswered.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(150));

pub struct Path {
    pub connection: Connection,
    /// Its target's place in `peers`.
    pub peer: usize,
    /// The legs of its target that carry, as one bit each.
    pub carriers: u8,
    /// Whether any leg of its target loses packets, so that all say how far they have sent.
    pub marking: bool,
    /// If it has refused a transfer: how full its queue was, and how much its media had sent.
    refused_at: Option<(usize, u64)>,
    /// For a group: when each member's session was last heard.
    members: BTreeMap<u64, Instant>,
}

impl Path {
    pub fn new(connection: Connection, peer: usize, marking: bool) -> Self {
        Self { connection, peer, carriers: 0, marking, refused_at: None, members: BTreeMap::new() }
    }

    pub fn carries(&self) -> bool {
        self.connection.joined && self.carriers >> self.connection.place.0 & 1 == 1
    }

    /// The transfers that it has taken and not yet sent. What is placed waits in the media.
    pub fn pieces(&self) -> usize {
        let media = self.connection.leg.media();
        self.connection.leg.queued()
            + media.limits().placement.map_or(0, |_| media.counters().in_flight() as usize)
    }

    /// The most bytes that it takes as one copy.
    pub fn most_copied(&self) -> usize {
        MAX_COPY.min(self.connection.leg.media().tx_memory().largest())
    }

    /// The most samples that it takes in one record.
    pub fn most_samples(&self, info: &FlowInfo) -> usize {
        let room = self.connection.leg.media().limits().frame.saturating_sub(Samples::SIZE);
        (self.most_copied().min(room) / info.unit_size()).max(1)
    }

    pub fn note_refusal(&mut self) {
        self.refused_at = Some(self.load());
    }

    /// Whether it has made room since it refused a transfer.
    pub fn is_relieved(&mut self) -> bool {
        let load = self.load();
        self.refused_at.take_if(|(queued, sent)| load.0 < *queued || load.1 > *sent).is_some()
    }

    pub fn note_member(&mut self, session: u64, now: Instant) {
        if self.members.len() < u16::MAX.into() || self.members.contains_key(&session) {
            self.members.insert(session, now);
        }
    }

    pub fn count_members(&mut self, now: Instant) {
        let silence = self.connection.member_interval() * 6;
        self.members.retain(|_, heard_at| now - *heard_at < silence);
        self.connection.members = self.members.len() as u16;
    }

    pub fn status(&self) -> LegStatus {
        LegStatus { carrying: self.carries(), ..self.connection.status() }
    }

    fn load(&self) -> (usize, u64) {
        (self.connection.leg.queued(), self.connection.leg.media().counters().sent)
    }
}

impl AsMut<FlowLeg> for Path {
    fn as_mut(&mut self) -> &mut FlowLeg {
        &mut self.connection.leg
    }
}

impl Initiator {
    /// Follows the legs that come and go. Where each does not carry everything, all that a target has
    /// not published is sent again when one drops out.
    pub(super) fn choose_carriers(&mut self) {
        let (mode, mut first, mut changed) = (self.options.mode, 0, false);
        for own in self.paths.chunk_by_mut(|one, other| one.peer == other.peer) {
            let answered = own
                .iter()
                .map(|path| path.connection.joined.then_some(path.connection.answered_at));
            let (before, carriers) = (own[0].carriers, mode.carriers(answered, self.patience));
            own.iter_mut().for_each(|path| path.carriers = carriers);
            if mode != Mode::Duplicate && before & !carriers != 0 {
                self.sources.values_mut().for_each(|source| {
                    source.cursors[first..][..own.len()].fill(Position::default())
                });
            }
            (first, changed) = (first + own.len(), changed || before != carriers);
        }
        if changed {
            self.wake_where(|_| true);
        }
    }

    /// Tells the legs of the flows that there are now.
    pub(super) fn brief_legs(&mut self) {
        let infos = || self.sources.values().map(|source| source.reader.info());
        let rate: u64 = infos()
            .map(|info| info.rate.count_in(Duration::from_secs(1)).max(1) * info.unit_size() as u64)
            .sum();
        self.patience = (infos().map(FlowInfo::history).min().unwrap_or_default() / 4)
            .clamp(PATIENCE.0, PATIENCE.1);
        for Path { connection, .. } in &mut self.paths {
            let sharing =
                if self.options.mode == Mode::Stripe { connection.place.1.into() } else { 1 };
            let media = connection.leg.media_mut();
            media.set_rings(
                &mut self.sources.values().flat_map(|source| source.reader.large_payloads()),
            );
            media.set_rate(rate / sharing);
        }
    }
}
