//! Fixed blocks in size classes, on lock-free free lists.
//!
//! All bookkeeping is in the *ledger*, a region apart from the blocks, so that a device or a
//! peer that writes to blocks cannot reach it. Every free block holds initialised bytes.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use allocator_api2::alloc::{AllocError, Allocator};

use crate::buffer::Owner;
use crate::{Buffer, PoolLayout, Region, Span};

/// A free list's head is a block number in its low half. The top counts allocations, so that a
/// block that was taken and returned meanwhile does not pass for an unchanged list.
const BLOCK_MASK: usize = usize::MAX >> (usize::BITS / 2);
const NO_BLOCK: usize = BLOCK_MASK;
/// Set in the head once no handle is left, so that the last block to return ends the class.
const ORPHANED: usize = BLOCK_MASK + 1;
const ONE_ALLOCATION: usize = ORPHANED << 1;

/// No block of a pool was both free and large enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the pool has no free block of {wanted} bytes")]
pub struct OutOfMemory {
    /// The size asked for.
    pub wanted: usize,
}

/// A pool cannot be built as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    /// There is no class, or the classes are empty, too long or out of order.
    #[error("size classes must ascend, and each needs a size and 1 to {} blocks", NO_BLOCK - 1)]
    Classes,
    /// The alignment is not a power of two.
    #[error("the alignment must be a power of two")]
    Alignment,
    /// One of the two regions is smaller than the layout says.
    #[error("a region of {given} bytes is too small: {needed} are needed")]
    TooSmall {
        /// The region's size.
        given: usize,
        /// The size that it should have.
        needed: usize,
    },
}

/// How much of a pool is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Blocks in all.
    pub capacity: usize,
    /// Blocks handed out and not yet freed.
    pub in_use: usize,
    /// The size of all blocks.
    pub bytes: usize,
    /// The size of those blocks.
    pub bytes_in_use: usize,
    /// The most blocks that each class has had in use, added up.
    pub peak: usize,
    /// Allocations refused.
    pub failures: usize,
}

/// Followed in its region by the classes, and then by their blocks' entries.
pub(crate) struct Ledger {
    handles: AtomicUsize,
    open_classes: AtomicUsize,
    failures: AtomicUsize,
    align: usize,
    classes: NonNull<[Class]>,
    region: Region,
    _home: Region,
}

pub(crate) struct Class {
    free: AtomicUsize,
    /// The list is a stack, so this is also how many blocks have ever been taken.
    peak: AtomicUsize,
    size: usize,
    start: NonNull<u8>,
    blocks: NonNull<[Block]>,
    ledger: NonNull<Ledger>,
}

#[repr(C)]
pub(crate) struct Block {
    owner: Owner,
    next_free: AtomicUsize,
    /// While it is free: how long the list is from here on. That saves a count, and its locking.
    listed: AtomicUsize,
    class: NonNull<Class>,
}

const _: () = assert!(
    align_of::<Ledger>() >= align_of::<Class>() && align_of::<Class>() >= align_of::<Block>()
);

/// A memory resource: allocates and frees in O(1), from any thread, with no lock.
///
/// Clones are handles to the same pool, which lives until its last handle and buffer are gone.
pub struct Pool {
    ledger: NonNull<Ledger>,
}

