//! Attributes: what `stat` shows of a file that is being merged, and how they are changed.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use plaitfs_engine::backing::fd_path;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::format::listing::{Item, Listing};
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Error, Result, Stamp};
use rustix::fs::{
    self, Access, AtFlags, FileType, Gid, Mode, OFlags, StatVfs, Statx, Timestamps, Uid,
};
use rustix::io::Errno;

use super::nodes::{Node, ROOT, stat_at};
use super::{Caller, Fs};

/// How often an owner is reminded that its file has a reader.
const WATCH_GAP: Duration = Duration::from_secs(1);

/// How often a change of mode is made before it fails.
const MAX_CHMODS: u32 = 8;

/// A file as the mount shows it.
pub struct Attr {
    pub id: u64,
    pub stat: Statx,
}

/// A main file as it is in the backing.
pub struct View {
    pub stat: Statx,
    /// Empty if the file is known not to be active.
    pub listing: Listing,
}

impl View {
    pub fn len(&self) -> u64 {
        self.listing.visible_len(self.stat.stx_size)
    }

    pub fn has_moved(&self) -> bool {
        self.listing.has_moved_from(self.stat.stx_ino)
    }

    /// The links that are the user's.
    pub fn links(&self) -> u32 {
        self.stat.stx_nlink.saturating_sub(self.listing.links_to(self.stat.stx_ino))
    }
}

#[derive(Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub times: Option<Timestamps>,
    pub handle: Option<u64>,
    pub drop_privileges: bool,
}

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// Lets a failure to merge pass, but not an interruption.
pub fn unless_unmerged(merged: Result<()>) -> Result<()> {
    merged.or_else(|error| if error.errno() == Errno::INTR { Err(error) } else { Ok(()) })
}

fn mode_of(stat: &Statx) -> Mode {
    Mode::from_raw_mode(stat.stx_mode.into())
}

/// What a write by an unprivileged process leaves of a mode.
fn disarmed(mode: Mode) -> Mode {
    mode - Mode::SUID - if mode.contains(Mode::XGRP) { Mode::SGID } else { Mode::empty() }
}

impl Node {
    /// Whether a write may have to clear set-user-id or set-group-id, which only the kernel can tell.
    pub(super) fn is_privileged(&self) -> bool {
        self.mode.load(Relaxed) & (libc::S_ISUID | libc::S_ISGID) != 0
    }
}

impl Fs {
    /// An active file has a pin, so one that was found by name and has one link costs nothing more.
    /// Otherwise be `thorough`: the one link may be the pin.
    pub(super) fn view(&self, node: &Node, stat: Statx, thorough: bool) -> Result<View> {
        node.mode.store(stat.stx_mode.into(), Relaxed);
        let may_be_active = stat.stx_nlink > 1 || thorough || self.backing.has_stale_attributes();
        let managed = kind(&stat) == FileType::RegularFile && !node.foreign && may_be_active;
        Ok(View {
            stat,
            listing: if managed {
                self.listing(node, &stat, thorough)?
            } else {
                Listing::default()
            },
        })
    }

    pub(super) fn fresh_view(&self, node: &Node, file: impl AsFd) -> Result<View> {
        self.view(node, stat_at(file, "")?, true)
    }

