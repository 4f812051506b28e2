//! Flows and messages over libfabric, through the library.

mod common;

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::*;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use twinlane::media::fabric::{self, Fabric};
use twinlane::media::{self, Counters, Instant, Limits, Link, Media, Receiver, TxItem};
use twinlane::memory::{LiveView, Pool, PoolMonitor, View};
use twinlane::message::{Envelope, Node, Port, Priority, Protocol, Subscription};
use twinlane::replicate::*;
use twinlane::ring::{FlowKind, FlowWriter};

#[global_allocator]
static HEAP: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;
/// The heap and the registrations are counted for the whole process.
static ALONE: Mutex<()> = Mutex::new(());

/// Where a target listens, and what an initiator adds to that.
type Leg<'a> = (&'a str, &'a str);
const TCP: Leg = ("fabric+tcp://127.0.0.1:0", "");
const SHM: Leg = ("fabric+shm://127.0.0.1:0", "");
const VERBS: [Leg; 2] = [
    ("fabric+verbs://192.0.2.2:0", "via=192.0.2.1"),
    ("fabric://198.51.100.2:0", "via=198.51.100.1"),
];

/// A media that can be stopped, as if its process were.
struct Stoppable(BoxedMedia, Arc<AtomicBool>);

impl Media for Stoppable {
    fn limits(&self) -> Limits {
        self.0.limits()
    }
    fn tx_memory(&self) -> &Pool {
        self.0.tx_memory()
    }
    fn rx_memory(&self) -> PoolMonitor {
        self.0.rx_memory()
    }
    fn reaches(&self, view: &View) -> bool {
        self.0.reaches(view)
    }
    fn set_rings(&mut self, rings: &mut dyn Iterator<Item = LiveView>) {
        self.0.set_rings(rings)
    }
    fn link(&self) -> Link {
        self.0.link()
    }
    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.0.fault()
    }
    fn reset(&mut self, now: Instant) {
        self.0.reset(now)
    }
    fn counters(&self) -> Counters {
        self.0.counters()
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        if !self.1.load(Relaxed) {
            self.0.submit(now, items)
        }
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        if !self.1.load(Relaxed) {
            self.0.poll(now, receiver)
        }
    }
}

/// An initiator and a target on real legs. Their time moves only when the test says.
struct Pair {
    initiator: Initiator,
    target: Target,
    stopped: Vec<Arc<AtomicBool>>,
    clock: Clock,
    domains: [Scratch; 2],
}

impl Pair {
    fn new(legs: &[Leg]) -> Self {
        let (domains, clock) = ([Scratch::new(), Scratch::new()], Clock::manual());
        let options = Options { trusted_network: true, clock: clock.clone(), ..Options::default() };
        let mut target = Target::new(domains[1].clone(), options.clone()).unwrap();
        let stopped: Vec<Arc<AtomicBool>> = legs.iter().map(|_| Arc::default()).collect();
        let connect = |((listen, more), stopped): (&Leg, &Arc<AtomicBool>)| {
            let bound = target.listen(&listen.parse().unwrap()).unwrap().to_string();
            let leg: LegAddress =
                format!("{}?{more}", bound.split('?').next().unwrap()).parse().unwrap();
            (
                bound,
                Box::new(Stoppable(leg.connect(&options).unwrap(), stopped.clone())) as BoxedMedia,
            )
        };
        let mut initiator = Initiator::new(options.clone()).unwrap();
        initiator.add_target_over(legs.iter().zip(&stopped).map(connect).collect()).unwrap();
        let mut pair = Self { initiator, target, stopped, clock, domains };
        pair.connect();
        pair
    }

    fn connect(&mut self) {
        self.until(|pair| {
            pair.clock.advance(Duration::from_micros(200));
            pair.legs().iter().flatten().all(|leg| leg.up) && !pair.legs()[1].is_empty()
        });
    }

    /// At the initiator, and at the target.
    fn legs(&self) -> [Vec<LegStatus>; 2] {
        [self.initiator.status(), self.target.status()]
            .map(|status| status.peers.into_iter().flat_map(|peer| peer.legs).collect())
    }

