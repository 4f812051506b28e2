//! The copy budget, and the heap in steady state, on real sockets.

mod common;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::*;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use twinlane::media::TxItem;
use twinlane::media::fault::{Control, Faulty};
use twinlane::memory::View;
use twinlane::replicate::*;
use twinlane::ring::{Essence, FlowKind};

#[global_allocator]
static HEAP: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;
/// The heap is counted for the whole process.
static ALONE: Mutex<()> = Mutex::new(());

/// Every kind of flow, to two targets on two tcp legs each one on a local leg, and one on a udp leg.
struct Plant {
    writers: Vec<(twinlane::ring::FlowWriter, Vec<u8>)>,
    initiator: Initiator,
    targets: Vec<Target>,
    /// Bytes that the media were given as views of a ring.
    viewed: Arc<AtomicUsize>,
    rounds: u64,
    _domains: Vec<Scratch>,
}

impl Plant {
    fn new() -> Self {
        let domains: Vec<_> = (0..5).map(|_| Scratch::roomy()).collect();
        let (mut initiator, viewed) =
            (Initiator::new(Options::default()).unwrap(), Arc::<AtomicUsize>::default());
        let (spy, counter) = (Control::default(), viewed.clone());
        spy.faults().lose_if = Some(Box::new(move |item: &TxItem| {
            let live = item
                .payload()
                .views()
                .iter()
                .filter(|view| matches!(view, View::Live(live) if live.file().is_some()));
            counter.fetch_add(live.map(|view| view.span().len()).sum(), Ordering::Relaxed);
            false
        }));
        let tcp = "tcp://127.0.0.1:0,tcp://127.0.0.1:0".to_owned();
        let legs = [
            tcp.clone(),
            tcp,
            format!("local://{}/leg", domains[3].text()),
            "udp://127.0.0.1:0?mtu=1500".into(),
        ];
        let targets = domains[1..].iter().zip(legs).map(|(domain, legs)| {
            let mut target = Target::new((**domain).clone(), Options::default()).unwrap();
            let connect = |leg: LegAddress| {
                let stream = target.listen(&leg).unwrap().connect(&Options::default()).unwrap();
                (String::new(), Box::new(Faulty::new(stream, spy.clone(), 0)) as BoxedMedia)
            };
            initiator
                .add_target_over(
                    legs.parse::<TargetInfo>().unwrap().legs.into_iter().map(connect).collect(),
                )
                .unwrap();
            target
        });
        let targets = targets.collect();
        let writers = ALL_KINDS.map(|preset| {
            let writer = domains[0].preset(preset);
            initiator.add_flow(domains[0].reader(writer.info().id).unwrap());
            let bytes = content(
                writer.info(),
                0..if writer.info().kind == FlowKind::Audio { 480 } else { 1 },
            );
            (writer, bytes)
        });
        let mut plant = Self {
            writers: writers.into(),
            initiator,
            targets,
            viewed,
            rounds: 0,
            _domains: domains,
        };
        // Until every leg is up and every flow accepted, so that all legs are in step.
        let ready =
            |status: Status| status.peers.iter().flat_map(|peer| &peer.legs).all(|leg| leg.up);
        while plant.rounds < 200 || !ready(plant.initiator.status()) {
            plant.round();
        }
        plant
    }

    fn round(&mut self) {
        self.rounds += 1;
        for (writer, bytes) in &mut self.writers {
            if let Essence::Samples(_) = writer.info().essence {
                writer.write_samples(self.rounds * 480, bytes).unwrap();
            } else {
                let mut grain = writer.open_grain(self.rounds).unwrap();
                grain.write(0, bytes).unwrap();
                grain.commit();
            }
            self.initiator.transfer_committed(writer.info().id).unwrap();
        }
        eventually(|| {
            self.targets
                .iter_mut()
                .for_each(|target| while target.read(Duration::ZERO).unwrap().is_some() {});
            self.initiator.flush(Duration::ZERO).unwrap().then_some(())
        });
    }
}

