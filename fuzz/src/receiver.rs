//! A reassembler with too little memory, and frames from anywhere.

use std::collections::VecDeque;
use std::time::Duration;

use arbitrary::Arbitrary;
use twinlane::lizard::cyphal::{Port, Protocol, Reassembler, Received, Subscription};
use twinlane::media::Instant;
use twinlane::memory::Pool;

use crate::{assert_empty, wire};

pub const NODE: u16 = 1;
pub const PORTS: [Port; 3] = [Port::Message(0), Port::Request(0), Port::Response(0)];

#[derive(Arbitrary, Debug)]
pub struct Script<F> {
    extents: [u8; 3],
    most_partial: u8,
    steps: Vec<Step<F>>,
}

#[derive(Arbitrary, Debug)]
enum Step<F> {
    Frame(u8, F),
    Wait(u8),
    Expire,
    Shed(bool, Option<u8>),
    Subscribe { port: u8, timeout: u8, failover: u8, sources: u8 },
    Unsubscribe(u8),
}

impl<F> Script<F> {
    /// `feed` gets the time, the interface, its memory and the frame.
    pub fn run(self, feed: impl Fn(&mut Reassembler, Instant, u8, &Pool, F) -> Option<Received>) {
        thread_local! {
            static POOLS: [Pool; 4] = [(); 4].map(|()| wire::pool(&[(64, 8), (192, 6), (1024, 3)]));
        }
        POOLS.with(|pools| {
            let ticks = |count: u8| Duration::from_millis(20) * count.into();
            let mut receiver =
                Reassembler::new(Some(NODE), pools[3].clone(), (self.most_partial % 8).into());
            let rules = self.extents.map(|extent| {
                Subscription::new(if extent == u8::MAX { usize::MAX } else { extent.into() })
            });
            for (port, rules) in PORTS.into_iter().zip(rules) {
                receiver.subscribe(port, rules).unwrap();
            }
            let (mut now, mut held) = (Instant(0), VecDeque::new());
            for step in self.steps {
                match step {
                    Step::Frame(interface, frame) => {
                        let (interface, memory) =
                            (interface % 3, &pools[usize::from(interface % 3)]);
                        if let Some(transfer) = feed(&mut receiver, now, interface, memory, frame) {
                            let port =
                                PORTS.iter().position(|port| *port == transfer.metadata.port);
                            assert!(transfer.payload.len() <= rules[port.unwrap()].extent);
                            assert!(transfer.metadata.is_valid() && transfer.timestamp <= now);
                            assert!(transfer.metadata.destination.is_none_or(|node| node == NODE));
                            // A slow reader keeps memory from the receiver.
                            held.push_front(transfer);
                            held.truncate(3);
                        }
                    }
                    Step::Wait(time) => now += ticks(time),
                    Step::Expire => receiver.expire(now),
                    Step::Shed(udp, interface) => {
                        let protocol = if udp { Protocol::Udp } else { Protocol::Can };
                        receiver.shed(protocol, interface.map(|interface| interface % 3));
                    }
                    Step::Subscribe { port, timeout, failover, sources } => {
                        let (port, sources) = (usize::from(port % 3), usize::from(sources % 4));
                        let (timeout, failover) = (ticks(timeout), ticks(failover));
                        let rules = Subscription {
                            timeout,
                            failover: Some(failover),
                            sources,
                            ..rules[port]
                        };
                        let _ = receiver.subscribe(PORTS[port], rules);
                    }
                    Step::Unsubscribe(port) => receiver.unsubscribe(PORTS[usize::from(port % 3)]),
                }
            }
            drop((receiver, held));
            assert_empty(pools);
        });
    }
}

/// A payload that several frames can agree on from one byte of input.
pub fn pattern(len: u8) -> Vec<u8> {
    (0..len).collect()
}