// SAFETY: after construction the ledger changes only through atomics.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Pool {
    /// A pool over `region`, with its bookkeeping on the heap.
    #[cfg(feature = "alloc")]
    pub fn new(layout: PoolLayout<'_>, region: Region) -> Result<Self, LayoutError> {
        check(layout, &region)?;
        Self::with_ledger(layout, region, Region::heap(layout.ledger_bytes()))
    }

    /// A pool in [pages](Region::pages) of its own, which take up memory only once they are used.
    #[cfg(feature = "std")]
    pub fn in_pages(classes: &[crate::SizeClass]) -> std::io::Result<Self> {
        let layout = PoolLayout::new(classes);
        Self::new(layout, Region::pages(layout.region_bytes())?).map_err(std::io::Error::other)
    }

    /// A pool over `region`, with its bookkeeping in `ledger`. Needs no heap.
    pub fn with_ledger(
        layout: PoolLayout<'_>,
        region: Region,
        ledger: Region,
    ) -> Result<Self, LayoutError> {
        check(layout, &region)?;
        fits(&ledger, layout.ledger_bytes())?;
        let count = layout.classes.len();
        // SAFETY: both regions were just found large enough for what is laid out in them,
        // alignment included, and we own them.
        unsafe {
            let aligned = |region: &Region, align| {
                let start = region.as_ptr().cast::<u8>();
                start.add(start.align_offset(align))
            };
            let head = aligned(&ledger, align_of::<Ledger>()).cast::<Ledger>();
            let classes = head.add(1).cast::<Class>();
            let mut blocks = classes.add(count).cast::<Block>();
            let mut start = aligned(&region, layout.align);
            for (number, wanted) in layout.classes.iter().enumerate() {
                let class = classes.add(number);
                let size = layout.stride(wanted.size);
                for block in 0..wanted.count {
                    let next = if block + 1 < wanted.count { block + 1 } else { NO_BLOCK };
                    let (owner, listed) =
                        (Owner::new(size, release), (wanted.count - block).into());
                    blocks.add(block).write(Block { owner, next_free: next.into(), listed, class });
                }
                class.write(Class {
                    free: 0.into(),
                    peak: 0.into(),
                    size,
                    start,
                    blocks: NonNull::slice_from_raw_parts(blocks, wanted.count),
                    ledger: head,
                });
                blocks = blocks.add(wanted.count);
                start = start.add(size * wanted.count);
            }
            head.write(Ledger {
                handles: 1.into(),
                open_classes: count.into(),
                failures: 0.into(),
                align: layout.align,
                classes: NonNull::slice_from_raw_parts(classes, count),
                region,
                _home: ledger,
            });
            Ok(Self { ledger: head })
        }
    }

    /// A buffer of `len` bytes, from the smallest class that has one. It holds whatever its last
    /// user left there.
    #[inline(always)]
    pub fn buffer(&self, len: usize) -> Result<Buffer, OutOfMemory> {
        let (start, block) = self.take(len)?;
        // SAFETY: the block is ours alone, initialised, and at least `len` long.
        Ok(unsafe { Buffer::from_block(start, len, block.cast()) })
    }

    /// A buffer that holds a copy of `bytes`.
    #[inline(always)]
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer, OutOfMemory> {
        let mut buffer = self.buffer(bytes.len())?;
        crate::copy_short(&mut buffer, bytes);
        Ok(buffer)
    }

    /// Whether `span` lies in this pool's region.
    #[inline]
    pub fn contains(&self, span: Span<'_>) -> bool {
        let region = self.ledger().region.as_ptr();
        let offset = span.as_ptr().addr().wrapping_sub(region.addr().get());
        offset <= region.len() && span.len() <= region.len() - offset
    }

    /// All of its region, to register with a device.
    pub fn span(&self) -> Span<'_> {
        let region = self.ledger().region.as_ptr();
        // SAFETY: the region lives as long as the pool, and a span borrows none of its bytes.
        unsafe { Span::from_raw(region.cast().as_ptr(), region.len()) }
    }

    /// The size of the largest block.
    pub fn largest(&self) -> usize {
        self.classes().last().map_or(0, |class| class.size)
    }

    /// How much of the pool is used.
    pub fn statistics(&self) -> Statistics {
        let mut total =
            Statistics { failures: self.ledger().failures.load(Relaxed), ..Statistics::default() };
        for class in self.classes() {
            let in_use = class.blocks.len().saturating_sub(class.listed(class.free.load(Acquire)));
            total.capacity += class.blocks.len();
            total.in_use += in_use;
            total.bytes += class.blocks.len() * class.size;
            total.bytes_in_use += in_use * class.size;
            total.peak += class.peak.load(Relaxed);
        }
        total
    }

    /// A handle that can watch this pool but not allocate from it.
    pub fn monitor(&self) -> PoolMonitor {
        PoolMonitor(self.clone())
    }

    #[inline(always)]
    fn take(&self, len: usize) -> Result<(NonNull<u8>, NonNull<Block>), OutOfMemory> {
        for class in self.classes() {
            if class.size >= len
                && let Some(block) = class.pop()
            {
                return Ok(block);
            }
        }
        self.ledger().failures.fetch_add(1, Relaxed);
        Err(OutOfMemory { wanted: len })
    }

    #[inline]
    fn ledger(&self) -> &Ledger {
        // SAFETY: a handle keeps the ledger alive.
        unsafe { self.ledger.as_ref() }
    }

    #[inline]
    fn classes(&self) -> &[Class] {
        // SAFETY: the classes live as long as the ledger.
        unsafe { self.ledger().classes.as_ref() }
    }
}

fn check(layout: PoolLayout<'_>, region: &Region) -> Result<(), LayoutError> {
    let classes = layout.classes;
    if !layout.align.is_power_of_two() {
        return Err(LayoutError::Alignment);
    }
    let usable = classes.iter().all(|class| class.size > 0 && (1..NO_BLOCK).contains(&class.count));
    if classes.is_empty() || !usable || !classes.is_sorted_by_key(|class| class.size) {
        return Err(LayoutError::Classes);
    }
    fits(region, layout.region_bytes())
}

