//! Legs that lose packets: merging, repair, pacing and counting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use twinlane::lizard::flow::{Chase, Lanes, Position, Record};
use twinlane::media::channel::HEADER;
use twinlane::media::fault::Control;
use twinlane::media::sim::Config;
use twinlane::media::{Instant, TxItem};
use twinlane::replicate::FlowState::{Protected, Unprotected};
use twinlane::replicate::{Mode, PacketStatus};

use crate::common::*;
use crate::rig::{Leg, Rig, ms};

/// The record in a datagram that is one whole frame.
fn record(item: &TxItem) -> Option<Record> {
    let mut datagram = vec![0; item.size()];
    item.copy_frames(&mut datagram);
    (datagram[0] == 0).then(|| Record::decode(&datagram[HEADER..]).unwrap().0)
}

fn is_resent(record: &Record) -> bool {
    matches!(record, Record::Slices(slices) if slices.resent)
        || matches!(record, Record::Samples(samples) if samples.resent)
}

/// Loses the records that `lose` picks, and counts those that `count` does.
fn watch(
    way: &Control,
    count: fn(&Record) -> bool,
    mut lose: impl FnMut(&Record) -> bool + Send + 'static,
) -> Arc<AtomicU64> {
    let counted = Arc::<AtomicU64>::default();
    let counter = counted.clone();
    way.faults().lose_if = Some(Box::new(move |item| {
        record(item).is_some_and(|record| {
            counter.fetch_add(count(&record).into(), Relaxed);
            lose(&record)
        })
    }));
    counted
}

fn pair(presets: &[&str], latencies: [Duration; 2]) -> Rig {
    let mut rig = Rig::over(presets, Mode::Duplicate, latencies.map(Leg::datagrams).into());
    rig.within(ms(1500), |rig| rig.all(Protected));
    rig
}

fn single(presets: &[&str], leg: Leg) -> Rig {
    let mut rig = Rig::over(presets, Mode::Duplicate, vec![leg]);
    rig.within(ms(500), |rig| rig.all(Unprotected));
    rig
}

fn packets(rig: &Rig, leg: usize) -> PacketStatus {
    rig.far_legs()[leg].packets.unwrap()
}

const NEAR: Duration = Duration::from_micros(20);

#[test]
fn complementary_loss_is_bit_exact_with_no_repair_at_any_skew() {
    for skew in [Duration::from_micros(150), ms(10), ms(50), ms(150)] {
        let mut rig = pair(&ALL_KINDS, [NEAR, NEAR + skew]);
        rig.run(ms(500));
        let repairs = [0, 1].map(|leg| {
            let lose = move |record: &Record| match record {
                Record::Slices(slices) => {
                    (slices.index + u64::from(slices.offset) / 1400) % 10 == 5 * leg
                }
                Record::Samples(samples) => samples.index / 480 % 10 == 5 * leg,
                _ => false,
            };
            let leg = rig.leg(leg as usize);
            [
                watch(&leg.out, is_resent, lose),
                watch(&leg.back, |record| matches!(record, Record::Missing(_)), |_| false),
            ]
        });
        rig.run(ms(2000));
        rig.assert_nothing_lost(0);
        assert!(
            repairs.as_flattened().iter().all(|count| count.load(Relaxed) == 0),
            "{skew:?}: {repairs:?}"
        );
        let legs = rig.far_legs();
        assert!(legs[1].bytes_first > 1_000_000 && packets(&rig, 0).lost > 500, "{skew:?}");
        assert!(legs[1].skew_us.unwrap().abs_diff(skew.as_micros() as u64) <= 250, "{legs:?}");
        assert!(
            legs[1].round_trip_us.unwrap().abs_diff(2 * skew.as_micros() as u64) <= 750,
            "{legs:?}"
        );
    }
}

#[test]
fn a_tenth_lost_at_random_in_every_direction_of_both_legs_loses_no_grain() {
    let mut rig = pair(&ALL_KINDS, [ms(5); 2]);
    rig.sources[1].batch = 20;
    (0..2).for_each(|leg| rig.leg(leg).lose(0.1));
    rig.run(ms(10_000));
    rig.assert_nothing_lost(0);
    assert!(packets(&rig, 0).repaired + packets(&rig, 1).repaired > 200);
}

