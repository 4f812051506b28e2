//! The ports that a node takes, and the sessions on each.

use twinlane_memory::{List, OutOfMemory, Pool};

use super::{Drops, Subscription, count};
use crate::lizard::cyphal::session::{ANONYMOUS, Session, Timeouts};
use crate::lizard::cyphal::{Metadata, Port};

#[derive(Debug, Default)]
pub struct Listeners {
    node: Option<u16>,
    /// By key.
    list: List<Listener>,
    /// The place of the one that was last found.
    recent: usize,
}

#[derive(Debug)]
pub struct Listener {
    key: u32,
    port: Port,
    pub rules: Subscription,
    timeouts: Timeouts,
    /// By source.
    sessions: List<Session>,
    recent: usize,
}

/// Where the session of a new transfer's source is, unless that is new too.
#[derive(Clone, Copy)]
pub struct Admitted(Option<usize>);

impl Listeners {
    pub fn new(node: Option<u16>) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn set(
        &mut self,
        port: Port,
        rules: Subscription,
        state: &Pool,
    ) -> Result<(), OutOfMemory> {
        let (key, timeouts, sessions) = (port.key(), Timeouts::from(&rules), List::new());
        match self.place(port) {
            Ok(place) => (self.list[place].rules, self.list[place].timeouts) = (rules, timeouts),
            Err(place) => self.list.insert(
                state,
                place,
                Listener { key, port, rules, timeouts, sessions, recent: 0 },
            )?,
        }
        Ok(())
    }

    pub fn remove(&mut self, port: Port) {
        self.list.retain(|listener| listener.port != port);
    }

    pub fn ports(&self) -> impl Iterator<Item = Port> {
        self.list.iter().map(|listener| listener.port)
    }

    pub fn get(&self, port: Port) -> Option<&Listener> {
        self.list.get(self.place(port).ok()?)
    }

    /// The listener that wants a transfer.
    #[inline(always)]
    pub fn find(&mut self, metadata: &Metadata, drops: &mut Drops) -> Option<&mut Listener> {
        let ours = metadata.destination.is_none() || metadata.destination == self.node;
        match search(&self.list, &mut self.recent, metadata.port.key(), |listener| listener.key) {
            Some(place) if ours => self.list.get_mut(place),
            _ => count(&mut drops.unwanted),
        }
    }

    fn place(&self, port: Port) -> Result<usize, usize> {
        self.list.binary_search_by_key(&port.key(), |listener| listener.key)
    }
}

impl Listener {
    /// Whether the transfer that `next` describes is new.
    #[inline(always)]
    pub fn judge(&mut self, next: &Session, drops: &mut Drops) -> Option<Admitted> {
        let place = search(&self.sessions, &mut self.recent, next.source, |session| session.source);
        match place.and_then(|place| self.sessions.get(place)) {
            Some(last) if !last.admits(next, &self.timeouts) => count(&mut drops.duplicate),
            _ => Some(Admitted(place)),
        }
    }

    /// Notes that an admitted transfer is delivered, if there is room to.
    #[inline(always)]
    pub fn commit(
        &mut self,
        admitted: Admitted,
        next: Session,
        state: &Pool,
        drops: &mut Drops,
    ) -> Option<()> {
        match admitted.0.and_then(|place| self.sessions.get_mut(place)) {
            Some(last) => *last = next,
            // Anonymous transfers have no stream, so each is delivered.
            None if next.source == ANONYMOUS => {}
            None => self.meet(next, state).or_else(|| count(&mut drops.exhausted))?,
        }
        Some(())
    }

    /// Whether transfers of its stream are missing before this one, on UDP.
    #[inline]
    pub fn has_gap_before(&self, metadata: &Metadata) -> bool {
        let place = metadata.source.and_then(|source| {
            search(&self.sessions, &mut { self.recent }, source, |session| session.source)
        });
        place.is_some_and(|place| self.sessions[place].precedes_gap(metadata.transfer_id))
    }

    /// Remembers a new source, if there is room.
    #[cold]
    fn meet(&mut self, session: Session, state: &Pool) -> Option<()> {
        if self.sessions.len() >= self.rules.sources
            || self.sessions.reserve(state, self.sessions.len() + 1).is_err()
        {
            self.sessions.retain(|known| !known.has_lapsed(session.timestamp, &self.timeouts));
        }
        let place = self.sessions.partition_point(|known| known.source < session.source);
        (self.sessions.len() < self.rules.sources)
            .then(|| self.sessions.insert(state, place, session).ok())?
    }
}

/// Searches a sorted list, first where the last search ended, as frames come in runs.
#[inline(always)]
fn search<T, K: Ord>(
    list: &[T],
    recent: &mut usize,
    key: K,
    key_of: impl Fn(&T) -> K,
) -> Option<usize> {
    if list.get(*recent).is_none_or(|value| key_of(value) != key) {
        core::hint::cold_path();
        *recent = list.binary_search_by_key(&key, key_of).ok()?;
    }
    Some(*recent)
}
