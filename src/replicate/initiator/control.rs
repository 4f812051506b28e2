//! What the initiator does about its targets' records, and about time passing.

use std::time::Duration;

use twinlane_media::Instant;
use twinlane_memory::{Gather, Shared};

use super::source::{Source, Stage};
use super::{Initiator, Path, feed};
use crate::lizard::flow::{
    Absence, Begin, DecodeError, Describe, End, Finding, Hello, Landed, Position, Progress, Record,
    Skip, Verdict,
};
use crate::replicate::Tally;
use crate::replicate::connection::Fault;
use crate::replicate::poller::Turn;
use crate::transport::Payload;

/// How long a target has to answer a description before it is sent again.
const DESCRIBE_AGAIN: Duration = Duration::from_millis(250);
/// Added to the time for which a target may stand still before it is sent everything again.
const STALL_MARGIN: Duration = Duration::from_millis(200);
/// The most bytes of a reason that are kept.
const MAX_REASON: usize = 1000;

/// The frames of one poll.
pub struct Inbox(Vec<Shared>);

impl Inbox {
    pub fn new() -> Self {
        Self(Vec::with_capacity(4096))
    }
}

/// Sends a control record on every leg that a target has up.
pub fn tell(paths: &mut [Path], peer: usize, now: Instant, record: impl Into<Record>) {
    tell_with(paths, peer, now, record.into(), &Gather::new());
}

fn tell_with(paths: &mut [Path], peer: usize, now: Instant, record: Record, payload: &Gather) {
    let joined = paths.iter_mut().filter(|path| path.peer == peer && path.connection.joined);
    joined.for_each(|path| path.connection.send(now, record, Payload::Views(payload)));
}

impl Initiator {
    /// Takes in what has arrived on one leg, and keeps it alive.
    pub(super) fn listen(&mut self, path: usize, turn: Turn) {
        let connection = &mut self.paths[path].connection;
        if !connection.is_due(turn, &self.poller) {
            return;
        }
        connection.follow_link(turn.now);
        let mut frames = std::mem::take(&mut self.inbox.0);
        connection.poll(turn.now, &mut |frame| frames.push(frame));
        let handled = frames.drain(..).try_for_each(|frame| match Record::decode(&frame) {
            Ok((record, payload)) => {
                self.handle(path, turn.now, record, payload);
                Ok(())
            }
            Err(DecodeError::Unknown(_)) => Ok(()),
            Err(error) => Err(error),
        });
        self.inbox.0 = frames;
        let Path { connection, peer, .. } = &mut self.paths[path];
        // One member must not be able to end a group.
        if let (Err(error), false) = (handled, connection.leading) {
            connection.fail(turn.now, error.into());
        }
        connection.keep_alive(turn.now, Some(self.peers[*peer].session));
    }

    fn handle(&mut self, path: usize, now: Instant, record: Record, payload: &[u8]) {
        let Path { peer, ref connection, .. } = self.paths[path];
        match record {
            Record::Hello(hello) if connection.leading => {
                self.paths[path].note_member(hello.session, now)
            }
            Record::Hello(hello) => self.greeted(path, now, &hello),
            _ if !connection.joined => {}
            Record::Missing(missing) => self.asked(path, now, missing, payload),
            Record::Progress(progress) if connection.leading => self.reported(peer, now, &progress),
            _ if connection.leading => {}
            Record::Progress(progress) => self.progressed(peer, now, &progress),
            Record::Landed(landed) => self.judge(peer, now, landed),
            Record::Refuse(refuse) => {
                if let Some(route) =
                    self.sources.get_mut(&refuse.channel).map(|source| &mut source.routes[peer])
                {
                    route.stage =
                        Stage::Describing(now + Duration::from_millis(refuse.retry.into()));
                    if !payload.is_empty() {
                        route.refusal = Some(
                            String::from_utf8_lossy(&payload[..payload.len().min(MAX_REASON)])
                                .into(),
                        );
                    }
                    route.delivered_at = None;
                }
            }
            _ => {}
        }
    }

    fn greeted(&mut self, path: usize, now: Instant, hello: &Hello) {
        let peer = self.paths[path].peer;
        self.paths[path].connection.heard(now, hello);
        let known = self.peers[peer].epoch == Some(hello.session);
        if known && self.paths[path].connection.joined {
            return;
        }
        self.paths[path].connection.joined = false;
        if !known && self.paths.iter().any(|other| other.peer == peer && other.connection.joined) {
            self.paths[path].connection.fault = Some(Fault::OtherTarget);
            return;
        }
        self.peers[peer].epoch = Some(hello.session);
        self.paths[path].connection.join(now);
        for source in self.sources.values_mut() {
            source.cursors[path] = Position::default();
            if !known {
                (source.routes[peer].stage, source.routes[peer].refusal) = (Stage::default(), None);
            }
        }
        self.wake_where(|_| true);
    }

    /// A member's progress holds nothing back, and only shows in the status.
    fn reported(&mut self, peer: usize, now: Instant, progress: &Progress) {
        let Progress { channel, index, delivered, invalid, lost, .. } = *progress;
        let Some(route) = self.sources.get_mut(&channel).map(|source| &mut source.routes[peer])
        else {
            return tell(&mut self.paths, peer, now, End { channel });
        };
        if index > route.reported && delivered > 0 {
            (route.reported, route.delivered_at, route.latency) =
                (index, Some(now), progress.latency);
        }
        let most = route.tally;
        route.tally = Tally {
            delivered: most.delivered.max(delivered),
            invalid: most.invalid.max(invalid),
            lost: most.lost.max(lost),
        };
    }

