//! The lanes that a preloaded process shares with the daemon: their memory, and how one is granted.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

#![no_std]

pub mod calls;
pub mod grant;
pub mod ring;

/// For the build script of `plaitfs-preload`, which compiles this crate without Cargo. So this one
/// can have no dependencies.
pub const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs");
