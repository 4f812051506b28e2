//! Making a flow's files, or taking over those that a dead writer left.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with};
use rustix::io::Errno;
use twinlane_memory::{Access, HUGE_PAGE, Mapping};

use super::error::At;
use super::files::{self, Files};
use super::{Essence, FlowDefinition, FlowError, FlowInfo, format, lock, tai_now};

/// The flow's files, and its header with a shared lock on it.
pub fn claim(
    directory: &Path,
    definition: &FlowDefinition,
    info: &FlowInfo,
    route: &[u64],
) -> Result<(Files, File), FlowError> {
    // A lost race with another creator or with a collector starts over.
    for _ in 0..4 {
        let claimed = match Files::open_header(directory, info.id, Access::Write) {
            Ok(header) => take_over(directory, header, definition, info, route)?,
            Err(FlowError::NotFound(_)) => create(directory, definition, info, route)
                .map_err(|e| explain(e, directory, info))?,
            Err(error) => return Err(error),
        };
        if let Some((files, header)) = claimed {
            files.essence.iter().for_each(|mapping| mapping.populate());
            return Ok((files, header));
        }
    }
    Err(FlowError::Conflict(info.id))
}

/// Goes on with a flow that has no writer, so that its readers can too. One of another
/// definition, or a damaged one, is deleted instead.
fn take_over(
    directory: &Path,
    header: File,
    definition: &FlowDefinition,
    info: &FlowInfo,
    route: &[u64],
) -> Result<Option<(Files, File)>, FlowError> {
    let path = directory.join(files::HEADER);
    if !lock::exclusive(&header, &path)? {
        return Err(FlowError::Conflict(info.id));
    }
    match Files::map(directory, info.id, &header, Access::Write) {
        Ok(files) if files.definition == *definition && files.info == *info => {
            lock::share(&header, &path)?;
            if !lock::is_header_of(&header, directory) {
                return Ok(None);
            }
            files.header.store(format::INODE, header.metadata().at(&path)?.ino());
            write_route(directory, route)?;
            Ok(Some((files, header)))
        }
        Err(error @ FlowError::Descriptors { .. }) => Err(error),
        _ => lock::delete(directory, &header).map(|()| None),
    }
}

fn create(
    directory: &Path,
    definition: &FlowDefinition,
    info: &FlowInfo,
    route: &[u64],
) -> Result<Option<(Files, File)>, FlowError> {
    let staging = Staging(directory.with_file_name(lock::temporary_name()));
    let root = &staging.0;
    fs::DirBuilder::new().mode(0o700).create(root).at(root.parent().unwrap_or(root))?;
    if free_space(root) < info.ring_size() {
        return Err(Errno::NOSPC).at(root);
    }
    let path = root.join(files::HEADER);
    let header = new_file(&path, 0o664, &[])?;
    lock::share(&header, &path)?;
    header
        .write_all_at(
            &format::encode_header(info, header.metadata().at(&path)?.ino(), tai_now()),
            0,
        )
        .at(&path)?;
    new_file(&root.join(files::DEFINITION), 0o666, definition.text().as_bytes())?;
    write_route(root, route)?;
    let start = match info.essence {
        Essence::Grains(shape) => {
            new_file(&root.join(files::ACCESS), 0o666, &[])?;
            fs::create_dir(root.join(files::GRAINS)).at(root)?;
            format::encode_grain_header(shape).to_vec()
        }
        Essence::Samples(_) => Vec::new(),
    };
    for slot in 0..info.ring_files() {
        let path = files::essence_path(root, info.essence, slot);
        allocate(&new_file(&path, 0o664, &start)?, info.file_size()).at(&path)?;
    }
    let files = Files::map(root, info.id, &header, Access::Write)?;
    fs::set_permissions(root, Permissions::from_mode(0o755)).at(root)?;
    match renameat_with(CWD, root, CWD, directory, RenameFlags::NOREPLACE) {
        Err(Errno::EXIST) => return Ok(None),
        result => result.at(directory)?,
    }
    Ok(Some((files.moved_to(directory), header)))
}

/// Reserves the file's memory, so that no later write can fail, in huge pages where possible.
fn allocate(file: &File, size: usize) -> std::io::Result<()> {
    if size >= HUGE_PAGE / 2 {
        // Only whole huge pages form, but cutting the last one short leaves it in large pieces.
        let padded = size.next_multiple_of(HUGE_PAGE);
        file.set_len(padded as u64)?;
        // One forms around a single small page much faster than out of 512.
        (0..padded)
            .step_by(HUGE_PAGE)
            .try_for_each(|start| file.write_all_at(&[0], start as u64 + 4095))?;
        Mapping::new(file, padded, Access::Write)?.collapse();
        file.set_len(size as u64)?;
    }
    Ok(fallocate(file, FallocateFlags::empty(), 0, size as u64)?)
}

fn new_file(path: &Path, mode: u32, contents: &[u8]) -> Result<File, FlowError> {
    let file =
        File::options().read(true).write(true).create_new(true).mode(mode).open(path).at(path)?;
    file.write_all_at(contents, 0).at(path)?;
    Ok(file)
}

pub fn write_route(directory: &Path, route: &[u64]) -> Result<(), FlowError> {
    let path = directory.join(files::ROUTE);
    match route {
        [] if !path.exists() => Ok(()),
        [] => fs::remove_file(&path).at(&path),
        _ => fs::write(&path, route.iter().flat_map(|hop| hop.to_le_bytes()).collect::<Vec<_>>())
            .at(&path),
    }
}

fn free_space(path: &Path) -> u64 {
    // A file system of no stated size, such as ramfs, is limited only by memory.
    let sized = rustix::fs::statvfs(path).ok().filter(|space| space.f_blocks > 0);
    sized.map_or(u64::MAX, |space| space.f_bavail.saturating_mul(space.f_frsize))
}

fn explain(error: FlowError, directory: &Path, info: &FlowInfo) -> FlowError {
    match (error.errno(), directory.parent()) {
        (Some(Errno::NOSPC), Some(domain)) => FlowError::NoSpace {
            domain: domain.into(),
            needed: info.ring_size(),
            available: free_space(domain),
        },
        _ => error.needing_descriptors(3),
    }
}

/// A directory that is removed unless it has been renamed.
struct Staging(PathBuf);

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
