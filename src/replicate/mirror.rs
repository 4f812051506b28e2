//! Following a domain: every commit of every flow, as flows come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use uuid::Uuid;

use super::poller::{TICK, timespec};
use super::{Error, FlowState, FlowStatus, Initiator, Status};
use crate::ring::{Domain, FlowError, FlowKind, FlowReader, Signal};

/// How soon the domain is read again after a change, since a second change within the step of
/// the directory's clock does not show, and how often while a flow is unreadable or going.
const RESCAN: Duration = Duration::from_millis(250);
/// How long a flow that has gone stays at the targets, for its last grains to arrive and for a
/// writer that is only restarting.
const GRACE: Duration = Duration::from_secs(1);

/// Sends all that is committed in a domain, through an [`Initiator`].
///
/// Each flow has a thread that sleeps until its writer commits, and then sends at once. All else
/// happens in [`progress`](Self::progress), which has to be called as an initiator's does.
pub struct Mirror {
    domain: Domain,
    only: Option<BTreeSet<Uuid>>,
    watchers: BTreeMap<Uuid, Watcher>,
    initiator: Arc<Mutex<Initiator>>,
    descriptor: OwnedFd,
    problems: BTreeMap<Uuid, FlowError>,
    looked_at: Option<Instant>,
    /// The directory's time at the last scan.
    scanned: Option<SystemTime>,
    rescan_at: Option<Instant>,
}

impl Mirror {
    /// Follows every flow of `domain`.
    pub fn new(domain: Domain, initiator: Initiator) -> Result<Self, Error> {
        let descriptor = initiator.as_fd().try_clone_to_owned().map_err(Error::System)?;
        let (initiator, watchers, problems) =
            (Arc::new(Mutex::new(initiator)), BTreeMap::new(), BTreeMap::new());
        Ok(Self {
            domain,
            only: None,
            watchers,
            initiator,
            descriptor,
            problems,
            looked_at: None,
            scanned: None,
            rescan_at: None,
        })
    }

    /// Follows only these flows, which need not exist yet.
    pub fn only(mut self, flows: impl IntoIterator<Item = Uuid>) -> Self {
        self.only = Some(flows.into_iter().collect());
        self
    }

