//! The three ways to send: borrowed fragments, a loaned buffer, and shared views.

use twinlane_media::{Instant, Media};
use twinlane_memory::{Buffer, Gather, View};

use super::{Error, Metadata, Node, Port, Priority, Protocol};
use crate::lizard::cyphal::{Checksums, Outgoing};
use crate::transport::{Borrowed, Delivery, Payload, Refusal, SendError, Transfer, fan_out};

/// All of an outgoing transfer but its payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// The subject or service.
    pub port: Port,
    /// How urgent it is.
    pub priority: Priority,
    /// The receiver of a request or response.
    pub destination: Option<u16>,
    /// One more than the last on this port to this destination; for a response, the request's.
    pub transfer_id: u64,
    /// Frames that have not left by then are dropped.
    pub deadline: Instant,
}

/// A transfer is queued whole on an interface or not at all, and that fails only if it fails on
/// every interface. It leaves at the next [`flush`](Self::flush) or [`poll`](Self::poll).
impl<M: Media, const INTERFACES: usize, const QUEUE: usize> Node<M, INTERFACES, QUEUE> {
    /// Queues borrowed fragments, which are copied once for each memory domain.
    #[inline(always)]
    pub fn queue(&mut self, envelope: &Envelope, fragments: &[&[u8]]) -> Result<(), Error> {
        let sum = |checksums: &mut Checksums| {
            fragments.iter().for_each(|fragment| checksums.update(fragment))
        };
        self.fan_out(envelope, fragments.size(), Payload::Borrowed(&fragments), sum)
    }

    /// Queues shared views, or a buffer from [`loan`](Self::loan). They are copied only for
    /// interfaces that cannot reach them. A live view that changes fails its CRC at the receiver.
    #[inline]
    pub fn queue_views(
        &mut self,
        envelope: &Envelope,
        views: impl Into<Gather>,
    ) -> Result<(), Error> {
        let views = views.into();
        self.fan_out(envelope, views.len(), Payload::Views(&views), |checksums| {
            views.views().iter().for_each(|view| sum(view, checksums))
        })
    }

    /// A buffer of `len` bytes to serialize into, from the TX memory of the first interface that
    /// has one. It holds whatever its last user left there.
    #[inline]
    pub fn loan(&self, len: usize) -> Result<Buffer, Error> {
        let mut failure = Error::NoInterface;
        for interface in &self.interfaces {
            match interface.leg.media().tx_memory().buffer(len) {
                Ok(buffer) => return Ok(buffer),
                Err(error) if failure == Error::NoInterface => {
                    failure =
                        Error::Refused { interface: interface.id, refusal: Refusal::Memory(error) }
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Sends as much of what is queued as the interfaces take. Transfers that are queued together
    /// can share system calls.
    #[inline]
    pub fn flush(&mut self, now: Instant) {
        self.interfaces.iter_mut().for_each(|interface| interface.leg.flush(now));
    }

    #[inline(always)]
    fn fan_out(
        &mut self,
        envelope: &Envelope,
        len: usize,
        payload: Payload<'_>,
        sum: impl FnOnce(&mut Checksums),
    ) -> Result<(), Error> {
        let Envelope { port, priority, destination, transfer_id, deadline } = *envelope;
        let metadata =
            Metadata { port, priority, source: self.config.id, destination, transfer_id };
        if !metadata.is_valid() {
            return Err(Error::Invalid);
        }
        let (mut deliveries, mut udp, mut can) = ([Delivery::Unwanted; INTERFACES], false, false);
        let deliveries = &mut deliveries[..self.interfaces.len()];
        for (interface, delivery) in self.interfaces.iter_mut().zip(&mut *deliveries) {
            interface.leg.follow_link();
            let (protocol, limits) = (*interface.leg.lizard(), interface.leg.media().limits());
            if protocol.carries(&metadata, len, &limits) {
                *delivery = Delivery::Wanted;
                udp |= protocol == Protocol::Udp;
                can |= protocol == Protocol::Can
                    && (metadata.source.is_none() || Some(len) > protocol.single_frame(&limits));
            }
        }
        let mut checksums = Checksums::new(udp, can);
        sum(&mut checksums);
        let transfer = Transfer { metadata: Outgoing { metadata, checksums }, priority, deadline };
        fan_out(&mut self.interfaces, deliveries, &transfer, payload).map_err(|error| match error {
            SendError::NoLeg => Error::NoInterface,
            SendError::Refused { leg, refusal } => {
                Error::Refused { interface: self.interfaces[leg].id, refusal }
            }
        })
    }
}

#[inline]
fn sum(view: &View, checksums: &mut Checksums) {
    if let Some(bytes) = view.as_bytes() {
        return checksums.update(bytes);
    }
    let (span, mut chunk) = (view.span(), [0; 512]);
    for start in (0..span.len()).step_by(512) {
        let chunk = &mut chunk[..(span.len() - start).min(512)];
        span.slice(start..start + chunk.len()).copy_to(chunk);
        checksums.update(chunk);
    }
}
