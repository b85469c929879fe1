//! The shared directory: performs the operations that the protocol asks for.

mod append;
mod caches;
mod cards;
mod census;
mod copies;
mod dirents;
mod disk;
mod dropping;
mod fitness;
pub mod group;
mod home;
mod identity;
mod moving;
mod nesting;
mod purge;
mod root;
#[cfg(test)]
mod tests;
mod times;

pub use append::is_foreign;
pub use cards::Card;
pub use disk::{TOUCH, read_into};
pub use dropping::Dropped;
pub use fitness::{check_links, check_renames};
pub use home::Standing;
pub use identity::{birth_of, handle_crc, has_lasting_handles, time_of_birth};
pub use purge::{Freshener, Purge};
pub use root::{Backing, fd_path, random_bytes};

pub use crate::store::{Anchor, Op, Output, Stat};
