//! Samples across wraps, bursts and losses.

use std::os::unix::fs::FileExt;

use twinlane::lizard::flow::Record;
use twinlane::media::TxItem;
use twinlane::media::sim::Config;
use twinlane::replicate::Tally;

use crate::common::*;
use crate::rig::{Rig, ms};

#[test]
fn rings_that_wrap_at_different_points_stay_sample_exact_through_bursts() {
    let mut rig = Rig::build(
        &["audio1", "audio7", "audio64"],
        vec![(Scratch::with_history(ms(130)), vec![Config::default(); 2])],
    );
    rig.sources[0].batch = 1;
    rig.sources[1].batch = 333;
    for _ in 0..8 {
        rig.run(ms(60));
        let initiator = rig.initiator.take();
        rig.run(ms(75));
        rig.initiator = initiator;
    }
    rig.assert_nothing_lost(0);
    assert_ne!(rig.seen(1).reader.info().length, rig.sources[1].writer.info().length);
}

#[test]
fn a_millisecond_that_both_legs_lose_is_counted_silence_and_nothing_shifts() {
    let mut rig = Rig::new(&["audio16"]);
    rig.sources[0].batch = 48;
    rig.run(ms(600));
    let hole = rig.sources[0].next..rig.sources[0].next + 48;
    for leg in 0..2 {
        let start = hole.start;
        let in_hole = move |item: &TxItem| matches!(Record::decode(item.header()), Ok((Record::Samples(samples), _)) if samples.index == start);
        rig.leg(leg).out.faults().lose_if = Some(Box::new(in_hole));
    }
    rig.run(ms(1000));
    rig.settle();
    let (seen, source) = (rig.seen(0), &rig.sources[0]);
    assert_eq!(seen.gaps, [hole]);
    assert_eq!((seen.tally.lost, seen.next), (48, Some(source.next)));
}

#[test]
fn a_batch_of_any_channel_count_is_one_item() {
    let mut rig = Rig::new(&["audio1", "audio300"]);
    rig.sources.iter_mut().for_each(|source| source.batch = 48);
    rig.run(ms(50));
    let whole = |item: &TxItem| match Record::decode(item.header()).unwrap().0 {
        Record::Samples(samples) => samples.count == 48 && item.payload().views().len() == 1,
        _ => false,
    };
    rig.leg(0).out.faults().lose_if = Some(Box::new(whole));
    rig.run(ms(500));
    assert_eq!(rig.leg(0).out.faults().lost, 2 * 500);
}

#[test]
fn after_a_long_pause_the_first_batch_arrives_whole_and_the_gap_is_not_lost() {
    let mut rig = Rig::new(&["audio2"]);
    rig.sources[0].batch = 1500;
    rig.run(ms(300));
    rig.settle();
    let (before, next) = (rig.seen(0).tally.delivered, rig.sources[0].next);
    // As MXL's writer does it: the gap keeps its old content, and there is one commit.
    let (writer, head) = (&rig.sources[0].writer, next + 100_000);
    let open = |name| {
        std::fs::File::options()
            .read(true)
            .write(true)
            .open(rig.here.file(writer.info().id, name))
            .unwrap()
    };
    let (length, samples) =
        (u64::from(writer.info().length), content(writer.info(), head - 1500..head));
    for (word, place) in samples.chunks(4).zip(0..) {
        open("channels")
            .write_all_at(word, (place / 1500 * length + (head - 1500 + place % 1500) % length) * 4)
            .unwrap();
    }
    open("data").write_all_at(&head.to_ne_bytes(), 200).unwrap();
    rig.run(ms(10));
    assert_eq!(rig.seen(0).tally, Tally { delivered: before + 1500, invalid: 98_500, lost: 0 });
}