    fn progressed(&mut self, peer: usize, now: Instant, progress: &Progress) {
        let channel = progress.channel;
        let Some(source) = self.sources.get_mut(&channel) else {
            return tell(&mut self.paths, peer, now, End { channel });
        };
        let route = &mut source.routes[peer];
        let position = Position { index: progress.index, slice: progress.slices };
        match route.stage {
            Stage::Describing(_) => (route.stage, route.refusal) = (Stage::Accepted, None),
            Stage::Flowing(index) if !progress.begun => {
                tell(&mut self.paths, peer, now, Begin { channel, index })
            }
            Stage::Flowing(_) if Some(position) >= route.published => {
                if route.published.replace(position) != Some(position) {
                    route.moved_at = now;
                    let paths = self.paths.iter_mut().filter(|path| path.peer == peer);
                    paths.for_each(|path| feed::withdraw(path, channel, position.index));
                }
                if progress.delivered > route.tally.delivered {
                    route.delivered_at = Some(now);
                }
                route.tally = Tally {
                    delivered: progress.delivered,
                    invalid: progress.invalid,
                    lost: progress.lost,
                };
                route.latency = progress.latency;
            }
            Stage::Accepted | Stage::Flowing(_) => {}
        }
        route.window = progress.window.max(1);
        if source.owes(peer) {
            self.wake(channel);
        }
    }

    /// The bytes have left the source for good, so if its slot is intact now, they are right.
    fn judge(&mut self, peer: usize, now: Instant, Landed { channel, index, slices }: Landed) {
        let Some(source) = self.sources.get_mut(&channel) else { return };
        let route = &mut source.routes[peer];
        if route.published >= Some(Position { index, slice: slices }) {
            return;
        }
        let finding = match source.reader.peek_grain(index) {
            Ok(grain) if grain.valid_slices() >= slices => Finding::Intact,
            Ok(grain) if grain.is_invalid() => Finding::Invalid,
            _ => Finding::Overwritten,
        };
        tell(&mut self.paths, peer, now, Verdict { channel, index, slices, finding });

        // On legs that are too slow, all that is queued behind would be late too, for ever.
        route.overwritten = match finding {
            // Of a later grain, this may be a far leg's repeat of a question that is settled.
            Finding::Overwritten => {
                route.overwritten
                    + u8::from(route.published.is_some_and(|next| next.index == index))
            }
            _ => 0,
        };
        if usize::from(route.overwritten)
            > self.paths.iter().filter(|path| path.peer == peer).count()
        {
            let index = source.offers.present();
            route.overwritten = 0;
            tell(&mut self.paths, peer, now, Skip { channel, index, absence: Absence::Lost });
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        for path in &mut self.paths {
            path.connection.leg.expire(now);
            if path.connection.leading {
                path.count_members(now);
            }
        }
        let groups = self.paths.iter().any(|path| path.connection.leading);
        for source in self.sources.values_mut() {
            (0..self.peers.len()).for_each(|peer| resend_if_stuck(source, &self.paths, peer, now));
        }
        let idle = |source: &Source, peer| {
            !source.owes(peer) && !matches!(source.routes[peer].stage, Stage::Describing(_))
        };
        self.wake_where(|source| {
            groups || !(0..source.routes.len()).all(|peer| idle(source, peer))
        });
    }
}

/// Describes and begins a flow at the targets that are due for either.
pub fn introduce(source: &mut Source, paths: &mut [Path], now: Instant) {
    let describe = Describe { live: source.is_live(now, DESCRIBE_AGAIN), ..source.describe.0 };
    for (peer, route) in source.routes.iter_mut().enumerate() {
        let joined = paths.iter().find(|path| path.peer == peer && path.connection.joined);
        let (joined, group) =
            (joined.is_some(), joined.is_some_and(|path| path.connection.leading));
        // A group waits for nobody, and has to tell whoever joins it.
        if group && now >= route.describe_at {
            (route.describe_at, route.window) = (now + DESCRIBE_AGAIN, u32::MAX);
            tell_with(paths, peer, now, describe.into(), &source.describe.1);
            if let Stage::Describing(_) = route.stage {
                route.stage = Stage::Accepted;
            }
        }
        match route.stage {
            Stage::Describing(at) if at <= now && joined => {
                route.stage = Stage::Describing(now + DESCRIBE_AGAIN);
                tell_with(paths, peer, now, describe.into(), &source.describe.1);
            }
            Stage::Accepted => {
                let Some(first) = route.published.or(source.offers.start()) else { continue };
                let index = if Some(first.index) >= source.reader.oldest() {
                    first.index
                } else {
                    source.offers.present()
                };
                (route.stage, route.published, route.moved_at) =
                    (Stage::Flowing(index), Some(Position::at(index)), now);
                let cursors =
                    source.cursors.iter_mut().zip(&*paths).filter(|(_, path)| path.peer == peer);
                cursors.for_each(|(cursor, _)| *cursor = Position::default());
                tell(paths, peer, now, Begin { channel: source.channel, index });
            }
            _ => {}
        }
    }
}

/// Starts again from the target's position if that has stood still for longer than any record
/// can be on its way. This makes up for whatever every leg has dropped.
fn resend_if_stuck(source: &mut Source, paths: &[Path], peer: usize, now: Instant) {
    let own = |path: &&Path| path.peer == peer;
    let round_trip =
        paths.iter().filter(own).map(|path| path.connection.round_trip()).max().unwrap_or_default();
    let stuck = now - source.routes[peer].moved_at
        > source.reader.info().history() + round_trip * 2 + STALL_MARGIN;
    if stuck || !source.owes(peer) {
        source.routes[peer].moved_at = now;
    }
    for (cursor, path) in source.cursors.iter_mut().zip(paths) {
        if stuck && own(&path) && !path.connection.leading && path.connection.leg.queued() == 0 {
            *cursor = Position::default();
        }
    }
}
