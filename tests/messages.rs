//! Cyphal nodes: redundancy, failures, memory and typed messages.

mod common;

use std::time::Duration;

use canadensis_data_types::uavcan::node::heartbeat_1_0::Heartbeat as DsdlHeartbeat;
use common::wire::*;
use twinlane::codec::*;
use twinlane::lizard::cyphal::can;
use twinlane::media::Instant;
use twinlane::memory::{Scattered, Shared, View};
use twinlane::message::Protocol::{Can, Udp};
use twinlane::message::*;
use twinlane::transport::Refusal;

const PORT: Port = Port::Message(100);

fn at(milliseconds: u64) -> Instant {
    Instant(milliseconds * 1_000_000)
}

fn envelope(transfer_id: u64) -> Envelope {
    Envelope {
        port: PORT,
        priority: Priority::Nominal,
        destination: None,
        transfer_id,
        deadline: Instant::NEVER,
    }
}

fn payload(transfer_id: u64, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at as u64 * 7 + transfer_id) as u8).collect()
}

/// Two nodes, 1 and 2, with a pair of wires for each kind of interface.
struct Pair {
    nodes: [WireNode; 2],
    wires: Vec<[Wire; 2]>,
}

impl Pair {
    fn new(kinds: &[(Protocol, usize)]) -> Self {
        let wires: Vec<_> = kinds
            .iter()
            .map(|&(protocol, mtu)| [(); 2].map(|()| Wire::new(protocol, mtu, 1)))
            .collect();
        let ends = |end: usize| {
            kinds.iter().zip(&wires).map(|(kind, pair)| (kind.0, &pair[end])).collect::<Vec<_>>()
        };
        let mut nodes = [0, 1].map(|end| node(Some(end as u16 + 1), &ends(end)));
        nodes[1].subscribe(PORT, Subscription::new(1 << 20)).unwrap();
        Self { nodes, wires }
    }

    /// The frames of one message on each interface.
    fn frames(&mut self, transfer_id: u64, len: usize) -> Vec<Vec<Vec<u8>>> {
        self.nodes[0].queue(&envelope(transfer_id), &[&payload(transfer_id, len)]).unwrap();
        self.nodes[0].flush(at(0));
        self.wires.iter().map(|pair| pair[0].take()).collect()
    }

    fn receive(
        &mut self,
        now: Instant,
        interface: usize,
        frames: impl IntoIterator<Item = Vec<u8>>,
    ) -> Vec<Received> {
        self.wires[interface][1].put(frames);
        self.nodes[1].poll(now);
        std::iter::from_fn(|| self.nodes[1].receive(PORT)).collect()
    }

    /// Carries all that one node has sent to the other, on the given interfaces.
    fn carry(&mut self, now: Instant, from: usize, interfaces: &[usize]) {
        self.nodes[from].flush(now);
        for (number, pair) in self.wires.iter().enumerate() {
            pair[1 - from]
                .put(pair[from].take().into_iter().filter(|_| interfaces.contains(&number)));
        }
        self.nodes[1 - from].poll(now);
    }
}

#[test]
fn every_size_survives_every_mtu() {
    for (protocol, mtu) in [5, 6, 9, 484]
        .map(|mtu| (Udp, mtu))
        .into_iter()
        .chain([8, 12, 16, 20, 24, 32, 48, 64].map(|mtu| (Can, mtu)))
    {
        let mut pair = Pair::new(&[(protocol, mtu)]);
        for len in 0..2 * mtu + 9 {
            let frames = pair.frames(len as u64, len).remove(0);
            assert!(
                protocol == Udp
                    || frames.iter().all(|frame| matches!(
                        frame.len() - 4,
                        0..=8 | 12 | 16 | 20 | 24 | 32 | 48 | 64
                    ))
            );
            let bytes: Vec<_> = pair.receive(at(1), 0, frames)[0].payload.bytes().collect();
            let (data, padding) = bytes.split_at(len);
            assert!(
                data == payload(len as u64, len)
                    && padding.iter().all(|byte| *byte == 0)
                    && padding.len() < 16,
                "{mtu} {len}"
            );
        }
    }
}

