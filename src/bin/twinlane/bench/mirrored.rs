//! An initiator and a target, each on its own thread, with real rings.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use twinlane::replicate::{Arrival, Initiator, LegAddress, Options, Target};
use twinlane::ring::{Domain, Essence, FlowReader, FlowWriter};

use super::measure::Run;
use super::{Legs, Work};
use crate::process;

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Pair<'a> {
    work: &'a Work,
    legs: Vec<LegAddress>,
    here: Domain,
    writer: FlowWriter,
    /// The target's ring, to write and to read.
    sink: Option<FlowWriter>,
    result: FlowReader,
    /// Transfers so far.
    sent: u64,
    /// One transfer. Writing it is not the transport's work, so only its ends are renewed.
    payload: Vec<u8>,
}

impl<'a> Pair<'a> {
    pub fn new(work: &'a Work, legs: Legs, directory: &Path) -> Result<Self> {
        let domain = |name| {
            Ok::<_, anyhow::Error>(Domain::create(directory.join(name))?.with_history(work.history))
        };
        let (here, there) = (domain("here")?, domain("there")?);
        let (mut writer, sink) =
            (here.writer(&work.definition)?, Some(there.writer(&work.definition)?));
        let legs = match legs {
            Legs::Tcp => vec!["tcp://127.0.0.1:0".parse()?],
            Legs::TwoTcp => vec!["tcp://127.0.0.1:0".parse()?; 2],
            Legs::Udp => vec!["udp://127.0.0.1:0?mtu=1500".parse()?],
            Legs::TwoUdp => vec!["udp://127.0.0.1:0?mtu=1500".parse()?; 2],
            Legs::FabricTcp => vec!["fabric+tcp://127.0.0.1:0".parse()?],
            Legs::TwoFabricTcp => vec!["fabric+tcp://127.0.0.1:0".parse()?; 2],
            Legs::FabricShm => vec!["fabric+shm://127.0.0.1:0".parse()?],
            Legs::Local => vec![LegAddress::Local(directory.join("leg"))],
        };
        let payload: Vec<u8> =
            (0..work.transfer_size()).map(|offset| (offset % 251) as u8).collect();
        if let Essence::Grains(_) = work.info.essence {
            (0..work.info.length)
                .try_for_each(|slot| writer.open_grain(slot.into())?.write(0, &payload))?;
        }
        Ok(Self {
            work,
            legs,
            here,
            writer,
            sink,
            result: there.reader(work.info.id)?,
            sent: 0,
            payload,
        })
    }

    /// Keeps up to `depth` transfers on their way for `time`.
    pub fn run(&mut self, depth: u64, time: Duration) -> Result<Run> {
        let id = self.work.info.id;
        let mut target =
            Target::over(self.sink.take().context("an earlier run failed")?, Options::default())?;
        self.legs.iter().try_for_each(|leg| target.listen(leg).map(drop))?;
        let mut initiator = Initiator::new(Options::default())?;
        initiator.add_target(&target.info())?;
        initiator.add_flow(self.here.reader(id)?);
        let first = self.commit()?;
        match self.work.info.essence {
            Essence::Grains(_) => initiator.transfer_grain(id, first)?,
            Essence::Samples(_) => {
                initiator.transfer_samples(id, first + self.work.batch, self.work.batch as usize)?
            }
        }
        let started = Instant::now();
        while !initiator.flush(Duration::ZERO)?
            || initiator.status().peers[0].legs.iter().any(|leg| !leg.up)
        {
            ensure!(started.elapsed() < TIMEOUT, "the legs did not come up");
            while target.read(Duration::from_micros(100))?.is_some() {}
        }

        let (done, mut commits) = (AtomicBool::new(false), Vec::new());
        let timed = (depth == 1).then_some(self.work.batch);
        let run = thread::scope(|scope| {
            let receiving = scope.spawn(|| receive(&mut target, &done, timed));
            let run = Run::of(|| self.send(&mut initiator, depth, time, &mut commits));
            done.store(true, Ordering::Relaxed);
            let arrivals = process::join(receiving)?;
            run.map(|run| run.with_latency(&commits, &arrivals))
        })?;
        self.sink = target.detach(id);
        self.verify().map(|()| run)
    }

