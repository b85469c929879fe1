//! A main file together with its state, from which the parts above choose how to reach it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plaitfs_engine::backing::{Anchor, birth_of};
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::format::listing::{Item, Listing};
use plaitfs_engine::{Date, Error, Result, access};
use rustix::fs::{self, AtFlags, FileType, OFlags, SeekFrom, Statx, StatxFlags};
use rustix::io::Errno;

use super::Names;
use super::nodes::{Node, kind, reopen, stat_at};

/// After one, the size is from after the merge that the first look missed.
const RELOOKS: usize = 3;

/// A main file as it is in the backing.
pub struct View {
    pub node: Arc<Node>,
    /// The id of the mirror by which it was reached.
    pub mirror: Option<u64>,
    pub stat: Statx,
    /// Empty if the file is known not to be active.
    pub listing: Listing,
}

/// A listing that has a finished head.
pub struct Settled {
    /// The inode number and link count that went with it.
    links: (u64, u32),
    /// From the top of the backing.
    head: String,
    listing: Listing,
}

impl View {
    pub(super) fn through(self, mirror: u64) -> Self {
        Self { mirror: Some(mirror), ..self }
    }

    pub fn len(&self) -> u64 {
        self.listing.visible_len(self.stat.stx_size)
    }

    /// Fails for a removed file whose records were dropped. Only emptying it may take that mark away.
    pub fn ensure_whole(&self) -> Result<()> {
        if self.links() == 0 && Date::from(self.stat.stx_mtime) == access::DROPPED {
            let message = "the file was removed, and there was no room to merge its records";
            return Err(Error::new(Errno::NOSPC, message));
        }
        Ok(())
    }

    pub fn has_moved(&self) -> bool {
        self.listing.has_moved_from(self.stat.stx_ino)
    }

    /// A second link may have been the pin of a file that has since been merged and come to rest.
    fn may_be_outrun(&self) -> bool {
        kind(&self.stat) == FileType::RegularFile
            && self.stat.stx_nlink > 1
            && !self.listing.is_active()
    }

    fn agrees_with(&self, now: &Statx) -> bool {
        (self.stat.stx_size, self.stat.stx_nlink) == (now.stx_size, now.stx_nlink)
    }

    /// The links that are the user's.
    pub fn links(&self) -> u32 {
        self.stat.stx_nlink.saturating_sub(self.listing.links_to(self.stat.stx_ino))
    }
}

impl Names {
    /// An active file has a pin, so one that was found by name and has one link costs nothing more.
    /// Otherwise be `thorough`: the one link may be the pin.
    pub fn view(&self, node: &Arc<Node>, stat: Statx, thorough: bool) -> Result<View> {
        node.mode.store(stat.stx_mode.into(), Relaxed);
        let may_be_active = stat.stx_nlink > 1 || thorough || self.backing.has_stale_attributes();
        let managed = kind(&stat) == FileType::RegularFile && !node.foreign && may_be_active;
        let listing =
            if managed { self.listing(node, &stat, thorough)? } else { Listing::default() };
        let listing = self.credible(node, &stat, listing);
        Ok(View { node: node.clone(), mirror: None, stat, listing })
    }

    pub fn fresh_view(&self, node: &Arc<Node>, file: impl AsFd) -> Result<View> {
        let stat = || match stat_at(&file, "") {
            Err(Errno::STALE) => self.stat_removed(&file).ok_or(Errno::STALE),
            stat => stat,
        };
        let mut view = self.view(node, stat()?, true)?;
        for _ in 0..RELOOKS {
            match view.may_be_outrun().then(stat).transpose()? {
                Some(now) if !view.agrees_with(&now) => view = self.view(node, now, true)?,
                _ => break,
            }
        }
        Ok(view)
    }

    /// The same, but it may leave out the state of a file at rest.
    pub fn quick_view(&self, node: &Arc<Node>, file: impl AsFd) -> Result<View> {
        self.view_at_rest(node, &file).map_or_else(|| self.fresh_view(node, file), Ok)
    }

    /// Of an open file whose only link is its name, which shows more cheaply than a listing that it has no pin.
    pub fn view_at_rest(&self, node: &Arc<Node>, file: impl AsFd) -> Option<View> {
        let is_sole = |stat: &Statx| stat.stx_nlink == 1 && stat.stx_ino == node.inode;
        if self.backing.hides_open_files() || node.is_dir() {
            return None;
        }
        // The descriptor keeps the number from going to another file.
        let (held, (parent, name)) = (stat_at(file, "").ok().filter(is_sole)?, node.place());
        let named = stat_at(self.nodes.dir_in_place(parent).ok()?, name).ok().filter(is_sole)?;
        let device = |stat: &Statx| (stat.stx_dev_major, stat.stx_dev_minor);
        (device(&named) == device(&held)).then(|| self.view(node, named, false).ok())?
    }

