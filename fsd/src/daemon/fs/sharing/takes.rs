//! Moves a file's shared pointer on behalf of a process, on that process's own request thread.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use futures::FutureExt;
use plaitfs_client::wire::{MAX_INLINE, Span};
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::backing::{Op, Output, birth_of, random_bytes};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::pointer::{Driver, Pointer};
use plaitfs_engine::protocol::Command;
use plaitfs_engine::store::Disk;
use plaitfs_engine::{Context, Error, RankId, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::TURNS;
use crate::fs::attrs::View;
use crate::fs::handles::Handle;
use crate::fs::nodes::{Node, reopen, stat_at};
use crate::fs::waits::POLL;
use crate::fs::{Caller, Fs};

/// How often ranks that have closed a file are asked to leave it, so that its last line can be taken.
const DISMISSALS: u32 = 3;

/// The backing itself, so no future of this ever waits.
struct Direct<'a> {
    fs: &'a Fs,
    caller: &'a Caller,
    since: Instant,
}

impl Disk for Direct<'_> {
    async fn perform(&self, op: Op) -> Result<Output> {
        self.fs.ensure_awaited(self.caller)?;
        self.fs.backing.perform(&op)
    }
}

impl Driver for Direct<'_> {
    async fn jitter(&self, limit: Duration) -> Result<()> {
        std::thread::sleep(limit.mul_f64(self.random() as f64 / u64::MAX as f64));
        self.fs.go_on(self.caller, self.since)
    }

    fn random(&self) -> u64 {
        u64::from_le_bytes(random_bytes())
    }

    fn rank(&self) -> RankId {
        self.fs.sharing.rank
    }
}

fn run<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("see Direct")
}

impl Fs {
    fn store<'a>(&'a self, caller: &'a Caller) -> Direct<'a> {
        Direct { fs: self, caller, since: Instant::now() }
    }

    pub(super) fn pointer(&self, node: &Node, file: impl AsFd, view: &View) -> Result<Pointer> {
        if node.foreign {
            return Err(Error::new(Errno::XDEV, "it is on another filesystem inside the backing"));
        }
        Ok(Pointer::of(view.stat.stx_ino, birth_of(file.as_fd(), &view.stat), &view.listing))
    }

    /// On a site-wide mount, being able to read another user's queue is no right to empty it.
    fn movable_pointer(&self, caller: &Caller, handle: &Handle) -> Result<Pointer> {
        let (file, view) = self.current(caller, handle)?;
        ensure_named(&view)?;
        let pointer = self.pointer(&handle.node, &file, &view)?;
        if !self.site_wide || caller.uid == view.stat.stx_uid {
            return Ok(pointer);
        }
        let writable =
            self.as_caller(caller, || reopen(&file, OFlags::WRONLY).map_err(|error| error.errno()));
        let message = "only its owner, and those who may write to it, may move its pointer";
        writable.map(|_| pointer).map_err(|error| match error.errno() {
            Errno::ACCESS | Errno::PERM => Error::new(Errno::ACCESS, message),
            _ => error,
        })
    }

    pub(super) fn position(&self, caller: &Caller, handle: &Handle) -> Result<u64> {
        let (file, view) = self.current(caller, handle)?;
        run(self.pointer(&handle.node, &file, &view)?.offset(&self.store(caller)))
    }

    pub(super) fn seek_pointer(&self, caller: &Caller, handle: &Handle, offset: u64) -> Result<()> {
        run(self.movable_pointer(caller, handle)?.seek(&self.store(caller), offset))
    }

    pub(super) fn era_for_share(&self, caller: &Caller, handle: &Handle) -> Result<u32> {
        let pointer = self.movable_pointer(caller, handle)?;
        run(pointer.establish(&self.store(caller)))
    }

    pub(super) fn check_era(&self, caller: &Caller, handle: &Handle, era: u32) -> Result<()> {
        let (file, view) = self.current(caller, handle)?;
        match run(self.pointer(&handle.node, &file, &view)?.era(&self.store(caller)))? {
            Some(now) if now != era => Err(truncated()),
            _ => Ok(()),
        }
    }

