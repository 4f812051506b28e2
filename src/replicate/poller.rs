//! One descriptor for all that an initiator or a target waits on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use twinlane_media::Instant;

use super::{Clock, Error};

/// The step of all the protocol's timers.
pub const TICK: Duration = Duration::from_millis(50);

/// The most events of one wait; the next finds any others.
const EVENTS: usize = 128;

/// A moment at which there may be work.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub now: Instant,
    /// Whether timers are due.
    pub tick: bool,
}

#[derive(Debug)]
pub struct Poller {
    pub clock: Clock,
    epoll: OwnedFd,
    timer: OwnedFd,
    armed_for: Instant,
    tick_at: Instant,
    /// The descriptors that the last wait found readable.
    ready: heapless::Vec<RawFd, EVENTS>,
}

impl Poller {
    pub fn new(clock: Clock) -> Result<Self, Error> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let (tick_at, ready) = (clock.now(), heapless::Vec::new());
        let mut poller = Self { clock, epoll, timer, armed_for: Instant::NEVER, tick_at, ready };
        poller.watch(poller.timer.as_fd())?;
        poller.wake_at(Instant::NEVER)?;
        Ok(poller)
    }

    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<(), Error> {
        let token = EventData::new_u64(descriptor.as_raw_fd() as u64);
        Ok(epoll::add(&self.epoll, descriptor, token, EventFlags::IN)?)
    }

    pub fn forget(&self, descriptor: BorrowedFd<'_>) {
        // This fails only for a descriptor that is not watched.
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    /// Waits for work, a signal or `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<Turn, Error> {
        let timeout = if self.clock.is_manual() { Duration::ZERO } else { timeout.min(TICK) };
        let mut events = [MaybeUninit::uninit(); EVENTS];
        self.ready.clear();
        match epoll::wait(&self.epoll, &mut events, Some(&timespec(timeout))) {
            Ok((events, _)) => {
                self.ready.extend(events.iter().map(|event| { event.data }.u64() as RawFd))
            }
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let now = self.clock.now();
        let tick = now >= self.tick_at;
        if tick {
            self.tick_at = now + TICK;
        }
        // A timer that is long overdue stays readable, so to ask for no wait again costs no call.
        if now >= self.armed_for && self.armed_for != Instant(0) {
            self.armed_for = Instant::NEVER;
        }
        Ok(Turn { now, tick })
    }

    /// Whether the last wait found `descriptor` readable.
    pub fn is_ready(&self, descriptor: BorrowedFd<'_>) -> bool {
        self.ready.contains(&descriptor.as_raw_fd())
    }

    /// Makes the descriptor readable at `time` or at the next tick, whichever is first.
    pub fn wake_at(&mut self, time: Instant) -> Result<(), Error> {
        let time = time.min(self.tick_at);
        if self.clock.is_manual() || std::mem::replace(&mut self.armed_for, time) == time {
            return Ok(());
        }
        // Zero would disarm it.
        let it_value = timespec(Duration::from_nanos(time.0.max(1)));
        let setting = Itimerspec { it_interval: timespec(Duration::ZERO), it_value };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)?;
        Ok(())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

pub fn timespec(time: Duration) -> Timespec {
    Timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() }
}
