#![no_main]

use std::collections::VecDeque;

use arbitrary::Arbitrary;
use twinlane::media::{Instant, Limits};
use twinlane::memory::Pool;
use twinlane::message::{Config, Envelope, Node, Port, Priority, Protocol, Subscription};
use twinlane_fuzz::assert_empty;
use twinlane_fuzz::wire::{Wire, WireNode, pool};

const PORT: Port = Port::Message(7);
/// Time stands still, as after a timeout a copy rightly counts as new.
const NOW: Instant = Instant(0);

#[derive(Arbitrary, Debug)]
struct Input {
    can: bool,
    interfaces: u8,
    /// The MTU and run of each.
    shapes: [(u8, u8); 3],
    extent: u16,
    first_id: u32,
    /// Fewer than a cycle of CAN's IDs, and than the receiver holds unfinished.
    lengths: [Option<u8>; 12],
    /// An interface, and the fate of its next frame.
    steps: Vec<(u8, Fate)>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Fate {
    Arrive,
    Lose,
    Repeat(u8),
    Delay(u8),
}

struct Lane {
    wire: Wire,
    /// Each frame on its way, with the number of its transfer.
    flying: VecDeque<(usize, Vec<u8>)>,
    /// The transfers that lost a frame here.
    damaged: Vec<usize>,
}

fn node(id: u16, state: &Pool) -> WireNode {
    Node::with_state(Config::new(Some(id)), state.clone()).unwrap()
}

fn run(input: Input, [tx, rx, state]: &[Pool; 3]) {
    let protocol = if input.can { Protocol::Can } else { Protocol::Udp };
    let (mut sender, mut receiver) = (node(1, state), node(2, state));
    let extent = usize::from(input.extent % 320);
    receiver.subscribe(PORT, Subscription::new(extent)).unwrap();
    let (mut outlets, mut lanes) = (Vec::new(), Vec::new());
    for &(mtu, run) in &input.shapes[..=usize::from(input.interfaces % 3)] {
        let frame = match protocol {
            Protocol::Can => 4 + [8, 12, 16, 20, 24, 32, 48, 64][usize::from(mtu % 8)],
            Protocol::Udp => 28 + usize::from(mtu),
        };
        let limits = Limits::of(frame, usize::from(run % 8) + 1, None);
        let [outlet, wire] = [(); 2].map(|()| {
            let (tx, rx) = (tx.clone(), rx.clone());
            Wire { state: Default::default(), limits, tx, rx, own_memory_only: false }
        });
        sender.add_interface(protocol, outlet.clone()).unwrap();
        receiver.add_interface(protocol, wire.clone()).unwrap();
        outlets.push(outlet);
        lanes.push(Lane { wire, flying: VecDeque::new(), damaged: Vec::new() });
    }

    let mut sent = Vec::new();
    for (number, len) in input.lengths.into_iter().flatten().enumerate() {
        let payload: Vec<_> = (0..len).map(|at| at.wrapping_mul(7) ^ number as u8).collect();
        let transfer_id = u64::from(input.first_id) + number as u64;
        let (priority, deadline) = (Priority::Nominal, Instant::NEVER);
        let envelope = Envelope { port: PORT, priority, destination: None, transfer_id, deadline };
        sender.queue(&envelope, &[&payload]).unwrap();
        while sender.interfaces().any(|interface| interface.queued > 0) {
            sender.flush(NOW);
        }
        for (lane, outlet) in lanes.iter_mut().zip(&outlets) {
            lane.flying.extend(outlet.take().into_iter().map(|frame| (number, frame)));
        }
        sent.push((if input.can { transfer_id % 32 } else { transfer_id }, payload));
    }

    let count = lanes.len();
    let mut step = |lane: &mut Lane, fate| {
        let Some((number, frame)) = lane.flying.pop_front() else { return };
        // A CAN bus keeps its order: it can only repeat a frame at once.
        let place = |by: u8| if input.can { 0 } else { lane.flying.len().min(by.into()) };
        match fate {
            Fate::Arrive => {}
            Fate::Lose => return lane.damaged.push(number),
            Fate::Repeat(by) => lane.flying.insert(place(by), (number, frame.clone())),
            Fate::Delay(by) => return lane.flying.insert(place(by), (number, frame)),
        }
        lane.wire.put([frame]);
        receiver.poll(NOW);
    };
    for &(lane, fate) in &input.steps {
        step(&mut lanes[usize::from(lane) % count], fate);
    }
    while lanes.iter().any(|lane| !lane.flying.is_empty()) {
        lanes.iter_mut().for_each(|lane| step(lane, Fate::Arrive));
    }
    // For what waits behind a gap.
    receiver.poll(Instant(1_000_000_000));

    let mut delivered = Vec::new();
    while let Some(transfer) = receiver.receive(PORT) {
        let number = sent.iter().position(|(id, _)| *id == transfer.metadata.transfer_id).unwrap();
        assert!(delivered.last() < Some(&number), "repeated or out of order");
        delivered.push(number);
        let (payload, bytes) = (&sent[number].1, transfer.payload.bytes().collect::<Vec<_>>());
        let (data, padding) = bytes.split_at(payload.len().min(extent));
        assert!(bytes.len() <= extent && payload.starts_with(data));
        assert!(padding.len() <= if input.can { 15 } else { 0 });
        assert!(padding.iter().all(|byte| *byte == 0));
    }
    let whole = |number: &usize| lanes.iter().any(|lane| !lane.damaged.contains(number));
    for number in (0..sent.len()).filter(whole).filter(|number| !delivered.contains(number)) {
        // Order forbids one that was overtaken: on redundant UDP, only by the stream's first.
        let excused = match (input.can, count) {
            (true, 2..) => true,
            (false, 2..) => delivered.first() > Some(&number),
            (false, _) => delivered.last() > Some(&number),
            (true, _) => false,
        };
        assert!(excused, "lost, though one interface had all of it");
    }
}

thread_local! {
    static POOLS: [Pool; 3] = [(); 3].map(|()| pool(&[(320, 4096), (4096, 256), (64 << 10, 16)]));
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    POOLS.with(|pools| {
        run(input, pools);
        assert_empty(pools);
    });
});