fn fits(region: &Region, needed: usize) -> Result<(), LayoutError> {
    let given = region.as_ptr().len();
    if given < needed { Err(LayoutError::TooSmall { given, needed }) } else { Ok(()) }
}

impl Class {
    #[inline(always)]
    fn first(&self, head: usize) -> Option<&Block> {
        // SAFETY: the entries live as long as their class.
        unsafe { self.blocks.as_ref() }.get(head & BLOCK_MASK)
    }

    /// How many blocks are free, provided that `head` is still the head.
    #[inline(always)]
    fn listed(&self, head: usize) -> usize {
        self.first(head).map_or(0, |block| block.listed.load(Relaxed))
    }

    #[inline(always)]
    fn pop(&self) -> Option<(NonNull<u8>, NonNull<Block>)> {
        let unlink = |head: usize| {
            let next = self.first(head)?.next_free.load(Relaxed);
            Some((head & !BLOCK_MASK | next).wrapping_add(ONE_ALLOCATION))
        };
        // Acquire pairs with the release in `release`: the last user is done with the bytes.
        let number = self.free.try_update(Acquire, Acquire, unlink).ok()? & BLOCK_MASK;
        if number >= self.peak.load(Relaxed) {
            self.peak.fetch_max(number + 1, Relaxed);
        }
        // SAFETY: `unlink` found `number` in range.
        Some(unsafe { (self.start.add(number * self.size), self.blocks.cast().add(number)) })
    }
}

/// The deleter of every block.
///
/// # Safety
/// `owner` heads a [`Block`] that is in use, and nothing refers to it any more.
unsafe fn release(owner: NonNull<Owner>) {
    let entry = owner.cast::<Block>();
    // SAFETY: a block in use keeps the ledger alive, up to the exchange that lists it.
    unsafe {
        let (block, mut listed) = (entry.as_ref(), 0);
        let class = block.class.as_ref();
        let (number, all) = (entry.offset_from_unsigned(class.blocks.cast()), class.blocks.len());
        let ledger = class.ledger;
        let head = class.free.update(AcqRel, Acquire, |head| {
            listed = class.listed(head) + 1;
            block.next_free.store(head & BLOCK_MASK, Relaxed);
            block.listed.store(listed, Relaxed);
            head & !BLOCK_MASK | number
        });
        if head & ORPHANED != 0 && listed == all {
            close_class(ledger);
        }
    }
}

/// # Safety
/// Called once for each class, when it has neither a handle nor a block in use.
#[cold]
unsafe fn close_class(ledger: NonNull<Ledger>) {
    // SAFETY: the last class to close is the ledger's only user. The ledger is moved out before
    // it is dropped, as it owns the region that it lives in.
    unsafe {
        if ledger.as_ref().open_classes.fetch_sub(1, AcqRel) == 1 {
            drop(ledger.read());
        }
    }
}

impl Clone for Pool {
    fn clone(&self) -> Self {
        crate::buffer::add_reference(&self.ledger().handles);
        Self { ledger: self.ledger }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.ledger().handles.fetch_sub(1, AcqRel) != 1 {
            return;
        }
        let classes = self.ledger().classes;
        for number in 0..classes.len() {
            // SAFETY: the ledger lives while any class is open, and this one is until orphaned.
            unsafe {
                let (class, mut unused) = (classes.cast::<Class>().add(number).as_ref(), false);
                class.free.update(AcqRel, Acquire, |head| {
                    unused = class.listed(head) == class.blocks.len();
                    head | ORPHANED
                });
                if unused {
                    close_class(self.ledger);
                }
            }
        }
    }
}

// SAFETY: blocks are disjoint, never move, and stay valid while any handle lives.
unsafe impl Allocator for Pool {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.align() > self.ledger().align {
            self.ledger().failures.fetch_add(1, Relaxed);
            return Err(AllocError);
        }
        let (start, _) = self.take(layout.size()).map_err(|_| AllocError)?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        let Some(class) = self.classes().iter().rfind(|class| class.start <= start) else { return };
        // SAFETY: the caller returns a block of this pool, so one of this class. Typed values
        // leave padding uninitialised, which the next buffer must not see.
        unsafe {
            start.write_bytes(0, layout.size());
            let number = start.offset_from_unsigned(class.start) / class.size;
            release(class.blocks.cast::<Block>().add(number).cast());
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.statistics()).finish()
    }
}

/// A pool as seen by those who may only free into it, such as the users of a media's RX memory.
#[derive(Clone, Debug)]
pub struct PoolMonitor(Pool);

impl PoolMonitor {
    /// See [`Pool::statistics`].
    pub fn statistics(&self) -> Statistics {
        self.0.statistics()
    }

    /// See [`Pool::contains`].
    pub fn contains(&self, span: Span<'_>) -> bool {
        self.0.contains(span)
    }
}