    /// The bytes of a small take come with it. They are read before the pointer moves, so a truncation
    /// that follows cannot spoil them.
    pub(super) fn take_next(
        &self,
        caller: &Caller,
        handle: &Handle,
        amount: Amount,
        through: Option<client::View>,
    ) -> Result<(Span, Vec<u8>)> {
        let (store, pointer) = (self.store(caller), self.movable_pointer(caller, handle)?);
        let (mut merges, mut failure) = (0, None);
        loop {
            let turn = loop {
                match self.sharing.turns[pointer.key.0 as usize % TURNS].try_lock_for(POLL) {
                    Some(turn) => break turn,
                    None => self.go_on(caller, store.since)?,
                }
            };
            let (mut count, mut unmerged, mut bytes) = (0, None, None);
            let claim = run(pointer.claim(&store, async |start, _| {
                self.refresh(caller, handle)?;
                let (file, view) = self.current(caller, handle)?;
                ensure_named(&view)?;
                let found = self.scan(&file, &view, start, amount, through)?;
                let tries = if found.ragged { 1 + DISMISSALS } else { u32::from(found.short) };
                let lags = merges < tries && failure.is_none();
                unmerged = Some(view.listing).filter(|listing| listing.is_active() && lags);
                let end = if unmerged.is_some() { start } else { found.end };
                (count, bytes) = (found.count, None);
                if through.is_none() && end - start <= MAX_INLINE as u64 {
                    let bytes = bytes.insert(vec![0; (end - start) as usize]);
                    file.read_exact_at(bytes, start).context(|| "it was truncated meanwhile")?;
                }
                Ok(end)
            }))?;
            drop(turn);
            let era = bytes.is_none().then_some(claim.era);
            let Range { start, end } = run(claim.confirm(&store))?;
            let merge = match unmerged.and_then(|listing| Some((listing.key, listing.head()?.id))) {
                Some((key, id)) if merges == 0 => Command::Barrier { key, id, reading: true },
                Some((key, id)) => Command::Dismiss { key, id },
                // A queue whose lines cannot be merged is not empty.
                None => {
                    let taken = (Span { start, end, count, era }, bytes.unwrap_or_default());
                    return failure.filter(|_| count == 0).map_or(Ok(taken), Err);
                }
            };
            self.call_has_returned(caller, &handle.node);
            self.seal(handle);
            failure = self.command(caller, merge).err();

            merges += 1;
        }
    }

    /// Runs a truncation, after which new contents are to be taken from their start.
    pub(in crate::fs) fn keeping_pointer(
        &self,
        caller: &Caller,
        node: &Node,
        (file, view): (&File, &View),
        len: u64,
        truncate: impl FnOnce(&Caller) -> Result<()>,
    ) -> Result<()> {
        if len > view.len() || !self.has_pointer(node, view)? {
            return truncate(caller);
        }
        let pointer = self.pointer(node, file, view)?;
        // This cuts nothing off, but it may repeat a truncation that failed to pull the pointer back.
        if len > 0 && len == view.len() && run(pointer.offset(&self.store(caller)))? <= len {
            return truncate(caller);
        }
        self.ensure_awaited(caller)?;
        // An interrupted truncation would go on, and leave the pointer where it was.
        let caller = caller.steadfast();
        truncate(&caller)?;
        run(pointer.truncated(&self.store(&caller), len))
    }

    /// A client's copy of a queue that was filled again would be handed out a second time.
    pub(super) fn refresh(&self, caller: &Caller, handle: &Handle) -> Result<()> {
        if self.backing.has_stale_attributes() {
            self.backing.refresh(self.current(caller, handle)?.0)?;
        }
        Ok(())
    }

    fn has_pointer(&self, node: &Node, view: &View) -> Result<bool> {
        let name = Name::pointer(Pointer::of(view.stat.stx_ino, Birth::Unknown, &view.listing).key);
        Ok(!node.foreign && self.backing.ask(async |store| store.peek(&name).await)?.is_some())
    }

    /// The pointer of a file that is about to lose its last name, if it has one, and a way to the file.
    pub(in crate::fs) fn doomed_pointer(
        &self,
        node: &Node,
        view: &View,
    ) -> Result<Option<(Pointer, OwnedFd)>> {
        if !self.has_pointer(node, view)? {
            return Ok(None);
        }
        let file = self.open_node(node, OFlags::PATH)?;
        Ok(Some((self.pointer(node, &file, view)?, file)))
    }

    /// NFS gives a removed file a hidden name while it is open, and its takers would not know that it is
    /// gone. What this leaves behind, `plait gc` clears.
    pub(in crate::fs) fn remove_pointer(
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

pub fn truncated() -> Error {
    Error::new(Errno::IO, "the file was truncated while it was being read")
}

/// A file's pointer goes with its name, and would start again from zero.
pub fn ensure_named(view: &View) -> Result<()> {
    if view.links() == 0 { Err(removed()) } else { Ok(()) }
}

pub fn removed() -> Error {
    Error::new(Errno::NOENT, "the file was removed")
}
