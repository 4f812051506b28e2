//! Files that are mapped while other processes read and write them.
#![allow(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};
use core::time::Duration;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use rustix::mm::ProtFlags;
use rustix::thread::futex;

use crate::pages::{Pages, READ_WRITE};
use crate::span::check_bounds;
use crate::{Span, SpanMut};

/// What a mapping may do to its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read.
    Read,
    /// Read and write.
    Write,
}

/// An integer that a [`Mapping`] can load and store atomically.
pub trait Word: sealed::Atomic {}

mod sealed {
    pub trait Atomic: Copy {
        /// # Safety
        /// `at` is aligned and readable.
        unsafe fn load(at: *mut u8) -> Self;
        /// # Safety
        /// `at` is aligned and writable.
        unsafe fn store(self, at: *mut u8);
    }
}

macro_rules! words {
    ($($word:ty => $atomic:ty),*) => {$(
        impl Word for $word {}

        impl sealed::Atomic for $word {
            #[inline]
            unsafe fn load(at: *mut u8) -> Self {
                // SAFETY: by the contract. Only relaxed loads are allowed on read-only pages.
                unsafe { <$atomic>::from_ptr(at.cast()) }.load(Ordering::Relaxed)
            }

            #[inline]
            unsafe fn store(self, at: *mut u8) {
                // SAFETY: by the contract.
                unsafe { <$atomic>::from_ptr(at.cast()) }.store(self, Ordering::Release);
            }
        }
    )*};
}

words!(u16 => AtomicU16, u32 => AtomicU32, u64 => AtomicU64);

/// A shared mapping of the start of a file. Its bytes are never borrowed, as another process can
/// change them at any time.
///
/// As with any mapping, touching a part that has been truncated away raises `SIGBUS`. Methods
/// panic on an offset that is out of bounds or misaligned, and on a write without
/// [`Access::Write`].
#[derive(Debug)]
pub struct Mapping {
    pages: Pages,
    access: Access,
    file: Option<File>,
}

impl Mapping {
    /// Maps the first `len` bytes of `file`. Locks on the file last as long as the mapping.
    pub fn new(file: &File, len: usize, access: Access) -> io::Result<Self> {
        if file.metadata()?.len() < len as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let protection = if access == Access::Write { READ_WRITE } else { ProtFlags::READ };
        Ok(Self { pages: Pages::map(len, protection, Some(file.as_fd()))?, access, file: None })
    }

    /// Maps `file` to read and keeps it open, so that media can send views of it by descriptor.
    pub fn sendable(file: File, len: usize) -> io::Result<Self> {
        let mapping = Self::new(&file, len, Access::Read)?;
        Ok(Self { file: Some(file), ..mapping })
    }

    /// Moves the file into huge pages, where its file system and the kernel allow.
    pub fn collapse(&self) {
        self.pages.collapse();
    }

    /// Takes now the page faults that the first accesses would.
    pub fn populate(&self) {
        self.pages.populate(self.access == Access::Write);
    }

    /// The whole mapping, to read.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the pages are readable while `self` lives.
        unsafe { Span::from_raw(self.pages.start.as_ptr(), self.pages.len) }
    }

    /// The whole mapping, to write.
    #[inline]
    pub fn span_mut(&self) -> SpanMut<'_> {
        assert!(self.access == Access::Write, "the mapping is read-only");
        // SAFETY: the pages are writable while `self` lives, and safe code cannot borrow them.
        unsafe { SpanMut::from_raw(self.pages.start.as_ptr(), self.pages.len) }
    }

    /// Loads a word, with acquire ordering.
    #[inline]
    pub fn load<W: Word>(&self, offset: usize) -> W {
        // SAFETY: `word` checks the place.
        let value = unsafe { W::load(self.word::<W>(offset)) };
        fence(Ordering::Acquire);
        value
    }

    /// Stores a word, with release ordering.
    #[inline]
    pub fn store<W: Word>(&self, offset: usize, value: W) {
        assert!(self.access == Access::Write, "the mapping is read-only");
        // SAFETY: `word` checks the place, and the pages are writable.
        unsafe { value.store(self.word::<W>(offset)) }
    }

    /// Adds one to a 32-bit counter, with release ordering, and wakes all that wait on it.
    pub fn signal(&self, offset: usize) {
        assert!(self.access == Access::Write, "the mapping is read-only");
        self.counter(offset).fetch_add(1, Ordering::Release);
        self.wake(offset);
    }

    /// Wakes every thread, in any process, that waits on a 32-bit counter.
    pub fn wake(&self, offset: usize) {
        // This fails only for a page that is gone, on which nobody can wait.
        let _ = futex::wake(self.counter(offset), futex::Flags::empty(), i32::MAX as u32);
    }

    /// Sleeps while a 32-bit counter holds `seen`, for at most `timeout`. May return early.
    pub fn wait(&self, offset: usize, seen: u32, timeout: Duration) {
        let timeout = futex::Timespec::try_from(timeout).ok();
        // A change, a signal and a timeout all mean the same to the caller: look again.
        let _ = futex::wait(self.counter(offset), futex::Flags::empty(), seen, timeout.as_ref());
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: `word` checks the place, which lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.word::<u32>(offset).cast()) }
    }

    #[inline]
    fn word<W>(&self, offset: usize) -> *mut u8 {
        assert!(offset.is_multiple_of(size_of::<W>()), "the word is misaligned");
        self.span().slice(offset..offset.wrapping_add(size_of::<W>())).as_ptr().cast_mut()
    }
}

/// Part of a [`Mapping`], which it keeps mapped but cannot keep from changing.
#[derive(Clone, Debug)]
pub struct LiveView {
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

impl LiveView {
    /// A view of `range`.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn new(mapping: Arc<Mapping>, range: Range<usize>) -> Self {
        check_bounds(&range, mapping.pages.len);
        Self { mapping, range }
    }

    /// A view of new, writable memory, for a peer to write to.
    pub fn scratch(len: usize) -> io::Result<Self> {
        let mapping = Mapping {
            pages: Pages::map(len, READ_WRITE, None)?,
            access: Access::Write,
            file: None,
        };
        Ok(Self::new(Arc::new(mapping), 0..len))
    }

    /// The bytes.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.mapping.span().slice(self.range.clone())
    }

    /// Part of the view.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        check_bounds(&range, self.range.len());
        let start = self.range.start;
        Self { mapping: self.mapping.clone(), range: start + range.start..start + range.end }
    }

    /// Whether its mapping may be written.
    pub fn is_writable(&self) -> bool {
        self.mapping.access == Access::Write
    }

    /// Runs `pin` while the pages of a [`sendable`](Mapping::sendable) mapping count as writable,
    /// which old kernels ask of pages that a device only reads. Fails if the file may not be written.
    pub fn while_writable<T>(&self, pin: impl FnOnce() -> T) -> io::Result<T> {
        let file = self.mapping.file.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let writable = File::options()
            .read(true)
            .write(true)
            .open(std::format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        self.mapping.pages.remap(READ_WRITE, writable.as_fd())?;
        let pinned = pin();
        self.mapping.pages.remap(ProtFlags::READ, file.as_fd()).map(|()| pinned)
    }

    /// The file and the view's offset in it, if the mapping is [`sendable`](Mapping::sendable).
    pub fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((self.mapping.file.as_ref()?.as_fd(), self.range.start as u64))
    }
}
