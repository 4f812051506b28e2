//! One epoch of a channel: numbering, pacing and acknowledging its datagrams.

use std::time::Duration;

use twinlane_memory::{Buffer, Pool, Shared};

use super::pace::{Acknowledged, Pace};
use super::packet::{HEADER, Header, Kind, words};
use super::sequence::Sequence;
use super::{LARGEST, Role};
use crate::{Counters, Instant, Limits, Packets, Receiver, TxItem};

/// The longest that what has arrived goes unacknowledged while more comes.
const ACK_INTERVAL: Duration = Duration::from_millis(1);
/// Added to two round trips, this is how long a sender that is out of credit waits before it asks.
const PING_MARGIN: Duration = Duration::from_millis(3);

pub struct Session {
    pub id: u32,
    role: Role,
    /// The most bytes in a datagram, and the most datagrams in a run.
    frame: usize,
    run: usize,
    next: u32,
    pub pace: Pace,
    /// When something that waits can be sent, and when to ask for credit.
    ready_at: Instant,
    ping_at: Instant,
    /// A frame that is too large for a datagram, and how much of it has left.
    parting: Option<(Buffer, usize)>,
    /// A member takes up the numbers where it finds them.
    sequence: Option<Sequence>,
    /// The parts so far of such a frame, and the number of the next.
    parts: Option<(Buffer, usize, u32)>,
    /// The datagrams that this end's socket holds.
    pub credit: u32,
    unacknowledged: u32,
    acknowledged_at: Instant,
    ack_due: bool,
}

impl Session {
    pub fn new(id: u32, role: Role, limits: Limits, credit: u32, pace: Pace) -> Self {
        Self {
            id,
            role,
            frame: limits.frame,
            run: limits.run,
            next: 0,
            pace,
            ready_at: Instant::NEVER,
            ping_at: Instant::NEVER,
            parting: None,
            sequence: (role != Role::Member).then(|| Sequence::starting_at(0)),
            parts: None,
            credit,
            unacknowledged: 0,
            acknowledged_at: Instant(0),
            ack_due: false,
        }
    }

    pub fn limits(&self) -> Limits {
        let frame = self.frame - HEADER;
        match self.role {
            Role::Member => Limits::of(frame, 1, None),
            _ => Limits {
                largest: LARGEST,
                ..Limits::of(frame, self.run.min(self.pace.run()), None)
            },
        }
    }

    pub fn poll_at(&self) -> Instant {
        self.ready_at.min(self.ping_at)
    }

    pub fn is_holding(&self) -> bool {
        self.parting.is_some()
    }

    /// What waited is about to be submitted again, and says anew when it can go.
    pub fn wake(&mut self, now: Instant) {
        if now >= self.ready_at {
            self.ready_at = Instant::NEVER;
        }
    }

    /// The next thing to hand to the wire.
    pub fn next(
        &mut self,
        now: Instant,
        items: &mut dyn Iterator<Item = TxItem>,
        memory: &Pool,
        counters: &mut Counters,
    ) -> Option<TxItem> {
        // The parts of a frame have consecutive numbers.
        if self.parting.is_some() {
            return self.next_part(now, memory);
        }
        if let Some(sequence) = self.sequence.as_ref().filter(|_| self.ack_due) {
            let body = [sequence.next, sequence.missing, self.credit].map(u32::to_le_bytes);
            (self.ack_due, self.unacknowledged, self.acknowledged_at) = (false, 0, now);
            return self.numbered(Kind::Ack, body.as_flattened(), memory);
        }
        if now >= self.ping_at {
            self.ping_at = Instant::NEVER;
            return self.numbered(Kind::Ping, &[], memory);
        }
        while items.size_hint().1 != Some(0) {
            let ready_at = self.pace.ready_at(now, self.next, self.limits().run);
            if ready_at > now {
                self.ready_at = ready_at;
                if ready_at == Instant::NEVER {
                    self.ping_at = self.ping_at.min(now + self.pace.round_trip.0 * 2 + PING_MARGIN);
                }
                return None;
            }
            if let Some(item) = self.take(items.next()?, memory, counters) {
                self.pace.sent(now, self.next, item.frames(), item.size());
                return Some(item);
            } else if self.parting.is_some() {
                return self.next_part(now, memory);
            }
        }
        None
    }

