//! Opens a backing, and sets up `.plait/` the first time.

use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, fsync, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::dirents::{names_in, open_dir, stat_afresh, unless_absent};
use super::fitness;
use super::group::Audience;
use super::home::Home;
use super::nesting::{refuse_inside_busy, refuse_inside_state};
use crate::format::VERSION;
use crate::format::envelope::too_new;
use crate::format::layout::{DIRS, Name, STATE_DIR};
use crate::{BackingId, Context, Error, Result};

pub(super) const DESCRIPTION: &str = "backing.json";
pub(super) const KEY: &str = "key";
const NFS_MAGIC: u64 = 0x6969;
const FUSE_MAGIC: u64 = 0x6573_5546;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Description {
    pub version: u16,
    /// What a release must understand to use this backing. Version 1 defines none.
    pub features: u64,
    pub id: BackingId,
    /// The backing had another id until a purge took its description.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rebuilt: bool,
    /// Release 1 writes none, and ignores it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Home>,
}

impl Description {
    /// One with a new id.
    pub fn fresh(rebuilt: bool, home: Option<Home>) -> Self {
        let id = BackingId(u128::from_le_bytes(random_bytes()));
        Self { version: VERSION, features: 0, id, rebuilt, home }
    }

    pub fn text(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain fields can be encoded")
    }
}

#[derive(Debug)]
pub struct Backing {
    path: PathBuf,
    root: OwnedFd,
    pub(super) state: OwnedFd,
    pub(super) audience: Audience,
    pub(super) magic: u64,
    is_ceph_fuse: bool,
    /// With its text. Both are kept once read, so that they can be put back after a purge.
    pub(super) description: OnceLock<(Description, Vec<u8>)>,
    pub(super) key: OnceLock<[u8; 32]>,
    /// The backing has shown that it cannot copy by itself.
    pub(super) copies_in_vain: AtomicBool,
}

impl Backing {
    /// Opens the backing at `path`, setting it up if no rank has yet.
    pub fn create(path: &Path) -> Result<Self> {
        Self::create_under(path, 0o077)
    }

    /// The same, for a user whose `umask` may make it a group's.
    pub fn create_under(path: &Path, umask: u32) -> Result<Self> {
        let path = canonical(path)?;
        refuse_inside_state(&path)?;
        if !is_set_up(&path)? {
            set_up(&path, umask)?;
        }
        Self::open(&path)
    }

    /// Fails if [`Backing::create`] would, because of a backing around `path`.
    pub fn check_nesting(path: &Path) -> Result<()> {
        let path = canonical(path)?;
        refuse_inside_state(&path)?;
        if is_set_up(&path)? { Ok(()) } else { refuse_inside_busy(&path) }
    }

    /// Opens a backing that has been mounted before. A rank must [`Backing::mend`] it too.
    pub fn open(path: &Path) -> Result<Self> {
        let path = canonical(path)?;
        let dir = path.join(STATE_DIR);
        let meta =
            fs::symlink_metadata(&dir).context(|| format!("{path:?} is not a plaitfs backing"))?;
        let root = open_dir(CWD, &path).context(|| format!("cannot open the backing {path:?}"))?;
        let group = stat_afresh(&root, "")?.stx_gid;
        audience_of(&path, &meta, group)?;
        let state =
            File::from(open_dir(&root, STATE_DIR).context(|| format!("cannot open {dir:?}"))?);
        // What was looked at may have been replaced since.
        let (audience, state) = (audience_of(&path, &state.metadata()?, group)?, state.into());
        let magic = rustix::fs::fstatfs(&root)?.f_type as u64;
        let has = |name| rustix::fs::fgetxattr(&root, name, &mut [0_u8; 32]).is_ok();
        let is_ceph_fuse = magic == FUSE_MAGIC && has("ceph.dir.entries");
        let (description, key, copies_in_vain) = Default::default();
        let backing = Self {
            path,
            root,
            state,
            audience,
            magic,
            is_ceph_fuse,
            description,
            key,
            copies_in_vain,
        };
        backing.read_description().map(|()| backing)
    }

    pub(super) fn read_description(&self) -> Result<()> {
        if self.description.get().is_some() {
            return Ok(());
        }
        let Some(text) = self.read_top(DESCRIPTION)? else { return Ok(()) };
        let file = self.path.join(STATE_DIR).join(DESCRIPTION);
        let description: Description = serde_json::from_slice(&text)
            .map_err(|error| Error::damaged(format!("{file:?} is damaged: {error}")))?;
        if description.version > VERSION || description.features != 0 {
            return Err(too_new(format_args!(
                "backing {:?} (format version {})",
                self.path, description.version
            )));
        }
        self.description.get_or_init(|| (description, text));
        Ok(())
    }

