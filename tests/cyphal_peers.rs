//! Talking to pycyphal and yakut, in the Python that `TWINLANE_PYTHON` names. What it needs is in
//! `tests/peers/requirements.txt`.

mod common;

use std::io::{BufRead, Write};
use std::process::{ChildStdin, Command};

use common::command::*;
use common::eventually;
use common::hosts::Hosts;
use serde_json::{Value, json};

const PEER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/pycyphal_node.py");
// The script has the same IDs. The listener is `twinlane sub`; the talker is `pub` and `call`.
const LISTENER: u16 = 10;
const TALKER: u16 = 11;
const PEER: u16 = 20;
const TO_PEER: u16 = 100;
const FROM_PEER: u16 = 200;
const SERVICE: u16 = 300;

const BOTH_LINKS: &str = "-i udp://192.0.2.2 -i udp://198.51.100.2";

fn python() -> String {
    std::env::var("TWINLANE_PYTHON").expect("TWINLANE_PYTHON must name a Python with the peers")
}

/// One payload, which each side publishes and sends as a request.
struct Round {
    transfer_id: usize,
    priority: usize,
    /// In hexadecimal, with any padding.
    delivered: String,
}

impl Round {
    fn report(&self, source: u16) -> Value {
        json!([source, self.transfer_id, self.priority, self.delivered])
    }
}

/// The transfers of one kind that a process printed, in the form of [`Round::report`].
fn reports(ended: &Ended, kind: &str) -> Vec<Value> {
    let lines = ended.output.lines().map(Result::unwrap).filter(|line| line.starts_with('{'));
    lines
        .map(|line| serde_json::from_str::<Value>(&line).unwrap())
        .filter(|report| report["kind"] == kind)
        .map(|it| json!([it["source"], it["transfer_id"], it["priority"], it["payload"]]))
        .collect()
}

struct Conversation<F> {
    /// Starts `twinlane` on the peer's network.
    twinlane: F,
    peer: Process,
    orders: ChildStdin,
    listener: Process,
    rounds: Vec<Round>,
}

impl<F: Fn(&str) -> Process> Conversation<F> {
    fn new(mut peer: Process, twinlane: F) -> Self {
        let listener = twinlane(&format!("sub {FROM_PEER} --echo {SERVICE} --json -n {LISTENER}"));
        listener.wait_for_log("listening");
        peer.wait_for_log(&format!("heartbeat of {LISTENER};"));
        Self { twinlane, orders: peer.input(), peer, listener, rounds: Vec::new() }
    }

    fn exchange(&mut self, size: usize, padding: usize) {
        let (transfer_id, priority) = (self.rounds.len(), self.rounds.len() % 8);
        let payload: String =
            (0..size).map(|at| format!("{:02x}", (at + transfer_id) % 251 + 1)).collect();
        let round =
            Round { transfer_id, priority, delivered: payload.clone() + &"00".repeat(padding) };

        writeln!(self.orders, "{transfer_id} {priority} {payload}").unwrap();
        self.peer.wait_for_log(&format!("response {transfer_id};"));

        let content = format!(
            "-n {TALKER} --transfer-id {transfer_id} --priority {priority} --hex={payload}"
        );
        (self.twinlane)(&format!("pub {TO_PEER} {content}")).wait().success();
        self.peer.wait_for_log(&format!("message {transfer_id};"));
        let call = (self.twinlane)(&format!("call {PEER} {SERVICE} --json --timeout 30 {content}"));
        assert_eq!(reports(&call.wait().success(), "response"), [round.report(PEER)]);
        self.rounds.push(round);
    }

    /// Checks that every transfer came exactly once, unchanged and in order.
    fn finish(self) {
        let (listener, peer) = (self.listener.stop().success(), self.peer.stop());
        for (receiver, kind, source) in [
            (&listener, "message", PEER),
            (&listener, "request", PEER),
            (&peer, "response", LISTENER),
            (&peer, "message", TALKER),
            (&peer, "request", TALKER),
        ] {
            let expected: Vec<_> = self.rounds.iter().map(|round| round.report(source)).collect();
            assert_eq!(reports(receiver, kind), expected, "each {kind} from node {source}");
        }
    }
}

#[test]
#[ignore = "needs TWINLANE_PYTHON, root, iproute2 and nftables"]
fn pycyphal_exchanges_messages_and_calls_over_redundant_udp_with_either_link_cut() {
    let hosts = Hosts::new("pycyphal");
    let peer = Process::start(hosts.command(0, python()).args([
        PEER_SCRIPT,
        "udp",
        "192.0.2.1",
        "198.51.100.1",
    ]));
    let mut conversation = Conversation::new(peer, |arguments| {
        hosts.twinlane(1, &format!("{arguments} {BOTH_LINKS}"))
    });
    // 1404 bytes fill a frame. The CRC then straddles two frames, and then has one to itself.
    let mut exchange = || {
        for size in [0, 5, 1404, 1405, 1408, 20_000] {
            conversation.exchange(size, 0);
        }
    };
    exchange();
    for link in 0..2 {
        hosts.cut_silently(link, true);
        exchange();
        hosts.cut_silently(link, false);
    }
    hosts.cut_carrier(0, true);
    exchange();
    conversation.finish();
}