    #[track_caller]
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        eventually(|| {
            self.initiator
                .progress(Duration::ZERO)
                .and(self.target.progress(Duration::ZERO))
                .unwrap();
            done(self).then_some(())
        });
    }

    fn flow(&mut self, preset: &str) -> FlowWriter {
        let writer = self.domains[0].preset(preset);
        self.initiator.add_flow(self.domains[0].reader(writer.info().id).unwrap());
        writer
    }

    fn offer(&mut self, writer: &FlowWriter) {
        self.initiator.transfer_committed(writer.info().id).unwrap();
    }

    #[track_caller]
    fn send(&mut self, writer: &FlowWriter) {
        self.offer(writer);
        self.until(|pair| {
            // An offer that waits for another leg is looked at again by the clock.
            pair.clock.advance(Duration::from_micros(20));
            pair.initiator.flush(Duration::ZERO).unwrap()
        });
    }

    fn verify(&self, writer: &FlowWriter, index: u64) -> u16 {
        verify_grain(&self.domains[1].reader(writer.info().id).unwrap(), index)
    }
}

/// Says how many bytes of video were copied, at each end.
fn every_kind_of_transfer_arrives(legs: &[Leg]) -> [u64; 2] {
    let (_alone, mut pair) = (ALONE.lock(), Pair::new(legs));
    let [mut video, mut alpha, mut audio, mut data] =
        ["960x540p50", "640x360p50-alpha", "audio64", "data"].map(|preset| pair.flow(preset));
    for index in 100..113 {
        for (writer, slices) in [(&mut video, 540), (&mut data, 4096)] {
            let invalid = index == 105;
            if invalid {
                writer.open_grain(index).unwrap().commit_invalid()
            } else {
                commit(writer, index..index + 1)
            }
            pair.send(writer);
            assert_eq!(pair.verify(writer, index), if invalid { 0 } else { slices });
        }
        for slices in [0..100, 100..360] {
            commit_slices(&mut alpha, index, slices.clone());
            pair.send(&alpha);
            assert_eq!(pair.verify(&alpha, index), slices.end);
        }
        let samples = index * 1700..(index + 1) * 1700;
        commit(&mut audio, samples.clone());
        pair.send(&audio);
        let arrived = pair.domains[1].reader(audio.info().id).unwrap();
        assert!(read_samples(&arrived, samples.clone()) == content(audio.info(), samples));
    }
    assert!(
        pair.legs().iter().flatten().all(|leg| leg.connects == 1 && leg.fault.is_none()),
        "{:?}",
        pair.legs()
    );

    let bytes = [(&video, 1), (&audio, 48)].map(|(writer, count)| content(writer.info(), 0..count));
    let (heap, registrations) = (Region::new(HEAP), fabric::registrations());
    for round in 1..=12 {
        let mut grain = video.open_grain(112 + round).unwrap();
        grain.write(0, &bytes[0]).map(|()| grain.commit()).unwrap();
        audio.write_samples(113 * 1700 + 48 * round, &bytes[1]).unwrap();
        [&video, &audio].into_iter().for_each(|writer| pair.send(writer));
        pair.clock.advance(Duration::from_millis(20));
    }
    assert_eq!((heap.change().allocations, heap.change().reallocations), (0, 0));
    assert!(registrations > 0 || legs.iter().all(|leg| format!("{leg:?}").contains("write=no")));
    assert_eq!(fabric::registrations(), registrations);
    assert!(pair.legs()[1].iter().all(|leg| leg.bytes_copied < 1000), "a payload was staged");
    [pair.initiator.status(), pair.target.status()].map(|status| {
        assert!(status.flows.iter().all(|flow| flow.tally.lost == 0));
        status
            .flows
            .iter()
            .filter(|flow| flow.kind == Some(FlowKind::Video))
            .map(|flow| flow.bytes_copied)
            .sum()
    })
}

