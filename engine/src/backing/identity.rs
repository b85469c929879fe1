//! Tells a file from an earlier one that had its inode number, by nothing that a rename or another client changes.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{Statx, StatxFlags};
use rustix::io::{Errno, Result};

use crate::format::frame::Birth;

/// The filesystems whose handle of a file is its number and generation, and nothing else: ext4, XFS, Btrfs,
/// tmpfs, ZFS, NFS, Lustre, CephFS and GPFS. FUSE clients make theirs up, and BeeGFS puts the directory in them.
const LASTING_HANDLES: [u64; 9] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x2fc1_2fc1,
    0x6969,
    0x0bd0_0bd0,
    0x00c3_6400,
    0x4750_4653,
];

pub fn has_lasting_handles(fd: BorrowedFd<'_>) -> Result<bool> {
    Ok(LASTING_HANDLES.contains(&(rustix::fs::fstatfs(fd)?.f_type as u64)))
}

/// In nanoseconds. `stat` must have been asked for `BTIME`.
pub fn time_of_birth(stat: &Statx) -> Option<i64> {
    let known = stat.stx_mask & StatxFlags::BTIME.bits() != 0 && stat.stx_btime.tv_sec != 0;
    known.then(|| crate::Date::from(stat.stx_btime).0)
}

/// `stat` must have been asked for `BTIME`.
pub fn birth_of(fd: BorrowedFd<'_>, stat: &Statx) -> Birth {
    let by_handle = || has_lasting_handles(fd).ok()?.then(|| handle_crc(fd).ok()?)?;
    match time_of_birth(stat) {
        Some(time) => Birth::Time(time),
        None => by_handle().map_or(Birth::Unknown, Birth::Handle),
    }
}

/// A file handle holds the inode's generation. Making one takes no privilege.
/// None if the filesystem has none, or a sandbox forbids the call.
pub fn handle_crc(fd: BorrowedFd<'_>) -> Result<Option<u32>> {
    /// `struct file_handle`: the length, the type, and room for the longest.
    #[repr(C)]
    struct Handle(u32, i32, [u8; 128]);
    let (mut handle, mut mount) = (Handle(128, 0, [0; 128]), 0 as libc::c_int);
    let (call, fd, path) = (libc::SYS_name_to_handle_at, fd.as_raw_fd(), c"".as_ptr());
    // SAFETY: the path is a C string, and `handle` has the room that it states.
    let status = unsafe {
        libc::syscall(call, fd, path, &raw mut handle, &raw mut mount, libc::AT_EMPTY_PATH)
    };
    if status == 0 {
        return Ok(Some(crc32fast::hash(&handle.2[..handle.0 as usize])));
    }
    match Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO) {
        Errno::OPNOTSUPP | Errno::OVERFLOW | Errno::NOSYS | Errno::PERM => Ok(None),
        errno => Err(errno),
    }
}
