//! How each role of a channel finds its peer.
//!
//! No datagram is answered with a larger one, until its sender has shown that it receives.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddrV4;
use std::time::Duration;

use twinlane_memory::Pool;

use super::packet::{HEADER, Header, Kind, MAGIC, greeting};
use super::{Role, SMALLEST};
use crate::{Instant, TxItem};

const INTERVAL: Duration = Duration::from_millis(100);
/// The least time between two beacons, however many members join.
const BEACON_PAUSE: Duration = Duration::from_millis(2);
/// The sizes to fall back to, on a path that drops what the interface allows.
const SMALLER: [usize; 2] = [1472, SMALLEST];
const TRIES_OF_A_SIZE: usize = 4;
/// The most members that one beacon welcomes.
const WELCOMED: usize = 128;

pub fn random() -> u32 {
    RandomState::new().hash_one(0) as u32
}

/// What the two ends have agreed.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    pub id: u32,
    /// The most bytes in a datagram.
    pub frame: usize,
    /// For a dialer, the datagrams that the peer's socket holds.
    pub credit: Option<u32>,
    pub round_trip: Duration,
}

/// What a datagram of the handshake leads to.
pub enum Outcome {
    Nothing,
    Stray,
    /// A member is to send to this address from now on.
    Aim(SocketAddrV4),
    Agreed(Agreement),
}

pub struct Handshake {
    role: Role,
    /// Of the connection that is being made; a member has it from a beacon.
    pub id: u32,
    /// The listener's cookie, or a member's own number.
    token: [u32; 2],
    /// The size of datagram that is known to get through.
    proven: Option<usize>,
    tries: usize,
    pub due_at: Instant,
    /// When it first asked with this token, and last sent anything.
    asked_at: Option<Instant>,
    sent_at: Instant,
    welcomed: heapless::Vec<[u8; 8], WELCOMED>,
}

impl Handshake {
    pub fn new(role: Role) -> Self {
        let due_at =
            if matches!(role, Role::Dialer | Role::Source) { Instant(0) } else { Instant::NEVER };
        let token = if role == Role::Member { [random(), random()] } else { [0; 2] };
        let welcomed = heapless::Vec::new();
        Self {
            role,
            id: random(),
            token,
            proven: None,
            tries: 0,
            due_at,
            asked_at: None,
            sent_at: Instant(0),
            welcomed,
        }
    }

    /// Whether it has asked before.
    pub fn is_repeating(&self) -> bool {
        self.tries > 1
    }

    /// Takes a datagram that has no number. `current` is the ID of any connection that is up.
    pub fn heard(
        &mut self,
        now: Instant,
        header: Header,
        body: &[u8],
        current: Option<u32>,
    ) -> Outcome {
        let (len, ours) = (HEADER + body.len(), header.id == self.id);
        let round_trip = now - self.asked_at.unwrap_or(now);
        let agreed =
            |frame, credit| Outcome::Agreed(Agreement { id: header.id, frame, credit, round_trip });
        match (self.role, header.kind, greeting(body), current) {
            (Role::Dialer, Kind::Challenge, Some([size, low, high]), None) if ours => {
                if self.proven.is_none() {
                    (self.proven, self.token) = (Some(size as usize), [low, high]);
                    (self.due_at, self.asked_at) = (now, None);
                }
                Outcome::Nothing
            }
            (Role::Dialer, Kind::Accept, Some([size, credit, _]), None) if ours => {
                self.due_at = Instant::NEVER;
                agreed(size as usize, Some(credit))
            }
            (Role::Dialer, Kind::Challenge | Kind::Accept, ..) if ours => Outcome::Nothing,
            (Role::Acceptor, Kind::Connect, Some(_), _)
                if len >= SMALLEST && current.is_none_or(|id| id == header.id) =>
            {
                (self.id, self.due_at) = (header.id, now);
                if current.is_some() {
                    Outcome::Nothing
                } else {
                    agreed(*self.proven.insert(len), None)
                }
            }
            (Role::Source, Kind::Join, Some([low, high, _]), _) if ours => {
                let _ = self.welcomed.push((u64::from(low) | u64::from(high) << 32).to_le_bytes());
                self.due_at = self.due_at.min(self.sent_at + BEACON_PAUSE);
                Outcome::Nothing
            }
            (Role::Member, Kind::Beacon, Some([address, port, _]), None) => {
                let own = self.token.map(u32::to_le_bytes);
                if ours
                    && body[16..].as_chunks::<8>().0.iter().any(|token| token == own.as_flattened())
                {
                    return agreed(SMALLEST, None);
                }
                // A burst of beacons for others is not worth a request each.
                if ours && self.asked_at.is_some_and(|at| now - at < INTERVAL / 2) {
                    return Outcome::Nothing;
                }
                (self.id, self.due_at, self.asked_at) = (header.id, now, None);
                Outcome::Aim(SocketAddrV4::new(address.into(), port as u16))
            }
            (Role::Member, Kind::Beacon, _, Some(id)) if id == header.id => Outcome::Nothing,
            _ => Outcome::Stray,
        }
    }

    /// The datagram that is due. The wire has `own` for its address, carries `frame` bytes, and holds `credit` datagrams.
    pub fn say(
        &mut self,
        now: Instant,
        own: SocketAddrV4,
        frame: usize,
        credit: u32,
        memory: &Pool,
    ) -> Option<TxItem> {
        let ([low, high], repeats) = (self.token, matches!(self.role, Role::Dialer | Role::Source));
        (self.due_at, self.sent_at) = (if repeats { now + INTERVAL } else { Instant::NEVER }, now);
        self.asked_at.get_or_insert(now);
        let (kind, words, len) = match self.role {
            Role::Dialer => (Kind::Connect, [low, high, 0], self.size_to_try(frame)),
            Role::Acceptor => (Kind::Accept, [self.proven? as u32, credit, 0], 0),
            Role::Source => (Kind::Beacon, [own.ip().to_bits(), own.port().into(), 0], 0),
            Role::Member => (Kind::Join, [low, high, 0], 0),
        };
        let (words, welcomed) = (words.map(u32::to_le_bytes), std::mem::take(&mut self.welcomed));
        Header { kind, id: self.id, number: 0 }.item(
            &[&MAGIC, words.as_flattened(), welcomed.as_flattened()],
            len,
            memory,
        )
    }

    fn size_to_try(&mut self, frame: usize) -> usize {
        self.tries += 1;
        // A listener that has restarted does not know its old cookie, and a path can change.
        if self.tries.is_multiple_of(3 * TRIES_OF_A_SIZE) {
            (self.proven, self.asked_at) = (None, None);
        }
        let tried = [frame, SMALLER[0], SMALLER[1]][self.tries / TRIES_OF_A_SIZE % 3];
        self.proven.unwrap_or(tried).clamp(SMALLEST, frame.max(SMALLEST))
    }
}
