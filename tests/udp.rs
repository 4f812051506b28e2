//! Flows on real udp legs over loopback.

mod common;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use common::*;
use twinlane::replicate::{
    Error, Initiator, LegAddress, LegStatus, Mode, Options, Target, TargetInfo,
};
use twinlane::ring::{FlowKind, FlowWriter};

struct Pair {
    writers: Vec<FlowWriter>,
    initiator: Initiator,
    target: Target,
    rounds: u64,
    there: Scratch,
    _here: Scratch,
}

impl Pair {
    fn new(presets: &[&str], legs: &str, mode: Mode) -> Self {
        Self::through(presets, legs, mode, |info| info)
    }

    fn through(
        presets: &[&str],
        legs: &str,
        mode: Mode,
        route: impl FnOnce(TargetInfo) -> TargetInfo,
    ) -> Self {
        let (here, there) = (Scratch::roomy(), Scratch::roomy());
        let mut target = Target::new(there.clone(), Options::default()).unwrap();
        legs.split(',').for_each(|leg| drop(target.listen(&leg.parse().unwrap()).unwrap()));
        let mut initiator = Initiator::new(Options { mode, ..Options::default() }).unwrap();
        initiator.add_target(&route(target.info())).unwrap();
        let writers: Vec<_> = presets.iter().map(|preset| here.preset(preset)).collect();
        writers
            .iter()
            .for_each(|writer| _ = initiator.add_flow(here.reader(writer.info().id).unwrap()));
        Self { writers, initiator, target, rounds: 0, there, _here: here }
    }

    /// Sends a grain or a batch of each flow, and checks what arrives.
    fn round(&mut self, mut meanwhile: impl FnMut()) {
        let indices = |writer: &FlowWriter, round: u64| {
            let count = if writer.info().kind == FlowKind::Audio { 480 } else { 1 };
            round * count..(round + 1) * count
        };
        self.rounds += 1;
        for writer in &mut self.writers {
            commit(writer, indices(writer, self.rounds));
            self.initiator.transfer_committed(writer.info().id).unwrap();
        }
        eventually(|| {
            meanwhile();
            self.target.progress(Duration::ZERO).unwrap();
            let done = self.initiator.flush(Duration::ZERO).unwrap();
            (done && self.initiator.status().peers[0].legs.iter().all(|leg| leg.up)).then_some(())
        });
        for writer in &self.writers {
            let (reader, indices) =
                (self.there.reader(writer.info().id).unwrap(), indices(writer, self.rounds));
            match writer.info().kind {
                FlowKind::Audio => assert!(
                    read_samples(&reader, indices.clone()) == content(writer.info(), indices)
                ),
                _ => assert!(
                    verify_grain(&reader, indices.start) > 0
                        && reader.grain(indices.start).unwrap().is_whole()
                ),
            }
        }
    }

    fn legs(&self) -> Vec<LegStatus> {
        self.target.status().peers.remove(0).legs
    }
}

fn port_of(leg: &LegAddress) -> SocketAddr {
    let LegAddress::Udp(socket, _) = leg else { panic!("{leg} is not udp") };
    ([127, 0, 0, 1], socket.port).into()
}

fn socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_nonblocking(true).map(|()| socket).unwrap()
}

#[test]
fn legs_of_every_kind_and_size_mix_in_every_mode() {
    for mode in [Mode::Duplicate, Mode::Standby, Mode::Stripe] {
        let legs = "udp://127.0.0.1:0?mtu=1280,tcp://127.0.0.1:0,UDP://localhost:0?dscp=34&ttl=2";
        let mut pair = Pair::new(&["1280x720p50", ALPHA, "audio6", "data"], legs, mode);
        (0..12).for_each(|_| pair.round(|| ()));
        let legs = pair.legs();
        assert_eq!(
            legs.iter().map(|leg| leg.packets.is_some()).collect::<Vec<_>>(),
            [true, false, true]
        );
        assert!(legs[0].bytes_received < 1252 * legs[0].packets.unwrap().received);
        let total: u64 = legs.iter().map(|leg| leg.bytes_received).sum();
        assert!(
            mode != Mode::Stripe || legs.iter().all(|leg| leg.bytes_received > total / 50),
            "{legs:?}"
        );
    }
}

#[test]
fn credits_let_large_grains_through_the_smallest_usual_socket_buffer_with_no_loss() {
    let mut pair =
        Pair::new(&["1280x720p50"], "udp://127.0.0.1:0?mtu=1500&buffer=212992", Mode::Duplicate);
    (0..10).for_each(|_| pair.round(|| ()));
    let packets = pair.legs()[0].packets.unwrap();
    assert!(packets.received > 17_000 && packets.lost == 0, "{packets:?}");
}

