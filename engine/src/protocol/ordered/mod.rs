//! Ordered rounds: one part from each task of a group, written or read in task order.
//!
//! Each task's rank offers its part to a *host*: the file's owner for a write, and the rank that the
//! shared pointer names for a read. What a host has gathered is only in its memory, and may be lost or
//! doubled. A round is all or nothing because the host must first *bind* every offer, and the rank of a
//! bound offer gives up on it only once it knows the outcome.

mod attempt;
mod host;
mod part;

use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub(super) use self::host::Hosting;
pub(super) use self::part::Parts;
use super::message::File;
use crate::format::Writer;
use crate::format::frame::EditId;
use crate::pointer::Pointer;
use crate::{Epoch, Error, FileKey, RankId, Stamp, StreamId};

/// A task's place in a round.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub group: String,
    pub task: u32,
    pub tasks: u32,
}

/// What a task asks of the shared pointer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Want {
    pub bytes: u64,
    /// The pointer's, from before the task looked at the file's length.
    pub era: u32,
}

/// What a task does with its part.
#[derive(Clone, Debug)]
pub enum PartStep {
    /// Adds at most [`super::MAX_BLOCK`] bytes. The next step must wait for this one.
    Stage(Bytes),
    /// Returns when the round is in the file, and on stable storage.
    Write { seat: Seat, timeout: Duration, key: FileKey, stream: StreamId, pid: u32 },
    /// Gives the task's range: bytes from the pointer, or else all that the tasks are to split.
    /// `len` is the file's length as this task sees it.
    Read { seat: Seat, timeout: Duration, pointer: Pointer, want: Option<Want>, len: u64 },
    /// Drops the part. If it is waiting, it fails with `ECANCELED`, unless the round has begun to land.
    Cancel,
}

/// A complete round of writes, for the owner to make an epoch of.
#[derive(Clone, Debug)]
pub struct Landing {
    /// All that was appended before this is merged.
    pub(super) after: Stamp,
    /// In task order, each with its rank and the number of its offer.
    pub(super) parts: Vec<(RankId, u64, Written)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// To a host, which answers after `wait` at the latest. It is repeated until there is a verdict.
    Offer { offer: Offer, wait: Duration, stance: Stance },
    /// To a host: forget this offer.
    Leave(u64),
    /// From a host: fails unless this offer still stands.
    Stands(u64),
    /// From an owner: bind this offer, and get ready to write its part at `offset`.
    Place { offer: u64, placing: Placing, offset: u64 },
    /// From the host of a read, before it moves the pointer: bind this offer.
    Promise { offer: u64, round: u64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// Its rank never uses the number again, not even for the same part.
    pub number: u64,
    pub seat: Seat,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stance {
    Waiting,
    /// The task's time is up after this wait: if the round is not complete by then, it fails.
    Last,
    /// The offer is bound, so it must not be seated anew.
    Bound,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    Write(File, Written),
    Read { pointer: Pointer, want: Option<Want>, len: u64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub len: u64,
    pub crc: u32,
    pub blocks: u32,
    pub writer: Writer,
    pub host: String,
}

/// An epoch that may come to hold a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placing {
    pub file: File,
    pub epoch: Epoch,
    pub id: EditId,
    /// The file's latest edit before it. While a frame remembers that one, it would remember this too.
    pub previous: Option<EditId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    Pending,
    /// With the task's range, if it reads.
    Done {
        start: u64,
        end: u64,
    },
    /// This gathering came to nothing, for this reason. Another may do better.
    Again(Error),
    Failed(Error),
    /// The host does not know, or cannot be asked.
    Lost,
}

fn removed() -> Error {
    Error::new(Errno::NOENT, "the file was removed")
}

/// The one kind of failure after which a round may have taken effect.
fn uncertain(message: String) -> Error {
    Error::new(Errno::INPROGRESS, message)
}

/// A task's offer could not be bound, so the others must offer again.
pub(super) fn lost_task(task: u32, cause: &Error) -> Error {
    Error::new(Errno::AGAIN, format!("missing task {task}, since {cause}"))
}
