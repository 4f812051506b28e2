//! The three ways to send: borrowed fragments, a loaned buffer, and shared views.

use twinlane_media::{Instant, Media};
use twinlane_memory::{Buffer, Gather, View};

use super::node::Interface;
use super::{Error, Metadata, Node, Port, Priority};
use crate::lizard::cyphal::{Checksums, Outgoing};
use crate::transport::{
    Borrowed, Delivery, Payload, Refusal, SendError, Transfer, fan_out, fan_out_packed,
};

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

/// A transfer is taken whole by an interface or not at all, and that fails only if it fails on
/// every interface. A queued one leaves at the next [`flush`](Self::flush) or [`poll`](Self::poll).
impl<M: Media, const INTERFACES: usize, const QUEUE: usize> Node<M, INTERFACES, QUEUE> {
    /// Sends borrowed fragments, and whatever was queued. For a small transfer that is quicker
    /// than [`queue`](Self::queue) and a flush.
    #[inline(always)]
    pub fn send(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        fragments: &[&[u8]],
    ) -> Result<(), Error> {
        let (transfer, len) = self.prepare_borrowed(envelope, fragments)?;
        let carried = |first: &Interface<M, QUEUE>| first.carries(&transfer.metadata.metadata, len);
        let mut sent = 0;
        if self.uniform && now <= envelope.deadline && self.interfaces.first().is_some_and(carried)
        {
            sent = self.injector.send(&mut self.interfaces, &transfer, fragments, len);
            if sent == self.interfaces.len() {
                return Ok(());
            }
        }
        self.send_by_queue(now, transfer, fragments, sent)
    }

    #[inline(never)]
    fn send_by_queue(
        &mut self,
        now: Instant,
        transfer: Transfer<Outgoing>,
        fragments: &[&[u8]],
        sent: usize,
    ) -> Result<(), Error> {
        let queued = self.queue_prepared(&transfer, fragments, fragments.size(), sent);
        self.flush(now);
        queued
    }

    /// Queues borrowed fragments, which are copied once for each memory domain.
    #[inline(always)]
    pub fn queue(&mut self, envelope: &Envelope, fragments: &[&[u8]]) -> Result<(), Error> {
        let (transfer, len) = self.prepare_borrowed(envelope, fragments)?;
        self.queue_prepared(&transfer, fragments, len, 0)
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
        let mut transfer = self.prepare(envelope, views.len())?;
        let mut deliveries = self.carriers(&transfer, views.len());
        views.views().iter().for_each(|view| sum(view, &mut transfer.metadata.checksums));
        fan_out(&mut self.interfaces, &mut deliveries, &transfer, Payload::Views(&views))
            .map_err(|error| self.name(error))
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
    #[inline(always)]
    pub fn flush(&mut self, now: Instant) {
        for interface in &mut self.interfaces {
            interface.leg.flush(now);
        }
    }

    /// A valid transfer, whose checksums are of no bytes yet.
    #[inline(always)]
    fn prepare(&self, envelope: &Envelope, len: usize) -> Result<Transfer<Outgoing>, Error> {
        let Envelope { port, priority, destination, transfer_id, deadline } = *envelope;
        let metadata =
            Metadata { port, priority, source: self.config.id, destination, transfer_id };
        if !metadata.is_valid() {
            return Err(Error::Invalid);
        }
        let checksums = Checksums::new(self.on_udp, len >= self.can_crc_from);
        Ok(Transfer { metadata: Outgoing { metadata, checksums }, priority, deadline })
    }

    #[inline(always)]
    fn prepare_borrowed(
        &self,
        envelope: &Envelope,
        fragments: &[&[u8]],
    ) -> Result<(Transfer<Outgoing>, usize), Error> {
        let len = fragments.size();
        let mut transfer = self.prepare(envelope, len)?;
        for fragment in fragments {
            transfer.metadata.checksums.update(fragment);
        }
        Ok((transfer, len))
    }

    /// Leaves out the first `sent` interfaces, which have the transfer already.
    #[inline(always)]
    fn queue_prepared(
        &mut self,
        transfer: &Transfer<Outgoing>,
        fragments: &[&[u8]],
        len: usize,
        sent: usize,
    ) -> Result<(), Error> {
        let mut deliveries = self.carriers(transfer, len);
        deliveries[..sent].fill(Delivery::Queued);
        fan_out_packed(&mut self.interfaces, &mut deliveries, transfer, fragments, len)
            .map_err(|error| self.name(error))
    }

    #[inline(always)]
    fn carriers(&mut self, transfer: &Transfer<Outgoing>, len: usize) -> [Delivery; INTERFACES] {
        let mut deliveries = [Delivery::Unwanted; INTERFACES];
        for (interface, delivery) in self.interfaces.iter_mut().zip(&mut deliveries) {
            interface.leg.follow_link();
            if interface.carries(&transfer.metadata.metadata, len) {
                *delivery = Delivery::Wanted;
            }
        }
        deliveries
    }

    #[cold]
    fn name(&self, error: SendError) -> Error {
        match error {
            SendError::NoLeg => Error::NoInterface,
            SendError::Refused { leg, refusal } => {
                Error::Refused { interface: self.interfaces[leg].id, refusal }
            }
        }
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
