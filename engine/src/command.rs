//! What passes between a rank and its driver: events and commands in, actions and outcomes out.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;

use crate::format::listing::{Head, Listing};
use crate::journal::Tally;
use crate::pointer::Pointer;
use crate::store::{Anchor, Op, Output};
use crate::wire::rounds::{Seat, Want};
use crate::wire::{Ask, Edit, Edition, Message};
use crate::{File, FileKey, RankId, Result, Stamp, StreamId};

#[derive(Debug)]
pub enum Event {
    /// Answered by one [`Action::Finished`] with the same `id`.
    Command {
        id: u64,
        command: Command,
    },
    Message {
        from: RankId,
        message: Message,
    },
    /// The result of an [`Action::Perform`].
    Performed {
        id: u64,
        result: Result<Output>,
    },
    /// The journal has called its waker.
    Journal,
    /// The time given by `Rank::poll_timeout` has come.
    Timeout,
}

#[derive(Debug)]
pub enum Action {
    Send { to: RankId, message: Message },
    Perform { id: u64, op: Op },
    Finished { id: u64, result: Result<Outcome> },
}

#[derive(Clone, Debug)]
pub enum Command {
    /// Comes first. Starts to merge what the journal holds from the `dead` incarnations.
    Start {
        dead: Vec<RankId>,
    },
    /// Gives a handle on this rank's stream for a file, or `Unmanaged` if the file has no name left.
    /// Like `Edit`, fails with `ESTALE` if the file has moved and come to rest: open its path again.
    Open(Anchor),
    /// Puts on stable storage what this rank has taken so far: for one file, or for all.
    Sync(Option<FileKey>),
    /// The same, for the streams of dead incarnations. Returns once their files have let go of them.
    SyncRecovered,
    /// Returns when the file's owner has done it, or the file's state is gone.
    Ask(File, Ask),
    /// Gives the size and time of an active file, whose head was just read, with every rank's records.
    Measure(File, Head),
    /// Gives `Unmanaged` if the file has no state, and the caller should edit it directly.
    Edit(Anchor, Edit),
    /// A file has lost its last name. The listing is from before that.
    Unlinked(Listing),
    /// Moves a file on by an epoch, which ends its need for anything that dead ranks left.
    Settle(FileKey),
    /// Comes last. Refuses further appends, merges, and leaves nothing of this rank's in the backing
    /// except its card. May be repeated after a failure.
    Stop,
    /// A step of one task's part in an ordered round. The caller gives each part a number of its own.
    Part(u64, PartStep),
    Stripe(StripeRead),
    /// Has these ranks finish releasing the locks of closed files. Fails a deadline after the stamp.
    Release(Vec<RankId>, Stamp),
    /// Says that this rank has done so, and returns when it is asked again.
    NextReleases,
}

/// What a task does with its part.
#[derive(Clone, Debug)]
pub enum PartStep {
    /// May come first, to say that the bytes are the parts of several rounds in a row, of these lengths.
    Divide(Vec<u32>),
    /// Adds at most `MAX_BLOCK` bytes. The next step must wait for this one.
    Stage(Bytes),
    /// Adds the `rest`, as `Stage` would. Returns when one round or more is in the file, and on stable
    /// storage. The parts for any others are dropped.
    Write {
        rest: Bytes,
        seat: Seat,
        timeout: Duration,
        key: FileKey,
        stream: StreamId,
        writer: crate::format::Writer,
    },
    /// Gives the task's range: bytes from the pointer, or else all that the tasks are to split.
    /// `len` is the file's length as this task sees it.
    Read { seat: Seat, timeout: Duration, pointer: Pointer, want: Option<Want>, len: u64 },
    /// Drops the part. If it is waiting, it fails with `ECANCELED`, unless the round has begun to land.
    Cancel,
}

/// Asks for one stripe, which is in `bytes` if the outcome is `Done`.
#[derive(Clone, Debug)]
pub struct StripeRead {
    pub anchor: Anchor,
    pub edition: Edition,
    pub number: u64,
    /// The backing's client may show contents that are a second older than the times.
    pub lagging: bool,
    pub bytes: Arc<OnceLock<Bytes>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Opened {
        key: FileKey,
        stream: StreamId,
    },
    Unmanaged,
    /// The driver has so long for what it is asked.
    Within(Duration),
    Measured(Tally),
    /// An ordered round is over. For a read, this is the task's share. For a write, it counts the
    /// task's parts that have landed.
    Range {
        start: u64,
        end: u64,
    },
}
