//! Turning offers into transfers, as each leg has room for them.

use std::ops::Range;
use std::time::Duration;

use twinlane_media::{Instant, Media};
use twinlane_memory::Gather;

use super::source::{Source, Stage};
use super::{Initiator, Path, control, repair};
use crate::lizard::flow::{
    Absence, Finding, GrainShape, Next, Outgoing, Position, Record, SMALL_PAYLOAD, Samples, Skip,
    Slices, Verdict,
};
use crate::replicate::Error;
use crate::ring::{self, AccessError, Essence, Grain};
use crate::transport::{Borrowed, Delivery, Mode, Payload, Priority, Refusal, Transfer, fan_out};

/// The most bytes that are copied and checked at once.
pub const MAX_COPY: usize = 256 << 10;
/// Transfers that go stale are withdrawn long before; this only bounds what nobody asks about.
const LIFETIME: Duration = Duration::from_secs(5);

/// What a leg sends next. Legs that agree on it share one transfer.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    /// Another leg of the target has sent what is gone from the ring.
    CatchUp(Position),
    Skip(u64, Absence),
    Invalid(u64),
    /// `goal` is the end of all the slices offered, of which a copy may hold only some.
    Slices {
        index: u64,
        slices: Range<u16>,
        goal: u16,
        copied: bool,
    },
    Samples(Range<u64>),
}

impl Initiator {
    pub(super) fn wake(&mut self, channel: u32) {
        if self
            .sources
            .get_mut(&channel)
            .is_some_and(|source| !std::mem::replace(&mut source.hungry, true))
        {
            self.hungry.push_back(channel);
        }
    }

    pub(super) fn wake_where(&mut self, wanted: impl Fn(&Source) -> bool) {
        for source in self.sources.values_mut().filter(|source| !source.hungry && wanted(source)) {
            source.hungry = true;
            self.hungry.push_back(source.channel);
        }
    }

    /// Fills the queues and flushes them, for as long as that makes room for more.
    pub(super) fn pump(&mut self, now: Instant) -> Result<(), Error> {
        self.paths.iter_mut().for_each(|path| path.connection.follow_link(now));
        if now >= self.remind_at {
            self.remind_at = self.remind(now);
        }
        let mode = self.options.mode;
        loop {
            self.choose_carriers();
            while let Some(channel) = self.hungry.pop_front() {
                let Some(source) = self.sources.get_mut(&channel) else { continue };
                (source.hungry, source.blocked) = (false, false);
                control::introduce(source, &mut self.paths, now);
                repair::resend(source, &mut self.paths, &mut self.deliveries, mode, now);
                self.remind_at = self.remind_at.min(feed(
                    source,
                    &mut self.paths,
                    &mut self.deliveries,
                    mode,
                    now,
                ));
            }
            let mut relieved = false;
            for path in &mut self.paths {
                path.connection.leg.flush(now);
                path.connection.follow_link(now);
                relieved |= path.is_relieved();
            }
            if !relieved {
                break;
            }
            self.wake_where(|source| source.blocked);
        }
        let due = self.paths.iter().map(|path| path.connection.poll_at());
        self.poller.wake_at(due.fold(self.remind_at, Instant::min))
    }
}

/// Queues essence on the legs that want it, and says how many bytes that copied.
pub fn send(
    paths: &mut [Path],
    deliveries: &mut [Delivery],
    metadata: Outgoing,
    payload: Payload<'_>,
    priority: Priority,
    now: Instant,
) -> u64 {
    let copied = |paths: &[Path]| {
        paths.iter().map(|path| path.connection.leg.counters().bytes_copied).sum::<u64>()
    };
    let before = copied(paths);
    // Each leg's outcome is in `deliveries`.
    let _ = fan_out(
        paths,
        deliveries,
        &Transfer { metadata, priority, deadline: now + LIFETIME },
        payload,
    );
    copied(paths) - before
}

/// Drops from a leg's queue the essence of a channel that ends by `index`.
pub fn withdraw(path: &mut Path, channel: u32, index: u64) {
    if path.connection.leg.queued() == 0 {
        return;
    }
    path.connection.leg.withdraw(|outgoing| match outgoing.record {
        Record::Slices(slices) => slices.channel == channel && slices.index < index,
        Record::Samples(samples) => {
            samples.channel == channel && samples.index + u64::from(samples.count) <= index
        }
        Record::Sent(sent) => {
            sent.channel == channel
                && Position { index: sent.index, slice: sent.slices } <= Position::at(index)
        }
        _ => false,
    });
}

