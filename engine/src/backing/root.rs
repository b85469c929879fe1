//! Opens a backing, and sets up `.plait/` the first time.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::format::VERSION;
use crate::format::envelope::too_new;
use crate::format::layout::{FILES, LOST, PEERS, POINTERS, READERS, STAGE, STATE_DIR, TEMP};
use crate::{BackingId, Context, Error, Result};

const DESCRIPTION: &str = "backing.json";
const KEY: &str = "key";
const NFS_MAGIC: u64 = 0x6969;
pub(super) const FUSE_MAGIC: u64 = 0x6573_5546;

#[derive(Serialize, Deserialize)]
struct Description {
    version: u16,
    /// What a release must understand to use this backing. Version 1 defines none.
    features: u64,
    id: BackingId,
}

#[derive(Debug)]
pub struct Backing {
    path: PathBuf,
    root: OwnedFd,
    pub(super) state: OwnedFd,
    magic: u64,
    id: BackingId,
}

impl Backing {
    /// Opens the backing at `path`, setting it up if no rank has yet.
    pub fn create(path: &Path) -> Result<Self> {
        let path = canonical(path)?;
        if !path.join(STATE_DIR).exists() {
            set_up(&path)
                .context(|| format!("cannot create {STATE_DIR} in the backing {path:?}"))?;
        }
        let backing = Self::open(&path)?;
        // A backing need not have these, and a full one must still mount.
        for dir in [POINTERS, READERS] {
            if rustix::fs::mkdirat(&backing.state, dir, Mode::RWXU).is_ok() {
                rustix::fs::fsync(&backing.state)?;
            }
        }
        Ok(backing)
    }

    /// Opens a backing that has been mounted before.
    pub fn open(path: &Path) -> Result<Self> {
        let path = canonical(path)?;
        let dir = path.join(STATE_DIR);
        let meta =
            fs::symlink_metadata(&dir).context(|| format!("{path:?} is not a plaitfs backing"))?;
        let user = rustix::process::geteuid().as_raw();
        if meta.uid() != user {
            let owner = meta.uid();
            let message = format!(
                "the backing {path:?} belongs to user id {owner}, not {user}; use it as that user"
            );
            return Err(Error::new(Errno::ACCESS, message));
        }
        if !meta.is_dir() || meta.mode() & 0o077 != 0 {
            let message = format!(
                "{dir:?} must be a directory that only its owner can use; run chmod 700 on it"
            );
            return Err(Error::new(Errno::ACCESS, message));
        }
        let file = dir.join(DESCRIPTION);
        let text = fs::read(&file).context(|| format!("cannot read {file:?}"))?;
        let description: Description = serde_json::from_slice(&text)
            .map_err(|error| Error::damaged(format!("{file:?} is damaged: {error}")))?;
        if description.version > VERSION || description.features != 0 {
            return Err(too_new(format_args!(
                "backing {path:?} (format version {})",
                description.version
            )));
        }
        let open = |path: &Path| {
            rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        };
        let root = open(&path).context(|| format!("cannot open the backing {path:?}"))?;
        let state = open(&dir).context(|| format!("cannot open {dir:?}"))?;
        let magic = rustix::fs::fstatfs(&root)?.f_type as u64;
        Ok(Self { path, root, state, magic, id: description.id })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    pub fn id(&self) -> BackingId {
        self.id
    }

    /// The secret that authenticates messages between this backing's ranks.
    pub fn key(&self) -> Result<[u8; 32]> {
        let file = self.path.join(STATE_DIR).join(KEY);
        let key = fs::read(&file).context(|| format!("cannot read {file:?}"))?;
        key.try_into().map_err(|_| Error::damaged(format!("{file:?} is not 32 bytes long")))
    }

    /// Whether this client remembers names until it is made to look at their directory again.
    pub fn caches_names(&self) -> bool {
        self.magic == NFS_MAGIC
    }

    /// Whether even a forced `statx` may be answered from a cache, as in a FUSE client such as GlusterFS.
    pub fn has_stale_attributes(&self) -> bool {
        self.magic == FUSE_MAGIC
    }

    /// The flags with which a file's contents bypass this client's cache, where that is needed. An NFS
    /// client would widen a write to its cached page, over other ranks' bytes.
    pub fn uncached(&self) -> OFlags {
        if self.magic == NFS_MAGIC { OFlags::DIRECT } else { OFlags::empty() }
    }
}

fn canonical(path: &Path) -> Result<PathBuf> {
    let found = fs::canonicalize(path).context(|| format!("cannot find the backing {path:?}"))?;
    if !found.is_dir() {
        return Err(Error::new(Errno::NOTDIR, format!("the backing {path:?} is not a directory")));
    }
    Ok(found)
}

/// Prepares the whole directory under another name, so that ranks that start together agree on one.
fn set_up(backing: &Path) -> Result<()> {
    let id = BackingId(u128::from_le_bytes(random_bytes()));
    let prepared = backing.join(format!("{STATE_DIR}.{id}"));
    let placed = (|| {
        for dir in ["", FILES, LOST, PEERS, STAGE, TEMP] {
            DirBuilder::new().mode(0o700).create(prepared.join(dir))?;
        }
        let description = Description { version: VERSION, features: 0, id };
        for (name, bytes) in
            [(DESCRIPTION, serde_json::to_vec(&description)?), (KEY, random_bytes::<32>().to_vec())]
        {
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(prepared.join(name))?;
            file.write_all(&bytes)?;
            file.sync_all()?;
        }
        File::open(&prepared)?.sync_all()?;
        fs::rename(&prepared, backing.join(STATE_DIR))?;
        File::open(backing)?.sync_all()
    })();
    if placed.is_err() {
        let _ = fs::remove_dir_all(&prepared);
        if backing.join(STATE_DIR).exists() {
            return Ok(());
        }
    }
    Ok(placed?)
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .expect("getrandom gives up to 256 bytes without fail");
    bytes
}

/// A path to exactly the file that `fd` refers to, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}
