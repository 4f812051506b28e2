//! `twinlane read`

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use twinlane::ring::{AccessError, Domain, Essence, FlowError, FlowKind, FlowReader, Uuid};

use crate::output::{log, print_json};
use crate::pattern::Pattern;
use crate::process::Lifetime;
use crate::write::transpose;

/// A gap longer than this is left out of the output, rather than filled.
const LONGEST_FILL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Read {
    /// The directory of the flow
    #[arg(long, value_name = "DIR")]
    domain: PathBuf,
    /// The flow's ID or label. It need not exist yet
    #[arg(long, value_name = "ID")]
    flow: String,
    /// Check the test signal of `write --pattern`, in place of copying
    #[arg(long)]
    verify: bool,
    /// Print the result of --verify as JSON
    #[arg(long, requires = "verify")]
    json: bool,
    /// Stop after this many grains or samples
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    lifetime: Lifetime,
}

/// Grains or samples, by what a reader found.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Findings {
    pub good: u64,
    /// Marked invalid; or, of a test signal, silent.
    pub invalid: u64,
    /// No longer in the ring: this reader was too slow, or the flow jumped ahead.
    pub missed: u64,
    /// Marked valid, but not the test signal.
    pub torn: u64,
}

/// Reads a flow in order, a grain or a batch at a time.
pub struct Follower {
    reader: FlowReader,
    pattern: Option<Pattern>,
    pub next: u64,
    pub findings: Findings,
    /// What was last read, with audio in planar order.
    bytes: Vec<u8>,
}

impl Follower {
    pub fn new(reader: FlowReader, first: u64, verify: bool) -> Self {
        let pattern = verify.then(|| Pattern::new(reader.info()));
        Self { reader, pattern, next: first, findings: Findings::default(), bytes: Vec::new() }
    }

    /// Waits for the next grain or sample, and says whether it has come.
    pub fn wait(&self, timeout: Duration) -> Result<bool, AccessError> {
        let result = match self.reader.info().kind {
            FlowKind::Audio => self.reader.wait_samples(self.next + 1, 1, timeout).map(drop),
            _ => self.reader.wait_grain(self.next, u16::MAX, timeout).map(drop),
        };
        match result {
            // A writer that has moved on will not finish this grain.
            Err(AccessError::TooEarly) => Ok(self.reader.head() > Some(self.next)),
            Ok(()) | Err(AccessError::TooLate) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Reads what has come, but not past `end`. Gives its indices, and its bytes if it is usable.
    pub fn take(&mut self, end: u64) -> (Range<u64>, Option<&[u8]>) {
        let (info, start) = (*self.reader.info(), self.next);
        let head = self.reader.head().unwrap_or(start);
        let batch = if info.kind == FlowKind::Audio {
            head.saturating_sub(start).min(info.capacity().div_ceil(8).into())
        } else {
            1
        };
        self.next = (start + batch.max(1)).min(end);
        self.bytes.resize((self.next - start) as usize * info.unit_size(), 0);
        let whole = match info.kind {
            FlowKind::Audio => self
                .reader
                .samples(self.next, (self.next - start) as usize)
                .and_then(|samples| samples.copy_to(&mut self.bytes))
                .map(|()| true),
            _ => self.reader.grain(start).and_then(|grain| {
                if grain.is_whole() {
                    grain.copy_to(0, &mut self.bytes).map(|()| true)
                } else {
                    Ok(false)
                }
            }),
        };
        match whole {
            Ok(true) => self.check(start..self.next),
            Err(AccessError::TooLate) => {
                // The oldest is about to go too.
                self.next = head.saturating_sub((info.capacity() / 2).into()).clamp(self.next, end);
                self.findings.missed += self.next - start;
            }
            _ => self.findings.invalid += self.next - start,
        }
        (start..self.next, (whole == Ok(true)).then_some(&self.bytes))
    }

    fn check(&mut self, indices: Range<u64>) {
        let count = indices.end - indices.start;
        match (&self.pattern, self.reader.info().essence) {
            (Some(pattern), Essence::Samples(shape))
                if !pattern.matches(indices.clone(), &self.bytes) =>
            {
                let mut interleaved = Vec::new();
                transpose(&self.bytes, count as usize, shape.word as usize, &mut interleaved);
                for (index, sample) in indices.zip(interleaved.chunks(shape.size())) {
                    *match pattern.matches(index..index + 1, sample) {
                        true => &mut self.findings.good,
                        false if sample.iter().all(|byte| *byte == 0) => &mut self.findings.invalid,
                        false => &mut self.findings.torn,
                    } += 1;
                }
            }
            (Some(pattern), Essence::Grains(_)) if !pattern.matches(indices, &self.bytes) => {
                self.findings.torn += 1
            }
            _ => self.findings.good += count,
        }
    }
}

impl Read {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.verify || !io::stdout().is_terminal(),
            "raw essence is not for a terminal: redirect it, or use --verify"
        );
        let Some((reader, first)) = self.open()? else {
            bail!("nothing was written to a flow {:?} in {}", self.flow, self.domain.display())
        };
        let (info, end) = (*reader.info(), first.saturating_add(self.count.unwrap_or(u64::MAX)));
        let mut follower = Follower::new(reader, first, self.verify);
        // Past the line buffering of `Stdout`.
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        self.lifetime.enforce();
        let mut interleaved = Vec::new();
        while follower.next < end && !self.lifetime.is_over() {
            match follower.wait(Lifetime::PATIENCE) {
                Ok(true) => {}
                Ok(false) => continue,
                Err(end) => {
                    log(end);
                    break;
                }
            }
            let (indices, bytes) = follower.take(end);
            let count = indices.end - indices.start;
            match (bytes, info.essence) {
                _ if self.verify => {}
                (Some(planar), Essence::Samples(shape)) => {
                    transpose(planar, count as usize, shape.word as usize, &mut interleaved);
                    output.write_all(&interleaved)?;
                }
                (Some(grain), _) => output.write_all(grain)?,
                // Zeros keep what follows at its time.
                (None, _) if info.rate.duration_of(count) <= LONGEST_FILL => {
                    io::copy(
                        &mut io::Read::take(io::repeat(0), count * info.unit_size() as u64),
                        &mut output,
                    )?;
                }
                (None, _) => {}
            }
        }
        let Findings { good, invalid, missed, torn } = follower.findings;
        let unit = if info.kind == FlowKind::Audio { "samples" } else { "grains" };
        let summary = format!(
            "{good} {unit} good, {invalid} invalid, {missed} gone from the ring, {torn} torn"
        );
        if self.json {
            print_json(&follower.findings)?;
        }
        ensure!(invalid + missed + torn == 0, summary);
        log(summary);
        Ok(())
    }

