//! What ranks say to each other. No message holds a path, and every request may safely be repeated.

mod legs;
pub mod rounds;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::rounds::{Part, Placing};
use crate::clock::Estimate;
use crate::epoch::{Fetched, Limits, Range, Share, Summary, Window};
use crate::error::Hindrance;
use crate::format::frame::{Block, EditId, Member, Moment, Pin, Unstaged};
use crate::format::listing::Head;
use crate::journal::Tally;
use crate::{Date, Epoch, Error, File, FileKey, RankId, Result, Stamp, StreamId};

/// Ranks of different versions do not talk. Each names its own in its card.
pub const WIRE_VERSION: u16 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(Versioned);

/// The first byte of a message is its variant, so neither version can take the other's for its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Versioned {
    V1(Undecodable),
    V2(u64, Body),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Undecodable {}

impl Message {
    pub(crate) fn new(call: u64, body: Body) -> Self {
        Self(Versioned::V2(call, body))
    }

    /// The bytes of records that make most of a large message. A driver may carry them apart from the rest,
    /// which saves copying them twice.
    pub fn bulk(&mut self) -> Option<&mut Bytes> {
        match &mut self.0 {
            Versioned::V2(_, Body::Request(Request::Keep(.., bytes)))
            | Versioned::V2(_, Body::Reply { reply: Ok(Reply::Bytes(bytes)), .. }) => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn open(self) -> (u64, Body) {
        let Versioned::V2(call, body) = self.0;
        (call, body)
    }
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// From `root`, through any relays before this one: serve your own legs, and pass the others on.
    Relay {
        root: RankId,
        depth: u32,
        #[serde(with = "legs")]
        legs: Vec<Leg>,
    },
    /// To an owner.
    Job(File, Job),
    /// From a member to its relay: ask the owner this.
    Petition(File, Ask),

    /// How long is the file, given that it has got as far as this head? It climbs as a petition does.
    Measure(File, Head),
    /// From the rank that measures to a holder.
    Extents(File, Vec<Marked>),

    /// From an owner to its members.
    Cut(Cut),
    Notice(Notice),
    /// The epoch's records have gone to `lost+found`, since the file was truncated from outside.
    Unwritten(Notice),
    /// The file's state was removed. With `discard`, so was the file, and nobody has it open.
    Gone {
        file: File,
        discard: bool,
    },

    /// From an owner to a builder: stage shares.
    Build(Box<Order>),
    /// Write those that lie before this offset, which is where the decided epoch ends.
    Write(Ticket, Pin, u64),
    WriteEntry(File, Head, Block),
    Discard(Ticket),

    /// From a builder to the holder of a stream. The bytes come too, if there are at most so many.
    Fetch(FileKey, Window, u64),
    /// Bytes from a position, and how many. A rank that keeps just those can answer too.
    Read(FileKey, StreamId, u64, u64),
    /// From a builder that is the holder of unstaged bytes: keep them until this epoch is finished.
    Keep(File, Epoch, Unstaged, Bytes),

    /// From an owner to the rank that wants an edit: may this epoch make it?
    Bind(Binding),
    /// That epoch is on stable storage.
    Made(File, EditId),

    Round(rounds::Call),
    /// From a collective reader to the rank that reads the stripe of this number for all.
    Stripe(Edition, u64),

    /// From a rank that was refused a lock: finish releasing those of files that are closed.
    Release,
}

impl Request {
    /// The file that it is about, where it names one.
    pub fn file(&self) -> Option<FileKey> {
        Some(match self {
            Self::Job(file, _) | Self::Petition(file, _) | Self::WriteEntry(file, ..) => file.key,
            Self::Gone { file, .. } | Self::Made(file, _) | Self::Cut(Cut { file, .. }) => file.key,
            Self::Measure(file, _) | Self::Extents(file, _) | Self::Keep(file, ..) => file.key,
            Self::Notice(notice) | Self::Unwritten(notice) => notice.file.key,
            Self::Write(ticket, ..) | Self::Discard(ticket) => ticket.file.key,
            Self::Build(order) => match &**order {
                Order::ByTime(order) => order.file.key,
                Order::Part(order, _) => order.file.key,
                Order::Carried(order) => order.file.key,
            },
            Self::Bind(binding) => binding.file.key,
            Self::Fetch(key, ..) | Self::Read(key, ..) => *key,
            Self::Relay { legs, .. } => return legs.first()?.request.file(),
            Self::Stripe(edition, _) => FileKey(edition.inode),
            Self::Ping | Self::Round(_) | Self::Release => return None,
        })
    }

    /// The times that each relay must put on the next one's clock.
    pub fn times(&mut self) -> Vec<&mut Stamp> {
        match self {
            Self::Cut(cut) => vec![&mut cut.until],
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
    /// Lacks the legs of ranks that were not reached.
    Relayed(Vec<Relayed>),
    Answer(Answer),
    /// The epoch that met a petition, if one did.
    Granted(Option<Epoch>),
    Measured(Tally),
    /// Lacks the streams that have ended.
    Extents(Vec<Extent>),
    /// `until` is the cut's time as it arrived. `quiet` answers the fence. `withheld` says why a stream that
    /// has records due is left out.
    Cut {
        until: Stamp,
        streams: Vec<Summary>,
        quiet: bool,
        withheld: Option<Hindrance>,
    },
    /// A share for each range of the order. An empty part has no ticket.
    Built {
        ticket: Option<Ticket>,
        shares: Vec<Share>,
    },
    /// The builder could not reach this holder.
    Unfetched(RankId),
    Fetched(Fetched),
    Bytes(Bytes),
    /// None if the edit is not to be made in that epoch.
    Bound(Option<Edit>),
    Verdict(rounds::Verdict),
    Carried(rounds::Carried),
}

/// How far a stream reaches.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub stream: StreamId,
    /// None if only a merge can tell how many of its bytes will join the file.
    pub end: Option<u64>,
    /// Of its newest record, and of its last append.
    pub stamp: Stamp,
    pub date: Option<Date>,
    /// The last finished epoch that its holder has heard of.
    pub epoch: Option<Epoch>,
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
    /// With the replying rank's clock, as the relay knows it.
    pub outcome: Result<(Estimate, Reply)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    Ask(Ask),
    /// The edit itself stays with the asker until it is bound, so that waiting ones take no room.
    Edit {
        id: EditId,
        truncates_to: Option<u64>,
        /// Why the merge before a truncation failed. It must then reach no further than what is merged.
        unmerged: Option<Error>,
    },
    /// Append an ordered round, whose parts are in task order.
    Round(EditId, Vec<Part>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
}

impl Ask {
    /// Whether it is for a call that goes wrong without every rank's records.
    pub(crate) fn wants_all(self) -> bool {
        matches!(self, Self::Barrier(purpose) if purpose != Purpose::Sync)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    Sync,
    Read,
    /// Held bytes are merged too, and ranks that have closed the file leave it.
    Edit,
    /// As `Read`, and ranks that have closed the file leave it.
    Dismiss,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Truncate(u64),
    /// Lengthens the file to this, unless appends have made it longer already.
    Extend(u64),
    /// At most `MAX_BLOCK` bytes.
    Overwrite {
        offset: u64,
        bytes: Bytes,
    },
    /// Tells the index of bytes that were overwritten directly, while the file was not active.
    Overwritten {
        offset: u64,
        len: u64,
    },
}

impl Edit {
    /// The offsets whose bytes it may change or drop, in a file of this length.
    pub fn span(&self, len: u64) -> (u64, u64) {
        match self {
            Self::Truncate(to) => (len.min(*to), u64::MAX),
            Self::Extend(to) => (len, *to),
            Self::Overwrite { offset, .. } => (*offset, self.reach()),
            Self::Overwritten { offset, len } => (*offset, offset + len),
        }
    }

    /// The length that the file has at least, once it is made.
    pub fn reach(&self) -> u64 {
        match self {
            Self::Truncate(len) | Self::Extend(len) => *len,
            Self::Overwrite { offset, bytes } => offset + bytes.len() as u64,
            Self::Overwritten { .. } => 0,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done(Notice),
    /// Read the head again.
    NotOwner,
    /// The file was removed, or has no place for the request.
    Gone,
    /// No other owner would do better.
    Refused(Error),
    /// The epoch is finished, but without some records of this rank.
    Withheld(RankId, Hindrance),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    pub file: File,
    /// On the member's clock.
    pub until: Stamp,
    pub streams: Vec<Marked>,
    pub terms: Terms,
    /// Start no more writes for this epoch or an earlier one.
    pub fence: Option<Epoch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// The most to sum up for a stream. With none, the owner means to drop the records.
    pub limits: Option<Limits>,
    /// A digest ends with the record that takes it to this many bytes.
    pub grain: u64,
    /// A stream that has at most this many bytes sends them along.
    pub inline: u64,
    pub seal_held: bool,
    /// Streams that are merged and have no handle end now.
    pub hurry: bool,
    pub crowd: bool,
    /// The offsets that an edit is about to change, and whether it lengthens the file.
    pub edit: Option<(u64, u64)>,
    pub stretch: bool,
}

/// What a holder needs to know of a [`Member`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Marked {
    pub stream: StreamId,
    pub mark: u64,
    pub missed: bool,
    pub voided: Option<Moment>,
}

impl From<&Member> for Marked {
    fn from(&Member { stream, mark, missed, voided, .. }: &Member) -> Self {
        Self { stream, mark, missed, voided }
    }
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
    /// It has one stream.
    pub alone: bool,
    pub streams: Vec<Marked>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    ByTime(ByTime),
    /// With the offset of each part.
    Part(Placing, Vec<u64>),
    Carried(rounds::Stretches),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ByTime {
    pub file: File,
    pub epoch: Epoch,
    /// What turns the owner's stamps into wall time.
    pub to_wall: i64,
    /// For each range.
    pub limits: Limits,
    /// An index entry of up to this length goes to the owner, to be staged with the frame.
    pub inline: u64,
    /// The rank to keep those of the builder's own records that it does not stage.
    pub keeper: Option<RankId>,
    pub ranges: Vec<Range>,
}

/// Names what a builder has staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub file: File,
    pub serial: u64,
}

/// An epoch that is about to make an edit, with what the state before it shows of earlier attempts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub file: File,
    pub epoch: Epoch,
    pub id: EditId,
    pub inode: u64,
    /// Whether the rank that wants the edit is an unconfirmed writer.
    pub listed: bool,
    pub edits: Vec<EditId>,
}

/// Whatever differs once a file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edition {
    pub inode: u64,
    /// As far as a mount shows it.
    pub len: u64,
    /// The time of the inode's last change, in seconds and nanoseconds.
    pub changed: (i64, u32),
    /// The head's epoch and whether that is finished, if the file has state.
    pub epoch: Option<(Epoch, bool)>,
}
