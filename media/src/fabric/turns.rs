//! Taking turns with the peer in the shm provider of libfabric 1.x.
//!
//! That guards each endpoint with a spin lock in shared memory, and a receiver holds it for all of a
//! copy. If it is stopped or killed there, its peer's next send never returns, and every other leg
//! stops too. So the two ends first take a lock of their own, for which they do not wait.
#![allow(unsafe_code)]

use std::io;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::fs::{FallocateFlags, Mode};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::shm::{self, OFlags};

/// Enough to outlast a peer that only looks at its queue.
const TRIES: usize = 64;

pub struct Turns {
    /// In a shared mapping. A peer that dies in its turn keeps it, as it may the provider's lock.
    taken: *mut AtomicU8,
    name: String,
}

// SAFETY: the mapping belongs to this value, and is used only as an atomic.
unsafe impl Send for Turns {}

impl Turns {
    /// Both ends give the same `id`, and whichever is first makes the file.
    pub fn open(id: u64) -> io::Result<Self> {
        let name = format!("/twinlane-turns-{id:016x}");
        let file = shm::open(&name, OFlags::CREATE | OFlags::RDWR, Mode::RUSR | Mode::WUSR)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, 1)
            // SAFETY: this is a new mapping.
            .and_then(|()| unsafe {
                mm::mmap(ptr::null_mut(), 1, access, MapFlags::SHARED, &file, 0)
            })
            .inspect_err(|_| _ = shm::unlink(&name))?;
        Ok(Self { taken: start.cast(), name })
    }

    /// Makes the call, unless it is the peer's turn.
    pub fn take<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: it is mapped for as long as `self` lives.
        let taken = unsafe { &*self.taken };
        (0..TRIES).find(|_| {
            std::hint::spin_loop();
            taken.load(Ordering::Relaxed) == 0 && taken.swap(1, Ordering::Acquire) == 0
        })?;
        let result = call();
        taken.store(0, Ordering::Release);
        Some(result)
    }

    /// Removes the file, which the peer must have opened if it is to use it.
    pub fn unlink(&self) {
        let _ = shm::unlink(&self.name);
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.unlink();
        // SAFETY: nothing borrows it.
        let _ = unsafe { mm::munmap(self.taken.cast(), 1) };
    }
}
