//! Performs the protocol's operations on a real filesystem. No descriptor outlives an operation.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use futures::FutureExt;
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::caches::{drop_cached, refresh_attributes};
use super::group::{Audience, READ, READ_WRITE};
use super::{Anchor, Backing, Op, Output, Stat, birth_of, fd_path, random_bytes};
use crate::format::layout::{DIRS, FILES, Name, is_leftover};
use crate::format::listing::Listing;
use crate::store::{Disk, Store};
use crate::{Context, Error, FileKey, RankId, Result};

/// How often a name that keeps changing is listed, to sync it.
const MAX_CHASES: u32 = 1000;

/// The backing starts to store this much of a write while the next is being copied to its cache.
const PIECE: usize = 1 << 20;

/// Sets both of a file's times to the present, on the clock of whatever stores it.
pub const TOUCH: Timestamps = {
    let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
    Timestamps { last_access: now, last_modification: now }
};

/// Fills `buffer`, and gives the count, which is short only at the end of the file.
pub fn read_into(file: &File, buffer: &mut [u8], offset: u64) -> std::io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}

pub(super) fn read_fully(file: &File, offset: u64, len: usize) -> Result<Bytes> {
    let mut bytes = vec![0; len];
    let filled = read_into(file, &mut bytes, offset)?;
    bytes.truncate(filled);
    Ok(bytes.into())
}

pub(super) fn write_extents(file: &File, extents: &[(u64, Bytes)]) -> Result<Output> {
    for (offset, bytes) in extents {
        for (at, piece) in (*offset..).step_by(PIECE).zip(bytes.chunks(PIECE)) {
            file.write_all_at(piece, at)?;
            if piece.len() == PIECE {
                // SAFETY: it takes only numbers. It is a hint, whose errors the sync would meet too.
                unsafe {
                    libc::sync_file_range(
                        file.as_raw_fd(),
                        at as _,
                        PIECE as _,
                        libc::SYNC_FILE_RANGE_WRITE,
                    )
                };
            }
        }
    }
    if !extents.is_empty() {
        file.sync_data()?;
    }
    Ok(Output::Done)
}

fn stat_of(fd: BorrowedFd<'_>) -> Result<Stat> {
    let wanted = StatxFlags::INO | StatxFlags::SIZE | StatxFlags::NLINK | StatxFlags::BTIME;
    let stat = fs::statx(fd, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, wanted)?;
    Ok(Stat {
        inode: stat.stx_ino,
        birth: birth_of(fd, &stat),
        size: stat.stx_size,
        links: stat.stx_nlink,
    })
}

fn descriptor(anchor: &Anchor) -> Result<BorrowedFd<'_>> {
    Ok(anchor.fd.as_ref().ok_or(Errno::BADF)?.as_fd())
}

impl Disk for Backing {
    async fn perform(&self, op: Op) -> Result<Output> {
        self.perform(&op)
    }
}

impl Backing {
    pub fn perform(&self, op: &Op) -> Result<Output> {
        match self.dispatch(op) {
            Err(error) if error.is_missing() && self.remake_dir_for(op) => self.dispatch(op),
            outcome => outcome,
        }
        .context(|| format!("cannot {op}"))
    }

