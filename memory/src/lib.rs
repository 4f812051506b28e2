//! Memory that a network interface can own, and buffers that find their own way back to it.
//!
//! A [`Region`] is a range of bytes. A [`Pool`] divides one into blocks, and hands them out in
//! O(1) as unique [`Buffer`]s, which freeze into [`Shared`] ones. A [`Gather`] list strings
//! [`View`]s together, so that a header and a payload travel with no copy.
//!
//! ```
//! use twinlane_memory::{Gather, Pool, PoolLayout, Region, SizeClass};
//!
//! let layout = PoolLayout::new(&[SizeClass { size: 64, count: 8 }, SizeClass { size: 1500, count: 4 }]);
//! let pool = Pool::new(layout, Region::heap(layout.region_bytes()))?;
//!
//! let payload = pool.copy_of(b"one payload, two owners")?.freeze();
//! let list = Gather::from(payload.slice(4..11));
//! drop(payload);
//! assert_eq!((list.len(), pool.statistics().in_use), (7, 1));
//! drop(list);
//! assert_eq!(pool.statistics().in_use, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! With no feature the crate needs neither `std` nor a heap. `alloc` adds heap regions, and
//! `std` adds mapped regions and views of files that other processes write (Linux).
#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod arena;
mod buffer;
mod gather;
mod layout;
mod list;
#[cfg(feature = "std")]
mod mapping;
#[cfg(feature = "std")]
mod pages;
mod pool;
mod region;
mod scattered;
mod span;

pub use allocator_api2::alloc::Allocator;
pub use arena::Arena;
pub use buffer::{Buffer, Shared};
pub use gather::{Gather, MAX_VIEWS, View};
pub use layout::{PoolLayout, SizeClass};
pub use list::List;
#[cfg(feature = "std")]
pub use mapping::{Access, LiveView, Mapping, Word};
#[cfg(feature = "std")]
pub use pages::HUGE_PAGE;
pub use pool::{LayoutError, OutOfMemory, Pool, PoolMonitor, Statistics};
pub use region::Region;
pub use scattered::Scattered;
pub use span::{Span, SpanMut, concatenate, copy_short};
