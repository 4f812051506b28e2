//! Agreeing on a provider and its terms over the side channel, and opening the connection.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use twinlane_memory::{LiveView, Pool, SizeClass};

use super::connection::Connection;
use super::endpoint::{Depths, Endpoint, Event};
use super::gate::Gate;
use super::inbound::{GRANTS, Inbound, STAGING};
use super::info::{Info, Query, socket_address};
use super::library::version_text;
use super::memory::blame_limit;
use super::neighbours::{Neighbour, alias};
use super::outbound::{ENVELOPE, Outbound, Purpose};
use super::turns::Turns;
use super::wire::{self, Side, Terms};
use super::{Config, FabricError, Provider, random};
use crate::Limits;

/// Fewer receives than this could all be spent on returning credits.
pub const LEAST_DEPTH: usize = 4;
const PLACEMENT: usize = 8 << 20;

/// What an instance has for all its connections.
pub struct Resources {
    pub config: Config,
    pub limits: Limits,
    pub tx: Pool,
    pub rx: Pool,
    envelopes: Pool,
    staging: LiveView,
    pub set: Arc<OwnedFd>,
    pub gate: Arc<Gate>,
}

impl Resources {
    pub fn new(config: Config) -> Result<Self, FabricError> {
        let (message, class) =
            (config.frame + wire::OVERHEAD, |(size, count)| SizeClass { size, count });
        let receives = (2 * (config.depth + GRANTS)).max((4 << 20) / message);
        let envelopes = [(ENVELOPE.min(message), config.depth + GRANTS), (message, 2)];
        let tx = [
            (64, 1024),
            (4096 + 128, 256),
            (16 << 10, 2 * config.depth + 16),
            (32 << 10, 16),
            (260 << 10, 8),
            (config.largest_copy, 2),
        ];
        let mut tx = tx.map(class);
        tx.sort_by_key(|class| class.size);
        Ok(Self {
            limits: Limits::of(config.frame, 1, config.remote_write.then_some(PLACEMENT)),
            tx: Pool::in_pages(&tx)?,
            rx: Pool::in_pages(&[class((message, receives))])?,
            envelopes: Pool::in_pages(&envelopes.map(class))?,
            staging: LiveView::scratch(STAGING)?,
            set: Arc::new(rustix::event::epoll::create(
                rustix::event::epoll::CreateFlags::CLOEXEC,
            )?),
            gate: Arc::default(),
            config,
        })
    }

    /// Opens an endpoint with its memory registered.
    fn open(&self, info: Info) -> Result<(Neighbour<Purpose>, Terms), FabricError> {
        let (rules, provider, message_size) =
            (info.rules(), info.provider, self.config.frame + wire::OVERHEAD);
        // Each granted write may use up a receive too.
        let depth = self.config.depth.min(rules.rx_depth.saturating_sub(GRANTS));
        if depth < LEAST_DEPTH || rules.max_message_size < message_size {
            let (most, size) = (rules.rx_depth, rules.max_message_size);
            return Err(FabricError::Unsuitable(format!(
                "{provider} receives at most {most} messages of {size} bytes, which is too little"
            )));
        }
        let depths = Depths { tx: (depth + GRANTS).min(rules.tx_depth), rx: depth + GRANTS };
        let writes = self.config.remote_write && rules.remote_write;
        let terms = Terms {
            provider,
            max_write: if writes {
                rules.max_message_size.min(self.config.max_write).min(PLACEMENT) as u32
            } else {
                0
            },
            depth: depth as u32,
            message_size: message_size as u32,
            library: info.library.version,
            token: random()? | 1,
            name: Vec::new(),
        };
        let pools = [&self.tx, &self.rx, &self.envelopes];
        let open = || {
            let mut endpoint = Endpoint::open(info, depths, &self.set)?;
            pools.iter().try_for_each(|pool| endpoint.memory.add_pool(pool))?;
            writes.then(|| endpoint.memory.add_rings([&self.staging].into_iter())).transpose()?;
            Ok(endpoint)
        };
        let bytes =
            pools.iter().map(|pool| pool.span().len()).sum::<usize>() + self.staging.span().len();
        let endpoint = open().map_err(|error| {
            if rules.local_registration { blame_limit(error, bytes as u64) } else { error }
        })?;
        Ok((Neighbour::new(endpoint), terms))
    }

