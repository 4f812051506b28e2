//! Which rings are registered.

use std::collections::BTreeMap;
use std::ops::Range;

use twinlane_memory::LiveView;

use super::memory::addresses;

#[derive(Default)]
pub struct Rings {
    /// By start.
    wanted: BTreeMap<usize, LiveView>,
    /// Those that are no longer wanted, but may be in use.
    leaving: Vec<LiveView>,
}

impl Rings {
    pub fn set(&mut self, rings: &mut dyn Iterator<Item = LiveView>) {
        let wanted = rings.map(|ring| (addresses(ring.span()).start, ring)).collect();
        self.leaving.extend(std::mem::replace(&mut self.wanted, wanted).into_values());
        self.leaving.retain(|ring| !self.wanted.contains_key(&addresses(ring.span()).start));
    }

    pub fn wanted(&self) -> impl Iterator<Item = &LiveView> + Clone {
        self.wanted.values()
    }

    pub fn has_leaving(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// Takes those that are neither wanted nor in use.
    pub fn retire(&mut self, in_use: impl Fn(&Range<usize>) -> bool) -> Vec<LiveView> {
        self.leaving.extract_if(.., |ring| !in_use(&addresses(ring.span()))).collect()
    }
}
