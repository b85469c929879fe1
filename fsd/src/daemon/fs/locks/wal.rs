//! Keeps an SQLite database in WAL mode to one rank at a time.
//!
//! Its processes share an index by mapping the `-shm` file, and a mapping does not see other ranks' writes.
//! Each holds a lock on one byte of that file for as long as it has the database open.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use super::{Lock, Locks, Range, conflict, table, try_lock};
use crate::fs::names::Node;

/// The byte that SQLite calls its dead-man switch.
const IN_USE: u64 = 128;
/// Far past the end of the file, each rank has one of so many bytes, which begin at the same number.
const CLAIMS: u64 = 1 << 61;

impl Locks {
    pub(super) fn opens_wal(&self, node: &Node, lock: Lock) -> bool {
        lock.kind != libc::F_UNLCK
            && lock.range.is_some_and(|range| (range.start, range.last) == (IN_USE, IN_USE))
            && self.names.path(node).as_os_str().as_bytes().ends_with(b"-shm")
    }

    fn own_claim(&self) -> u64 {
        CLAIMS + self.names.rank().0 as u64 % CLAIMS
    }

    /// SQLite asks who has the byte before it locks it, and gives up at once if that fails.
    pub(super) fn ensure_unclaimed(&self, node: &Node, file: &File) -> Result<()> {
        let own = self.own_claim();
        let below = Range { start: CLAIMS - 1, last: own - 1 };
        let above = Range { start: own + 1, last: 2 * CLAIMS };
        if conflict(file, libc::F_WRLCK, below)?.or(conflict(file, libc::F_WRLCK, above)?).is_none()
        {
            return Ok(());
        }
        let message = format!(
            "refusing a lock on {:?}: another rank has this SQLite database open in WAL mode, which \
             works on one node only; use it from one rank at a time, or set journal_mode=DELETE",
            self.names.path(node)
        );
        if table(node).may_log() {
            tracing::error!("{message}");
        }
        Err(Error::new(Errno::NOLCK, message))
    }

    /// The claim is on the owner's own descriptor, and so ends with its other locks. Two ranks that claim
    /// at once may both be refused, and SQLite then tries again.
    ///
    /// An owner that `has_locks` keeps the claim that it made for them, whatever a rival is trying.
    pub(super) fn claim(&self, node: &Node, file: &File, has_locks: bool) -> Result<()> {
        let range = Some(Range { start: self.own_claim(), last: self.own_claim() });
        let set = |kind| try_lock(file, Lock { owner: 0, kind, range });
        set(libc::F_RDLCK)?;
        let claimed = self.ensure_unclaimed(node, file);
        if claimed.is_err() && !has_locks {
            set(libc::F_UNLCK)?;
        }
        claimed
    }
}
