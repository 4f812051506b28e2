//! Transfers that wait to be taken.

use twinlane_memory::{List, Pool};

use super::{Port, Received};

/// Those of one port, oldest first.
#[derive(Debug)]
pub struct Inbox {
    pub port: Port,
    /// With holes where transfers were taken.
    slots: List<Option<Received>>,
    /// No slot before this is filled.
    first: usize,
    len: usize,
}

impl Inbox {
    pub fn new(port: Port) -> Self {
        Self { port, slots: List::new(), first: 0, len: 0 }
    }

    /// Says whether that cost a transfer: the oldest if there were `depth`, or this one.
    #[inline]
    pub fn push(&mut self, transfer: Received, depth: usize, state: &Pool) -> bool {
        let overflowed = self.len >= depth && self.take(|_| true).is_some();
        if self.slots.len() > 2 * self.len {
            self.slots.retain(Option::is_some);
            self.first = 0;
        }
        let stored = self.slots.push(state, Some(transfer)).is_ok();
        self.len += usize::from(stored);
        overflowed || !stored
    }

    /// The bytes of pools that its transfers keep in use, at most.
    pub fn pinned(&self) -> usize {
        self.slots
            .iter()
            .flatten()
            .flat_map(|transfer| transfer.payload.fragments())
            .map(|fragment| fragment.pinned())
            .sum()
    }

    /// Drops the older half, and says how many that was.
    pub fn halve(&mut self) -> usize {
        (0..self.len / 2).filter_map(|_| self.take(|_| true)).count()
    }

    /// The oldest that `wanted` accepts.
    #[inline]
    pub fn take(&mut self, mut wanted: impl FnMut(&Received) -> bool) -> Option<Received> {
        let transfer = self.slots[self.first..]
            .iter_mut()
            .find_map(|slot| slot.take_if(|transfer| wanted(transfer)))?;
        self.first += self.slots[self.first..].iter().take_while(|slot| slot.is_none()).count();
        self.len -= 1;
        Some(transfer)
    }
}
