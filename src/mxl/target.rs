//! The receiving end of MXL Fabrics.

use std::time::{Duration, Instant};

use twinlane_media::fabric::one_sided::{Arrival, Window};
use twinlane_memory::LiveView;

use super::{Binding, BounceBuffer, ENTRY_HEADER, Error, Region, TargetInfo};
use crate::ring::format::GRAIN_INDEX;
use crate::ring::{Essence, FlowWriter};

/// How many writes can wait to be seen.
const DEPTH: usize = 128;

/// Something that has happened at a [`Target`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An initiator has connected, in place of any other. On shm and efa there is no such event.
    Connected,
    /// A grain, or more slices of one, was committed.
    Grain {
        /// The grain.
        index: u64,
        /// The slices that it now has.
        valid_slices: u16,
        /// Whether it is marked invalid.
        invalid: bool,
    },
    /// Samples were committed.
    Samples {
        /// The index after the last.
        end: u64,
        /// How many there are.
        count: usize,
    },
}

/// Commits what an MXL initiator writes.
///
/// The initiator writes grains straight into the ring when it likes, so they are only as whole as it
/// makes them. MXL's own can send a grain that its source has since overwritten.
pub struct Target {
    window: Window,
    writer: FlowWriter,
    info: TargetInfo,
    /// The slots of the ring, or the entries of the bounce buffer.
    exposed: Vec<LiveView>,
    /// For audio: room for a copy of an entry.
    entry: Vec<u8>,
}

impl Target {
    /// Exposes the flow of `writer`. Batches of samples can be as long as its sync hint.
    pub fn new(writer: FlowWriter, binding: &Binding) -> Result<Self, Error> {
        let (flow, device) = (*writer.info(), binding.device()?);
        let (mut entries, mut bounce_buffer_info) = (Vec::new(), None);
        if let Essence::Samples(shape) = flow.essence {
            let batch = flow.sync_hint.min(flow.capacity()) as usize;
            let (entry_count, entry_size) =
                ((flow.length as usize).div_ceil(batch), ENTRY_HEADER + batch * shape.size());
            let all = LiveView::scratch(entry_count * entry_size)?;
            entries.extend(
                (0..entry_count)
                    .map(|entry| all.slice(entry * entry_size..(entry + 1) * entry_size)),
            );
            bounce_buffer_info = Some(BounceBuffer { entry_count, entry_size });
        }
        let exposed = if entries.is_empty() { writer.slots().collect() } else { entries };
        let address = device.address.map(|address| address.to_string());
        let window =
            Window::open(device.provider, &binding.query(address.as_deref()), &exposed, DEPTH)?;
        let region = |(remote, view): (&twinlane_media::fabric::Remote, &LiveView)| Region {
            addr: remote.address,
            len: view.span().len(),
            rkey: remote.key,
        };
        let info = TargetInfo {
            address_format: window.name().0,
            bounce_buffer_info,
            fabric_address: window.name().1.into(),
            id: uuid::Uuid::new_v4().as_u64_pair().1,
            provider: device.provider,
            regions: window.regions().iter().zip(&exposed).map(region).collect(),
        };
        let entry = vec![0; bounce_buffer_info.map_or(0, |buffer| buffer.entry_size)];
        Ok(Self { window, writer, info, exposed, entry })
    }

    /// What an initiator needs.
    pub fn info(&self) -> &TargetInfo {
        &self.info
    }

    /// Waits up to `timeout` for something to happen. Some providers receive only during this call.
    pub fn read(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let started = Instant::now();
        loop {
            match self.window.poll() {
                Some(Arrival::Connected) => return Ok(Some(Event::Connected)),
                Some(Arrival::Written(immediate)) if self.is_overtaken(immediate) => {}
                Some(Arrival::Written(immediate)) => return self.commit(immediate).map(Some),
                Some(Arrival::Lost(error)) => return Err(error.into()),
                None if started.elapsed() >= timeout => return Ok(None),
                None => self.window.wait(timeout.saturating_sub(started.elapsed())),
            }
        }
    }

    /// Whether a slot has been written again since this word of it. That names no grain, so a target
    /// that has fallen behind would apply it to the newer one, which may be only half there.
    fn is_overtaken(&self, immediate: u32) -> bool {
        let index_in = |slot: u16| {
            let (view, mut index) = (self.exposed.get(usize::from(slot))?, [0; 8]);
            view.span().slice(GRAIN_INDEX..GRAIN_INDEX + 8).copy_to(&mut index);
            Some(u64::from_ne_bytes(index))
        };
        let (slot, mut later) = (immediate as u16, self.window.unseen().map(|later| later as u16));
        self.info.bounce_buffer_info.is_none()
            && later.any(|later| {
                later == slot || index_in(later).is_some_and(|index| Some(index) < index_in(slot))
            })
    }

    fn commit(&mut self, immediate: u32) -> Result<Event, Error> {
        let Essence::Samples(shape) = self.writer.info().essence else {
            let (slot, valid_slices) = (immediate as u16, (immediate >> 16) as u16);
            let adopted = self.writer.adopt_grain(slot.into(), valid_slices);
            let (index, invalid) = adopted
                .ok_or(Error::BadWrite("a grain of another format, or to the wrong slot"))?;
            return Ok(Event::Grain { index, valid_slices, invalid });
        };
        let entry = self
            .exposed
            .get(immediate as usize)
            .ok_or(Error::BadWrite("to an entry that does not exist"))?
            .span();
        let mut header = [[0; 8]; 2];
        entry.slice(0..ENTRY_HEADER).copy_to(header.as_flattened_mut());
        let [end, count] = header.map(u64::from_ne_bytes);
        let fits = (1..=((entry.len() - ENTRY_HEADER) / shape.size()) as u64).contains(&count);
        let count = fits
            .then_some(count as usize)
            .ok_or(Error::BadWrite("a batch that is empty, or longer than the sync hint"))?;
        let planar = &mut self.entry[..count * shape.size()];
        entry.slice(ENTRY_HEADER..ENTRY_HEADER + planar.len()).copy_to(planar);
        self.writer
            .write_samples(end, planar)
            .or(Err(Error::BadWrite("samples at an index that cannot be")))?;
        Ok(Event::Samples { end, count })
    }
}
