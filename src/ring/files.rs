//! The files of an existing flow, checked and mapped.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlane_memory::{Access, LiveView, Mapping};
use uuid::Uuid;

use super::error::At;
use super::format::{self, GRAIN_FIELDS, GRAIN_PAYLOAD, HEADER_SIZE};
use super::{
    AccessError, Essence, FlowDefinition, FlowError, FlowInfo, GrainShape, SampleShape, lock,
};
use crate::lizard::flow::SMALL_PAYLOAD;

pub const HEADER: &str = "data";
pub const DEFINITION: &str = "flow_def.json";
pub const ACCESS: &str = "access";
pub const GRAINS: &str = "grains";
/// Ours, not MXL's: the domains that a mirrored flow came through.
pub const ROUTE: &str = "twinlane.route";

/// The file of one slot, or the only one of an audio flow.
pub fn essence_path(directory: &Path, essence: Essence, slot: u32) -> PathBuf {
    match essence {
        Essence::Grains(_) => directory.join(GRAINS).join(format!("data.{slot}")),
        Essence::Samples(_) => directory.join("channels"),
    }
}

pub fn open(path: &Path, access: Access) -> Result<File, FlowError> {
    File::options().read(true).write(access == Access::Write).open(path).at(path)
}

#[derive(Debug)]
pub struct Files {
    pub directory: PathBuf,
    /// Kept whole, so that looking at it allocates nothing.
    header_path: PathBuf,
    pub info: FlowInfo,
    pub definition: FlowDefinition,
    pub header: Arc<Mapping>,
    /// One for each slot, or one for all samples.
    pub essence: Vec<Arc<Mapping>>,
    inode: u64,
}

impl Files {
    /// Opens the header of the flow in `directory`.
    pub fn open_header(directory: &Path, id: Uuid, access: Access) -> Result<File, FlowError> {
        open(&directory.join(HEADER), access).map_err(|error| match error {
            FlowError::Io { error, .. }
                if error.kind() == ErrorKind::NotFound && !directory.exists() =>
            {
                FlowError::NotFound(id)
            }
            error => error.needing_descriptors(2),
        })
    }

    /// Maps the flow whose header is `header`. A writer's mappings hold shared locks.
    pub fn map(
        directory: &Path,
        id: Uuid,
        header: &File,
        access: Access,
    ) -> Result<Self, FlowError> {
        let path = directory.join(HEADER);
        let mut info = format::decode_header(&read_start(header, &path)?)
            .map_err(|why| FlowError::damaged(&path, why))?;
        if info.id != id {
            return Err(FlowError::damaged(&path, format!("it belongs to flow {}", info.id)));
        }
        let mut essence = Vec::new();
        for slot in 0..info.ring_files() {
            let path = essence_path(directory, info.essence, slot);
            let mapping = map_essence(&mut info, &path, slot == 0, access);
            essence
                .push(Arc::new(mapping.map_err(|error| {
                    error.needing_descriptors(u64::from(info.ring_files()) + 2)
                })?));
        }
        let definition = FlowDefinition::read(directory.join(DEFINITION))?;
        if definition.id() != id || !info.has_format_of(&definition) {
            return Err(FlowError::damaged(
                &directory.join(DEFINITION),
                "it describes another flow than the ring's",
            ));
        }
        let inode = header.metadata().at(&path)?.ino();
        let header = Arc::new(Mapping::new(header, HEADER_SIZE, access).at(&path)?);
        Ok(Self {
            directory: directory.into(),
            header_path: path,
            info,
            definition,
            header,
            essence,
            inode,
        })
    }

    pub fn moved_to(self, directory: &Path) -> Self {
        Self { directory: directory.into(), header_path: directory.join(HEADER), ..self }
    }

    /// Whether the flow has been deleted, or replaced by another.
    pub fn is_gone(&self) -> bool {
        // The inode in the header would do, but for a domain that has been copied.
        match fs::metadata(&self.header_path) {
            Ok(now) => now.ino() != self.inode,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    /// The head index, unless nothing has been committed.
    pub fn head(&self) -> Option<u64> {
        let head = self.header.load(format::HEAD);
        (head != 0 || self.header.load::<u32>(format::COUNTER) != 0).then_some(head)
    }

    pub fn grain_shape(&self) -> Result<GrainShape, AccessError> {
        if let Essence::Grains(shape) = self.info.essence {
            Ok(shape)
        } else {
            Err(AccessError::WrongKind)
        }
    }

    pub fn sample_shape(&self) -> Result<SampleShape, AccessError> {
        if let Essence::Samples(shape) = self.info.essence {
            Ok(shape)
        } else {
            Err(AccessError::WrongKind)
        }
    }

    /// The payload of each slot, if grains are large enough to travel as views.
    pub fn large_payloads(&self) -> impl Iterator<Item = LiveView> {
        let size = self.grain_shape().map_or(0, |shape| shape.size());
        let slots = self.essence.iter().filter(move |_| size > SMALL_PAYLOAD);
        slots.map(move |slot| LiveView::new(slot.clone(), GRAIN_PAYLOAD..GRAIN_PAYLOAD + size))
    }

    pub fn slot_number(&self, index: u64) -> usize {
        (index % self.essence.len() as u64) as usize
    }

    pub fn slot(&self, index: u64) -> &Arc<Mapping> {
        &self.essence[self.slot_number(index)]
    }
}

/// Maps a file of essence. The first one completes `info`, and the others must agree with it.
fn map_essence(
    info: &mut FlowInfo,
    path: &Path,
    first: bool,
    access: Access,
) -> Result<Mapping, FlowError> {
    let file = open(path, access)?;
    let size = file.metadata().at(path)?.len();
    let found = match info.essence {
        Essence::Grains(shape) => format::decode_grain_header(
            &read_start::<GRAIN_FIELDS>(&file, path)?,
            shape.slice_sizes,
        )
        .map(Essence::Grains)
        .map_err(|why| FlowError::damaged(path, why))?,
        Essence::Samples(shape) => {
            let samples = u64::from(shape.channels) * u64::from(info.length);
            let word = [4, 8]
                .into_iter()
                .find(|word| u64::from(*word) * samples == size)
                .ok_or_else(|| {
                    FlowError::damaged(
                        path,
                        format!("it is truncated or padded: {size} bytes for {samples} samples"),
                    )
                })?;
            Essence::Samples(SampleShape { word, ..shape })
        }
    };
    if !first && found != info.essence {
        return Err(FlowError::damaged(path, "its size differs from that of the first grain"));
    }
    info.essence = found;
    if size < info.file_size() as u64 {
        return Err(FlowError::damaged(
            path,
            format!("it is truncated: {size} of {} bytes", info.file_size()),
        ));
    }
    match access {
        Access::Write => {
            lock::share(&file, path)?;
            Mapping::new(&file, info.file_size(), access)
        }
        // Small grains and samples are always copied, so their descriptors need not stay open.
        Access::Read if matches!(found, Essence::Grains(shape) if shape.size() > SMALL_PAYLOAD) => {
            Mapping::sendable(file, info.file_size())
        }
        Access::Read => Mapping::new(&file, info.file_size(), access),
    }
    .at(path)
}

fn read_start<const N: usize>(file: &File, path: &Path) -> Result<[u8; N], FlowError> {
    let mut bytes = [0; N];
    match file.read_exact_at(&mut bytes, 0) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(FlowError::damaged(
            path,
            format!("it is truncated: its header alone needs {N} bytes"),
        )),
        result => result.map(|()| bytes).at(path),
    }
}
