//! Taking in one poll's worth of one link.

use std::ops::Range;

use twinlane_media::{Body, InMemory, Instant, Landing, Receiver};
use twinlane_memory::Shared;

use super::flows::{Claim, Flows};
use super::sink::Filling;
use crate::lizard::flow::{Admission, DecodeError, Hello, Offer, Record, Slices, Writer};
use crate::replicate::PeerId;

/// What became of the essence that a link brought: the bytes that were new, and its frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Brought {
    pub bytes_first: u64,
    pub late: u64,
    pub duplicate: u64,
    pub repaired: u64,
}

impl Brought {
    fn count(&mut self, sink: &Filling<'_>, index: u64, resent: bool, new: usize) {
        self.bytes_first += new as u64;
        match new {
            0 if sink.has_lost(index) => self.late += 1,
            0 => self.duplicate += 1,
            _ => self.repaired += u64::from(resent),
        }
    }
}

/// What a link is in its session.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub peer: Option<PeerId>,
    pub leg: u8,
    pub group: bool,
    pub writer: Writer,
}

pub struct Reception<'a> {
    flows: &'a mut Flows,
    origin: Origin,
    brought: &'a mut Brought,
    now: Instant,
    pub hello: Option<Hello>,
    pub error: Option<DecodeError>,
}

impl<'a> Reception<'a> {
    pub fn new(
        flows: &'a mut Flows,
        origin: Origin,
        brought: &'a mut Brought,
        now: Instant,
    ) -> Self {
        Self { flows, origin, brought, now, hello: None, error: None }
    }

    fn take(
        &mut self,
        frame: &[u8],
        placed: Option<&mut dyn Body>,
    ) -> Result<Option<()>, DecodeError> {
        let (record, payload) = Record::decode(frame)?;
        let (now, flows, brought) = (self.now, &mut *self.flows, &mut *self.brought);
        let Origin { peer, leg, group, .. } = self.origin;
        let Some(peer) = peer.filter(|_| !matches!(record, Record::Hello(_))) else {
            if let Record::Hello(hello) = record {
                self.hello = Some(hello);
            }
            return Ok(None);
        };
        let claim = |channel| Claim { peer, channel };
        match (record, placed) {
            (Record::Slices(slices), Some(body)) => {
                flows.with(claim(slices.channel), now, |sink| {
                    sink.land(&slices, body, false).map(|new| brought.bytes_first += new as u64)
                })
            }
            (Record::Slices(slices), None) => flows.with(claim(slices.channel), now, |sink| {
                let new = sink.land(&slices, &mut InMemory::new(payload), true);
                new.map(|new| brought.count(sink, slices.index, slices.resent, new))
            }),
            (_, Some(_)) => Err(DecodeError::Malformed),
            (Record::Samples(samples), _) => flows.with(claim(samples.channel), now, |sink| {
                let new = sink.land_samples(&samples, payload);
                new.map(|new| brought.count(sink, samples.index, samples.resent, new))
            }),
            (Record::Verdict(verdict), _) => {
                flows.with(claim(verdict.channel), now, |sink| sink.judge(&verdict))
            }
            (Record::Sent(sent), _) => flows.with(claim(sent.channel), now, |sink| {
                sink.mark(leg, &sent, group);
                Ok(())
            }),
            (Record::Skip(skip), _) => flows.with(claim(skip.channel), now, |sink| {
                sink.skip_to(skip.index, skip.absence);
                Ok(())
            }),
            (Record::Begin(begin), _) => flows.with(claim(begin.channel), now, |sink| {
                sink.begin(begin.index);
                Ok(())
            }),
            (Record::Describe(describe), _) => {
                flows.describe(claim(describe.channel), &describe, payload, now).map(Some)
            }
            (Record::End(end), _) => {
                flows.end(claim(end.channel), now);
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// What a header that a peer writes the payload of says, unless it counts for nothing.
    fn written(&self, header: &[u8]) -> Result<Option<(Claim, Slices)>, DecodeError> {
        let (Record::Slices(slices), _) = Record::decode(header)? else {
            return Err(DecodeError::Malformed);
        };
        Ok(self.origin.peer.map(|peer| (Claim { peer, channel: slices.channel }, slices)))
    }

    /// Keeps the first error, after which nothing more is done.
    fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<Option<T>, DecodeError>,
    ) -> Option<T> {
        self.error.is_none().then(|| work(self))?.unwrap_or_else(|error| {
            self.error = Some(error).filter(|error| !matches!(error, DecodeError::Unknown(_)));
            None
        })
    }
}

impl Receiver for Reception<'_> {
    fn frame(&mut self, frame: Shared) {
        self.attempt(|this| this.take(&frame, None));
    }

    fn place(&mut self, header: &[u8], body: &mut dyn Body) {
        self.attempt(|this| this.take(header, Some(body)));
    }

    fn admit(&mut self, header: &[u8], len: usize, most: usize) -> Landing<'_> {
        let offer = Offer { writer: self.origin.writer, len, most };
        let Some((claim, slices)) = self.attempt(|this| this.written(header)) else {
            return Landing::Done;
        };
        match self
            .attempt(|this| this.flows.with(claim, this.now, |sink| sink.admit(&slices, offer)))
        {
            Some(Admission::Bytes(bytes)) => {
                self.flows.payload(claim, slices.index).map_or(Landing::Done, |payload| {
                    Landing::At(bytes.start - slices.offset as usize, payload.slice(bytes))
                })
            }
            Some(Admission::Later) => Landing::Later,
            Some(Admission::Done) | None => Landing::Done,
        }
    }

    fn landed(&mut self, header: &[u8], part: Range<usize>) {
        let new = self.attempt(|this| {
            let Some((claim, slices)) = this.written(header)? else { return Ok(None) };
            this.flows
                .with(claim, this.now, |sink| Ok(sink.landed(&slices, part, this.origin.writer)))
        });
        self.brought.bytes_first += new.unwrap_or(0) as u64;
    }
}
