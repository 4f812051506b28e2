//! What goes wrong in the field, in the simulator.

#[path = "../common/mod.rs"]
mod common;

mod audio;
mod legs;
mod restart;
mod rig;
mod rings;
