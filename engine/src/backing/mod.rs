//! The shared directory: the operations that the protocol asks for, and their real implementation.

mod append;
mod caches;
mod cards;
mod census;
mod dirents;
mod disk;
mod identity;
mod moving;
mod nesting;
mod op;
mod purge;
mod root;
#[cfg(test)]
mod tests;
mod times;

pub use append::is_foreign;
pub use cards::Card;
pub use disk::{TOUCH, read_into};
pub use identity::birth_of;
pub use op::{Anchor, Op, Output, Stat};
pub use purge::{Freshener, Purge};
pub use root::{Backing, fd_path, random_bytes};