    /// No head's name recurs, so while a finished head is there, and the file has as many links, the last
    /// listing stands. Looking one name up is several times quicker than listing, where it proves anything.
    fn listing(&self, node: &Node, stat: &Statx, thorough: bool) -> Result<Listing> {
        let links = (stat.stx_ino, stat.stx_nlink);
        let stands = |(before, listing): &((u64, u32), Listing)| {
            let head = listing.head().filter(|head| head.is_finished() && *before == links);
            head.is_some_and(|head| self.surely_exists(&Name::item(listing.key, Item::Head(head))))
        };
        let last = node.listing.lock().clone();
        if let Some((_, listing)) = last.filter(stands) {
            return Ok(listing);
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
        *node.listing.lock() = settled.then(|| (links, listing.clone()));
        Ok(listing)
    }

    fn surely_exists(&self, name: &Name) -> bool {
        let backing = &self.backing;
        !backing.caches_names()
            && !backing.has_stale_attributes()
            && fs::statat(backing.root(), name.to_string(), AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub(super) fn attr(&self, node: &Node, view: &View) -> Attr {
        let mut stat = view.stat;
        if view.listing.is_active() {
            (stat.stx_size, stat.stx_nlink) = (view.len(), view.links());
            if let Some(promised) = self.journal.promised_len(view.listing.key) {
                stat.stx_size = stat.stx_size.max(promised);
                // Programs that copy sparse files take a file with no blocks for one long hole.
                stat.stx_blocks = stat.stx_blocks.max(stat.stx_size.div_ceil(512));
                let bypassed = self.journal.last_bypassed(view.listing.key).unwrap_or_default();
                let appended = node.appended.load(Relaxed).max(bypassed.0);
                let appended =
                    Duration::from_nanos(appended.saturating_add(self.wall_offset) as u64);
                for time in [&mut stat.stx_mtime, &mut stat.stx_ctime] {
                    let latest = (time.tv_sec, time.tv_nsec)
                        .max((appended.as_secs() as i64, appended.subsec_nanos()));
                    (time.tv_sec, time.tv_nsec) = latest;
                }
            }
            // A program that stops at the size, as `tar` does, must run into the failure to merge too.
            if node.readers.load(Relaxed) > 0 && node.stuck_at.load(Relaxed) == view.len() {
                stat.stx_size = stat.stx_size.max(view.len() + 1);
            }
            if node.is_privileged() {
                self.journal.revoke_file(view.listing.key);
            }
            self.watch(node, &view.listing);
        }
        if node.id == ROOT {
            // The hidden state directory is one of the links. Some filesystems count none.
            stat.stx_nlink -= u32::from(stat.stx_nlink > 2);
        }
        node.size.store(stat.stx_size, Relaxed);
        Attr { id: node.id, stat }
    }

    /// Tells an active file's owner that it has a reader here, if it has.
    pub(super) fn watch(&self, node: &Node, listing: &Listing) {
        let Some(head) = listing.head().filter(|_| node.readers.load(Relaxed) > 0) else { return };
        let now = Stamp::now();
        if now.since(Stamp(node.watched.load(Relaxed))) >= WATCH_GAP {
            node.watched.store(now.0, Relaxed);
            self.engine.submit(Command::Watch { key: listing.key, id: head.id }, drop);
        }
    }

    pub fn getattr(&self, id: u64) -> Result<Attr> {
        if let Some(attr) = self.mirror_attr(id) {
            return attr;
        }
        let node = self.nodes.get(id)?;
        let (parent, name) = node.place();
        let named = self.nodes.dir(parent).ok().and_then(|dir| stat_at(&dir, &name).ok());
        let view = match named.filter(|stat| self.nodes.id_of(stat) == id) {
            Some(stat) => self.view(&node, stat, false)?,
            None => self.fresh_view(&node, self.open_node(&node, OFlags::PATH)?)?,
        };
        Ok(self.attr(&node, &view))
    }

    pub fn setattr(&self, caller: &Caller, id: u64, changes: &Changes) -> Result<Attr> {
        let node = self.nodes.get(id)?;
        if let Some(size) = changes.size {
            self.set_size(caller, &node, changes.handle, size)?;
        }
        let fd = self.open_node(&node, OFlags::PATH)?;
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            self.as_caller(caller, || fs::chownat(&fd, c"", uid, gid, AtFlags::EMPTY_PATH))?;
        } else if changes.drop_privileges {
            self.drop_privileges(&node)?;
        }
        if let Some(mode) = changes.mode {
            self.set_mode(caller, &node, &fd, Mode::from_raw_mode(mode))?;
        }
        if let Some(times) = &changes.times {
            let set = || fs::utimensat(fs::CWD, fd_path(&fd), times, AtFlags::empty());
            if changes.size.is_some() {
                // These come with a truncation, for which a descriptor is enough.
                set()?;
            } else {
                // A later merge would set the time again.
                self.merge(caller, &self.fresh_view(&node, &fd)?.listing, false)?;
                self.as_caller(caller, set)?;
            }
        }
        Ok(self.attr(&node, &self.fresh_view(&node, &fd)?))
    }

    /// A rank that writes to a file whose mode forbids it lifts the mode for a moment, and may put back
    /// the one from before this change. So the mode is checked once the epochs under way have ended.
    fn set_mode(&self, caller: &Caller, node: &Node, fd: &OwnedFd, mode: Mode) -> Result<()> {
        let (before, owners) = (mode_of(&stat_at(fd, "")?), Mode::RUSR | Mode::WUSR);
        for _ in 0..MAX_CHMODS {
            self.ensure_awaited(caller)?;
            self.chmod(caller, fd, mode)?;
            // A mode that seems to be there already may be a lifted one.
            if ((before & mode).contains(owners) && before != mode)
                || !self.merge(caller, &self.fresh_view(node, fd)?.listing, false)?
                // The backing may have cleared the other bits by itself.
                || (mode_of(&stat_at(fd, "")?) ^ mode).bits() & 0o777 == 0
            {
                return Ok(());
            }
        }
        Err(Error::new(Errno::BUSY, "its mode keeps being changed back"))
    }

    fn chmod(&self, caller: &Caller, fd: &OwnedFd, mode: Mode) -> Result<()> {
        let set = || fs::chmod(fd_path(fd), mode);
        match self.as_caller(caller, set) {
            // This is how a kernel before Linux 5.11 disarms a file, with the ids of whoever writes to it.
            Err(error) if error.errno() == Errno::PERM && self.site_wide => {
                let before = mode_of(&stat_at(fd, "")?);
                if mode != before && mode == disarmed(before) { Ok(set()?) } else { Err(error) }
            }
            outcome => outcome,
        }
    }

    /// Merges what all ranks have appended to a file, and says whether there could have been anything.
    pub(super) fn merge(&self, caller: &Caller, listing: &Listing, reading: bool) -> Result<bool> {
        let Some(head) = listing.head().filter(|_| listing.is_active()) else { return Ok(false) };
        self.command(caller, Command::Barrier { key: listing.key, id: head.id, reading })?;
        Ok(true)
    }

    pub(super) fn merge_to_read(&self, caller: &Caller, node: &Node, view: &View) -> Result<()> {
        let merged = self.merge(caller, &view.listing, true).map(drop);
        let stuck = merged.as_ref().is_err_and(|error| error.errno() != Errno::INTR);
        node.stuck_at.store(if stuck { view.len() } else { u64::MAX }, Relaxed);
        merged
    }

    /// Clears set-user-id and set-group-id, as a write by an unprivileged process does. The backing
    /// would not: it sees the daemon write, and for an append only later.
    pub(super) fn drop_privileges(&self, node: &Node) -> Result<()> {
        let known = Mode::from_raw_mode(node.mode.load(Relaxed));
        if disarmed(known) != known {
            let fd = self.open_node(node, OFlags::PATH)?;
            let mode = disarmed(mode_of(&stat_at(&fd, "")?));
            match fs::chmod(fd_path(&fd), mode) {
                // If the daemon does not own the file, it is unprivileged, and the backing sees to it.
                Err(Errno::PERM) => {}
                outcome => outcome?,
            }
            node.mode.store(mode.bits(), Relaxed);
        }
        Ok(())
    }

    pub(super) fn at_node<T>(
        &self,
        id: u64,
        call: impl FnOnce(&std::path::Path) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let fd = self.open_node(&*self.nodes.get(id)?, OFlags::PATH)?;
        Ok(call(&fd_path(fd.as_fd()))?)
    }

    /// For a call that changes nothing, a mirror stands for its original.
    pub(super) fn shown(&self, id: u64) -> u64 {
        self.nodes.mirrors.original(id).unwrap_or(id)
    }

    pub fn access(&self, id: u64, mask: Access) -> Result<()> {
        let id = if mask.contains(Access::WRITE_OK) { id } else { self.shown(id) };
        self.at_node(id, |path| fs::access(path, mask))
    }

    pub fn statfs(&self) -> Result<StatVfs> {
        Ok(fs::fstatvfs(self.backing.root())?)
    }
}
