//! Keeps changes of names clear of a file's move to a fresh inode, which renames over the user's name.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use plaitfs_engine::Result;
use plaitfs_engine::access::{self, Move};
use plaitfs_engine::format::layout::move_marker;
use plaitfs_engine::format::listing::Listing;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::Names;
use super::identity::Seen;
use super::nodes::stat_at;
use crate::fs::Caller;
use crate::fs::waits::unless_unmerged;

impl Names {
    /// Says whether the file may have been moving.
    pub fn finish_move(&self, caller: &Caller, listing: &Listing) -> Result<bool> {
        let merge = || self.waits.merge(caller, listing, false);
        match access::moving(listing) {
            None => Ok(false),
            Some(Move::Due) => merge(),
            Some(Move::Made) => unless_unmerged(merge().map(drop)).map(|()| true),
        }
    }

    /// The same, for a file that was found by name.
    pub(super) fn finish_move_of(&self, caller: &Caller, seen: &Seen) -> Result<bool> {
        let Seen { stat, identity } = seen;
        let pinned = stat.stx_nlink > 1 || self.backing.has_stale_attributes();
        if identity.kind != FileType::RegularFile || !pinned || identity.foreign {
            return Ok(false);
        }
        self.finish_move(caller, &self.backing.look(stat.stx_ino)?)
    }

    pub(super) fn seen_at(&self, dir: &File, name: &OsStr) -> rustix::io::Result<Seen> {
        Ok(self.nodes.devices().find(dir, name)?.0)
    }

    /// What a name leads to once no move is about to replace it.
    pub(super) fn settled(&self, caller: &Caller, dir: &File, name: &OsStr) -> Result<Seen> {
        let seen = self.seen_at(dir, name)?;
        Ok(if self.finish_move_of(caller, &seen)? { self.seen_at(dir, name)? } else { seen })
    }

    /// NFS and FUSE clients rename a busy target aside first. A file made in that moment would be replaced.
    pub(super) fn await_name(&self, caller: &Caller, dir: &File, name: &OsStr) -> Result<()> {
        if self.backing.hides_open_files() {
            match stat_at(dir, move_marker(name.as_bytes())) {
                Err(Errno::NOENT) => {}
                found => {
                    _ = self.waits.merge(caller, &self.backing.look(found?.stx_ino)?, false)?
                }
            }
        }
        Ok(())
    }
}
