//! What an initiator has been asked to send again, and how much of that it may.

use core::ops::Range;
use core::time::Duration;

use twinlane_media::Instant;

use super::Hole;
use super::coverage::Coverage;

/// The most askers that are told apart. Each of the others takes the place of one.
const ASKERS: usize = 512;

/// The requests for one flow, from one target or from the members of a group.
///
/// A place is a byte of a grain. In audio it is a sample, with an offset of 0.
#[derive(Debug)]
pub struct Repairs {
    wanted: Coverage<(u64, u32)>,
    /// What has just been granted, so that a request on several legs or from several members counts once.
    recent: Coverage<(u64, u32)>,
    recent_until: Instant,
    /// The bytes that were sent for the first time, which pay for repairs.
    earned: u64,
    offered: u64,
    /// The most bytes that can be saved up.
    savings: u64,
    /// The value of `earned` by which all repairs are paid for.
    paid_at: u64,
    members: Option<alloc::vec::Vec<Member>>,
}

#[derive(Debug)]
struct Member {
    asker: u64,
    /// The value of `earned` by which its requests are paid for.
    paid_at: u64,
    /// A hole before this place is one that it has asked for already.
    asked_until: (u64, u32),
}

impl Repairs {
    /// For a flow whose history holds `ring_bytes`.
    pub fn new(ring_bytes: u64, group: bool) -> Self {
        let (wanted, recent) = Default::default();
        let members = group.then(|| alloc::vec::Vec::with_capacity(ASKERS));
        Self {
            wanted,
            recent,
            recent_until: Instant(0),
            earned: 0,
            offered: 0,
            savings: ring_bytes,
            paid_at: 0,
            members,
        }
    }

    /// Counts what has been offered up to `index`, in grains or samples of `unit` bytes.
    pub fn earn(&mut self, index: u64, unit: u64) {
        let new = index.saturating_sub(core::mem::replace(&mut self.offered, index));
        self.earned += new.saturating_mul(unit).min(2 * self.savings);
    }

    /// Takes a request. `sample_size` is that of all channels for audio, and `memory` how long
    /// another request for the same is taken for a copy of this one.
    pub fn request(
        &mut self,
        asker: u64,
        holes: impl Iterator<Item = Hole> + Clone,
        sample_size: Option<u64>,
        now: Instant,
        memory: Duration,
    ) {
        let unit = sample_size.unwrap_or(1);
        let place = |index, at| {
            if sample_size.is_some() { (index + u64::from(at), 0) } else { (index, at) }
        };
        // A hole is asked for until it is filled, so a repeat counts only for what it is granted.
        // Otherwise a member that is ignored would stay so by asking.
        let mut new = 0;
        if let Some(member) = self.member(asker) {
            for Hole { index, range } in holes.clone() {
                if place(index, range.start) >= member.asked_until {
                    member.asked_until = place(index, range.end);
                    new += range.len() as u64 * unit;
                }
            }
        }
        let Some(credit) = self.charge(asker, new) else { return };
        if now >= self.recent_until {
            self.recent.clear();
            self.recent_until = now + memory;
        }
        let mut granted = 0;
        'holes: for Hole { index, range: Range { mut start, end } } in holes {
            let place = |at| place(index, at);
            while start < end {
                let (recent, until) = self.recent.run(place(start)..place(end));
                let (waiting, until) = self.wanted.run(place(start)..until);
                let len = if sample_size.is_some() {
                    (until.0 - place(start).0) as u32
                } else {
                    until.1 - start
                };
                if !recent && !waiting {
                    let paid = self.spend(len, unit, credit);
                    self.recent.insert(place(start)..place(start + paid));
                    self.wanted.insert(place(start)..place(start + paid));
                    granted += u64::from(paid) * unit;
                    if paid < len {
                        break 'holes;
                    }
                }
                start += len;
            }
        }
        self.charge(asker, granted.saturating_sub(new));
    }

    /// The oldest that is still to be sent.
    pub fn next(&self) -> Option<Range<(u64, u32)>> {
        self.wanted.first()
    }

    /// All before this place has been sent, or need not be.
    pub fn done_before(&mut self, place: (u64, u32)) {
        self.wanted.forget_before(place);
    }

    fn member(&mut self, asker: u64) -> Option<&mut Member> {
        let members = self.members.as_mut()?;
        let own = members.iter().position(|member| member.asker == asker).unwrap_or_else(|| {
            members.retain(|member| member.paid_at > self.earned);
            members.truncate(ASKERS - 1);
            members.push(Member { asker, paid_at: 0, asked_until: (0, 0) });
            members.len() - 1
        });
        Some(&mut members[own])
    }

    /// Counts bytes against their asker, and says up to which debt it is served. A member that
    /// asks for much leaves half of the savings to the others, and one that keeps asking for over a
    /// quarter of the flow is beyond help.
    fn charge(&mut self, asker: u64, bytes: u64) -> Option<u64> {
        let Self { earned, savings, .. } = *self;
        let Some(member) = self.member(asker) else { return Some(savings) };
        let debt =
            (member.paid_at.saturating_sub(earned) + bytes.min(savings) * 4).min(6 * savings);
        member.paid_at = earned + debt;
        (debt <= 4 * savings).then_some(if debt > savings / 4 { savings / 2 } else { savings })
    }

    /// Pays for as many of `count` units as there is credit for. One target gets a byte for every
    /// two, and a group for every two and a half.
    fn spend(&mut self, count: u32, unit: u64, credit: u64) -> u32 {
        let (debt, halves) =
            (self.paid_at.saturating_sub(self.earned), if self.members.is_some() { 5 } else { 4 });
        let count = u64::from(count).min(credit.saturating_sub(debt) * 2 / (unit * halves));
        self.paid_at = self.earned + debt + (count * unit * halves).div_ceil(2);
        count as u32
    }
}
