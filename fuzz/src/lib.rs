//! What the targets share. Run one with `cargo fuzz run -s none TARGET`.

pub mod codec;
pub mod receiver;
#[path = "../../tests/common/wire.rs"]
pub mod wire;

use twinlane::memory::Pool;

/// Call it once all that may hold a block is dropped.
#[track_caller]
pub fn assert_empty<'a>(pools: impl IntoIterator<Item = &'a Pool>) {
    for pool in pools {
        assert_eq!(pool.statistics().in_use, 0, "a block leaked");
    }
}
