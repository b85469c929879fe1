//! Real mounts under what clusters do to them: kills, suspensions, dead rails, wrong clocks, full disks.

mod backing;
mod clocks;
mod full;
mod kills;
mod leftovers;
mod load;
mod rails;
mod recovery;
mod security;
mod suspension;

use plaitfs_tests::{Builder, Cluster};

/// Ranks that soon give up on a silent one.
fn impatient(ranks: usize) -> Builder {
    Cluster::of(ranks).config("merge.deadline = '300ms'")
}

/// Ranks that merge a shared file only when asked to, so that a fault finds records in their journals.
fn unhurried(ranks: usize) -> Builder {
    Cluster::of(ranks).config("merge.deadline = '300ms'\nmerge.interval = '1min'")
}
