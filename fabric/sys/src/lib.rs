//! Raw bindings to the part of libfabric that plaitfs uses, generated from the installed headers.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
