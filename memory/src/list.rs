//! A growable list in a pool, for code that has no heap.
#![allow(unsafe_code)]

use core::fmt;

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use crate::{Buffer, OutOfMemory, Pool};

/// Like a `Vec`, but it grows into the pool that it is given, and fails when that is exhausted.
/// An empty one holds no block.
pub struct List<T> {
    /// Aligned for the values, and never read as bytes while it holds any.
    block: Option<Buffer>,
    /// That of the block, or dangling.
    start: NonNull<T>,
    len: usize,
}

// SAFETY: a list owns its values, as a `Vec` does.
unsafe impl<T: Send> Send for List<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for List<T> {}

impl<T> List<T> {
    /// An empty list.
    pub const fn new() -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self { block: None, start: NonNull::dangling(), len: 0 }
    }

    /// Makes room for `capacity` values in all.
    pub fn reserve(&mut self, pool: &Pool, capacity: usize) -> Result<(), OutOfMemory> {
        let wanted = capacity.saturating_mul(size_of::<T>());
        if wanted <= self.block.as_ref().map_or(0, |block| block.len_only()) {
            return Ok(());
        }
        let block = pool.buffer(wanted)?.whole_block();
        if !block.start().cast::<T>().is_aligned() {
            return Err(OutOfMemory { wanted });
        }
        // SAFETY: the new block has room for the values, which move there from the old one.
        unsafe {
            self.start.copy_to_nonoverlapping(block.start().cast(), self.len);
            self.start.write_bytes(0, self.len);
        }
        (self.start, self.block) = (block.start().cast(), Some(block));
        Ok(())
    }

    /// Inserts `value` before the one at `place`.
    ///
    /// # Panics
    /// If `place` is past the end.
    #[inline(always)]
    pub fn insert(&mut self, pool: &Pool, place: usize, value: T) -> Result<(), OutOfMemory> {
        assert!(place <= self.len, "the place is past the end");
        if self
            .block
            .as_ref()
            .is_none_or(|block| block.len_only() < (self.len + 1) * size_of::<T>())
        {
            self.grow(pool)?;
        }
        // SAFETY: there is room for one more.
        unsafe {
            let slot = self.start.add(place);
            if place < self.len {
                slot.copy_to(slot.add(1), self.len - place);
            }
            slot.write(value);
        }
        self.len += 1;
        Ok(())
    }

    /// Appends `value`.
    #[inline(always)]
    pub fn push(&mut self, pool: &Pool, value: T) -> Result<(), OutOfMemory> {
        self.insert(pool, self.len, value)
    }

    /// Takes the last value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the value is there, and no longer counted. Its padding is uninitialised, which
        // the block's next user must not see.
        unsafe {
            let slot = self.start.add(self.len);
            let value = slot.read();
            slot.write_bytes(0, 1);
            Some(value)
        }
    }

    /// Takes the value at `place`, if there is one, and closes the gap.
    #[inline(always)]
    pub fn remove(&mut self, place: usize) -> Option<T> {
        if self.len.checked_sub(place)?.checked_sub(1)? > 0 {
            self[place..].rotate_left(1);
        }
        self.pop()
    }

    /// Drops all but the first `len` values.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            self.pop();
        }
    }

    /// Drops the values that `keep` refuses, and keeps the order of the others.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let mut kept = 0;
        for place in 0..self.len {
            if keep(&self[place]) {
                self.swap(kept, place);
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    #[cold]
    fn grow(&mut self, pool: &Pool) -> Result<(), OutOfMemory> {
        self.reserve(pool, (self.len * 2).max(4)).or_else(|_| self.reserve(pool, self.len + 1))
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` values are there.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_ref() }
    }
}

impl<T> DerefMut for List<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the block is ours alone.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_mut() }
    }
}

impl<T> Drop for List<T> {
    #[inline]
    fn drop(&mut self) {
        // If a value's drop panics, the block is leaked rather than freed with values in it.
        struct Guard<'a, T>(&'a mut List<T>);

        impl<T> Drop for Guard<'_, T> {
            #[inline]
            fn drop(&mut self) {
                if self.0.len > 0 {
                    core::mem::forget(self.0.block.take());
                }
            }
        }
        if self.len > 0 {
            Guard(self).0.truncate(0);
        }
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: fmt::Debug> fmt::Debug for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
