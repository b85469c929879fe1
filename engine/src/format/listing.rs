//! The entries of a file's state directory. Their names alone say how far the file is written and who
//! owns it, so a `stat` needs no other rank.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::frame::Pin;
use super::layout::{Name, is_leftover};
use crate::{Epoch, File, FileId, FileKey, RankId};

/// The name of the index. Renaming it is the compare-and-swap that decides an epoch: no name recurs,
/// so a rank that has missed a decision cannot make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Head {
    pub id: FileId,
    pub epoch: Epoch,
    /// The rank that decided the epoch.
    pub rank: RankId,
    /// Where the frame is in that rank's stage log; at rest, where the snapshot is in the index.
    pub at: u64,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    /// The epoch's work may be unfinished. The main file is whole up to `written`.
    Writing { written: u64 },
    /// The work is on stable storage.
    Done,
    /// Done, and the file has no owner and depends on no stage log.
    Resting,
}

impl Head {
    /// Of an index that has only a snapshot.
    pub fn first(id: FileId, epoch: Epoch, rank: RankId) -> Self {
        Self { id, epoch, rank, at: 0, phase: Phase::Resting }
    }

    pub fn owner(&self) -> Option<RankId> {
        (self.phase != Phase::Resting).then_some(self.rank)
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.phase, Phase::Writing { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Head(Head),
    Pin(Pin),
    /// A second link to a fresh inode, which a move renames over the file's path.
    Swap(Pin),
    /// The two links that keep an inode from which the file has moved. One link would make it look,
    /// to a rank that still has it open, like a file that plaitfs has nothing to do with.
    Old {
        inode: u64,
        link: u8,
    },
    /// The only entry under a moved file's new inode number.
    Alias {
        key: FileKey,
        id: FileId,
    },
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head(Head { id, epoch, rank, at, phase }) => {
                write!(f, "head.{id}.{}.{rank}.{at}.", epoch.0)?;
                match phase {
                    Phase::Writing { written } => write!(f, "{written}"),
                    Phase::Done => f.write_str("done"),
                    Phase::Resting => f.write_str("rest"),
                }
            }
            Self::Pin(Pin { inode, epoch, nonce }) => write!(f, "pin.{inode}.{}.{nonce}", epoch.0),
            Self::Swap(Pin { inode, epoch, nonce }) => {
                write!(f, "swap.{inode}.{}.{nonce}", epoch.0)
            }
            Self::Old { inode, link } => write!(f, "old.{inode}.{link}"),
            Self::Alias { key, id } => write!(f, "alias.{}.{id}", key.0),
        }
    }
}

impl Name {
    pub fn item(key: FileKey, item: Item) -> Self {
        Self::state(key).join(item)
    }
}

impl Item {
    pub fn parse(name: &str) -> Option<Self> {
        let pin = |inode: &str, epoch: &str, nonce: &str| {
            Some(Pin {
                inode: inode.parse().ok()?,
                epoch: Epoch(epoch.parse().ok()?),
                nonce: nonce.parse().ok()?,
            })
        };
        Some(match name.split('.').collect::<Vec<_>>()[..] {
            ["head", id, epoch, rank, at, phase] => Self::Head(Head {
                id: id.parse().ok()?,
                epoch: Epoch(epoch.parse().ok()?),
                rank: rank.parse().ok()?,
                at: at.parse().ok()?,
                phase: match phase {
                    "done" => Phase::Done,
                    "rest" => Phase::Resting,
                    written => Phase::Writing { written: written.parse().ok()? },
                },
            }),
            ["pin", inode, epoch, nonce] => Self::Pin(pin(inode, epoch, nonce)?),
            ["swap", inode, epoch, nonce] => Self::Swap(pin(inode, epoch, nonce)?),
            ["old", inode, link] => {
                Self::Old { inode: inode.parse().ok()?, link: link.parse().ok()? }
            }
            ["alias", key, id] => {
                Self::Alias { key: FileKey(key.parse().ok()?), id: id.parse().ok()? }
            }
            _ => return None,
        })
    }

    /// The inode of the main file that this entry is a link to.
    fn linked_inode(&self) -> Option<u64> {
        match *self {
            Self::Pin(Pin { inode, .. })
            | Self::Swap(Pin { inode, .. })
            | Self::Old { inode, .. } => Some(inode),
            Self::Head(_) | Self::Alias { .. } => None,
        }
    }
}

/// One reading of a state directory. A directory that does not exist reads as empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub key: FileKey,
    pub items: Vec<Item>,
    /// See [`is_leftover`].
    pub leftovers: Vec<String>,
}

impl Listing {
    pub fn parse(key: FileKey, names: &[String]) -> Self {
        let items = names.iter().filter_map(|name| Item::parse(name)).collect();
        let leftovers = names.iter().filter(|name| is_leftover(name.as_bytes())).cloned().collect();
        Self { key, items, leftovers }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.leftovers.is_empty()
    }

    /// A listing made during a rename may show both names, of which the later is the head.
    pub fn head(&self) -> Option<Head> {
        let heads = self
            .items
            .iter()
            .filter_map(|item| if let Item::Head(head) = item { Some(*head) } else { None });
        heads.max_by_key(|head| (head.epoch, head.is_finished()))
    }

    pub fn file(&self) -> Option<File> {
        Some(File { key: self.key, id: self.head()?.id })
    }

    pub fn alias(&self) -> Option<(FileKey, FileId)> {
        self.items.iter().find_map(|item| {
            if let Item::Alias { key, id } = *item { Some((key, id)) } else { None }
        })
    }

    /// Whether some rank may have records for the file, or be writing to it.
    pub fn is_active(&self) -> bool {
        self.head().is_some() && self.items.iter().any(|item| matches!(item, Item::Pin(_)))
    }

    /// How many of an inode's links are ours.
    pub fn links_to(&self, inode: u64) -> u32 {
        self.items.iter().filter(|item| item.linked_inode() == Some(inode)).count() as u32
    }

    pub fn has_moved_from(&self, inode: u64) -> bool {
        self.items.iter().any(|item| matches!(*item, Item::Old { inode: old, .. } if old == inode))
    }

    /// The pin that leads to the file's contents.
    pub fn pin(&self) -> Option<Pin> {
        let pins = self
            .items
            .iter()
            .filter_map(|item| if let Item::Pin(pin) = item { Some(*pin) } else { None });
        // A fresh inode still has its swap link until it has taken the old one's place.
        pins.filter(|pin| {
            !self.has_moved_from(pin.inode) && !self.items.contains(&Item::Swap(*pin))
        })
        .max_by_key(|pin| pin.epoch)
    }

    /// How much of a file may be shown, given a size read *before* this listing. Builders write
    /// side by side, so the rest may have holes.
    pub fn visible_len(&self, size: u64) -> u64 {
        match self.head() {
            Some(Head { phase: Phase::Writing { written }, .. }) => size.min(written),
            _ => size,
        }
    }
}
