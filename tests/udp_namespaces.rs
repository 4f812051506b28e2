//! Flows on udp legs between hosts, as network namespaces.

mod common;

use std::time::Duration;

use common::command::*;
use common::hosts::Hosts;
use common::*;
use serde_json::Value;

const FLOWS: [&str; 4] = ["640x360p50", "320x180p50-alpha --batch 45", "audio16", "data"];

fn write(domain: &Scratch, flow: &str) -> Process {
    twinlane(&format!("write --pattern --domain {} --flow {flow}", domain.text()))
}

fn verify(domain: &Scratch, writer: &Process) -> Process {
    twinlane(&format!(
        "read --verify --json --domain {} --flow {}",
        domain.text(),
        writer.first_line()
    ))
}

/// Cuts each link in turn, while the other loses 2% of its packets in both directions if it is udp.
fn cut_each_link(name: &str, schemes: [&str; 2], groups: bool, mode: &str) -> Value {
    let (hosts, here, there) = (Hosts::new(name), Scratch::new(), Scratch::new());
    let legs = |host: u8| {
        let leg = |(link, network): (usize, &str)| match (groups, schemes[link]) {
            (true, _) => format!("udp://239.1.1.{link}:5000?via={network}.{host}"),
            (false, scheme) => format!("{scheme}://{network}.2:5000"),
        };
        ["192.0.2", "198.51.100"].into_iter().enumerate().map(leg).collect::<Vec<_>>().join(",")
    };
    let receiver = hosts.twinlane(
        1,
        &format!("receive --json --trusted-network --domain {} --leg {}", there.text(), legs(2)),
    );
    let sender = hosts.twinlane(
        0,
        &format!(
            "send --json --trusted-network --mode {mode} --domain {} --to {}",
            here.text(),
            legs(1)
        ),
    );
    let writers = FLOWS.map(|flow| write(&here, flow));
    let readers = writers.each_ref().map(|writer| verify(&there, writer));
    receiver.status(|status| all_flows(status, 4, "protected"));

    (0..2).filter(|link| schemes[*link] == "udp").for_each(|link| hosts.lose(link, 2));
    for (link, cut) in [
        (0, Hosts::cut_silently as fn(&Hosts, usize, bool)),
        (1, Hosts::cut_silently),
        (0, Hosts::cut_carrier),
    ] {
        cut(&hosts, link, true);
        receiver.status(|status| {
            status["peers"][0]["legs"][link]["up"] == false && all_flows(status, 4, "unprotected")
        });
        cut(&hosts, link, false);
        for end in [&receiver, &sender] {
            end.status(|status| all_flows(status, 4, "protected"));
        }
    }
    assert_whole(receiver, readers, 50)
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn either_leg_can_be_cut_while_the_other_loses_packets() {
    for (name, schemes, groups) in
        [("udp", ["udp"; 2], false), ("mixed", ["tcp", "udp"], false), ("groups", ["udp"; 2], true)]
    {
        let last = cut_each_link(name, schemes, groups, "duplicate");
        let packets = &last["peers"][0]["legs"][1]["packets"];
        assert!(
            packets["lost"].as_u64() > Some(100) && packets["repaired"].as_u64() > Some(100),
            "{last}"
        );
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn standby_and_stripe_lose_nothing_either() {
    for mode in ["standby", "stripe"] {
        cut_each_link(mode, ["tcp", "udp"], false, mode);
    }
}

#[test]
#[ignore = "needs libfabric, root, iproute2 and nftables"]
fn nor_do_they_with_a_fabric_leg() {
    for mode in ["duplicate", "standby", "stripe"] {
        cut_each_link(&format!("fabric-{mode}"), ["fabric+tcp", "udp"], false, mode);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_path_that_is_narrower_than_the_interface_gets_smaller_datagrams_and_no_fragments() {
    let (hosts, here, there) = (Hosts::new("mtu"), Scratch::new(), Scratch::new());
    hosts.ip(0, "link set lane0 mtu 9000 gso_max_segs 1");
    let leg = "udp://192.0.2.2:5000";
    let receiver = hosts.twinlane(
        1,
        &format!("receive --json --trusted-network --domain {} --leg {leg}", there.text()),
    );
    let _sender =
        hosts.twinlane(0, &format!("send --trusted-network --domain {} --to {leg}", here.text()));
    let writer = write(&here, VIDEO);
    let reader = verify(&there, &writer);
    receiver.status(|status| status["flows"][0]["delivered"].as_u64() > Some(100));
    assert_whole(receiver, [reader], 50);
    assert_eq!(hosts.statistic(0, "Ip", "FragCreates"), 0);
}

#[test]
#[ignore = "needs root and iproute2"]
fn eight_receivers_on_a_bridge_cost_the_sender_no_more_than_one() {
    let (hosts, here) = (Hosts::bridged("bridge", 9), Scratch::new());
    let leg = |host: usize| format!("udp://239.1.1.1:5000?via=192.0.2.{}", host + 1);
    let sender = hosts.twinlane(
        0,
        &format!("send --json --trusted-network --domain {} --to {}", here.text(), leg(0)),
    );
    let writer = write(&here, "640x360p50");
    let join = |host: usize| {
        let there = Scratch::new();
        let receiver = hosts.twinlane(
            host,
            &format!(
                "receive --json --trusted-network --domain {} --leg {}",
                there.text(),
                leg(host)
            ),
        );
        (receiver, verify(&there, &writer), there)
    };
    // The datagram calls of its host, and its bytes, in both directions and for each grain.
    let work = |members: u64| {
        sender.status(|status| status["peers"][0]["legs"][0]["members"] == members);
        let sample = || {
            let leg = &sender.status(|_| true)["peers"][0]["legs"][0];
            let calls = ["InDatagrams", "OutDatagrams"]
                .map(|name| hosts.statistic(0, "Udp", name))
                .iter()
                .sum::<u64>();
            let bytes = ["bytes_sent", "bytes_received"]
                .map(|name| leg[name].as_u64().unwrap())
                .iter()
                .sum();
            [
                calls,
                bytes,
                here.reader(writer.first_line().parse().unwrap()).unwrap().head().unwrap(),
            ]
        };
        let (before, (), after) = (sample(), std::thread::sleep(Duration::from_secs(2)), sample());
        [0, 1].map(|kind| (after[kind] - before[kind]) as f64 / (after[2] - before[2]) as f64)
    };
    let mut members = vec![join(1)];
    let one = work(1);
    members.extend((2..=8).map(join));
    let eight = work(8);
    println!(
        "calls and bytes for each grain: {one:.0?} with one receiver, and {eight:.0?} with eight"
    );
    assert!(eight[0] < one[0] * 1.2 && eight[1] < one[1] * 1.2);
    members
        .into_iter()
        .for_each(|(receiver, reader, _there)| drop(assert_whole(receiver, [reader], 50)));
}
