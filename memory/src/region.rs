//! The ranges of bytes that pools divide.
#![allow(unsafe_code)]

use core::ptr::NonNull;

#[cfg(feature = "std")]
use {
    crate::pages::{HUGE_PAGE, Pages, READ_WRITE},
    rustix::fs::{self, MemfdFlags, SealFlags},
    std::{io, os::fd::AsFd, os::fd::OwnedFd},
};

/// An owned range of initialised bytes that never moves.
#[derive(Debug)]
pub struct Region {
    bytes: NonNull<[u8]>,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    Static,
    #[cfg(feature = "alloc")]
    Heap,
    #[cfg(feature = "std")]
    Mapped {
        _pages: Pages,
    },
}

// SAFETY: a region owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// A region over a `static`, which a linker section can place in DMA memory.
    pub fn from_static(bytes: &'static mut [u8]) -> Self {
        Self { bytes: NonNull::from(bytes), backing: Backing::Static }
    }

    /// A region from the global allocator.
    #[cfg(feature = "alloc")]
    pub fn heap(len: usize) -> Self {
        let bytes = alloc::boxed::Box::leak(alloc::vec![0; len].into_boxed_slice());
        Self { bytes: NonNull::from(bytes), backing: Backing::Heap }
    }

    /// A region of ordinary pages, each of which takes up memory only once it is used.
    #[cfg(feature = "std")]
    pub fn pages(len: usize) -> io::Result<Self> {
        Pages::map(len, READ_WRITE, None).map(Self::mapped)
    }

    /// A region of transparent huge pages, which need no privilege; `len` is rounded up to whole
    /// ones. A system that has them turned off gives ordinary pages.
    #[cfg(feature = "std")]
    pub fn huge_pages(len: usize) -> io::Result<Self> {
        let len = len.checked_next_multiple_of(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let pages = Pages::map(len, READ_WRITE, None)?;
        pages.prefer_huge();
        Ok(Self::mapped(pages))
    }

    /// A region that other processes can map through the descriptor. It is sealed, so they can
    /// read it but neither write nor resize it.
    #[cfg(feature = "std")]
    pub fn shared(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("twinlane", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        let pages = Pages::map(len, READ_WRITE, Some(file.as_fd()))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE)?;
        Ok((Self::mapped(pages), file))
    }

    #[cfg(feature = "std")]
    fn mapped(pages: Pages) -> Self {
        let bytes = NonNull::slice_from_raw_parts(pages.start, pages.len);
        Self { bytes, backing: Backing::Mapped { _pages: pages } }
    }

    /// The address and length, to register with a device.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        match self.backing {
            Backing::Static => {}
            // SAFETY: `heap` leaked exactly this box.
            #[cfg(feature = "alloc")]
            Backing::Heap => drop(unsafe { alloc::boxed::Box::from_raw(self.bytes.as_ptr()) }),
            #[cfg(feature = "std")]
            Backing::Mapped { .. } => {}
        }
    }
}
