//! Ends and sources that die and come back.

use twinlane::media::sim::{Cable, Config};
use twinlane::replicate::FlowState::{Down, Protected, Stalled, Unprotected};
use twinlane::ring::FlowDefinition;

use crate::common::*;
use crate::rig::{Rig, ms};

#[test]
fn a_restarted_receiver_is_unprotected_until_every_leg_is_back() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.run(ms(300));
    rig.stations[0].target = None;
    rig.run(ms(700));
    assert!(rig.all(Down));
    rig.leg(1).out.faults().cut = true;
    rig.start_target(0);
    rig.within(ms(1000), |rig| rig.all(Unprotected));
    rig.leg(1).out.faults().cut = false;
    rig.within(ms(1000), |rig| rig.all(Protected));
}

#[test]
fn a_restarted_sender_goes_on_in_the_same_rings() {
    for downtime in [ms(0), ms(2000)] {
        let mut rig = Rig::new(&ALL_KINDS);
        rig.run(ms(500));
        rig.initiator = None;
        rig.run(downtime);
        rig.start_initiator();
        rig.within(ms(1000), |rig| rig.all(Protected));
        rig.settle();
        for (number, source) in rig.sources.iter().enumerate() {
            let tally = rig.seen(number).tally;
            assert_eq!(tally.delivered + tally.lost, source.next - source.first);
            assert!(source.writer.info().rate.duration_of(tally.lost).abs_diff(downtime) <= ms(40));
        }
    }
}

#[test]
fn a_sender_whose_host_went_silent_is_replaced_from_another() {
    let mut rig = Rig::new(&ALL_KINDS);
    rig.run(ms(500));
    // The old host keeps its connections, and says nothing more.
    let _silent = rig.initiator.take();
    let station = &mut rig.stations[0];
    for leg in &mut station.legs {
        leg.cable = Cable::new(Config::default());
        station
            .target
            .as_mut()
            .unwrap()
            .accept_over("new".into(), Box::new(leg.cable.end()))
            .unwrap();
    }
    rig.start_initiator();
    rig.run(ms(100));
    let refused = rig.initiator.as_ref().unwrap().status().flows.remove(0).problem;
    assert_eq!(refused.unwrap(), "the receiver refuses it: another sender is sending it");
    rig.within(ms(900), |rig| rig.all(Protected));
}

#[test]
fn a_flow_that_is_recreated_in_another_size_is_stalled_and_then_followed() {
    let mut rig = Rig::new(&[VIDEO]);
    rig.run(ms(300));
    rig.sources[0].paused = true;
    rig.within(ms(700), |rig| rig.all(Stalled));

    let id = rig.sources.remove(0).writer.info().id;
    let writer =
        rig.here.writer(&FlowDefinition::preset_with_id("96x400p25", id).unwrap()).unwrap();
    rig.sources.push(rig.source(writer));
    rig.initiator.as_mut().unwrap().add_flow(rig.here.reader(id).unwrap());
    rig.run(ms(10));
    assert!(rig.all(Stalled));
    rig.within(ms(100), |rig| rig.all(Protected));
    rig.assert_nothing_lost(0);
    assert_eq!(rig.seen(0).reader.definition(), rig.sources[0].writer.definition());
}

#[test]
fn a_writer_that_goes_back_in_time_is_followed() {
    let mut rig = Rig::new(&[VIDEO, "audio2"]);
    rig.run(ms(500));
    rig.settle();
    for source in &mut rig.sources {
        commit(&mut source.writer, 5000..5003);
        rig.stations[0].seen.get_mut(&source.writer.info().id).unwrap().next = None;
    }
    rig.run(ms(50));
    rig.sources.iter_mut().for_each(|source| commit(&mut source.writer, 5003..5005));
    rig.run(ms(50));
    assert_eq!([0, 1].map(|source| rig.seen(source).next), [Some(5005); 2]);
}

#[test]
fn a_removed_flow_is_deleted_and_an_abandoned_one_only_after_a_while() {
    let mut rig = Rig::new(&[VIDEO, "data"]);
    rig.leg(1).out.faults().delay = ms(100);
    rig.run(ms(300));
    let id = rig.sources.remove(0).writer.info().id;
    rig.initiator.as_mut().unwrap().remove_flow(id).unwrap();
    rig.run(ms(500));
    eventually(|| (rig.stations[0].domain.flows().unwrap().len() == 1).then_some(()));

    (rig.initiator, rig.sources) = (None, Vec::new());
    rig.run(rig.options().linger - ms(100));
    assert_eq!(rig.stations[0].target.as_ref().unwrap().status().flows[0].state, Down);
    rig.run(ms(200));
    eventually(|| rig.stations[0].domain.flows().unwrap().is_empty().then_some(()));
}

#[test]
fn a_grain_that_is_begun_again_is_sent_again_from_the_top() {
    let mut rig = Rig::new(&[VIDEO]);
    rig.sources[0].paused = true;
    commit_slices(&mut rig.sources[0].writer, 70, 0..100);
    rig.run(ms(50));
    let mut grain = rig.sources[0].writer.open_grain(70).unwrap();
    grain.commit_slices(0);
    rig.run(ms(50));
    commit_slices(&mut rig.sources[0].writer, 70, 0..80);
    rig.run(ms(50));
    assert_eq!(rig.seen(0).slices, [100, 80]);
}

#[test]
fn a_ring_that_was_deleted_while_the_sender_was_away_is_made_again() {
    let mut rig = Rig::new(&[VIDEO]);
    rig.run(ms(300));
    rig.initiator = None;
    rig.run(ms(300));
    std::fs::remove_dir_all(rig.stations[0].domain.file(rig.sources[0].writer.info().id, ""))
        .unwrap();
    rig.start_initiator();
    rig.within(ms(100), |rig| rig.all(Protected));
}

#[test]
fn replacing_a_flow_by_its_like_keeps_the_receivers_ring() {
    let mut rig = Rig::new(&["data"]);
    rig.run(ms(300));
    let (id, ring) = (
        rig.sources[0].writer.info().id,
        rig.stations[0].domain.reader(rig.sources[0].writer.info().id).unwrap(),
    );
    // With a report of the old channel waiting to be read.
    let mut initiator = rig.initiator.take().unwrap();
    rig.run(ms(250));
    initiator.add_flow(rig.here.reader(id).unwrap());
    initiator.progress(ms(0)).unwrap();
    rig.initiator = Some(initiator);
    rig.run(ms(300));
    assert!(rig.all(Protected) && !ring.is_gone());
}
