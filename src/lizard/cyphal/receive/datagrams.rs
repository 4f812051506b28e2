//! Receiving Cyphal/UDP.

use twinlane_media::Instant;
use twinlane_memory::{Scattered, Shared};

use super::{Reassembler, Subscription, count};
use crate::lizard::cyphal::crc::{CRC32_RESIDUE, crc32};
use crate::lizard::cyphal::session::{Carrier, Session};
use crate::lizard::cyphal::udp::partial::Failure;
use crate::lizard::cyphal::udp::{self, BadHeader, Header};
use crate::lizard::cyphal::{Metadata, Protocol, Received};

impl Reassembler {
    /// Takes a Cyphal/UDP datagram. The payload of a transfer is slices of its datagrams.
    #[inline(always)]
    pub fn datagram(&mut self, now: Instant, interface: u8, datagram: Shared) -> Option<Received> {
        let header = match Header::decode(&datagram) {
            Ok(header) if datagram.len() > Header::SIZE => header,
            Ok(_) | Err(BadHeader::Malformed) => return count(&mut self.drops.malformed),
            Err(BadHeader::Version) => return count(&mut self.drops.version),
            Err(BadHeader::Crc) => return count(&mut self.drops.header_crc),
        };
        let (metadata, end) = (header.metadata, datagram.len());
        let listener = self.listeners.find(&metadata, &mut self.drops)?;
        let body = datagram.into_slice(Header::SIZE..end);
        let session = Session::new(&metadata, Carrier::UDP, now);
        if header.index > 0 || !header.is_last {
            if self.datagrams.is_empty() {
                listener.judge(&session, &mut self.drops)?;
            }
            let rules = listener.rules;
            return self.part_of_many(now, interface, &rules, &header, body);
        }
        // A copy from another interface is not worth a CRC.
        let admitted = listener.judge(&session, &mut self.drops)?;
        let Some(len) = body.len().checked_sub(udp::CRC_SIZE) else {
            return count(&mut self.drops.malformed);
        };
        if crc32(0, &body) != CRC32_RESIDUE {
            return count(&mut self.drops.payload_crc);
        }
        let payload = body.into_slice(0..len.min(listener.rules.extent)).into();
        if self.redundant && listener.has_gap_before(&metadata) {
            return self.deliver_or_hold(metadata, now, payload);
        }
        listener.commit(admitted, session, &self.state, &mut self.drops)?;
        Some(Received { metadata, timestamp: now, protocol: Protocol::Udp, payload })
    }

    #[inline(never)]
    fn deliver_or_hold(
        &mut self,
        metadata: Metadata,
        timestamp: Instant,
        payload: Scattered,
    ) -> Option<Received> {
        let mut transfer = Received { metadata, timestamp, protocol: Protocol::Udp, payload };
        let listener = self.listeners.find(&metadata, &mut self.drops)?;
        let session = Session::new(&metadata, Carrier::UDP, timestamp);
        let admitted = listener.judge(&session, &mut self.drops)?;
        if self.redundant && !listener.rules.timeout.is_zero() && listener.has_gap_before(&metadata)
        {
            match self.waiting.hold(transfer, timestamp + listener.rules.skew, &self.state) {
                Ok(true) => return None,
                Ok(false) => return count(&mut self.drops.duplicate),
                Err(unheld) => transfer = unheld,
            }
        }
        listener.commit(admitted, session, &self.state, &mut self.drops).map(|()| transfer)
    }

    #[inline(never)]
    fn part_of_many(
        &mut self,
        now: Instant,
        interface: u8,
        rules: &Subscription,
        header: &Header,
        body: Shared,
    ) -> Option<Received> {
        let metadata = header.metadata;
        let own = |partial: &udp::partial::Partial| {
            partial.interface == interface && partial.is_of(&metadata)
        };
        let place = match self.datagrams.iter().rposition(own) {
            Some(place) if !rules.has_stalled(self.datagrams[place].touched, now) => place,
            _ => {
                let session = Session::new(&metadata, Carrier::UDP, now);
                self.listeners
                    .find(&metadata, &mut self.drops)?
                    .judge(&session, &mut self.drops)?;
                self.abandon(
                    |partial| partial.is_of(&metadata) && rules.has_stalled(partial.touched, now),
                    |_| false,
                );
                if self.datagrams.len() >= self.most_partial {
                    self.shed(Protocol::Udp, None);
                }
                let partial = udp::partial::Partial::new(metadata, interface, rules.extent, now);
                self.datagrams
                    .push(&self.state, partial)
                    .ok()
                    .or_else(|| count(&mut self.drops.exhausted))?;
                self.datagrams.len() - 1
            }
        };
        let partial = &mut self.datagrams[place];
        partial.touched = now;
        let (added, started) = (partial.add(header, body, &self.state), partial.started);
        let payload = added.and_then(|()| {
            match (self.datagrams[place].is_complete(), self.datagrams.len()) {
                (true, _) => {
                    self.datagrams.remove(place).ok_or(Failure::Incomplete)?.finish(&self.state)
                }
                (false, 1) => Err(Failure::Incomplete),
                (false, _) => {
                    let copies = self.datagrams.iter().filter(|partial| partial.is_of(&metadata));
                    udp::partial::Partial::merge(copies, &self.state).ok_or(Failure::Incomplete)
                }
            }
        });
        let payload = match payload {
            Ok(payload) => payload,
            Err(Failure::Incomplete) => return None,
            Err(Failure::Duplicate) => return count(&mut self.drops.duplicate),
            Err(Failure::Malformed) => return count(&mut self.drops.malformed),
            Err(Failure::Crc) => return count(&mut self.drops.payload_crc),
            Err(Failure::Memory) => return count(&mut self.drops.exhausted),
        };
        let copies = self.datagrams.iter().filter(|partial| partial.is_of(&metadata));
        let timestamp = copies.fold(started, |earliest, partial| earliest.min(partial.started));
        self.datagrams.retain(|partial| !partial.is_of(&metadata));
        self.deliver_or_hold(metadata, timestamp, payload)
    }
}