#[test]
fn different_frames_lost_on_each_interface_make_one_transfer_whose_fragments_each_go_home() {
    let mut pair = Pair::new(&[(Udp, 100), (Udp, 100), (Udp, 77)]);
    let [first, second, unlike] = pair.frames(1, 550).try_into().unwrap();
    let alternate = |frames: Vec<Vec<u8>>, start| frames.into_iter().skip(start).step_by(2);
    assert!(
        pair.receive(at(1), 2, unlike.into_iter().skip(1)).is_empty()
            && pair.receive(at(2), 0, alternate(first, 0)).is_empty()
    );
    let merged = pair.receive(at(3), 1, alternate(second, 1));
    let in_use =
        || pair.wires.iter().map(|wires| wires[1].rx.statistics().in_use).collect::<Vec<_>>();
    assert!(merged[0].payload.bytes().eq(payload(1, 550)));
    assert_eq!(in_use(), [3, 3, 0]);
    drop(merged);
    assert_eq!(in_use(), [0; 3]);
}

#[test]
fn a_transfer_that_is_whole_on_one_interface_arrives_whatever_the_others_do() {
    let mut random = fastrand::Rng::with_seed(9);
    let mut pair = Pair::new(&[(Udp, 40), (Udp, 40), (Udp, 23)]);
    for transfer_id in 0..1500 {
        let (len, extent, whole) = (random.usize(..300), random.usize(..400), random.usize(..3));
        pair.nodes[1].subscribe(PORT, Subscription::new(extent)).unwrap();
        let mut events = Vec::new();
        for (interface, frames) in pair.frames(transfer_id, len).into_iter().enumerate() {
            for mut frame in frames {
                let place = random.usize(..frame.len());
                frame[place] ^= u8::from(interface != whole && random.u8(..9) == 0);
                events.extend(vec![
                    (interface, frame);
                    random.usize(usize::from(interface == whole)..3)
                ]);
            }
        }
        random.shuffle(&mut events);
        let delivered: Vec<_> = events
            .into_iter()
            .flat_map(|(interface, frame)| pair.receive(at(transfer_id), interface, [frame]))
            .collect();
        assert!(
            matches!(&delivered[..], [one] if one.payload.bytes().eq(payload(transfer_id, len.min(extent)))),
            "{transfer_id}"
        );
    }
    assert!(pair.nodes[1].drops().header_crc > 0 && pair.nodes[1].drops().payload_crc > 0);
}

#[test]
fn can_and_udp_in_one_group_give_no_duplicates_and_a_bounded_gap() {
    let (mut pair, mut arrivals) = (Pair::new(&[(Udp, 484), (Can, 64)]), Vec::new());
    for transfer_id in 0..100 {
        // UDP dies after 4 s.
        for (interface, frames) in pair
            .frames(transfer_id, 90)
            .into_iter()
            .enumerate()
            .skip(usize::from(transfer_id >= 40))
        {
            let delivered = pair.receive(at(transfer_id * 100), interface, frames);
            arrivals.extend(delivered.iter().map(|transfer| (transfer_id, transfer.protocol)));
        }
    }
    assert_eq!(
        arrivals,
        (0..40).map(|id| (id, Udp)).chain((60..100).map(|id| (id, Can))).collect::<Vec<_>>()
    );
}

#[test]
fn a_bus_that_lags_by_more_than_a_cycle_of_ids_gives_no_duplicate_and_no_wrong_response() {
    let mut pair = Pair::new(&[(Can, 8); 2]);
    let rules = Subscription::new(16);
    let mut client = Client::<[u8], [u8], Raw>::new(&mut pair.nodes[0], 7, 2, 16, rules).unwrap();
    let server = Server::<[u8], [u8], Raw>::new(&mut pair.nodes[1], 7, 16, rules).unwrap();
    let mut lagging = std::collections::VecDeque::new();
    for call in 0..100u8 {
        let now = at(call.into());
        let id = client.request(&mut pair.nodes[0], now, &[call]).unwrap();
        pair.carry(now, 0, &[0, 1]);
        let mut request = server.receive(&mut pair.nodes[1]).unwrap();
        let echo: Vec<_> = request.value().unwrap().bytes().collect();
        server.respond(&mut pair.nodes[1], now, &request.transfer.metadata, &echo).unwrap();
        assert!(server.receive(&mut pair.nodes[1]).is_none());

        // The response of 32 calls ago, under the same ID, comes first on the other bus.
        lagging.push_back(pair.wires[1][1].take());
        pair.wires[1][0]
            .put((call >= 32).then(|| lagging.pop_front().unwrap()).into_iter().flatten());
        pair.nodes[0].poll(now);
        pair.carry(now, 1, &[0]);
        let response = client.receive(&mut pair.nodes[0]).unwrap().transfer;
        assert_eq!(
            (response.metadata.transfer_id, response.payload.contiguous()),
            (id, Some(&[call][..]))
        );
        assert!(client.receive(&mut pair.nodes[0]).is_none() && !client.is_pending(id, now));
    }
}

