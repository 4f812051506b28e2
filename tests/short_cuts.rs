//! Packed and injected transfers are the same on the wire as those that are cut from views.

mod common;

use common::wire::*;
use twinlane::media::Instant;
use twinlane::memory::Shared;
use twinlane::message::Protocol::{Can, Udp};
use twinlane::message::*;

const NOW: Instant = Instant(5);

fn envelope(transfer_id: u64) -> Envelope {
    let (port, priority) = (Port::Message(100), Priority::Nominal);
    Envelope { port, priority, destination: None, transfer_id, deadline: Instant(10) }
}

fn first_bytes(wire: &Wire) -> Vec<u8> {
    wire.take().iter().map(|frame| frame[24]).collect()
}

#[test]
fn every_way_to_send_makes_the_same_frames() {
    let mut random = fastrand::Rng::with_seed(3);
    let buses = [(Udp, 1408), (Udp, 60), (Can, 8), (Can, 12), (Can, 32), (Can, 64)];
    for ((protocol, mtu), run) in buses.into_iter().flat_map(|bus| [(bus, 1), (bus, 3), (bus, 32)])
    {
        for id in [Some(7), None] {
            let wires = [(); 2].map(|()| Wire::new(protocol, mtu, run));
            let mut node = node(id, &[(protocol, &wires[0]), (protocol, &wires[1])]);
            for len in (0..140).chain([1403, 1404, 1405]) {
                let bytes: Vec<u8> = (0..len).map(|_| random.u8(1..)).collect();
                let (envelope, (head, rest)) =
                    (envelope(len as u64), bytes.split_at(random.usize(..=len)));
                let outcomes = [0, 1, 2].map(|way| {
                    let result = match way {
                        0 => node.queue_views(&envelope, Shared::from_owner(bytes.clone())),
                        1 => node.queue(&envelope, &[head, rest]),
                        _ => node.send(NOW, &envelope, &[head, rest]),
                    };
                    node.flush(NOW);
                    (result, wires.each_ref().map(|wire| wire.state.take().sent))
                });
                assert!(outcomes[0].0.is_ok() || id.is_none());
                assert!(
                    outcomes.iter().all(|each| *each == outcomes[0]),
                    "{protocol:?} {mtu} {len}"
                );
            }
            assert!(wires.iter().all(|wire| wire.tx.statistics().in_use == 0));
        }
    }
}

#[test]
fn sending_at_once_takes_one_copy_overtakes_nothing_and_keeps_to_the_deadline() {
    let wires = [(); 2].map(|()| Wire::new(Udp, 1408, 1));
    let mut node = node(Some(1), &[(Udp, &wires[0]), (Udp, &wires[1])]);
    node.send(NOW, &envelope(0), &[&[0; 1000]]).unwrap();
    assert_eq!(node.interfaces().map(|each| each.transfers.copies).sum::<u64>(), 1);
    assert!(wires.iter().all(|wire| wire.tx.statistics().peak == 0), "it was queued");

    for (full, first) in [(0, 1), (1, 3)] {
        wires[full].state.borrow_mut().room = Some(0);
        node.send(NOW, &envelope(first), &[&[first as u8]]).unwrap();
        wires[full].state.borrow_mut().room = None;
        node.send(NOW, &envelope(first + 1), &[&[first as u8 + 1]]).unwrap();
    }
    node.send(Instant(11), &envelope(5), &[&[5]]).unwrap();
    assert_eq!(wires.each_ref().map(first_bytes), [[0, 1, 2, 3, 4]; 2]);
    assert!(node.interfaces().all(|each| (each.transfers.sent, each.transfers.expired) == (5, 1)));

    wires[1].state.borrow_mut().down = true;
    node.send(NOW, &envelope(6), &[&[6]]).unwrap();
    assert_eq!(wires.each_ref().map(first_bytes), [vec![6], vec![]]);
    wires[0].state.borrow_mut().down = true;
    assert!(matches!(node.send(NOW, &envelope(7), &[&[7]]), Err(Error::Refused { .. })));
}
