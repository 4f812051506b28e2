//! The initiator's part in repair: saying how far each leg has sent, and sending again what is asked for.

use std::ops::Range;
use std::time::Duration;

use twinlane_media::Instant;
use twinlane_memory::Gather;

use super::feed::{self, MAX_COPY, Planes};
use super::source::Source;
use super::{Initiator, Path, control};
use crate::lizard::flow::{
    Absence, Finding, Hole, Missing, Next, Position, Record, Repairs, Samples, Sent, Skip, Slices,
    Verdict,
};
use crate::ring::{AccessError, Essence};
use crate::transport::{Delivery, Mode, Payload, Priority, Refusal};

/// The first and the longest pause before a mark is repeated, beyond the round trip.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(32));
/// The least time for which a second request for the same is taken for a copy of the first.
const SAME_REQUEST: Duration = Duration::from_millis(1);

/// The last mark of one flow on one leg. It is repeated, since the end of a transfer may be lost with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    position: Position,
    first_at: Instant,
    repeat: Option<(Instant, Duration)>,
}

impl Initiator {
    pub(super) fn asked(&mut self, path: usize, now: Instant, missing: Missing, payload: &[u8]) {
        let (Missing { channel, asker, index }, Path { connection, peer, .. }) =
            (missing, &self.paths[path]);
        let (peer, group, memory) =
            (*peer, connection.is_group(), SAME_REQUEST.max(connection.round_trip() / 2));
        let Some(source) = self.sources.get_mut(&channel) else { return };
        if let Next::Gap(index) = source.offers.after(Position::at(index)) {
            return control::tell(
                &mut self.paths,
                peer,
                now,
                Skip { channel, index, absence: Absence::Source },
            );
        }
        let (info, route) = (source.reader.info(), &mut source.routes[peer]);
        let unit = info.unit_size() as u64;
        let repairs = route
            .repairs
            .get_or_insert_with(|| Repairs::new(unit * u64::from(info.capacity()), group).into());
        repairs.earn(source.offers.end().unwrap_or_default().index, unit);
        let oldest = source
            .reader
            .oldest()
            .max(route.published.filter(|_| !group).map(|published| published.index));
        let audio = matches!(info.essence, Essence::Samples(_));
        let holes = Hole::decode_all(payload, index).filter_map(|Hole { index, range }| {
            // Of a hole in audio, the end may still be in the ring.
            let gone = u32::try_from(oldest.unwrap_or(0).saturating_sub(index)).ok()?;
            (audio || gone == 0).then(|| Hole { index, range: range.start.max(gone)..range.end })
        });
        let invalid = |hole: &Hole| {
            source.reader.peek_grain(hole.index).is_ok_and(|grain| grain.is_invalid())
        };
        let mut told = None;
        for Hole { index, .. } in holes
            .clone()
            .filter(invalid)
            .filter(|hole| told.replace(hole.index) != Some(hole.index))
        {
            control::tell(
                &mut self.paths,
                peer,
                now,
                Verdict { channel, index, slices: 0, finding: Finding::Invalid },
            );
        }
        repairs.request(
            asker,
            holes.filter(|hole| !invalid(hole)),
            audio.then_some(unit),
            now,
            memory,
        );
        self.wake(channel);
    }

    /// Repeats the marks that are due, and says when the next is.
    pub(super) fn remind(&mut self, now: Instant) -> Instant {
        let mut next = Instant::NEVER;
        for source in self.sources.values_mut() {
            for (place, path) in self.paths.iter_mut().enumerate() {
                let mark = &mut source.marks[place];
                if let Some((_, pause)) = mark.repeat.take_if(|(at, _)| now >= *at) {
                    // No member says that it has everything, so a group has once they have had time to ask.
                    if path.connection.is_group()
                        && now - mark.first_at > source.reader.info().history() / 2
                    {
                        let published = &mut source.routes[path.peer].published;
                        *published = Some(mark.position).max(*published);
                    }
                    send_mark(source, path, place, now, (pause * 2).min(PAUSES.1));
                }
                next = source.marks[place].repeat.map_or(next, |(at, _)| at.min(next));
            }
        }
        next
    }
}

/// Marks each leg that has got further by a good part of the ring, or with `idle`, that has nothing
/// more to send. Says when the first of those marks is to be repeated.
pub fn mark(source: &mut Source, paths: &mut [Path], now: Instant, idle: bool) -> Instant {
    let (stride, mut next) = (u64::from(source.reader.info().capacity()) / 16, Instant::NEVER);
    for place in 0..paths.len() {
        let (cursor, marked) = (source.cursors[place], source.marks[place].position);
        if paths[place].marking
            && cursor != marked
            && (cursor.index > marked.index + stride
                || idle && !feed::has_more(source, paths, place))
        {
            next = next.min(send_mark(source, &mut paths[place], place, now, PAUSES.0));
        }
    }
    next
}

