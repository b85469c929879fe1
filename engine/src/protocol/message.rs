//! What ranks say to each other. No message holds a path, and every request may safely be repeated.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::format::frame::{Block, Moment, Pin};
use crate::journal::RecordInfo;
use crate::{Epoch, FileId, FileKey, RankId, Result, Stamp, StreamId};

/// The variant is the protocol's version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(pub(super) Versioned);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Versioned {
    V1 { call: u64, body: Body },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    Request(Request),
    /// Stamped by the rank that replies, so that every call measures its clock.
    Reply {
        stamp: Stamp,
        reply: Result<Reply>,
    },
    /// Asks after a call that has had no reply. The answer is `Working` or `Unknown`.
    Poll,
    Working,
    Unknown,
}

/// A file, for as long as its state lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct File {
    pub key: FileKey,
    pub id: FileId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// To an owner.
    Ask(File, Ask),
    /// From an owner to its members.
    Cut(Cut),
    Notice(Notice),
    /// The file's state was removed. With `discard`, so was the file, and nobody has it open.
    Gone {
        file: File,
        discard: bool,
    },
    /// From an owner to its aggregators: collect and stage blocks; write them; or forget them.
    Stage {
        file: File,
        epoch: Epoch,
        blocks: Vec<BlockPlan>,
    },
    Write(Ticket, Pin),
    Discard(Ticket),
    /// From an aggregator to the holder of a stream.
    Fetch {
        stream: StreamId,
        from: u64,
        len: u32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Answer(Answer),
    /// A list of origins, so that a relay could answer for many ranks. `quiet` answers the fence.
    Cut {
        origins: Vec<Described>,
        quiet: bool,
    },
    Staged {
        ticket: Ticket,
        blocks: Vec<Block>,
    },
    /// The aggregator could not reach this holder.
    Unfetched(RankId),
    Bytes(Bytes),
}

/// Names what an aggregator has staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub file: File,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ask {
    /// Register a new stream, or make the asker the holder of a recovered one.
    Join(StreamId),
    /// Run an epoch: at once if `urgent`, or else when the interval is up.
    Merge { urgent: bool },
    /// Merge all that reachable ranks have taken so far.
    Barrier(Purpose),
    /// The file has a reader.
    Watch,
    /// Finish an epoch numbered at least this, and drop the ranks whose cards are gone.
    Settle(Epoch),
    /// Stand back, so that the asker can take the file over and edit it.
    Yield,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Sync,
    Read,
    /// Held bytes are merged too, and ranks that have closed the file leave it.
    Edit,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done(Notice),
    /// Read the head again, or try the rank that is named.
    NotOwner(Option<RankId>),
    /// The file was removed, or does not know the stream.
    Gone,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    pub file: File,
    /// On the member's clock.
    pub until: Stamp,
    pub streams: Vec<CutStream>,
    pub terms: Terms,
    /// Start no more writes for this epoch or an earlier one.
    pub fence: Option<Epoch>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// The most records and bytes to describe for a stream. With none, the owner means to drop them.
    pub limit: Option<(u32, u64)>,
    pub seal_held: bool,
    /// Streams that are merged and have no handle end now.
    pub hurry: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CutStream {
    pub stream: StreamId,
    pub mark: u64,
    pub voided: Option<Moment>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Described {
    pub stream: StreamId,
    pub host: String,
    pub standing: Standing,
    /// Where `records` start. What lies between the mark and here is never to be merged.
    pub from: u64,
    pub records: Vec<RecordInfo>,
    /// The stamp of the first record that is before the cut, and yet not described.
    pub more: Option<Stamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Open,
    /// No handle is open.
    Idle,
    /// The stream has ended, and is merged.
    Closed,
}

/// An epoch is finished. Lists the streams that the receiver holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub file: File,
    pub epoch: Epoch,
    pub owner: Option<RankId>,
    pub len: u64,
    /// The file has readers, or several writers.
    pub shared: bool,
    pub streams: Vec<CutStream>,
}

/// How to put one block of the main file together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockPlan {
    pub offset: u64,
    pub sources: Vec<Slice>,
    /// In file order: a position in `sources`, and how many of its bytes come next.
    pub runs: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub holder: RankId,
    pub stream: StreamId,
    pub from: u64,
    pub len: u32,
}
