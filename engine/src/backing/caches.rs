//! Gets past the caches of a FUSE client such as GlusterFS. For up to a second it answers even a forced
//! `statx` by itself, and serves a small file from its own copy even to `O_DIRECT`.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::fs::{self, Advice, AtFlags, FallocateFlags, StatxFlags};

use super::{Backing, fd_path};
use crate::Result;

/// Beyond the end of any file.
const NOWHERE: u64 = 1 << 62;

impl Backing {
    /// Makes the size and contents of an open regular file show all that other clients have synced.
    /// It costs nothing on a backing that does so anyway.
    pub fn refresh(&self, file: impl AsFd) -> Result<()> {
        if !self.has_stale_attributes() {
            return Ok(());
        }
        // Any attempt to change the file drops the copy, even one that changes nothing, or fails.
        if let Ok(writable) = File::options().write(true).open(fd_path(&file)) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(writable, punch, NOWHERE, 1);
        }
        Ok(drop_cached(file)?)
    }
}

pub(super) fn drop_cached(file: impl AsFd) -> rustix::io::Result<()> {
    refresh_attributes(&file)?;
    // The kernel would trust its pages while the time of change stands, which a slow clock allows.
    fs::fadvise(file, 0, None, Advice::DontNeed)
}

/// A sync always reaches the server, whose reply replaces the client's attributes. The `statx` then
/// passes them on to the kernel, which ends reads at the size that it knows.
pub(super) fn refresh_attributes(file: impl AsFd) -> rustix::io::Result<()> {
    fs::fdatasync(&file)?;
    fs::statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::SIZE)
        .map(drop)
}