#[test]
fn a_send_succeeds_while_one_interface_is_down_and_the_other_briefly_blocked() {
    let mut pair = Pair::new(&[(Udp, 100); 2]);
    pair.wires[0][0].state.borrow_mut().down = true;
    pair.wires[1][0].state.borrow_mut().room = Some(0);
    assert!(pair.frames(1, 150).concat().is_empty());
    pair.wires[1][0].state.borrow_mut().room = None;
    pair.carry(at(1), 0, &[1]);
    assert!(pair.nodes[1].receive(PORT).is_some());

    let removed = pair.nodes[0].remove_interface(InterfaceId(1)).unwrap();
    let refused = Error::Refused { interface: InterfaceId(0), refusal: Refusal::Down };
    assert_eq!(pair.nodes[0].queue(&envelope(2), &[]), Err(refused));
    assert_eq!(pair.nodes[0].add_interface(Udp, removed), Ok(InterfaceId(2)));
    assert_eq!(pair.frames(2, 0)[1].len(), 1);
}

#[test]
fn a_pool_that_is_one_block_short_takes_nothing_and_leaks_nothing() {
    for (blocks, frames) in [(1, 0), (2, 9)] {
        let wire = Wire { tx: pool(&[(64, blocks)]), ..Wire::new(Can, 8, 1) };
        let mut node = node(Some(1), &[(Can, &wire)]);
        let queued = node.queue(&envelope(0), &[&[0; 60]]);
        node.flush(at(0));
        assert!(
            frames > 0
                || matches!(
                    queued,
                    Err(Error::Refused { interface: InterfaceId(0), refusal: Refusal::Memory(_) })
                )
        );
        assert_eq!((wire.take().len(), wire.tx.statistics().in_use), (frames, 0));
    }
}

#[test]
fn a_full_mailbox_keeps_the_rest_in_order_until_the_deadline_and_urgent_frames_overtake() {
    let mut pair = Pair::new(&[(Can, 8)]);
    let (whole, wire) = (pair.frames(3, 30).remove(0), pair.wires[0][0].clone());
    let mut send = |room, now, envelope: Option<Envelope>| {
        wire.state.borrow_mut().room = Some(room);
        envelope
            .iter()
            .for_each(|envelope| pair.nodes[0].queue(envelope, &[&payload(3, 30)]).unwrap());
        pair.nodes[0].flush(now);
        wire.take()
    };
    assert_eq!(send(2, at(0), Some(Envelope { deadline: at(10), ..envelope(3) })), whole[..2]);
    assert_eq!(
        send(6, at(5), Some(Envelope { priority: Priority::Fast, ..envelope(4) }))[5],
        whole[2]
    );
    assert_eq!((send(9, at(11), None).len(), wire.tx.statistics().in_use), (0, 0));
}

#[test]
fn each_way_to_send_keeps_to_the_copy_budget() {
    let own = [(); 2].map(|()| Wire { own_memory_only: true, ..Wire::new(Udp, 1408, 64) });
    let shared = [Udp, Can].map(|protocol| Wire::new(protocol, 64, 64));
    let bytes = Shared::from_owner(payload(0, 500));
    for (wires, budget) in [(&own, [2, 1, 2]), (&shared, [1, 0, 0])] {
        let copies = [0, 1, 2].map(|way| {
            let mut node = node(
                Some(1),
                &[(Udp, &wires[0]), (if wires[1].own_memory_only { Udp } else { Can }, &wires[1])],
            );
            let loan = node.loan(500).unwrap();
            let original = if way == 1 { loan.as_ptr() } else { bytes.as_ptr() }.addr();
            match way {
                0 => node.queue(&envelope(0), &[&bytes[..9], &bytes[9..]]),
                1 => node.queue_views(&envelope(0), loan),
                _ => node.queue_views(&envelope(0), bytes.clone()),
            }
            .unwrap();
            node.flush(at(0));
            let mut places: Vec<_> = wires
                .iter()
                .map(|wire| wire.state.borrow_mut().payloads.remove(0))
                .filter(|place| *place != original)
                .collect();
            places.dedup();
            assert_eq!(
                node.interfaces().map(|interface| interface.transfers.copies).sum::<u64>(),
                places.len() as u64
            );
            places.len()
        });
        assert_eq!(copies, budget);
    }
}

