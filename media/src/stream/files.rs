//! Mappings of the files that a peer on the same host has passed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use twinlane_memory::{Access, Mapping, Span};

use super::StreamError;
use crate::Instant;

/// A mapping keeps a deleted ring's memory in use, so one that is not read for this long goes.
const UNUSED: Duration = Duration::from_secs(3);
/// Well below the kernel's default limit on mappings.
const MOST_FILES: usize = 4096;
/// The largest ring file, an 8K grain with alpha, is half of this.
const LARGEST_FILE: u64 = 256 << 20;

#[derive(Debug, Default)]
pub struct Files {
    /// By device, inode and size, with the time of the last use.
    mapped: HashMap<(u64, u64, u64), (Mapping, Instant)>,
    sweep_at: Instant,
}

impl Files {
    /// The `len` bytes at `offset` of `file`.
    pub fn span(
        &mut self,
        file: OwnedFd,
        offset: u64,
        len: usize,
        now: Instant,
    ) -> Result<Span<'_>, StreamError> {
        let file = File::from(file);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > LARGEST_FILE {
            return Err(StreamError::Garbage);
        }
        if offset.saturating_add(len as u64) > metadata.len() {
            return Err(StreamError::Truncated);
        }
        if self.mapped.len() >= MOST_FILES {
            self.mapped.clear();
        }
        let (mapping, used) =
            match self.mapped.entry((metadata.dev(), metadata.ino(), metadata.len())) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert((Mapping::new(&file, metadata.len() as usize, Access::Read)?, now))
                }
            };
        *used = now;
        Ok(mapping.span().slice(offset as usize..offset as usize + len))
    }

    pub fn forget_unused(&mut self, now: Instant) {
        if now >= self.sweep_at {
            self.sweep_at = now + UNUSED;
            self.mapped.retain(|_, (_, used)| now - *used < UNUSED);
        }
    }
}
