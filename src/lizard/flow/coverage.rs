//! Which parts of something have arrived.

use core::ops::Range;

/// Up to `N` ranges, in order, with gaps between them.
#[derive(Clone, Debug, Default)]
pub struct Coverage<T, const N: usize> {
    ranges: heapless::Vec<Range<T>, N>,
}

impl<T: Copy + Ord, const N: usize> Coverage<T, N> {
    /// Whether `range.start` is covered, and up to where in `range` the answer stays the same.
    pub fn run(&self, range: Range<T>) -> (bool, T) {
        match self.ranges.iter().find(|have| have.end > range.start) {
            Some(have) if have.start <= range.start => (true, have.end.min(range.end)),
            Some(have) => (false, have.start.min(range.end)),
            None => (false, range.end),
        }
    }

    /// The end of the covered part that `range` starts with.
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

    /// Adds `range`. With no room for it, nothing changes and the result is false.
    pub fn insert(&mut self, range: Range<T>) -> bool {
        let first = self.ranges.partition_point(|have| have.end < range.start);
        let last = self.ranges.partition_point(|have| have.start <= range.end);
        if first >= last {
            return range.is_empty() || self.ranges.insert(first, range).is_ok();
        }
        self.ranges[first] =
            self.ranges[first].start.min(range.start)..self.ranges[last - 1].end.max(range.end);
        self.ranges.drain(first + 1..last);
        true
    }

    /// Frees the room of the ranges that end by `point`.
    pub fn forget_before(&mut self, point: T) {
        self.ranges.retain(|have| have.end > point);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_bitmap() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut refused = 0;
        for _ in 0..500 {
            let (mut coverage, mut bitmap) = (Coverage::<usize, 4>::default(), [false; 64]);
            for _ in 0..20 {
                let start = random.usize(..60);
                let range = start..start + random.usize(..5);
                if coverage.insert(range.clone()) {
                    bitmap[range].fill(true)
                } else {
                    refused += 1
                }
                for at in 0..64 {
                    let same = bitmap[at..].iter().take_while(|bit| **bit == bitmap[at]).count();
                    assert_eq!(coverage.run(at..64), (bitmap[at], at + same));
                }
            }
        }
        assert!(refused > 0);
    }
}
