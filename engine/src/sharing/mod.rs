//! Ordered rounds and collective reads.
//!
//! A round has one part from each task of a group, written or read in task order. Each task's rank offers
//! its part to a *coordinator*: the file's owner for a write, and the rank that the shared pointer names for
//! a read. The offers are only in its memory, and may be lost or doubled. A round is all or nothing because
//! every offer must first be *bound*, and the rank of a bound offer gives up on it only once it knows the
//! outcome. An offer may hold a task's parts for several rounds of writes, and as many land as all have.

mod carried;
mod coordinator;
mod offers;
mod outcomes;
mod parts;
mod run;
mod stripes;

pub use self::carried::build_carried;
pub use self::coordinator::Coordinator;
pub use self::parts::Parts;
pub use self::stripes::{STRIPE, Stripes, TICK};
