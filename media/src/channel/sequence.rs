//! Which of the peer's numbered datagrams have arrived.

use crate::Packets;

/// One that is this far behind the latest counts as lost, even if it then comes.
const WINDOW: u32 = 8192;

pub struct Sequence {
    /// One past the highest number so far.
    pub next: u32,
    /// How many of those before it have not arrived.
    pub missing: u32,
    seen: [u64; WINDOW as usize / 64],
}

impl Sequence {
    pub fn starting_at(next: u32) -> Self {
        Self { next, missing: 0, seen: [u64::MAX; _] }
    }

    /// Counts a datagram, and says whether it is new.
    #[inline]
    pub fn admit(&mut self, number: u32, packets: &mut Packets) -> bool {
        let ahead = number.wrapping_sub(self.next);
        if ahead < 1 << 31 {
            (1..=ahead.min(WINDOW))
                .for_each(|back| _ = self.mark(number.wrapping_sub(back), false));
            (self.next, self.missing) = (number.wrapping_add(1), self.missing.wrapping_add(ahead));
            packets.lost += u64::from(ahead);
            self.mark(number, true);
        } else if self.next.wrapping_sub(number) > WINDOW {
            packets.stray += 1;
            return false;
        } else if self.mark(number, true) {
            packets.repeated += 1;
            return false;
        } else {
            (self.missing, packets.lost) = (self.missing.wrapping_sub(1), packets.lost - 1);
            packets.reordered += 1;
        }
        packets.received += 1;
        true
    }

    /// Says what the mark was.
    #[inline]
    fn mark(&mut self, number: u32, seen: bool) -> bool {
        let (word, bit) = (&mut self.seen[(number % WINDOW / 64) as usize], 1 << (number % 64));
        std::mem::replace(word, if seen { *word | bit } else { *word & !bit }) & bit != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_what_was_done_to_a_stream_whose_numbers_wrap() {
        let (mut random, first) = (fastrand::Rng::with_seed(1), u32::MAX - 20_000);
        let mut arrivals: Vec<u32> =
            (0..50_000).filter(|number| *number == 49_999 || random.u8(..10) > 0).collect();
        let lost = 50_000 - arrivals.len() as u64;
        (0..300).for_each(|pair| arrivals.swap(pair * 100, pair * 100 + 1));
        (0..70).for_each(|copy| arrivals.insert(copy * 500 + 90, arrivals[copy * 500 + 50]));
        arrivals.push(0);
        let (mut sequence, mut packets) = (Sequence::starting_at(first), Packets::default());
        let new = arrivals
            .iter()
            .filter(|number| sequence.admit(first.wrapping_add(**number), &mut packets))
            .count() as u64;
        assert_eq!((new, packets.received), (50_000 - lost, new));
        assert_eq!(
            (packets.lost, packets.reordered, packets.repeated, packets.stray),
            (lost, 300, 70, 1)
        );
    }
}