#[test]
fn receive_state_is_bounded_whatever_the_traffic() {
    let (wire, far) = (Wire::new(Udp, 100, 1), Wire::new(Udp, 100, 1));
    let mut receiver = node(None, &[(Udp, &far)]);
    receiver.subscribe(PORT, Subscription { sources: 10, ..Subscription::new(150) }).unwrap();
    let frames_of = |source, len| {
        let mut sender = node(Some(source), &[(Udp, &wire)]);
        sender.queue(&envelope(0), &[&payload(0, len)]).unwrap();
        sender.flush(at(0));
        wire.take()
    };
    // Transfers that never end, one that is far past the extent, and more sources than allowed.
    (100..200).for_each(|source| far.put(frames_of(source, 50_000).into_iter().take(400)));
    (0..20).for_each(|source| far.put(frames_of(source, if source == 0 { 500_000 } else { 1 })));
    far.put([vec![], vec![1; 23], vec![2; 40], vec![1; 40]]);
    receiver.poll(at(0));
    assert!(far.rx.statistics().peak < 64 * 3 + 20);
    assert!(receiver.receive(PORT).unwrap().payload.bytes().eq(payload(0, 150)));
    assert_eq!(std::iter::from_fn(|| receiver.receive(PORT)).count(), 9);
    receiver.poll(at(2001));
    assert_eq!(
        receiver.drops(),
        Drops {
            malformed: 2,
            version: 1,
            header_crc: 1,
            abandoned: 100,
            exhausted: 10,
            ..Drops::default()
        }
    );
    assert_eq!(far.rx.statistics().in_use, 0);
}

#[test]
fn anonymous_nodes_send_only_messages_of_one_frame_and_no_heartbeat() {
    let wires = [Wire::new(Udp, 100, 1), Wire::new(Can, 8, 1)];
    let mut node = node(None, &[(Udp, &wires[0]), (Can, &wires[1])]);
    let sent = [7, 96, 97].map(|len| node.queue(&envelope(0), &[&payload(0, len)]));
    assert_eq!(sent, [Ok(()), Ok(()), Err(Error::NoInterface)]);
    assert_eq!(
        node.queue(&Envelope { port: Port::Request(1), destination: Some(2), ..envelope(0) }, &[]),
        Err(Error::Invalid)
    );
    node.poll(at(0));
    assert_eq!(wires.map(|wire| wire.take().len()), [2, 1]);
}

#[test]
fn the_heartbeat_is_the_standard_one() {
    let mut pair = Pair::new(&[(Can, 8)]);
    let subscriber =
        Subscriber::<DsdlHeartbeat, Dsdl>::new(&mut pair.nodes[1], 7509, Subscription::new(12))
            .unwrap();
    pair.nodes[0].set_heartbeat(Heartbeat { health: 2, mode: 3, vendor_status: 77 });
    for now in (5000..7500).step_by(100).map(at) {
        pair.nodes[0].poll(now);
        pair.carry(now, 0, &[0]);
    }
    let beats = std::iter::from_fn(|| subscriber.receive(&mut pair.nodes[1])?.value().ok());
    let beats: Vec<_> = beats
        .map(|beat| {
            (beat.uptime, beat.health.value, beat.mode.value, beat.vendor_specific_status_code)
        })
        .collect();
    assert_eq!(beats, [(0, 2, 3, 77), (1, 2, 3, 77), (2, 2, 3, 77)]);
}

#[test]
fn coalesced_can_filters_still_pass_all_that_they_did() {
    let ports = [
        Port::Message(8),
        Port::Message(9),
        Port::Request(300),
        Port::Message(7509),
        Port::Response(300),
    ];
    let exact = ports.map(|port| Can.filter(port, Some(5)).unwrap());
    let mut filters = exact;
    let merged = can::coalesce(&mut filters, 3);
    let passes = |id: u32| merged.iter().any(|filter| (id ^ filter.id) & filter.mask == 0);
    assert!(
        merged.len() == 3
            && exact.iter().all(|filter| passes(filter.id))
            && !passes(Can.filter(Port::Message(10), None).unwrap().id)
    );
}

