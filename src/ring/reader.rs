//! Reading a flow.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use twinlane_memory::{LiveView, Mapping};

use super::files::{self, Files};
use super::{
    AccessError, Essence, FlowDefinition, FlowInfo, Grain, Samples, format, lock, tai_now,
};

/// A writer that goes away wakes nobody, so a waiting reader looks this often.
const GONE_CHECK: Duration = Duration::from_millis(100);
/// Writers learn of reads to within this many nanoseconds, at one system call each.
const TOUCH_INTERVAL: u64 = 10_000_000;

/// Reads one flow. It takes no lock, and never delays the writer.
#[derive(Debug)]
pub struct FlowReader {
    pub(super) files: Files,
    route: Vec<u64>,
    access: Option<File>,
    touched_at: AtomicU64,
    /// The low half of the head and the counter, as last seen outside a commit.
    settled: AtomicU64,
}

impl FlowReader {
    pub(super) fn new(files: Files, domain: u64) -> Self {
        let earlier = std::fs::read(files.directory.join(files::ROUTE)).unwrap_or_default();
        let route = earlier
            .as_chunks()
            .0
            .iter()
            .map(|hop| u64::from_le_bytes(*hop))
            .chain([domain])
            .collect();
        let access = File::open(files.directory.join(files::ACCESS)).ok();
        let settled = AtomicU64::new(commit_state(&files.header).0);
        Self { files, route, access, touched_at: AtomicU64::new(0), settled }
    }

    /// The flow's geometry.
    pub fn info(&self) -> &FlowInfo {
        &self.files.info
    }

    /// The flow's definition.
    pub fn definition(&self) -> &FlowDefinition {
        &self.files.definition
    }

    /// The last grain committed, or the end of the last samples; `None` before the first commit.
    pub fn head(&self) -> Option<u64> {
        self.files.head()
    }

    /// Where a new reader should begin: the flow's very first grain or sample while the ring
    /// still holds it, and otherwise the head, or the oldest if the flow has no writer.
    pub fn start(&self) -> Option<u64> {
        let (head, info) = (self.head()?, self.info());
        let oldest = self.oldest()?;
        let first = match info.essence {
            Essence::Grains(_) => {
                let held = |index| self.files.slot(index).load::<u64>(format::GRAIN_INDEX);
                // A slot that was never used holds the index 0, and nothing committed.
                let written = |index: &u64| {
                    held(*index) == *index
                        && (*index > 0
                            || self
                                .peek_grain(0)
                                .is_ok_and(|grain| grain.is_invalid() || grain.valid_slices() > 0))
                };
                (oldest..=head).find(written).filter(|_| held(oldest) == 0)
            }
            // No audio commit changes this time, so it is still that of the first sample.
            Essence::Samples(_) => Some(info.rate.index_at(self.last_write_time())),
        };
        let otherwise =
            || if lock::is_held(&self.files.directory).unwrap_or(true) { head } else { oldest };
        Some(first.filter(|first| (oldest..=head).contains(first)).unwrap_or_else(otherwise))
    }

    /// The oldest grain or sample that is not too late.
    pub fn oldest(&self) -> Option<u64> {
        let end = self.head()?.saturating_add(self.files.grain_shape().is_ok().into());
        Some(end.saturating_sub(self.info().capacity().into()))
    }

    /// When the last grain was committed, in TAI nanoseconds. For audio, when the flow began.
    pub fn last_write_time(&self) -> u64 {
        self.files.header.load(format::LAST_WRITE)
    }

    /// When a grain was last read, as far as the writer has noted, in TAI nanoseconds.
    pub fn last_read_time(&self) -> u64 {
        self.files.header.load(format::LAST_READ)
    }

    /// Whether the flow has been deleted, or replaced by a new one that has to be opened anew.
    pub fn is_gone(&self) -> bool {
        self.files.is_gone()
    }

