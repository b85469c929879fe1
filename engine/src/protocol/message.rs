//! What ranks say to each other. No message holds a path, and every request may safely be repeated.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::clock::Offset;
use super::ordered;
use super::stripes::Edition;
use crate::format::frame::{Block, Moment, Pin};
use crate::format::listing::Head;
use crate::journal::RecordInfo;
use crate::{Epoch, Error, FileId, FileKey, RankId, Result, Stamp, StreamId};

/// The variant is the protocol's version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(pub(super) Versioned);

impl Message {
    /// Whether a release from before the tree fails to decode this, and so drops it.
    pub fn needs_tree(&self) -> bool {
        matches!(&self.0, Versioned::V1 { body: Body::Request(request), .. } if request.needs_tree())
    }
}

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
    /// Asks after a call that has had no reply. The answer is `Working`, `Stalled` or `Unknown`.
    Poll,
    Working,
    Unknown,
    /// As `Working`, from a rank with an operation on the backing that is overdue by this much.
    Stalled(Duration),
    /// The sender's view of the backing has failed it. The call's reply comes as usual.
    Failing(Error),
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
    /// From `root`, through any relays before this one: serve your own legs, and pass the others on.
    Relay {
        root: RankId,
        depth: u32,
        legs: Vec<Leg>,
    },
    /// From a member to its relay: ask the owner this.
    Petition(File, Ask),
    /// A cut that is answered with digests.
    Survey(Cut),
    /// From an owner to a merger: stage a range; or write its entry to the index.
    Merge(Box<Assignment>),
    WriteEntry(File, Head, Block),
    /// From a merger to the holder of a stream.
    Describe(FileKey, Window),
    Round(ordered::Call),
    /// From a collective reader to the stripe's aggregator.
    Stripe {
        edition: Edition,
        number: u64,
    },
    /// The epoch's records have gone to `lost+found`, since the file was truncated from outside.
    Unwritten(Notice),
}

impl Request {
    pub fn needs_tree(&self) -> bool {
        matches!(
            self,
            Self::Relay { .. }
                | Self::Petition(..)
                | Self::Survey(_)
                | Self::Merge(_)
                | Self::WriteEntry(..)
                | Self::Describe(..)
        )
    }

    /// Whether a rank of the first release would fail to decode it.
    pub fn is_recent(&self) -> bool {
        let sharing = matches!(
            self,
            Self::Round(_)
                | Self::Stripe { .. }
                | Self::Unwritten(_)
                | Self::Ask(_, Ask::Barrier(Purpose::Dismiss))
        );
        sharing || self.needs_tree()
    }

    /// The file that it is about, where it names one.
    pub fn file(&self) -> Option<FileKey> {
        Some(match self {
            Self::Ask(file, _) | Self::Petition(file, _) | Self::WriteEntry(file, ..) => file.key,
            Self::Gone { file, .. } | Self::Stage { file, .. } => file.key,
            Self::Cut(cut) | Self::Survey(cut) => cut.file.key,
            Self::Notice(notice) | Self::Unwritten(notice) => notice.file.key,
            Self::Write(ticket, _) | Self::Discard(ticket) => ticket.file.key,
            Self::Merge(assignment) => assignment.file.key,
            Self::Describe(key, _) => *key,
            Self::Relay { legs, .. } => return legs.first()?.request.file(),
            Self::Stripe { edition, .. } => FileKey(edition.inode),
            Self::Ping | Self::Fetch { .. } | Self::Round(_) => return None,
        })
    }

    /// The times that each relay must put on the next one's clock.
    pub fn times(&mut self) -> Vec<&mut Stamp> {
        match self {
            Self::Survey(cut) => vec![&mut cut.until],
            Self::Relay { legs, .. } => {
                legs.iter_mut().flat_map(|leg| leg.request.times()).collect()
            }
            _ => Vec::new(),
        }
    }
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
    /// Lacks the legs of ranks that were not reached.
    Relayed(Vec<Relayed>),
    /// The epoch that met a petition, if one did.
    Granted(Option<Epoch>),
    /// `until` is the cut's time as it arrived. The origins have no records.
    Surveyed {
        until: Stamp,
        origins: Vec<(Described, Digest)>,
        quiet: bool,
    },
    Merged(Box<Merged>),
    Described(Described),
    Verdict(ordered::Verdict),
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
    /// As `Read`, and ranks that have closed the file leave it.
    Dismiss,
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

impl BlockPlan {
    pub fn len(&self) -> u64 {
        self.sources.iter().map(|slice| u64::from(slice.len)).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub holder: RankId,
    pub stream: StreamId,
    pub from: u64,
    pub len: u32,
}

/// One of the calls that are relayed together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leg {
    pub to: RankId,
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Relayed {
    /// A position in the request's legs.
    pub leg: u32,
    /// With the offset of the replying rank's clock from the relay's.
    pub outcome: Result<(Offset, Reply)>,
}

/// All that an owner learns of a stream's records, when mergers are to merge them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Digest {
    pub records: u64,
    pub bytes: u64,
    pub first: Stamp,
    pub last: Stamp,
}

/// One range of an epoch's time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub file: File,
    pub epoch: Epoch,
    /// Where the range would start in the file, if its sources had nothing before it.
    pub offset: u64,
    /// What turns the owner's stamps into wall time.
    pub wall_offset: i64,
    pub max_bytes: u64,
    pub max_records: u64,
    pub sources: Vec<Source>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Source {
    pub holder: RankId,
    pub window: Window,
    /// The holder's clock minus the owner's, in nanoseconds.
    pub ahead: i64,
    pub late_before: Stamp,
}

/// Of the records between two positions, those between two times on their holder's clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub stream: StreamId,
    pub from: u64,
    pub to: u64,
    pub after: Option<Stamp>,
    pub until: Stamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merged {
    /// For each source: the position and length of what was taken.
    pub spans: Vec<(u64, u64)>,
    pub newest: Stamp,
    /// The time of the oldest record that a limit left out.
    pub left_out: Option<Stamp>,
    /// None if the range has no records.
    pub share: Option<Share>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub ticket: Ticket,
    pub blocks: Vec<Block>,
    /// The range's index entry. The owner chooses its offset.
    pub entry: Block,
}
