//! Samples in a ring: each channel is a ring of its own, one after another in one file.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use twinlane_memory::LiveView;

use super::{AccessError, FlowReader, FlowWriter, SampleShape};

/// Where some samples of one channel are in the file: before the ring wraps, and after.
pub(super) fn pieces(
    shape: SampleShape,
    length: u32,
    samples: &Range<u64>,
) -> impl Fn(usize) -> [Range<usize>; 2] + use<> {
    let word = shape.word as usize;
    let (ring, size) = (length as usize * word, (samples.end - samples.start) as usize * word);
    let start = (samples.start % u64::from(length)) as usize * word;
    let first = size.min(ring - start);
    move |channel| {
        [
            channel * ring + start..channel * ring + start + first,
            channel * ring..channel * ring + size - first,
        ]
    }
}

/// Samples that were readable when they were asked for. The writer may overwrite them at any time.
#[derive(Clone, Debug)]
pub struct Samples<'a> {
    reader: &'a FlowReader,
    shape: SampleShape,
    range: Range<u64>,
}

impl<'a> Samples<'a> {
    pub(crate) fn new(reader: &'a FlowReader, range: Range<u64>) -> Result<Self, AccessError> {
        let samples = Self { reader, shape: reader.files.sample_shape()?, range };
        samples.check().map(|()| samples)
    }

    /// The size of all channels together.
    pub fn size(&self) -> usize {
        (self.range.end - self.range.start) as usize * self.shape.size()
    }

    /// Copies every channel, one after another, into [`size`](Self::size) bytes, and checks that
    /// nothing was overwritten meanwhile.
    pub fn copy_to(&self, mut planar: &mut [u8]) -> Result<(), AccessError> {
        if planar.len() != self.size() {
            return Err(AccessError::OutOfRange);
        }
        let file = self.reader.files.essence[0].span();
        let pieces = (0..self.shape.channels as usize).flat_map(pieces(
            self.shape,
            self.reader.info().length,
            &self.range,
        ));
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            let (part, rest) = planar.split_at_mut(piece.len());
            file.slice(piece).copy_to(part);
            planar = rest;
        }
        self.check().map_err(|_| AccessError::TooLate)
    }

    /// Views of one channel, before and after the ring wraps. What was read from them counts only
    /// if [`check`](Self::check) passes afterwards.
    pub fn views(&self, channel: u32) -> Result<[LiveView; 2], AccessError> {
        if channel >= self.shape.channels {
            return Err(AccessError::OutOfRange);
        }
        let pieces = pieces(self.shape, self.reader.info().length, &self.range)(channel as usize);
        Ok(pieces.map(|piece| LiveView::new(self.reader.files.essence[0].clone(), piece)))
    }

    /// Whether all that has been read of the samples so far is what the writer committed.
    pub fn check(&self) -> Result<(), AccessError> {
        fence(Ordering::Acquire);
        match self.reader.head() {
            Some(head) if self.range.end > head => Err(AccessError::TooEarly),
            Some(head) if head - self.range.start > self.reader.info().capacity().into() => {
                Err(AccessError::TooLate)
            }
            Some(_) => Ok(()),
            None => Err(AccessError::TooEarly),
        }
    }
}

/// Samples that are open for writing.
#[derive(Debug)]
pub struct SamplesMut<'a> {
    pub(super) writer: &'a mut FlowWriter,
    pub(super) shape: SampleShape,
    pub(super) range: Range<u64>,
}

impl SamplesMut<'_> {
    /// Copies in all the samples of one channel.
    pub fn write(&mut self, channel: u32, bytes: &[u8]) -> Result<(), AccessError> {
        let [first, second] =
            pieces(self.shape, self.writer.info().length, &self.range)(channel as usize);
        if channel >= self.shape.channels || bytes.len() != first.len() + second.len() {
            return Err(AccessError::OutOfRange);
        }
        let (file, (before, after)) = (&self.writer.files.essence[0], bytes.split_at(first.len()));
        file.span_mut().slice(first).copy_from(before.into());
        file.span_mut().slice(second).copy_from(after.into());
        Ok(())
    }

    /// Commits them.
    pub fn commit(self) {
        self.writer.publish_samples(self.range.end);
    }
}
