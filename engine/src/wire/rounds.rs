//! What ranks say to each other about ordered rounds.

use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::format::Writer;
use crate::format::frame::EditId;
use crate::format::index::Origin;
use crate::pointer::Pointer;
use crate::{Epoch, Error, File, RankId};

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// To a coordinator, which answers after `wait` at the latest. It is repeated until there is a verdict.
    Offer { offer: Offer, wait: Duration, state: OfferState },
    /// To a coordinator: forget this offer.
    Leave(u64),
    /// From a coordinator: fails unless the offer still stands. Before it moves the pointer for a read, it
    /// binds the offer to a `round`.
    Stands { offer: u64, round: Option<u64> },
    /// From an owner: binds an offer that carries its parts, and asks for them.
    Hand(Placing),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// Its rank never uses the number again, not even for the same part.
    pub number: u64,
    pub seat: Seat,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OfferState {
    Waiting,
    /// The task's time is up after this wait: if the round is not complete by then, it fails.
    Last,
    /// The offer is bound, so it must not join another round.
    Bound,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    /// The task's parts for this round and the next ones, and the blocks that they are staged in, unless
    /// they are carried.
    Write {
        file: File,
        lens: Vec<u64>,
        blocks: Option<u32>,
    },
    Read {
        pointer: Pointer,
        want: Option<Want>,
        len: u64,
    },
}

/// One task's parts of complete rounds of writes. All the tasks have as many.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub rank: RankId,
    pub offer: u64,
    pub lens: Vec<u64>,
    pub carried: bool,
}

/// Parts that come from their rank's memory, end to end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Carried {
    pub origin: Origin,
    pub writer: Writer,
    pub bytes: Bytes,
}

/// An owner's order to itself, to build with carried parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stretches {
    pub file: File,
    pub epoch: Epoch,
    pub wall_time: i64,
    pub runs: Vec<Carried>,
    pub stretches: Vec<Stretch>,
}

/// Carried parts that are neighbours in the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stretch {
    pub offset: u64,
    /// For each, the position of its run, and its length.
    pub parts: Vec<(u32, u64)>,
}

/// Binds an offer to an epoch that may come to hold its first `rounds` parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placing {
    pub file: File,
    pub epoch: Epoch,
    pub id: EditId,
    /// The file's latest edit before it. While a frame remembers that one, it would remember this too.
    pub previous: Option<EditId>,
    pub offer: u64,
    pub rounds: u32,
    /// Where the first of the rounds starts.
    pub offset: u64,
    pub wall_time: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    Pending,
    /// With the task's range if it reads, and otherwise with that of its parts that have landed.
    Done {
        start: u64,
        end: u64,
    },
    /// These offers came to nothing, for this reason. Others may do better.
    Again(Error),
    Failed(Error),
    /// The coordinator does not know, or cannot be asked.
    Lost,
}

/// A task's offer could not be bound, so the others must offer again.
pub fn lost_task(task: usize, cause: &Error) -> Error {
    Error::new(Errno::AGAIN, format!("missing task {task}, since {cause}"))
}