    /// Takes a numbered datagram of this session, and gives the size of the frame that it completes.
    #[inline]
    pub fn arrived(
        &mut self,
        now: Instant,
        header: Header,
        datagram: Shared,
        memory: &Pool,
        receiver: &mut dyn Receiver,
        packets: &mut Packets,
    ) -> usize {
        if !self
            .sequence
            .get_or_insert_with(|| Sequence::starting_at(header.number))
            .admit(header.number, packets)
        {
            return 0;
        }
        if self.role != Role::Member && header.kind != Kind::Ack {
            self.unacknowledged += 1;
            self.ack_due |= header.kind == Kind::Ping
                || self.unacknowledged >= (self.credit / 4).min(180)
                || now >= self.acknowledged_at + ACK_INTERVAL;
        }
        let len = datagram.len();
        let frame = match header.kind {
            Kind::Whole => Some(datagram.into_slice(HEADER..len)),
            Kind::First | Kind::Middle | Kind::Last => {
                self.add_part(header, &datagram[HEADER..], memory)
            }
            Kind::Ack => {
                words(&datagram[HEADER..])
                    .into_iter()
                    .for_each(|ack| self.acknowledge(now, ack, packets));
                None
            }
            _ => None,
        };
        let Some(frame) = frame else { return 0 };
        let len = frame.len();
        receiver.frame(frame);
        len
    }

    fn acknowledge(
        &mut self,
        now: Instant,
        [next, missing, credit]: [u32; 3],
        packets: &mut Packets,
    ) {
        let before = self.pace.acknowledged;
        if self.role != Role::Member
            && next.wrapping_sub(before.next) <= self.next.wrapping_sub(before.next)
        {
            let more = missing.wrapping_sub(before.missing) as i32;
            packets.lost_at_peer = packets.lost_at_peer.saturating_add_signed(more.into());
            self.ping_at = Instant::NEVER;
            self.pace.acknowledge(now, Acknowledged { next, missing }, credit);
        }
    }

    /// Gives the item with a header before each frame, unless it is kept to go in parts, or fails.
    fn take(&mut self, item: TxItem, memory: &Pool, counters: &mut Counters) -> Option<TxItem> {
        let (limits, size) = (Limits { run: self.run, ..self.limits() }, item.size() as u64);
        counters.accepted += 1;
        let taken = if !limits.allow(&item) {
            None
        } else if item.frame_size(0) > limits.frame {
            self.parting = memory.buffer(item.size()).ok().map(|frame| (frame, 0));
            self.parting.iter_mut().for_each(|(frame, _)| item.copy_frames(frame));
            self.parting.is_some().then_some(None)
        } else {
            let kind = if self.role == Role::Member { Kind::Feedback } else { Kind::Whole };
            item.prefixed(memory, |len| self.header(kind).encode(HEADER + len)).ok().map(Some)
        };
        counters.failed += u64::from(taken.is_none());
        counters.bytes_sent += taken.as_ref().map_or(0, |_| size);
        taken?
    }

    fn next_part(&mut self, now: Instant, memory: &Pool) -> Option<TxItem> {
        let (frame, start) = self.parting.take()?;
        let end = frame.len().min(start + self.frame - HEADER);
        let kind = if start == 0 {
            Kind::First
        } else if end < frame.len() {
            Kind::Middle
        } else {
            Kind::Last
        };
        let item = self.numbered(kind, &frame[start..end], memory);
        self.pace.sent(now, self.next, 1, end - start);
        self.parting = (kind != Kind::Last).then_some((frame, end));
        item
    }

    /// A frame of which any part is lost or out of order is lost.
    fn add_part(&mut self, header: Header, part: &[u8], memory: &Pool) -> Option<Shared> {
        let (mut frame, start, _) = match self.parts.take() {
            _ if header.kind == Kind::First => (memory.buffer(LARGEST).ok()?, 0, 0),
            parts => parts.filter(|(.., next)| *next == header.number)?,
        };
        frame.get_mut(start..start + part.len())?.copy_from_slice(part);
        if header.kind != Kind::Last {
            self.parts = Some((frame, start + part.len(), header.number.wrapping_add(1)));
            return None;
        }
        frame.truncate(start + part.len());
        Some(frame.freeze())
    }

    fn numbered(&mut self, kind: Kind, body: &[u8], memory: &Pool) -> Option<TxItem> {
        self.header(kind).item(&[body], 0, memory)
    }

    #[inline]
    fn header(&mut self, kind: Kind) -> Header {
        let header = Header { kind, id: self.id, number: self.next };
        self.next = self.next.wrapping_add(1);
        header
    }
}
