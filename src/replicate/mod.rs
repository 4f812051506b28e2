//! Mirroring flows from one domain to others, over any number of legs.
//!
//! A [`Target`] listens and writes flows. An [`Initiator`] reads flows and sends what it is told
//! to. A [`Mirror`] drives an initiator, so that it follows a whole domain. None of them needs an
//! async runtime: each makes progress when it is called, blocking or not.
//!
//! ```
//! use std::time::Duration;
//! use twinlane::replicate::{Arrival, Initiator, Options, Target};
//! use twinlane::ring::{Domain, FlowDefinition};
//!
//! let (here, there) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! let (here, there) = (Domain::open(here.path())?, Domain::open(there.path())?);
//! let definition = FlowDefinition::preset("720p50")?;
//! let mut writer = here.writer(&definition)?;
//!
//! let mut target = Target::new(there, Options::default())?;
//! target.listen(&"tcp://127.0.0.1:0".parse()?)?;
//! target.listen(&"tcp://127.0.0.1:0".parse()?)?;
//!
//! let mut initiator = Initiator::new(Options::default())?;
//! initiator.add_target(&target.info())?;
//! let flow = initiator.add_flow(here.reader(definition.id())?);
//!
//! writer.open_grain(1000)?.commit();
//! initiator.transfer_grain(flow, 1000)?;
//! let arrival = loop {
//!     initiator.progress(Duration::ZERO)?;
//!     if let Some(arrival) = target.read(Duration::from_millis(1))? {
//!         break arrival;
//!     }
//! };
//! assert_eq!(arrival, Arrival::Grain { flow, index: 1000, valid_slices: 720 });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod connection;
mod error;
mod initiator;
mod interfaces;
mod mirror;
mod opening;
mod options;
mod poller;
mod status;
mod target;

pub use self::address::{AddressError, LegAddress, Socket, TargetInfo};
pub use self::error::Error;
pub use self::initiator::Initiator;
pub use self::interfaces::{Capabilities, Interface, InterfaceFilter, Provider, interfaces};
pub use self::mirror::Mirror;
pub use self::options::{Clock, Options};
pub use self::status::{
    FlowState, FlowStatus, LegStatus, PacketStatus, PeerId, PeerStatus, Status, Tally,
};
pub use self::target::{Arrival, Target};
pub use crate::lizard::flow::MAX_LEGS;
pub use crate::transport::Mode;

/// Any media that a leg can run on.
pub type BoxedMedia = Box<dyn twinlane_media::Media + Send>;

/// A number that no other session has; never zero.
fn random_session() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}
