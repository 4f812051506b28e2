//! The conformance suite on every back end, and what is particular to some.

use std::io::Write;
use std::time::Duration;

use twinlane_media::channel;
use twinlane_media::conformance::Profile;
use twinlane_media::fault::{Control, Faulty};
use twinlane_media::sim::{Cable, Config, Sim};
use twinlane_media::socketcan::{Format, SocketCan};
use twinlane_media::stream::{Listener, Stream};
use twinlane_media::udp::{self, Udp};
use twinlane_media::{Instant, Limits, Link, Media, TxItem, conformance, local, tcp};
use twinlane_memory::{Gather, Shared};

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let attempts = (0..5000)
        .map(|_| attempt().or_else(|| (std::thread::sleep(Duration::from_millis(1)), None).1));
    attempts.flatten().next().expect("timed out")
}

fn accept(dialled: &mut Stream, listener: &Listener) -> Stream {
    wait_for(|| {
        dialled.poll(Instant::now(), &mut drop::<Shared>);
        matches!(dialled.link(), Link::Up { .. }).then(|| listener.accept().unwrap())?
    })
    .0
}

fn tcp_pair() -> (Stream, Stream) {
    let listener = tcp::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut dialled =
        tcp::connect(listener.address().unwrap(), Some([127, 0, 0, 1].into())).unwrap();
    let accepted = accept(&mut dialled, &listener);
    (dialled, accepted)
}

fn sim_pair(config: Config) -> (Sim, Sim) {
    let cable = Cable::new(config);
    (cable.end(), cable.end())
}

#[test]
fn tcp_conforms_in_both_directions() {
    conformance::check(Profile::STREAM, tcp_pair);
    conformance::check(Profile::STREAM, || {
        let (dialled, accepted) = tcp_pair();
        (accepted, dialled)
    });
}

#[test]
fn local_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("leg");
    conformance::check(Profile::STREAM, || {
        let mut dialled = local::connect(&path).unwrap();
        let accepted = accept(&mut dialled, &local::listen(&path).unwrap());
        (dialled, accepted)
    });
}

#[test]
fn sim_conforms_as_a_stream_and_as_a_nic_with_registered_memory() {
    conformance::check(Profile::STREAM, || sim_pair(Config::default()));
    let limits = Limits::of(1472, 1, None);
    conformance::check(Profile::STREAM, || {
        sim_pair(Config { limits, own_memory_only: true, ..Config::default() })
    });
}

#[test]
fn the_fault_wrapper_conforms() {
    conformance::check(Profile::STREAM, || {
        let (a, b) = tcp_pair();
        (Faulty::new(a, Control::default(), 0), Faulty::new(b, Control::default(), 0))
    });
}

#[test]
fn the_fault_wrapper_loses_delays_reorders_and_cuts() {
    let (a, mut b) = sim_pair(Config::default());
    let control = Control::default();
    let mut a = Faulty::new(a, control.clone(), 7);
    let mut now = Instant(0);
    let mut exchange = || {
        let (memory, start) = (a.tx_memory().clone(), now);
        let item =
            |n: u16| TxItem::new(memory.copy_of(&n.to_le_bytes()).unwrap(), 2, Gather::new());
        a.submit(now, &mut (0..1000).map(item));
        let mut arrivals = Vec::new();
        for _ in 0..100 {
            now += Duration::from_millis(1);
            a.poll(now, &mut drop::<Shared>);
            b.poll(now, &mut |frame: Shared| {
                arrivals.push((u16::from_le_bytes([frame[0], frame[1]]), now - start))
            });
        }
        assert_eq!((a.counters().in_flight(), memory.statistics().in_use), (0, 0));
        arrivals
    };

    control.faults().loss = 0.25;
    let arrived = exchange().len();
    assert!((700..800).contains(&arrived) && control.faults().lost == 1000 - arrived as u64);

    let mut faults = control.faults();
    (faults.loss, faults.delay, faults.jitter) =
        (0.0, Duration::from_millis(30), Duration::from_millis(10));
    drop(faults);
    let arrivals = exchange();
    assert!(arrivals.len() == 1000 && !arrivals.is_sorted());
    assert!(arrivals.iter().all(|(_, after)| (30..=42).contains(&after.as_millis())));

    control.faults().cut = true;
    assert_eq!(exchange(), []);
}

