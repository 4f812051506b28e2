//! A received payload, in the buffers that it arrived in.

use crate::{List, OutOfMemory, Pool, Shared};

/// Any number of fragments, read as one run of bytes. Each returns to its own pool.
#[derive(Debug)]
pub struct Scattered {
    first: Shared,
    rest: List<Shared>,
}

impl Scattered {
    /// Appends a fragment. From the second on, the list of them lives in `pool`.
    #[inline]
    pub fn push(&mut self, pool: &Pool, fragment: Shared) -> Result<(), OutOfMemory> {
        match (self.first.is_empty(), fragment.is_empty()) {
            (_, true) => {}
            (true, _) => self.first = fragment,
            _ => self.rest.push(pool, fragment)?,
        }
        Ok(())
    }

    /// Makes room in `pool` for `fragments` in all.
    pub fn reserve(&mut self, pool: &Pool, fragments: usize) -> Result<(), OutOfMemory> {
        self.rest.reserve(pool, fragments.saturating_sub(1))
    }

    /// The fragments in order; none is empty.
    #[inline]
    pub fn fragments(&self) -> impl Iterator<Item = &Shared> + Clone {
        [&self.first].into_iter().filter(|first| !first.is_empty()).chain(&*self.rest)
    }

    /// The bytes in order.
    pub fn bytes(&self) -> impl Iterator<Item = u8> + Clone {
        self.fragments().flat_map(|fragment| fragment.iter().copied())
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.rest.iter().fold(self.first.len(), |len, fragment| len + fragment.len())
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    /// All the bytes, if they are in one piece.
    #[inline]
    pub fn contiguous(&self) -> Option<&[u8]> {
        self.rest.is_empty().then_some(&self.first)
    }

    /// Copies as many bytes from `offset` on as there are and as fit, and says how many.
    pub fn read_at(&self, mut offset: usize, destination: &mut [u8]) -> usize {
        self.fragments().fold(0, |copied, fragment| {
            let part = fragment.get(offset..).unwrap_or_default();
            let len = part.len().min(destination.len() - copied);
            destination[copied..copied + len].copy_from_slice(&part[..len]);
            offset = offset.saturating_sub(fragment.len());
            copied + len
        })
    }

    /// All the bytes in one piece that starts on a multiple of `align`. If they are not so
    /// already, they are copied into a block of `pool`, which then replaces the fragments.
    pub fn flatten(&mut self, pool: &Pool, align: usize) -> Result<&[u8], OutOfMemory> {
        if !self.rest.is_empty() || !self.first.as_ptr().addr().is_multiple_of(align) {
            let mut flat = pool.buffer(self.len())?;
            self.read_at(0, &mut flat);
            *self = flat.freeze().into();
        }
        Ok(&self.first)
    }
}

impl From<Shared> for Scattered {
    #[inline]
    fn from(first: Shared) -> Self {
        Self { first, rest: List::new() }
    }
}

impl Default for Scattered {
    fn default() -> Self {
        Shared::from_static(&[]).into()
    }
}
