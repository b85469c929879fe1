//! The heart of plaitfs: journals, the merge protocol and the formats that it keeps in the backing.
//!
//! Writers append to a [`journal::Journal`]. A [`protocol::Rank`] merges it with the journals of other
//! ranks; it performs no I/O, and asks its driver for [`backing::Op`]s and messages instead.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

pub mod access;
pub mod backing;
pub mod bp;
pub mod catalog;
mod error;
pub mod format;
pub mod history;
mod ids;
pub mod journal;
mod losses;
pub mod pointer;
pub mod protocol;
mod stamp;
pub mod store;

pub use error::{Context, Error, Result};
pub use ids::{BackingId, Epoch, FileId, FileKey, RankId, StreamId};
pub use losses::{Losses, Watch};
pub use stamp::Stamp;