/// Says when a mark of it is to be repeated.
fn feed(
    source: &mut Source,
    paths: &mut [Path],
    deliveries: &mut [Delivery],
    mode: Mode,
    now: Instant,
) -> Instant {
    let (priority, mut remind_at) = (source.priority(), Instant::NEVER);
    for lead in 0..paths.len() {
        while let Some(step) = next_step(source, paths, lead, mode) {
            let has_room = |path: &Path| {
                mode != Mode::Stripe || !step.is_large(source) || path.pieces() < Mode::PIECES
            };
            if !has_room(&paths[lead]) {
                paths[lead].note_refusal();
                source.blocked = true;
                break;
            }
            let mut served = paths[lead].peer;
            for (place, delivery) in deliveries.iter_mut().enumerate() {
                let path = &paths[place];
                let eligible = place > lead
                    && (mode == Mode::Duplicate || path.peer != served)
                    && has_room(path);
                let agrees = place == lead
                    || eligible && next_step(source, paths, place, mode).as_ref() == Some(&step);
                (*delivery, served) = if agrees {
                    (Delivery::Wanted, path.peer)
                } else {
                    (Delivery::Unwanted, served)
                };
            }
            let mut copied = 0;
            let taken = take_step(source, &step, &mut |metadata, payload| {
                copied += send(paths, deliveries, metadata, payload, priority, now)
            });
            // A failure means that the ring has moved on, which the next step will find.
            let Ok(next) = taken else { continue };
            source.bytes_copied += copied;
            for (place, delivery) in deliveries.iter().enumerate() {
                match delivery {
                    Delivery::Wanted | Delivery::Queued if mode == Mode::Duplicate => {
                        source.cursors[place] = next
                    }
                    // The legs of a target share the work, and so their place in it.
                    Delivery::Wanted | Delivery::Queued => {
                        let own = source
                            .cursors
                            .iter_mut()
                            .zip(&*paths)
                            .filter(|(_, path)| path.peer == paths[place].peer);
                        own.for_each(|(cursor, _)| *cursor = next);
                    }
                    Delivery::Unwanted | Delivery::Refused(Refusal::Changed) => {}
                    Delivery::Refused(_) => {
                        paths[place].note_refusal();
                        source.blocked = true;
                    }
                }
            }
            remind_at = remind_at.min(repair::mark(source, paths, now, false));
            if matches!(deliveries[lead], Delivery::Refused(refusal) if refusal != Refusal::Changed)
            {
                break;
            }
        }
    }
    remind_at.min(repair::mark(source, paths, now, true))
}

impl Step {
    fn is_large(&self, source: &Source) -> bool {
        matches!((self, source.reader.info().essence), (Self::Slices { slices, .. }, Essence::Grains(shape)) if slices.len() * shape.slice_size() > SMALL_PAYLOAD)
    }
}

pub fn has_more(source: &Source, paths: &[Path], path: usize) -> bool {
    next_step(source, paths, path, Mode::Duplicate).is_some()
}

/// A verdict needs a round trip while the slot is intact. Where that is not safely within the
/// history, or there is no one target to ask, bytes are copied and checked instead, and nothing waits.
pub fn is_far(source: &Source, path: &Path) -> bool {
    let (info, window) = (source.reader.info(), source.routes[path.peer].window);
    let history = || info.rate.duration_of(info.capacity().min(window.saturating_add(1)).into());
    let round_trip = path.connection.round_trip();
    path.connection.leading || round_trip > Duration::from_micros(500) && round_trip * 4 > history()
}

fn next_step(source: &Source, paths: &[Path], path: usize, mode: Mode) -> Option<Step> {
    let Path { connection, peer, .. } = &paths[path];
    let (route, info) = (&source.routes[*peer], source.reader.info());
    let published = route
        .published
        .filter(|_| paths[path].carries() && matches!(route.stage, Stage::Flowing(_)))?;
    let cursor = source.cursors[path].max(published);

    let far = is_far(source, &paths[path]);
    // There is no point in waiting for what the source can no longer confirm or send again,
    // unless a far leg may have it on its way.
    let hopeless = || {
        let carrying =
            |other: &Path| other.peer == *peer && other.carries() && is_far(source, other);
        Some(published.index) < source.reader.oldest()
            && !matches!(source.offers.after(published), Next::Gap(_))
            && !paths.iter().any(carrying)
    };
    let base = if far || hopeless() { cursor.index } else { published.index };
    let room = (base + u64::from(route.window)).saturating_sub(cursor.index);

    let lapped = || {
        let others = source
            .cursors
            .iter()
            .zip(paths)
            .filter(|(_, other)| other.peer == *peer && other.connection.joined);
        let (end, present) = (source.offers.end()?, source.offers.present());
        Some(match others.map(|(cursor, _)| *cursor).max().filter(|furthest| *furthest > cursor) {
            Some(furthest) => Step::CatchUp(furthest),
            None if present > cursor.index => Step::Skip(present, Absence::Lost),
            None => Step::Skip(end.index + u64::from(end.slice > 0), Absence::Lost),
        })
    };
    let end = match source.offers.after(cursor) {
        Next::Nothing => return None,
        Next::Forgotten => return lapped(),
        // Skipping gives up all that is before, so that must have been settled.
        Next::Gap(index) => {
            return (far || published.index >= cursor.index)
                .then_some(Step::Skip(index, Absence::Source));
        }
        Next::Offered(end) => end,
    };
    let media = connection.leg.media();

    let step = match info.essence {
        Essence::Samples(_) => {
            let count =
                (end.index - cursor.index).min(room).min(paths[path].most_samples(info) as u64);
            source
                .reader
                .samples(cursor.index + count, count as usize)
                .map(|_| Step::Samples(cursor.index..cursor.index + count))
        }
        Essence::Grains(shape) => source.reader.peek_grain(cursor.index).map(|grain| {
            let goal = if end.index == cursor.index { end.slice } else { shape.slices };
            if grain.is_invalid() || grain.valid_slices() < goal || cursor.slice >= goal {
                return Step::Invalid(cursor.index);
            }
            let small = usize::from(goal - cursor.slice) * shape.slice_size() <= SMALL_PAYLOAD;
            let copied = small
                || far
                || !grain.view(0..shape.size()).is_ok_and(|view| media.reaches(&view.into()));
            let most = match (copied, mode) {
                (true, _) => paths[path].most_copied(),
                (false, Mode::Stripe) => Mode::PIECE,
                (false, _) => usize::MAX,
            };
            let count = (most / shape.slice_size()).max(1);
            let slices =
                cursor.slice..cursor.slice + usize::from(goal - cursor.slice).min(count) as u16;
            Step::Slices { index: cursor.index, slices, goal, copied }
        }),
    };
    match step {
        Ok(step) => (room > 0).then_some(step),
        Err(AccessError::TooLate) => lapped(),
        Err(_) => None,
    }
}

