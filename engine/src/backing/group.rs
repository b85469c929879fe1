//! A backing that a group shares. Any member can put anything in `.plait`, so there a daemon follows no symbolic
//! link, and uses no file that the group could not use by itself.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::dirents::stat_afresh;
use super::{Backing, fd_path};
use crate::format::layout::Name;

/// Rights, as in one digit of a mode.
pub const READ: u16 = 4;
pub const READ_WRITE: u16 = 6;
pub const SEARCH: u16 = 1;
const WRITE_SEARCH: u16 = 3;

const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
/// Tags of an ACL's entries.
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
/// Room for 511 entries. A longer ACL counts as a refusal.
const MAX_ACL: usize = 4096;

/// Who may use `.plait`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    User,
    Group(u32),
}

impl Audience {
    /// For a new backing: its group, if the files that this user makes there are that group's to write.
    pub(super) fn of_new(root: &OwnedFd, umask: u32) -> Result<Self> {
        let stat = stat_afresh(root, "")?;
        if stat.stx_mode & 0o2070 != 0o2070 || rustix::process::geteuid().is_root() {
            return Ok(Self::User);
        }
        let by_umask = !umask as u16 >> 3;
        let rights = acl_rights(root.as_fd(), DEFAULT_ACL, stat.stx_gid)?.unwrap_or(by_umask);
        Ok(if rights & READ_WRITE == READ_WRITE { Self::Group(stat.stx_gid) } else { Self::User })
    }

    pub(super) fn dir_mode(self) -> Mode {
        Mode::from_raw_mode(if self == Self::User { 0o700 } else { 0o2770 })
    }

    pub(super) fn file_mode(self) -> Mode {
        Mode::from_raw_mode(if self == Self::User { 0o600 } else { 0o660 })
    }

    /// Whether a file's mode gives all of them these rights. An ACL may still take some away.
    pub fn may_have(self, rights: u16, stat: &Statx) -> bool {
        let Self::Group(group) = self else { return true };
        stat.stx_mode >> if stat.stx_gid == group { 3 } else { 0 } & rights == rights
    }

    /// Fails with `EACCES` unless all of them have these rights to a file or a directory.
    pub fn ensure(self, rights: u16, fd: impl AsFd) -> Result<()> {
        let Self::Group(group) = self else { return Ok(()) };
        let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        let granted = (kind.is_file() || kind.is_dir())
            && self.may_have(rights, &stat)
            && (stat.stx_gid != group
                || acl_rights(fd.as_fd(), ACCESS_ACL, group)?
                    .is_none_or(|it| it & rights == rights));
        if granted { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

/// What an ACL gives the file's own group. With one, the group's digit of the mode is only a limit.
fn acl_rights(fd: BorrowedFd<'_>, which: &str, group: u32) -> Result<Option<u16>> {
    let mut acl = [0; MAX_ACL];
    let len = match fs::getxattr(fd_path(fd), which, &mut acl[..]) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => return Ok(None),
        Err(Errno::RANGE) => return Ok(Some(0)),
        len => len?,
    };
    let (mut rights, mut mask) = (0, 7);
    for entry in acl[..len].get(4..).unwrap_or_default().chunks_exact(8) {
        let [tag, allowed] = [0, 2].map(|at| u16::from_le_bytes([entry[at], entry[at + 1]]));
        match tag {
            OWNING_GROUP => rights |= allowed,
            NAMED_GROUP if entry[4..] == group.to_le_bytes() => rights |= allowed,
            MASK => mask = allowed,
            _ => {}
        }
    }
    Ok(Some(rights & mask))
}

impl Backing {
    pub fn audience(&self) -> Audience {
        self.audience
    }

    /// Gives `call` a directory and a path from it, in which only the last step can be a symbolic link.
    pub(super) fn at<T>(
        &self,
        name: &Name,
        call: impl FnOnce(BorrowedFd<'_>, &str) -> Result<T>,
    ) -> Result<T> {
        let split = name.as_str().rsplit_once('/').filter(|_| self.audience != Audience::User);
        let Some((steps, leaf)) = split else { return call(self.state.as_fd(), name.as_str()) };
        let (mut dir, flags) = (
            None::<OwnedFd>,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        );
        for step in steps.split('/') {
            dir =
                Some(fs::openat(dir.as_ref().unwrap_or(&self.state), step, flags, Mode::empty())?);
        }
        call(dir.as_ref().unwrap_or(&self.state).as_fd(), leaf)
    }

    /// The same, for a call on two names.
    pub(super) fn between<T>(
        &self,
        (from, to): (&Name, &Name),
        call: impl FnOnce(BorrowedFd<'_>, &str, BorrowedFd<'_>, &str) -> Result<T>,
    ) -> Result<T> {
        self.at(from, |from_dir, from| self.at(to, |to_dir, to| call(from_dir, from, to_dir, to)))
    }

    /// Fails unless the group can reach the file at a path from the top of the backing, and read and write it.
    pub fn ensure_shared(&self, path: &[u8]) -> crate::Result<()> {
        if self.audience == Audience::User {
            return Ok(());
        }
        let path = Path::new(OsStr::from_bytes(path));
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(Errno::ACCESS)?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::openat(self.open_beneath(dir)?, name, flags, Mode::empty())?;
        Ok(self.audience.ensure(READ_WRITE, file)?)
    }

    /// Fails unless the group can change the names in a directory.
    pub(super) fn ensure_changeable(&self, dir: &OwnedFd) -> Result<()> {
        self.audience.ensure(WRITE_SEARCH, dir)
    }
}
