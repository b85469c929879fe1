//! The heart of plaitfs: journals, the merge protocol and the formats that it keeps in the backing.
//!
//! Writers append to a [`journal::Journal`]. A [`protocol::Rank`] merges it with the journals of other
//! ranks; it asks its driver for the [`store::Op`]s and messages that this takes.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

pub mod access;
pub mod backing;
pub mod bp;
mod builder;
mod calendar;
pub mod catalog;
mod clock;
mod command;
mod editor;
mod env;
mod epoch;
mod error;
#[cfg(test)]
mod fixtures;
pub mod format;
pub mod history;
mod ids;
pub mod journal;
mod losses;
mod member;
mod operations;
mod owner;
mod peers;
pub mod pointer;
pub mod protocol;
mod releases;
mod report;
mod runtime;
mod settings;
mod sharing;
mod sizes;
mod stage;
mod stamp;
pub mod store;
mod wire;

pub use calendar::{Calendar, Date};
pub use error::{Context, Error, Result};
pub use ids::{BackingId, Epoch, File, FileId, FileKey, RankId, StreamId};
pub use losses::{Losses, Watch};
pub use stamp::Stamp;
