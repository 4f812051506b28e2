//! Network interfaces ("media"), each with its own TX and RX memory.
//!
//! A [`Media`] sends [`TxItem`]s and hands what arrives to a [`Receiver`]. It never blocks and
//! reads no clock. The traits need neither `std` nor a heap; each back end is a feature:
//!
//! | Feature | Module | What it is |
//! |---|---|---|
//! | `tcp` | `tcp` | A TCP connection that sends mapped files with no copy |
//! | `local` | `local` | A Unix socket that passes mapped files by descriptor |
//! | `udp` | `udp` | One IPv4 interface, multicast or unicast, with segmentation and receive offload |
//! | `channel` | `channel` | Connections and multicast groups on `udp`, numbered and paced |
//! | `socketcan` | `socketcan` | A Classic CAN or CAN FD interface of Linux |
//! | `fabric` | `fabric` | libfabric: registered memory and remote writes on efa, verbs, tcp and shm |
//! | `sim` | `sim` | A cable in virtual time |
//! | `fault` | `fault` | Adds loss, delay, reordering and cuts to any media |
//! | `conformance` | `conformance` | The checks that every media must pass |
#![cfg_attr(not(feature = "std"), no_std)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[cfg(feature = "channel")]
pub mod channel;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "fabric")]
pub mod fabric;
#[cfg(feature = "fault")]
pub mod fault;
mod item;
#[cfg(feature = "local")]
pub mod local;
mod media;
mod receive;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(any(feature = "stream", feature = "udp"))]
mod socket;
#[cfg(feature = "socketcan")]
pub mod socketcan;
#[cfg(feature = "stream")]
pub mod stream;
#[cfg(feature = "tcp")]
pub mod tcp;
mod time;
#[cfg(feature = "udp")]
pub mod udp;

pub use item::{Frames, Route, Run, TxItem};
#[cfg(feature = "std")]
pub use media::Revoker;
pub use media::{Counters, Filter, FilterError, Limits, Link, Media, Packets};
pub use receive::{Body, InMemory, Landing, Receiver};
pub use time::Instant;
