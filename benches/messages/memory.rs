//! A node on media that cost next to nothing.

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;
use std::time::Duration;

use twinlane::media::{Counters, Frames, Instant, Limits, Link, Media, Receiver, TxItem};
use twinlane::memory::{Pool, PoolMonitor, SizeClass, View, copy_short};
use twinlane::message::{Envelope, Node, Port, Priority, Protocol, Subscription};

use crate::{Bus, Case};

pub const SUBJECT: u16 = 100;
/// As long as each replay of a recording waits, so that its transfer-IDs are new again.
pub const PAUSE: Duration = Duration::from_secs(3);

/// The frames of transfers with consecutive IDs.
pub type Recording = Rc<[Vec<Vec<u8>>]>;

/// Walks each item as a NIC's descriptors would, copies injected and CAN frames to a mailbox, and
/// at each poll receives one recorded transfer, by a copy.
pub struct Nic {
    bus: Bus,
    limits: Limits,
    mailbox: [u8; 1432],
    memory: Pool,
    tape: Option<Rc<RefCell<Vec<Vec<u8>>>>>,
    replay: Recording,
    next: usize,
}

impl Media for Nic {
    fn limits(&self) -> Limits {
        self.limits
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
        while let Some(item) = &items.next() {
            for frame in 0..item.frames() {
                if let Some(tape) = &self.tape {
                    let mut bytes = vec![0; item.frame_size(frame)];
                    item.copy_frame(frame, &mut bytes);
                    tape.borrow_mut().push(bytes);
                } else if self.bus == Bus::Udp {
                    item.frame_spans(frame, |span| _ = black_box(span));
                } else {
                    item.copy_frame(frame, &mut self.mailbox);
                    black_box(&self.mailbox);
                }
            }
        }
    }

    fn injects(&self) -> bool {
        self.tape.is_none()
    }

    #[inline(always)]
    fn inject(&mut self, frames: Frames<'_>) -> bool {
        for frame in frames.bytes.chunks(frames.size) {
            copy_short(&mut self.mailbox[..frame.len()], frame);
            black_box(&self.mailbox);
        }
        true
    }

    fn poll(&mut self, _: Instant, receiver: &mut dyn Receiver) {
        for frame in &self.replay[self.next] {
            receiver.borrowed_frame(frame, &self.memory);
        }
        self.next = if self.next + 1 < self.replay.len() { self.next + 1 } else { 0 };
    }

    fn reset(&mut self, _: Instant) {}

    fn counters(&self) -> Counters {
        Counters::default()
    }
}

pub fn node(
    id: Option<u16>,
    bus: Bus,
    interfaces: usize,
    tape: Option<Rc<RefCell<Vec<Vec<u8>>>>>,
    replay: &Recording,
) -> Node<Nic> {
    let mut node = Node::new(id).unwrap();
    for _ in 0..interfaces {
        let classes = [(128, 64), (2048, 1024), (128 << 10, 4), (2 << 20, 4)]
            .map(|(size, count)| SizeClass { size, count });
        let (frame, run) = [(1432, 45), (4 + 8, 32), (4 + 64, 32)][bus as usize];
        let nic = Nic {
            bus,
            limits: Limits::of(frame, run, None),
            mailbox: [0; 1432],
            memory: Pool::in_pages(&classes).unwrap(),
            tape: tape.clone(),
            replay: replay.clone(),
            next: 0,
        };
        node.add_interface(if bus == Bus::Udp { Protocol::Udp } else { Protocol::Can }, nic)
            .unwrap();
    }
    node
}

pub fn envelope(transfer_id: u64) -> Envelope {
    Envelope {
        port: Port::Message(SUBJECT),
        priority: Priority::Nominal,
        destination: None,
        transfer_id,
        deadline: Instant::NEVER,
    }
}

/// By the queue, as each transfer of a burst goes.
fn queuer(mut node: Node<Nic>, payload: &[u8]) -> Case {
    let (payload, mut transfer_id) = (payload.to_vec(), 0);
    Box::new(move || {
        let queued = node.queue(&envelope(transfer_id), &[black_box(&payload)]);
        node.flush(Instant(0));
        transfer_id += 1;
        queued.is_ok()
    })
}

pub fn record(bus: Bus, payload: &[u8]) -> Recording {
    let tape = Rc::<RefCell<_>>::default();
    let mut send = queuer(node(Some(9), bus, 1, Some(tape.clone()), &Rc::default()), payload);
    (0..if payload.len() > 5000 { 2 } else { 32 }).map(|_| (send(), tape.take()).1).collect()
}

pub fn queue(bus: Bus, interfaces: usize, payload: &[u8]) -> Case {
    queuer(node(Some(9), bus, interfaces, None, &Rc::default()), payload)
}

pub fn send(bus: Bus, interfaces: usize, payload: &[u8]) -> Case {
    let mut node = node(Some(9), bus, interfaces, None, &Rc::default());
    let (payload, mut transfer_id) = (payload.to_vec(), 0);
    Box::new(move || {
        transfer_id += 1;
        node.send(Instant(0), &envelope(transfer_id), &[black_box(&payload)]).is_ok()
    })
}

pub fn receive(bus: Bus, interfaces: usize, size: usize, recording: &Recording) -> Case {
    let (mut node, mut now, mut left, length) =
        (node(None, bus, interfaces, None, recording), Instant(0), 0, recording.len());

    node.subscribe(Port::Message(SUBJECT), Subscription::new(size)).unwrap();
    Box::new(move || {
        if left == 0 {
            (now, left) = (now + PAUSE, length);
        }
        left -= 1;
        let mut delivered = 0;
        node.poll_with(now, |transfer| delivered += black_box(&transfer).payload.len());
        delivered == size
    })
}