#[derive(
    rkyv::Archive, rkyv::Serialize, serde::Serialize, serde::Deserialize, Debug, PartialEq,
)]
struct Reading {
    time: u128,
    names: Vec<String>,
    level: f32,
}

fn reading(names: usize) -> Reading {
    Reading {
        time: 1 << 100,
        names: (0..names).map(|name| format!("the sensor number {name}")).collect(),
        level: 0.0,
    }
}

#[test]
fn rkyv_is_read_in_place_despite_padding_and_refuses_what_would_be_wrong() {
    for (kind, names) in [((Udp, 1408), 1), ((Udp, 30), 200), ((Can, 64), 3), ((Can, 8), 0)] {
        let mut pair = Pair::new(&[kind]);
        let subscriber =
            Subscriber::<Reading, Rkyv>::new(&mut pair.nodes[1], 5, Subscription::new(9000))
                .unwrap();
        Publisher::<Reading, Rkyv>::new(5, 9000)
            .publish(&mut pair.nodes[0], at(0), &reading(names))
            .unwrap();
        pair.carry(at(0), 0, &[0]);
        let mut sample = subscriber.receive(&mut pair.nodes[1]).unwrap();
        let value = sample.value().unwrap();
        assert!(
            value.time == 1 << 100
                && value.names.iter().map(|name| name.as_str()).eq(&reading(names).names)
        );
    }
    let scratch = roomy_pool();
    let encode =
        |most| Rkyv::encode(&[1u32, 2, 3, 4], &[], scratch.buffer(most).unwrap(), &scratch);
    assert_eq!(encode(20).unwrap_err(), CodecError::TooLarge(20));
    let View::Shared(bytes) = encode(21).unwrap().views()[0].clone() else { panic!() };
    let decode = |bytes: Shared| {
        <Rkyv as Decode<[u32; 4]>>::decode(&mut bytes.into(), &scratch)
            .map(|value| value.as_ptr().addr())
    };
    assert_eq!(decode(bytes.clone()), Ok(bytes.as_ptr().addr()));
    assert_eq!(decode(bytes.slice(0..20)), Err(CodecError::Invalid));
    let unaligned_build = Shared::from_owner([&bytes[..20], &[bytes[20] ^ 0x10]].concat());
    assert!(matches!(decode(unaligned_build), Err(CodecError::Format { .. })));
}

#[test]
fn postcard_attaches_blobs_as_views_and_decodes_from_any_fragments() {
    let (scratch, blob) = (roomy_pool(), Shared::from_owner(payload(0, 3000)));
    let value = (reading(2), Blob(&blob[..1000]), 7u8, Blob(&blob[1000..]));
    let views = |gather: &twinlane::memory::Gather| {
        gather
            .views()
            .iter()
            .filter(|view| blob.as_ptr_range().contains(&view.span().as_ptr()))
            .count()
    };
    let encoded = Postcard::encode(
        &value,
        std::slice::from_ref(&blob),
        scratch.buffer(100).unwrap(),
        &scratch,
    )
    .unwrap();
    let longer = Postcard::encode(
        &(&value, 1u8),
        std::slice::from_ref(&blob),
        scratch.buffer(2100).unwrap(),
        &scratch,
    )
    .unwrap();
    assert_eq!((views(&encoded), views(&longer), longer.len() - encoded.len()), (2, 1, 1));
    assert_eq!(
        Postcard::encode(&value, &[], scratch.buffer(100).unwrap(), &scratch).unwrap_err(),
        CodecError::TooLarge(100)
    );

    let mut flat = vec![0; encoded.len()];
    encoded.copy_to(&mut flat);
    for size in [1, 7, 1408, 9000] {
        let mut fragments = Scattered::default();
        flat.chunks(size).for_each(|chunk| {
            fragments.push(&scratch, Shared::from_owner(chunk.to_vec())).unwrap()
        });
        let decoded =
            <Postcard as Decode<(Reading, Vec<u8>, u8, Vec<u8>)>>::decode(&mut fragments, &scratch)
                .unwrap();
        assert_eq!(decoded, (reading(2), blob[..1000].to_vec(), 7, blob[1000..].to_vec()));
        assert_eq!(
            fragments.fragments().count(),
            flat.len().div_ceil(size),
            "the payload was flattened"
        );
    }
}

