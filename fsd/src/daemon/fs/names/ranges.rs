//! Locks on ranges of the backing's files, which belong to a descriptor.

use std::fs::File;
use std::os::fd::AsRawFd;

use plaitfs_engine::Result;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::format::layout::Name;
use rustix::fs::OFlags;
use rustix::io::Errno;

/// The first and last bytes of an `fcntl` lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: u64,
    pub last: u64,
}

impl Range {
    pub const ALL: Self = Self { start: 0, last: i64::MAX as u64 };

    pub fn byte(at: u64) -> Self {
        Self { start: at, last: at }
    }
}

/// The file on whose bytes ranks leave signs for each other, as locks.
///
/// An NFS client with a delegation keeps its locks to itself, and answers queries alone. An open for
/// writing recalls delegations, and an uncached one asks for none.
pub fn board(backing: &Backing) -> Result<File> {
    Ok(backing.open_entry(&Name::top("backing.json"), OFlags::RDWR | backing.uncached())?.into())
}

fn fcntl_lock(
    file: &File,
    command: i32,
    kind: i32,
    range: Range,
) -> rustix::io::Result<libc::flock> {
    let len = if range.last >= i64::MAX as u64 { 0 } else { range.last - range.start + 1 };
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start as i64,
        l_len: len as i64,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `struct flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    Ok(lock)
}

/// The kind and range of another descriptor's lock that stands in the way of one.
pub fn conflict(file: &File, kind: i32, range: Range) -> rustix::io::Result<Option<(i32, Range)>> {
    let found = fcntl_lock(file, libc::F_OFD_GETLK, kind, range)?;
    let last = if found.l_len == 0 { i64::MAX } else { found.l_start + (found.l_len - 1) };
    let (kind, range) =
        (found.l_type.into(), Range { start: found.l_start as u64, last: last as u64 });
    Ok((kind != libc::F_UNLCK).then_some((kind, range)))
}

/// Never waits for another lock.
pub fn set_lock(file: &File, kind: i32, range: Range) -> rustix::io::Result<()> {
    fcntl_lock(file, libc::F_OFD_SETLK, kind, range).map(drop)
}
