//! A directory of flows.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use twinlane_memory::Access;
use uuid::Uuid;

use super::error::At;
use super::files::Files;
use super::{
    FlowDefinition, FlowError, FlowInfo, FlowReader, FlowWriter, WriterOptions, create, lock,
};

const FLOW_SUFFIX: &str = ".mxl-flow";
/// Making or deleting even the largest flow takes far less.
const ABANDONED: Duration = Duration::from_secs(60);

/// A directory of flows, normally on tmpfs.
#[derive(Clone, Debug)]
pub struct Domain {
    path: PathBuf,
    history: Duration,
    identity: u64,
}

impl Domain {
    /// The history of a domain whose `options.json` gives none.
    pub const DEFAULT_HISTORY: Duration = Duration::from_millis(200);

    /// Opens an existing directory, and reads its `options.json` if it has one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FlowError> {
        let path = std::path::absolute(&path).at(path.as_ref())?;
        fs::read_dir(&path).at(&path)?;
        let directory = fs::metadata(&path).at(&path)?;
        let boot = Path::new("/proc/sys/kernel/random/boot_id");
        let host = Uuid::try_parse(fs::read_to_string(boot).at(boot)?.trim())
            .unwrap_or_default()
            .as_u64_pair()
            .1;
        let identity = host ^ directory.dev().rotate_left(40) ^ directory.ino();
        Ok(Self { history: read_history(&path.join("options.json"))?, path, identity })
    }

    /// As [`open`](Self::open), after making the directory if there is none.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, FlowError> {
        if !path.as_ref().exists() {
            fs::create_dir_all(&path).at(path.as_ref())?;
        }
        Self::open(path)
    }

    /// The same domain, but the rings made through it keep this much history.
    pub fn with_history(self, history: Duration) -> Self {
        Self { history: history.min(Duration::from_nanos(u64::MAX)), ..self }
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The IDs of the flows in it, in order.
    pub fn flows(&self) -> Result<Vec<Uuid>, FlowError> {
        let mut ids = Vec::new();
        for entry in fs::read_dir(&self.path).at(&self.path)? {
            let name = entry.at(&self.path)?.file_name();
            let id = name
                .to_str()
                .and_then(|name| Uuid::try_parse(name.strip_suffix(FLOW_SUFFIX)?).ok());
            ids.extend(id.filter(|id| self.directory(*id).ends_with(&name)));
        }
        ids.sort();
        Ok(ids)
    }

    /// Opens a flow to read.
    pub fn reader(&self, id: Uuid) -> Result<FlowReader, FlowError> {
        let directory = self.directory(id);
        let header = Files::open_header(&directory, id, Access::Read)?;
        let files = Files::map(&directory, id, &header, Access::Read);
        // A flow that vanishes halfway is neither damaged nor to be mixed with its successor.
        if !lock::is_header_of(&header, &directory) {
            return Err(FlowError::NotFound(id));
        }
        Ok(FlowReader::new(files?, self.identity))
    }

    /// Creates a flow to write. One of the same ID that has no writer is continued if its
    /// definition and geometry are the same, and replaced if not.
    pub fn writer(&self, definition: &FlowDefinition) -> Result<FlowWriter, FlowError> {
        self.writer_with(definition, &WriterOptions::default())
    }

    /// As [`writer`](Self::writer), with options.
    pub fn writer_with(
        &self,
        definition: &FlowDefinition,
        options: &WriterOptions,
    ) -> Result<FlowWriter, FlowError> {
        self.mirror_writer(definition, &self.plan(definition, options)?, &[])
    }

    /// The geometry that a new flow would have.
    pub fn plan(
        &self,
        definition: &FlowDefinition,
        options: &WriterOptions,
    ) -> Result<FlowInfo, FlowError> {
        FlowInfo::new(definition, self.history, options)
    }

    /// Whether a writer holds the flow.
    pub fn is_active(&self, id: Uuid) -> Result<bool, FlowError> {
        let directory = self.directory(id);
        lock::is_held(&directory)
            .map_err(|error| if directory.exists() { error } else { FlowError::NotFound(id) })
    }

    /// Deletes the flows that no writer holds, and returns their IDs. What a crash left of a flow
    /// under construction goes too.
    pub fn collect_garbage(&self) -> Result<Vec<Uuid>, FlowError> {
        let mut deleted = Vec::new();
        for id in self.flows()? {
            let directory = self.directory(id);
            let Ok(header) = Files::open_header(&directory, id, Access::Read) else { continue };
            if lock::try_exclusive(&header, &directory)? {
                lock::delete(&directory, &header)?;
                deleted.push(id);
            }
        }
        for entry in fs::read_dir(&self.path).at(&self.path)?.flatten() {
            let age = entry
                .metadata()
                .and_then(|entry| entry.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            let held = || lock::is_held(&entry.path()).unwrap_or(false);
            if entry.file_name().to_string_lossy().starts_with(lock::TEMPORARY_PREFIX)
                && age > Some(ABANDONED)
                && !held()
            {
                fs::remove_dir_all(entry.path()).at(&entry.path())?;
            }
        }
        Ok(deleted)
    }

    /// Tells this domain from every other, on any host.
    pub(crate) fn identity(&self) -> u64 {
        self.identity
    }

    /// A writer of a flow that came through the domains of `route`.
    pub(crate) fn mirror_writer(
        &self,
        definition: &FlowDefinition,
        info: &FlowInfo,
        route: &[u64],
    ) -> Result<FlowWriter, FlowError> {
        let (files, header) = create::claim(&self.directory(info.id), definition, info, route)?;
        FlowWriter::new(files, header)
    }

    fn directory(&self, id: Uuid) -> PathBuf {
        self.path.join(format!("{id}{FLOW_SUFFIX}"))
    }
}

fn read_history(path: &Path) -> Result<Duration, FlowError> {
    #[derive(serde::Deserialize)]
    struct Options {
        #[serde(rename = "urn:x-mxl:option:history_duration/v1.0")]
        nanoseconds: Option<f64>,
    }
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Domain::DEFAULT_HISTORY),
        result => result.at(path)?,
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.trim().is_empty() {
        return Ok(Domain::DEFAULT_HISTORY);
    }
    let options: Options =
        serde_json::from_str(&text).map_err(|error| FlowError::damaged(path, error.to_string()))?;
    match options.nanoseconds {
        None => Ok(Domain::DEFAULT_HISTORY),
        Some(nanoseconds) if nanoseconds >= 1.0 => Ok(Duration::from_nanos(nanoseconds as u64)),
        Some(_) => {
            Err(FlowError::damaged(path, "the history must be a positive number of nanoseconds"))
        }
    }
}
