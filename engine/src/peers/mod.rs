//! Calls between ranks, and what they teach: who is within reach, who is sick, and what their clocks read.
//!
//! All of it only saves time. Nothing that keeps bytes safe depends on it.

mod calls;
mod pace;
mod roster;
pub mod tree;

pub use self::calls::{Incoming, Peers, Wait, unexpected};
