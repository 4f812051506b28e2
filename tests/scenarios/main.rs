//! What goes wrong in the field, in the simulator.

#[path = "../common/mod.rs"]
mod common;

mod audio;
mod datagrams;
mod groups;
mod hub;
mod legs;
mod modes;
mod restart;
mod rig;
mod rings;
