//! Legs that block, lag, lose and die.

use std::time::Duration;

use twinlane::lizard::flow::Record;
use twinlane::media::sim::Config;
use twinlane::media::{Limits, TxItem};
use twinlane::replicate::FlowState::{Down, Protected, Unprotected};

use crate::common::*;
use crate::rig::{Rig, ms};

#[test]
fn cutting_each_leg_in_turn_loses_nothing() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.within(ms(100), |rig| rig.all(Protected));
    for leg in [0, 1, 0] {
        rig.leg(leg).out.faults().cut = true;
        rig.within(ms(1000), |rig| rig.all(Unprotected));
        rig.run(ms(137));
        rig.leg(leg).out.faults().cut = false;
        rig.within(ms(1000), |rig| rig.all(Protected));
    }
    rig.assert_nothing_lost(0);
}

#[test]
fn a_blocked_leg_shows_as_down_and_rejoins() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.sources[2].batch = 12;
    rig.run(ms(200));
    rig.leg(0).out.faults().blocked = true;
    rig.within(ms(1000), |rig| !rig.legs()[0].up);
    assert!(rig.legs()[0].dropped > 100, "its queue did not fill");
    rig.run(ms(1500));
    assert!(rig.all(Unprotected));
    rig.leg(0).out.faults().blocked = false;
    rig.within(ms(1000), |rig| rig.all(Protected));
    rig.assert_nothing_lost(0);
}

#[test]
fn a_peer_that_never_answers_on_one_leg_is_retried_while_the_other_goes_on() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.leg(0).back.faults().cut = true;
    rig.run(ms(2500));
    assert!(rig.all(Unprotected));
    assert_eq!(rig.legs()[0].fault.as_deref(), Some("the peer did not answer"));
    rig.leg(0).back.faults().cut = false;
    rig.within(ms(1000), |rig| rig.all(Protected));
    rig.assert_nothing_lost(0);
}

#[test]
fn skew_alone_loses_nothing_and_counts_nothing() {
    for skew in [Duration::from_micros(90), ms(10), ms(50), ms(150)] {
        let mut rig = Rig::build(
            &ALL_KINDS,
            vec![(
                Scratch::new(),
                vec![
                    Config::default(),
                    Config { latency: skew, in_flight: 8 << 20, ..Config::default() },
                ],
            )],
        );
        rig.run(ms(1500));
        assert!(rig.all(Protected));
        // The slow leg must do alone, though its round trip may be longer than the ring.
        rig.leg(0).out.faults().cut = true;
        rig.run(ms(1500));
        assert!(rig.all(Unprotected));
        rig.assert_nothing_lost(0);
        assert_eq!((rig.legs()[1].dropped, rig.legs()[1].connects), (0, 1), "{skew:?}");
    }
}

#[test]
fn legs_that_lose_different_parts_of_every_grain_make_it_whole_together() {
    let lose = |leg: u64| {
        move |item: &TxItem| match Record::decode(item.header()).unwrap().0 {
            // A tenth of each grain apart from the other leg's, wherever the items are cut.
            Record::Slices(slices) if slices.slices == 4096 => slices.index % 2 == leg,
            Record::Slices(slices) => u64::from(slices.offset) / 10_000 == 1 + 3 * leg,
            Record::Samples(samples) => samples.index / 480 % 2 == leg,
            _ => false,
        }
    };
    for delay in [Duration::from_micros(90), ms(10), ms(50), ms(150)] {
        let sizes = [(12_000, None), (65_000, Some(7000))]
            .map(|(frame, placement)| Limits::of(frame, 1, placement));
        let mut rig = Rig::build(
            &ALL_KINDS,
            vec![(
                Scratch::new(),
                sizes.map(|limits| Config { limits, ..Config::default() }).into(),
            )],
        );
        rig.leg(1).out.faults().delay = delay;
        rig.run(ms(600));
        (0..2).for_each(|leg| rig.leg(leg).out.faults().lose_if = Some(Box::new(lose(leg as u64))));
        rig.run(ms(1500));
        rig.assert_nothing_lost(0);
        assert!((0..2).all(|leg| rig.leg(leg).out.faults().lost > 100), "{delay:?}");
    }
}

#[test]
fn a_half_received_grain_continues_from_the_other_leg() {
    let slow = |bits_per_second| Config { bits_per_second, ..Config::default() };
    let mut rig =
        Rig::build(&[VIDEO], vec![(Scratch::new(), vec![slow(100_000_000), slow(40_000_000)])]);
    let first_bytes = |rig: &Rig| {
        rig.stations[0].target.as_ref().unwrap().status().peers[0]
            .legs
            .iter()
            .map(|leg| leg.bytes_first)
            .collect::<Vec<_>>()
    };
    rig.run(ms(100));
    let size = rig.sources[0].writer.info().unit_size() as u64;
    while !(size / 3..size * 2 / 3).contains(&(first_bytes(&rig)[0] % size)) {
        rig.step();
    }
    let before = first_bytes(&rig);
    rig.leg(0).cable.pause(true);
    rig.sources[0].paused = true;
    rig.run(ms(50));
    assert_eq!(first_bytes(&rig), [before[0], before[1] + size - before[0] % size]);

    // The rest of the first leg's copy comes after its slot was reused at both ends.
    rig.sources[0].paused = false;
    rig.run(ms(300));
    rig.leg(0).cable.pause(false);
    rig.run(ms(300));
    assert_eq!(rig.legs()[0].connects, 1);
    rig.assert_nothing_lost(0);
}