    fn send(
        &mut self,
        initiator: &mut Initiator,
        depth: u64,
        time: Duration,
        commits: &mut Vec<Instant>,
    ) -> Result<u64> {
        let (started, first) = (Instant::now(), self.sent);
        while self.sent == first || started.elapsed() < time {
            let arrived = self.result.head().map_or(0, |head| match self.work.info.essence {
                Essence::Grains(_) => head + 1,
                Essence::Samples(_) => head / self.work.batch,
            });
            // Half at a time, so that the writer's bursts are worth a call.
            if self.sent - arrived > depth / 2 {
                initiator.progress(TIMEOUT)?;
                continue;
            }
            while self.sent - arrived < depth {
                self.commit()?;
            }
            commits.extend((depth == 1).then(Instant::now));
            initiator.transfer_committed(self.work.info.id)?;
            // The target may never be far enough behind for a wait, and its answers must be read.
            initiator.progress(Duration::ZERO)?;
        }
        ensure!(initiator.flush(TIMEOUT)?, "the last transfers did not arrive");
        Ok(self.sent - first)
    }

    /// Commits the next transfer, and returns its first index.
    fn commit(&mut self) -> Result<u64> {
        let (index, mark) = (self.sent * self.work.batch, self.sent.to_le_bytes());
        self.sent += 1;
        if let Essence::Samples(shape) = self.work.info.essence {
            let (end, count) = (index + self.work.batch, self.work.batch as usize);
            self.payload[..8].copy_from_slice(&mark);
            if index < self.work.info.length.into() {
                self.writer.write_samples(end, &self.payload)?;
                return Ok(index);
            }
            let (mut samples, one) = (
                self.writer.open_samples(end, count)?,
                &self.payload[..count * shape.word as usize],
            );
            [0, shape.channels - 1]
                .into_iter()
                .try_for_each(|channel| samples.write(channel, one))?;
            samples.commit();
        } else {
            let mut grain = self.writer.open_grain(index)?;
            grain.write(0, &mark)?;
            grain.write(self.payload.len() - 8, &mark)?;
            grain.commit();
        }
        Ok(index)
    }

    /// Compares the two rings, byte for byte.
    fn verify(&self) -> Result<()> {
        let source = self.here.reader(self.work.info.id)?;
        let [mut expected, mut actual] = [self.payload.clone(), self.payload.clone()];
        let held = u64::from(self.work.info.capacity()) / self.work.batch;
        for transfer in self.sent.saturating_sub(held)..self.sent {
            for (reader, bytes) in [(&source, &mut expected), (&self.result, &mut actual)] {
                match self.work.info.essence {
                    Essence::Grains(_) => reader.grain(transfer)?.copy_to(0, bytes)?,
                    Essence::Samples(_) => reader
                        .samples((transfer + 1) * self.work.batch, self.work.batch as usize)?
                        .copy_to(bytes)?,
                }
            }
            ensure!(expected == actual, "transfer {transfer} changed on its way");
        }
        Ok(())
    }
}

/// Takes arrivals until `done`, and gives the time of each transfer if `timed` has their size.
fn receive(target: &mut Target, done: &AtomicBool, timed: Option<u64>) -> Result<Vec<Instant>> {
    let mut arrivals = Vec::new();
    while !done.load(Ordering::Relaxed) {
        match target.read(Duration::from_millis(5))? {
            Some(Arrival::Missing { indices, .. }) => bail!("{indices:?} did not arrive"),
            Some(Arrival::Samples { end, .. }) if timed.is_some_and(|batch| end % batch > 0) => {}
            Some(_) if timed.is_some() => arrivals.push(Instant::now()),
            _ => {}
        }
    }
    Ok(arrivals)
}
