//! Samples across wraps, bursts and losses.

use twinlane::lizard::flow::Record;
use twinlane::media::TxItem;
use twinlane::media::sim::Config;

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
