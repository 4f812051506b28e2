//! The command on libfabric, and without it.

mod common;

use std::process::Command;
use std::time::Duration;

use common::command::*;
use common::*;
use rustix::process::Signal;
use serde_json::Value;

#[test]
fn without_the_library_only_fabric_legs_fail_and_say_what_to_install() {
    let domain = Scratch::new();
    std::fs::write(domain.path().join("libfabric.so.1"), "").unwrap();
    let run = |arguments: &str| {
        Process::start(
            Command::new(TWINLANE).args(arguments.split(' ')).env("LD_LIBRARY_PATH", domain.path()),
        )
        .wait()
    };
    let receive = format!("receive --domain {} --seconds 0.1 --leg", domain.text());
    run(&format!("{receive} fabric://127.0.0.1:0")).failure("install the package libfabric1");
    run(&format!("send --domain {} --to fabric+tcp://127.0.0.1:9", domain.text()))
        .failure("install the package libfabric1");
    run(&format!("{receive} tcp://127.0.0.1:0")).success();
    let listed = run("interfaces --json").success();
    assert!(listed.errors.contains("libfabric1") && listed.json()[0]["provider"] == "tcp");
}

#[test]
#[ignore = "needs libfabric, and no efa device"]
fn interfaces_are_listed_and_mistakes_are_named() {
    let providers = |filter: &str| {
        let listed = twinlane(&format!("interfaces --json {filter}")).wait().success().json();
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|each| each["provider"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(providers("--address 127.0.0.1"), ["tcp", "udp", "fabric+tcp"]);
    assert_eq!(providers("--provider shm --can remote-write,blocking"), ["fabric+shm"]);
    assert!(providers("--provider fabric+shm --can remote").is_empty());

    let domain = Scratch::new();
    let receive =
        |leg: &str| twinlane(&format!("receive --json --domain {} --leg {leg}", domain.text()));
    receive("fabric+efa://127.0.0.1:0").wait().failure("no provider efa on this host");
    receive("fabric://127.0.0.1:0?depth=3").wait().failure("4 to 4096");
    receive("fabric://0.0.0.0:0").wait().failure("--trusted-network");
    let receiver = receive("fabric+shm://127.0.0.1:0,tcp://127.0.0.1:0");
    let ports: Vec<_> =
        receiver.legs().split(',').map(|leg| leg.rsplit_once(':').unwrap().1.to_owned()).collect();
    for (scheme, port, cause) in [
        ("fabric+tcp", 0, "one end uses the provider shm, and the other tcp"),
        ("fabric", 1, "both ends of a leg must be fabric legs"),
    ] {
        let sender = twinlane(&format!(
            "send --domain {} --to {scheme}://127.0.0.1:{}",
            domain.text(),
            ports[port]
        ));
        sender.wait_for_log(cause);
    }
    let _sender =
        twinlane(&format!("send --domain {} --to tcp://127.0.0.1:{}", domain.text(), ports[0]));
    receiver.wait_for_log("both ends of a leg must be fabric legs");
}

#[test]
#[ignore = "needs libfabric"]
fn either_end_can_be_killed_and_started_again() {
    for provider in ["tcp", "shm"] {
        let (here, there) = (Scratch::roomy(), Scratch::roomy());
        let writer =
            twinlane(&format!("write --pattern --flow 640x360p50 --domain {}", here.text()));
        let receive =
            |leg: &str| twinlane(&format!("receive --json --domain {} --leg {leg}", there.text()));
        let mut receiver = receive(&format!("fabric+{provider}://127.0.0.1:0"));
        let leg = receiver.legs();
        let send = || twinlane(&format!("send --json --domain {} --to {leg}", here.text()));
        let mut sender = send();
        for round in 0..3 {
            sender.status(|status| all_flows(status, 1, "unprotected"));
            let read = format!(
                "read --verify --json --seconds 0.5 --domain {} --flow {}",
                there.text(),
                writer.first_line()
            );
            // What was committed while there was no sender is marked invalid.
            let findings = twinlane(&read).wait().json();
            assert!(findings["good"].as_u64() > Some(0) && findings["torn"] == 0, "{findings}");
            match round {
                0 => (drop(receiver), receiver = receive(&leg)).0,
                1 => (drop(sender), sender = send()).0,
                _ => {}
            }
        }
        [sender, receiver].into_iter().for_each(|end| drop(end.stop().success()));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn a_receiver_that_stops_in_mid_copy_on_shm_does_not_stop_the_sender() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let _writers = ["1080p50", "audio2 --batch 48"]
        .map(|flow| twinlane(&format!("write --pattern --flow {flow} --domain {}", here.text())));
    let receiver = twinlane(&format!(
        "receive --json --domain {} --leg fabric+shm://127.0.0.1:0",
        there.text()
    ));
    let sender =
        twinlane(&format!("send --json --domain {} --to {}", here.text(), receiver.legs()));
    sender.status(|status| all_flows(status, 2, "unprotected"));
    let sleeps = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", sender.id()));
        status.unwrap().lines().find(|line| line.starts_with("voluntary")).unwrap().to_owned()
    };
    for round in 0..60 {
        std::thread::sleep(Duration::from_millis(10 + round % 20));
        receiver.signal(Signal::STOP);
        std::thread::sleep(Duration::from_millis(10));
        let before = sleeps();
        eventually(|| (sleeps() != before).then_some(()));
        receiver.signal(Signal::CONT);
    }
    [sender, receiver].into_iter().for_each(|end| drop(end.stop().success()));
}

#[test]
#[ignore = "needs libfabric"]
fn messages_and_calls_cross_a_fabric() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let leg = format!("fabric+tcp://127.0.0.1:{port}");
    let subscriber = twinlane(&format!("sub 9 -i {leg}?listen -n 5 --echo 7"));
    let call = twinlane(&format!("call 5 7 -i {leg} -n 6 --hex 01ff --json --timeout 10")).wait();
    assert_eq!(call.success().json()["payload"], "01ff");
    twinlane(&format!("pub 9 -i {leg} -n 8 --hex abcd")).wait().success();
    subscriber.wait_for_output(": abcd");
}

/// Both ends on both links of the guest, with a history that emulation can keep up with.
fn ends_on_verbs(flow: &str, confine: &str) -> ([Process; 3], [Scratch; 2]) {
    let domains = [(); 2].map(|()| Scratch::with_history(Duration::from_secs(8)));
    let start = |arguments: String| {
        Process::start(
            Command::new("sh").args(["-c", &format!("exec {confine} {TWINLANE} {arguments}")]),
        )
    };
    let legs = "fabric+verbs://192.0.2.2:5000,fabric+verbs://198.51.100.2:5000";
    let via = legs.replace(',', "?via=192.0.2.1,") + "?via=198.51.100.1";
    let receiver = start(format!(
        "receive --json --trusted-network --domain {} --leg {legs}",
        domains[1].text()
    ));
    let sender =
        start(format!("send --json --trusted-network --domain {} --to '{via}'", domains[0].text()));
    let writer = twinlane(&format!("write --pattern --flow {flow} --domain {}", domains[0].text()));
    ([sender, receiver, writer], domains)
}

#[test]
#[ignore = "needs libfabric and Soft-RoCE, as in the guest of .ci/run-in-guest"]
fn verbs_links_are_cut_in_turn_with_nothing_lost_or_torn() {
    let ([sender, receiver, writer], domains) = ends_on_verbs("384x216p5-alpha --batch 108", "");
    sender.status(|status| all_flows(status, 1, "protected"));
    let reader = twinlane(&format!(
        "read --verify --json --domain {} --flow {}",
        domains[1].text(),
        writer.first_line()
    ));
    let delivered = |status: &Value| status["flows"][0]["delivered"].as_u64().unwrap();
    for link in [0, 1, 0, 1] {
        let cut = |rule: &str| {
            (0..2).for_each(|end| {
                hosts::run(&format!(
                    "tc qdisc {}",
                    rule.replace("END", &format!("rdma{}", 2 * link + end))
                ))
            })
        };
        cut("add dev END root netem loss 100%");
        let down = |status: &Value| {
            status["peers"][0]["legs"][link]["up"] == false && all_flows(status, 1, "unprotected")
        };
        let before = delivered(&sender.status(down));
        sender.status(|status| down(status) && delivered(status) > before + 5);
        cut("delete dev END root");
        sender.status(|status| all_flows(status, 1, "protected"));
    }
    assert!(reader.stop().success().json()["good"].as_u64() > Some(24));
    let last = receiver.stop().success().json();
    assert!(
        last["flows"][0]["lost"] == 0
            && last["flows"][0]["invalid"] == 0
            && last["flows"][0]["bytes_copied"] == 0,
        "{last}"
    );
}

#[test]
#[ignore = "needs libfabric and Soft-RoCE, as in the guest of .ci/run-in-guest"]
fn verbs_names_the_memlock_limit_and_copies_what_it_cannot_pin() {
    let confine = |bytes| {
        format!("prlimit --memlock={bytes} setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock")
    };
    let (ends, _domains) = ends_on_verbs("data", &confine(65_536));
    ends[0].wait_for_log("bytes must be pinned, and the memlock limit is 65536: raise it");
    drop(ends);

    let ([sender, receiver, writer], domains) = ends_on_verbs("1280x720p2", &confine(48 << 20));
    [&sender, &receiver].into_iter().for_each(|end| end.wait_for_log("up, but copying: "));
    let first = receiver.status(|status| status["flows"][0]["delivered"].as_u64() > Some(0));
    let reader = twinlane(&format!(
        "read --verify --json --domain {} --flow {}",
        domains[1].text(),
        writer.first_line()
    ));
    receiver.status(|status| {
        status["flows"][0]["delivered"].as_u64()
            > first["flows"][0]["delivered"].as_u64().map(|first| first + 17)
    });
    assert!(reader.stop().json()["good"].as_u64() > Some(0));
}
