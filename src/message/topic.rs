//! Typed publishers and subscribers.

use core::marker::PhantomData;
use core::time::Duration;

use twinlane_media::{Instant, Media};
use twinlane_memory::{Pool, Shared};

use super::{Envelope, Error, Node, Port, Priority, Received, Subscription};
use crate::codec::{CodecError, Decode, Encode};
use crate::transport::SMALL;

/// How long a transfer may wait to be sent, unless the user says otherwise.
pub(super) const LIFETIME: Duration = Duration::from_secs(1);

/// Encodes a value straight into TX memory, and queues it. Given the time, it also sends it.
#[inline(always)]
pub(super) fn send<T: ?Sized, C: Encode<T>, M: Media, const I: usize, const Q: usize>(
    node: &mut Node<M, I, Q>,
    now: Option<Instant>,
    envelope: &Envelope,
    most: usize,
    (value, blobs): (&T, &[Shared]),
) -> Result<(), Error> {
    let buffer = node.loan(C::size(value).map_or(most, |size| size.min(most)))?;
    let payload = C::encode(value, blobs, buffer, &node.state)?;
    let small = match payload.views() {
        [view] => view.as_bytes().filter(|bytes| bytes.len() <= SMALL),
        _ => None,
    };
    match (small, now) {
        (Some(bytes), Some(now)) => node.send(now, envelope, &[bytes]),
        (Some(bytes), None) => node.queue(envelope, &[bytes]),
        (None, _) => {
            let queued = node.queue_views(envelope, payload);
            now.into_iter().for_each(|now| node.flush(now));
            queued
        }
    }
}

/// Publishes values of `T` on one subject, with the codec `C`. Keep one for each subject, as it
/// counts the transfer-IDs.
#[derive(Debug)]
pub struct Publisher<T: ?Sized, C> {
    /// The priority of the next messages. At first nominal.
    pub priority: Priority,
    /// How long each may wait to be sent. At first 1 s.
    pub lifetime: Duration,
    subject: u16,
    most: usize,
    transfer_id: u64,
    types: PhantomData<fn(&T, C)>,
}

impl<T: ?Sized, C: Encode<T>> Publisher<T, C> {
    /// A publisher of values that take at most `most` bytes, apart from blobs.
    pub const fn new(subject: u16, most: usize) -> Self {
        Self {
            priority: Priority::Nominal,
            lifetime: LIFETIME,
            subject,
            most,
            transfer_id: 0,
            types: PhantomData,
        }
    }

    /// Sends a value at once.
    #[inline]
    pub fn publish<M: Media, const I: usize, const Q: usize>(
        &mut self,
        node: &mut Node<M, I, Q>,
        now: Instant,
        value: &T,
    ) -> Result<(), Error> {
        send::<T, C, M, I, Q>(node, Some(now), &self.envelope(now), self.most, (value, &[]))?;
        self.transfer_id = self.transfer_id.wrapping_add(1);
        Ok(())
    }

    /// Queues a value, to leave with others at the node's next flush. A codec that can sends
    /// those of its bytes that lie in `blobs` as views.
    #[inline]
    pub fn queue<M: Media, const I: usize, const Q: usize>(
        &mut self,
        node: &mut Node<M, I, Q>,
        now: Instant,
        value: &T,
        blobs: &[Shared],
    ) -> Result<(), Error> {
        send::<T, C, M, I, Q>(node, None, &self.envelope(now), self.most, (value, blobs))?;
        self.transfer_id = self.transfer_id.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn envelope(&self, now: Instant) -> Envelope {
        let Self { priority, transfer_id, .. } = *self;
        let (port, deadline) = (Port::Message(self.subject), now + self.lifetime);
        Envelope { port, priority, destination: None, transfer_id, deadline }
    }
}

/// Receives values of `T` on one subject, with the codec `C`.
#[derive(Debug)]
pub struct Subscriber<T: ?Sized, C> {
    port: Port,
    types: PhantomData<fn(&T, C)>,
}

impl<T: ?Sized, C: Decode<T>> Subscriber<T, C> {
    /// Subscribes, until [`Node::unsubscribe`].
    pub fn new<M: Media, const I: usize, const Q: usize>(
        node: &mut Node<M, I, Q>,
        subject: u16,
        rules: Subscription,
    ) -> Result<Self, Error> {
        let port = Port::Message(subject);
        node.subscribe(port, rules).map(|()| Self { port, types: PhantomData })
    }

    /// The oldest message that the node has received.
    #[inline]
    pub fn receive<M: Media, const I: usize, const Q: usize>(
        &self,
        node: &mut Node<M, I, Q>,
    ) -> Option<Sample<T, C>> {
        Some(Sample::new(node.receive(self.port)?, &node.state))
    }
}

/// A transfer that holds a `T`. It keeps its RX buffers until it is dropped.
#[derive(Debug)]
pub struct Sample<T: ?Sized, C> {
    /// The transfer itself.
    pub transfer: Received,
    scratch: Pool,
    types: PhantomData<fn(&T, C)>,
}

impl<T: ?Sized, C: Decode<T>> Sample<T, C> {
    pub(super) fn new(transfer: Received, scratch: &Pool) -> Self {
        Self { transfer, scratch: scratch.clone(), types: PhantomData }
    }

    /// Decodes the value, or for a codec that reads in place, validates it.
    #[inline]
    pub fn value(&mut self) -> Result<C::Value<'_>, CodecError> {
        C::decode(&mut self.transfer.payload, &self.scratch)
    }
}
