//! Ordered, authenticated messages between ranks, striped over libfabric rails.
//!
//! `machine` decides what to send and when, with no I/O and no clock. `driver` runs it on one
//! thread over the endpoints of `rail`. `ofi` holds every call into libfabric.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

mod address;
mod choice;
mod driver;
mod error;
mod fabric;
mod fuzz;
mod interfaces;
mod machine;
mod ofi;
mod rail;
mod request;
mod shared;
mod stats;
mod wire;

pub use address::{Address, PeerId};
pub use error::Error;
pub use fabric::{Fabric, Options};
#[doc(hidden)]
pub use fuzz::fuzz_wire;
pub use ofi::reset_signal_handlers;
pub use request::Request;
pub use stats::{PeerStats, RailStats, Stats};

/// The largest encoded message, in bytes.
pub const MAX_MESSAGE: usize = 64 << 20;

/// The most rails that a rank has for one provider, and the most pairs of rails that two ranks use.
pub const MAX_RAILS: usize = 8;
