//! Allows for what clients of shared filesystems do. For up to a second, one such as GlusterFS answers even a forced
//! `statx` by itself, and serves a small file from its own copy even to `O_DIRECT`.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::fs::{self, Advice, AtFlags, FallocateFlags, StatxFlags};

use super::{Backing, fd_path};
use crate::Result;

/// Beyond the end of any file.
const NOWHERE: u64 = 1 << 62;

/// The filesystems on which a name is known to be durable once its directory is synced: ext4, XFS,
/// Btrfs, tmpfs and NFS. Lustre, for one, ignores that sync.
const SYNC_DIRECTORIES: [u64; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x6969];

impl Backing {
    pub(super) fn syncs_directories(&self) -> bool {
        SYNC_DIRECTORIES.contains(&self.magic)
    }

    /// Whether this client renames an open file aside, rather than remove or replace it in one step.
    pub fn hides_open_files(&self) -> bool {
        self.caches_names() || self.has_stale_attributes()
    }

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
