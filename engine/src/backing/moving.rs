//! Moves a main file to a fresh inode: the only time that the protocol touches a user's directory.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;
use walkdir::{DirEntryExt, WalkDir};

use super::dirents::stat_afresh;
use super::group::SEARCH;
use super::{Backing, Output};
use crate::format::layout::{Name, STATE_DIR, move_marker};
use crate::{Error, FileKey, Result};

/// The kernel's limit on an attribute's value, and on the list of names.
const XATTR_MAX: usize = 64 << 10;

impl Backing {
    pub(super) fn copy(&self, from: &Name, to: &Name, range: &Range<u64>) -> Result<()> {
        let source = self.open_file(from, OFlags::RDONLY)?;
        self.refresh(&source)?;
        let create = if range.start == 0 { OFlags::CREATE | OFlags::EXCL } else { OFlags::empty() };
        let copy = self.open_file(to, OFlags::WRONLY | create)?;
        let mut buffer = vec![0; 1 << 20];
        let mut offset = range.start;
        while offset < range.end {
            let wanted = buffer.len().min((range.end - offset) as usize);
            let count = source.read_at(&mut buffer[..wanted], offset)?;
            if count == 0 {
                break;
            }
            if buffer[..count].iter().any(|byte| *byte != 0) {
                copy.write_all_at(&buffer[..count], offset)?;
            }
            offset += count as u64;
        }
        copy.set_len(range.end)?;
        copy_attributes(&source, &copy)?;
        Ok(copy.sync_all()?)
    }

    /// The directory of a path from a frame, opened, and the name in it.
    fn users_place<'a>(&self, path: &'a [u8]) -> Result<(OwnedFd, &'a OsStr)> {
        let path = Path::new(OsStr::from_bytes(path));
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(Errno::ACCESS)?;
        Ok((self.open_beneath(dir)?, name))
    }

    /// The same, to change a name.
    fn changeable_place<'a>(&self, path: &'a [u8]) -> Result<(OwnedFd, &'a OsStr)> {
        let (dir, name) = self.users_place(path)?;
        self.ensure_changeable(&dir)?;
        Ok((dir, name))
    }

    pub(super) fn find(&self, inode: u64, path: &[u8]) -> Result<Option<Vec<u8>>> {
        if self.users_place(path).is_ok_and(|(dir, name)| inode_at(&dir, name) == Ok(inode)) {
            return Ok(Some(path.to_vec()));
        }
        // Most renames stay in their directory, or close to it.
        let mut searched = self.path().join(STATE_DIR);
        let near = Path::new(OsStr::from_bytes(path)).ancestors().skip(1);
        for dir in
            near.filter(|dir| self.open_beneath(dir).is_ok()).map(|dir| self.path().join(dir))
        {
            let entries = WalkDir::new(&dir).same_file_system(true).into_iter();
            let found = entries
                .filter_entry(|entry| entry.path() != searched && entry.file_name() != STATE_DIR)
                .flatten()
                .find(|entry| entry.file_type().is_file() && entry.ino() == inode);
            if let Some(entry) = found {
                let path = entry.path().strip_prefix(self.path()).expect("the walk stays inside");
                let path = path.as_os_str().as_bytes();
                return self.ensure_shared(path).map(|()| Some(path.to_vec()));
            }
            searched = dir;
        }
        // A walk can miss a file that is being renamed, and passes over what it cannot read.
        match self.prove_deleted([(inode, FileKey(inode))].into())?.is_empty() {
            true => Err(Error::new(Errno::AGAIN, "it is being renamed")),
            false => Ok(None),
        }
    }

    pub(super) fn replace(&self, swap: &Name, inode: u64, path: &[u8]) -> Result<()> {
        let (dir, name) = self.changeable_place(path)?;
        self.ensure_shared(path)?;
        let (fresh, marker) = (self.stat(swap)?.inode, move_marker(name.as_bytes()));
        // The client may hide the old file first. A mount that would then create the name looks for this.
        if self.hides_open_files() && inode_at(&dir, &marker) != Ok(fresh) {
            let _ = fs::unlinkat(&dir, &marker, AtFlags::empty());
            self.at(swap, |from, swap| fs::linkat(from, swap, &dir, &marker, AtFlags::empty()))?;
        }
        if inode_at(&dir, name)? != inode {
            return Err(Error::new(Errno::STALE, "the file was renamed meanwhile"));
        }
        Ok(self.at(swap, |from, swap| fs::renameat(from, swap, &dir, name))?)
    }

    pub(super) fn reclaim(&self, swap: &Name, path: &[u8]) -> Result<Output> {
        let fresh = self.stat(swap)?.inode;
        let reclaimed = self.changeable_place(path).and_then(|(dir, name)| {
            if inode_at(&dir, move_marker(name.as_bytes()))? != fresh {
                return Ok(Output::Occupied);
            }
            match inode_at(&dir, name) {
                Err(Errno::NOENT) => {
                    self.at(swap, |from, swap| fs::renameat(from, swap, &dir, name))?
                }
                found => return Ok(found.map(|_| Output::Occupied)?),
            }
            Ok(Output::Done)
        });
        // The caller then keeps the file elsewhere, so a wrong `ENOENT` loses nothing.
        reclaimed.or_else(|error| {
            if error.errno() == Errno::NOENT { Ok(Output::Occupied) } else { Err(error) }
        })
    }

    pub(super) fn unmark(&self, inode: u64, path: &[u8]) -> Result<()> {
        let Some((dir, name)) =
            self.hides_open_files().then(|| self.changeable_place(path).ok()).flatten()
        else {
            return Ok(());
        };
        let marker = move_marker(name.as_bytes());
        match inode_at(&dir, &marker) {
            Ok(found) if found == inode => Ok(fs::unlinkat(&dir, &marker, AtFlags::empty())?),
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens a directory of the backing by a path that may hold neither `..` nor a symbolic link, nor a directory
    /// that its group cannot search.
    pub fn open_beneath(&self, path: &Path) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut dir = fs::openat(self.root(), c".", flags, Mode::empty())?;
        for component in path.components() {
            let Component::Normal(name) = component else { return Err(Errno::ACCESS.into()) };
            dir = fs::openat(&dir, name, flags, Mode::empty())?;
            self.audience.ensure(SEARCH, &dir)?;
        }
        Ok(dir)
    }
}

