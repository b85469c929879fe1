//! What the programs `plait`, `plaitd` and `plait-mpi` share. It is not an API for other crates.
//!
//! Nothing here may use libfabric or MPI, which take longer to load than a short command takes to run.

#![doc(hidden)]

pub mod cli;
pub mod control;
pub mod doctor;
mod exec;
mod helpers;
mod inspect;
mod knock;
pub mod launch;
pub mod locate;
mod manual;
mod mount_helper;
pub mod places;
pub mod profile;
pub mod report;
pub mod run;
mod sharing;
pub mod signals;
mod status;
pub mod survey;
pub mod text;
mod work;
