//! The library that `plait exec` preloads.
//!
//! The build script compiles this crate again with `cfg(preloaded)`, which exports the functions of
//! `shim` and `mpi`. It needs only libc, so it loads fast, and `shim` allocates nothing, so it works in a signal handler.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

#![no_std]

#[cfg_attr(not(preloaded), allow(dead_code))]
mod mpi;
#[cfg_attr(not(preloaded), allow(dead_code))]
mod shim;

/// The shared library, as an ELF file.
#[cfg(not(preloaded))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
