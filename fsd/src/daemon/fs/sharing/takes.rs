//! Moves a file's shared pointer on behalf of a process, on that process's own request thread.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use futures::FutureExt;
use plaitfs_client::wire::Span;
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::backing::{Op, Output, birth_of, random_bytes};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::pointer::{Pointer, Store};
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Error, RankId, Result};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::TURNS;
use crate::fs::attrs::View;
use crate::fs::handles::Handle;
use crate::fs::nodes::{Node, reopen};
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

impl Store for Direct<'_> {
    async fn perform(&self, op: Op) -> Result<Output> {
        self.fs.backing.perform(&op)
    }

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
    pub(super) fn check_taker(&self, caller: &Caller, file: &File, view: &View) -> Result<()> {
        if !self.site_wide || caller.uid == view.stat.stx_uid {
            return Ok(());
        }
        let writable =
            self.as_caller(caller, || reopen(file, OFlags::WRONLY).map_err(|error| error.errno()));
        let message = "only its owner, and those who may write to it, may move its pointer";
        writable.map(drop).map_err(|_| Error::new(Errno::ACCESS, message))
    }

    pub(super) fn position(&self, caller: &Caller, handle: &Handle) -> Result<u64> {
        let (file, view) = self.current(caller, handle)?;
        run(self.pointer(&handle.node, &file, &view)?.offset(&self.store(caller)))
    }

    pub(super) fn seek_pointer(&self, caller: &Caller, handle: &Handle, offset: u64) -> Result<()> {
        let (file, view) = self.current(caller, handle)?;
        self.check_taker(caller, &file, &view)?;
        run(self.pointer(&handle.node, &file, &view)?.seek(&self.store(caller), offset))
    }

    pub(super) fn take_next(
        &self,
        caller: &Caller,
        handle: &Handle,
        amount: Amount,
        through: Option<client::View>,
    ) -> Result<Span> {
        let store = self.store(caller);
        let (file, view) = self.current(caller, handle)?;
        self.check_taker(caller, &file, &view)?;
        let (pointer, mut merges) = (self.pointer(&handle.node, &file, &view)?, 0);
        loop {
            let turn = loop {
                match self.sharing.turns[pointer.key.0 as usize % TURNS].try_lock_for(POLL) {
                    Some(turn) => break turn,
                    None => self.go_on(caller, store.since)?,
                }
            };
            let (mut count, mut unmerged) = (0, None);
            let claim = run(pointer.claim(&store, async |start| {
                let (file, view) = self.current(caller, handle)?;
                // Its pointer goes with its name, and would start again from zero.
                if view.links() == 0 {
                    return Err(Error::new(Errno::NOENT, "the file was removed"));
                }
                let found = self.scan(&file, &view, start, amount, through)?;
                let tries = if found.ragged { 1 + DISMISSALS } else { u32::from(found.short) };
                unmerged =
                    Some(view.listing).filter(|listing| listing.is_active() && merges < tries);
                count = found.count;
                Ok(if unmerged.is_some() { start } else { found.end })
            }))?;
            drop(turn);
            let range = run(claim.confirm(&store))?;
            match unmerged.and_then(|listing| Some((listing.key, listing.head()?.id))) {
                None => return Ok(Span { start: range.start, end: range.end, count }),
                Some(_) if merges == 0 => drop(self.up_to(caller, handle, u64::MAX)?),
                Some((key, id)) => drop(self.command(caller, Command::Dismiss { key, id })?),
            }
            merges += 1;
        }
    }

    /// New contents are to be taken from their start.
    pub(in crate::fs) fn pull_pointer_back(
        &self,
        caller: &Caller,
        node: &Node,
        (file, view): (&File, &View),
        len: u64,
    ) -> Result<()> {
        let Ok(pointer) = self.pointer(node, file, view) else { return Ok(()) };
        run(pointer.truncated(&self.store(caller), len))
    }

    /// The pointer of a file that is about to lose its last name, if it has one.
    pub(in crate::fs) fn doomed_pointer(&self, node: &Node, view: &View) -> Option<Pointer> {
        let key = Pointer::of(view.stat.stx_ino, Birth::Unknown, &view.listing).key;
        self.backing.list(&Name::pointer(key)).ok()?;
        self.pointer(node, self.open_node(node, OFlags::PATH).ok()?, view).ok()
    }

    /// What this leaves behind, `plait gc` clears.
    pub(in crate::fs) fn remove_pointer(&self, caller: &Caller, pointer: Pointer) {
        let _ = run(pointer.remove(&self.store(caller)));
    }
}