    /// A whole grain, or an invalid one. An index that the writer skipped reads as invalid.
    pub fn grain(&self, index: u64) -> Result<Grain<'_>, AccessError> {
        self.wait_grain(index, u16::MAX, Duration::ZERO)
    }

    /// A grain with at least `slices` valid, or an invalid one, waiting up to `timeout` for it.
    /// `u16::MAX` stands for all slices.
    pub fn wait_grain(
        &self,
        index: u64,
        slices: u16,
        timeout: Duration,
    ) -> Result<Grain<'_>, AccessError> {
        let grain = self.wait(timeout, || {
            let grain = self.peek_grain(index)?;
            let enough = grain.is_invalid() || grain.is_whole() || grain.valid_slices() >= slices;
            if enough { Ok(grain) } else { Err(AccessError::TooEarly) }
        })?;
        self.touch();
        Ok(grain)
    }

    /// The `count` samples before the index `end`.
    pub fn samples(&self, end: u64, count: usize) -> Result<Samples<'_>, AccessError> {
        self.wait_samples(end, count, Duration::ZERO)
    }

    /// As [`samples`](Self::samples), waiting up to `timeout` for them.
    pub fn wait_samples(
        &self,
        end: u64,
        count: usize,
        timeout: Duration,
    ) -> Result<Samples<'_>, AccessError> {
        let start = end.checked_sub(count as u64).ok_or(AccessError::OutOfRange)?;
        self.wait(timeout, || Samples::new(self, start..end))
    }

    /// Waits up to `timeout` for the first commit, and returns [`start`](Self::start).
    pub fn wait_start(&self, timeout: Duration) -> Result<u64, AccessError> {
        self.wait(timeout, || self.start().ok_or(AccessError::TooEarly))
    }

    /// A grain in whatever state it is, with no system call.
    pub(crate) fn peek_grain(&self, index: u64) -> Result<Grain<'_>, AccessError> {
        let shape = self.files.grain_shape()?;
        // MXL's writer moves the head before it stores the slice count, and counts the commit
        // after both. In between, the slot shows the count of its previous grain.
        let (state, head) = commit_state(&self.files.header);
        let settled = self.settled.load(Ordering::Relaxed);
        let in_commit = state != settled && state as u32 == settled as u32;
        if !in_commit {
            self.settled.store(state, Ordering::Relaxed);
        }
        if state == 0 && head == 0 || index > head || in_commit && index == head {
            return Err(AccessError::TooEarly);
        }
        if head - index >= self.info().length.into() {
            return Err(AccessError::TooLate);
        }
        Grain::new(self.files.slot(index), shape, index)
    }

    /// The domains that the flow came through, ending with this one.
    pub(crate) fn route(&self) -> &[u64] {
        &self.route
    }

    pub(crate) fn large_payloads(&self) -> impl Iterator<Item = LiveView> {
        self.files.large_payloads()
    }

    pub(crate) fn signal(&self) -> Signal {
        Signal(self.files.header.clone())
    }

    /// Tells the writer that somebody reads.
    pub(crate) fn touch(&self) {
        let Some(access) = &self.access else { return };
        let now = tai_now();
        if now.abs_diff(self.touched_at.load(Ordering::Relaxed)) >= TOUCH_INTERVAL {
            self.touched_at.store(now, Ordering::Relaxed);
            let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
            // A reader without the right to do this reads all the same.
            let _ = rustix::fs::futimens(
                access,
                &Timestamps { last_access: time(UTIME_NOW), last_modification: time(UTIME_OMIT) },
            );
        }
    }

    fn wait<T>(
        &self,
        timeout: Duration,
        attempt: impl Fn() -> Result<T, AccessError>,
    ) -> Result<T, AccessError> {
        let (header, mut started) = (&self.files.header, None);
        let mut quiet = false;
        loop {
            let seen = header.load(format::COUNTER);
            match attempt() {
                Err(AccessError::TooEarly) => {}
                result => return result,
            }
            let left = timeout.saturating_sub(started.get_or_insert_with(Instant::now).elapsed());
            if (quiet || left.is_zero()) && self.is_gone() {
                // The last commit may have come just before the end.
                return attempt().map_err(|error| {
                    if error == AccessError::TooEarly { AccessError::Gone } else { error }
                });
            }
            if left.is_zero() {
                return Err(AccessError::TooEarly);
            }
            header.wait(format::COUNTER, seen, left.min(GONE_CHECK));
            quiet = header.load::<u32>(format::COUNTER) == seen;
        }
    }
}

/// The low half of the head above the counter, and the head.
fn commit_state(header: &Mapping) -> (u64, u64) {
    let counter: u32 = header.load(format::COUNTER);
    let head: u64 = header.load(format::HEAD);
    (head << 32 | u64::from(counter), head)
}

/// A flow's commit counter, which a thread can wait on apart from the reader.
#[derive(Clone, Debug)]
pub(crate) struct Signal(Arc<Mapping>);

impl Signal {
    pub fn commits(&self) -> u32 {
        self.0.load(format::COUNTER)
    }

    pub fn wait(&self, seen: u32, timeout: Duration) {
        self.0.wait(format::COUNTER, seen, timeout);
    }

    /// Ends every wait. Other readers take it for a spurious wake-up.
    pub fn wake(&self) {
        self.0.wake(format::COUNTER);
    }
}
