//! Moves a main file to a fresh inode: the only time that the protocol touches a user's directory.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use walkdir::{DirEntryExt, WalkDir};

use super::Backing;
use crate::Result;
use crate::format::layout::{Name, STATE_DIR};

/// The kernel's limit on an attribute's value, and on the list of names.
const XATTR_MAX: usize = 64 << 10;

impl Backing {
    pub(super) fn copy(&self, from: &Name, to: &Name, len: u64) -> Result<()> {
        let source = self.open_file(from, OFlags::RDONLY)?;
        self.refresh(&source)?;
        let copy = self.open_file(to, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        let mut buffer = vec![0; 1 << 20];
        let mut offset = 0;
        while offset < len {
            let wanted = buffer.len().min((len - offset) as usize);
            let count = source.read_at(&mut buffer[..wanted], offset)?;
            if count == 0 {
                break;
            }
            if buffer[..count].iter().any(|byte| *byte != 0) {
                copy.write_all_at(&buffer[..count], offset)?;
            }
            offset += count as u64;
        }
        copy.set_len(len)?;
        copy_attributes(&source, &copy)?;
        Ok(copy.sync_all()?)
    }

    pub(super) fn replace(&self, swap: &Name, old: &Name, path: &[u8]) -> Result<()> {
        self.stat(swap)?;
        let old = self.stat(old)?;
        let named = |path: &Path| {
            let (dir, name) =
                (self.open_beneath(path.parent()?).ok()?, path.file_name()?.to_owned());
            (fs::statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW).ok()?.st_ino == old.inode)
                .then_some((dir, name))
        };
        let search = || {
            self.walk()
                .flatten()
                .find(|(inode, _)| *inode == old.inode)
                .and_then(|(_, path)| named(&path))
        };
        match named(Path::new(OsStr::from_bytes(path))).or_else(search) {
            Some((dir, name)) => {
                fs::renameat(&self.state, swap.as_str(), &dir, &name)?;
                Ok(fs::fsync(fs::openat(
                    &dir,
                    c".",
                    OFlags::DIRECTORY | OFlags::CLOEXEC,
                    Mode::empty(),
                )?)?)
            }
            None => Ok(fs::unlinkat(&self.state, swap.as_str(), AtFlags::empty())?),
        }
    }

    /// Opens a directory of the backing by a path that may hold neither `..` nor a symbolic link.
    pub fn open_beneath(&self, path: &Path) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut dir = fs::openat(self.root(), c".", flags, Mode::empty())?;
        for component in path.components() {
            let Component::Normal(name) = component else { return Err(Errno::ACCESS.into()) };
            dir = fs::openat(&dir, name, flags, Mode::empty())?;
        }
        Ok(dir)
    }

    /// The inode number and path, from the top of the backing, of each of the user's regular files.
    pub fn walk(&self) -> impl Iterator<Item = Result<(u64, PathBuf)>> + '_ {
        let entries = WalkDir::new(self.path()).same_file_system(true).into_iter();
        let users =
            entries.filter_entry(|entry| entry.depth() != 1 || entry.file_name() != STATE_DIR);
        users.filter_map(|entry| match entry {
            Ok(entry) if !entry.file_type().is_file() => None,
            Ok(entry) => {
                Some(Ok((entry.ino(), entry.path().strip_prefix(self.path()).ok()?.to_owned())))
            }
            Err(error) => Some(Err(std::io::Error::from(error).into())),
        })
    }
}

/// Only root can give a file away, and some attributes are privileged: the copy does without those.
fn copy_attributes(source: &File, copy: &File) -> Result<()> {
    let meta = source.metadata()?;
    let _ = fchown(copy, Some(meta.uid()), Some(meta.gid()))
        .or_else(|_| fchown(copy, None, Some(meta.gid())));
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let len = fs::flistxattr(source, &mut names[..]).unwrap_or(0);
    for name in names[..len].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(len) = fs::fgetxattr(source, name, &mut value[..]) {
            let _ = fs::fsetxattr(copy, name, &value[..len], XattrFlags::empty());
        }
    }
    Ok(copy.set_permissions(meta.permissions())?)
}
