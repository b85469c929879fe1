//! The filesystem that a mount shows: the backing, with appends diverted to the journal.
//!
//! Each part keeps its state to itself, and calls only those before it in [`Fs`]. Their methods may block.
//! `fuse/` translates the kernel's requests to them, and chooses the thread.

mod appends;
mod caller;
mod files;
mod locks;
mod names;
mod sharing;
#[cfg(test)]
mod tests;
mod waits;

use std::sync::Arc;

use plaitfs::locate::MountInfo;
use plaitfs_config::Config;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::journal::Journal;
use plaitfs_engine::{RankId, Result};
use plaitfs_lanes::grant::Message;
use rustix::io::Errno;

use self::appends::Appends;
pub use self::appends::Piece;
pub use self::caller::Caller;
pub use self::files::Attr;
use self::files::Files;
pub use self::locks::Lock;
use self::locks::{Closed, Locks};
use self::names::Names;
pub use self::names::{Changes, Created, Listed, Range};
use self::sharing::Sharing;
use self::waits::Waits;
use crate::driver::Engine;

pub struct Fs {
    pub waits: Arc<Waits>,
    pub names: Arc<Names>,
    pub appends: Arc<Appends>,
    pub files: Arc<Files>,
    pub locks: Locks,
    pub sharing: Sharing,
}

/// Only the requests that take several parts.
impl Fs {
    pub fn new(
        rank: RankId,
        backing: Arc<Backing>,
        journal: Arc<Journal>,
        engine: Engine,
        config: &Config,
        info: MountInfo,
        site_wide: bool,
    ) -> Result<Self> {
        let waits = Arc::new(Waits::new(engine));
        let names = Arc::new(Names::new(backing, waits.clone(), rank, info, site_wide)?);
        let appends = Arc::new(Appends::new(names.clone(), waits.clone(), journal)?);
        let (rules, local_locks) = (config.files.clone(), config.local_locks);
        let files = Arc::new(Files::new(names.clone(), appends.clone(), waits.clone(), rules));
        let locks =
            Locks::new(names.clone(), files.clone(), appends.clone(), waits.clone(), local_locks)?;
        let sharing = Sharing::new(names.clone(), files.clone(), appends.clone(), waits.clone());
        Ok(Self { waits, names, appends, files, locks, sharing })
    }

    pub fn read(
        &self,
        caller: &Caller,
        handle: u64,
        offset: u64,
        buffer: &mut [u8],
        paged: bool,
    ) -> Result<usize> {
        let handle = self.files.handle(handle)?;
        let line = self.sharing.read_queue(caller, &handle, buffer);
        line.unwrap_or_else(|| self.files.read(caller, &handle, offset, buffer, paged))
    }

    /// Gives None if the write may have to wait, and [`Files::write`] must follow.
    pub fn try_write(&self, caller: &Caller, piece: &Piece<&[u8]>) -> Option<Result<()>> {
        let handle = self.files.handle(piece.handle).ok()?;
        let filled = self.sharing.fill_part(&handle, piece.bytes);
        filled.or_else(|| self.appends.try_append(caller, &handle.appender, piece))
    }

    pub fn grant(&self, caller: &Caller, handle: u64, message: &Message) -> Result<Message> {
        let handle = Some(self.files.handle(handle)?).filter(|handle| !handle.reads());
        self.appends.grant(caller, &handle.ok_or(Errno::PERM)?.appender, message)
    }

    /// `sync DIRECTORY`. Files may have been renamed into it, so it merges all of this rank's records.
    pub fn fsyncdir(&self, caller: &Caller, handle: u64) -> Result<()> {
        self.appends.sync_all(caller).and(self.names.fsyncdir(handle))
    }

    /// A process closes a descriptor. Gives what that leaves to do for its locks, too.
    pub fn flush(
        &self,
        caller: &Caller,
        handle: u64,
        process: u64,
    ) -> (Result<()>, Option<Closed>) {
        let Ok(handle) = self.files.handle(handle) else { return (Ok(()), None) };
        let flushed = self.appends.flush(caller, &handle.appender, process);
        (flushed, self.locks.close(&handle, process))
    }

    /// Whether [`Fs::release`] may have to wait.
    pub fn release_waits(&self, handle: u64) -> bool {
        let handle = self.files.handle(handle);
        handle.is_ok_and(|it| self.locks.begin_release(&it) || it.has_descriptor())
    }

    pub fn release(&self, caller: &Caller, handle: u64) {
        if let Some(handle) = self.files.release(caller, handle) {
            self.locks.unlock_handle(caller, &handle);
        }
    }
}
