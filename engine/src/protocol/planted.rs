//! Deliberate protocol bugs, which tests switch on to show that the simulator finds them.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A truncation keeps the inode, though a suspended rank may yet write to it.
    TruncateUnderWriter,
    /// An epoch counts as written though an aggregator failed, or never answered.
    TrustAggregators,
    /// Ranks that missed a truncation are not told of it.
    ForgetTruncation,
    /// A recovered stream is merged from its start.
    ForgetMark,
    /// The ranks behind a silent relay are left out of the cut.
    TrustRelays,
    /// A petition is answered by a request that was already on its way.
    StalePetition,
    /// A task that has lost its host takes its round to have failed.
    AssumeRoundFailed,
}

thread_local! {
    pub(super) static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

/// Affects the ranks that this thread drives.
pub fn plant(bug: Option<Bug>) {
    PLANTED.set(bug);
}
