//! Getting plaitfs onto a machine: each way of installing it, and `plait doctor`. These tests run as root.
//!
//! They pack the programs under test, unless `PLAIT_TEST_PACKAGES` names a directory of packages.

mod cargo;
mod debian;
mod doctor;
mod doctor_peers;
mod jobs;
mod machine;
mod tarball;
