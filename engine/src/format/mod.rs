//! What plaitfs stores in the backing. `docs/internals/formats.md` gives the byte layouts.
//!
//! Bodies are postcard, which has no field names: a released struct or variant never changes. New data
//! goes in a new variant at the end of its enum, or under a new version.

pub mod envelope;
pub(crate) mod fields;
pub mod frame;
pub mod index;
pub mod layout;
pub mod listing;
pub mod position;

use serde::{Deserialize, Serialize};

/// The version of every format and message that this release writes.
pub const VERSION: u16 = 1;

/// The process that appended a record.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Writer {
    /// Zero if the process is outside the daemon's pid namespace.
    pub pid: u32,
    pub task: Option<u32>,
}
