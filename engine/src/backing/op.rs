//! Everything that the protocol can do to the backing.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;

use crate::format::frame::Birth;
use crate::format::layout::Name;

/// An operation that fails may have happened, in whole or in part. Contents, sizes and listings are
/// fresh, though a listing may miss a name that is being renamed. A lookup may be a little stale.
#[derive(Clone, Debug)]
pub enum Op {
    /// Gives [`Output::Names`].
    List(Name),
    /// Gives [`Output::Stat`].
    Stat(Name),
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
    /// Sets a file's length, and syncs it.
    SetLen {
        name: Name,
        len: u64,
    },
    MakeDir(Name),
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
    /// Creates `to` with the owner, mode and attributes of `from`, and with its contents cut or padded
    /// to `len`, and syncs it.
    Copy {
        from: Name,
        to: Name,
        len: u64,
    },
    /// Renames `swap` over the user's name for the file `old`, which is at `path` unless it was renamed.
    /// Unlinks `swap` if there is no such name.
    Replace {
        swap: Name,
        old: Name,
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
            Self::Stat(name) => write!(f, "stat {name}"),
            Self::Read { name, .. } => write!(f, "read {name}"),
            Self::ReadOpen { anchor, .. } => write!(f, "read inode {}", anchor.inode),
            Self::Write { name, .. } => write!(f, "write {name}"),
            Self::SetLen { name, .. } => write!(f, "truncate {name}"),
            Self::MakeDir(name) => write!(f, "create {name}"),
            Self::SyncDir(name) => write!(f, "sync {name}"),
            Self::Rename { from, .. } => write!(f, "rename {from}"),
            Self::Link { to, .. } | Self::Pin { to, .. } => write!(f, "make the hard link {to}"),
            Self::Unlink(name) | Self::RemoveDir(name) => write!(f, "remove {name}"),
            Self::Copy { from, .. } => write!(f, "copy {from}"),
            Self::Replace { swap, .. } => write!(f, "move {swap} into place"),
        }
    }
}