    fn post_receives(&self, endpoint: &mut Endpoint<Purpose>) -> Result<(), FabricError> {
        while endpoint.can_receive() {
            let buffer = self
                .rx
                .buffer(self.config.frame + wire::OVERHEAD)
                .map_err(std::io::Error::other)?;
            if !endpoint.receive(buffer)? {
                return Err(FabricError::Unsuitable(
                    "the provider takes fewer receives than it says".into(),
                ));
            }
        }
        Ok(())
    }
}

/// The two ends of the side channel.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: IpAddr,
    pub peer: IpAddr,
    pub dialled: bool,
    pub via: Option<IpAddr>,
}

/// A connection that is being made.
pub struct Setup {
    ends: Ends,
    own: Option<Terms>,
    peer: Option<Terms>,
    connected: bool,
}

impl Setup {
    /// Also gives what is to be said first.
    pub fn new(ends: Ends, resources: &Resources) -> Result<(Self, Option<Side>), FabricError> {
        let setup = Self { ends, own: None, peer: None, connected: false };
        if !ends.dialled {
            return Ok((setup, None));
        }
        let found = setup.find(&resources.config, |_| true)?;
        let providers = found.iter().map(|info| 1 << info.provider as u8).sum();
        Ok((setup, Some(Side::Hello { version: wire::VERSION, providers })))
    }

    /// Takes a frame of the side channel, and gives the answer.
    pub fn heard(
        &mut self,
        frame: Side,
        resources: &Resources,
    ) -> Result<Option<Side>, FabricError> {
        match (frame, self.ends.dialled, &self.own, &self.peer) {
            (Side::Refusal(reason), ..) => Err(FabricError::Refused(reason)),
            (Side::Hello { version: wire::VERSION, providers }, false, None, _) => {
                let (mut endpoint, own) =
                    self.open(resources, |provider| providers & 1 << provider as u8 != 0)?;
                let name = endpoint.listen()?;
                endpoint.announce(&name);
                self.state(endpoint, Terms { name, ..own }, resources)
            }
            (Side::Hello { version, .. }, false, None, _) => Err(FabricError::Unsuitable(format!(
                "the two ends speak versions {version} and {} of the fabric protocol",
                wire::VERSION
            ))),
            (Side::Terms(peer), true, None, _) => {
                let (mut endpoint, own) =
                    self.open(resources, |provider| provider == peer.provider)?;
                self.check(&own, &peer)?;
                // Traffic goes only to the host that the side channel reaches.
                if own.provider.is_connected()
                    && socket_address(&peer.name).map(|name| name.ip()) != Some(self.ends.peer)
                {
                    return Err(FabricError::Unsuitable(
                        "the peer's endpoint is on another address than the leg".into(),
                    ));
                }
                endpoint.approach(&peer.name);
                let password = peer.token.to_le_bytes();
                endpoint.connect(&alias(&peer.name, own.library), &password, self.ends.via)?;
                let name =
                    if own.provider.is_connected() { Vec::new() } else { endpoint.name()? };
                self.peer = Some(peer);
                self.state(endpoint, Terms { name, ..own }, resources)
            }
            (Side::Terms(peer), false, Some(own), None) => {
                self.check(own, &peer)?;
                if !own.provider.is_connected() {
                    let name = alias(&peer.name, own.library);
                    resources.gate.with(|endpoint| endpoint.connect(&name, &[], None))?;
                }
                self.peer = Some(peer);
                Ok(None)
            }
            _ => Err(FabricError::Garbage),
        }
    }

