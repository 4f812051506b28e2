//! MXL Fabrics compatibility: against what MXL itself produced, in the directory that
//! `TWINLANE_MXL_DATA` names, and between our own two ends.

#[path = "../common/mod.rs"]
mod common;

mod command;
mod info;
mod pair;
mod rig;
mod wire;
