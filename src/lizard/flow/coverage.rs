//! Which parts of something have arrived.

use core::ops::Range;

/// With a heap, there is room for every hole of a large grain that has lost a quarter of its packets.
#[cfg(feature = "alloc")]
type List<T> = alloc::vec::Vec<T>;
#[cfg(not(feature = "alloc"))]
type List<T> = heapless::Vec<T, MOST>;
const MOST: usize = if cfg!(feature = "alloc") { 16_384 } else { 32 };

/// A bounded number of ranges, in order, with gaps between them.
#[derive(Clone, Debug, Default)]
pub struct Coverage<T> {
    ranges: List<Range<T>>,
}

impl<T: Copy + Ord> Coverage<T> {
    /// Whether `range.start` is covered, and up to where in `range` the answer stays the same.
    #[inline]
    pub fn run(&self, range: Range<T>) -> (bool, T) {
        match self.ranges.get(self.ranges.partition_point(|have| have.end <= range.start)) {
            Some(have) if have.start <= range.start => (true, have.end.min(range.end)),
            Some(have) => (false, have.start.min(range.end)),
            None => (false, range.end),
        }
    }

    /// The end of the covered part that `range` starts with.
    #[inline]
    pub fn prefix(&self, range: Range<T>) -> T {
        match self.run(range.clone()) {
            (true, end) => end,
            (false, _) => range.start,
        }
    }

    /// Whether all of `range` is covered.
    pub fn covers(&self, range: Range<T>) -> bool {
        self.prefix(range.clone()) == range.end
    }

    /// The parts of `range` that are not covered.
    pub fn holes(&self, mut range: Range<T>) -> impl Iterator<Item = Range<T>> {
        core::iter::from_fn(move || {
            let start = self.prefix(range.clone());
            range.start = self.run(start..range.end).1;
            (start < range.end).then_some(start..range.start)
        })
    }

    /// The first range.
    #[cfg(feature = "alloc")]
    pub fn first(&self) -> Option<Range<T>> {
        self.ranges.first().cloned()
    }

    /// Adds `range`. With no room for it, nothing changes and the result is false.
    #[inline]
    pub fn insert(&mut self, range: Range<T>) -> bool {
        let first = self.ranges.partition_point(|have| have.end < range.start);
        let last = self.ranges.partition_point(|have| have.start <= range.end);
        if first < last {
            self.ranges[first] =
                self.ranges[first].start.min(range.start)..self.ranges[last - 1].end.max(range.end);
            self.ranges.drain(first + 1..last);
        } else if !range.is_empty() {
            if self.ranges.len() == MOST {
                return false;
            }
            self.ranges.extend([range]);
            self.ranges[first..].rotate_right(1);
        }
        true
    }

    /// Takes out all that is before `point`.
    pub fn forget_before(&mut self, point: T) {
        self.ranges.drain(..self.ranges.partition_point(|have| have.end <= point));
        self.ranges.first_mut().into_iter().for_each(|first| first.start = first.start.max(point));
    }

    /// Makes the room that legs which lose nothing can need.
    pub fn prepare(&mut self) {
        #[cfg(feature = "alloc")]
        self.ranges.reserve(32);
    }

    /// Takes out everything, and keeps the room.
    pub fn clear(&mut self) {
        self.ranges.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_bitmap() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let (mut coverage, mut bitmap) = (Coverage::default(), [false; 64]);
            for _ in 0..20 {
                let start = random.usize(..60);
                let range = start..start + random.usize(..5);
                if random.u8(..10) == 0 {
                    coverage.forget_before(start);
                    bitmap[..start].fill(false);
                } else {
                    assert!(coverage.insert(range.clone()));
                    bitmap[range].fill(true);
                }
                for at in 0..64 {
                    let same = bitmap[at..].iter().take_while(|bit| **bit == bitmap[at]).count();
                    assert_eq!(coverage.run(at..64), (bitmap[at], at + same));
                }
                assert!(
                    coverage.holes(start..62).flatten().eq((start..62).filter(|at| !bitmap[*at]))
                );
            }
        }
    }

    #[test]
    fn when_it_is_full_it_takes_only_what_touches_a_range() {
        let mut coverage = Coverage::default();
        assert_eq!((0..MOST + 5).filter(|at| coverage.insert(at * 3..at * 3 + 1)).count(), MOST);
        assert!(coverage.insert(1..2) && coverage.covers(0..2));
    }
}
