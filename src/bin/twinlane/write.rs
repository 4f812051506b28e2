//! `twinlane write`

use std::io::{self, Write as _};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use twinlane::ring::{
    Domain, Essence, FlowDefinition, FlowWriter, GrainShape, SampleShape, Uuid, WriterOptions,
};

use crate::pattern::Pattern;
use crate::process::{Lifetime, seconds};

/// How much of a grain is read from standard input at once.
const CHUNK: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Write {
    /// The directory for the flow, normally under /dev/shm; made if it is missing
    #[arg(long, value_name = "DIR")]
    domain: PathBuf,
    /// A flow definition, or a preset such as 1080p50, 1080i25, 2160p50-alpha, audio16 or data
    #[arg(long, value_name = "FILE|PRESET")]
    flow: PathBuf,
    /// The ID of a preset's flow [default: a new one, which is printed]
    #[arg(long)]
    id: Option<Uuid>,
    /// Write a test signal, which `read --verify` checks, in place of standard input
    #[arg(long)]
    pattern: bool,
    /// Commit this many slices or samples at a time [default: a grain, or 10 ms]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// Stop after this many grains or samples
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Seconds from making the flow to its first commit, for readers and mirrors to join
    #[arg(long, value_name = "N", value_parser = seconds, default_value = "0.5")]
    lead: Duration,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Write {
    pub fn run(self) -> Result<()> {
        let definition = self.definition()?;
        let options = WriterOptions { commit_hint: self.batch, sync_hint: self.batch };
        let writer = Domain::create(&self.domain)?.writer_with(&definition, &options)?;
        writeln!(io::stdout(), "{}", definition.id())?;
        let info = *writer.info();
        let pattern = self.pattern.then(|| Pattern::new(&info));
        // The flow's time begins when its input does.
        if !self.lifetime.sleep(self.lead) || pattern.is_none() && !wait_for_input(&self.lifetime)?
        {
            return Ok(());
        }
        let first = info.rate.current_index() + 1;
        let indices = first..first.saturating_add(self.count.unwrap_or(u64::MAX));
        let mut pen = Pen {
            writer,
            pattern,
            lifetime: self.lifetime,
            buffer: Vec::new(),
            last_commit: Instant::now(),
        };
        let result = match info.essence {
            Essence::Grains(shape) => pen.grains(shape, indices),
            Essence::Samples(shape) => pen.samples(shape, indices),
        };
        // The flow goes with its writer, so readers get the time to finish.
        self.lifetime.sleep(info.history().min(Duration::from_secs(1)));
        result
    }

    fn definition(&self) -> Result<FlowDefinition> {
        let name = self.flow.to_string_lossy();
        let preset = FlowDefinition::preset_with_id(&name, self.id.unwrap_or_else(Uuid::new_v4));
        let is_file = Path::new(&self.flow).metadata().is_ok_and(|file| !file.is_dir());
        if !is_file {
            return preset.with_context(|| format!("{name} is neither a file nor a usable preset"));
        }
        let definition = FlowDefinition::read(&self.flow).with_context(|| name.into_owned())?;
        ensure!(
            self.id.is_none_or(|id| id == definition.id()),
            "--id is for presets; the file gives {}",
            definition.id()
        );
        Ok(definition)
    }
}

/// Writes a flow in real time.
struct Pen {
    writer: FlowWriter,
    pattern: Option<Pattern>,
    lifetime: Lifetime,
    buffer: Vec<u8>,
    last_commit: Instant,
}

impl Pen {
    fn grains(&mut self, shape: GrainShape, indices: Range<u64>) -> Result<()> {
        let batch = self.writer.info().commit_hint.min(shape.slices.into()) as u16;
        let period = self.writer.info().rate.duration_of(1);
        for index in indices {
            if self.pattern.is_none() && !self.read_grain(index, shape.size())? {
                break;
            }
            for start in (0..shape.slices).step_by(batch.into()) {
                let slices = start..(start + batch).min(shape.slices);
                if let Some(pattern) = &self.pattern {
                    let mut grain = self.writer.open_grain(index)?;
                    shape
                        .planes(slices.clone())
                        .into_iter()
                        .try_for_each(|plane| pattern.fill(&mut grain, index, plane))?;
                }
                let share = |slices: u16| period * slices.into() / shape.slices.into();
                if !self.wait_until(index, share(start), share(batch)) {
                    return Ok(());
                }
                self.writer.open_grain(index)?.commit_slices(slices.end);
            }
        }
        Ok(())
    }

    /// Says whether there was another grain.
    fn read_grain(&mut self, index: u64, size: usize) -> Result<bool> {
        for offset in (0..size).step_by(CHUNK) {
            let wanted = CHUNK.min(size - offset);
            let got = self.read(wanted)?;
            if got < wanted {
                let left_over = offset + got;
                ensure!(
                    left_over == 0 || self.lifetime.is_over(),
                    "the input ends {left_over} bytes into a grain of {size}"
                );
                return Ok(false);
            }
            self.writer.open_grain(index)?.write(offset, &self.buffer[..got])?;
        }
        Ok(true)
    }

    fn samples(&mut self, shape: SampleShape, indices: Range<u64>) -> Result<()> {
        let info = *self.writer.info();
        ensure!(
            info.commit_hint <= info.capacity(),
            "a batch can be at most {} samples",
            info.capacity()
        );
        let (mut planar, period) = (Vec::new(), info.rate.duration_of(info.commit_hint.into()));
        for start in indices.clone().step_by(info.commit_hint as usize) {
            let wanted = (indices.end - start).min(info.commit_hint.into()) as usize * shape.size();
            let got = if self.pattern.is_some() { wanted } else { self.read(wanted)? };
            let (end, left_over) = (start + (got / shape.size()) as u64, got % shape.size());
            if end > start && !self.wait_until(end, Duration::ZERO, period) {
                break;
            }
            if let Some(pattern) = &self.pattern {
                pattern.write(&mut self.writer, start..end)?;
            } else if end > start {
                transpose(
                    &self.buffer[..got - left_over],
                    shape.channels as usize,
                    shape.word as usize,
                    &mut planar,
                );
                self.writer.write_samples(end, &planar)?;
            }
            match left_over {
                _ if got == wanted => {}
                1.. if !self.lifetime.is_over() => {
                    bail!("the input ends {left_over} bytes into a sample of {}", shape.size())
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Waits for `offset` past the time of `index`. Input that is late catches up at twice the
    /// rate, as a burst could overrun the readers.
    fn wait_until(&mut self, index: u64, offset: Duration, period: Duration) -> bool {
        let due = Duration::from_nanos(self.writer.info().rate.time_of(index)) + offset;
        let early = due.saturating_sub(Duration::from_nanos(twinlane::ring::tai_now()));
        let go_on =
            self.lifetime.sleep(early.max((period / 2).saturating_sub(self.last_commit.elapsed())));
        self.last_commit = Instant::now();
        go_on
    }

    /// Reads `len` bytes into the buffer, or fewer at the end of the input or of the command.
    fn read(&mut self, len: usize) -> Result<usize> {
        self.buffer.resize(len.max(self.buffer.len()), 0);
        let mut got = 0;
        while got < len && wait_for_input(&self.lifetime)? {
            match rustix::io::read(io::stdin(), &mut self.buffer[got..len])
                .context("cannot read standard input")?
            {
                0 => break,
                more => got += more,
            }
        }
        Ok(got)
    }
}

/// Says whether standard input became readable before the command's end.
fn wait_for_input(lifetime: &Lifetime) -> Result<bool> {
    let (input, patience) = (io::stdin(), Timespec::try_from(Lifetime::PATIENCE)?);
    while !lifetime.is_over() {
        if rustix::io::retry_on_intr(|| {
            rustix::event::poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&patience))
        })? > 0
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Turns rows of `columns` words into columns: interleaved samples into planar ones, or back.
pub fn transpose(rows: &[u8], columns: usize, word: usize, output: &mut Vec<u8>) {
    output.clear();
    for column in 0..columns {
        rows.chunks_exact(columns * word)
            .for_each(|row| output.extend_from_slice(&row[column * word..][..word]));
    }
}
