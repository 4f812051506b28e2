//! Taking in one poll's worth of one link.

use std::ops::Range;

use twinlane_media::{Body, InMemory, Instant, Landing, Receiver};
use twinlane_memory::Shared;

use super::flows::{Claim, Flows};
use crate::lizard::flow::{Admission, DecodeError, Hello, Offer, Record, Slices, Writer};
use crate::replicate::PeerId;

pub struct Reception<'a> {
    flows: &'a mut Flows,
    peer: Option<PeerId>,
    writer: Writer,
    now: Instant,
    pub hello: Option<Hello>,
    pub error: Option<DecodeError>,
    pub bytes_first: u64,
}

impl<'a> Reception<'a> {
    pub fn new(flows: &'a mut Flows, peer: Option<PeerId>, writer: Writer, now: Instant) -> Self {
        Self { flows, peer, writer, now, hello: None, error: None, bytes_first: 0 }
    }

    /// Says how many bytes were new.
    fn take(
        &mut self,
        frame: &[u8],
        placed: Option<&mut dyn Body>,
    ) -> Result<Option<usize>, DecodeError> {
        let (record, payload) = Record::decode(frame)?;
        let (now, flows) = (self.now, &mut *self.flows);
        let Some(peer) = self.peer.filter(|_| !matches!(record, Record::Hello(_))) else {
            if let Record::Hello(hello) = record {
                self.hello = Some(hello);
            }
            return Ok(None);
        };
        let claim = |channel| Claim { peer, channel };
        match (record, placed) {
            (Record::Slices(slices), Some(body)) => {
                flows.with(claim(slices.channel), now, |sink| sink.land(&slices, body, false))
            }
            (Record::Slices(slices), None) => flows.with(claim(slices.channel), now, |sink| {
                sink.land(&slices, &mut InMemory::new(payload), true)
            }),
            (_, Some(_)) => Err(DecodeError::Malformed),
            (Record::Samples(samples), _) => {
                flows.with(claim(samples.channel), now, |sink| sink.land_samples(&samples, payload))
            }
            (Record::Verdict(verdict), _) => {
                flows.with(claim(verdict.channel), now, |sink| sink.judge(&verdict).map(|()| 0))
            }
            (Record::Skip(skip), _) => flows.with(claim(skip.channel), now, |sink| {
                sink.skip_to(skip.index, skip.absence);
                Ok(0)
            }),
            (Record::Begin(begin), _) => flows.with(claim(begin.channel), now, |sink| {
                sink.begin(begin.index);
                Ok(0)
            }),
            (Record::Describe(describe), _) => {
                flows.describe(claim(describe.channel), &describe, payload, now).map(|()| None)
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
        Ok(self.peer.map(|peer| (Claim { peer, channel: slices.channel }, slices)))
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
        self.bytes_first += self.attempt(|this| this.take(&frame, None)).unwrap_or(0) as u64;
    }

    fn place(&mut self, header: &[u8], body: &mut dyn Body) {
        self.bytes_first += self.attempt(|this| this.take(header, Some(body))).unwrap_or(0) as u64;
    }

    fn admit(&mut self, header: &[u8], len: usize, most: usize) -> Landing<'_> {
        let offer = Offer { writer: self.writer, len, most };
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
            this.flows.with(claim, this.now, |sink| Ok(sink.landed(&slices, part, this.writer)))
        });
        self.bytes_first += new.unwrap_or(0) as u64;
    }
}
