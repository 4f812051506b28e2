//! A media whose frames the test takes out and puts in by hand.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use twinlane::media::{
    Counters, Filter, FilterError, Frames, Instant, Limits, Link, Media, Receiver, TxItem,
};
use twinlane::memory::{Pool, PoolLayout, PoolMonitor, Region, SizeClass, View};
use twinlane::message::{Config, Node, Protocol};

#[derive(Default)]
pub struct State {
    /// Each frame's destination and bytes.
    pub sent: Vec<(u32, Vec<u8>)>,
    pub arriving: VecDeque<Vec<u8>>,
    pub filters: Vec<Filter>,
    /// How many more items it takes, if not all.
    pub room: Option<usize>,
    pub down: bool,
    /// Where the payloads that it was given are.
    pub payloads: Vec<usize>,
    counters: Counters,
}

/// Clones are the same media.
#[derive(Clone)]
pub struct Wire {
    pub state: Rc<RefCell<State>>,
    pub limits: Limits,
    pub tx: Pool,
    pub rx: Pool,
    pub own_memory_only: bool,
}

pub type WireNode = Node<Wire, 4, 32>;

pub fn pool(classes: &[(usize, usize)]) -> Pool {
    let classes: Vec<_> = classes.iter().map(|&(size, count)| SizeClass { size, count }).collect();
    let layout = PoolLayout::new(&classes);
    Pool::new(layout, Region::pages(layout.region_bytes()).unwrap()).unwrap()
}

pub fn roomy_pool() -> Pool {
    pool(&[(128, 8192), (2048, 1024), (66 << 10, 64), (4 << 20, 8)])
}

pub fn node(id: Option<u16>, wires: &[(Protocol, &Wire)]) -> WireNode {
    let mut node = Node::with_state(Config::new(id), roomy_pool()).unwrap();
    wires
        .iter()
        .for_each(|(protocol, wire)| _ = node.add_interface(*protocol, (*wire).clone()).unwrap());
    node
}

impl Wire {
    /// The MTU is the bytes after the header for UDP, and the data bytes for CAN.
    pub fn new(protocol: Protocol, mtu: usize, run: usize) -> Self {
        let limits = Limits::of(mtu + if protocol == Protocol::Udp { 24 } else { 4 }, run, None);
        Self {
            state: Rc::default(),
            limits,
            tx: roomy_pool(),
            rx: roomy_pool(),
            own_memory_only: false,
        }
    }

    pub fn take(&self) -> Vec<Vec<u8>> {
        self.state.borrow_mut().sent.drain(..).map(|(_, frame)| frame).collect()
    }

    pub fn put(&self, frames: impl IntoIterator<Item = Vec<u8>>) {
        self.state.borrow_mut().arriving.extend(frames);
    }
}

impl Media for Wire {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn tx_memory(&self) -> &Pool {
        &self.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.rx.monitor()
    }

    fn reaches(&self, view: &View) -> bool {
        !self.own_memory_only || self.tx.contains(view.span())
    }

    fn link(&self) -> Link {
        if self.state.borrow().down { Link::Down } else { Link::Up { epoch: 0 } }
    }

    fn set_filters(
        &mut self,
        filters: &mut dyn Iterator<Item = Filter>,
    ) -> Result<(), FilterError> {
        self.state.borrow_mut().filters = filters.collect();
        Ok(())
    }

    fn submit(&mut self, _: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        let state = &mut *self.state.borrow_mut();
        for item in items.take(state.room.unwrap_or(usize::MAX)) {
            assert!(self.limits.allow(&item) && self.tx.contains(item.header().into()));
            assert!(item.payload().views().iter().all(|view| self.reaches(view)));
            for frame in 0..item.frames() {
                let mut bytes = vec![0; item.frame_size(frame)];
                item.copy_frame(frame, &mut bytes);
                state.sent.push((item.route.destination, bytes));
            }
            state
                .payloads
                .extend(item.payload().views().iter().map(|view| view.span().as_ptr().addr()));
            state.room = state.room.map(|room| room - 1);
            state.counters.accepted += 1;
            state.counters.count_sent(&item);
        }
    }

    fn injects(&self) -> bool {
        !self.state.borrow().down
    }

    fn inject(&mut self, frames: Frames<'_>) -> bool {
        let (state, each) = (&mut *self.state.borrow_mut(), frames.bytes.chunks(frames.size));
        assert!(
            each.len() <= self.limits.run
                && each.clone().all(|frame| frame.len() <= self.limits.frame)
        );
        if state.room == Some(0) {
            return false;
        }
        state.sent.extend(each.map(|frame| (frames.route.destination, frame.to_vec())));
        state.room = state.room.map(|room| room - 1);
        state.counters.count_injected(frames);
        true
    }

    fn poll(&mut self, _: Instant, receiver: &mut dyn Receiver) {
        self.state
            .borrow_mut()
            .arriving
            .drain(..)
            .for_each(|frame| receiver.borrowed_frame(&frame, &self.rx));
    }

    fn reset(&mut self, _: Instant) {}

    fn counters(&self) -> Counters {
        self.state.borrow().counters
    }
}
