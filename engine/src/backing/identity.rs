//! Tells a file from an earlier one that had its inode number.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{Statx, StatxFlags};

use super::root::FUSE_MAGIC;
use crate::format::frame::Birth;

/// `stat` must have been asked for `BTIME`.
pub fn birth_of(fd: BorrowedFd<'_>, stat: &Statx) -> Birth {
    if stat.stx_mask & StatxFlags::BTIME.bits() != 0 && stat.stx_btime.tv_sec != 0 {
        let seconds = stat.stx_btime.tv_sec.saturating_mul(1_000_000_000);
        return Birth::Time(seconds.saturating_add(stat.stx_btime.tv_nsec.into()));
    }
    // Each client of a FUSE backing makes up handles of its own.
    if rustix::fs::fstatfs(fd).is_ok_and(|fs| fs.f_type as u64 == FUSE_MAGIC) {
        return Birth::Unknown;
    }
    handle_crc(fd).map_or(Birth::Unknown, Birth::Handle)
}

fn handle_crc(fd: BorrowedFd<'_>) -> Option<u32> {
    /// `struct file_handle`, with room for the longest handle.
    #[repr(C)]
    struct Handle {
        len: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let mut handle = Handle { len: 128, kind: 0, bytes: [0; 128] };
    let mut mount: libc::c_int = 0;
    // SAFETY: the path is a C string, and `handle` has the room that its `len` states.
    let status = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            fd.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    (status == 0).then(|| crc32fast::hash(&handle.bytes[..handle.len as usize]))
}