/// As the server has it now.
fn inode_at(dir: &OwnedFd, name: impl AsRef<Path>) -> rustix::io::Result<u64> {
    stat_afresh(dir, "")?;
    Ok(stat_afresh(dir, name)?.stx_ino)
}

/// Gives None for what this user may not do, or this backing does not have.
fn if_allowed<T>(outcome: rustix::io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP | Errno::NODATA) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// Only root can give a file away, and some attributes are privileged: the copy does without those.
fn copy_attributes(source: &File, copy: &File) -> Result<()> {
    let meta = source.metadata()?;
    let (uid, gid) = (Uid::from_raw(meta.uid()), Gid::from_raw(meta.gid()));
    let mut mode = Mode::from_raw_mode(meta.mode());
    if if_allowed(fs::fchown(copy, Some(uid), Some(gid)))?.is_none() {
        // Otherwise another user's program would come to run as this one.
        mode -= Mode::SUID | Mode::SGID;
        if_allowed(fs::fchown(copy, None, Some(gid)))?;
    }
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let len = if_allowed(fs::flistxattr(source, &mut names[..]))?.unwrap_or(0);
    for name in names[..len].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let copied = fs::fgetxattr(source, name, &mut value[..])
            .and_then(|len| fs::fsetxattr(copy, name, &value[..len], XattrFlags::empty()));
        // A security module, or the file's own mode, may refuse. An ACL must not be lost so.
        if copied != Err(Errno::ACCESS) || name.starts_with(b"system.") {
            if_allowed(copied)?;
        }
    }
    Ok(fs::fchmod(copy, mode)?)
}
