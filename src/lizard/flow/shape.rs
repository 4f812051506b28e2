//! Where a grain's slices are.

use core::ops::Range;

/// The planes of a grain. Each holds every slice, and the second follows the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GrainShape {
    /// Bytes per slice in each plane; zero for a second plane that is absent.
    pub slice_sizes: [u32; 2],
    /// Slices in a whole grain.
    pub slices: u16,
}

impl GrainShape {
    /// The size of a whole grain's payload.
    pub fn size(&self) -> usize {
        self.slice_size() * usize::from(self.slices)
    }

    /// The size of one slice, in all planes together.
    pub fn slice_size(&self) -> usize {
        self.slice_sizes.iter().map(|size| *size as usize).sum()
    }

    /// The bytes that `slices` take up in each plane.
    pub fn planes(&self, slices: Range<u16>) -> [Range<usize>; 2] {
        let [first, second] = self.slice_sizes.map(|size| size as usize);
        let plane = |start, size| {
            start + size * usize::from(slices.start)..start + size * usize::from(slices.end)
        };
        [plane(0, first), plane(first * usize::from(self.slices), second)]
    }
}