fn grains_are_written_in_place_or_else_sent([leg, other]: [Leg; 2]) {
    assert_eq!(every_kind_of_transfer_arrives(&[leg]), [0, 0]);
    let shallow = format!("{}?depth=4", other.0);
    assert_eq!(every_kind_of_transfer_arrives(&[leg, (&shallow, other.1)]), [0, 0]);
    for refused in
        [(&*format!("{}?write=no", leg.0), leg.1), (leg.0, &*format!("{}&write=no", leg.1))]
    {
        let [sender, receiver] = every_kind_of_transfer_arrives(&[refused]);
        assert!(sender == 0 && receiver > 24 * 1_382_400, "{sender} {receiver}");
    }
}

/// The first leg is allowed to write a grain, stalls for two laps of both rings, and then writes it.
fn a_late_write_touches_nothing(legs: [Leg; 2]) {
    let (_alone, mut pair) = (ALONE.lock(), Pair::new(&legs));
    let mut video = pair.flow(VIDEO);
    let (size, stop) = (video.info().unit_size() as u64, pair.stopped.clone());
    commit(&mut video, 100..101);
    pair.send(&video);

    let received = |pair: &Pair, leg: usize| pair.legs()[1][leg].bytes_received;
    let before = [0, 1].map(|leg| received(&pair, leg));
    stop[1].store(true, Relaxed);
    commit(&mut video, 101..102);
    pair.offer(&video);
    stop[0].store(true, Relaxed);
    // Opening the slot for the write ends the grain that had it.
    pair.until(|pair| {
        std::fs::read(pair.domains[1].file(video.info().id, "grains/data.1")).unwrap()[8] == 101
    });
    stop[1].store(false, Relaxed);
    pair.clock.advance(Duration::from_millis(7));
    pair.until(|pair| received(pair, 1) > before[1] + size);
    assert!(pair.legs()[1][0].up && received(&pair, 0) < before[0] + size);
    assert_eq!(
        pair.domains[1].reader(video.info().id).unwrap().head(),
        Some(100),
        "it can still be written"
    );
    pair.clock.advance(Duration::from_millis(13));
    for index in 101..122 {
        commit(&mut video, index + 1..index + 2);
        pair.send(&video);
        assert_eq!(pair.verify(&video, index), 120);
    }

    // Whatever the late write reads now is wrong for any grain of the target.
    video.open_grain(131).unwrap().write(0, &vec![0; size as usize]).unwrap();
    stop[0].store(false, Relaxed);
    pair.until(|pair| pair.legs()[0][0].last_fault.is_some());
    pair.connect();
    assert_eq!((113..123).map(|index| pair.verify(&video, index)).collect::<Vec<_>>(), [120; 10]);
    let [near, far] = pair.legs();
    assert!(far[0].last_fault.as_ref().is_some_and(|fault| fault.contains("revoked")), "{far:?}");
    assert!(near[0].dropped > 0 && near[0].connects == 2 && near[1].connects == 1, "{near:?}");
    assert_eq!(pair.target.status().flows[0].tally, Tally { delivered: 23, invalid: 0, lost: 0 });
}

fn cyphal_arrives_once_from_two_fabrics(ends: [(fabric::Provider, &str, &str); 2]) {
    let _alone = ALONE.lock();
    let [mut sender, mut receiver] = [Some(1), None].map(|id| Node::new(id).unwrap());
    for (provider, near, far) in ends {
        let config = fabric::Config { provider: Some(provider), ..fabric::Config::MESSAGES };
        let listening =
            Fabric::listen(format!("{far}:0").parse().unwrap(), config.clone()).unwrap();
        let dialled =
            Fabric::connect(listening.address().unwrap(), near.parse().ok(), config).unwrap();
        sender
            .add_interface(Protocol::Udp, dialled)
            .and(receiver.add_interface(Protocol::Udp, listening))
            .unwrap();
    }
    let port = Port::Message(7);
    receiver.subscribe(port, Subscription::new(1 << 20)).unwrap();
    let up = |node: &mut Node<Fabric>| {
        (node.wait(Duration::ZERO), node.interfaces().all(|each| each.media.link() != Link::Down)).1
    };
    eventually(|| (up(&mut sender) & up(&mut receiver)).then_some(()));
    let registrations = fabric::registrations();
    for (transfer_id, len) in (0..).zip([8165, 0, 8, 4000, 8164, 300_000]) {
        let bytes: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let envelope = Envelope {
            port,
            priority: Priority::Nominal,
            destination: None,
            transfer_id,
            deadline: media::Instant::NEVER,
        };
        sender.send(Instant::now(), &envelope, &[&bytes]).unwrap();
        let message = eventually(|| (up(&mut sender), up(&mut receiver), receiver.receive(port)).2);
        let in_rx_memory = |part: &[u8]| {
            receiver.interfaces().any(|each| each.media.rx_memory().contains(part.into()))
        };
        assert!(message.metadata.transfer_id == transfer_id && message.payload.bytes().eq(bytes));
        assert!(
            message
                .payload
                .fragments()
                .all(|part| in_rx_memory(part) && part.as_ptr().addr() % 16 == 0)
        );
    }
    eventually(|| {
        (
            up(&mut sender),
            up(&mut receiver),
            receiver.interfaces().all(|each| each.items.bytes_received > 320_000).then_some(()),
        )
            .2
    });
    assert!(receiver.receive(port).is_none() && receiver.drops().duplicate > 0);
    assert_eq!(fabric::registrations(), registrations);
}

