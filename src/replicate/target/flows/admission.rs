//! Whether a target takes a flow that it is offered.

use twinlane_media::Instant;
use uuid::Uuid;

use super::{Claim, Entry, Flows};
use crate::lizard::flow::{DecodeError, Describe};
use crate::replicate::target::builder::Order;
use crate::ring::{DefinitionError, FlowDefinition, FlowError, FlowInfo, WriterOptions};

/// The most ring files; each is a mapping, of which Linux allows 65,530 by default.
const MAX_FILES: u64 = 40_000;

type Measure = fn(&FlowInfo) -> u64;

/// Why a flow is refused.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Definition(#[from] DefinitionError),
    #[error(transparent)]
    Flow(#[from] FlowError),
    #[error("another sender is sending it")]
    Taken,
    #[error("its ring is still being made")]
    Busy,
    #[error("it came from this domain")]
    Loop,
    #[error("this target takes only the flows that it has writers for")]
    Unwanted,
    #[error("its format differs from that of the target's writer")]
    Format,
    #[error("it would make {wanted} {unit}, and the receiver's limit is {limit}")]
    Limit { wanted: u64, limit: u64, unit: &'static str },
}

impl Flows {
    pub fn describe(
        &mut self,
        claim: Claim,
        describe: &Describe,
        payload: &[u8],
        now: Instant,
    ) -> Result<(), DecodeError> {
        let (route, text) = payload
            .split_at_checked(usize::from(describe.hops) * 8)
            .ok_or(DecodeError::Malformed)?;
        if self.claims.contains_key(&claim) || self.ended.contains(&claim) {
            return Ok(());
        }
        let route = route.as_chunks().0.iter().map(|hop| u64::from_le_bytes(*hop)).collect();
        let definition = FlowDefinition::parse(text);
        let id = definition.as_ref().map_or(Uuid::nil(), FlowDefinition::id);
        if let Err(refusal) = definition
            .map_err(Refusal::from)
            .and_then(|flow| self.admit(claim, describe, flow, route, now))
        {
            self.refuse(claim, id, &refusal, now);
        }
        Ok(())
    }

    fn admit(
        &mut self,
        claim: Claim,
        describe: &Describe,
        definition: FlowDefinition,
        route: Vec<u64>,
        now: Instant,
    ) -> Result<(), Refusal> {
        let id = definition.id();
        let previous = self.entries.get(&id).and_then(|entry| entry.claim);
        let rival = previous.filter(|previous| previous.peer != claim.peer);
        // A flow moves to a sender whose source is alive when that of its present one has died.
        let stalled = |entry: &Entry| {
            entry.sink.as_ref().is_some_and(|sink| sink.has_stalled_since(entry.claimed_at, now))
        };
        if rival.is_some() && !(describe.live && self.entries.get(&id).is_some_and(stalled)) {
            return Err(Refusal::Taken);
        }
        if rival.is_none() && previous.is_some_and(|previous| previous.channel > claim.channel) {
            return Ok(());
        }
        if self.builder.as_ref().is_some_and(|builder| route.contains(&builder.domain.identity())) {
            return Err(Refusal::Loop);
        }
        match self.entries.get_mut(&id) {
            Some(Entry { sink: None, .. }) => return Err(Refusal::Busy),
            Some(Entry { attached: true, info, .. }) if !info.has_format_of(&definition) => {
                return Err(Refusal::Format);
            }
            Some(Entry { sink: Some(sink), attached, .. })
                if *attached
                    || *sink.writer().definition() == definition && !sink.writer().is_gone() =>
            {
                sink.writer().check_sole()?;
                sink.writer().set_route(&route)?;
                sink.restart(previous.is_some() && rival.is_none(), &mut self.common, now);
                self.refusals.remove(&id);
                self.report_all = true;
            }
            _ => self.order(describe, definition, route)?,
        }
        match (rival, previous) {
            (Some(rival), _) => {
                self.claims.remove(&rival);
                self.refuse(rival, id, &Refusal::Taken, now);
            }
            (None, Some(replaced)) => self.forget(replaced),
            (None, None) => {}
        }
        self.claims.insert(claim, id);
        self.rings_changed = true;
        self.entries
            .entry(id)
            .and_modify(|entry| (entry.claim, entry.claimed_at) = (Some(claim), now));
        Ok(())
    }

    /// Has a new ring made, in place of any of the same ID.
    fn order(
        &mut self,
        describe: &Describe,
        definition: FlowDefinition,
        route: Vec<u64>,
    ) -> Result<(), Refusal> {
        let domain = &self.builder.as_ref().ok_or(Refusal::Unwanted)?.domain;
        let mut info = domain.plan(&definition, &WriterOptions::default())?;
        (info.commit_hint, info.sync_hint) =
            (describe.commit_hint.max(1), describe.sync_hint.max(1));
        // Flows that nobody sends make room, the oldest first, if that is enough.
        self.check_limits(&info, |entry| entry.claim.is_some() || entry.sink.is_none())?;
        while self.check_limits(&info, |_| true).is_err() {
            let orphans = self.entries.iter().filter(|(_, entry)| entry.is_orphan());
            let Some(oldest) = orphans.min_by_key(|(_, entry)| entry.claimed_at).map(|(id, _)| *id)
            else {
                break;
            };
            self.release(oldest);
        }
        self.release(info.id);
        self.insert(info.id, info, None);
        self.builder
            .iter()
            .zip([Order { definition, info, route }])
            .for_each(|(builder, order)| builder.build(order));
        Ok(())
    }

    fn check_limits(&self, new: &FlowInfo, counts: impl Fn(&Entry) -> bool) -> Result<(), Refusal> {
        let others = self
            .entries
            .iter()
            .filter(|(id, entry)| **id != new.id && !entry.attached && counts(entry));
        let all = others.map(|(_, entry)| &entry.info).chain([new]);
        let limits: [(_, _, Measure); 3] = [
            ("flows", self.options.max_flows as u64, |_| 1),
            ("bytes of rings", self.options.max_bytes, FlowInfo::ring_size),
            ("ring files", MAX_FILES, |info| info.ring_files().into()),
        ];
        limits.into_iter().try_for_each(|(unit, limit, measure)| {
            match all.clone().map(measure).sum() {
                wanted if wanted > limit => Err(Refusal::Limit { wanted, limit, unit }),
                _ => Ok(()),
            }
        })
    }
}