#[test]
fn a_client_gives_up_on_a_request_and_never_has_two_under_one_id() {
    let mut pair = Pair::new(&[(Udp, 100)]);
    let mut client =
        Client::<u8, u8, Postcard>::new(&mut pair.nodes[0], 7, 2, 8, Subscription::new(8)).unwrap();
    let server =
        Server::<u8, u8, Postcard>::new(&mut pair.nodes[1], 7, 8, Subscription::new(8)).unwrap();
    client.timeout = Duration::from_millis(50);
    assert!((0..16).all(|n| client.request(&mut pair.nodes[0], at(0), &n).is_ok()));
    assert_eq!(client.request(&mut pair.nodes[0], at(0), &0), Err(Error::Busy));
    pair.carry(at(1), 0, &[0]);
    let requests: Vec<_> = std::iter::from_fn(|| server.receive(&mut pair.nodes[1])).collect();
    for (request, now, answered) in [(9, 2, true), (3, 2, true), (5, 51, false)] {
        server
            .respond(&mut pair.nodes[1], at(now), &requests[request].transfer.metadata, &1)
            .unwrap();
        pair.carry(at(now), 1, &[0]);
        let response = client
            .receive(&mut pair.nodes[0])
            .map(|response| response.transfer.metadata.transfer_id);
        assert_eq!(response, answered.then_some(request as u64));
    }
    assert_eq!(client.request(&mut pair.nodes[0], at(51), &0), Ok(16));
}

#[test]
fn a_transfer_that_the_quicker_interface_lost_still_arrives_in_order() {
    let mut pair = Pair::new(&[(Udp, 100); 2]);
    let frames: Vec<_> = (0..7).map(|id| pair.frames(id, 150)).collect();
    let mut receive = |now, interface: usize, ids: &[usize]| {
        let delivered = pair.receive(
            at(now),
            interface,
            ids.iter().flat_map(|id| frames[*id][interface].clone()),
        );
        delivered.iter().map(|transfer| transfer.metadata.transfer_id).collect::<Vec<_>>()
    };
    assert_eq!(receive(0, 0, &[0, 2, 3]), [0]);
    assert_eq!(receive(4, 1, &[0, 1, 3]), [1, 2, 3]);
    // A gap on both costs the next transfer the skew, once.
    assert_eq!(
        [receive(10, 0, &[5]), receive(15, 1, &[5]), receive(15, 0, &[6])],
        [vec![], vec![5], vec![6]]
    );
}

#[test]
fn an_interface_that_finishes_nothing_costs_a_sound_one_nothing() {
    let mut pair = Pair::new(&[(Udp, 100); 2]);
    let mut sound = pair.frames(0, 150).remove(0);
    let last = sound.split_off(1);
    let scraps: Vec<_> = (1..200).map(|id| pair.frames(id, 150).remove(1).remove(1)).collect();
    assert!(pair.receive(at(0), 0, sound).is_empty() && pair.receive(at(1), 1, scraps).is_empty());
    assert_eq!(pair.receive(at(2), 0, last).len(), 1);
}

#[test]
fn a_port_that_nobody_reads_does_not_deafen_the_others() {
    let (near, far) =
        (Wire::new(Udp, 100, 1), Wire { rx: pool(&[(128, 16)]), ..Wire::new(Udp, 100, 1) });
    let (mut sender, mut receiver) = (node(Some(1), &[(Udp, &near)]), node(None, &[(Udp, &far)]));
    let unread = Port::Message(101);
    [PORT, unread]
        .into_iter()
        .for_each(|port| receiver.subscribe(port, Subscription::new(9)).unwrap());
    for (id, port) in (0..20).map(|id| (id, unread)).chain([(20, PORT)]) {
        sender.queue(&Envelope { port, ..envelope(id) }, &[b"x"]).unwrap();
        sender.flush(at(0));
        far.put(near.take());
        receiver.poll(at(id * 100));
    }
    assert!(receiver.receive(PORT).is_some() && receiver.drops().exhausted > 0);
}

#[test]
fn a_bit_array_that_claims_too_much_is_an_error() {
    use canadensis_data_types::uavcan::register::access_1_0::AccessRequest;
    // No name, the variant of bits, and 4095 of them.
    let mut payload = Scattered::from(Shared::from_static(&[0, 3, 0xff, 0x0f]));
    assert_eq!(
        <Dsdl as Decode<AccessRequest>>::decode(&mut payload, &roomy_pool()).err(),
        Some(CodecError::Invalid)
    );
}
