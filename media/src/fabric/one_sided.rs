//! Bare remote writes with no protocol around them, as MXL Fabrics uses them.
//!
//! Nothing here keeps a late write out: a peer that has the keys writes when it likes.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use twinlane_memory::{Gather, LiveView, Pool, SizeClass};

use super::endpoint::{Depths, Endpoint, Event};
use super::info::Info;
use super::memory::addresses;
use super::neighbours::Neighbour;
use super::operations::{BATCH, Completion, Destination, Parts};
use super::{FabricError, Provider, Query, Remote};
use crate::Instant;

/// An endpoint with no descriptor is polled without a pause for this long after it last had
/// anything, and after that with this pause.
const SPIN: Duration = Duration::from_micros(200);

/// What both ends are made of.
struct Port<T: Send + 'static> {
    endpoint: Neighbour<T>,
    set: Arc<OwnedFd>,
    done: VecDeque<Completion<T>>,
    active_at: Instant,
}

impl<T: Send> Port<T> {
    fn open(info: Info, depth: usize) -> Result<Self, FabricError> {
        let (rules, set) = (info.rules(), Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?));
        if !rules.remote_write {
            return Err(FabricError::Unsuitable(format!(
                "{} has no remote write here",
                info.provider
            )));
        }
        let depths = Depths { tx: depth.min(rules.tx_depth), rx: depth.min(rules.rx_depth) };
        let (endpoint, done) = (
            Neighbour::new(Endpoint::open(info, depths, &set)?),
            VecDeque::with_capacity(3 * depth),
        );
        Ok(Self { endpoint, set, done, active_at: Instant(0) })
    }

    fn next(&mut self) -> Result<Option<Completion<T>>, FabricError> {
        if self.done.is_empty() && self.endpoint.reap(&mut self.done)? {
            self.active_at = Instant::now();
        }
        Ok(self.done.pop_front())
    }

    fn wait(&self, timeout: Duration) {
        if !self.done.is_empty() {
        } else if self.endpoint.prepare_to_wait() {
            // A signal only ends the wait early.
            let _ = rustix::event::poll(
                &mut [PollFd::new(&self.set, PollFlags::IN)],
                Timespec::try_from(timeout).ok().as_ref(),
            );
        } else if !self.endpoint.info.provider.is_connected()
            && Instant::now() - self.active_at > SPIN
        {
            std::thread::sleep(timeout.min(SPIN));
        }
    }
}

/// What has happened at a [`Window`].
#[derive(Debug)]
pub enum Arrival {
    /// A peer has connected, in place of any other.
    Connected,
    /// The peer has written, with this immediate value.
    Written(u32),
    /// The peer is gone, or a write has failed. Another peer can connect.
    Lost(FabricError),
}

/// Memory that one peer at a time can write to.
pub struct Window {
    port: Port<()>,
    /// For receives that immediate values use up.
    scraps: Pool,
    name: Vec<u8>,
    regions: Vec<Remote>,
}

impl Window {
    /// Exposes writable `regions`, with room for `depth` writes that have not been seen.
    pub fn open(
        provider: Provider,
        local: &Query<'_>,
        regions: &[LiveView],
        depth: usize,
    ) -> Result<Self, FabricError> {
        let mut port = Port::open(Info::find(provider, local)?, depth)?;
        let (memory, scraps) =
            (&mut port.endpoint.memory, Pool::in_pages(&[SizeClass { size: 64, count: depth }])?);
        memory.add_pool(&scraps)?;
        memory.add_rings(regions.iter())?;
        let regions = regions
            .iter()
            .map(|region| memory.remote(addresses(region.span())))
            .collect::<Option<_>>();
        let regions =
            regions.ok_or_else(|| FabricError::Unsuitable("a region is not writable".into()))?;
        let name = port.endpoint.listen()?;
        port.endpoint.announce(&name);
        Ok(Self { name, port, scraps, regions })
    }

    /// libfabric's number for the format of the name, and the name by which a peer reaches it.
    pub fn name(&self) -> (u32, &[u8]) {
        (self.port.endpoint.rules.address_format, &self.name)
    }

    /// How a peer writes to each region.
    pub fn regions(&self) -> &[Remote] {
        &self.regions
    }

    /// The next thing that has happened.
    pub fn poll(&mut self) -> Option<Arrival> {
        self.try_next().unwrap_or_else(|error| {
            if self.port.endpoint.info.provider.is_connected() {
                self.port.endpoint.disconnect();
            }
            Some(Arrival::Lost(error))
        })
    }

