//! The merge against peers whose writes land whenever they like, and a source that laps them.

use std::ops::Range;
use std::time::Duration;

use twinlane::lizard::flow::*;
use twinlane::media::{InMemory, Instant};
use twinlane::memory::SpanMut;

const SHAPE: GrainShape = GrainShape { slice_sizes: [6, 2], slices: 4 };
const SLOTS: usize = 4;

/// A write that was admitted, and how much of it has landed.
struct Write {
    record: Slices,
    writer: Writer,
    bytes: Range<usize>,
    landed: usize,
}

#[derive(Default)]
struct Ring {
    slots: [(u64, [u8; 32]); SLOTS],
    /// All before this grain is finished, and so many slices of it are published.
    next: (u64, u16),
    writes: Vec<Write>,
    delivered: usize,
    revoked: usize,
}

impl GrainStore for Ring {
    fn payload(&mut self, index: u64) -> SpanMut<'_> {
        let slot = &mut self.slots[index as usize % SLOTS];
        slot.0 = index;
        (&mut slot.1[..]).into()
    }

    fn publish(&mut self, index: u64, slices: u16, _: u32, _: u64) {
        let slot = self.slots[index as usize % SLOTS];
        assert!(index == self.next.0 && slot.0 == index);
        assert!(
            SHAPE.planes(0..slices).into_iter().flatten().all(|at| slot.1[at] == index as u8),
            "torn"
        );
        self.next = if slices == SHAPE.slices { (index + 1, 0) } else { (index, slices) };
        self.delivered += usize::from(slices == SHAPE.slices);
    }

    fn void(&mut self, indices: Range<u64>, _: Absence) {
        assert_eq!(indices.start, self.next.0);
        self.next = (indices.end, 0);
    }

    fn revoke(&mut self, writer: Writer) {
        self.writes.retain(|write| write.writer != writer);
        self.revoked += 1;
    }
}

#[test]
fn no_write_touches_what_is_published_and_no_grain_is_torn() {
    let (mut delivered, mut revoked) = (0, 0);
    for seed in 0..300 {
        let (mut random, mut ring, mut now) =
            (fastrand::Rng::with_seed(seed), Ring::default(), Instant(0));
        let mut merge = GrainMerge::new(
            SHAPE,
            vec![Assembly::default(); SLOTS - 1],
            0,
            Duration::from_nanos(30),
        );
        let (mut head, mut verdicts) = (0, Vec::new());
        for _ in 0..3000 {
            now.0 += 1;
            head += u64::from(random.usize(..40 + seed as usize) == 0);
            // What a late read of the source gives.
            let byte = |record: &Slices| {
                if record.checked || head - record.index < SLOTS as u64 {
                    record.index as u8
                } else {
                    255
                }
            };
            let (index, slices) =
                (random.u64(merge.position().index.min(head)..=head), random.u16(1..=2) * 2);
            let plane = SHAPE.planes(slices - 2..slices)[random.usize(..2)].clone();
            let (offset, checked) = (plane.start as u32, random.u8(..4) == 0);
            let record = Slices {
                channel: 0,
                index,
                offset,
                slices,
                checked,
                resent: false,
                flags: 0,
                stamp: 0,
            };
            match random.u8(..20) {
                0 => {
                    _ = merge.land(
                        &record,
                        &mut InMemory::new(&vec![byte(&record); plane.len()][..]),
                        &mut ring,
                    )
                }
                1..6 => {
                    let offer = Offer {
                        writer: Writer(random.u64(..3)),
                        len: plane.len(),
                        most: random.usize(3..14),
                    };
                    if let Admission::Bytes(bytes) =
                        merge.admit(&record, offer, now, &mut ring).unwrap()
                    {
                        ring.payload(index);
                        ring.writes.push(Write { record, writer: offer.writer, bytes, landed: 0 });
                    }
                }
                // One writer is slow.
                6..16
                    if ring.writes.iter().any(|write| write.writer.0 > 0)
                        || !ring.writes.is_empty() && random.u8(..30) == 0 =>
                {
                    let quick = ring.writes.iter().position(|write| write.writer.0 > 0);
                    let place = quick
                        .filter(|_| random.u8(..30) > 0)
                        .unwrap_or(random.usize(..ring.writes.len()));
                    let Write { record, writer, bytes, landed } = &mut ring.writes[place];
                    let (record, writer, slot) =
                        (*record, *writer, &mut ring.slots[record.index as usize % SLOTS]);
                    let published =
                        SHAPE.planes(0..if record.index == ring.next.0 { ring.next.1 } else { 0 });
                    assert!(
                        slot.0 == record.index && record.index >= ring.next.0,
                        "a finished or reused slot"
                    );
                    assert!(
                        !published.iter().any(|plane| bytes.clone().any(|at| plane.contains(&at))),
                        "published bytes"
                    );
                    *landed = bytes.len().min(*landed + random.usize(..30));
                    slot.1[bytes.start..][..*landed].fill(byte(&record));
                    if *landed == bytes.len() {
                        let (bytes, offset) =
                            (ring.writes.swap_remove(place).bytes, record.offset as usize);
                        merge.landed(
                            &record,
                            bytes.start - offset..bytes.end - offset,
                            writer,
                            &mut ring,
                        );
                    }
                }
                16 => merge.questions(true, |index, slices| {
                    let finding = if head - index < SLOTS as u64 {
                        Finding::Intact
                    } else {
                        Finding::Overwritten
                    };
                    verdicts.push(Verdict { channel: 0, index, slices, finding });
                }),
                17 | 18 if !verdicts.is_empty() => {
                    merge.judge(&verdicts.swap_remove(random.usize(..verdicts.len())), &mut ring)
                }
                19 if random.u8(..30) == 0 => merge.skip_to(head, Absence::Lost, &mut ring),
                _ => _ = merge.revoke_overdue(now, &mut ring),
            }
        }
        (delivered, revoked) = (delivered + ring.delivered, revoked + ring.revoked);
    }
    assert!(delivered > 1000 && revoked > 100, "{delivered} delivered, {revoked} revoked");
}