    /// Runs a question to the store, whose operations are all over when they return.
    pub fn ask<T>(&self, question: impl AsyncFnOnce(Store<'_, Self>) -> T) -> T {
        question(Store(self)).now_or_never().expect("nothing waits")
    }

    /// A purge of scratch space takes empty directories. Says whether `op` was for one, which is back now.
    fn remake_dir_for(&self, op: &Op) -> bool {
        let (Op::MakeDir(name)
        | Op::Write { name, create: true, .. }
        | Op::Rename { to: name, .. }
        | Op::Copy { to: name, .. }) = op
        else {
            return false;
        };
        let (dir, _) = name.split();
        DIRS.contains(&dir.as_str())
            && fs::mkdirat(&self.state, dir.as_str(), self.audience.dir_mode()).is_ok()
            && fs::fsync(&self.state).is_ok()
    }

    fn dispatch(&self, op: &Op) -> Result<Output> {
        match op {
            Op::List(name) => return self.list(name).map(Output::Names),
            Op::Lookup(name) => self.look_up(name)?,
            Op::Touch(name) => drop(self.touch(name)?),
            Op::Date(name, date) => self.set_date(name, *date)?,
            Op::Stat(name) => return self.stat(name).map(Output::Stat),
            Op::StatOpen(anchor) => return stat_of(descriptor(anchor)?).map(Output::Stat),
            Op::Read { name, offset, len } => {
                return self.read(name, *offset, *len).map(Output::Bytes);
            }
            Op::ReadOpen { anchor, offset, len } => {
                let file = File::from(descriptor(anchor)?.try_clone_to_owned()?);
                if self.has_stale_attributes() {
                    drop_cached(&file)?;
                }
                return read_fully(&file, *offset, *len).map(Output::Bytes);
            }
            Op::Write { name, create, extents } => {
                let create = if *create { OFlags::CREATE } else { OFlags::empty() };
                return write_extents(&self.open_file(name, OFlags::WRONLY | create)?, extents);
            }
            Op::Append { name, extents, staged } => return self.append(name, extents, staged),
            Op::Trim { name, len } => self.open_file(name, OFlags::WRONLY)?.set_len(*len)?,
            Op::SetLen { name, len } => {
                let file = self.open_file(name, OFlags::WRONLY)?;
                file.set_len(*len)?;
                file.sync_data()?;
            }
            Op::MakeDir(name) => {
                self.at(name, |dir, name| fs::mkdirat(dir, name, self.audience.dir_mode()))?
            }
            Op::SyncName(name) => self.sync_name(name)?,
            Op::SyncDir(name) => self.sync_dir(name)?,
            Op::Rename { from, to } => self.looking_again(from, || self.rename(from, to))?,
            Op::Link { from, to } => {
                self.looking_again(from, || {
                    self.between((from, to), |from_dir, from, dir, to| {
                        fs::linkat(from_dir, from, dir, to, AtFlags::empty())
                    })
                })?;
            }
            Op::Unlink(name) => self.unlink(name)?,
            Op::RemoveDir(name) => self.unlink_with(name, AtFlags::REMOVEDIR)?,
            Op::Pin { anchor, to } => {
                let file = fd_path(descriptor(anchor)?);
                self.looking_again(to, || {
                    self.at(to, |dir, to| {
                        fs::linkat(fs::CWD, &file, dir, to, AtFlags::SYMLINK_FOLLOW)
                    })
                })?;
            }
            Op::Copy { from, to, range } => self.copy(from, to, range)?,
            Op::Find { inode, path } => return self.find(*inode, path).map(Output::Path),
            Op::Replace { swap, inode, path } => self.replace(swap, *inode, path)?,
            Op::Reclaim { swap, path } => return self.reclaim(swap, path),
            Op::Unmark { inode, path } => self.unmark(*inode, path)?,
        }
        Ok(Output::Done)
    }

    /// The state directory of the file that has this inode number, following a move.
    pub fn look(&self, inode: u64) -> Result<Listing> {
        self.ask(async |store| store.look(inode).await)
    }

    /// The same, for a file whose links suggest that it has one. It may have to list every state.
    pub fn look_hard(&self, inode: u64) -> Result<Listing> {
        self.ask(async |store| store.look_hard(inode).await)
    }

    pub fn listing(&self, key: FileKey) -> Result<Listing> {
        self.ask(async |store| store.listing(key).await)
    }

    fn look_up(&self, name: &Name) -> rustix::io::Result<()> {
        self.looking_again(name, || {
            self.at(name, |dir, name| fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).map(drop))
        })
    }

    fn sync_name(&self, name: &Name) -> Result<()> {
        // Opened first, so that a server that has lost the name meanwhile fails the sync.
        let dir = self.open_entry(&name.split().0, OFlags::DIRECTORY)?;
        if self.syncs_directories() {
            self.look_up(name)?;
        } else {
            self.open_file(name, OFlags::RDONLY)?.sync_all()?;
        }
        Ok(fs::fsync(dir)?)
    }

    fn sync_dir(&self, name: &Name) -> Result<()> {
        if self.syncs_directories() {
            return Ok(fs::fsync(self.open_entry(name, OFlags::DIRECTORY)?)?);
        }
        // An entry that is renamed again meanwhile has to be caught under its next name.
        let mut tries = 1..MAX_CHASES;
        loop {
            let synced = self
                .list(name)?
                .first()
                .map_or(Err(Errno::NOENT.into()), |entry| self.sync_name(&name.join(entry)));
            if !synced.as_ref().is_err_and(Error::is_missing) || tries.next().is_none() {
                return synced;
            }
        }
    }

