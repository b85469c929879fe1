//! Everything that the protocol can do to the backing.

use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;

use crate::Date;
use crate::format::frame::Birth;
use crate::format::layout::Name;

/// An operation that fails may have happened, in whole or in part, and its errno proves nothing. Contents, sizes and listings are
/// fresh, though a listing may miss a name that is being renamed. A lookup may be a little stale.
#[derive(Clone, Debug)]
pub enum Op {
    /// Gives [`Output::Names`].
    List(Name),
    /// Succeeds if the name is there.
    Lookup(Name),
    /// Sets a directory's times to the present, which ends every client's trust in its cached names.
    Touch(Name),
    /// Sets a main file's `mtime`, with no sync.
    Date(Name, Date),
    /// Gives [`Output::Stat`].
    Stat(Name),
    /// Like `Stat`, of a user's file.
    StatOpen(Anchor),
    /// Gives [`Output::Bytes`], which are short at the end of the file.
    Read {
        name: Name,
        offset: u64,
        len: usize,
    },
    /// Writes bytes at each offset and at no other, and syncs them.
    Write {
        name: Name,
        create: bool,
        extents: Vec<(u64, Bytes)>,
    },
    /// Like `Write`, at the end of a main file. It first lengthens the file, so that no outside append
    /// can come to lie in the extents, and gives [`Output::Occupied`] instead if one already does.
    Append {
        name: Name,
        extents: Vec<(u64, Bytes)>,
        /// A stage log, and where it has each extent, if it does. The backing may copy from there, and
        /// gives [`Output::Astray`] if that has failed and may yet take effect.
        staged: Option<(Name, Vec<Option<u64>>)>,
    },
    /// Sets a file's length, and syncs it.
    SetLen {
        name: Name,
        len: u64,
    },
    /// The same with no sync, to give room back.
    Trim {
        name: Name,
        len: u64,
    },
    MakeDir(Name),
    /// Makes a name durable, with the others in its directory. Fails if it is not there.
    SyncName(Name),
    /// The same, for whatever names a small directory has by now.
    SyncDir(Name),
    /// Atomic. A directory replaces only an empty one.
    Rename {
        from: Name,
        to: Name,
    },
    Link {
        from: Name,
        to: Name,
    },
    Unlink(Name),
    RemoveDir(Name),
    /// Links a user's file into `.plait/`.
    Pin {
        anchor: Anchor,
        to: Name,
    },
    /// Adds a range of `from` to `to`, padded if need be, with its owner, mode and attributes, and syncs
    /// it. The range that starts at 0 creates `to`.
    Copy {
        from: Name,
        to: Name,
        range: Range<u64>,
    },
    /// Gives [`Output::Path`]: a user's name for a file that was last seen at `path`, or None if the
    /// backing is proven to have none. It may have to read every directory, and may give a leftover.
    Find {
        inode: u64,
        path: Vec<u8>,
    },
    /// Renames `swap` over `path`. Fails if that is not the name of `inode`.
    Replace {
        swap: Name,
        inode: u64,
        path: Vec<u8>,
    },
    /// Finishes a `Replace` that got as far as hiding the old file. Gives [`Output::Occupied`] instead,
    /// unless `path` is vacant and marked for `swap`.
    Reclaim {
        swap: Name,
        path: Vec<u8>,
    },
    /// Removes the [marker](crate::format::layout::move_marker) that `Replace` may have left for `inode`.
    Unmark {
        inode: u64,
        path: Vec<u8>,
    },
    /// Like `Read`, of a user's file.
    ReadOpen {
        anchor: Anchor,
        offset: u64,
        len: usize,
    },
}

#[derive(Clone, Debug)]
pub enum Output {
    Done,
    Names(Vec<String>),
    Stat(Stat),
    Bytes(Bytes),
    Path(Option<Vec<u8>>),
    Occupied,
    Astray,
}

impl Op {
    pub fn write(name: Name, offset: u64, bytes: impl Into<Bytes>) -> Self {
        Self::Write { name, create: false, extents: vec![(offset, bytes.into())] }
    }

    pub fn create(name: Name, offset: u64, bytes: impl Into<Bytes>) -> Self {
        Self::Write { name, create: true, extents: vec![(offset, bytes.into())] }
    }

    /// Creates a file, and syncs nothing.
    pub fn empty(name: Name) -> Self {
        Self::Write { name, create: true, extents: Vec::new() }
    }

    /// How many bytes it reads or writes.
    pub fn size(&self) -> u64 {
        match self {
            Self::Read { len, .. } | Self::ReadOpen { len, .. } => *len as u64,
            Self::Write { extents, .. } | Self::Append { extents, .. } => {
                extents.iter().map(|(_, bytes)| bytes.len() as u64).sum()
            }
            Self::Copy { range, .. } => range.end - range.start,
            _ => 0,
        }
    }
}

/// Each of these is for the output of an operation that says it gives that.
impl Output {
    pub fn names(self) -> Vec<String> {
        if let Self::Names(names) = self { names } else { unreachable!("{self:?} has no names") }
    }

    pub fn stat(self) -> Stat {
        if let Self::Stat(stat) = self { stat } else { unreachable!("{self:?} is no stat") }
    }

    pub fn bytes(self) -> Bytes {
        if let Self::Bytes(bytes) = self { bytes } else { unreachable!("{self:?} has no bytes") }
    }

    pub fn path(self) -> Option<Vec<u8>> {
        if let Self::Path(path) = self { path } else { unreachable!("{self:?} is no path") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub inode: u64,
    pub birth: Birth,
    pub size: u64,
    pub links: u32,
}

/// A user's file, as a rank that has it open knows it.
#[derive(Clone, Debug)]
pub struct Anchor {
    pub inode: u64,
    pub birth: Birth,
    /// From the top of the backing.
    pub path: Vec<u8>,
    /// A simulated backing has no descriptors, and goes by `inode`.
    pub fd: Option<Arc<OwnedFd>>,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::List(name) => write!(f, "list {name}"),
            Self::Lookup(name) | Self::Stat(name) => write!(f, "stat {name}"),
            Self::Touch(name) | Self::Date(name, _) => write!(f, "touch {name}"),
            Self::StatOpen(anchor) => write!(f, "stat inode {}", anchor.inode),
            Self::Read { name, .. } => write!(f, "read {name}"),
            Self::ReadOpen { anchor, .. } => write!(f, "read inode {}", anchor.inode),
            Self::Write { name, .. } | Self::Append { name, .. } => write!(f, "write {name}"),
            Self::SetLen { name, .. } | Self::Trim { name, .. } => write!(f, "truncate {name}"),
            Self::MakeDir(name) => write!(f, "create {name}"),
            Self::SyncName(name) | Self::SyncDir(name) => write!(f, "sync {name}"),
            Self::Rename { from, .. } => write!(f, "rename {from}"),
            Self::Link { to, .. } | Self::Pin { to, .. } => write!(f, "make the hard link {to}"),
            Self::Unlink(name) | Self::RemoveDir(name) => write!(f, "remove {name}"),
            Self::Copy { from, .. } => write!(f, "copy {from}"),
            Self::Find { path, .. } => write!(f, "find {:?}", String::from_utf8_lossy(path)),
            Self::Replace { swap, .. } | Self::Reclaim { swap, .. } => {
                write!(f, "move {swap} into place")
            }
            Self::Unmark { path, .. } => {
                write!(f, "end the move of {:?}", String::from_utf8_lossy(path))
            }
        }
    }
}
