//! Moves video, audio and messages over several network interfaces at once, with no avoidable
//! copy, so that pulling a cable loses nothing.
//!
//! | Module | Job | Needs |
//! |---|---|---|
//! | [`memory`] | Regions, pools, buffers and views | nothing |
//! | [`media`] | Network interfaces, each with its own memory | nothing |
//! | [`lizard`] | Protocol engines with no I/O | nothing |
//! | [`transport`] | Queues and redundant fan-out | nothing |
//! | [`codec`] | Values to payloads and back | a feature for each codec |
//! | [`message`] | Cyphal nodes, publishers and services | nothing |
//! | `ring` | Domains and flows in MXL's format | the feature `flows` |
//! | `replicate` | Mirroring flows between domains | the feature `flows` |
//!
//! To mirror flows, start at `replicate`, and to send messages, at [`message`].
#![cfg_attr(not(any(feature = "std", test)), no_std)]

#[cfg(feature = "alloc")]
extern crate alloc;

pub use {twinlane_media as media, twinlane_memory as memory};

pub mod codec;
pub mod lizard;
pub mod message;
#[cfg(feature = "flows")]
pub mod mxl;
#[cfg(feature = "flows")]
pub mod replicate;
#[cfg(feature = "flows")]
pub mod ring;
pub mod transport;
