//! A file's shared pointer, which goes with its last name. It is moved on the request's own thread.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use futures::FutureExt;
use plaitfs_engine::backing::{Op, Output, birth_of, random_bytes};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::label::Label;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::pointer::{Driver, Pointer};
use plaitfs_engine::store::Disk;
use plaitfs_engine::{Error, RankId, Result, Stamp};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Names;
use super::nodes::{reopen, stat_at};
use super::views::View;
use crate::fs::Caller;

/// The backing itself, so no future of this ever waits.
pub struct Direct<'a> {
    names: &'a Names,
    caller: &'a Caller,
    since: Instant,
}

impl Disk for Direct<'_> {
    async fn perform(&self, op: Op) -> Result<Output> {
        // A move that has begun is seen through, since it may be for other callers too.
        if !matches!(op, Op::List(_) | Op::SyncDir(_)) {
            self.names.waits.ensure_awaited(self.caller)?;
        }
        self.names.backing.perform(&op)
    }
}

impl Driver for Direct<'_> {
    async fn jitter(&self, limit: Duration) -> Result<()> {
        std::thread::sleep(limit.mul_f64(self.random() as f64 / u64::MAX as f64));
        self.names.waits.go_on(self.caller, self.since)
    }

    fn random(&self) -> u64 {
        u64::from_le_bytes(random_bytes())
    }

    fn rank(&self) -> RankId {
        self.names.rank
    }

    fn resend_clock(&self) -> Option<Stamp> {
        self.names.backing.caches_names().then(Stamp::now)
    }
}

pub fn run<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("see Direct")
}

impl Names {
    pub fn store<'a>(&'a self, caller: &'a Caller) -> Direct<'a> {
        Direct { names: self, caller, since: Instant::now() }
    }

    pub fn pointer(&self, file: impl AsFd, view: &View) -> Result<Pointer> {
        if view.node.foreign {
            return Err(Error::new(Errno::XDEV, "it is on another filesystem inside the backing"));
        }
        self.ensure_shared(&view.node, &file)?;
        Ok(Pointer::of(view.stat.stx_ino, birth_of(file.as_fd(), &view.stat), &view.listing))
    }

    /// On a site-wide mount, being able to read another user's queue is no right to empty it.
    pub fn movable_pointer(&self, caller: &Caller, file: &File, view: &View) -> Result<Pointer> {
        ensure_named(view)?;
        let pointer = self.pointer(file, view)?;
        if !self.site_wide || caller.uid == view.stat.stx_uid {
            return Ok(pointer);
        }
        let writable =
            self.as_caller(caller, || reopen(file, OFlags::WRONLY).map_err(|error| error.errno()));
        let message = "only its owner, and those who may write to it, may move its pointer";
        writable.map(|_| pointer).map_err(|error| match error.errno() {
            Errno::ACCESS | Errno::PERM => Error::new(Errno::ACCESS, message),
            _ => error,
        })
    }

    /// Lets a copy of the backing find the pointer of a file that has no state. If this fails, the next use tries again.
    pub fn label_pointer(&self, caller: &Caller, file: &File, view: &View) -> Result<()> {
        let Some(mut labelled) = view.node.labelled.try_lock() else { return Ok(()) };
        let path = self.path(&view.node).into_os_string().into_vec();
        let stands = |it: &Label| {
            (&it.path, it.len, it.modified) == (&path, view.len(), view.stat.stx_mtime.tv_sec)
        };
        if view.listing.head().is_none() && !labelled.as_deref().is_some_and(stands) {
            let label = Label::of(path, file)?;
            let stored = run(self.pointer(file, view)?.label(&self.store(caller), &label))?;
            *labelled = stored.then(|| label.into());
        }
        Ok(())
    }

    /// Runs a truncation, after which new contents are to be taken from their start.
    pub fn keeping_pointer(
        &self,
        caller: &Caller,
        file: &File,
        view: &View,
        len: u64,
        truncate: impl FnOnce(&Caller) -> Result<()>,
    ) -> Result<()> {
        if len > view.len() || !self.has_pointer(view)? {
            return truncate(caller);
        }
        let pointer = self.pointer(file, view)?;
        // This cuts nothing off, but it may repeat a truncation that failed to pull the pointer back.
        if len > 0 && len == view.len() && run(pointer.offset(&self.store(caller)))? <= len {
            return truncate(caller);
        }
        self.waits.ensure_awaited(caller)?;
        // An interrupted truncation would go on, and leave the pointer where it was.
        let caller = caller.steadfast();
        truncate(&caller)?;
        run(pointer.truncated(&self.store(&caller), len))
    }

    fn has_pointer(&self, view: &View) -> Result<bool> {
        let name = Name::pointer(Pointer::of(view.stat.stx_ino, Birth::Unknown, &view.listing).key);
        let may_have = !view.node.foreign && !self.is_private(&view.node, &view.stat);
        Ok(may_have && self.backing.ask(async |store| store.peek(&name).await)?.is_some())
    }

    /// The pointer of a file that is about to lose its last name, if it has one, and a way to the file.
    pub(super) fn doomed_pointer(&self, view: &View) -> Result<Option<(Pointer, OwnedFd)>> {
        if !self.has_pointer(view)? {
            return Ok(None);
        }
        let file = self.open_node(&view.node, OFlags::PATH)?;
        Ok(Some((self.pointer(&file, view)?, file)))
    }

    /// NFS gives a removed file a hidden name while it is open, and its takers would not know that it is
    /// gone. What this leaves behind, `plait gc` clears.
    pub(super) fn remove_pointer(
        &self,
        caller: &Caller,
        (pointer, file): (Pointer, OwnedFd),
        before: &View,
    ) {
        let ours = before.listing.links_to(before.stat.stx_ino);
        if stat_at(file, "").is_ok_and(|stat| stat.stx_nlink <= ours) {
            let _ = run(pointer.remove(&self.store(caller)));
        }
    }
}

/// A file's pointer goes with its name, and would start again from zero.
pub fn ensure_named(view: &View) -> Result<()> {
    if view.links() == 0 { Err(removed()) } else { Ok(()) }
}

pub fn removed() -> Error {
    Error::new(Errno::NOENT, "the file was removed")
}
