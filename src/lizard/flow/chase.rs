//! When a target asks for what every leg has lost, and when it gives that up.
//!
//! Each leg says how far it has sent, right behind the essence. What is missing before the mark of
//! every leg is lost. A leg that has not got there is waited for only as long as it usually takes.

use core::ops::Range;
use core::time::Duration;

use heapless::Deque;
use twinlane_media::Instant;

use super::Position;

/// The most legs of a session, which is the bits in a set of them.
pub const MAX_LEGS: usize = u8::BITS as usize;
/// The least time in which a packet that its mark has overtaken can still come.
const REORDERING: Duration = Duration::from_micros(250);
/// What an answer may take, beyond the round trip.
const ANSWER: Duration = Duration::from_millis(2);
const FRONTS: usize = 64;
const REPEATS: usize = 32;

/// What is known of the legs of a session.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lanes {
    /// For each leg that is up, how much longer it takes than the quickest.
    pub skews: [Option<Duration>; MAX_LEGS],
    /// The shortest round trip.
    pub round_trip: Duration,
}

/// What is to be done now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Errand {
    /// All before this index has missed its deadline.
    pub overdue: u64,
    /// What is missing here has been asked for before, and is to be again.
    pub again: Range<Position>,
    /// What is missing here is to be asked for.
    pub new: Range<Position>,
}

/// The marks of one flow, and the questions that they have led to.
#[derive(Debug, Default)]
pub struct Chase {
    history: Duration,
    /// Each furthest mark so far that is within the history, and when it came.
    fronts: Deque<(Position, Instant), FRONTS>,
    expired: Position,
    /// Each leg's latest mark, and how long after the first leg's that came.
    passed: [(Position, Duration); MAX_LEGS],
    carriers: u8,
    /// All before this may be asked for from then on.
    ripening: Option<(Position, Instant)>,
    asked: Position,
    /// What has been asked for, in order: where each part ends, and when it is asked for again.
    repeats: Deque<(Position, Instant), REPEATS>,
}

impl Chase {
    /// For a flow whose source keeps what it wrote for `history`, which is also the deadline.
    pub fn new(history: Duration) -> Self {
        Self { history, ..Self::default() }
    }

    /// Takes a leg's mark, and the set of legs that carry the flow. Says whether the mark is new.
    pub fn mark(&mut self, leg: usize, position: Position, carriers: u8, now: Instant) -> bool {
        if position <= self.passed[leg].0 {
            return false;
        }
        self.expire(now);
        if position > self.front() {
            self.carriers = carriers;

            // Marks that are close together share a front, so that there is always room.
            match self.fronts.back_mut() {
                Some(last) if now - last.1 < self.history / (FRONTS as u32 - 8) => {
                    last.0 = position
                }
                _ => _ = self.fronts.push_back((position, now)),
            }
        }
        let first = self
            .fronts
            .iter()
            .find(|(front, _)| *front >= position)
            .filter(|_| position > self.expired);
        self.passed[leg] = (position, first.map_or(self.history, |(_, at)| now - *at));
        true
    }

    /// Whether anything is marked that is not `published`.
    pub fn is_behind(&self, published: Position) -> bool {
        published < self.front()
    }

    /// What is to be done for a flow that is `published` so far, and when to call again.
    pub fn next(&mut self, now: Instant, published: Position, lanes: &Lanes) -> (Errand, Instant) {
        let (mut errand, history) = (Errand::default(), self.history);
        self.expire(now);
        if self.expired > published {
            errand.overdue = self.expired.index + u64::from(self.expired.slice > 0);
        }
        let published = published.max(Position::at(errand.overdue));
        self.asked = self.asked.max(published);
        while self.repeats.front().is_some_and(|(end, _)| *end <= published) {
            self.repeats.pop_front();
        }
        self.ripening.take_if(|(position, _)| *position <= published);

        // Each part has its own time, as a long round trip leaves only a few tries.
        let again_at = now + lanes.round_trip * 5 / 4 + ANSWER;
        errand.again = published..published;
        for (end, at) in &mut self.repeats {
            if now >= *at {
                (errand.again.end, *at) = (*end, again_at);
            } else if errand.again.is_empty() {
                errand.again = *end..*end;
            } else {
                break;
            }
        }
        if let Some((position, _)) = self.ripening.take_if(|(_, at)| now >= *at) {
            errand.new = core::mem::replace(&mut self.asked, position)..position;
            let full = self.repeats.is_full();
            match self.repeats.back_mut() {
                Some(last) if full || again_at - last.1 < ANSWER / 2 => last.0 = position,
                _ => _ = self.repeats.push_back((position, again_at)),
            }
        }
        let (due, patience_ends) = self.due(now, lanes);
        if due > self.asked {
            self.ripening.get_or_insert((due, now + REORDERING.max(lanes.round_trip / 8)));
        }
        let deadline =
            self.fronts.iter().find(|(front, _)| *front > published).map(|(_, at)| *at + history);
        let timers = self.repeats.iter().chain(&self.ripening).map(|(_, at)| *at);
        (errand, timers.chain(deadline).fold(patience_ends, Instant::min))
    }

    fn expire(&mut self, now: Instant) {
        while let Some(&(front, _)) =
            self.fronts.front().filter(|(_, at)| now >= *at + self.history)
        {
            self.fronts.pop_front();
            self.expired = front;
        }
    }

    fn front(&self) -> Position {
        self.fronts.back().map_or(self.expired, |(front, _)| *front)
    }

    /// How far no leg is about to deliver anything, and when that next moves by itself.
    fn due(&self, now: Instant, lanes: &Lanes) -> (Position, Instant) {
        let (mut due, mut next) = (self.front(), Instant::NEVER);
        for (leg, ((passed, lag), skew)) in self.passed.into_iter().zip(lanes.skews).enumerate() {
            // A leg that is slower than this would leave no time to ask.
            let in_time = |delay: &Duration| {
                self.carriers >> leg & 1 == 1 && *delay <= self.history * 17 / 20
            };
            let Some(delay) = skew.map(|skew| skew.max(lag)).filter(in_time) else { continue };
            let patience = (delay + self.history / 8).min(self.history * 9 / 10);
            let waited = self.fronts.iter().take_while(|(_, at)| now >= *at + patience).last();
            let reach = waited.map_or(self.expired, |(front, _)| *front).max(passed);
            let awaited = self.fronts.iter().find(|(front, _)| *front > reach.max(self.asked));
            (due, next) =
                (due.min(reach), awaited.map_or(next, |(_, at)| next.min(*at + patience)));
        }
        (due, next)
    }
}
