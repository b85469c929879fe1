//! Reads directories whole and afresh, so that the [store](crate::store) can prove that a name is absent.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use futures::FutureExt;
use rustix::fs::{self, Advice, AtFlags, FileType, Mode, OFlags, RawDir, Statx, StatxFlags};
use rustix::io::Errno;

use super::{Backing, Op, Output, TOUCH};
use crate::format::layout::Name;
use crate::store::{Disk, Store};
use crate::{Context, Error, FileKey, Result};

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

/// NFS keeps a listing while the directory's time stands, which in version 3 two changes within a tick
/// allow. Under `nocto` it does not even look at that time.
pub(super) fn forget_listing(dir: &OwnedFd) -> rustix::io::Result<()> {
    stat_afresh(dir, "")?;
    fs::fadvise(dir, 0, None, Advice::DontNeed)
}

/// All the entries of a newly opened directory, `.` and `..` among them.
pub(super) fn read_dirents(dir: &OwnedFd) -> Result<Vec<Dirent>> {
    let (mut buffer, mut dirents) = (Vec::with_capacity(32 << 10), Vec::new());
    // Every other reader of directories takes `ENOENT` for the end.
    let mut raw = RawDir::new(dir, buffer.spare_capacity_mut());
    while let Some(entry) = raw.next().transpose()? {
        let name = OsString::from_vec(entry.file_name().to_bytes().to_vec());
        dirents.push(Dirent { name, inode: entry.ino(), kind: entry.file_type() });
    }
    if dirents.iter().all(|dirent| dirent.name != ".") {
        return Err(Error::new(Errno::NOENT, "the listing was cut short"));
    }
    Ok(dirents)
}

/// The names in a newly opened directory, hidden ones too.
pub(super) fn names_of(dir: &OwnedFd) -> Result<Vec<String>> {
    let names =
        read_dirents(dir)?.into_iter().map(|dirent| dirent.name.to_string_lossy().into_owned());
    Ok(names.filter(|name| name != "." && name != "..").collect())
}

pub(super) fn names_in(at: impl AsFd, path: impl AsRef<Path>) -> Result<Vec<String>> {
    let dir = open_dir(at, path)?;
    forget_listing(&dir)?;
    names_of(&dir)
}

/// Any directory, as far as a proof needs it.
struct Below<'a>(&'a OwnedFd);

impl Disk for Below<'_> {
    async fn perform(&self, op: Op) -> Result<Output> {
        match op {
            Op::List(name) => names_in(self.0, name.as_str()).map(Output::Names),
            Op::Touch(name) => Ok(fs::utimensat(self.0, name.as_str(), &TOUCH, AtFlags::empty())
                .map(|()| Output::Done)?),
            _ => unreachable!("no proof needs to {op}"),
        }
    }
}

/// As [`Store::unless_absent`], for a name below `top`.
pub(super) fn unless_absent<T>(
    top: &OwnedFd,
    name: &Name,
    attempt: impl Fn() -> Result<T>,
) -> Result<Option<T>> {
    let known = Store(&Below(top)).unless_absent(name, async || attempt()).now_or_never();
    Ok(known.expect("nothing waits")?.found())
}

impl Backing {
    /// See [`Store::unless_absent`].
    pub fn unless_absent<T>(
        &self,
        name: &Name,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.ask(async |store| store.unless_absent(name, async || attempt()).await)?.found())
    }

    /// All of a directory's names as the server has them, or an error.
    pub fn list(&self, name: &Name) -> Result<Vec<String>> {
        names_of(&self.looking_again(name, || {
            let dir = self.at(name, |dir, name| open_dir(dir, name))?;
            if self.caches_names() {
                forget_listing(&dir)?;
            }
            Ok(dir)
        })?)
    }

    /// Like [`Backing::list`], of a directory that a purge or another rank may have removed.
    pub fn list_if_any(&self, dir: &Name) -> Result<Vec<String>> {
        let names = self.unless_absent(dir, || self.list(dir));
        Ok(names.context(|| format!("cannot list {dir}"))?.unwrap_or_default())
    }

    /// The files that have a directory in `files`, `pointers` or `readers`.
    pub fn keys_in(&self, top: &'static str) -> Result<Vec<FileKey>> {
        let names = self.list_if_any(&Name::top(top))?;
        Ok(names.iter().filter_map(|name| name.parse().ok().map(FileKey)).collect())
    }

    /// Removes a file or an empty directory. Gives false if it was gone, or is a directory with entries.
    pub fn remove_entry(&self, name: &Name) -> Result<bool> {
        let unlink = |flags| self.unlink_with(name, flags);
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