/// Sends a step, and returns the position after it.
fn take_step(
    source: &Source,
    step: &Step,
    send: &mut dyn FnMut(Outgoing, Payload<'_>),
) -> Result<Position, AccessError> {
    let channel = source.channel;
    let mut send_alone = |record: Record| send(record.into(), Payload::Views(&Gather::new()));
    Ok(match step.clone() {
        Step::CatchUp(position) => position,
        Step::Skip(index, absence) => {
            send_alone(Skip { channel, index, absence }.into());
            Position::at(index)
        }
        Step::Invalid(index) => {
            send_alone(Verdict { channel, index, slices: 0, finding: Finding::Invalid }.into());
            Position::at(index + 1)
        }
        Step::Samples(Range { start: index, end }) => {
            let (count, stamp) = ((end - index) as u32, source.offers.stamp(Position::at(end)));
            let samples = source.reader.samples(end, count as usize)?;
            send(
                Record::from(Samples { channel, index, count, resent: false, stamp }).into(),
                Payload::Borrowed(&samples),
            );
            Position::at(end)
        }
        Step::Slices { index, slices, goal, copied } => {
            let Essence::Grains(shape) = source.reader.info().essence else {
                return Err(AccessError::WrongKind);
            };
            let grain = source.reader.peek_grain(index)?;
            if grain.valid_slices() < slices.end {
                return Err(AccessError::TooLate);
            }
            let planes = shape.planes(slices.clone());
            let (offset, stamp) =
                (planes[0].start as u32, source.offers.stamp(after(shape, index, goal)));
            let record = Slices {
                channel,
                index,
                offset,
                slices: goal,
                checked: copied,
                resent: false,
                flags: grain.flags(),
                stamp,
            };
            let second_plane =
                (!planes[1].is_empty()).then(|| (planes[0].len(), planes[1].start as u32));
            let outgoing = Outgoing { record: record.into(), second_plane };
            if copied {
                send(outgoing, Payload::Borrowed(&Planes(grain, planes)));
            } else {
                let mut views = Gather::new();
                for plane in planes {
                    views.push(grain.view(plane)?).map_err(|_| AccessError::OutOfRange)?;
                }
                send(outgoing, Payload::Views(&views));
            }
            after(shape, index, slices.end)
        }
    })
}

pub fn after(shape: GrainShape, index: u64, slices: u16) -> Position {
    if slices == shape.slices { Position::at(index + 1) } else { Position { index, slice: slices } }
}

/// Two parts of a grain, such as the same slices of both planes.
pub struct Planes<'a>(pub Grain<'a>, pub [Range<usize>; 2]);

impl Borrowed for Planes<'_> {
    fn size(&self) -> usize {
        self.1.iter().map(Range::len).sum()
    }

    fn copy_to(&self, destination: &mut [u8]) -> bool {
        let (first, second) = destination.split_at_mut(self.1[0].len());
        self.0
            .copy_to(self.1[0].start, first)
            .and_then(|()| self.0.copy_to(self.1[1].start, second))
            .is_ok()
    }
}

impl Borrowed for ring::Samples<'_> {
    fn size(&self) -> usize {
        self.size()
    }

    fn copy_to(&self, destination: &mut [u8]) -> bool {
        self.copy_to(destination).is_ok()
    }
}
