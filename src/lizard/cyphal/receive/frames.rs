//! Receiving Cyphal/CAN.

use twinlane_media::Instant;
use twinlane_memory::{Buffer, Pool};

use super::{Reassembler, count};
use crate::lizard::cyphal::can::partial::{LEAST_BUFFER, Partial};
use crate::lizard::cyphal::session::{Carrier, Session};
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
        if tail & can::FIRST == 0 {
            return self.continue_transfer(now, interface, id, data, tail);
        }
        let single = tail & can::LAST != 0;
        let metadata = match decode(id, tail) {
            Some(metadata) if data.len() < 64 && (single || metadata.source.is_some()) => metadata,
            _ => return count(&mut self.drops.malformed),
        };
        // That is how the protocol before Cyphal begins a transfer.
        if tail & can::TOGGLE == 0 {
            return count(&mut self.drops.version);
        }
        let listener = self.listeners.find(&metadata, &mut self.drops)?;
        let extent = listener.rules.extent;
        if single {
            let session = Session::new(&metadata, Carrier::can(interface), now);
            let admitted = listener.judge(&session, &mut self.drops)?;
            let Ok(payload) = memory.copy_of(&data[..data.len().min(extent)]) else {
                return count(&mut self.drops.exhausted);
            };
            listener.commit(admitted, session, &self.state, &mut self.drops)?;
            let payload = payload.freeze().into();
            return Some(Received { metadata, timestamp: now, protocol: Protocol::Can, payload });
        }
        if let Some(place) = self.frames.iter().position(|partial| partial.is_of(id, interface)) {
            let earlier = &self.frames[place];
            if earlier.is_only(data, tail) && !listener.rules.has_stalled(earlier.touched, now) {
                return count(&mut self.drops.duplicate);
            }
            self.frames.remove(place);
            self.drops.abandoned += 1;
        } else if self.frames.len() >= self.most_partial {
            self.shed(Protocol::Can, None);
        }
        let size = extent.saturating_add(can::CRC_SIZE).max(LEAST_BUFFER).min(memory.largest());
        let buffer =
            memory.buffer(size).ok().or_else(|| self.make_room(interface, size, memory))?;
        let partial = Partial::new(id, interface, now, extent, buffer, data, tail);
        self.drops.exhausted += u64::from(self.frames.push(&self.state, partial).is_err());
        None
    }

    #[cold]
    fn make_room(&mut self, interface: u8, size: usize, memory: &Pool) -> Option<Buffer> {
        let freed = self.shed(Protocol::Can, Some(interface));
        freed
            .then(|| memory.buffer(size).ok())
            .flatten()
            .or_else(|| count(&mut self.drops.exhausted))
    }

    #[inline(always)]
    fn continue_transfer(
        &mut self,
        now: Instant,
        interface: u8,
        id: u32,
        data: &[u8],
        tail: u8,
    ) -> Option<Received> {
        let mut partials = self.frames.iter_mut().enumerate();
        let found = partials.rfind(|(_, partial)| partial.is_of(id, interface));
        let Some(place) =
            found.and_then(|(place, partial)| partial.add(now, data, tail).then_some(place))
        else {
            self.count_stray(id);
            return None;
        };
        if tail & can::LAST == 0 {
            return None;
        }
        let (partial, metadata) = (self.frames.remove(place)?, decode(id, tail)?);
        let (listener, timestamp) =
            (self.listeners.find(&metadata, &mut self.drops)?, partial.started);
        let session = Session::new(&metadata, Carrier::can(interface), timestamp);
        let admitted = listener.judge(&session, &mut self.drops)?;
        if !partial.is_sound() {
            return count(&mut self.drops.payload_crc);
        }
        let payload = partial.finish().or_else(|| count(&mut self.drops.exhausted))?.into();
        listener.commit(admitted, session, &self.state, &mut self.drops)?;
        Some(Received { metadata, timestamp, protocol: Protocol::Can, payload })
    }

    #[cold]
    fn count_stray(&mut self, id: u32) {
        match can::decode(id) {
            Some(metadata) => {
                let wanted = self.listeners.find(&metadata, &mut self.drops).is_some();
                self.drops.out_of_sequence += u64::from(wanted);
            }
            None => self.drops.malformed += 1,
        }
    }
}

#[inline(always)]
fn decode(id: u32, tail: u8) -> Option<Metadata> {
    Some(Metadata { transfer_id: (tail & can::TRANSFER_ID).into(), ..can::decode(id)? })
}
