//! Typed clients and servers.

use core::marker::PhantomData;
use core::time::Duration;

use twinlane_media::{Instant, Media};

use super::topic::{LIFETIME, send};
use super::{Envelope, Error, Metadata, Node, Port, Priority, Protocol, Sample, Subscription};
use crate::codec::{Decode, Encode};

/// The transfer-IDs of CAN.
const CYCLE: u64 = 32;

/// Calls one service of one server, with requests of `Q` and responses of `R`. Keep one for each
/// such pair, as it counts the transfer-IDs.
#[derive(Debug)]
pub struct Client<Q: ?Sized, R: ?Sized, C> {
    /// The priority of the next requests. At first nominal.
    pub priority: Priority,
    /// How long each waits for its response. At first 1 s.
    pub timeout: Duration,
    service: u16,
    server: u16,
    most: usize,
    transfer_id: u64,
    /// The requests that wait, and until when.
    pending: heapless::Vec<(u64, Instant), 16>,
    types: PhantomData<fn(&Q, &R, C)>,
}

impl<Q: ?Sized, R: ?Sized, C: Encode<Q> + Decode<R>> Client<Q, R, C> {
    /// A client whose requests take at most `most` bytes. All clients of a service share the rules
    /// of the last; their timeout sets only the failover, as a client knows what it waits for.
    pub fn new<M: Media, const I: usize, const N: usize>(
        node: &mut Node<M, I, N>,
        service: u16,
        server: u16,
        most: usize,
        rules: Subscription,
    ) -> Result<Self, Error> {
        node.subscribe(
            Port::Response(service),
            Subscription {
                timeout: Duration::ZERO,
                failover: rules.failover.or(Some(rules.timeout)),
                ..rules
            },
        )?;
        let (priority, pending) = (Priority::Nominal, heapless::Vec::new());
        Ok(Self {
            priority,
            timeout: LIFETIME,
            service,
            server,
            most,
            transfer_id: 0,
            pending,
            types: PhantomData,
        })
    }

    /// Sends a request, and returns its transfer-ID. Sixteen can wait at once.
    pub fn request<M: Media, const I: usize, const N: usize>(
        &mut self,
        node: &mut Node<M, I, N>,
        now: Instant,
        request: &Q,
    ) -> Result<u64, Error> {
        let (Self { priority, transfer_id, .. }, deadline) = (&*self, now + self.timeout);
        let envelope = Envelope {
            port: Port::Request(self.service),
            priority: *priority,
            destination: Some(self.server),
            transfer_id: *transfer_id,
            deadline,
        };
        self.pending.retain(|(_, until)| now <= *until);
        if self.pending.is_full()
            || self.pending.iter().any(|(id, _)| id % CYCLE == envelope.transfer_id % CYCLE)
        {
            return Err(Error::Busy);
        }
        send::<Q, C, M, I, N>(node, Some(now), &envelope, self.most, (request, &[]))?;
        self.pending.extend([(envelope.transfer_id, deadline)]);
        self.transfer_id += 1;
        Ok(envelope.transfer_id)
    }

    /// A response that came in time, once, with the transfer-ID that its request returned.
    pub fn receive<M: Media, const I: usize, const N: usize>(
        &mut self,
        node: &mut Node<M, I, N>,
    ) -> Option<Sample<R, C>> {
        let on_can = node.count(Protocol::Can) > 0;
        loop {
            let mut response = node.receive_if(Port::Response(self.service), |response| {
                response.metadata.source == Some(self.server)
            })?;
            let answers = |(id, until): &(u64, Instant)| {
                response.metadata.answers(self.server, *id, on_can) && response.timestamp <= *until
            };
            if let Some(place) = self.pending.iter().position(answers) {
                response.metadata.transfer_id = self.pending.remove(place).0;
                return Some(Sample::new(response, &node.state));
            }
        }
    }

    /// Whether a request still waits for its response.
    pub fn is_pending(&self, transfer_id: u64, now: Instant) -> bool {
        self.pending.iter().any(|(id, until)| *id == transfer_id && now <= *until)
    }
}

/// Serves one service, with requests of `Q` and responses of `R`.
#[derive(Debug)]
pub struct Server<Q: ?Sized, R: ?Sized, C> {
    /// How long a response may wait to be sent. At first 1 s.
    pub lifetime: Duration,
    service: u16,
    most: usize,
    types: PhantomData<fn(&Q, &R, C)>,
}

impl<Q: ?Sized, R: ?Sized, C: Decode<Q> + Encode<R>> Server<Q, R, C> {
    /// A server whose responses take at most `most` bytes.
    pub fn new<M: Media, const I: usize, const N: usize>(
        node: &mut Node<M, I, N>,
        service: u16,
        most: usize,
        rules: Subscription,
    ) -> Result<Self, Error> {
        node.subscribe(Port::Request(service), rules).map(|()| Self {
            lifetime: LIFETIME,
            service,
            most,
            types: PhantomData,
        })
    }

    /// The oldest request that the node has received.
    pub fn receive<M: Media, const I: usize, const N: usize>(
        &self,
        node: &mut Node<M, I, N>,
    ) -> Option<Sample<Q, C>> {
        Some(Sample::new(node.receive(Port::Request(self.service))?, &node.state))
    }

    /// Answers the request of this metadata, at its priority.
    pub fn respond<M: Media, const I: usize, const N: usize>(
        &self,
        node: &mut Node<M, I, N>,
        now: Instant,
        request: &Metadata,
        response: &R,
    ) -> Result<(), Error> {
        let Metadata { priority, source: destination, transfer_id, .. } = *request;
        let envelope = Envelope {
            port: Port::Response(self.service),
            priority,
            destination,
            transfer_id,
            deadline: now + self.lifetime,
        };
        send::<R, C, M, I, N>(node, Some(now), &envelope, self.most, (response, &[]))
    }
}
