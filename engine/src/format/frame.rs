//! A frame: one decision about a file, with all that another rank needs to finish it.

use serde::{Deserialize, Serialize};

use super::envelope::Enveloped;
use crate::{Epoch, Error, FileId, RankId, Result, Stamp, StreamId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// The file once the work is finished.
    pub state: State,
    /// The rank that decided the epoch before.
    pub parent: RankId,
    pub work: Work,
    /// The entries that this epoch adds to the index.
    pub index: Option<Block>,
    /// The ranks that may change the main file for this epoch.
    pub writers: Vec<RankId>,
}

impl Frame {
    /// All that this epoch adds to the index, in order.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Block> {
        let ranges = match &self.work {
            Work::AppendRanges { entries, .. } | Work::AppendOnce { entries, .. } => &entries[..],
            _ => &[],
        };
        ranges.iter().copied().chain(self.index)
    }

    /// The members as they would be without this epoch's append, if that is one that can be undone.
    pub fn members_before(&self) -> Option<Vec<Member>> {
        let Work::AppendOnce { before, .. } = &self.work else { return None };
        let mut changed = before.iter().peekable();
        let restore =
            |now: &Member| changed.next_if(|old| old.stream == now.stream).unwrap_or(now).clone();
        Some(self.state.members.iter().map(restore).collect())
    }
}

impl Enveloped for Frame {
    const MAGIC: [u8; 4] = *b"PLFR";
    const NAME: &str = "frame";
    /// For `Work::AppendOnce`.
    const FEATURES: u16 = 1;

    fn features(&self) -> u16 {
        matches!(self.work, Work::AppendOnce { .. }).into()
    }
}

/// What is known of a file after an epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub id: FileId,
    pub epoch: Epoch,
    pub inode: u64,
    pub birth: Birth,
    /// Where the file was last seen, from the top of the backing.
    pub path: Vec<u8>,
    /// Present while the file has an owner, members or unconfirmed writers.
    pub pin: Option<Pin>,
    pub len: u64,
    pub index_len: u64,
    /// Whether the index describes any byte that is still in the file.
    pub indexed: bool,
    pub members: Vec<Member>,
    pub unconfirmed: Vec<Unconfirmed>,
    /// The latest truncations, overwrites and ordered rounds, so that none is made twice.
    pub edits: Vec<EditId>,
}

/// How many edits a frame remembers.
pub const REMEMBERED_EDITS: usize = 32;

/// Whether a state's `edits` has every edit since `previous`, which was once the last of them.
pub fn remembers_all_after(edits: &[EditId], previous: Option<EditId>) -> bool {
    edits.len() < REMEMBERED_EDITS || previous.is_some_and(|id| edits.contains(&id))
}

impl State {
    pub fn remember(&mut self, edit: EditId) {
        self.edits.drain(..self.edits.len().saturating_sub(REMEMBERED_EDITS - 1));
        self.edits.push(edit);
    }

    pub(crate) fn required_pin(&self) -> Result<Pin> {
        self.pin.ok_or_else(|| Error::damaged("a frame has work but no pin"))
    }
}

/// What tells a file from a later one with the same inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Birth {
    Unknown,
    /// The inode's creation time, in nanoseconds.
    Time(i64),
    /// A checksum of the `name_to_handle_at` handle.
    Handle(u32),
}

impl Birth {
    /// Clients of one backing may learn different kinds of birth, and those prove nothing.
    pub fn contradicts(self, other: Self) -> bool {
        match (self, other) {
            (Self::Time(a), Self::Time(b)) => a != b,
            (Self::Handle(a), Self::Handle(b)) => a != b,
            _ => false,
        }
    }
}

/// A hard link to the main file from its state directory. Ranks reach the file only through it, so
/// renames do not matter and its inode number cannot be reused. The name never recurs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub inode: u64,
    /// The epoch that the link was made for. No later epoch takes it up.
    pub epoch: Epoch,
    pub nonce: u64,
}

/// A registered stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub stream: StreamId,
    /// The rank that has the stream's journal: its own, or the one that recovered it.
    pub holder: RankId,
    /// The position up to which the stream is merged.
    pub mark: u64,
    /// Other records were merged while the holder was out of reach.
    pub missed: bool,
    /// The file was truncated at this moment, while the holder was out of reach.
    pub voided: Option<Moment>,
}

impl Member {
    pub fn new(stream: StreamId) -> Self {
        Self { stream, holder: stream.rank, mark: 0, missed: false, voided: None }
    }
}

/// A time on a named rank's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub clock: RankId,
    pub stamp: Stamp,
}

/// A rank that may still change the main file for `epoch` or an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unconfirmed {
    pub rank: RankId,
    pub epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EditId(pub u64);

/// What an epoch does to the main file. Doing it again changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    None,
    /// Blocks in order, from the old end of the file to the new one.
    Append(Vec<Block>),
    Overwrite(Block),
    /// Set the length to that of the state.
    Truncate,
    /// Put the state's fresh inode in the place of `old`, where unconfirmed writers can do no harm.
    Move {
        old: Pin,
    },
    /// As `Append`, which is now only read, with index entries that come before the frame's own.
    AppendRanges {
        blocks: Vec<Block>,
        entries: Vec<Block>,
    },
    /// As `AppendRanges`, with some blocks that are in no stage log. If their bytes cannot be had, the
    /// next epoch undoes it: the file moves at its old length, and the members go back.
    AppendOnce {
        blocks: Vec<Block>,
        entries: Vec<Block>,
        /// In file order.
        unstaged: Vec<Unstaged>,
        /// The members whose marks it raises, as they were, in the state's order.
        before: Vec<Member>,
    },
}

/// Where the bytes of a block that was not staged are, until its epoch is finished. Its builder has them too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unstaged {
    /// The block's, in the main file.
    pub offset: u64,
    /// The rank whose journal has them, and where.
    pub holder: RankId,
    pub stream: StreamId,
    pub position: u64,
    /// The rank that has them in memory. It is the holder only if the file has no other.
    pub keeper: RankId,
}

impl Work {
    /// The blocks of an append of any kind.
    pub fn appended(&self) -> Option<&[Block]> {
        match self {
            Self::Append(blocks)
            | Self::AppendRanges { blocks, .. }
            | Self::AppendOnce { blocks, .. } => Some(blocks),
            _ => None,
        }
    }

    /// Whether it writes bytes, and a truncation to `len` drops them all.
    pub fn is_cut_off_at(&self, len: u64) -> bool {
        let first = if let Self::Overwrite(block) = self { Some(block) } else { None };
        first.or(self.appended().and_then(<[_]>::first)).is_some_and(|block| len <= block.offset)
    }

    /// None for a block that is staged.
    pub fn unstaged(&self, block: &Block) -> Option<Unstaged> {
        let Self::AppendOnce { unstaged, .. } = self else { return None };
        Some(unstaged[unstaged.binary_search_by_key(&block.offset, |it| it.offset).ok()?])
    }
}

/// Staged bytes and their place in the main file or the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub offset: u64,
    pub len: u32,
    pub crc: u32,
    /// The stage log that holds the bytes, and where. For unstaged bytes: their builder, and `NOWHERE`.
    pub stager: RankId,
    pub staged_at: u64,
}

impl Block {
    pub const NOWHERE: u64 = u64::MAX;

    pub fn new(offset: u64, bytes: &[u8], stager: RankId, staged_at: u64) -> Self {
        Self { offset, len: bytes.len() as u32, crc: crc32fast::hash(bytes), stager, staged_at }
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() == self.len as usize && crc32fast::hash(bytes) == self.crc
    }
}
