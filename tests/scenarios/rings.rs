//! Slots that are lapped, reused, sliced and skipped.

use twinlane::media::sim::Config;
use twinlane::replicate::Tally;

use crate::common::*;
use crate::rig::{Rig, ms};

#[test]
fn a_writer_that_laps_a_late_reading_leg_never_gets_a_torn_grain_through() {
    let mut rig = Rig::build(&[VIDEO, ALPHA], vec![(Scratch::new(), vec![Config::default()])]);
    rig.run(ms(300));
    rig.leg(0).cable.pause(true);
    rig.run(ms(290));
    rig.leg(0).cable.pause(false);
    rig.run(ms(300));
    rig.settle();
    assert_eq!((rig.legs()[0].connects, rig.legs()[0].copies), (1, 0));
    for (number, source) in rig.sources.iter().enumerate() {
        let tally = rig.seen(number).tally;
        assert!(
            (4..16).contains(&tally.lost)
                && tally.delivered + tally.lost == source.next - source.first,
            "{tally:?}"
        );
    }
}

#[test]
fn a_leg_that_is_too_slow_still_delivers_much() {
    // The flow is 24.6 Mbit/s.
    let cable = Config {
        bits_per_second: 20_000_000,
        in_flight: 20_000,
        limits: twinlane::media::Limits::of(65_000, 1, Some(16_000)),
        ..Config::default()
    };
    let mut rig = Rig::build(&[VIDEO], vec![(Scratch::new(), vec![cable])]);
    rig.run(ms(6000));
    let tally = rig.seen(0).tally;
    assert!(tally.lost > 40 && tally.delivered > 180, "{tally:?}");
}

#[test]
fn slices_of_both_planes_leave_as_they_are_committed_and_restart_at_zero_in_a_reused_slot() {
    // The first batch travels as views, and the second is small enough to be copied.
    for (batch, counts) in [(40, &[40, 80, 90][..]), (30, &[30, 60, 90])] {
        let mut rig = Rig::new(&[ALPHA]);
        rig.sources[0].batch = batch;
        rig.run(ms(700));
        rig.assert_nothing_lost(0);
        assert!(
            rig.seen(0).slices.len() > 90
                && rig.seen(0).slices.chunks(3).all(|grain| grain == counts)
        );
    }
}

#[test]
fn an_invalid_grain_costs_a_header_and_skipped_or_unfinished_ones_become_invalid() {
    let mut rig = Rig::new(&[VIDEO]);
    rig.run(ms(100));
    rig.settle();
    let (next, delivered) = (rig.sources[0].next, rig.seen(0).tally.delivered);

    let sent = rig.legs()[0].bytes_sent;
    rig.sources[0].writer.open_grain(next).unwrap().commit_invalid();
    rig.run(ms(2));
    assert!(rig.legs()[0].bytes_sent - sent < 64 && rig.seen(0).tally.invalid == 1);

    commit_slices(&mut rig.sources[0].writer, next + 1, 0..100);
    rig.run(ms(2));
    assert_eq!(verify_grain(&rig.seen(0).reader, next + 1), 100);
    for index in [next + 4, next + 1000] {
        commit(&mut rig.sources[0].writer, index..index + 1);
        rig.run(ms(10));
    }
    assert_eq!(rig.seen(0).tally, Tally { delivered: delivered + 2, invalid: 999, lost: 0 });
}

#[test]
fn a_target_with_a_much_shorter_ring_is_not_overrun_by_a_backlog() {
    let mut rig =
        Rig::build(&ALL_KINDS, vec![(Scratch::with_history(ms(20)), vec![Config::default(); 2])]);
    rig.run(ms(100));
    let initiator = rig.initiator.take();
    rig.run(ms(150));
    rig.initiator = initiator;
    rig.run(ms(200));
    rig.assert_nothing_lost(0);
}
