//! Keeps changes of names clear of a file's move to a fresh inode, which renames over the user's name.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use plaitfs_engine::Result;
use plaitfs_engine::format::layout::move_marker;
use plaitfs_engine::format::listing::{Item, Listing};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use super::attrs::{kind, unless_unmerged};
use super::nodes::stat_at;
use super::{Caller, Fs};

impl Fs {
    /// Says whether the file may have been moving. A barrier finishes that even if the mover is dead.
    pub(super) fn finish_move(&self, caller: &Caller, listing: &Listing) -> Result<bool> {
        let has = |wanted: fn(&Item) -> bool| listing.items.iter().any(wanted);
        if has(|item| matches!(item, Item::Swap(_))) {
            return self.merge(caller, listing, false);
        }
        let unfinished = listing.head().is_some_and(|head| !head.is_finished());
        if !(unfinished && has(|item| matches!(item, Item::Old { .. }))) {
            return Ok(false);
        }
        // The name is replaced by now, and a full backing must still let it be removed.
        unless_unmerged(self.merge(caller, listing, false).map(drop)).map(|()| true)
    }

    /// The same, for a file that was found by name.
    pub(super) fn finish_move_of(&self, caller: &Caller, stat: &Statx) -> Result<bool> {
        let pinned = stat.stx_nlink > 1 || self.backing.has_stale_attributes();
        if kind(stat) != FileType::RegularFile || !pinned || self.nodes.is_foreign(stat) {
            return Ok(false);
        }
        self.finish_move(caller, &self.backing.look(stat.stx_ino)?)
    }

    /// What a name leads to once no move is about to replace it.
    pub(super) fn settled(&self, caller: &Caller, dir: &OwnedFd, name: &OsStr) -> Result<Statx> {
        let stat = stat_at(dir, name)?;
        Ok(if self.finish_move_of(caller, &stat)? { stat_at(dir, name)? } else { stat })
    }

    /// NFS and FUSE clients rename a busy target aside first. A file made in that moment would be replaced.
    pub(super) fn await_name(&self, caller: &Caller, dir: &OwnedFd, name: &OsStr) -> Result<()> {
        if self.backing.hides_open_files() {
            match stat_at(dir, move_marker(name.as_bytes())) {
                Err(Errno::NOENT) => {}
                found => _ = self.merge(caller, &self.backing.look(found?.stx_ino)?, false)?,
            }
        }
        Ok(())
    }
}