    /// The immediate values of writes that had landed by the last poll, and are still to be given.
    pub fn unseen(&self) -> impl Iterator<Item = u32> {
        self.port.done.iter().filter_map(|completion| match completion {
            Completion::Written(immediate) => Some(*immediate),
            _ => None,
        })
    }

    /// Waits up to `timeout` for something to happen. It may return early.
    pub fn wait(&self, timeout: Duration) {
        self.port.wait(timeout);
    }

    fn try_next(&mut self) -> Result<Option<Arrival>, FabricError> {
        loop {
            let endpoint = &mut self.port.endpoint;
            while endpoint.rules.immediate_takes_receive
                && endpoint.can_receive()
                && let Ok(scrap) = self.scraps.buffer(8)
                && endpoint.receive(scrap)?
            {}
            // A device goes on writing while nobody polls.
            while matches!(endpoint.info.provider, Provider::Verbs | Provider::Efa)
                && self.port.done.len() + BATCH <= self.port.done.capacity()
                && endpoint.reap(&mut self.port.done)?
            {}
            match self.port.next()? {
                Some(Completion::Written(immediate)) => {
                    return Ok(Some(Arrival::Written(immediate)));
                }
                Some(_) => continue,
                None => {}
            }
            match self.port.endpoint.event(&[])? {
                Some(Event::Accepted) => {}
                Some(Event::Connected) => return Ok(Some(Arrival::Connected)),
                Some(Event::Lost(error)) => return Err(error),
                None => return Ok(None),
            }
        }
    }
}

/// Writes to one peer's [`Window`]. Each write carries a `T`. After an error it is of no more use.
pub struct Writer<T: Send + 'static> {
    port: Port<Option<T>>,
    connected: bool,
    waiting: VecDeque<(Parts, Destination, Option<T>)>,
}

impl<T: Send> Writer<T> {
    /// Starts to connect to the peer called `name`. It can write from `pool` and from `rings`.
    pub fn connect(
        provider: Provider,
        local: &Query<'_>,
        name: &[u8],
        pool: &Pool,
        rings: &[LiveView],
    ) -> Result<Self, FabricError> {
        let mut found = Info::query(provider, local)?.into_iter();
        let info = found.find(|info| !provider.is_connected() || info.source().len() == name.len());
        let mut port = Port::open(info.ok_or_else(|| local.failure(&[provider]))?, 32)?;
        port.endpoint.memory.add_pool(pool)?;
        port.endpoint.memory.add_rings(rings.iter())?;
        port.endpoint.approach(name);
        port.endpoint.connect(name, &[], None)?;
        Ok(Self { port, connected: !provider.is_connected(), waiting: VecDeque::with_capacity(64) })
    }

    /// Whether the peer has accepted. A connectionless endpoint cannot tell, and says yes.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    /// Queues a write, which completes once it has been delivered. One that is larger than the
    /// provider allows is split, and should then have no immediate value.
    pub fn write(&mut self, views: Gather, to: Remote, immediate: Option<u32>, tag: T) {
        let (len, most, mut tag) =
            (views.len(), self.port.endpoint.rules.max_message_size, Some(tag));
        for start in (0..len).step_by(most) {
            let end = len.min(start.saturating_add(most));
            let to = Remote { address: to.address.wrapping_add(start as u64), ..to };
            let destination = Destination::Write {
                to,
                immediate: immediate.filter(|_| end == len),
                confirmed: true,
            };
            let parts = Parts { views: views.slice(start..end), ..Parts::default() };
            self.waiting.push_back((parts, destination, tag.take_if(|_| end == len)));
        }
    }

    /// Posts what is queued, and gives the tag of the next write that has completed.
    pub fn poll(&mut self) -> Result<Option<T>, FabricError> {
        loop {
            while self.connected
                && let mut next @ Some(_) = self.waiting.pop_front()
            {
                if !self.port.endpoint.transmit(&mut next)? {
                    next.into_iter().for_each(|next| self.waiting.push_front(next));
                    break;
                }
                self.port.active_at = Instant::now();
            }
            match self.port.next()? {
                Some(Completion::Sent(Some(tag))) => return Ok(Some(tag)),
                Some(_) => continue,
                None => {}
            }
            match self.port.endpoint.event(&[])? {
                Some(Event::Lost(error)) => return Err(error),
                Some(_) => self.connected = true,
                None => return Ok(None),
            }
        }
    }

    /// Waits up to `timeout` for something to happen. It may return early.
    pub fn wait(&self, timeout: Duration) {
        self.port.wait(timeout);
    }
}
