//! Domains and flows in MXL's shared-memory format.
//!
//! Unmodified MXL programs read what a [`FlowWriter`] writes, and a [`FlowReader`] reads what
//! they write. Another process can overwrite a ring at any time, so a reader offers checked
//! copies and raw views, but no `&[u8]`.
//!
//! ```
//! use twinlane::ring::{Domain, FlowDefinition};
//!
//! let directory = tempfile::tempdir()?;
//! let domain = Domain::open(directory.path())?;
//! let definition = FlowDefinition::preset("data")?;
//!
//! let mut writer = domain.writer(&definition)?;
//! let index = writer.info().rate.current_index();
//! let mut grain = writer.open_grain(index)?;
//! grain.write(0, b"caption")?;
//! grain.commit();
//!
//! let mut text = [0; 7];
//! domain.reader(definition.id())?.grain(index)?.copy_to(0, &mut text)?;
//! assert_eq!(&text, b"caption");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod create;
mod definition;
mod domain;
mod error;
mod files;
pub(crate) mod format;
mod grain;
mod info;
mod lock;
mod preset;
mod reader;
mod samples;
mod time;
mod writer;

pub use uuid::Uuid;

pub use self::definition::{DefinitionError, FlowDefinition, MAX_DEFINITION_SIZE};
pub use self::domain::Domain;
pub use self::error::{AccessError, FlowError};
pub use self::grain::{Grain, GrainMut};
pub use self::info::{Essence, FlowInfo, FlowKind, MAX_CHANNELS, MAX_SLOTS, SampleShape};
pub use self::reader::FlowReader;
pub(crate) use self::reader::Signal;
pub use self::samples::{Samples, SamplesMut};
pub use self::time::{Rate, tai_now};
pub use self::writer::{FlowWriter, WriterOptions};
pub use crate::lizard::flow::GrainShape;
