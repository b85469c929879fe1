//! Real mounts under what clusters do to them: kills, suspensions, dead rails, wrong clocks, full disks.

mod backing;
mod backings;
mod blips;
mod bypass;
mod clocks;
mod copies;
mod errors;
mod full;
mod hangs;
mod inner_backings;
mod kills;
mod leftovers;
mod load;
mod outside;
mod proofs;
mod purges;
mod races;
mod rails;
mod rdma;
mod recovery;
mod security;
mod sick;
mod spills;
mod suspension;
mod unmerged;
mod upgrade;
mod write_once;

use plaitfs_tests::{Builder, Cluster, patience};

/// 300 ms, or more on a slow machine, where ranks would take each other for silent all the time.
fn short_deadline() -> String {
    format!("merge.deadline = '{}ms'\n", patience().as_millis() / 100)
}

/// Ranks that soon give up on a silent one.
fn impatient(ranks: usize) -> Builder {
    Cluster::of(ranks).config(&short_deadline())
}

/// Ranks that merge a shared file only when asked to, so that a fault finds records in their journals.
fn unhurried(ranks: usize) -> Builder {
    Cluster::of(ranks).config(&(short_deadline() + "merge.interval = '1min'"))
}
