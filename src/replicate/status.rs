//! Snapshots of what an initiator or a target is doing.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::ring::{FlowInfo, FlowKind};

/// Names a target at an initiator, or an initiator at a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(pub(super) u64);

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// All that there is to know. Labels and problems can hold any text that a peer chose.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Each flow; at an initiator, once for each target.
    pub flows: Vec<FlowStatus>,
    /// Each target, or each connected initiator.
    pub peers: Vec<PeerStatus>,
    /// Connections that a target dropped or could not accept before they had greeted it.
    pub rejected: u64,
    /// Why the last of those was.
    pub last_rejection: Option<String>,
    /// Datagrams of no connection that a target's udp legs have dropped.
    pub stray: u64,
}

/// How a flow is doing, by what really arrives at the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum FlowState {
    /// It arrives, there are two legs or more, and all are up.
    Protected,
    /// It arrives, but a leg is down or there is only one.
    Unprotected,
    /// A leg is up, but nothing arrives.
    Stalled,
    /// No leg is up.
    Down,
    /// The source cannot be read, or the target refuses it.
    Failed,
}

impl FlowState {
    /// How long nothing may arrive before a flow has stalled.
    pub(super) fn patience(info: &FlowInfo) -> Duration {
        info.rate.duration_of(3).max(Duration::from_millis(500))
    }

    /// The state of a flow of which something last arrived `age` ago.
    pub(super) fn of(info: &FlowInfo, age: Option<Duration>, peer: Option<&PeerStatus>) -> Self {
        match peer.filter(|peer| peer.legs.iter().any(|leg| leg.up)) {
            None => Self::Down,
            Some(_) if age.is_none_or(|age| age > Self::patience(info)) => Self::Stalled,
            Some(peer) if peer.protected => Self::Protected,
            Some(_) => Self::Unprotected,
        }
    }
}

/// Grains, or samples per channel, by their fate at the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Published as the source wrote them.
    pub delivered: u64,
    /// Invalid or silent, because the source had them so or not at all.
    pub invalid: u64,
    /// Invalid or silent, because they did not get through in time.
    pub lost: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.delivered = self.delivered.saturating_add(more.delivered);
        self.invalid = self.invalid.saturating_add(more.invalid);
        self.lost = self.lost.saturating_add(more.lost);
    }
}

/// One flow between one initiator and one target.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowStatus {
    /// The flow's ID.
    pub id: Uuid,
    /// Its label, if its definition could be read.
    pub label: String,
    /// What it carries, likewise.
    pub kind: Option<FlowKind>,
    /// The other end, if there is one.
    pub peer: Option<PeerId>,
    /// How it is doing.
    pub state: FlowState,
    /// Why it has failed, or is missing.
    pub problem: Option<String>,
    /// Counted since the target took up the flow.
    #[serde(flatten)]
    pub tally: Tally,
    /// The size of what was delivered.
    pub bytes: u64,
    /// The smoothed time from the initiator's offer to the target's commit, in microseconds. It is
    /// only as good as the agreement of the two TAI clocks.
    pub latency_us: u32,
    /// Bytes copied from the ring into TX memory, for all targets together, or at a target, from
    /// RX memory into the ring.
    pub bytes_copied: u64,
}

impl FlowStatus {
    /// A flow that has not got as far as a ring.
    pub(super) fn troubled(id: Uuid, state: FlowState, problem: String) -> Self {
        let (label, tally, problem) = (String::new(), Tally::default(), Some(problem));
        Self {
            id,
            label,
            kind: None,
            peer: None,
            state,
            problem,
            tally,
            bytes: 0,
            latency_us: 0,
            bytes_copied: 0,
        }
    }

    pub(super) fn new(
        info: &FlowInfo,
        label: &str,
        state: FlowState,
        tally: Tally,
        latency_us: u32,
    ) -> Self {
        let (id, label, kind) = (info.id, label.into(), Some(info.kind));
        let bytes = tally.delivered.saturating_mul(info.unit_size() as u64);
        Self {
            id,
            label,
            kind,
            peer: None,
            state,
            problem: None,
            tally,
            bytes,
            latency_us,
            bytes_copied: 0,
        }
    }
}

/// The other end of some legs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its name.
    pub id: PeerId,
    /// Whether there are two legs or more, and all are up.
    pub protected: bool,
    /// Its legs, in the initiator's order.
    pub legs: Vec<LegStatus>,
}

impl PeerStatus {
    pub(super) fn new(id: PeerId, legs: Vec<LegStatus>) -> Self {
        Self { id, protected: legs.len() > 1 && legs.iter().all(|leg| leg.up), legs }
    }
}

/// One leg. A target counts anew for each connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LegStatus {
    /// Its address; at a target, also where it comes from, once it has connected.
    pub address: String,
    /// Whether the peer has answered on it, and still does.
    pub up: bool,
    /// Whether the initiator sends essence on it, which in standby mode is so of one leg.
    pub carrying: bool,
    /// Why it is not up, or has to copy what it could place directly.
    pub fault: Option<String>,
    /// Why it last went down.
    pub last_fault: Option<String>,
    /// How often it has come up.
    pub connects: u64,
    /// The shortest recent round trip, in microseconds.
    pub round_trip_us: Option<u64>,
    /// How much later than on the quickest leg things arrive here on this one, in microseconds.
    pub skew_us: Option<u64>,
    /// For a multicast group, how many receivers the initiator hears from.
    pub members: Option<u16>,
    /// For a udp leg, what became of its packets.
    pub packets: Option<PacketStatus>,
    /// Bytes sent, headers included.
    pub bytes_sent: u64,
    /// Bytes received, headers included.
    pub bytes_received: u64,
    /// At a target: payload bytes that this leg was the first to bring.
    pub bytes_first: u64,
    /// Transfers in its queue.
    pub queued: usize,
    /// Transfers that were dropped or failed, at their deadline or with the connection.
    pub dropped: u64,
    /// Payloads copied into its TX memory.
    pub copies: u64,
    /// The size of those, and of what its media copied in user space.
    pub bytes_copied: u64,
}

/// The packets of one udp leg, as one end has seen them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PacketStatus {
    /// Sent by this end.
    pub sent: u64,
    /// Those of them that the other end says are missing. The members of a group do not say.
    pub lost_at_peer: u64,
    /// Arrived, each counted once.
    pub received: u64,
    /// Not arrived, though later ones have.
    pub lost: u64,
    /// Arrived after a later one.
    pub reordered: u64,
    /// Arrived with essence that had been given up.
    pub late: u64,
    /// Arrived with essence that was there already, or more than once.
    pub duplicate: u64,
    /// Sent again on request, and the first to bring their essence.
    pub repaired: u64,
    /// Dropped as foreign, stale or truncated.
    pub stray: u64,
}