    /// Once an NFS client knows that an open file has no name, it may refuse `statx`, though not `fstat` or a read.
    fn stat_removed(&self, file: impl AsFd) -> Option<Statx> {
        // On an uncached descriptor, this asks the server.
        fs::seek(&file, SeekFrom::End(0)).ok()?;
        let from = fs::fstat(&file).ok().filter(|stat| stat.st_nlink == 0)?;
        // There is no other way to make one.
        let mut to = stat_at(self.backing.root(), "").ok()?;
        to.stx_mask = StatxFlags::BASIC_STATS.bits();
        (to.stx_ino, to.stx_nlink, to.stx_mode) = (from.st_ino, 0, from.st_mode as u16);
        (to.stx_uid, to.stx_gid) = (from.st_uid, from.st_gid);
        (to.stx_size, to.stx_blocks) = (from.st_size as u64, from.st_blocks as u64);
        (to.stx_atime.tv_sec, to.stx_atime.tv_nsec) = (from.st_atime, from.st_atime_nsec as u32);
        (to.stx_mtime.tv_sec, to.stx_mtime.tv_nsec) = (from.st_mtime, from.st_mtime_nsec as u32);
        (to.stx_ctime.tv_sec, to.stx_ctime.tv_nsec) = (from.st_ctime, from.st_ctime_nsec as u32);
        Some(to)
    }

    /// No head's name recurs, so while a finished head is there, and the file has as many links, the last
    /// listing stands. Looking one name up is several times quicker than listing, where it proves anything.
    fn listing(&self, node: &Node, stat: &Statx, thorough: bool) -> Result<Listing> {
        let links = (stat.stx_ino, stat.stx_nlink);
        let last = node.listing.lock().clone();
        if let Some(last) = last.filter(|it| it.links == links && self.surely_exists(&it.head)) {
            return Ok(last.listing.clone());
        }
        // Before contents are read or changed, a second link must once be proved to be no pin.
        let linked = Some((stat.stx_nlink, stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec));
        let listing = if thorough && stat.stx_nlink > 1 && *node.unpinned.lock() != linked {
            let listing = self.backing.look_hard(stat.stx_ino)?;
            *node.unpinned.lock() = linked.filter(|_| listing.is_empty());
            listing
        } else {
            self.backing.look(stat.stx_ino)?
        };
        // A link that came or went between the two readings would be missed for good.
        let settled = listing.links_to(stat.stx_ino) == u32::from(listing.is_active())
            && listing.is_active() == (stat.stx_nlink > 1);
        let head = listing.head().filter(|head| settled && head.is_finished());
        *node.listing.lock() = head.map(|head| {
            let head = Name::item(listing.key, Item::Head(head)).to_string();
            Arc::new(Settled { links, head, listing: listing.clone() })
        });
        Ok(listing)
    }

    fn surely_exists(&self, path: &str) -> bool {
        let backing = &self.backing;
        !backing.caches_names()
            && !backing.has_stale_attributes()
            && fs::statat(backing.root(), path, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn stat(&self, id: u64) -> Result<View> {
        if let Some(original) = self.nodes.original(id) {
            return Ok(self.stat(original)?.through(id));
        }
        let node = self.nodes.get(id)?;
        if node.is_dir() {
            return self.view(&node, stat_at(self.nodes.dir(id)?, "")?, false);
        }
        if let Some(view) = node.any_file().and_then(|file| self.view_at_rest(&node, file)) {
            return Ok(view);
        }
        let (parent, name) = node.place();
        let dir = self.nodes.dir_in_place(parent).ok();
        let named = dir.as_ref().and_then(|dir| self.seen_at(dir, &name).ok());
        if let Some(seen) = named.filter(|seen| node.is(&seen.identity)) {
            let view = self.view(&node, seen.stat, false)?;
            let stands = |dir| stat_at(dir, &name).is_ok_and(|now| view.agrees_with(&now));
            if !view.may_be_outrun() || dir.is_some_and(stands) {
                return Ok(view);
            }
        }
        self.fresh_view(&node, self.open_to_stat(&node)?)
    }

    /// The protocol's thread may be the last to close its descriptor, which with `O_PATH` cannot wait.
    pub fn anchor(&self, file: &File, view: &View) -> Result<Anchor> {
        self.ensure_shared(&view.node, file)?;
        Ok(Anchor {
            inode: view.stat.stx_ino,
            birth: birth_of(file.as_fd(), &view.stat),
            path: self.nodes.path(&view.node).into_os_string().into_vec(),
            fd: Some(Arc::new(reopen(file, OFlags::PATH)?)),
        })
    }
}
