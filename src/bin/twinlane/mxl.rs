//! `twinlane mxl`: one end of MXL Fabrics, with the flags of `mxl-fabrics-demo`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use twinlane::mxl::{Binding, Error, Event, Initiator, Provider, Target, TargetInfo};
use twinlane::replicate::Tally;
use twinlane::ring::{
    AccessError, Domain, Essence, FlowDefinition, FlowError, Uuid, WriterOptions,
};

use crate::output::log;
use crate::process::{self, Lifetime};

/// How often an initiator reads its target's file again.
const REREAD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Mxl {
    /// Send, rather than receive
    #[arg(short, long)]
    initiator: bool,
    /// The directory of the flows
    #[arg(short, long, value_name = "DIR")]
    domain: PathBuf,
    /// To receive, the file of a flow's definition; to send, a flow's ID
    #[arg(short, long, value_name = "FILE|ID")]
    flow: String,
    /// To receive, a file of MXL's writer options
    #[arg(long, value_name = "FILE")]
    flow_options: Option<PathBuf>,
    /// efa, verbs, tcp or shm [default: the target's; to receive, the first of these that there is]
    #[arg(short, long)]
    provider: Option<Provider>,
    /// An address of this host, or for shm, a name
    #[arg(short, long)]
    node: Option<String>,
    /// A port of this host, or for shm, a name of its own for each end
    #[arg(short, long)]
    service: Option<String>,
    /// To receive, a file to write the target's JSON to; to send, that JSON, its base64, or @FILE,
    /// which is read again in case the target restarts
    #[arg(short, long, value_name = "INFO", required_if_eq("initiator", "true"))]
    target_info: Option<String>,
    /// Allow addresses off loopback, with no authentication or encryption
    #[arg(long)]
    trusted_network: bool,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Mxl {
    pub fn run(self) -> Result<()> {
        let Self { provider, trusted_network, .. } = self;
        let binding = Binding {
            provider,
            node: self.node.clone(),
            service: self.service.clone(),
            trusted_network,
        };
        let (domain, mut journal) = (Domain::open(&self.domain)?, Journal::default());
        let tally = if self.initiator {
            self.send(&domain, &binding, &mut journal)
        } else {
            self.receive(&domain, &binding, &mut journal)
        }?;
        // A target is not told what its initiator has skipped.
        let lost = if self.initiator { format!(", {} lost", tally.lost) } else { String::new() };
        log(format_args!("{} delivered, {} invalid{lost}", tally.delivered, tally.invalid));
        let failed = !process::interrupted() && tally == Tally::default() && journal.last.is_some();
        ensure!(!failed, "nothing was transferred: {}", journal.last.unwrap_or_default());
        Ok(())
    }

    fn receive(&self, domain: &Domain, binding: &Binding, journal: &mut Journal) -> Result<Tally> {
        let options =
            self.flow_options.as_ref().map(writer_options).transpose()?.unwrap_or_default();
        let writer = domain.writer_with(&FlowDefinition::read(&self.flow)?, &options)?;
        let (essence, mut target, mut tally) =
            (writer.info().essence, Target::new(writer, binding)?, Tally::default());
        if let Some(path) =
            self.target_info.as_ref().map(|path| path.strip_prefix('@').unwrap_or(path))
        {
            std::fs::write(path, target.info().to_string())
                .with_context(|| format!("cannot write {path}"))?;
        }
        writeln!(io::stdout(), "Target info: {}", target.info().to_base64())?;
        while !self.lifetime.is_over() {
            match target.read(Lifetime::PATIENCE) {
                Ok(Some(Event::Connected)) => journal.note("an initiator has connected"),
                Ok(Some(Event::Grain { invalid: true, .. })) => tally.invalid += 1,
                Ok(Some(Event::Grain { valid_slices, .. })) => {
                    tally.delivered += u64::from(
                        matches!(essence, Essence::Grains(shape) if shape.slices == valid_slices),
                    )
                }
                Ok(Some(Event::Samples { count, .. })) => tally.delivered += count as u64,
                Ok(_) => {}
                Err(error) => journal.note(error),
            }
        }
        Ok(tally)
    }

    fn send(&self, domain: &Domain, binding: &Binding, journal: &mut Journal) -> Result<Tally> {
        let flow =
            Uuid::try_parse(self.flow.trim()).context("to send, --flow must be a flow's ID")?;
        let text = self.target_info.as_deref().unwrap_or_default();
        let file = text.strip_prefix('@');
        let mut target: TargetInfo = match file {
            Some(path) => TargetInfo::read(path).with_context(|| path.to_owned())?,
            None => text.parse()?,
        };
        let (mut tally, mut read_at) = (Tally::default(), Instant::now());
        while !self.lifetime.is_over() {
            let mut initiator = match domain.reader(flow) {
                Err(error @ FlowError::NotFound(_)) => {
                    journal.note(error);
                    self.lifetime.sleep(Lifetime::PATIENCE);
                    continue;
                }
                reader => Initiator::new(reader?, target.clone(), binding)?,
            };
            journal.note("connecting");
            while !self.lifetime.is_over() {
                // A restarted target has new keys. A pipe would block if it were read again.
                if let Some(path) = file.filter(|_| read_at.elapsed() >= REREAD) {
                    read_at = Instant::now();
                    let is_file = std::fs::metadata(path).is_ok_and(|file| file.is_file());
                    if is_file
                        && let Ok(new) = TargetInfo::read(path)
                        && new != target
                    {
                        journal.note("the target info has changed");
                        target = new;
                        break;
                    }
                }
                match initiator.progress(Lifetime::PATIENCE) {
                    Ok(()) if initiator.is_connected() => journal.note("connected"),
                    Ok(()) => {}
                    Err(Error::Access(AccessError::Gone)) => break,
                    Err(error) => journal.note(error),
                }
            }
            tally += initiator.tally();
        }
        Ok(tally)
    }
}

/// Logs each change of state once.
#[derive(Default)]
struct Journal {
    last: Option<String>,
}

impl Journal {
    fn note(&mut self, state: impl ToString) {
        let state = state.to_string();
        if self.last.as_ref() != Some(&state) {
            log(self.last.insert(state));
        }
    }
}

fn writer_options(path: &PathBuf) -> Result<WriterOptions> {
    let read = || {
        let bytes = std::fs::read(path)?;
        let options: serde_json::Map<_, _> =
            serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)?;
        let hint = |name: &str| match options
            .get(name)
            .map(|value| value.as_f64().filter(|hint| hint.fract() == 0.0))
        {
            None => Ok(None),
            Some(Some(hint @ 1.0..=4e9)) => Ok(Some(hint as u32)),
            Some(_) => bail!("{name} must be a whole number from 1 on"),
        };
        Ok(WriterOptions {
            commit_hint: hint("maxCommitBatchSizeHint")?,
            sync_hint: hint("maxSyncBatchSizeHint")?,
        })
    };
    read().map_err(|error: anyhow::Error| error.context(path.display().to_string()))
}