    /// Gives the connection, once it is up.
    pub fn poll(&mut self, resources: &Resources) -> Result<Option<Connection>, FabricError> {
        let Some(own) = &self.own else { return Ok(None) };
        resources.gate.with(|endpoint| {
            // What follows the connection, such as its end, waits until its messages have been read.
            while !self.connected
                && let Some(event) = endpoint.event(&own.token.to_le_bytes())?
            {
                match event {
                    Event::Accepted => resources.post_receives(endpoint)?,
                    Event::Connected => self.connected = true,
                    Event::Lost(error) => return Err(error),
                }
            }
            let Some(peer) = self.peer.take_if(|_| self.connected) else { return Ok(None) };
            endpoint.stop_listening();
            if own.provider == Provider::Shm && own.library >> 16 < 2 {
                endpoint.turns = Some(Turns::open(own.token ^ peer.token)?);
            }
            let max_write = own.max_write.min(peer.max_write) as usize;
            let limits = Limits {
                placement: resources.limits.placement.filter(|_| max_write > 0),
                ..resources.limits
            };
            let mut outbound = Outbound::new(
                limits,
                resources.envelopes.clone(),
                endpoint.rules.gather,
                own,
                peer,
            );
            // On shm it is so anyway, and to ask for it crashes libfabric 2.6.
            outbound.confirm = resources.config.confirm && own.provider != Provider::Shm;
            // A first message lets the peer remove its files.
            outbound.greets = own.provider == Provider::Shm;
            let inbound = Inbound::new(resources.staging.clone(), max_write);
            Ok(Some(Connection::new(
                outbound,
                inbound,
                own.clone(),
                resources.rx.clone(),
                endpoint.rules.local_registration,
            )))
        })
    }

    fn state(
        &mut self,
        mut endpoint: Neighbour<Purpose>,
        own: Terms,
        resources: &Resources,
    ) -> Result<Option<Side>, FabricError> {
        resources.post_receives(&mut endpoint)?;
        resources.gate.open(endpoint);
        self.connected = !own.provider.is_connected();
        Ok(Some(Side::Terms(self.own.insert(own).clone())))
    }

    fn open(
        &self,
        resources: &Resources,
        peer_has: impl Fn(Provider) -> bool,
    ) -> Result<(Neighbour<Purpose>, Terms), FabricError> {
        resources.open(self.find(&resources.config, peer_has)?.swap_remove(0))
    }

    /// The providers that both ends have, the preferred first; at least one.
    fn find(
        &self,
        config: &Config,
        peer_has: impl Fn(Provider) -> bool,
    ) -> Result<Vec<Info>, FabricError> {
        let Ends { local, peer, .. } = self.ends;
        let (node, mut found) = (local.to_string(), Vec::new());
        let query = Query { node: Some(&node), service: None, device: config.device.as_deref() };
        let theirs: Vec<_> =
            Provider::ALL.into_iter().filter(|provider| peer_has(*provider)).collect();
        let both: Vec<_> = theirs
            .iter()
            .copied()
            .filter(|provider| config.provider.is_none_or(|own| own == *provider))
            .collect();
        if let (Some(own), true) = (config.provider, both.is_empty()) {
            let theirs: Vec<_> = theirs.iter().map(|provider| provider.name()).collect();
            return Err(FabricError::Unsuitable(format!(
                "one end uses the provider {own}, and the other {}",
                theirs.join(" or ")
            )));
        }
        for provider in both
            .iter()
            .filter(|provider| **provider != Provider::Shm || local == peer || peer.is_loopback())
        {
            let node = query.node.filter(|_| provider.is_connected());
            found.extend(Info::query(*provider, &Query { node, ..query })?.into_iter().next());
        }
        if found.is_empty() { Err(query.failure(&both)) } else { Ok(found) }
    }

    fn check(&self, own: &Terms, peer: &Terms) -> Result<(), FabricError> {
        let frame = |terms: &Terms| (terms.message_size as usize).saturating_sub(wire::OVERHEAD);
        Err(FabricError::Unsuitable(
            if peer.provider != own.provider || (peer.depth as usize) < LEAST_DEPTH {
                return Err(FabricError::Garbage);
            } else if peer.message_size != own.message_size {
                format!("the two ends have frames of {} and {} bytes", frame(own), frame(peer))
            } else if own.provider == Provider::Shm && peer.library != own.library {
                format!(
                    "shm needs one version of libfabric at both ends, and they have {} and {}",
                    version_text(own.library),
                    version_text(peer.library)
                )
            } else {
                return Ok(());
            },
        ))
    }
}
