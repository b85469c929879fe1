//! Performs the protocol's operations on a real filesystem. No descriptor outlives an operation.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::caches::{drop_cached, refresh_attributes};
use super::{Backing, Op, Output, Stat, birth_of, fd_path};
use crate::format::layout::Name;
use crate::format::listing::Listing;
use crate::{Context, FileKey, Result};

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

fn read_fully(file: &File, offset: u64, len: usize) -> Result<Bytes> {
    let mut bytes = vec![0; len];
    let filled = read_into(file, &mut bytes, offset)?;
    bytes.truncate(filled);
    Ok(bytes.into())
}

impl Backing {
    pub fn perform(&self, op: &Op) -> Result<Output> {
        self.dispatch(op).context(|| format!("cannot {op}"))
    }

    fn dispatch(&self, op: &Op) -> Result<Output> {
        let dir = &self.state;
        match op {
            Op::List(name) => return self.list(name).map(Output::Names),
            Op::Stat(name) => return self.stat(name).map(Output::Stat),
            Op::Read { name, offset, len } => {
                return self.read(name, *offset, *len).map(Output::Bytes);
            }
            Op::ReadOpen { anchor, offset, len } => {
                let file = File::from(anchor.fd.as_ref().ok_or(Errno::BADF)?.try_clone()?);
                if self.has_stale_attributes() {
                    drop_cached(&file)?;
                }
                return read_fully(&file, *offset, *len).map(Output::Bytes);
            }
            Op::Write { name, create, extents } => {
                let create = if *create { OFlags::CREATE } else { OFlags::empty() };
                let file = self.open_file(name, OFlags::WRONLY | create)?;
                for (offset, bytes) in extents {
                    file.write_all_at(bytes, *offset)?;
                }
                file.sync_data()?;
            }
            Op::SetLen { name, len } => {
                let file = self.open_file(name, OFlags::WRONLY)?;
                file.set_len(*len)?;
                file.sync_data()?;
            }
            Op::MakeDir(name) => fs::mkdirat(dir, name.as_str(), Mode::RWXU)?,
            Op::SyncDir(name) => fs::fsync(self.open_entry(name, OFlags::DIRECTORY)?)?,
            Op::Rename { from, to } => {
                self.looking_again(from, || fs::renameat(dir, from.as_str(), dir, to.as_str()))?
            }
            Op::Link { from, to } => {
                self.looking_again(from, || {
                    fs::linkat(dir, from.as_str(), dir, to.as_str(), AtFlags::empty())
                })?;
            }
            Op::Unlink(name) => {
                self.looking_again(name, || fs::unlinkat(dir, name.as_str(), AtFlags::empty()))?
            }
            Op::RemoveDir(name) => fs::unlinkat(dir, name.as_str(), AtFlags::REMOVEDIR)?,
            Op::Pin { anchor, to } => {
                let file = fd_path(anchor.fd.as_ref().ok_or(Errno::BADF)?);
                self.looking_again(to, || {
                    fs::linkat(fs::CWD, &file, dir, to.as_str(), AtFlags::SYMLINK_FOLLOW)
                })?;
            }
            Op::Copy { from, to, len } => self.copy(from, to, *len)?,
            Op::Replace { swap, old, path } => self.replace(swap, old, path)?,
        }
        Ok(Output::Done)
    }

    /// The state directory of the file that has this inode number, following a move.
    pub fn look(&self, inode: u64) -> Result<Listing> {
        let listing = self.listing(FileKey(inode))?;
        let Some((key, id)) = listing.alias() else { return Ok(listing) };
        let target = self.listing(key)?;
        Ok(if target.head().is_some_and(|head| head.id == id) { target } else { listing })
    }

    pub fn listing(&self, key: FileKey) -> Result<Listing> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let listing = self.listing_once(key)?;
            if listing.is_believable(attempt) {
                return Ok(listing);
            }
        }
    }

    fn listing_once(&self, key: FileKey) -> Result<Listing> {
        match self.list(&Name::state(key)) {
            Ok(names) => Ok(Listing::parse(key, &names)),
            Err(error) if error.is_missing() => Ok(Listing { key, items: Vec::new() }),
            Err(error) => Err(error).context(|| format!("cannot list {}", Name::state(key))),
        }
    }

    /// Opening a directory makes NFS revalidate it, so the names are fresh.
    pub fn list(&self, name: &Name) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::Dir::new(self.open_entry(name, OFlags::DIRECTORY)?)? {
            names.extend(
                entry?
                    .file_name()
                    .to_str()
                    .ok()
                    .filter(|name| !name.starts_with('.'))
                    .map(String::from),
            );
        }
        Ok(names)
    }

    pub fn stat(&self, name: &Name) -> Result<Stat> {
        let fd = if self.has_stale_attributes() {
            let file = self.open_file(name, OFlags::RDONLY)?;
            refresh_attributes(&file)?;
            file.into()
        } else {
            self.open_entry(name, OFlags::PATH)?
        };
        let wanted = StatxFlags::INO | StatxFlags::SIZE | StatxFlags::NLINK | StatxFlags::BTIME;
        let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, wanted)?;
        Ok(Stat {
            inode: stat.stx_ino,
            birth: birth_of(fd.as_fd(), &stat),
            size: stat.stx_size,
            links: stat.stx_nlink,
        })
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
            Err(Errno::ACCESS) => {
                let entry = self.open_entry(name, OFlags::PATH)?;
                let mode = Mode::from_raw_mode(fs::fstat(&entry)?.st_mode);
                let lifted = mode | Mode::RUSR | Mode::WUSR;
                fs::chmod(fd_path(&entry), lifted).map_err(|_| Errno::ACCESS)?;
                let opened = self.open_entry(name, flags);
                // Otherwise another rank has it lifted just now, and puts it back.
                if mode != lifted {
                    fs::chmod(fd_path(&entry), mode)?;
                }
                Ok(opened?.into())
            }
            opened => Ok(opened?.into()),
        }
    }

    pub fn open_entry(&self, name: &Name, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.looking_again(name, || {
            fs::openat(&self.state, name.as_str(), flags, Mode::RUSR | Mode::WUSR)
        })
    }

    /// NFS remembers that a name was missing until it notices a change in the directory. Makes it look.
    fn looking_again<T>(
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
