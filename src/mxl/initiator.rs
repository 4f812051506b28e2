//! The sending end of MXL Fabrics.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use twinlane_media::fabric::one_sided::Writer;
use twinlane_media::fabric::socket_address;
use twinlane_memory::{Pool, SizeClass};

use super::transfers::{Connection, Sending, WINDOW};
use super::{Binding, ENTRY_HEADER, Error, TargetInfo};
use crate::lizard::flow::SMALL_PAYLOAD;
use crate::replicate::Tally;
use crate::ring::format::{GRAIN_FIELDS, GRAIN_PAYLOAD};
use crate::ring::{AccessError, Essence, FlowReader};

const RECONNECT: Duration = Duration::from_secs(1);
/// The longest wait for a commit, after which the connection and the flow are looked at.
const LOOK: Duration = Duration::from_millis(50);

/// Sends all that is committed to one flow to one MXL target, and reconnects whenever it has to.
pub struct Initiator {
    reader: FlowReader,
    target: TargetInfo,
    binding: Binding,
    pool: Pool,
    connection: Option<Connection>,
    connect_at: Instant,
    tally: Tally,
}

impl Initiator {
    /// Starts to connect. The target must be for a flow of the same format.
    pub fn new(reader: FlowReader, target: TargetInfo, binding: &Binding) -> Result<Self, Error> {
        let peer =
            socket_address(&target.fabric_address).filter(|_| target.provider.is_connected());
        if let Some(provider) = binding.provider.filter(|provider| *provider != target.provider) {
            return Err(Error::Mismatch(format!(
                "its provider is {}, not {provider}",
                target.provider
            )));
        }
        if !binding.allows(target.provider, peer.map(|peer| peer.ip())) {
            return Err(Error::Untrusted);
        }
        let largest = largest_copy(&reader, &target)?;
        let mut binding = binding.clone();
        if let (Some(peer), None) = (peer, &binding.node) {
            // Sends nothing: this only asks which of our addresses leads there.
            let probe = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            binding.node =
                Some(probe.connect(peer).and_then(|()| probe.local_addr())?.ip().to_string());
        }
        let pool = Pool::in_pages(&[SizeClass { size: largest, count: 2 * WINDOW }])?;
        let mut initiator = Self {
            reader,
            target,
            binding,
            pool,
            connection: None,
            connect_at: Instant::now(),
            tally: Tally::default(),
        };
        initiator.connect().map(|()| initiator)
    }

    /// Whether the target has accepted. On shm and efa, whether it has taken a transfer.
    pub fn is_connected(&self) -> bool {
        self.connection.as_ref().is_some_and(|own| {
            own.writer.is_connected() && (self.target.provider.is_connected() || own.finished > 0)
        })
    }

    /// Whether something that was sent has yet to reach the target.
    pub fn is_pending(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.in_flight() > 0)
    }

    /// What has reached the target.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// Sends what has been committed, waiting up to `timeout` if there is nothing to do.
    pub fn progress(&mut self, timeout: Duration) -> Result<(), Error> {
        let (signal, timeout) = (self.reader.signal(), timeout.min(LOOK));
        let seen = signal.commits();
        if !self.pump()? && !timeout.is_zero() {
            match &self.connection {
                Some(own) if self.is_pending() || !own.writer.is_connected() => {
                    own.writer.wait(timeout)
                }
                _ => signal.wait(seen, timeout),
            }
            self.pump()?;
        }
        let idle = !self.is_pending() && signal.commits() == seen;
        if idle && self.reader.is_gone() { Err(AccessError::Gone.into()) } else { Ok(()) }
    }

    fn connect(&mut self) -> Result<(), Error> {
        self.connect_at = Instant::now() + RECONNECT;
        let (target, rings) = (&self.target, self.reader.large_payloads().collect::<Vec<_>>());
        let writer = Writer::connect(
            target.provider,
            &self.binding.query(None),
            &target.fabric_address,
            &self.pool,
            &rings,
        )?;
        self.connection = Some(Connection::new(writer));
        Ok(())
    }

    /// Says whether it began any transfer.
    fn pump(&mut self) -> Result<bool, Error> {
        if self.connection.is_none() && Instant::now() >= self.connect_at {
            self.connect()?;
        }
        let Self { connection: Some(connection), reader, target, pool, tally, .. } = self else {
            return Ok(false);
        };
        Sending { connection, reader, target, pool }
            .pump(tally)
            .inspect_err(|_| self.connection = None)
    }
}

/// The most bytes that are written from a copy, if the target is for a flow like this one.
fn largest_copy(reader: &FlowReader, target: &TargetInfo) -> Result<usize, Error> {
    let sizes = || target.regions.iter().map(|region| region.len);
    let size = sizes().min().filter(|_| target.regions.len() <= 1 << 16);
    let size = size.ok_or_else(|| Error::Mismatch("it must have 1 to 65536 regions".into()))?;
    Err(Error::Mismatch(match (reader.info().essence, target.bounce_buffer_info) {
        (Essence::Grains(shape), None)
            if sizes().all(|size| size == GRAIN_PAYLOAD + shape.size()) =>
        {
            return Ok(if shape.size() <= SMALL_PAYLOAD { size } else { GRAIN_FIELDS });
        }
        (Essence::Samples(shape), Some(_))
            if size > ENTRY_HEADER && (size - ENTRY_HEADER).is_multiple_of(shape.size()) =>
        {
            return Ok(size.min(ENTRY_HEADER + reader.info().capacity() as usize * shape.size()));
        }
        (Essence::Grains(shape), None) => format!(
            "its grains are of {} bytes, and the flow's of {}",
            size.saturating_sub(GRAIN_PAYLOAD),
            shape.size()
        ),
        (Essence::Samples(shape), Some(_)) => {
            format!("its entries of {size} bytes are not for {} channels", shape.channels)
        }
        (Essence::Grains(_), Some(_)) => "it is for audio, and the flow is not".into(),
        (Essence::Samples(_), None) => "it is for grains, and the flow is audio".into(),
    }))
}
