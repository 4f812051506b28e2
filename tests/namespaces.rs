//! Flows between two hosts with two links, as network namespaces.

mod common;

use std::process::Command;
use std::time::{Duration, Instant};

use common::command::*;
use common::hosts::Hosts;
use common::*;
use serde_json::Value;

const FLOWS: [&str; 4] = ["1280x720p50", "640x360p50-alpha --batch 90", "audio16", "data"];

fn legs_up(status: &Value) -> [bool; 2] {
    [0, 1].map(|leg| status["peers"][0]["legs"][leg]["up"] == true)
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn dropping_each_link_silently_and_by_carrier_loses_and_tears_nothing() {
    assert_eq!(drop_each_link(["tcp", "tcp"]), [3, 3]);
}

#[test]
#[ignore = "needs libfabric, root, iproute2 and nftables"]
fn nor_does_it_on_fabric_legs() {
    for schemes in [["fabric+tcp", "fabric+tcp"], ["fabric+tcp", "tcp"]] {
        // On a busy machine, a leg can also be revoked for being slow.
        assert!(drop_each_link(schemes).iter().all(|connects| *connects >= 3));
    }
}

/// Says how often each leg has connected.
fn drop_each_link(schemes: [&str; 2]) -> [u64; 2] {
    let legs = format!("{}://192.0.2.2:5000,{}://198.51.100.2:5000", schemes[0], schemes[1]);
    let (hosts, here, there) = (Hosts::new(&schemes.concat()), Scratch::new(), Scratch::new());
    hosts
        .twinlane(0, &format!("send --domain {} --to {legs}", here.text()))
        .wait()
        .failure("--trusted-network");
    let via = legs.replace(',', "?via=192.0.2.1,") + "?via=198.51.100.1";
    let sender = hosts
        .twinlane(0, &format!("send --json --trusted-network --domain {} --to {via}", here.text()));
    let receiver = hosts.twinlane(
        1,
        &format!("receive --json --trusted-network --domain {} --leg {legs}", there.text()),
    );
    let writers = FLOWS
        .map(|flow| twinlane(&format!("write --pattern --domain {} --flow {flow}", here.text())));
    let verify = |writer: &Process| {
        twinlane(&format!(
            "read --verify --json --domain {} --flow {}",
            there.text(),
            writer.first_line()
        ))
    };
    let readers = writers.each_ref().map(verify);
    sender.status(|status| all_flows(status, 4, "protected"));

    let started = Instant::now();
    for cut in [Hosts::cut_silently, Hosts::cut_carrier] {
        for link in 0..2 {
            cut(&hosts, link, true);
            for end in [&sender, &receiver] {
                end.status(|status| {
                    legs_up(status) == [link != 0, link != 1] && all_flows(status, 4, "unprotected")
                });
            }
            cut(&hosts, link, false);
            sender.status(|status| all_flows(status, 4, "protected"));
        }
    }
    let grains = started.elapsed().div_duration_f64(Duration::from_millis(20)) as u64;
    let last = assert_whole(receiver, readers, grains);
    [0, 1].map(|leg| last["peers"][0]["legs"][leg]["connects"].as_u64().unwrap())
}

#[test]
#[ignore = "needs root, to mount a small tmpfs"]
fn a_full_file_system_names_the_need_and_the_flows_that_fit_go_on() {
    let (here, there) = (Scratch::new(), Scratch::new());
    let confined = |arguments: &str| {
        let script = format!(
            "mount -t tmpfs -o size=2m none {0} && exec \"$0\" {arguments} --domain {0}",
            there.text()
        );
        Process::start(Command::new("unshare").args(["--mount", "sh", "-c", &script, TWINLANE]))
    };
    let cause = "the flow needs 55379984 bytes and";
    confined("write --pattern --flow 1080p50").wait().failure(cause);

    let receiver = confined("receive --json --leg tcp://127.0.0.1:0 --seconds 4");
    let sender = twinlane(&format!("send --domain {} --to {}", here.text(), receiver.legs()));
    let (_large, _small) = (
        here.preset("1080p50"),
        twinlane(&format!("write --pattern --flow data --domain {}", here.text())),
    );
    sender.wait_for_log(cause);
    let ended = receiver.wait();
    ended.failure(cause);
    assert!(ended.json()["flows"][0]["delivered"].as_u64() > Some(50));
}
