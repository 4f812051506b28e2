//! Receiving Cyphal/CAN.

use twinlane_media::Instant;
use twinlane_memory::Pool;

use super::{Reassembler, count};
use crate::lizard::cyphal::session::Carrier;
use crate::lizard::cyphal::{Metadata, Protocol, Received, can};

impl Reassembler {
    /// Takes a Cyphal/CAN frame. The payload of a transfer is copied once, into `memory`.
    #[inline(always)]
    pub fn can_frame(
        &mut self,
        now: Instant,
        interface: u8,
        frame: &[u8],
        memory: &Pool,
    ) -> Option<Received> {
        let Some((id, [data @ .., tail])) = frame.split_first_chunk() else {
            return count(&mut self.drops.malformed);
        };
        let (id, tail) = (u32::from_le_bytes(*id), *tail);
        if tail & can::FIRST != 0 {
            return self.first_can_frame(now, interface, id, data, tail, memory);
        }
        let place = self
            .frames
            .iter()
            .rposition(|partial| partial.id == id && partial.interface == interface);
        let Some(place) = place.filter(|place| self.frames[*place].add(data, tail)) else {
            let metadata = can::decode(id).or_else(|| count(&mut self.drops.malformed))?;
            self.listener(&metadata)?;
            return count(&mut self.drops.out_of_sequence);
        };
        self.frames[place].touched = now;
        if tail & can::LAST == 0 { None } else { self.finish_can(place, tail) }
    }

    #[inline(never)]
    fn finish_can(&mut self, place: usize, tail: u8) -> Option<Received> {
        let partial = self.frames.remove(place)?;
        let metadata =
            Metadata { transfer_id: (tail & can::TRANSFER_ID).into(), ..can::decode(partial.id)? };
        let (listener, timestamp) = (self.listener(&metadata)?, partial.started);
        let session =
            self.judge(listener, &metadata, Carrier::Can(partial.interface), timestamp)?;
        if !partial.is_sound() {
            return count(&mut self.drops.payload_crc);
        }
        let payload = partial.finish().or_else(|| count(&mut self.drops.exhausted))?;
        self.deliver(listener, session, metadata, timestamp, payload.into())
    }

    #[inline(never)]
    fn first_can_frame(
        &mut self,
        now: Instant,
        interface: u8,
        id: u32,
        data: &[u8],
        tail: u8,
        memory: &Pool,
    ) -> Option<Received> {
        let single = tail & can::LAST != 0;
        let decoded = can::decode(id)
            .filter(|metadata| data.len() < 64 && (single || metadata.source.is_some()));
        let metadata = Metadata {
            transfer_id: (tail & can::TRANSFER_ID).into(),
            ..decoded.or_else(|| count(&mut self.drops.malformed))?
        };
        // That is how the protocol before Cyphal begins a transfer.
        if tail & can::TOGGLE == 0 {
            return count(&mut self.drops.version);
        }
        let listener = self.listener(&metadata)?;
        let rules = self.listeners[listener].rules;
        if single {
            let session = self.judge(listener, &metadata, Carrier::Can(interface), now)?;
            let payload = memory
                .copy_of(&data[..data.len().min(rules.extent)])
                .ok()
                .or_else(|| count(&mut self.drops.exhausted))?;
            return self.deliver(listener, session, metadata, now, payload.freeze().into());
        }
        if let Some(place) = self
            .frames
            .iter()
            .position(|partial| partial.id == id && partial.interface == interface)
        {
            if self.frames[place].is_only(data, tail)
                && now - self.frames[place].touched <= rules.longest_pause()
            {
                return count(&mut self.drops.duplicate);
            }
            self.frames.remove(place);
            self.drops.abandoned += 1;
        } else if self.frames.len() >= self.most_partial {
            self.shed(Protocol::Can, None);
        }
        let size = rules
            .extent
            .saturating_add(can::CRC_SIZE)
            .max(can::partial::LEAST_BUFFER)
            .min(memory.largest());
        let buffer = memory.buffer(size).ok().or_else(|| {
            self.shed(Protocol::Can, Some(interface)).then(|| memory.buffer(size).ok())?
        });
        let stored = buffer.and_then(|buffer| {
            let mut partial =
                can::partial::Partial::new(id, interface, now, rules.extent, buffer, tail);
            partial.add(data, tail);
            self.frames.push(&self.state, partial).ok()
        });
        self.drops.exhausted += u64::from(stored.is_none());
        None
    }
}