    /// None if the file has been purged.
    pub(super) fn read_top(&self, name: &'static str) -> Result<Option<Vec<u8>>> {
        let read = || {
            let (file, mut bytes) =
                (self.open_entry(&Name::top(name), OFlags::RDONLY)?, Vec::new());
            File::from(file).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        self.unless_absent(&Name::top(name), read)
            .context(|| format!("cannot read {:?}", self.path.join(STATE_DIR).join(name)))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Zero, which no journal is bound to, between a purge and [`Backing::mend`].
    pub fn id(&self) -> BackingId {
        self.description.get().map(|(description, _)| description.id).unwrap_or_default()
    }

    /// Whether journals from before a purge know the backing by another id.
    pub fn is_rebuilt(&self) -> bool {
        self.description.get().is_some_and(|(description, _)| description.rebuilt)
    }

    /// The secret that authenticates messages between this backing's ranks.
    pub fn key(&self) -> Result<[u8; 32]> {
        if let Some(key) = self.key.get() {
            return Ok(*key);
        }
        let file = self.path.join(STATE_DIR).join(KEY);
        let purged =
            || Error::new(Errno::NOENT, format!("{file:?} is gone; a mount makes it again"));
        let key = self.read_top(KEY)?.ok_or_else(purged)?.try_into();
        let key = key.map_err(|_| Error::damaged(format!("{file:?} is not 32 bytes long")))?;
        Ok(*self.key.get_or_init(|| key))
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
    /// client would widen a write to its cached page, over other ranks' bytes. `ceph-fuse` can go on
    /// showing a page that was read before another rank had filled it.
    pub fn uncached(&self) -> OFlags {
        if self.magic == NFS_MAGIC || self.is_ceph_fuse { OFlags::DIRECT } else { OFlags::empty() }
    }
}

/// `state` describes `.plait`, and `group` is that of the backing itself.
fn audience_of(backing: &Path, state: &Metadata, group: u32) -> Result<Audience> {
    let (user, owner) = (rustix::process::geteuid().as_raw(), state.uid());
    let message = if state.is_dir() && state.mode() & 0o2057 == 0o2050 && state.gid() == group {
        return Ok(Audience::Group(group));
    } else if owner != user {
        format!(
            "the backing {backing:?} belongs to user id {owner}, not {user}; use it as that user"
        )
    } else if !state.is_dir() || state.mode() & 0o077 != 0 {
        let dir = backing.join(STATE_DIR);
        format!("{dir:?} must be a directory that only its owner can use; run chmod 700 on it")
    } else {
        return Ok(Audience::User);
    };
    Err(Error::new(Errno::ACCESS, message))
}

fn canonical(path: &Path) -> Result<PathBuf> {
    let found = fs::canonicalize(path).context(|| format!("cannot find the backing {path:?}"))?;
    if !found.is_dir() {
        return Err(Error::new(Errno::NOTDIR, format!("the backing {path:?} is not a directory")));
    }
    Ok(found)
}

/// An empty `.plait` is only a claim; see [`set_up`].
fn is_set_up(backing: &Path) -> Result<bool> {
    let dir = backing.join(STATE_DIR);
    let root = open_dir(CWD, backing).context(|| format!("cannot open the backing {backing:?}"))?;
    match unless_absent(&root, &Name::top(STATE_DIR), || names_in(&root, STATE_DIR)) {
        Ok(names) => Ok(names.is_some_and(|names| !names.is_empty())),
        // Opening the backing explains these.
        Err(error) if matches!(error.errno(), Errno::ACCESS | Errno::NOTDIR) => Ok(true),
        Err(error) => Err(error).context(|| format!("cannot list {dir:?}")),
    }
}

/// Prepares the whole directory under another name, so that ranks that start together agree on one.
///
/// It takes the place of an empty one, which tells the mounts of any backing around this one to keep out.
/// Those that began too early to see that have their cards by the second check. The claim can be taken
/// back safely, since only an empty directory can be removed.
fn set_up(backing: &Path, umask: u32) -> Result<()> {
    let doing = || format!("cannot create {STATE_DIR} in the backing {backing:?}");
    let root = open_dir(CWD, backing).context(doing)?;
    let audience = Audience::of_new(&root, umask).context(doing)?;
    let prepared = format!("{STATE_DIR}.{}", BackingId(u128::from_le_bytes(random_bytes())));
    let placed = (|| {
        refuse_inside_busy(backing)?;
        let state = prepare(&root, &prepared, audience).context(doing)?;
        fitness::check(backing, state.as_fd(), "check")?;
        match mkdirat(&root, STATE_DIR, audience.dir_mode()) {
            Err(Errno::EXIST) => {}
            claimed => claimed.context(doing)?,
        }
        refuse_inside_busy(backing)?;
        renameat(&root, &prepared, &root, STATE_DIR).context(doing)
    })();
    if placed.is_err() {
        discard(&root, &prepared);
        let _ = unlinkat(&root, STATE_DIR, AtFlags::REMOVEDIR);
        if is_set_up(backing) != Ok(true) {
            return placed;
        }
    }
    fsync(root).context(doing)
}

fn prepare(root: &OwnedFd, name: &str, audience: Audience) -> Result<OwnedFd> {
    mkdirat(root, name, audience.dir_mode())?;
    let state = open_dir(root, name)?;
    DIRS.iter().try_for_each(|dir| mkdirat(&state, *dir, audience.dir_mode()))?;
    let description = Description::fresh(false, Some(Home::of(&state)?));
    write_new(&state, DESCRIPTION, &description.text(), audience.file_mode())?;
    write_new(&state, KEY, &random_bytes::<32>(), audience.file_mode())?;
    fsync(&state)?;
    Ok(state)
}

/// Removes only what [`prepare`] makes, since someone may have put another directory in its place.
fn discard(root: &OwnedFd, name: &str) {
    if let Ok(state) = open_dir(root, name) {
        DIRS.iter().for_each(|dir| _ = unlinkat(&state, *dir, AtFlags::REMOVEDIR));
        [DESCRIPTION, KEY].iter().for_each(|file| _ = unlinkat(&state, *file, AtFlags::empty()));
    }
    let _ = unlinkat(root, name, AtFlags::REMOVEDIR);
}

/// Creates a file, and syncs it.
pub(super) fn write_new(dir: impl AsFd, name: &str, bytes: &[u8], mode: Mode) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(dir, name, flags, mode)?);
    file.write_all(bytes)?;
    Ok(file.sync_all()?)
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
