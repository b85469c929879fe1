//! Reads directories so that the result can prove that a name is absent, which no errno does: a client
//! that is reconnecting gives `ENOENT` and `ESTALE` for names that are there.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, FileType, Mode, OFlags, RawDir, Statx, StatxFlags};
use rustix::io::Errno;

use super::Backing;
use crate::format::layout::Name;
use crate::{Context, Error, FileKey, Result};

/// How often a call is made while it misses a name that its directory still has.
const TRIES: u32 = 3;

pub(super) struct Dirent {
    pub name: OsString,
    pub inode: u64,
    pub kind: FileType,
}

pub(super) fn open_dir(at: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(at, path.as_ref(), flags, Mode::empty())
}

/// Asks the server, not the client's cache. An empty path means `at` itself.
pub(super) fn stat_afresh(at: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    fs::statx(at, path.as_ref(), flags | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)
}

/// All the entries of a newly opened directory, `.` and `..` among them.
pub(super) fn read_dirents(dir: &OwnedFd) -> Result<Vec<Dirent>> {
    // The first makes a client notice changes, and the second drops names that it would still trust.
    stat_afresh(dir, "")?;
    let _ = fs::fadvise(dir, 0, None, Advice::DontNeed);
    let (mut buffer, mut dirents) = (Vec::with_capacity(32 << 10), Vec::new());
    // Every other reader of directories takes `ENOENT` for the end.
    let mut raw = RawDir::new(dir, buffer.spare_capacity_mut());
    while let Some(entry) = raw.next().transpose()? {
        let name = OsString::from_vec(entry.file_name().to_bytes().to_vec());
        dirents.push(Dirent { name, inode: entry.ino(), kind: entry.file_type() });
    }
    if dirents.iter().all(|dirent| dirent.name != ".") {
        return Err(Error::new(Errno::IO, "the listing was cut short"));
    }
    Ok(dirents)
}

/// The names in a directory, hidden ones too.
pub(super) fn names_in(at: impl AsFd, path: impl AsRef<Path>) -> Result<Vec<String>> {
    let dirents = read_dirents(&open_dir(at, path)?)?;
    let names = dirents.iter().map(|dirent| dirent.name.to_string_lossy().into_owned());
    Ok(names.filter(|name| name != "." && name != "..").collect())
}

/// Calls `attempt` on a relative `path` below `top`. Gives None only if a listing lacks that path.
pub(super) fn unless_absent<T>(
    top: &OwnedFd,
    path: &str,
    attempt: &dyn Fn() -> Result<T>,
) -> Result<Option<T>> {
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if error.is_missing() => {}
            outcome => return outcome.map(Some),
        }
        let (siblings, entry) = match path.rsplit_once('/') {
            Some((dir, entry)) => (unless_absent(top, dir, &|| names_in(top, dir))?, entry),
            None => (Some(names_in(top, ".")?), path),
        };
        if siblings.iter().flatten().all(|sibling| sibling != entry) {
            return Ok(None);
        }
    }
    attempt().map(Some)
}

impl Backing {
    /// Gives None if `attempt` misses `name`, and a listing confirms that it is gone.
    pub fn unless_absent<T>(
        &self,
        name: &Name,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<Option<T>> {
        unless_absent(&self.state, name.as_str(), &attempt)
    }

    /// Like [`Backing::list`], of a directory that a purge or another rank may have removed.
    pub fn list_if_any(&self, dir: &Name) -> Result<Vec<String>> {
        let names = self.unless_absent(dir, || names_in(&self.state, dir.as_str()));
        let names = names.context(|| format!("cannot list {dir}"))?.into_iter().flatten();
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }

    /// The files that have a directory in `files`, `pointers` or `readers`.
    pub fn keys_in(&self, top: &'static str) -> Result<Vec<FileKey>> {
        let names = self.list_if_any(&Name::top(top))?;
        Ok(names.iter().filter_map(|name| name.parse().ok().map(FileKey)).collect())
    }

    /// Removes a file or an empty directory. Gives false if it was gone, or is a directory with entries.
    pub fn remove_entry(&self, name: &Name) -> Result<bool> {
        let unlink = |flags| fs::unlinkat(&self.state, name.as_str(), flags);
        let remove = || match unlink(AtFlags::empty()) {
            Err(Errno::ISDIR) => match unlink(AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
                removed => Ok(removed.map(|()| true)?),
            },
            removed => Ok(removed.map(|()| true)?),
        };
        Ok(self.unless_absent(name, remove).context(|| format!("cannot remove {name}"))?
            == Some(true))
    }
}
