//! Unique and shared buffers, which carry their own deleter.
#![allow(unsafe_code)]

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The head of whatever keeps a buffer's bytes alive.
pub(crate) struct Owner {
    /// References beyond the first, so that a block rests at zero and needs no reset.
    others: AtomicUsize,
    capacity: usize,
    delete: unsafe fn(NonNull<Owner>),
}

impl Owner {
    pub fn new(capacity: usize, delete: unsafe fn(NonNull<Owner>)) -> Self {
        Self { others: 0.into(), capacity, delete }
    }
}

#[inline]
pub(crate) fn add_reference(count: &AtomicUsize) {
    // Only leaked clones get this far; wrapping around would free memory that is in use.
    if count.fetch_add(1, Relaxed) > isize::MAX as usize {
        count.fetch_sub(1, Relaxed);
        panic!("too many references");
    }
}

/// The only reference to a block of a [`Pool`](crate::Pool). Dropping it, on any thread, frees
/// the block.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    owner: NonNull<Owner>,
}

// SAFETY: a buffer owns its bytes as a `Box<[u8]>` does, and deleters run on any thread.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// `owner` has no other reference, and keeps at least `len` initialised bytes at `start`.
    #[inline]
    pub(crate) unsafe fn from_block(start: NonNull<u8>, len: usize, owner: NonNull<Owner>) -> Self {
        Self { start, len, owner }
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The length, without borrowing bytes that a list may have left uninitialised.
    #[inline]
    pub(crate) fn len_only(&self) -> usize {
        self.len
    }

    /// Lengthens the buffer to all of its block.
    #[inline]
    pub(crate) fn whole_block(mut self) -> Self {
        // SAFETY: the buffer keeps its owner alive, and starts where the block does.
        self.len = unsafe { self.owner.as_ref() }.capacity;
        self
    }

    /// Shortens the buffer to `len`, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives up writing, in return for cheap clones and slices.
    #[inline]
    pub fn freeze(self) -> Shared {
        let buffer = ManuallyDrop::new(self);
        Shared { start: buffer.start, len: buffer.len, owner: Some(buffer.owner) }
    }

    /// Freezes it, and gives `take` each `size` bytes of `range` in turn. That is quicker than
    /// slicing, as the references are counted all at once.
    ///
    /// # Panics
    /// If `range` is out of bounds, or `size` is zero.
    #[inline]
    pub fn share_out(self, range: Range<usize>, size: usize, mut take: impl FnMut(Shared)) {
        let Some(others) = self[range.clone()].chunks(size).len().checked_sub(1) else { return };
        let (buffer, end) = (ManuallyDrop::new(self), range.end);
        // SAFETY: this was the only reference. Each part that is still to be made keeps the block
        // alive, and lies within it.
        unsafe {
            buffer.owner.as_ref().others.store(others, Relaxed);
            for at in range.step_by(size) {
                let (start, len) = (buffer.start.add(at), size.min(end - at));
                take(Shared { start, len, owner: Some(buffer.owner) });
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: by the contract of `from_block`.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: by the contract of `from_block`.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_mut() }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this was the only reference.
        unsafe { (self.owner.as_ref().delete)(self.owner) }
    }
}

/// Read-only bytes with any number of owners. The last one dropped, on any thread, frees them.
pub struct Shared {
    start: NonNull<u8>,
    len: usize,
    owner: Option<NonNull<Owner>>,
}

// SAFETY: the bytes never change, the count is atomic, and deleters run on any thread.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl Shared {
    /// Bytes that need no freeing.
    pub fn from_static(bytes: &'static [u8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), owner: None }
    }

    /// The bytes of `value`, such as a `Vec<u8>`, which is dropped with the last reference.
    #[cfg(feature = "alloc")]
    pub fn from_owner<T: AsRef<[u8]> + Send + 'static>(value: T) -> Self {
        use alloc::boxed::Box;

        #[repr(C)]
        struct Boxed<T>(Owner, T);

        unsafe fn delete<T>(owner: NonNull<Owner>) {
            // SAFETY: the owner heads the box leaked below.
            drop(unsafe { Box::from_raw(owner.cast::<Boxed<T>>().as_ptr()) });
        }

        let boxed = NonNull::from(Box::leak(Box::new(Boxed(Owner::new(0, delete::<T>), value))));
        // SAFETY: the value neither moves nor is touched again until it is deleted.
        let bytes = unsafe { boxed.as_ref().1.as_ref() };
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), owner: Some(boxed.cast()) }
    }

    /// A further reference, to part of the bytes.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let part = &self[range];
        if let Some(owner) = self.owner() {
            add_reference(&owner.others);
        }
        Self { start: NonNull::from(part).cast(), len: part.len(), owner: self.owner }
    }

    /// As [`slice`](Self::slice), in place of this reference.
    #[inline]
    pub fn into_slice(mut self, range: Range<usize>) -> Self {
        let part = &self[range];
        (self.start, self.len) = (NonNull::from(part).cast(), part.len());
        self
    }

    /// The size of the pool block that this reference keeps in use; zero for other memory.
    #[inline]
    pub fn pinned(&self) -> usize {
        self.owner().map_or(0, |owner| owner.capacity)
    }

    #[inline]
    fn owner(&self) -> Option<&Owner> {
        // SAFETY: this reference keeps the owner alive.
        self.owner.map(|owner| unsafe { owner.as_ref() })
    }
}

impl Clone for Shared {
    #[inline]
    fn clone(&self) -> Self {
        self.slice(0..self.len)
    }
}

impl Deref for Shared {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: this reference keeps the bytes alive, and nobody can write them.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_ref() }
    }
}

impl Drop for Shared {
    #[inline]
    fn drop(&mut self) {
        let (Some(pointer), Some(owner)) = (self.owner, self.owner()) else { return };
        // A sole reference cannot be cloned meanwhile, so it needs no read-modify-write.
        if owner.others.load(Acquire) != 0 {
            if owner.others.fetch_sub(1, AcqRel) != 0 {
                return;
            }
            owner.others.store(0, Relaxed);
        }
        // SAFETY: this was the last reference.
        unsafe { (owner.delete)(pointer) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shared({} bytes)", self.len)
    }
}