#[test]
fn strays_are_counted_never_land_and_are_never_answered_with_more() {
    // A relay records what the initiator sends, to send it again later, changed or from elsewhere.
    let (near, far, mut port) = (socket(), socket(), None);
    let mut pair = Pair::through(&[VIDEO], "udp://127.0.0.1:0?mtu=1500", Mode::Duplicate, |info| {
        port = Some(port_of(&info.legs[0]));
        format!("udp://{}?mtu=1500", near.local_addr().unwrap()).parse().unwrap()
    });
    let (port, mut initiator, mut recorded, mut datagram) =
        (port.unwrap(), None, Vec::new(), [0; 2000]);
    let mut relay = |recorded: &mut Vec<Vec<u8>>| {
        while let Ok((len, from)) = near.recv_from(&mut datagram) {
            initiator = Some(from);
            far.send_to(&datagram[..len], port).unwrap();
            recorded.push(datagram[..len].to_vec());
        }
        while let Ok(len) = far.recv(&mut datagram) {
            near.send_to(&datagram[..len], initiator.unwrap()).unwrap();
        }
    };
    pair.round(|| relay(&mut recorded));
    let essence: Vec<_> = recorded
        .iter()
        .filter(|datagram| datagram[0] == 0 && datagram.len() == 1472)
        .cloned()
        .collect();
    let (connect, before) = (recorded[0].clone(), pair.legs()[0].packets.unwrap());

    // On the connection: cut short, and of another connection, with bytes for the next grain.
    for datagram in &essence[..20] {
        let mut foreign = datagram.clone();
        (foreign[4], foreign[HEADER_AND_CHANNEL]) = (foreign[4] ^ 1, 2);
        [&datagram[..700], &datagram[..5], &foreign]
            .iter()
            .for_each(|stray| _ = far.send_to(stray, port).unwrap());
    }
    pair.round(|| relay(&mut Vec::new()));
    assert_eq!(pair.legs()[0].packets.unwrap().stray - before.stray, 60);

    // From an address with no connection.
    let (stranger, mut random) = (socket(), fastrand::Rng::with_seed(1));
    let mut strays: Vec<Vec<u8>> =
        (0..30).map(|_| (0..random.usize(..1500)).map(|_| random.u8(..)).collect()).collect();
    strays.extend(essence[..10].iter().cloned());
    let mut short = connect[..40].to_vec();
    short[2..4].copy_from_slice(&40u16.to_le_bytes());
    strays.push(short);
    // Each request that is long enough gets a challenge, be it with another's cookie.
    let requests = recorded.iter().filter(|datagram| datagram[0] == connect[0]);
    strays
        .iter()
        .chain(requests.clone())
        .for_each(|stray| _ = stranger.send_to(stray, port).unwrap());
    pair.round(|| relay(&mut Vec::new()));
    let answers: Vec<_> = std::iter::from_fn(|| stranger.recv(&mut [0; 2000]).ok()).collect();
    assert_eq!(answers, vec![28; requests.count()]);
    let status = pair.target.status();
    assert_eq!((status.stray, status.peers.len(), status.peers[0].legs[0].connects), (41, 1, 1));
}

/// Where the index of a Slices record is in a datagram.
const HEADER_AND_CHANNEL: usize = 12 + 5;

#[test]
fn a_leg_that_nobody_answers_says_why_and_comes_up_later() {
    let (mute, mut initiator) = (socket(), Initiator::new(Options::default()).unwrap());
    let leg: LegAddress = format!("udp://{}", mute.local_addr().unwrap()).parse().unwrap();
    initiator.add_target(&[leg.clone()].into_iter().collect()).unwrap();
    let mut until = |mut target: Option<&mut Target>, wanted: &dyn Fn(&LegStatus) -> bool| {
        eventually(|| {
            target.iter_mut().for_each(|target| target.progress(Duration::ZERO).unwrap());
            initiator.progress(Duration::ZERO).unwrap();
            wanted(&initiator.status().peers[0].legs[0]).then_some(())
        })
    };
    let says = |text: &'static str| {
        move |leg: &LegStatus| leg.fault.as_ref().is_some_and(|fault| fault.contains(text))
    };
    until(None, &says("nobody answers"));
    drop(mute);
    until(None, &says("refused"));
    for _ in 0..2 {
        let there = Scratch::new();
        let mut target = Target::new(there.clone(), Options::default()).unwrap();
        target.listen(&leg).unwrap();
        until(Some(&mut target), &|leg| leg.up);
        assert!(matches!(
            Target::new(there.clone(), Options::default()).unwrap().listen(&leg),
            Err(Error::Listen { .. })
        ));
        drop(target);
        until(None, &|leg| !leg.up);
    }
}
