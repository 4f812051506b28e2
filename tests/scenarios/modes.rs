//! Standby and stripe, on streams and on datagrams.

use std::time::Duration;

use twinlane::media::sim::Config;
use twinlane::replicate::FlowState::Protected;
use twinlane::replicate::Mode;

use crate::common::*;
use crate::rig::{Leg, Rig, ms};

const NEAR: Duration = Duration::from_micros(20);

/// Two streams, two datagram legs, and one of each.
fn pairs(bits_per_second: u64) -> [Vec<Leg>; 3] {
    let stream =
        || Leg::stream(Config { bits_per_second, in_flight: 256 << 10, ..Config::default() });
    let datagrams = || Leg::datagrams_on(Config { bits_per_second, ..Leg::wire(NEAR) });
    [vec![stream(), stream()], vec![datagrams(), datagrams()], vec![stream(), datagrams()]]
}

/// What each leg brings in the next half second.
fn traffic(rig: &mut Rig) -> [u64; 2] {
    let before = rig.far_legs();
    rig.run(ms(500));
    [0, 1].map(|leg| rig.far_legs()[leg].bytes_received - before[leg].bytes_received)
}

#[test]
fn in_standby_the_first_leg_that_works_carries_alone() {
    for legs in pairs(1_000_000_000) {
        let mut rig = Rig::over(&ALL_KINDS, Mode::Standby, legs);
        rig.within(ms(500), |rig| rig.all(Protected));
        for (cut, carrier) in [(false, 0), (true, 1), (false, 0)] {
            rig.leg(0).out.faults().cut = cut;
            rig.within(ms(if cut { 70 } else { 1500 }), |rig| {
                rig.legs()[carrier].carrying && !rig.legs()[1 - carrier].carrying
            });
            rig.run(ms(20));
            let bytes = traffic(&mut rig);
            assert!(bytes[1 - carrier] < bytes[carrier] / 100, "{bytes:?}");
            rig.run(ms(300));
        }
        rig.assert_nothing_lost(0);
    }
}

#[test]
fn striped_legs_carry_what_neither_could_alone() {
    // The flow needs 258 Mbit/s.
    for legs in pairs(160_000_000) {
        let mut rig = Rig::over(&["640x360p50"], Mode::Stripe, legs);
        rig.run(ms(1000));
        let bytes = traffic(&mut rig);
        let legs = rig.far_legs();
        assert!(
            legs.iter().all(|leg| leg.round_trip_us < Some(15_000)
                && leg.packets.is_none_or(|own| own.duplicate < 500)),
            "{legs:?}"
        );
        assert!(
            bytes.iter().all(|bytes| *bytes > 5_000_000) && bytes[0] + bytes[1] < 17_500_000,
            "{bytes:?}"
        );
        rig.assert_nothing_lost(0);
    }
}

#[test]
fn neither_mode_loses_anything_whenever_and_however_a_leg_dies() {
    let mut random = fastrand::Rng::with_seed(7);
    for mode in [Mode::Standby, Mode::Stripe] {
        for legs in pairs(2_000_000_000) {
            let mut rig = Rig::over(&["640x360p50", ALPHA, "audio6", "data"], mode, legs);
            rig.sources[1].batch = 20;
            rig.stations[0].legs.iter().filter(|leg| leg.datagrams).for_each(|leg| leg.lose(0.02));
            for round in 0..6 {
                rig.within(ms(2000), |rig| rig.all(Protected));
                rig.run(Duration::from_micros(random.u64(50_000..90_000)));
                let fail = |rig: &Rig, failed| match (rig.leg(round % 2), round / 2) {
                    (leg, 0) => leg.out.faults().cut = failed,
                    (leg, 1) => leg.out.faults().blocked = failed,
                    (leg, _) => leg.cable.pause(failed),
                };
                fail(&rig, true);
                rig.run(ms(random.u64(100..800)));
                fail(&rig, false);
                rig.run(ms(700));
            }
            rig.assert_nothing_lost(0);
        }
    }
}

#[test]
fn striped_repairs_take_a_near_leg() {
    let legs = vec![Leg::datagrams(ms(100)), Leg::datagrams(NEAR)];
    let mut rig = Rig::over(&ALL_KINDS, Mode::Stripe, legs);
    rig.run(ms(1500));
    (0..2).for_each(|leg| rig.leg(leg).lose(0.02));
    rig.run(ms(1000));
    let repaired = [0, 1].map(|leg| rig.far_legs()[leg].packets.unwrap().repaired);
    assert!(repaired[0] == 0 && repaired[1] > 20, "{repaired:?}");
}
