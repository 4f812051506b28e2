//! MXL's locks: a writer holds shared ones, and whoever gets the exclusive one may delete.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::FlowError;
use super::error::At;
use super::files::HEADER;

pub const TEMPORARY_PREFIX: &str = ".mxl-tmp-";

/// Takes a shared lock. Exclusive ones are held only for a moment, so this waits for them.
pub fn share(file: &File, path: &Path) -> Result<(), FlowError> {
    let taken = retry(1000, || outcome(file.try_lock_shared(), path))?;
    if taken { Ok(()) } else { Err(FlowError::damaged(path, "another process keeps it locked")) }
}

/// Takes the exclusive lock, unless a writer holds the file. Any shared lock on `file` is lost.
pub fn try_exclusive(file: &File, path: &Path) -> Result<bool, FlowError> {
    outcome(file.try_lock(), path)
}

/// Whether a writer holds the flow in `directory`.
pub fn is_held(directory: &Path) -> Result<bool, FlowError> {
    let path = directory.join(HEADER);
    Ok(!try_exclusive(&File::open(&path).at(&path)?, &path)?)
}

/// As `try_exclusive`, but does not take another process's probe for a writer.
pub fn exclusive(file: &File, path: &Path) -> Result<bool, FlowError> {
    retry(4, || try_exclusive(file, path))
}

/// Deletes the flow in `directory`, if its header is still `locked`. The lock is held throughout
/// and the name goes first, so no writer can take up a flow that is half deleted.
pub fn delete(directory: &Path, locked: &File) -> Result<(), FlowError> {
    if !is_header_of(locked, directory) {
        return Ok(());
    }
    let grave = directory.with_file_name(temporary_name());
    fs::rename(directory, &grave).at(directory)?;
    fs::remove_dir_all(&grave).at(&grave)
}

pub fn is_header_of(file: &File, directory: &Path) -> bool {
    let inodes = file.metadata().ok().zip(fs::metadata(directory.join(HEADER)).ok());
    inodes.is_some_and(|(held, named)| held.ino() == named.ino())
}

pub fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", uuid::Uuid::new_v4().as_u64_pair().1)
}

fn outcome(result: Result<(), TryLockError>, path: &Path) -> Result<bool, FlowError> {
    match result {
        Err(TryLockError::WouldBlock) => Ok(false),
        result => result.map(|()| true).at(path),
    }
}

fn retry(times: usize, attempt: impl Fn() -> Result<bool, FlowError>) -> Result<bool, FlowError> {
    for _ in 1..times {
        if attempt()? {
            return Ok(true);
        }
        thread::sleep(Duration::from_millis(1));
    }
    attempt()
}