#[test]
fn each_legs_counters_equal_what_was_injected() {
    let mut rig = pair(&ALL_KINDS, [NEAR, ms(3)]);
    rig.run(ms(300));
    assert_eq!(
        [0, 1].map(|leg| (packets(&rig, leg).lost, packets(&rig, leg).reordered)),
        [(0, 0); 2],
        "skew alone"
    );
    (0..2).for_each(|leg| rig.leg(leg).lose(0.25));
    rig.run(ms(2000));
    (0..2).for_each(|leg| rig.leg(leg).lose(0.0));
    rig.assert_nothing_lost(0);
    for leg in 0..2 {
        let (near, far) = (rig.legs()[leg].packets.unwrap(), packets(&rig, leg));
        let (out, back) = (rig.leg(leg).out.faults().lost, rig.leg(leg).back.faults().lost);
        assert!(out > 1000 && back > 100);
        assert_eq!(
            (far.lost, near.lost_at_peer, near.lost, far.lost_at_peer),
            (out, out, back, back)
        );
        assert_eq!((far.stray, far.late, far.reordered), (0, 0, 0));
    }
}

#[test]
fn duplicate_repaired_and_late_packets_are_told_apart_and_counted() {
    let mut rig = pair(&["data"], [NEAR, ms(1)]);
    rig.settle();
    let counts = |rig: &Rig| {
        [0, 1].map(|leg| packets(rig, leg)).map(|own| [own.duplicate, own.repaired, own.late])
    };
    let mut one_grain = |faults: &dyn Fn(&Rig)| {
        let before = counts(&rig);
        faults(&rig);
        let source = &mut rig.sources[0];
        commit(&mut source.writer, source.next..source.next + 1);
        source.next += 1;
        rig.run(ms(500));
        [0, 1].map(|leg| [0, 1, 2].map(|kind| counts(&rig)[leg][kind] - before[leg][kind]))
    };
    // A grain is three packets.
    assert_eq!(one_grain(&|_| {}), [[0, 0, 0], [3, 0, 0]]);
    let first = |record: &Record| matches!(record, Record::Slices(slices) if slices.offset == 0 && !slices.resent);
    assert_eq!(
        one_grain(&|rig| (0..2).for_each(|leg| drop(watch(&rig.leg(leg).out, is_resent, first)))),
        [[0, 1, 0], [3, 0, 0]]
    );
    let too_slow = |rig: &Rig| {
        watch(&rig.leg(0).out, is_resent, |record| matches!(record, Record::Slices(_)));
        watch(&rig.leg(1).out, is_resent, is_resent);
        rig.leg(1).out.faults().delay = ms(300);
    };
    assert_eq!(one_grain(&too_slow), [[0, 0, 0], [0, 0, 3]]);
    assert_eq!(rig.seen(0).tally.lost, 1);
}

#[test]
fn a_lost_tail_is_repaired_though_nothing_follows() {
    let mut rig = single(&ALL_KINDS, Leg::datagrams(NEAR));
    rig.run(ms(100));
    rig.leg(0).out.faults().loss = 1.0;
    rig.run(ms(25));
    rig.sources.iter_mut().for_each(|source| source.paused = true);
    rig.run(ms(10));
    rig.leg(0).out.faults().loss = 0.0;
    rig.within(ms(100), |rig| {
        (0..4).all(|source| rig.seen(source).next == Some(rig.sources[source].next))
    });
    rig.assert_nothing_lost(0);
    assert!(packets(&rig, 0).repaired > 40);
}

#[test]
fn what_cannot_be_repaired_is_given_up_at_its_deadline() {
    let mut rig = single(&[VIDEO, "audio6"], Leg::datagrams(NEAR));
    rig.settle();
    let doomed = [0, 1].map(|source| rig.sources[source].next);
    let lose = move |record: &Record| match record {
        Record::Slices(slices) => (slices.index, slices.offset) == (doomed[0], 0),
        Record::Samples(samples) => samples.index == doomed[1],
        _ => false,
    };
    watch(&rig.leg(0).out, is_resent, lose);
    for (source, count) in rig.sources.iter_mut().zip([2, 960]) {
        commit(&mut source.writer, source.next..source.next + count);
    }
    rig.run(ms(190));
    assert!(rig.seen(0).gaps.is_empty() && rig.seen(1).gaps.is_empty(), "given up early");
    rig.run(ms(20));
    // One packet is 59 samples.
    for (source, lost, written) in [(0, 1, 2), (1, 59, 960)] {
        let (seen, first) = (rig.seen(source), doomed[source]);
        assert_eq!(
            (seen.gaps.first(), seen.tally.lost, seen.next),
            (Some(&(first..first + lost)), lost, Some(first + written))
        );
    }
}

#[test]
fn repairs_stay_within_half_of_the_flow_however_much_is_asked_for() {
    let mut rig = single(&[VIDEO], Leg::datagrams(NEAR));
    // Each grain's first packet is asked for about eighty times.
    let resent = watch(
        &rig.leg(0).out,
        is_resent,
        |record| matches!(record, Record::Slices(slices) if slices.offset == 0),
    );
    rig.run(ms(4000));
    let grains = resent.load(Relaxed) * 1426 / rig.sources[0].writer.info().unit_size() as u64;
    assert!((90..=106).contains(&grains), "{grains} beside 200");
}

