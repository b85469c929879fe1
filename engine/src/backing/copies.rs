//! Has a backing that can clone, or copy on its server, take an epoch's bytes from the stage log by itself.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{OFlags, copy_file_range};
use rustix::io::Errno;

use super::Backing;
use super::disk::read_fully;
use crate::format::layout::Name;

/// XFS, Btrfs and NFS. Whether one of them really can depends on its options and its server.
const MAY_COPY: [u64; 3] = [0x5846_5342, 0x9123_683e, 0x6969];
/// A clone shares whole pages.
const PAGE: u64 = 4096;
/// Less is quicker to write.
const LEAST: u64 = 256 << 10;

/// A copy has failed, and the server may yet carry it out.
pub(super) struct Astray;

/// How much this thread has written itself, whether to a cache or past one.
fn bytes_written() -> Option<u64> {
    let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
    counts.lines().find_map(|line| line.strip_prefix("write_bytes: "))?.parse().ok()
}

impl Backing {
    /// Puts what it can of `bytes`, which `log` has at `from`, at `to` in `file`. Gives that part of them.
    pub(super) fn copy_staged(
        &self,
        (log, from): (&Name, u64),
        (file, to): (&File, u64),
        bytes: &[u8],
    ) -> Result<Range<usize>, Astray> {
        let skip = to.next_multiple_of(PAGE) - to;
        let len = (bytes.len() as u64).saturating_sub(skip) / PAGE * PAGE;
        let worth = MAY_COPY.contains(&self.magic) && len >= LEAST && from % PAGE == to % PAGE;
        if !worth || self.copies_in_vain.load(Relaxed) {
            return Ok(0..0);
        }
        // A log that was purged and made again has a hole in the block's place.
        let has_block = |log: &File| {
            let at = bytes.iter().position(|byte| *byte != 0).unwrap_or(0);
            read_fully(log, from + at as u64, 1).is_ok_and(|found| found == bytes[at..=at])
        };
        let Some(log) = self.open_file(log, OFlags::RDONLY).ok().filter(has_block) else {
            return Ok(0..0);
        };
        let (before, mut from, mut to) = (bytes_written(), from + skip, to + skip);
        let copied = copy_file_range(&log, Some(&mut from), file, Some(&mut to), len as usize);
        // Where the backing cannot, the kernel reads and writes the bytes, which is slower than only writing.
        let saved = before.zip(bytes_written()).is_some_and(|(old, new)| new - old < len / 2);
        self.copies_in_vain.fetch_or(!saved || copied.is_err(), Relaxed);
        match copied {
            Ok(count) => Ok(skip as usize..skip as usize + count),
            Err(Errno::NOSYS | Errno::OPNOTSUPP | Errno::XDEV | Errno::INVAL) => Ok(0..0),
            Err(Errno::NOSPC | Errno::DQUOT) => Ok(0..0),
            Err(_) => Err(Astray),
        }
    }
}
