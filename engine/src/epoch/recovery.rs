//! What is left to do for an epoch whose decision is on stable storage, whoever made it.

use crate::format::frame::Work;
use crate::format::listing::Phase;

/// Who may be changing the main file for the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    /// This rank decided it, and has yet to tell the others that the frame names.
    Untold,
    /// This rank decided it, and every other has confirmed that it has stopped.
    Alone,
    /// Some may still be writing, or yet start to.
    Others,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    /// Have the builders write their shares.
    Delegate,
    /// Tell the rank that wanted the edit.
    Acknowledge,
    /// Do all of the work here, or undo it if unstaged bytes cannot be had.
    Write,
    /// Decide a frame with the same work, which names this rank as its writer and the rest as unconfirmed.
    Repeat,
    /// The same, but by moving to a fresh inode: a late truncation would cut off what was appended since.
    Move,
}

pub fn recover(phase: Phase, writers: Writers, work: &Work) -> Step {
    match (phase, writers, work) {
        (Phase::Done | Phase::Resting, _, _) => Step::Nothing,
        (_, Writers::Untold, _) if work.appended().is_some() => Step::Delegate,
        (_, Writers::Untold, _) => Step::Acknowledge,
        (_, Writers::Alone, _) => Step::Write,
        (_, Writers::Others, Work::Truncate) => Step::Move,
        (_, Writers::Others, _) => Step::Repeat,
    }
}