#[test]
fn a_dialled_stream_waits_for_its_peer_and_reconnects_in_a_new_epoch() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("leg");
    let mut dialled = local::connect(&path).unwrap();
    dialled.poll(Instant::now(), &mut drop::<Shared>);
    assert!(dialled.fault().unwrap().to_string().starts_with("cannot connect: No such file"));

    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let listener = local::listen(&path).expect("a stale socket is replaced");
    drop(accept(&mut dialled, &listener));
    let first = dialled.link();
    let _second = accept(&mut dialled, &listener);
    assert!(matches!(dialled.link(), Link::Up { .. }) && dialled.link() != first);
    assert!(local::listen(&path).is_err(), "a live socket is not replaced");
}

#[test]
fn garbage_closes_an_accepted_stream() {
    let head = |frames: u32, placed: u32, flags: u32| {
        [&b"twl1"[..], &frames.to_le_bytes(), &placed.to_le_bytes(), &flags.to_le_bytes(), &[0; 8]]
            .concat()
    };
    let cases = [
        b"GET /\n".to_vec(),
        head(u32::MAX, 0, 0),
        head(5, u32::MAX, 0),
        [head(5, 0, 0), vec![2, 0, 0, 0, 9]].concat(),
        [head(5, 1, 1), vec![1, 0, 0, 0, 9]].concat(),
    ];
    let listener = tcp::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    for garbage in cases {
        let mut peer = std::net::TcpStream::connect(listener.address().unwrap()).unwrap();
        peer.write_all(&garbage).unwrap();
        let (mut stream, _) = wait_for(|| listener.accept().unwrap());
        wait_for(|| {
            stream.poll(Instant::now(), &mut |_: Shared| panic!("garbage became a frame"));
            (stream.link() == Link::Closed).then_some(())
        });
        assert_eq!(
            stream.fault().unwrap().to_string(),
            "the peer does not speak twinlane's protocol"
        );
    }
}

#[test]
fn udp_conforms_with_and_without_offload_and_between_unequal_frame_sizes() {
    for (offload, frames) in
        [(true, [1432; 2]), (false, [1432; 2]), (true, [9000, 508]), (true, [100, 1432])]
    {
        conformance::check(Profile::DATAGRAM, || {
            let any = udp::Config::unicast("127.0.0.1:0".parse().unwrap(), None);
            let [mut a, b] =
                frames.map(|frame| Udp::open(udp::Config { frame, offload, ..any }).unwrap());
            a.set_peer(b.address().unwrap());
            (a, b)
        });
    }
}

#[test]
fn a_udp_channel_conforms_and_its_credits_hold_the_sender_up() {
    for mtu in [1280, 1500, 9000] {
        conformance::check(Profile::STREAM, || {
            let settings = channel::udp::Settings { mtu: Some(mtu), ..Default::default() };
            let mut listener =
                channel::udp::Listener::bind("127.0.0.1:0".parse().unwrap(), &settings).unwrap();
            let address = listener.address().unwrap().to_string().parse().unwrap();
            let mut dialled = channel::udp::connect(address, None, &settings).unwrap();
            let (accepted, _) = wait_for(|| {
                dialled.poll(Instant::now(), &mut drop::<Shared>);
                listener.accept(Instant::now()).unwrap()
            });
            (dialled, accepted)
        });
    }
}

#[test]
#[ignore = "needs vcan0, as in the guest of .ci/run-in-guest"]
fn socketcan_conforms_and_filters() {
    for format in [Format::Classic, Format::Fd] {
        let open = || SocketCan::open("vcan0", format).expect("there must be an interface vcan0");
        conformance::check(Profile::CAN, || (open(), open()));

        let (mut a, mut b, mut ids) = (open(), open(), Vec::new());
        b.set_filters(&mut [twinlane_media::Filter { id: 0x100, mask: 0xf00 }].into_iter())
            .unwrap();
        let memory = a.tx_memory().clone();
        let item =
            |id: u32| TxItem::new(memory.copy_of(&id.to_le_bytes()).unwrap(), 4, Gather::new());
        a.submit(Instant::now(), &mut [0x200, 0x1000_0142].map(item).into_iter());
        wait_for(|| {
            b.poll(Instant::now(), &mut |frame: Shared| ids.push(frame.to_vec()));
            (!ids.is_empty()).then_some(())
        });
        assert_eq!(ids, [[0x42, 1, 0, 0x10]]);
    }
}
