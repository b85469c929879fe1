//! A member: one of this rank's streams, from joining its file until it is merged and has left.

mod barrier;
pub mod holder;
mod opening;
mod route;
mod spills;
mod table;
pub mod tend;

pub use self::opening::Opener;
pub use self::route::Router;
pub use self::spills::Spiller;
pub use self::table::Member;
