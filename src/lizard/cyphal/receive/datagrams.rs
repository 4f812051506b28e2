//! Receiving Cyphal/UDP.

use twinlane_media::Instant;
use twinlane_memory::Shared;

use super::{Reassembler, count};
use crate::lizard::cyphal::crc::{CRC32_RESIDUE, crc32};
use crate::lizard::cyphal::session::Carrier;
use crate::lizard::cyphal::udp::partial::Failure;
use crate::lizard::cyphal::udp::{self, BadHeader, Header};
use crate::lizard::cyphal::{Protocol, Received};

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
        let listener = self.listener(&metadata)?;
        let body = datagram.into_slice(Header::SIZE..end);
        if header.index > 0 || !header.is_last {
            return self.part_of_many(now, interface, listener, &header, body);
        }
        // A copy from another interface is not worth a CRC.
        let session = self.judge(listener, &metadata, Carrier::Udp, now)?;
        let Some(len) = body.len().checked_sub(udp::CRC_SIZE) else {
            return count(&mut self.drops.malformed);
        };
        if crc32(0, &body) != CRC32_RESIDUE {
            return count(&mut self.drops.payload_crc);
        }
        let payload = body.into_slice(0..len.min(self.listeners[listener].rules.extent));
        self.deliver(listener, session, metadata, now, payload.into())
    }

    fn part_of_many(
        &mut self,
        now: Instant,
        interface: u8,
        listener: usize,
        header: &Header,
        body: Shared,
    ) -> Option<Received> {
        let (metadata, rules) = (header.metadata, self.listeners[listener].rules);
        let own = |partial: &udp::partial::Partial| {
            partial.interface == interface && partial.is_of(&metadata)
        };
        let place = match self.datagrams.iter().rposition(own) {
            Some(place) if now - self.datagrams[place].touched <= rules.longest_pause() => place,
            _ => {
                self.judge(listener, &metadata, Carrier::Udp, now)?;
                self.abandon(
                    |partial| {
                        partial.is_of(&metadata) && now - partial.touched > rules.longest_pause()
                    },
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
        let session = self.judge(listener, &metadata, Carrier::Udp, timestamp)?;
        self.deliver(listener, session, metadata, timestamp, payload)
    }
}
