//! Eight first-in, first-out lists that share one fixed array.

use super::Priority;

const LEVELS: usize = Priority::Optional as usize + 1;
const NONE: u16 = u16::MAX;

/// A place in a queue. It is filled and emptied where it is, as moving it would cost more than all
/// else that a small transfer takes.
pub trait Slot: Default {
    /// Lets go of what it holds.
    fn clear(&mut self);
}

/// Adds and takes in O(1).
#[derive(Debug)]
pub struct Queue<T, const N: usize> {
    values: [T; N],
    /// What follows each slot, in its priority's list or among the free ones.
    links: [u16; N],
    free: u16,
    first: [u16; LEVELS],
    last: [u16; LEVELS],
    /// A bit for each priority that has values.
    occupied: u8,
    len: usize,
}

impl<T: Slot, const N: usize> Queue<T, N> {
    pub fn new() -> Self {
        const { assert!(N > 0 && N < NONE as usize) };
        let (values, links) =
            (core::array::from_fn(|_| T::default()), core::array::from_fn(|slot| slot as u16 + 1));
        Self {
            values,
            links,
            free: 0,
            first: [NONE; LEVELS],
            last: [NONE; LEVELS],
            occupied: 0,
            len: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a slot, for the caller to fill.
    #[inline(always)]
    pub fn push(&mut self, priority: Priority) -> Option<&mut T> {
        let (slot, level) = (self.free, priority as usize);
        let place = self.values.get_mut(usize::from(slot))?;
        self.free = core::mem::replace(&mut self.links[usize::from(slot)], NONE);
        match self.first[level] {
            NONE => self.first[level] = slot,
            _ => self.links[usize::from(self.last[level])] = slot,
        }
        self.last[level] = slot;
        self.occupied |= 1 << level;
        self.len += 1;
        Some(place)
    }

    /// The oldest of the most urgent values.
    #[inline(always)]
    pub fn front(&mut self) -> Option<&mut T> {
        let slot = *self.first.get(self.occupied.trailing_zeros() as usize)?;
        self.values.get_mut(usize::from(slot))
    }

    /// Drops the value that `front` gives.
    #[inline(always)]
    pub fn remove_front(&mut self) {
        let level = self.occupied.trailing_zeros() as usize;
        if let Some(&slot) = self.first.get(level) {
            self.unlink(level, NONE, slot);
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for level in 0..LEVELS {
            let (mut previous, mut slot) = (NONE, self.first[level]);
            while let Some(value) = self.values.get(usize::from(slot)) {
                let next = self.links[usize::from(slot)];
                if keep(value) {
                    previous = slot
                } else {
                    self.unlink(level, previous, slot)
                }
                slot = next;
            }
        }
    }

    #[inline(always)]
    fn unlink(&mut self, level: usize, previous: u16, slot: u16) {
        let next = core::mem::replace(&mut self.links[usize::from(slot)], self.free);
        *self.links.get_mut(usize::from(previous)).unwrap_or(&mut self.first[level]) = next;
        if next == NONE {
            self.last[level] = previous;
        }
        if self.first[level] == NONE {
            self.occupied &= !(1 << level);
        }
        self.values[usize::from(slot)].clear();
        self.free = slot;
        self.len -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    impl Slot for u32 {
        fn clear(&mut self) {
            *self = u32::MAX;
        }
    }

    #[test]
    fn agrees_with_a_sorted_list() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut queue, mut model) = (Queue::<u32, 9>::new(), Vec::new());
        for value in 0..20_000 {
            let priority =
                [Priority::Exceptional, Priority::Nominal, Priority::Optional][random.usize(..3)];
            match random.u8(..10) {
                0..6 => {
                    assert_eq!(
                        queue.push(priority).map(|place| *place = value).is_some(),
                        model.len() < 9
                    );
                    model.extend((model.len() < 9).then_some((priority, value)));
                    model.sort();
                }
                6..9 => {
                    queue.remove_front();
                    model.drain(..model.len().min(1));
                }
                _ => {
                    queue.retain(|held| (held + value) % 3 > 0);
                    model.retain(|(_, held)| (held + value) % 3 > 0);
                }
            }
            assert_eq!(queue.len(), model.len());
            assert_eq!(queue.front().copied(), model.first().map(|(_, value)| *value));
        }
    }
}