#[test]
#[ignore = "needs TWINLANE_PYTHON"]
fn pycyphal_exchanges_messages_and_calls_over_can_fd() {
    let peer = Process::start(Command::new(python()).args([PEER_SCRIPT, "canfd"]));
    let bus = format!("udp://127.0.0.1:0?to={}&carry=canfd", peer.first_line());
    let mut conversation =
        Conversation::new(peer, |arguments| twinlane(&format!("{arguments} -i {bus}")));
    // 63 bytes fill a frame, and at 125 the CRC straddles two.
    for (size, padding) in
        [(0, 0), (5, 0), (20, 3), (63, 0), (64, 0), (125, 0), (150, 5), (1000, 6)]
    {
        conversation.exchange(size, padding);
    }
    conversation.finish();
}

/// No package carries the standard types. These have the heartbeat's layout, and are enough for
/// `yakut accommodate`, which listens for twice the period: hence the long one.
const HEARTBEAT_TYPES: [(&str, &str); 3] = [
    ("Health.1.0.dsdl", "uint2 value\n@sealed\n"),
    ("Mode.1.0.dsdl", "uint3 value\nuint3 INITIALIZATION = 1\n@sealed\n"),
    (
        "7509.Heartbeat.1.0.dsdl",
        "uint16 MAX_PUBLICATION_PERIOD = 30\nuint32 uptime\nHealth.1.0 health\nMode.1.0 mode\n\
         uint8 vendor_specific_status_code\n@extent 12 * 8\n",
    ),
];

#[test]
#[ignore = "needs TWINLANE_PYTHON, root and iproute2"]
fn yakut_receives_the_heartbeat() {
    let (hosts, home) = (Hosts::new("yakut"), tempfile::tempdir().unwrap());
    let types = home.path().join("types");
    let namespace = types.join("uavcan/node");
    std::fs::create_dir_all(&namespace).unwrap();
    for (name, definition) in HEARTBEAT_TYPES {
        std::fs::write(namespace.join(name), definition).unwrap();
    }
    let yakut = |arguments: &[&str]| {
        let mut command = hosts.command(0, python());
        command.env("HOME", home.path()).env("CYPHAL_PATH", &types);
        command.env("PYCYPHAL_PATH", home.path().join("compiled"));
        Process::start(command.args(["-m", "yakut"]).args(arguments))
    };
    let version = String::from_utf8(yakut(&["--version"]).wait().success().output).unwrap();
    assert!(version.contains(" 0.14."), "{version}");

    let yakut = yakut(&["-vv", "--transport", "UDP('192.0.2.1', None)", "accommodate"]);
    yakut.wait_for_log("Removing the zero node-ID");
    let _node = hosts.twinlane(1, &format!("sub {FROM_PEER} -n {LISTENER} {BOTH_LINKS}"));
    // It logs the heartbeat, and then strikes our node off its list.
    yakut.wait_for_log("65533 candidates left");
    let log = yakut.stop().errors;
    let heartbeat =
        log.lines().find(|line| line.contains("Received uavcan.node.Heartbeat")).unwrap();
    for field in [
        "health=uavcan.node.Health.1.0(value=0)",
        "mode=uavcan.node.Mode.1.0(value=0)",
        "fragmented_payload=[7B]",
        &format!("source_node_id={LISTENER}"),
    ] {
        assert!(heartbeat.contains(field), "no {field} in {heartbeat}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_ttl_and_the_dscp_of_each_priority_reach_the_wire() {
    let hosts = Hosts::new("marks");
    let nft = |rules: &str| {
        let ended = Process::start(hosts.command(0, "nft").arg(rules)).wait().success();
        String::from_utf8(ended.output).unwrap()
    };
    let custom = "?ttl=33&dscp=56:48:40:32:24:16:8:1";
    for (options, priority, ttl, dscp) in
        [("", 4, 16, 0), (custom, 0, 33, 56), (custom, 4, 33, 24), (custom, 7, 33, 1)]
    {
        // One frame and a run of them leave by different paths.
        for size in [1, 5000] {
            nft(&format!(
                "add table netdev marks; \
                 add chain netdev marks lane {{ type filter hook ingress device lane0 priority 0; }}; \
                 add rule netdev marks lane udp dport 9382 ip daddr 239.0.0.{TO_PEER} \
                     ip ttl {ttl} ip dscp {dscp} counter"
            ));
            let arguments = format!(
                "pub {TO_PEER} -n {TALKER} -i udp://192.0.2.2{options} --priority {priority} \
                 --period 0.05 --count 600 --text {}",
                "x".repeat(size)
            );
            let talker = hosts.twinlane(1, &arguments);
            eventually(|| (!nft("list table netdev marks").contains("packets 0 ")).then_some(()));
            drop(talker);
            nft("delete table netdev marks");
        }
    }
}