#[test]
fn audio_that_is_still_in_the_ring_is_repaired_after_a_longer_outage() {
    let mut rig = single(&["audio6"], Leg::datagrams(ms(5)));
    rig.run(ms(500));
    rig.leg(0).lose(1.0);
    rig.run(ms(250));
    rig.leg(0).lose(0.0);
    rig.run(ms(500));
    let lost = rig.seen(0).tally.lost;
    assert!((1..180 * 48).contains(&lost), "{lost}");
}

#[test]
fn each_hole_is_asked_for_again_one_round_trip_after_its_own_request() {
    let (mut chase, lanes) =
        (Chase::new(ms(200)), Lanes { round_trip: ms(40), ..Lanes::default() });
    let mut asked = [Vec::new(), Vec::new()];
    for time in 0..150 {
        let now = Instant(0) + ms(time);
        if time == 0 || time == 10 {
            chase.mark(0, Position::at(1 + time / 10), 1, now);
        }
        let (errand, _) = chase.next(now, Position::at(0), &lanes);
        for range in [errand.new, errand.again] {
            (range.start.index..range.end.index).for_each(|grain| asked[grain as usize].push(time));
        }
    }
    assert_eq!(asked, [[5, 57, 109], [15, 67, 119]]);
}

#[test]
fn a_lossy_leg_alone_keeps_up_while_the_other_is_cut() {
    for other in [Leg::datagrams(NEAR), Leg::stream(Config::default())] {
        let mut rig = Rig::over(&ALL_KINDS, Mode::Duplicate, vec![Leg::datagrams(NEAR), other]);
        rig.within(ms(500), |rig| rig.all(Protected));
        rig.leg(0).lose(0.05);
        rig.leg(0).out.faults().jitter = Duration::from_micros(200);
        for _ in 0..2 {
            rig.leg(1).out.faults().cut = true;
            rig.run(ms(1200));
            rig.leg(1).out.faults().cut = false;
            rig.within(ms(1500), |rig| rig.all(Protected));
        }
        rig.assert_nothing_lost(0);
        assert!(packets(&rig, 0).repaired > 100);
    }
}

#[test]
fn a_source_that_pauses_or_marks_grains_invalid_is_not_counted_as_lost() {
    let mut rig = single(&[VIDEO], Leg::datagrams(NEAR));
    let mut random = fastrand::Rng::with_seed(2);
    watch(&rig.leg(0).out, is_resent, move |record| {
        matches!(record, Record::Skip(_) | Record::Verdict(_)) && random.u8(..4) > 0
    });
    let mut missing = 0;
    for _ in 0..5 {
        rig.settle();
        let (present, source) = (rig.present(rig.sources[0].writer.info()), &mut rig.sources[0]);
        source.writer.open_grain(present).unwrap().commit_invalid();
        missing += present + 1 - std::mem::replace(&mut source.next, present + 1);
        source.paused = false;
        rig.run(ms(300));
    }
    assert_eq!((rig.seen(0).tally.invalid, rig.seen(0).tally.lost), (missing, 0));
}

#[test]
fn a_slow_link_is_not_flooded_and_delays_no_other() {
    let slow = Config { bits_per_second: 10_000_000, ..Leg::wire(NEAR) };
    let mut rig =
        Rig::over(&ALL_KINDS, Mode::Duplicate, vec![Leg::datagrams(NEAR), Leg::datagrams_on(slow)]);
    rig.run(ms(3000));
    // The flows need six times its rate, and its queue has no end.
    let leg = &rig.legs()[1];
    assert!(leg.connects == 1 && leg.round_trip_us < Some(30_000), "{leg:?}");
    assert!((2_000_000..3_900_000).contains(&leg.bytes_sent), "{leg:?}");
    rig.assert_nothing_lost(0);
}

#[test]
fn either_end_can_restart() {
    let mut rig = pair(&ALL_KINDS, [NEAR; 2]);
    (0..2).for_each(|leg| rig.leg(leg).lose(0.02));
    for restart in [|rig: &mut Rig| rig.start_initiator(), |rig: &mut Rig| rig.start_target(0)] {
        rig.run(ms(300));
        restart(&mut rig);
        rig.within(ms(2000), |rig| rig.all(Protected));
    }
    rig.settle();
    assert!((0..4).all(|source| rig.seen(source).next == Some(rig.sources[source].next)));
}

#[test]
fn a_definition_or_a_sample_larger_than_a_datagram_goes_in_parts() {
    let mut rig = single(&["audio400"], Leg::datagrams(NEAR));
    rig.leg(0).lose(0.01);
    rig.run(ms(300));
    rig.assert_nothing_lost(0);
}
