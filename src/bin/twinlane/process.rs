//! Signals, limits and scratch space of the process.

use std::num::ParseFloatError;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGBUS, SIGINT, SIGTERM};
use tempfile::TempDir;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn prepare() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        // The first stops the command cleanly, and a second at once.
        signal_hook::flag::register_conditional_default(signal, INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    let explain = || {
        let message = b"error: a ring file was truncated while it was in use\n";
        let _ = rustix::io::write(rustix::stdio::stderr(), message);
        signal_hook::low_level::exit(1)
    };
    #[allow(unsafe_code)]
    // SAFETY: the handler only makes the system calls `write` and `_exit`.
    unsafe { signal_hook::low_level::register(SIGBUS, explain) }?;
    // A sender keeps a descriptor for each slot of each video flow.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// When a long-running command ends.
#[derive(clap::Args, Clone, Copy)]
pub struct Lifetime {
    /// Stop after this long [default: on SIGINT or SIGTERM]
    #[arg(long, value_name = "N", value_parser = seconds)]
    seconds: Option<Duration>,
    #[arg(skip = Instant::now())]
    started: Instant,
}

impl Lifetime {
    /// The longest that a command waits before it looks whether to stop.
    pub const PATIENCE: Duration = Duration::from_millis(50);

    pub fn is_over(&self) -> bool {
        interrupted() || self.seconds.is_some_and(|seconds| self.started.elapsed() >= seconds)
    }

    /// Ends the process if it outlives its time by a second, as one whose output is blocked would.
    pub fn enforce(self) {
        std::thread::spawn(move || {
            self.sleep(Duration::MAX);
            std::thread::sleep(Duration::from_secs(1));
            crate::output::log("error: stopped while nobody was taking the output");
            std::process::exit(1);
        });
    }

    /// Sleeps, and says whether the command is to go on.
    pub fn sleep(&self, time: Duration) -> bool {
        let started = Instant::now();
        while !self.is_over() && started.elapsed() < time {
            std::thread::sleep(time.saturating_sub(started.elapsed()).min(Self::PATIENCE));
        }
        !self.is_over()
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text
        .parse()
        .map_err(|_: ParseFloatError| anyhow::anyhow!("it must be a number of seconds"))?;
    Ok(Duration::try_from_secs_f64(seconds)?)
}

/// A thread's result, or its panic.
pub fn join<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A directory for rings of up to `bytes`: in shared memory, if that has the room.
pub fn scratch_directory(bytes: u64) -> Result<TempDir> {
    let roomy =
        rustix::fs::statvfs("/dev/shm").is_ok_and(|space| space.f_bavail * space.f_frsize >= bytes);
    let parent = if roomy { "/dev/shm".into() } else { std::env::temp_dir() };
    TempDir::with_prefix_in("twinlane-", &parent)
        .with_context(|| format!("cannot use {}", parent.display()))
}