    /// Where a file that is open would only be hidden, it must not stay behind in its state directory.
    fn unlink(&self, name: &Name) -> rustix::io::Result<()> {
        if self.hides_open_files()
            && name.as_str().starts_with(FILES)
            && !is_leftover(name.split().1.as_bytes())
        {
            // No rank has this id, so `plait gc` clears what a failure leaves.
            let temp = Name::temp(RankId(u128::from_le_bytes(random_bytes())), 0);
            if self.rename(name, &temp).is_ok() {
                return self.unlink_with(&temp, AtFlags::empty());
            }
        }
        self.looking_again(name, || self.unlink_with(name, AtFlags::empty()))
    }

    pub(super) fn unlink_with(&self, name: &Name, flags: AtFlags) -> rustix::io::Result<()> {
        self.at(name, |dir, name| fs::unlinkat(dir, name, flags))
    }

    fn rename(&self, from: &Name, to: &Name) -> rustix::io::Result<()> {
        self.between((from, to), |from_dir, from, dir, to| fs::renameat(from_dir, from, dir, to))
    }

    pub fn stat(&self, name: &Name) -> Result<Stat> {
        let fd = if self.has_stale_attributes() {
            let file = self.open_file(name, OFlags::RDONLY)?;
            refresh_attributes(&file)?;
            file.into()
        } else {
            self.open_entry(name, OFlags::PATH)?
        };
        stat_of(fd.as_fd())
    }

    pub fn read(&self, name: &Name, offset: u64, len: usize) -> Result<Bytes> {
        let file = self.open_file(name, OFlags::RDONLY)?;
        self.refresh(&file)?;
        read_fully(&file, offset, len)
    }

    /// Opens a file for uncached I/O. A descriptor stays writable after a `chmod`, so records may be
    /// due for a file whose mode now forbids them: its owner lifts the mode for the moment of the open.
    pub fn open_file(&self, name: &Name, flags: OFlags) -> Result<File> {
        let flags = flags | self.uncached();
        match self.open_entry(name, flags) {
            Err(Errno::ACCESS) if self.audience == Audience::User => {
                let entry = self.open_entry(name, OFlags::PATH)?;
                let mode_now = || {
                    let fresh = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
                    fs::statx(&entry, c"", fresh, StatxFlags::MODE)
                        .map(|stat| Mode::from_raw_mode(stat.stx_mode.into()))
                };
                let mode = mode_now()?;
                let lifted = mode | Mode::RUSR | Mode::WUSR;
                // Otherwise another rank has it lifted just now, and puts it back.
                if mode != lifted {
                    fs::chmod(fd_path(&entry), lifted).map_err(|_| Errno::ACCESS)?;
                }
                let opened = self.open_entry(name, flags);
                // A mode that somebody has set meanwhile stays.
                if mode != lifted && mode_now()? == lifted {
                    fs::chmod(fd_path(&entry), mode)?;
                }
                Ok(opened?.into())
            }
            opened => Ok(opened?.into()),
        }
    }

    /// In a group's backing, fails unless the group could open it so too.
    pub fn open_entry(&self, name: &Name, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let mut how = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // It may be a FIFO.
        if self.audience != Audience::User {
            how |= OFlags::NONBLOCK;
        }
        let open =
            || self.at(name, |dir, name| fs::openat(dir, name, how, self.audience.file_mode()));
        let fd = self.looking_again(name, open)?;
        let rights = if flags & OFlags::RWMODE == OFlags::RDONLY { READ } else { READ_WRITE };
        self.audience.ensure(rights, &fd).map(|()| fd)
    }

    /// NFS remembers that a name was missing until it notices a change in the directory. Makes it look.
    pub(super) fn looking_again<T>(
        &self,
        name: &Name,
        attempt: impl Fn() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        match attempt() {
            Err(Errno::NOENT | Errno::STALE) if self.caches_names() => {
                let path = name.as_str();
                for (end, _) in path.match_indices('/') {
                    let _ = fs::statx(
                        &self.state,
                        &path[..end],
                        AtFlags::STATX_FORCE_SYNC,
                        StatxFlags::CTIME,
                    );
                }
                attempt()
            }
            outcome => outcome,
        }
    }
}
