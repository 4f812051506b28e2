//! A simulated multicast network, with no delay and no limit on its rate.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use twinlane::media::channel::{HEADER, Wire};
use twinlane::media::{Counters, Instant, Limits, Link, Media, Receiver, TxItem};
use twinlane::memory::{Pool, PoolMonitor, Shared, SizeClass, View};

#[derive(Default)]
pub struct Socket {
    /// The chance that a datagram to or from it is lost.
    pub loss: f64,
    /// The kinds of record that it damages as it sends them.
    pub garbles: &'static [u8],
    pub bytes_sent: u64,
    inbox: VecDeque<Shared>,
}

/// The first socket is the source's. It reaches all others, and they reach only it.
#[derive(Clone, Default)]
pub struct Hub(pub Arc<Mutex<Vec<Socket>>>);

pub struct Port {
    hub: Hub,
    number: usize,
    memory: Pool,
    random: fastrand::Rng,
    counters: Counters,
}

impl Hub {
    pub fn port(&self, number: usize, seed: u64) -> Port {
        let mut sockets = self.0.lock().unwrap();
        let count = sockets.len().max(number + 1);
        sockets.resize_with(count, Socket::default);
        sockets[number].inbox.clear();
        let classes = [(64, 1024), (8192, 512), (256 << 10, 12)]
            .map(|(size, count)| SizeClass { size, count });
        let (memory, random) = (Pool::in_pages(&classes).unwrap(), fastrand::Rng::with_seed(seed));
        Port { hub: self.clone(), number, memory, random, counters: Counters::default() }
    }

    pub fn set_loss(&self, member: usize, loss: f64) {
        self.0.lock().unwrap()[member + 1].loss = loss;
    }

    pub fn bytes_sent(&self) -> Vec<u64> {
        self.0.lock().unwrap().iter().map(|socket| socket.bytes_sent).collect()
    }
}

impl Wire for Port {}

impl Media for Port {
    fn limits(&self) -> Limits {
        Limits::of(1472, 1, None)
    }

    fn tx_memory(&self) -> &Pool {
        &self.memory
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.memory.monitor()
    }

    fn reaches(&self, _: &View) -> bool {
        true
    }

    fn link(&self) -> Link {
        Link::Up { epoch: 0 }
    }

    fn submit(&mut self, _: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        for item in items {
            let (mut sockets, mut bytes) = (self.hub.0.lock().unwrap(), vec![0; item.size()]);
            item.copy_frames(&mut bytes);
            let garbles = sockets[self.number].garbles;
            // Whole frames and feedback.
            if matches!(bytes[0], 0 | 12) && garbles.contains(&bytes[HEADER]) {
                let start = self.random.usize(HEADER + 1..bytes.len());
                let value = [0, 0x7f, 0xff, self.random.u8(..)][self.random.usize(..4)];
                bytes[start..].iter_mut().take(self.random.usize(..9)).for_each(|at| *at = value);
            }
            self.counters.accepted += 1;
            self.counters.count_sent(&item);
            sockets[self.number].bytes_sent += bytes.len() as u64;
            let (datagram, own_loss) = (Shared::from_owner(bytes), sockets[self.number].loss);
            for socket in if self.number == 0 { &mut sockets[1..] } else { &mut sockets[..1] } {
                if self.random.f64() >= socket.loss + own_loss && socket.inbox.len() < 2000 {
                    socket.inbox.push_back(datagram.clone());
                }
            }
        }
    }

    fn poll(&mut self, _: Instant, receiver: &mut dyn Receiver) {
        let inbox = std::mem::take(&mut self.hub.0.lock().unwrap()[self.number].inbox);
        inbox.into_iter().for_each(|datagram| receiver.frame(datagram));
    }

    fn reset(&mut self, _: Instant) {}

    fn counters(&self) -> Counters {
        self.counters
    }
}
