//! Multicast groups as legs.

use twinlane::replicate::FlowState::{Protected, Unprotected};

use crate::common::*;
use crate::rig::{Rig, ms};

/// Checks that these members have all that was written since they joined, and that this is much.
#[track_caller]
fn assert_whole(rig: &Rig, members: impl Iterator<Item = usize>) {
    for member in members {
        for source in &rig.sources {
            let seen = &rig.stations[member].seen[&source.writer.info().id];
            assert_eq!(
                (seen.next, &seen.gaps[..]),
                (Some(source.next), &[][..]),
                "member {member}"
            );
            assert!(source.writer.info().rate.duration_of(seen.tally.delivered) > ms(500));
        }
    }
}

#[test]
fn many_members_with_a_little_loss_each_cost_little_more_than_one() {
    let [one, many] = [1, 256].map(|members| {
        let mut rig = Rig::group(&[VIDEO, "audio2"], members, 1);
        (0..members).for_each(|member| rig.hubs[0].set_loss(member, 0.001));
        rig.run(ms(1500));
        let status = rig.initiator.as_ref().unwrap().status();
        assert!(status.flows.iter().all(|flow| flow.state == Unprotected));
        // One whose greeting is lost is not counted until its next turn.
        assert!(members - usize::from(status.peers[0].legs[0].members.unwrap()) <= members / 64);
        rig.settle();
        assert_whole(&rig, 0..members);
        rig.hubs[0].bytes_sent()
    });
    let (ratio, feedback) = (many[0] as f64 / one[0] as f64, many[1..].iter().sum::<u64>());
    println!("256 members cost {ratio:.2} times the bytes of one, and send {feedback} bytes back");
    assert!((1.05..1.5).contains(&ratio) && feedback < one[0] / 20);
}

#[test]
fn members_come_and_go_and_those_that_are_slow_or_deaf_harm_nobody() {
    let mut rig = Rig::group(&ALL_KINDS, 8, 1);
    rig.stations[1].target = None;
    (0..8).for_each(|member| rig.hubs[0].set_loss(member, 0.01));
    rig.run(ms(600));
    let calm = rig.hubs[0].bytes_sent()[0];
    (4..8).for_each(|member| rig.hubs[0].set_loss(member, 0.6));
    rig.start_target(1);
    rig.stations[2].target = None;
    for stopped in [true, false, true, false] {
        rig.stations[3].stopped = stopped;
        rig.run(ms(900));
    }
    let troubled = (rig.hubs[0].bytes_sent()[0] - calm) / 6;
    assert!(troubled > calm && troubled < calm * 3 / 2, "{calm} {troubled}");
    rig.settle();
    assert_whole(&rig, 0..2);
    let stopped = &rig.stations[3].seen[&rig.sources[0].writer.info().id];
    assert!(stopped.tally.lost > 0 && stopped.next == Some(rig.sources[0].next));
    assert!(rig.initiator.as_mut().unwrap().flush(ms(0)).unwrap());
}

#[test]
fn two_groups_protect_each_other_and_outlive_their_source() {
    let mut rig = Rig::group(&ALL_KINDS, 2, 2);
    rig.within(ms(1000), |rig| rig.all(Protected));
    for dead in 0..2 {
        rig.hubs[dead].set_loss(0, 1.0);
        rig.hubs[1 - dead].set_loss(0, 0.02);
        rig.run(ms(1000));
        (0..2).for_each(|hub| rig.hubs[hub].set_loss(0, 0.0));
        rig.within(ms(1000), |rig| rig.all(Protected));
    }
    rig.settle();
    assert_whole(&rig, 0..2);

    rig.start_initiator();
    rig.sources.iter_mut().for_each(|source| source.paused = false);
    rig.within(ms(2000), |rig| rig.all(Protected));
}

#[test]
fn a_lossy_member_is_repaired_again_after_an_outage() {
    for (outage, repairable) in [(45, true), (400, false)] {
        let mut rig = Rig::group(&ALL_KINDS, 2, 1);
        let lost = |rig: &Rig| [0, 1, 2, 3].map(|source| rig.seen(source).tally.lost);
        rig.run(ms(600));
        rig.hubs[0].set_loss(0, 1.0);
        rig.run(ms(outage));
        rig.hubs[0].set_loss(0, 0.03);
        rig.run(ms(1000));
        let before = lost(&rig);
        rig.run(ms(1000));
        assert_eq!((lost(&rig), before == [0; 4]), (before, repairable), "{outage} ms");
    }
}

#[test]
fn a_member_that_sends_nonsense_harms_nobody() {
    let mut rig = Rig::group(&ALL_KINDS, 2, 1);
    rig.run(ms(600));
    rig.hubs[0].set_loss(0, 0.01);
    rig.hubs[0].set_loss(1, 0.1);
    // Hello, Progress and Missing.
    rig.hubs[0].0.lock().unwrap()[2].garbles = &[1, 9, 13];
    rig.run(ms(3000));
    rig.settle();
    assert_whole(&rig, 0..1);
}
