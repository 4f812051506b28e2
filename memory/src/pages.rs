//! Ownership of one `mmap` range.
#![allow(unsafe_code)]

use core::ptr::{self, NonNull};
use std::io;
use std::os::fd::BorrowedFd;

use rustix::mm::{self, MapFlags, ProtFlags};

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Linux's `MADV_COLLAPSE`, which `libc` has only for some targets.
const COLLAPSE: libc::c_int = 25;

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub(crate) struct Pages {
    pub start: NonNull<u8>,
    pub len: usize,
    /// Larger than the pages themselves where they had to be aligned.
    reserved: NonNull<[u8]>,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never accesses it.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `file`, or zeros. Large ranges are aligned so that they can hold huge pages.
    pub fn map(len: usize, access: ProtFlags, file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let total = len.checked_add(slack).ok_or(io::ErrorKind::OutOfMemory)?;
        let reserved_access = if file.is_some() { ProtFlags::empty() } else { access };
        // SAFETY: the kernel chooses an address that nothing else uses.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), total, reserved_access, MapFlags::PRIVATE)?
        };
        let base = NonNull::new(base.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the offset is less than `slack`, or zero.
        let start = unsafe { base.add(base.align_offset(slack.max(1))) };
        let pages = Self { start, len, reserved: NonNull::slice_from_raw_parts(base, total) };
        file.map_or(Ok(()), |file| pages.remap(access, file)).map(|()| pages)
    }

    /// Puts `file` in the place of pages that nothing borrows.
    pub fn remap(&self, access: ProtFlags, file: BorrowedFd<'_>) -> io::Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only part of the range that is reserved.
        unsafe { mm::mmap(self.start.as_ptr().cast(), self.len, access, flags, file, 0)? };
        Ok(())
    }

    /// Asks for huge pages as the range is first touched. Only speed depends on the answer.
    pub fn prefer_huge(&self) {
        self.advise(self.len, libc::MADV_HUGEPAGE);
    }

    /// Moves what is there now into huge pages. Only speed depends on the answer.
    pub fn collapse(&self) {
        self.advise(self.len - self.len % HUGE_PAGE, COLLAPSE);
    }

    /// Fills the page tables now, so that first accesses do not fault.
    pub fn populate(&self, writable: bool) {
        self.advise(
            self.len,
            if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ },
        );
    }

    fn advise(&self, len: usize, advice: libc::c_int) {
        // SAFETY: the range is ours, and none of the advice used here changes its contents.
        unsafe { libc::madvise(self.start.as_ptr().cast(), len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it borrows or owns `self`. It goes
        // through the C library, where caches of RDMA registrations listen.
        unsafe { libc::munmap(self.reserved.as_ptr().cast(), self.reserved.len()) };
    }
}
