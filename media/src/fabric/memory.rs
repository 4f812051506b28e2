//! A domain, and the memory that is registered with it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use twinlane_memory::{LiveView, Pool, Span};

use super::handle::Handle;
use super::info::{Info, Rules};
use super::library::Library;
use super::{FabricError, random, sys};

static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);
static REGISTERED_BYTES: AtomicU64 = AtomicU64::new(0);

/// How often this process has registered memory.
pub fn registrations() -> u64 {
    REGISTRATIONS.load(Relaxed)
}

/// What a peer needs to write to some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// A virtual address or an offset, as the provider has it.
    pub address: u64,
    /// The key of the registration.
    pub key: u64,
}

struct Registration {
    handle: Handle<sys::MemoryRegion>,
    len: usize,
    exposed: bool,
    /// What keeps the memory there.
    _owner: Box<dyn Send>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.len as u64, Relaxed);
    }
}

pub struct Memory {
    /// By start.
    registered: BTreeMap<usize, Registration>,
    pub domain: Handle<sys::DomainTables>,
    library: &'static Library,
    rules: Rules,
}

pub fn addresses(span: Span<'_>) -> Range<usize> {
    span.as_ptr().addr()..span.as_ptr().addr() + span.len()
}

impl Memory {
    pub fn new(domain: Handle<sys::DomainTables>, info: &Info) -> Self {
        Self { registered: BTreeMap::new(), domain, library: info.library, rules: info.rules() }
    }

    /// Lets a pool's buffers be sent and received into. Peers cannot reach them.
    pub fn add_pool(&mut self, pool: &Pool) -> Result<(), FabricError> {
        self.add(pool.span(), sys::SEND | sys::RECV | sys::WRITE, Box::new(pool.clone()), 0)
    }

    /// Lets rings be sent, or those that are writable be written by a peer that has their key. It
    /// adds all that it can, and gives the first failure.
    pub fn add_rings<'a>(
        &mut self,
        rings: impl Iterator<Item = &'a LiveView>,
    ) -> Result<(), FabricError> {
        let new: Vec<_> =
            rings.filter(|ring| self.find(addresses(ring.span())).is_none()).collect();
        let (mut more, mut outcome) =
            (new.iter().map(|ring| ring.span().len() as u64).sum(), Ok(()));
        for ring in new {
            let access =
                if ring.is_writable() { sys::REMOTE_WRITE } else { sys::SEND | sys::WRITE };
            more -= ring.span().len() as u64;
            let mut add = || self.add(ring.span(), access, Box::new(ring.clone()), more);
            let added = add().or_else(|error| match error {
                // Linux before 6.2 pins only pages that could be written.
                FabricError::Unpinnable(_) if !ring.is_writable() => {
                    ring.while_writable(add).unwrap_or(Err(error))
                }
                _ => Err(error),
            });
            outcome = outcome.and(added);
        }
        outcome
    }

    /// The caller has seen every operation on the ring complete, those of the peer too.
    pub fn remove_ring(&mut self, ring: &LiveView) {
        self.registered.remove(&addresses(ring.span()).start);
    }

    /// A failure counts in the `more` bytes that are still to come.
    fn add(
        &mut self,
        span: Span<'_>,
        access: u64,
        owner: Box<dyn Send>,
        more: u64,
    ) -> Result<(), FabricError> {
        let (start, len, exposed) = (span.as_ptr(), span.len(), access == sys::REMOTE_WRITE);
        if !exposed && !self.rules.local_registration {
            return Ok(());
        }
        let (domain, key, mut result) =
            (&self.domain, random()? >> (64 - 8 * self.rules.key_bytes), 0);
        // SAFETY: the owner is dropped after the registration. Only live views are exposed, and
        // nothing borrows their bytes.
        let handle = unsafe {
            Handle::new(self.library, "fi_mr_reg", |region| {
                let register = (*domain.tables().mr).reg;
                result =
                    register(domain.fid(), start, len, access, 0, key, 0, region, ptr::null_mut());
                result
            })
        };
        let handle = handle.map_err(|error| match -result {
            libc::EFAULT | libc::EOPNOTSUPP => {
                FabricError::Unpinnable(self.library.describe(result))
            }
            libc::ENOMEM | libc::EPERM => blame_limit(error, len as u64 + more),
            _ => error,
        })?;
        REGISTRATIONS.fetch_add(1, Relaxed);
        REGISTERED_BYTES.fetch_add(len as u64, Relaxed);
        self.registered.insert(start.addr(), Registration { handle, len, exposed, _owner: owner });
        Ok(())
    }

    /// What an operation on `span` has to pass, unless the provider cannot reach it.
    pub fn descriptor(&self, span: Span<'_>) -> Option<sys::Context> {
        if !self.rules.local_registration {
            return Some(ptr::null_mut());
        }
        Some(self.find(addresses(span))?.1.handle.tables().desc)
    }

    /// Where a peer finds these addresses, if they are exposed.
    pub fn remote(&self, addresses: Range<usize>) -> Option<Remote> {
        let (start, registration) =
            self.find(addresses.clone()).filter(|(_, found)| found.exposed)?;
        let address = addresses.start - if self.rules.virtual_addresses { 0 } else { start };
        Some(Remote { address: address as u64, key: registration.handle.tables().key })
    }

    fn find(&self, addresses: Range<usize>) -> Option<(usize, &Registration)> {
        let (start, registration) = self.registered.range(..=addresses.start).next_back()?;
        (addresses.end <= start + registration.len).then_some((*start, registration))
    }
}

/// Names the memlock limit in place of `error`, if `more` bytes would not be within it.
pub fn blame_limit(error: FabricError, more: u64) -> FabricError {
    /// For the queues of a device, which are pinned too.
    const QUEUES: u64 = 2 << 20;
    let needed = REGISTERED_BYTES.load(Relaxed) + more + QUEUES;
    match getrlimit(Resource::Memlock).current {
        Some(limit) if needed > limit => FabricError::MemoryLock { needed, limit },
        _ => error,
    }
}