fn send_mark(
    source: &mut Source,
    path: &mut Path,
    place: usize,
    now: Instant,
    pause: Duration,
) -> Instant {
    let position @ Position { index, slice: slices } = source.cursors[place];
    if !path.carries() || Some(position) <= source.routes[path.peer].published {
        return Instant::NEVER;
    }
    let sent = Sent { channel: source.channel, index, slices, carriers: path.carriers };
    // Right behind the essence. If there is no room, the repeat makes up for it.
    let queued = path.connection.send_at(
        now,
        source.priority(),
        sent.into(),
        Payload::Views(&Gather::new()),
    );
    let (mark, at) = (&mut source.marks[place], now + path.connection.round_trip() + pause);
    if queued && mark.position != position {
        (mark.position, mark.first_at) = (position, now);
    }
    mark.repeat = Some((at, pause));
    at
}

/// Queues what has been asked for, ahead of the flow's own essence, for as long as a leg takes it.
pub fn resend(
    source: &mut Source,
    paths: &mut [Path],
    deliveries: &mut [Delivery],
    mode: Mode,
    now: Instant,
) {
    let priority = Priority::from_level(source.priority() as u8 - 1);
    for peer in 0..source.routes.len() {
        if let Some(repairs) = &mut source.routes[peer].repairs {
            repairs.done_before((source.reader.oldest().unwrap_or(0), 0));
        }
        while let Some(wanted) =
            source.routes[peer].repairs.as_ref().and_then(|repairs| repairs.next())
        {
            let carriers =
                || paths.iter().enumerate().filter(|(_, path)| path.peer == peer && path.carries());
            // On a far leg, a repair could come too late to be asked for again.
            let only = carriers()
                .min_by_key(|(_, path)| (feed::is_far(source, path), path.pieces()))
                .filter(|_| mode == Mode::Stripe);
            deliveries.fill(Delivery::Unwanted);
            let mut room = (MAX_COPY, usize::MAX);
            for (place, path) in
                carriers().filter(|(place, _)| only.is_none_or(|(only, _)| only == *place))
            {
                deliveries[place] = Delivery::Wanted;
                room = (
                    room.0.min(path.most_copied()),
                    room.1.min(path.most_samples(source.reader.info())),
                );
            }
            let mut send = |record: Record, payload: Payload<'_>| {
                feed::send(paths, deliveries, record.into(), payload, priority, now)
            };
            let mut copied = 0;
            let done = answer(source, &wanted, room, &mut |record, payload| {
                copied += send(record, payload)
            });
            source.bytes_copied += copied;
            let full = |delivery: &Delivery| matches!(delivery, Delivery::Refused(refusal) if *refusal != Refusal::Changed);
            if !deliveries.contains(&Delivery::Queued) && deliveries.iter().any(full) {
                paths
                    .iter_mut()
                    .zip(&*deliveries)
                    .filter(|(_, delivery)| full(delivery))
                    .for_each(|(path, _)| path.note_refusal());
                source.blocked = true;
                break;
            }
            // What has left the ring is not answered, as a far leg may yet bring it.
            source.routes[peer]
                .repairs
                .iter_mut()
                .for_each(|repairs| repairs.done_before(done.unwrap_or(wanted.end)));
        }
    }
}

/// Sends the start of `wanted`, of at most so many bytes or samples, and says where that ends.
fn answer(
    source: &Source,
    wanted: &Range<(u64, u32)>,
    (most_bytes, most_samples): (usize, usize),
    send: &mut dyn FnMut(Record, Payload<'_>),
) -> Result<(u64, u32), AccessError> {
    let (channel, (index, start)) = (source.channel, wanted.start);
    let Next::Offered(offered) = source.offers.after(Position::at(index)) else {
        return Err(AccessError::OutOfRange);
    };
    let Essence::Grains(shape) = source.reader.info().essence else {
        let end = wanted.end.0.min(offered.index).min(index.saturating_add(most_samples as u64));
        let (count, stamp) = ((end - index) as u32, source.offers.stamp(Position::at(end)));
        let samples = source.reader.samples(end, count as usize)?;
        send(
            Samples { channel, index, count, resent: true, stamp }.into(),
            Payload::Borrowed(&samples),
        );
        return Ok((end, 0));
    };
    let (grain, slices) = (
        source.reader.peek_grain(index)?,
        if offered.index == index { offered.slice } else { shape.slices },
    );
    if grain.valid_slices() < slices {
        return Err(AccessError::TooLate);
    }
    // Only what was offered is known to be committed.
    let parts = shape
        .planes(0..slices)
        .map(|plane| plane.start.max(start as usize)..plane.end.min(wanted.end.1 as usize));
    let part = parts.into_iter().find(|part| !part.is_empty()).ok_or(AccessError::OutOfRange)?;
    let (part, flags) = (part.start..part.end.min(part.start + most_bytes), grain.flags());
    let stamp = source.offers.stamp(feed::after(shape, index, slices));
    let record = Slices {
        channel,
        index,
        offset: part.start as u32,
        slices,
        checked: true,
        resent: true,
        flags,
        stamp,
    };
    send(record.into(), Payload::Borrowed(&Planes(grain, [part.clone(), 0..0])));
    Ok((index, part.end as u32))
}
