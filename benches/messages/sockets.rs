//! Through loopback sockets. One thread sends a burst and then receives it, so the time is that of
//! both ends, and only what is delivered counts.

use std::net::UdpSocket;

use twinlane::media::Instant;
use twinlane::media::udp::{Config, Udp};
use twinlane::message::{Node, Port, Protocol, Subscription};

use crate::memory::{SUBJECT, envelope};
use crate::{Case, SIZES, race, text};

/// As many as a node's queue takes at the nominal priority.
const BURST: usize = 96;

pub fn report() {
    println!(
        "\n| Bytes | Burst | ns each | Two interfaces | A call for each datagram | Times faster |\n|---|---|---|---|---|---|"
    );
    let bursts = SIZES.map(|size| (size, ((64 << 10) / size).clamp(1, BURST)));
    for (size, burst) in [(64, 1)].into_iter().chain(bursts) {
        let times = race(&mut [nodes(1, size, burst), nodes(2, size, burst), plain(size, burst)]);
        let each = times.iter().map(|time| text(time.map(|time| time / burst as f64), 0));
        let ratio = times[2].zip(times[0]).map_or(f64::NAN, |(plain, ours)| plain / ours);
        println!("| {size} | {burst} | {} | {ratio:.1} |", each.collect::<Vec<_>>().join(" | "));
    }
}

fn nodes(interfaces: usize, size: usize, burst: usize) -> Case {
    let [mut sender, mut receiver] = [Some(9), None].map(|id| Node::new(id).unwrap());
    for _ in 0..interfaces {
        let any = "127.0.0.1:0".parse().unwrap();
        let far = Udp::open(Config::unicast(any, None)).unwrap();
        sender
            .add_interface(
                Protocol::Udp,
                Udp::open(Config::unicast(any, far.address().ok())).unwrap(),
            )
            .unwrap();
        receiver.add_interface(Protocol::Udp, far).unwrap();
    }
    receiver.subscribe(Port::Message(SUBJECT), Subscription::new(size)).unwrap();
    let (payload, mut transfer_id) = (vec![7; size], 0);
    Box::new(move || {
        for _ in 0..burst {
            transfer_id += 1;
            let (envelope, fragments) = (envelope(transfer_id), &[&payload[..]]);
            if burst == 1 {
                sender.send(Instant(0), &envelope, fragments)
            } else {
                sender.queue(&envelope, fragments)
            }
            .unwrap();
        }
        sender.flush(Instant(0));
        let mut delivered = 0;
        (0..1000).any(|_| {
            receiver.poll_with(Instant(0), |transfer| delivered += transfer.payload.len());
            delivered == size * burst
        })
    })
}

/// Datagrams of the same sizes, with no protocol at all.
fn plain(size: usize, burst: usize) -> Case {
    let [sender, receiver] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    receiver.set_nonblocking(true).unwrap();
    let (to, body, mut datagram) = (receiver.local_addr().unwrap(), vec![7u8; size + 4], [0; 1432]);
    let sizes: Vec<_> =
        (0..burst).flat_map(|_| body.chunks(1408).map(|chunk| 24 + chunk.len())).collect();
    Box::new(move || {
        sizes.chunks(64).all(|sizes| {
            sizes.iter().all(|size| sender.send_to(&datagram[..*size], to).is_ok())
                && sizes.iter().all(|_| receiver.recv(&mut datagram).is_ok())
        })
    })
}
