//! The names of everything under `.plait/`.
//!
//! Names are built from numbers only, so nothing that a peer sends can point outside the directory.

use std::fmt;

use crate::{FileKey, RankId};

/// The directory, at the top of the backing, that holds all state.
pub const STATE_DIR: &str = ".plait";

pub const FILES: &str = "files";
pub const LOST: &str = "lost+found";
pub const PEERS: &str = "peers";
pub const POINTERS: &str = "pointers";
pub const READERS: &str = "readers";
pub const SPILLS: &str = "spills";
pub const STAGE: &str = "stage";
pub const TEMP: &str = "tmp";
/// The start of the name of a directory that has state from before a backing was copied.
pub const COPIED: &str = "copied.";

/// The directories in `.plait/`. Those that a mount needs come first, in case there is no room for all.
pub const DIRS: [&str; 8] = [TEMP, PEERS, STAGE, FILES, LOST, POINTERS, READERS, SPILLS];

/// A path below `.plait/`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(String);

impl Name {
    /// `.plait/` itself.
    pub fn root() -> Self {
        Self::top(".")
    }

    /// One of the fixed names at the top.
    pub fn top(name: &'static str) -> Self {
        Self(name.to_owned())
    }

    pub fn card(rank: RankId) -> Self {
        Self(format!("{PEERS}/{rank}"))
    }

    pub fn stage(rank: RankId) -> Self {
        Self(format!("{STAGE}/{rank}"))
    }

    /// The start of a record that `rank` had no room for.
    pub fn spill(rank: RankId, nonce: u64) -> Self {
        Self(format!("{SPILLS}/{rank}.{nonce:x}"))
    }

    pub fn state(key: FileKey) -> Self {
        Self(format!("{FILES}/{}", key.0))
    }

    pub fn pointer(key: FileKey) -> Self {
        Self(format!("{POINTERS}/{}", key.0))
    }

    pub fn readers(inode: u64) -> Self {
        Self(format!("{READERS}/{inode}"))
    }

    /// Something that `rank` prepares, and then renames into place.
    pub fn temp(rank: RankId, nonce: u64) -> Self {
        Self(format!("{TEMP}/{rank}.{nonce:x}"))
    }

    /// A file in `lost+found` for bytes of the file at `path`. `detail` tells it from others.
    pub fn lost(path: &[u8], detail: fmt::Arguments<'_>) -> Self {
        let plain = |byte: &u8| {
            if byte.is_ascii_alphanumeric() || b".-_".contains(byte) { *byte as char } else { '_' }
        };
        let tail: String = path[path.len().saturating_sub(120)..].iter().map(plain).collect();
        Self(format!("{LOST}/{}.{detail}", tail.trim_start_matches(['.', '-'])))
    }

    /// An entry of this directory.
    pub fn join(&self, entry: impl fmt::Display) -> Self {
        Self(format!("{}/{entry}", self.0))
    }

    /// The directory that this is in, and its name there.
    pub fn split(&self) -> (Self, &str) {
        match self.0.rsplit_once('/') {
            Some((dir, leaf)) => (Self(dir.to_owned()), leaf),
            None => (Self::root(), &self.0),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Whether a name is one that a client of NFS or FUSE gives to a file that was removed while open.
pub fn is_leftover(name: &[u8]) -> bool {
    name.starts_with(b".nfs") || name.starts_with(b".fuse_hidden")
}

/// The name that stands beside a user's, as a link to the fresh inode, while that is renamed over it.
pub fn move_marker(name: &[u8]) -> String {
    format!(".plait-move.{:08x}", crc32fast::hash(name))
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{STATE_DIR}/{}", self.0)
    }
}