#[test]
fn after_both_legs_were_down_the_gap_is_marked_and_the_flow_resumes_at_the_present() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.run(ms(500));
    (0..2).for_each(|leg| rig.leg(leg).out.faults().cut = true);
    rig.run(ms(5000));
    assert!(rig.all(Down));
    let back: Vec<_> = rig
        .sources
        .iter()
        .map(|source| source.next - source.batch.min(480) * u64::from(source.batch == 480) - 1)
        .collect();
    (0..2).for_each(|leg| rig.leg(leg).out.faults().cut = false);
    rig.within(ms(1000), |rig| rig.all(Protected));
    rig.settle();
    let status = rig.stations[0].target.as_ref().unwrap().status();
    for (number, source) in rig.sources.iter().enumerate() {
        let (seen, info) = (rig.seen(number), source.writer.info());
        let [gap] = &seen.gaps[..] else { panic!("{:?}", seen.gaps) };
        assert!(gap.end >= back[number], "a stale backlog was delivered");
        assert!((ms(4950)..ms(6000)).contains(&info.rate.duration_of(seen.tally.lost)));
        assert_eq!(seen.tally.delivered + seen.tally.lost, source.next - source.first);
        assert_eq!(status.flows.iter().find(|flow| flow.id == info.id).unwrap().tally, seen.tally);
    }
}

#[test]
fn an_outage_of_both_legs_within_the_history_loses_nothing() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.run(ms(300));
    (0..2).for_each(|leg| rig.leg(leg).cable.pause(true));
    rig.run(ms(150));
    (0..2).for_each(|leg| rig.leg(leg).cable.pause(false));
    rig.run(ms(300));
    rig.assert_nothing_lost(0);
}

#[test]
fn audio_overtakes_video_on_a_busy_leg() {
    let limits = Limits::of(65_000, 1, Some(4000));
    let cable = Config { limits, bits_per_second: 30_000_000, in_flight: 1, ..Config::default() };
    let mut rig = Rig::build(&["192x100p50", "audio1"], vec![(Scratch::new(), vec![cable])]);
    rig.sources[1].batch = 48;
    rig.run(ms(200));
    // A grain takes 14 ms on this leg.
    for _ in 0..400 {
        rig.step();
        assert!(rig.sources[1].next - rig.seen(1).next.unwrap() <= 48 * 3);
    }
    rig.assert_nothing_lost(0);
}

#[test]
fn a_stopped_receiver_costs_the_others_nothing() {
    let mut rig = Rig::build(
        &ALL_KINDS,
        (0..3).map(|_| (Scratch::new(), vec![Config::default(); 2])).collect(),
    );
    rig.run(ms(300));
    rig.stations[1].stopped = true;
    rig.run(ms(2000));
    rig.stations[1].stopped = false;
    rig.run(ms(1500));
    rig.assert_nothing_lost(0);
    rig.assert_nothing_lost(2);
    for source in &rig.sources {
        let seen = &rig.stations[1].seen[&source.writer.info().id];
        assert!(seen.tally.lost > 0 && seen.next == Some(source.next));
    }
}

#[test]
fn random_faults_never_tear_reorder_or_wedge_a_flow() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cable = || Config {
            limits: Limits::of(
                random.usize(5000..65_000),
                1,
                random.bool().then(|| random.usize(3000..99_000)),
            ),
            latency: Duration::from_micros(random.u64(10..10_000)),
            own_memory_only: random.u8(..4) == 0,
            ..Config::default()
        };
        let cables = vec![cable(), cable()];
        let mut rig =
            Rig::build(&ALL_KINDS, vec![(Scratch::with_history(ms(random.u64(100..400))), cables)]);
        rig.sources[1].batch = random.u64(10..90);
        for _ in 0..20 {
            let leg = rig.leg(random.usize(..2));
            leg.cable.pause(random.u8(..5) == 0);
            let mut faults = if random.bool() { leg.out.faults() } else { leg.back.faults() };
            (faults.cut, faults.blocked) = (random.u8(..5) == 0, random.u8(..8) == 0);
            (faults.loss, faults.jitter) = (random.f64().powi(4), ms(random.u64(..4).pow(4)));
            drop(faults);
            rig.run(ms(random.u64(..300)));
        }
        for leg in &rig.stations[0].legs {
            leg.cable.pause(false);
            (*leg.out.faults(), *leg.back.faults()) = Default::default();
        }
        rig.run(ms(2000));
        assert!(rig.all(Protected), "seed {seed}");
        rig.settle();
        (0..4).for_each(|source| {
            assert_eq!(rig.seen(source).next, Some(rig.sources[source].next), "seed {seed}")
        });
    }
}

#[test]
fn a_near_leg_that_joins_does_not_overrun_what_a_very_far_one_still_carries() {
    let far = Config { latency: ms(250), in_flight: 8 << 20, ..Config::default() };
    let mut rig = Rig::build(&ALL_KINDS, vec![(Scratch::new(), vec![Config::default(), far])]);
    rig.leg(0).out.faults().cut = true;
    rig.run(ms(2000));
    rig.leg(0).out.faults().cut = false;
    rig.run(ms(2000));
    rig.settle();
    assert!(rig.legs()[0].up);
    (0..4).for_each(|source| {
        assert_eq!(
            (&rig.seen(source).gaps, rig.seen(source).next),
            (&vec![], Some(rig.sources[source].next))
        )
    });
}