    /// Waits for the flow and its first commit.
    fn open(&self) -> Result<Option<(FlowReader, u64)>> {
        let (mut announced, mut unreadable) = (false, None);
        loop {
            if let Some(reader) = self.find(&mut unreadable)? {
                while !self.lifetime.is_over() {
                    match reader.wait_start(Lifetime::PATIENCE) {
                        Ok(first) => return Ok(Some((reader, first))),
                        Err(AccessError::TooEarly) => {}
                        Err(_) => break,
                    }
                }
            } else if !std::mem::replace(&mut announced, true) {
                log(format_args!(
                    "waiting for the flow {:?} in {}",
                    self.flow,
                    self.domain.display()
                ));
                unreadable
                    .iter()
                    .for_each(|error| log(format_args!("a flow cannot be read: {error}")));
            }
            if !self.lifetime.sleep(Lifetime::PATIENCE) {
                return Ok(None);
            }
        }
    }

    fn find(&self, unreadable: &mut Option<FlowError>) -> Result<Option<FlowReader>> {
        if !self.domain.exists() {
            return Ok(None);
        }
        let domain = Domain::open(&self.domain)?;
        if let Ok(id) = Uuid::try_parse(self.flow.trim()) {
            return match domain.reader(id) {
                Err(FlowError::NotFound(_)) => Ok(None),
                reader => Ok(Some(reader?)),
            };
        }
        let readers = domain
            .flows()?
            .into_iter()
            .filter_map(|id| domain.reader(id).map_err(|error| *unreadable = Some(error)).ok());
        let mut labelled = readers.filter(|reader| reader.definition().label() == self.flow);
        match (labelled.next(), labelled.next()) {
            (Some(one), Some(other)) => {
                bail!("both {} and {} have that label; give the ID", one.info().id, other.info().id)
            }
            (reader, _) => Ok(reader),
        }
    }
}
