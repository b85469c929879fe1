//! What `stat` shows of a file that is being merged, and what its readers here make its owner do.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs_engine::protocol::{Ask, Command};
use plaitfs_engine::{Result, Stamp};
use rustix::fs::{self, AtFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::Files;
use crate::fs::Caller;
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
    /// The size that the kernel was last told.
    pub size: AtomicU64,
    pub readers: AtomicU32,
    /// The length at which the last merge for a reader failed, if it did.
    stuck_at: Mutex<Option<u64>>,
    /// The stamp of the last time that the owner was told of a reader.
    watched: AtomicI64,
}

pub(super) fn shown(node: &Node) -> &Shown {
    node.slots.get()
}

impl Files {
    pub fn attr(&self, view: &View) -> Attr {
        let (node, shown, mut stat) = (&view.node, shown(&view.node), view.stat);
        if view.listing.is_active() {
            (stat.stx_size, stat.stx_nlink) = (view.len(), view.links());
            if let Some((promised, appended)) = self.appends.promised(view) {
                stat.stx_size = stat.stx_size.max(promised);
                // Programs that copy sparse files take a file with no blocks for one long hole.
                stat.stx_blocks = stat.stx_blocks.max(stat.stx_size.div_ceil(512));
                for time in [&mut stat.stx_mtime, &mut stat.stx_ctime] {
                    let latest = (time.tv_sec, time.tv_nsec)
                        .max((appended.as_secs() as i64, appended.subsec_nanos()));
                    (time.tv_sec, time.tv_nsec) = latest;
                }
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
        shown.size.store(stat.stx_size, Relaxed);
        if view.mirror.is_some() {
            stat.stx_mode &= !0o7222;
            (stat.stx_size, stat.stx_blocks, stat.stx_nlink) = (0, 0, 1);
        }
        Attr { id: view.mirror.unwrap_or(node.id), stat }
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
        let merged = self.waits.merge(caller, &view.listing, true).map(drop);
        let stuck = merged.as_ref().is_err_and(|error| error.errno() != Errno::INTR);
        *shown(&view.node).stuck_at.lock() = stuck.then(|| view.len());
        merged
    }

    pub fn getattr(&self, id: u64) -> Result<Attr> {
        Ok(self.attr(&self.names.stat(id)?))
    }

    pub fn setattr(&self, caller: &Caller, id: u64, changes: &Changes) -> Result<Attr> {
        let node = self.names.node(id)?;
        if let Some(size) = changes.size {
            self.set_size(caller, &node, changes.handle, size)?;
        }
        Ok(self.attr(&self.names.change(caller, &node, changes)?))
    }
}
