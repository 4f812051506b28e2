//! What can go wrong with a flow.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use uuid::Uuid;

use super::DefinitionError;

/// A domain or a flow cannot be opened or created.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FlowError {
    /// The domain has no such flow.
    #[error("there is no flow {0} in the domain")]
    NotFound(Uuid),
    /// Another writer holds the flow.
    #[error("another writer holds flow {0}")]
    Conflict(Uuid),
    /// A file of the flow or the domain is not what the format says.
    #[error("{} is damaged: {problem}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The definition is not valid.
    #[error(transparent)]
    Definition(#[from] DefinitionError),
    /// The definition and the domain's history give a ring past a limit.
    #[error(
        "the ring would have {wanted} {unit}, and the limit is {limit}; shorten the domain's history"
    )]
    TooLong {
        /// What it would need.
        wanted: u64,
        /// The most that it may have.
        limit: u64,
        /// What is counted.
        unit: &'static str,
    },
    /// The batch hints are not valid.
    #[error("a batch hint must be at least 1, and the sync hint a multiple of the commit hint")]
    Hints,
    /// The domain's file system is full.
    #[error(
        "no space in {}: the flow needs {needed} bytes and {available} are free; \
         free some, enlarge the file system or shorten the domain's history",
        domain.display()
    )]
    NoSpace {
        /// The domain.
        domain: PathBuf,
        /// The size of the flow.
        needed: u64,
        /// The free space.
        available: u64,
    },
    /// The process may open no more files.
    #[error(
        "out of file descriptors: the limit is {limit}, and this flow needs up to {needed}; raise it with ulimit -n"
    )]
    Descriptors {
        /// The limit.
        limit: u64,
        /// The descriptors that the flow takes.
        needed: u64,
    },
    /// Any other failure of the system.
    #[error("{}: {error}", path.display())]
    Io {
        /// The file concerned.
        path: PathBuf,
        /// The failure.
        error: io::Error,
    },
}

impl FlowError {
    pub(super) fn damaged(path: &Path, problem: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), problem: problem.into() }
    }

    pub(super) fn errno(&self) -> Option<Errno> {
        if let Self::Io { error, .. } = self { Errno::from_io_error(error) } else { None }
    }

    /// Says how many descriptors were needed, if they are what ran out.
    pub(super) fn needing_descriptors(self, needed: u64) -> Self {
        if self.errno() != Some(Errno::MFILE) {
            return self;
        }
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .unwrap_or(u64::MAX);
        Self::Descriptors { limit, needed }
    }
}

/// Adds the path to a failure of the system.
pub(super) trait At<T> {
    fn at(self, path: &Path) -> Result<T, FlowError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, FlowError> {
        self.map_err(|error| FlowError::Io { path: path.into(), error: error.into() })
    }
}

/// Grains or samples cannot be read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AccessError {
    /// They have not been committed yet.
    #[error("too early: the writer has not committed that yet")]
    TooEarly,
    /// They have been overwritten.
    #[error("too late: the writer has overwritten that")]
    TooLate,
    /// They never will be committed: the flow was deleted, or replaced by a new one.
    #[error("the flow was deleted or replaced")]
    Gone,
    /// Grains were asked of audio, or samples of video or data.
    #[error("audio has only samples, and video and data only grains")]
    WrongKind,
    /// An index, a range or the length of a buffer does not fit the flow.
    #[error("the index, range or length does not fit the flow")]
    OutOfRange,
}
