//! Any bytes, read as an index, describe each byte of the main file exactly once.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| plaitfs_engine::history::fuzz_index(bytes));
