//! The library that `plait exec` preloads, and the lanes that it shares with the daemon.
//!
//! The build script compiles this crate again with `cfg(preloaded)`, which exports the functions of
//! `shim`. It has no allocator and needs only libc, so it loads fast and works in a signal handler.

#![no_std]

pub mod grant;
pub mod ring;
#[cfg_attr(not(preloaded), allow(dead_code))]
mod shim;

/// The shared library, as an ELF file.
#[cfg(not(preloaded))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
