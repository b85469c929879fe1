//! Makes a lock be gone once `close` has returned.
//!
//! An `flock` or an open file's `fcntl` lock lasts until the last of its descriptors is closed. The kernel
//! tells of each close in time, but only afterwards that one was the last. So from its first close such a
//! handle is *closing*, and an attempt that it may be in the way of has its rank catch up first.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{RankId, Result, Stamp};
use rustix::io::Errno;

use super::{Locks, table};
use crate::driver::Engine;
use crate::fs::Caller;
use crate::fs::names::Node;

/// The ranks that one attempt asks at once. It asks further ones only as these drop out.
const MAX_ASKED: usize = 32;

/// Returns once every release that the kernel has queued has begun, or its argument says that it may.
type CatchUp = Box<dyn Fn(&dyn Fn() -> bool) + Send + Sync>;

struct Entry {
    node: u64,
    beacon: Option<File>,
    /// Its locks are on their way out, and wait only for the merge.
    released: bool,
}

#[derive(Default)]
pub struct Closing {
    /// By handle. The locks that a process has lost by a close are here too, under a number of their own.
    entries: Mutex<HashMap<u64, Entry>>,
    ended: Condvar,
    kernel: OnceLock<CatchUp>,
}

impl Closing {
    /// Starts the thread that finishes releases for whoever asks.
    pub fn tended(engine: Engine) -> Result<Arc<Self>> {
        let closing = Arc::new(Self::default());
        let tended = closing.clone();
        std::thread::Builder::new().name("releases".into()).spawn(move || {
            let next_pass = || engine.ask(Command::NextReleases, |outcome| outcome).recv();
            while let Ok(Ok(Outcome::Within(time))) = next_pass() {
                tended.finish_releases(Instant::now() + time);
            }
        })?;
        Ok(closing)
    }

    fn finish_releases(&self, due: Instant) {
        let all_begun = || self.entries.lock().values().all(|entry| entry.released);
        if let Some(catch_up) = self.kernel.get() {
            catch_up(&|| all_begun() || Instant::now() >= due);
        }
        let mut entries = self.entries.lock();
        let begun: Vec<_> = entries.iter().filter(|it| it.1.released).map(|it| *it.0).collect();
        let going_on = |all: &mut HashMap<_, _>| begun.iter().any(|id| all.contains_key(id));
        self.ended.wait_while_until(&mut entries, going_on, due);
    }

    /// Says whether it is new.
    pub fn enter(&self, id: u64, node: &Node, released: bool) -> bool {
        let mut entries = self.entries.lock();
        let is_new = !entries.contains_key(&id);
        let entry = entries.entry(id).or_insert(Entry { node: node.id, beacon: None, released });
        entry.released |= released;
        is_new
    }

    pub fn has(&self, id: u64) -> bool {
        self.entries.lock().contains_key(&id)
    }

    /// Call it once the locks are gone, or kept.
    pub fn leave(&self, id: u64) {
        // Closing the beacon may wait for the backing, so it is done with the lock let go.
        let _left = self.entries.lock().remove(&id);
        self.ended.notify_all();
    }
}

impl Locks {
    pub fn catch_up_by(&self, catch_up: impl Fn(&dyn Fn() -> bool) + Send + Sync + 'static) {
        self.closing.kernel.get_or_init(|| Box::new(catch_up));
    }

    /// Shows other ranks that a handle is closing. If that fails, they may only be refused for a moment more.
    pub(super) fn announce(&self, handle: u64, node: &Node) {
        let mut beacon = self.or_warn(node, self.beacons.raise(node.inode));
        if let Some(entry) = self.closing.entries.lock().get_mut(&handle) {
            entry.beacon = beacon.take();
        }
    }

    fn or_warn<T>(&self, node: &Node, outcome: Result<T>) -> Option<T> {
        if let Some(error) = outcome.as_ref().err().filter(|_| table(node).may_log()) {
            let path = self.names.path(node);
            tracing::warn!("a lock on {path:?} may outlast the close of its file: {error}");
        }
        outcome.ok()
    }

    /// Says whether they all have, in time.
    pub(super) fn have_release(
        &self,
        caller: &Caller,
        node: &Node,
        ranks: Vec<RankId>,
        since: Stamp,
    ) -> Result<bool> {
        match self.waits.command(caller, Command::Release(ranks, since)) {
            Err(error) if error.errno() == Errno::INTR => Err(error),
            outcome => Ok(self.or_warn(node, outcome).is_some()),
        }
    }

    /// Gives what stands in the way of an `attempt`, once that cannot be the lock of a closed file.
    pub(super) fn lasting_obstacle<T>(
        &self,
        caller: &Caller,
        node: &Node,
        attempt: impl Fn() -> rustix::io::Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (since, mut asked, mut more) = (Stamp::now(), Vec::new(), true);
        loop {
            let obstacle = attempt()?;
            if obstacle.is_none() || !more {
                return Ok(obstacle);
            }
            let found = self.or_warn(node, self.beacons.find(node.inode, MAX_ASKED));
            let (mut ranks, me) = (found.unwrap_or_default(), self.names.rank());
            let crowd = ranks.len() >= MAX_ASKED;
            let here = self.closing.entries.lock().values().any(|entry| entry.node == node.id);
            ranks.extend((here && !ranks.contains(&me)).then_some(me));
            ranks.retain(|rank| !asked.contains(rank));
            asked.extend(&ranks);
            // Even with nobody to ask, the lock may have gone just before its beacon.
            more = !ranks.is_empty() && self.have_release(caller, node, ranks, since)? && crowd;
        }
    }
}