#[test]
#[ignore = "needs libfabric"]
fn flows_arrive_on_tcp_and_shm() {
    grains_are_written_in_place_or_else_sent([TCP, TCP]);
    grains_are_written_in_place_or_else_sent([SHM, ("fabric://127.0.0.1:0", "")]);
    assert_eq!(every_kind_of_transfer_arrives(&[("tcp://127.0.0.1:0", ""), TCP, SHM]), [0, 0]);
}

#[test]
#[ignore = "needs libfabric"]
fn a_leg_that_stalls_for_longer_than_the_ring_touches_nothing() {
    [[TCP, TCP], [SHM, TCP], [TCP, ("tcp://127.0.0.1:0", "")]]
        .into_iter()
        .for_each(a_late_write_touches_nothing);
}

#[test]
#[ignore = "needs libfabric"]
fn messages_arrive_and_no_signal_is_taken_over() {
    cyphal_arrives_once_from_two_fabrics(
        [fabric::Provider::Tcp, fabric::Provider::Shm]
            .map(|provider| (provider, "127.0.0.1", "127.0.0.1")),
    );
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let caught = u64::from_str_radix(
        status.lines().find_map(|line| line.strip_prefix("SigCgt:\t")).unwrap(),
        16,
    )
    .unwrap();
    // SIGINT, SIGILL, SIGABRT and SIGTERM.
    assert_eq!([2, 4, 6, 15].map(|signal| caught >> (signal - 1) & 1), [0; 4]);
}

#[test]
#[ignore = "needs libfabric and Soft-RoCE, as in the guest of .ci/run-in-guest"]
fn verbs_carries_flows_and_messages_and_a_late_write_touches_nothing() {
    grains_are_written_in_place_or_else_sent(VERBS);
    a_late_write_touches_nothing(VERBS);
    let provider = fabric::Provider::Verbs;
    cyphal_arrives_once_from_two_fabrics([
        (provider, "192.0.2.1", "192.0.2.2"),
        (provider, "198.51.100.1", "198.51.100.2"),
    ]);
}

#[test]
fn fabric_legs_are_written_as_they_are_read() {
    for text in [
        "fabric://host:1",
        "fabric+verbs://[fd00::1]:5000?via=fd00::2&depth=64&device=mlx5_0&write=no",
    ] {
        assert_eq!(text.parse::<LegAddress>().unwrap().to_string(), text);
    }
    assert_eq!(
        " FABRIC+Shm://a:1/\r\n".parse::<LegAddress>().unwrap().to_string(),
        "fabric+shm://a:1"
    );
    for (text, cause) in [
        ("fabric+psm://a:1", "efa, verbs, tcp or shm"),
        ("fabric://a:1?depth=x", "a number"),
        ("tcp://a:1?depth=4", "only option"),
        ("fabric://a:1?writ=no", "write=no"),
    ] {
        assert!(text.parse::<LegAddress>().unwrap_err().to_string().contains(cause), "{text}");
    }
}