#[test]
fn video_is_never_copied_and_small_payloads_once_for_all_legs() {
    let (_alone, mut plant) = (ALONE.lock(), Plant::new());
    let (before, viewed) = (plant.initiator.status(), plant.viewed.load(Ordering::Relaxed));
    (0..50).for_each(|_| plant.round());

    let mut video_bytes = 0;
    for (before, after) in before.flows.iter().zip(plant.initiator.status().flows) {
        let (bytes, video) = (after.bytes - before.bytes, after.kind == Some(FlowKind::Video));
        assert!(bytes > 0);
        assert_eq!(
            after.bytes_copied - before.bytes_copied,
            // Audio is laid out anew for the packets of the udp leg.
            if video { 0 } else { bytes * (1 + u64::from(after.kind == Some(FlowKind::Audio))) },
            "{}",
            after.label
        );
        video_bytes += if video { bytes as usize / plant.targets.len() } else { 0 };
    }
    assert_eq!(
        plant.viewed.load(Ordering::Relaxed) - viewed,
        6 * video_bytes,
        "each leg sends the ring itself"
    );

    for (number, status) in plant.targets.iter().map(Target::status).enumerate() {
        let (video, small): (Vec<_>, Vec<_>) =
            status.flows.iter().partition(|flow| flow.kind == Some(FlowKind::Video));
        if number == 3 {
            // From datagrams, everything is copied once.
            assert!(status.flows.iter().all(|flow| flow.bytes_copied == flow.bytes));
            continue;
        }
        assert!(
            video.iter().all(|flow| flow.bytes_copied == 0)
                && small.iter().all(|flow| flow.bytes_copied == flow.bytes)
        );
        // On one host, the only copy is the one from ring to ring.
        let by_media: u64 = status.peers[0].legs.iter().map(|leg| leg.bytes_copied).sum();
        assert_eq!(
            by_media,
            if number == 2 { video.iter().map(|flow| flow.bytes).sum() } else { 0 }
        );
    }
}

#[test]
fn nothing_is_allocated_in_steady_state() {
    let (_alone, mut plant) = (ALONE.lock(), Plant::new());
    let (region, started) = (Region::new(HEAP), Instant::now());
    // Long enough for every timer to have fired.
    while started.elapsed() < Duration::from_millis(700) {
        plant.round();
    }
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
    assert!(plant.initiator.status().flows.iter().all(|flow| flow.tally.lost == 0));
}

#[test]
fn nor_does_following_a_domain_allocate() {
    let _alone = ALONE.lock();
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let (mut writer, mut target) =
        (here.preset(VIDEO), Target::new(there.clone(), Options::default()).unwrap());
    let mut initiator = Initiator::new(Options::default()).unwrap();
    target.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    initiator.add_target(&target.info()).unwrap();
    let (mut mirror, mut index) = (Mirror::new(here.clone(), initiator).unwrap(), 0);
    let mut allocations = || {
        let (region, started) = (Region::new(HEAP), Instant::now());
        while started.elapsed() < Duration::from_millis(700) {
            index += 1;
            writer.open_grain(index).unwrap().commit();
            eventually(|| {
                mirror.progress(Duration::ZERO).and(target.read(Duration::ZERO)).unwrap()
            });
        }
        region.change().allocations + region.change().reallocations
    };
    assert!(allocations() > 0, "starting up allocates, or nothing is being counted");
    assert_eq!(allocations(), 0);
}

#[test]
fn messages_allocate_nothing_however_they_are_sent_and_arrive_with_no_copy() {
    use twinlane::media::{self, Media, udp};
    use twinlane::message::*;

    let _alone = ALONE.lock();
    let [mut sender, mut receiver] = [Some(1), None].map(|id| Node::new(id).unwrap());
    for _ in 0..2 {
        let any = "127.0.0.1:0".parse().unwrap();
        let far = udp::Udp::open(udp::Config::unicast(any, None)).unwrap();
        sender
            .add_interface(
                Protocol::Udp,
                udp::Udp::open(udp::Config::unicast(any, far.address().ok())).unwrap(),
            )
            .unwrap();
        receiver.add_interface(Protocol::Udp, far).unwrap();
    }
    let (port, bytes) = (Port::Message(1), twinlane::memory::Shared::from_owner(vec![7; 100_000]));
    receiver.subscribe(port, Subscription::new(bytes.len())).unwrap();
    // For the test harness to finish with the test before.
    std::thread::sleep(Duration::from_millis(200));

    let region = Region::new(HEAP);
    for (transfer_id, len) in (0..90).zip([8, 1400, 5000, 100_000].into_iter().cycle()) {
        let envelope = Envelope {
            port,
            priority: Priority::Nominal,
            destination: None,
            transfer_id,
            deadline: media::Instant::NEVER,
        };
        match transfer_id % 3 {
            0 => sender.queue(&envelope, &[&bytes[..len]]),
            1 => sender.queue_views(&envelope, sender.loan(len).unwrap()),
            _ => sender.queue_views(&envelope, bytes.slice(0..len)),
        }
        .unwrap();
        let transfer = eventually(|| {
            (sender.wait(Duration::ZERO), receiver.wait(Duration::ZERO), receiver.receive(port)).2
        });
        let in_rx_memory = |fragment: &[u8]| {
            receiver.interfaces().any(|each| each.media.rx_memory().contains(fragment.into()))
        };
        assert!(
            transfer.payload.len() == len
                && transfer.payload.fragments().all(|fragment| in_rx_memory(fragment))
        );
    }
    assert_eq!((region.change().allocations, region.change().reallocations), (0, 0));
    assert_eq!(
        sender.interfaces().map(|each| each.transfers.copies).sum::<u64>(),
        22 + 2 * (8 + 1),
        "the borrowed ones, with the smallest and a heartbeat once for each interface"
    );
    assert!(receiver.interfaces().all(|each| each.items.bytes_copied == 0));
}
