//! A bump allocator inside one buffer.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::cell::Cell;
use core::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use crate::Buffer;

/// Scratch space in a pool's block: allocation moves a pointer, and all is freed at once.
#[derive(Debug)]
pub struct Arena {
    start: NonNull<u8>,
    capacity: usize,
    used: Cell<usize>,
    _block: Buffer,
}

// SAFETY: `start` points into the buffer, which is `Send`.
unsafe impl Send for Arena {}

impl Arena {
    /// An arena over all of `buffer`.
    pub fn new(buffer: Buffer) -> Self {
        Self { start: buffer.start(), capacity: buffer.len(), used: Cell::new(0), _block: buffer }
    }

    /// Bytes handed out since the last reset, padding included.
    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// Frees everything, and lends all the space to an allocator of another kind.
    pub fn lend<T>(&mut self, borrower: impl FnOnce(&mut [core::mem::MaybeUninit<u8>]) -> T) -> T {
        self.used.set(self.capacity);
        // SAFETY: `&mut self` ends every allocation, and all the space now counts as used.
        borrower(unsafe {
            NonNull::slice_from_raw_parts(self.start.cast(), self.capacity).as_mut()
        })
    }

    /// Frees everything.
    pub fn reset(&mut self) {
        // SAFETY: `&mut self` ends every allocation. Typed values leave padding uninitialised,
        // which the block's next user must not see.
        unsafe { self.start.write_bytes(0, self.used.take()) };
    }
}

// SAFETY: allocations are disjoint parts of the buffer, which the borrow keeps alive and unreset.
unsafe impl Allocator for &Arena {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let base = self.start.addr().get();
        let offset =
            (base + self.used.get()).checked_next_multiple_of(layout.align()).ok_or(AllocError)?
                - base;
        let end = offset.checked_add(layout.size()).filter(|end| *end <= self.capacity);
        self.used.set(end.ok_or(AllocError)?);
        // SAFETY: the offset is within the buffer.
        Ok(NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, layout.size()))
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.reset();
    }
}
