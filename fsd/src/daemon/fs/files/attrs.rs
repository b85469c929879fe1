//! What `stat` shows of a file that is being merged, and what its readers here make its owner do.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicI64};
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs_config::Size;
use plaitfs_engine::backing::read_into;
use plaitfs_engine::journal::Tally;
use plaitfs_engine::protocol::{Ask, Command, Outcome};
use plaitfs_engine::{Date, Result, Stamp, access};
use rustix::fs::{self, AtFlags, OFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::Files;
use super::loans::Loan;
use crate::fs::Caller;
use crate::fs::appends::told;
use crate::fs::names::{Changes, Node, ROOT, View};

/// How often an owner is reminded that its file has a reader.
const WATCH_GAP: Duration = Duration::from_secs(1);

/// A file as the mount shows it.
pub struct Attr {
    pub id: u64,
    pub stat: Statx,
}

#[derive(Default)]
pub(super) struct Shown {
    /// The handles that read, and those of them that also write.
    readers: AtomicI32,
    updaters: AtomicI32,
    /// The length at which the last merge for a reader failed, if it did.
    stuck_at: Mutex<Option<u64>>,
    /// The stamp of the last time that the owner was told of a reader.
    watched: AtomicI64,
    pub loan: Mutex<Loan>,
}

impl Shown {
    pub fn count(&self, access: OFlags, change: i32) {
        self.readers.fetch_add(change * i32::from(access != OFlags::WRONLY), Relaxed);
        self.updaters.fetch_add(change * i32::from(access == OFlags::RDWR), Relaxed);
    }
}

pub(super) fn shown(node: &Node) -> &Shown {
    node.slots.get()
}

impl Files {
    /// With this rank's records alone, which asks nothing of other ranks.
    fn attr(&self, view: &View) -> Attr {
        self.attr_with(view, self.own_tally(view))
    }

    fn own_tally(&self, view: &View) -> Tally {
        let tally = self.appends.size(view).0;
        Tally { date: tally.date.max(Some(view.stat.stx_mtime.into())), ..tally }
    }

    /// The same, unless that would take back a size that a reader here may rely on, as a mapping does.
    pub fn steady_attr(&self, caller: &Caller, view: &View) -> Attr {
        let (node, tally) = (&view.node, self.own_tally(view));
        let len = view.len().max(if tally.unmerged { tally.len } else { 0 });
        let shrinks = len < told(node).load(Relaxed) && shown(node).readers.load(Relaxed) > 0;
        let exact = (shrinks && view.listing.is_active()).then(|| self.exact_attr(caller, view));
        exact.and_then(Result::ok).unwrap_or_else(|| self.attr_with(view, tally))
    }

    pub fn has_lazy_size(&self, node: &Node) -> bool {
        self.rules.size(&self.names.path(node)) == Size::Lazy
    }

    /// With every reachable rank's records, and the caller's own partial lines.
    fn exact_attr(&self, caller: &Caller, view: &View) -> Result<Attr> {
        let (mut tally, ask) = self.appends.size(view);
        // The attributes may be from the middle of an epoch that has since finished.
        let outdated = match ask {
            _ if view.mirror.is_some() => return Ok(self.attr(view)),
            _ if !view.listing.is_active() => {
                view.listing.head().is_some() && view.stat.stx_nlink > 1
            }
            Some(_) if self.has_lazy_size(&view.node) => return Ok(self.attr(view)),
            Some(measure) => {
                let Outcome::Measured(measured) = self.waits.command(caller, measure)? else {
                    unreachable!("see Command::Measure")
                };
                tally = measured;
                true
            }
            None => {
                let date = Date::from(view.stat.stx_mtime);
                view.len() != tally.len || tally.date.is_some_and(|last| last != date)
            }
        };
        let again =
            (outdated && !tally.unmerged).then(|| self.names.stat(view.node.id)).transpose()?;
        let view = again.as_ref().unwrap_or(view);
        tally.unmerged = access::is_ahead(&tally, &view.listing);
        let held = if view.listing.is_active() { self.appends.held_len(caller, view) } else { 0 };
        if held > 0 {
            let (len, own) =
                (if tally.unmerged { tally.len } else { view.len() }, self.own_tally(view));
            tally = Tally { len: len + held, date: tally.date.max(own.date), unmerged: true };
        }
        Ok(self.attr_with(view, tally))
    }

    fn attr_with(&self, view: &View, tally: Tally) -> Attr {
        let (node, shown, mut stat) = (&view.node, shown(&view.node), view.stat);
        if view.listing.is_active() {
            (stat.stx_size, stat.stx_nlink) = (view.len(), view.links());
            if tally.unmerged {
                stat.stx_size = stat.stx_size.max(tally.len);
                // Programs that copy sparse files take a file with no blocks for one long hole.
                stat.stx_blocks = stat.stx_blocks.max(stat.stx_size.div_ceil(512));
                let modified = tally.date.unwrap_or(stat.stx_mtime.into());
                let changed = modified.max(stat.stx_ctime.into());
                (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec) = modified.split();
                (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec) = changed.split();
            }
            // A program that stops at the size, as `tar` does, must run into the failure to merge too.
            if shown.readers.load(Relaxed) > 0 && *shown.stuck_at.lock() == Some(view.len()) {
                stat.stx_size = stat.stx_size.max(view.len() + 1);
            }
            if node.is_privileged() {
                self.appends.revoke(view.listing.key);
            }
            self.watch(view);
        }
        if node.id == ROOT {
            // The hidden state directory is one of the links. Some filesystems count none.
            stat.stx_nlink -= u32::from(stat.stx_nlink > 2);
        }
        told(node).store(stat.stx_size, Relaxed);
        self.appends.calendar().note(stat.stx_mtime.into());
        if view.mirror.is_some() {
            stat.stx_mode &= !0o7222;
            (stat.stx_size, stat.stx_blocks, stat.stx_nlink) = (0, 0, 1);
        }
        Attr { id: view.mirror.unwrap_or(node.id), stat }
    }

    /// The kernel stops `exec`, `sendfile` and their like at the size from the lookup, which was `before`
    /// the merge for this open. Storing the last byte in its cache moves that on.
    pub(super) fn last_byte(&self, file: &File, before: &View) -> Result<Option<(u64, u8)>> {
        let (node, active) = (&before.node, before.listing.is_active());
        let len = if active { self.names.fresh_view(node, file)?.len() } else { before.len() };
        // The kernel may yet have to apply what it was told. But a mapping may have changed that byte.
        let unsure = active || shown(node).loan.lock().ignored;
        let in_doubt = unsure && shown(node).updaters.load(Relaxed) == 0;
        if len == 0 || !(in_doubt || len > told(node).load(Relaxed)) {
            return Ok(None);
        }
        let mut byte = [0];
        self.names.backing().refresh(file)?;
        Ok((read_into(file, &mut byte, len - 1)? == 1).then_some((len - 1, byte[0])))
    }

    /// Tells an active file's owner that it has a reader here, if it has.
    fn watch(&self, view: &View) {
        let (shown, listing) = (shown(&view.node), &view.listing);
        let Some(file) = listing.file().filter(|_| shown.readers.load(Relaxed) > 0) else { return };
        let now = Stamp::now();
        if now.since(Stamp(shown.watched.load(Relaxed))) >= WATCH_GAP {
            shown.watched.store(now.0, Relaxed);
            self.waits.engine().submit(Command::Ask(file, Ask::Watch), drop);
        }
    }

    /// Finds the files with readers here that have become active, or still are. Cached attributes will
    /// do: a reader that asks for the size, or reads at the end, finds out at once.
    pub fn watch_readers(&self) {
        let readers: Vec<_> =
            self.handles.read().values().filter(|handle| handle.reads()).cloned().collect();
        for handle in readers {
            let Some(file) = handle.file.lock().clone() else { continue };
            let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::NLINK;
            let view = fs::statx(&file, c"", AtFlags::EMPTY_PATH, wanted)
                .ok()
                .filter(|stat| stat.stx_nlink > 1)
                .and_then(|stat| self.names.view(&handle.node, stat, false).ok());
            if let Some(view) = view.filter(|view| view.listing.is_active()) {
                self.watch(&view);
            }
        }
    }

    pub(super) fn merge_to_read(&self, caller: &Caller, view: &View) -> Result<()> {
        if view.listing.is_active() {
            self.appends.seal_process(caller, view, false);
        }
        let merged = self.waits.merge(caller, &view.listing, true).map(drop);
        let stuck = merged.as_ref().is_err_and(|error| error.errno() != Errno::INTR);
        *shown(&view.node).stuck_at.lock() = stuck.then(|| view.len());
        merged
    }

    /// The kernel names the `handle` for a seek to the end, but not for `fstat`.
    pub fn getattr(&self, caller: &Caller, id: u64, handle: Option<u64>) -> Result<Attr> {
        let view = self.names.stat(id)?;
        let attr = self.exact_attr(caller, &view)?;
        self.appends.show(caller, &view.node, attr.stat.stx_size);
        let handle = handle.and_then(|handle| self.handle(handle).ok());
        handle.iter().flat_map(|it| &it.appender.cursor).for_each(|it| it.show(attr.stat.stx_size));
        Ok(attr)
    }

    pub fn setattr(&self, caller: &Caller, id: u64, changes: &Changes) -> Result<Attr> {
        let node = self.names.node(id)?;
        if let Some(size) = changes.size {
            self.set_size(caller, &node, changes.handle, size)?;
        } else if changes.times.is_some() {
            // Its merge would set the time again.
            self.appends.seal_process(caller, &self.names.stat(id)?, true);
        }
        Ok(self.steady_attr(caller, &self.names.change(caller, &node, changes)?))
    }
}
