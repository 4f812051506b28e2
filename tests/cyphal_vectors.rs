//! Frames that other implementations made, in the directory that `TWINLANE_CYPHAL_DATA` names.

mod common;

use std::net::Ipv4Addr;
use std::time::Duration;

use common::wire::{Wire, WireNode, node};
use serde_json::Value;
use twinlane::media::Instant;
use twinlane::message::*;

fn cases(file: &str) -> Vec<Value> {
    let directory = std::env::var("TWINLANE_CYPHAL_DATA")
        .expect("TWINLANE_CYPHAL_DATA must name the test vectors");
    let text = std::fs::read_to_string(format!("{directory}/{file}")).unwrap();
    let cases: Vec<_> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(!cases.is_empty(), "{file} has no case");
    cases
}

fn run(file: &str) {
    for case in cases(file) {
        let protocol = if case["transport"] == "udp" { Protocol::Udp } else { Protocol::Can };
        if case["type"] == "tx" {
            transfer_and_frames(&case, protocol)
        } else {
            timed_frames(&case, protocol)
        }
    }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn node_id(value: &Value) -> Option<u16> {
    value.as_u64().map(|id| id as u16)
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn port(value: &Value) -> Port {
    let id = number(&value["port_id"]) as u16;
    match value["kind"].as_str().unwrap() {
        "message" => Port::Message(id),
        "request" => Port::Request(id),
        _ => Port::Response(id),
    }
}

/// A frame's address and bytes, as a media carries them.
fn frame(value: &Value) -> (u32, Vec<u8>) {
    match value["can_id"].as_u64() {
        Some(id) => (id as u32, [&(id as u32).to_le_bytes()[..], &bytes(&value["data"])].concat()),
        None => (
            value["group"].as_str().unwrap().parse::<Ipv4Addr>().unwrap().into(),
            bytes(&value["data"]),
        ),
    }
}

/// Gives a node a frame, if the filters that it has set pass that.
fn feed(
    node: &mut WireNode,
    wire: &Wire,
    now: Instant,
    (address, frame): (u32, Vec<u8>),
    delivered: &mut Vec<Received>,
) {
    let passes =
        wire.state.borrow().filters.iter().any(|filter| (address ^ filter.id) & filter.mask == 0);
    wire.put(passes.then_some(frame));
    node.poll_with(now, |transfer| delivered.push(transfer));
}

fn transfer_and_frames(case: &Value, protocol: Protocol) {
    let (name, payload, mtu) =
        (&case["name"], bytes(&case["payload"]), number(&case["mtu"]) as usize);
    let (source, destination, transfer_id) =
        (node_id(&case["source"]), node_id(&case["destination"]), number(&case["transfer_id"]));
    let (port, priority) = (port(case), Priority::from_level(number(&case["priority"]) as u8));
    let frames: Vec<_> = case["frames"].as_array().unwrap().iter().map(frame).collect();
    let mask = case["can_id_mask"].as_u64().map_or(u32::MAX, |mask| mask as u32);
    let masked = |(address, mut bytes): (u32, Vec<u8>)| {
        bytes[0] &= mask as u8;
        (address & mask, bytes)
    };

    // A frame at a time and in runs, beside an interface of another MTU.
    let wires = [(mtu, 1), (mtu, 3), (mtu, 64), (if mtu == 64 { 48 } else { 64 }, 2)]
        .map(|(mtu, run)| Wire::new(protocol, mtu, run));
    let mut sender = node(source, &wires.each_ref().map(|wire| (protocol, wire)));
    let (front, back) = payload.split_at(payload.len() / 3);
    sender
        .queue(
            &Envelope { port, priority, destination, transfer_id, deadline: Instant::NEVER },
            &[front, back],
        )
        .unwrap();
    sender.flush(Instant(0));
    for wire in &wires[..3] {
        let sent: Vec<_> = wire.state.borrow_mut().sent.drain(..).map(masked).collect();
        assert_eq!(sent, frames.iter().cloned().map(masked).collect::<Vec<_>>(), "{name}");
    }

    let (wire, mut delivered) = (Wire::new(protocol, mtu, 1), Vec::new());
    let mut receiver = node(destination, &[(protocol, &wire)]);
    receiver.subscribe(port, Subscription::new(payload.len() + 64)).unwrap();
    frames
        .into_iter()
        .for_each(|frame| feed(&mut receiver, &wire, Instant(1), frame, &mut delivered));
    let transfer_id = if protocol == Protocol::Can { transfer_id % 32 } else { transfer_id };
    let padded = [payload, vec![0; case["padding"].as_u64().unwrap_or(0) as usize]].concat();
    let delivered: Vec<_> = delivered
        .iter()
        .map(|transfer| (transfer.metadata, transfer.payload.bytes().collect::<Vec<_>>()))
        .collect();
    assert_eq!(
        delivered,
        [(Metadata { port, priority, source, destination, transfer_id }, padded)],
        "{name}"
    );
}

fn timed_frames(case: &Value, protocol: Protocol) {
    let wires: Vec<_> =
        (0..number(&case["interfaces"])).map(|_| Wire::new(protocol, 64, 1)).collect();
    let mut receiver = node(
        node_id(&case["local_node_id"]),
        &wires.iter().map(|wire| (protocol, wire)).collect::<Vec<_>>(),
    );
    for subscription in case["subscriptions"].as_array().unwrap() {
        let timeout = Duration::from_micros(number(&subscription["transfer_id_timeout_us"]));
        let rules =
            Subscription { timeout, ..Subscription::new(number(&subscription["extent"]) as usize) };
        receiver.subscribe(port(subscription), rules).unwrap();
    }
    let mut delivered = Vec::new();
    for event in case["events"].as_array().unwrap() {
        let (wire, now) =
            (&wires[number(&event["iface"]) as usize], Instant(number(&event["t_us"]) * 1000));
        feed(&mut receiver, wire, now, frame(event), &mut delivered);
    }

    // For what still waits behind a gap.
    receiver.poll_with(Instant::NEVER, |transfer| delivered.push(transfer));

    let is = |transfer: &Received, expected: &Value| {
        let Metadata { port: actual, priority, source, transfer_id, .. } = transfer.metadata;
        let named = (
            port(expected),
            number(&expected["priority"]),
            node_id(&expected["source"]),
            number(&expected["transfer_id"]),
        );
        let timely = expected["timestamp_us"]
            .as_u64()
            .is_none_or(|micros| Instant(micros * 1000) == transfer.timestamp);
        (actual, priority as u64, source, transfer_id) == named
            && timely
            && transfer.payload.bytes().eq(bytes(&expected["payload"]))
    };
    let mut expected = case["expect"].as_array().unwrap().iter();
    // Merging frames across interfaces is optional for others, and a promise here.
    let optional =
        case["level"] == "may" && !case["name"].as_str().unwrap().contains("complementary-loss");
    let enough = if optional { !delivered.is_empty() } else { delivered.len() == expected.len() };
    let in_order = delivered.iter().all(|transfer| expected.any(|expected| is(transfer, expected)));
    assert!(enough && in_order, "{}: {delivered:#?} {:?}", case["name"], receiver.drops());
}

#[test]
#[ignore = "needs TWINLANE_CYPHAL_DATA"]
fn udp_transfers() {
    run("udp.jsonl");
}

#[test]
#[ignore = "needs TWINLANE_CYPHAL_DATA"]
fn can_transfers() {
    run("can.jsonl");
}

#[test]
#[ignore = "needs TWINLANE_CYPHAL_DATA"]
fn udp_receiving() {
    run("udp-rx.jsonl");
}

#[test]
#[ignore = "needs TWINLANE_CYPHAL_DATA"]
fn can_receiving() {
    run("can-rx.jsonl");
}