    /// The initiator, to add and remove targets. Nothing is sent while it is borrowed.
    pub fn initiator(&self) -> MutexGuard<'_, Initiator> {
        lock(&self.initiator)
    }

    /// Waits up to `timeout` for something to do, and does it. A zero timeout never blocks.
    pub fn progress(&mut self, timeout: Duration) -> Result<(), Error> {
        if self.looked_at.is_none_or(|at| at.elapsed() >= TICK) {
            self.looked_at = Some(Instant::now());
            self.look()?;
        }
        let mut descriptors = [PollFd::new(&self.descriptor, PollFlags::IN)];
        match rustix::event::poll(&mut descriptors, Some(&timespec(timeout.min(TICK)))) {
            Ok(_) | Err(rustix::io::Errno::INTR) => self.initiator().progress(Duration::ZERO),
            Err(error) => Err(error.into()),
        }
    }

    /// The initiator's status, with the flows that are missing or cannot be read.
    pub fn status(&self) -> Status {
        let mut status = self.initiator().status();
        status.flows.retain(|flow| !self.problems.contains_key(&flow.id));
        for flow in &mut status.flows {
            let gone = self.watchers.get(&flow.id).is_some_and(|watcher| watcher.gone_at.is_some());
            if gone && matches!(flow.state, FlowState::Protected | FlowState::Unprotected) {
                flow.state = FlowState::Stalled;
            }
        }
        status.flows.extend(self.problems.iter().map(|(id, problem)| {
            let state = if matches!(problem, FlowError::NotFound(_)) {
                FlowState::Stalled
            } else {
                FlowState::Failed
            };
            FlowStatus::troubled(*id, state, problem.to_string())
        }));
        status
    }

    fn look(&mut self) -> Result<(), Error> {
        // MXL's audio writer does not wake its readers for every commit.
        let mut audio = self.watchers.iter().filter(|(_, watcher)| watcher.kind == FlowKind::Audio);
        audio.try_for_each(|(id, _)| self.initiator().transfer_committed(*id))?;
        let changed =
            std::fs::metadata(self.domain.path()).and_then(|directory| directory.modified()).ok();
        let changed = std::mem::replace(&mut self.scanned, changed) != changed;
        if !changed && self.rescan_at.is_none_or(|at| Instant::now() < at) {
            return Ok(());
        }
        self.scan()?;
        let unreadable =
            self.problems.values().any(|problem| !matches!(problem, FlowError::NotFound(_)));
        let going = self.watchers.values().any(|watcher| watcher.gone_at.is_some());
        self.rescan_at = (changed || unreadable || going).then(|| Instant::now() + RESCAN);
        Ok(())
    }

    fn scan(&mut self) -> Result<(), Error> {
        for (id, watcher) in &mut self.watchers {
            if watcher.gone_at.is_none()
                && lock(&self.initiator).reader(*id).is_none_or(FlowReader::is_gone)
            {
                watcher.gone_at = Some(Instant::now());
            }
        }
        let present = match &self.only {
            Some(flows) => flows.iter().copied().collect(),
            None => self.domain.flows()?,
        };
        self.problems.clear();
        for id in present {
            if self.watchers.get(&id).is_some_and(|watcher| watcher.gone_at.is_none()) {
                continue;
            }
            match self.domain.reader(id) {
                Ok(reader) => self.follow(reader)?,
                Err(FlowError::NotFound(_))
                    if self.only.is_none() || self.watchers.contains_key(&id) => {}
                Err(problem) => drop(self.problems.insert(id, problem)),
            }
        }
        for (id, watcher) in self
            .watchers
            .extract_if(.., |_, watcher| watcher.gone_at.is_some_and(|at| at.elapsed() >= GRACE))
        {
            drop(watcher);
            // Bound to a name, so that the ring is unmapped only after the lock is released.
            let _reader = lock(&self.initiator).remove_flow(id)?;
        }
        Ok(())
    }

    fn follow(&mut self, reader: FlowReader) -> Result<(), Error> {
        let (id, signal, stop) =
            (reader.info().id, reader.signal(), Arc::new(AtomicBool::new(false)));
        let kind = reader.info().kind;
        self.watchers.remove(&id);
        self.initiator().add_flow(reader);
        let (initiator, commits, stopped) = (self.initiator.clone(), signal.clone(), stop.clone());
        let thread = thread::Builder::new().name("twinlane-flow".into()).spawn(move || {
            loop {
                let seen = commits.commits();
                // A failure is the initiator's own, and `progress` reports it.
                if stopped.load(Ordering::Acquire)
                    || lock(&initiator).transfer_committed(id).is_err()
                {
                    break;
                }
                commits.wait(seen, Duration::from_secs(10));
            }
        });
        self.watchers.insert(
            id,
            Watcher {
                thread: Some(thread.map_err(Error::System)?),
                kind,
                signal,
                stop,
                gone_at: None,
            },
        );
        Ok(())
    }
}

/// Readable when [`Mirror::progress`] has something to do.
impl AsFd for Mirror {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn lock(initiator: &Mutex<Initiator>) -> MutexGuard<'_, Initiator> {
    initiator.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread of one flow, which ends when this is dropped.
struct Watcher {
    thread: Option<JoinHandle<()>>,
    kind: FlowKind,
    signal: Signal,
    stop: Arc<AtomicBool>,
    gone_at: Option<Instant>,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        let Some(thread) = self.thread.take() else { return };
        // The counter is not ours to change, so one wake-up can come just before the wait.
        while !thread.is_finished() {
            self.signal.wake();
            thread::sleep(Duration::from_micros(50));
        }
        let _ = thread.join();
    }
}
