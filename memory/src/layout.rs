//! How a pool is divided, and how much room that takes.

use crate::pool::{Block, Class, Ledger};

/// A number of blocks of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeClass {
    /// Bytes in each block; rounded up to the pool's alignment.
    pub size: usize,
    /// How many blocks there are.
    pub count: usize,
}

/// The size classes and alignment of a pool. Its sizes are `const`, to dimension `static`s.
#[derive(Clone, Copy, Debug)]
pub struct PoolLayout<'a> {
    pub(crate) classes: &'a [SizeClass],
    pub(crate) align: usize,
}

impl<'a> PoolLayout<'a> {
    /// Classes in ascending order of size, with each block on its own 64-byte cache line.
    pub const fn new(classes: &'a [SizeClass]) -> Self {
        Self { classes, align: 64 }
    }

    /// Starts each block on a multiple of `align`, a power of two.
    pub const fn aligned(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// The size that the region of the blocks needs, wherever it starts.
    pub const fn region_bytes(&self) -> usize {
        let mut total = self.align;
        let mut class = 0;
        while class < self.classes.len() {
            let SizeClass { size, count } = self.classes[class];
            total = total.saturating_add(self.stride(size).saturating_mul(count));
            class += 1;
        }
        total
    }

    /// The size that the region of the free lists and reference counts needs.
    pub const fn ledger_bytes(&self) -> usize {
        let mut total = align_of::<Ledger>() + size_of::<Ledger>();
        let mut class = 0;
        while class < self.classes.len() {
            let blocks = size_of::<Block>().saturating_mul(self.classes[class].count);
            total = total.saturating_add(size_of::<Class>()).saturating_add(blocks);
            class += 1;
        }
        total
    }

    pub(crate) const fn stride(&self, size: usize) -> usize {
        match size.checked_next_multiple_of(self.align) {
            Some(stride) => stride,
            None => usize::MAX,
        }
    }
}
