//! Keeps a lock that holds on one node only from passing for one that holds on all.
//!
//! It is granted while no other node has a mount. A rank writes its card before it mounts, so of two nodes that
//! would both grant one, the later finds the other.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plaitfs::locate::{LockKind, Reach, filesystem_of};
use plaitfs::survey::{self, this_host};
use plaitfs_engine::backing::Backing;
use plaitfs_engine::{Error, RankId, Result};
use rustix::io::Errno;
use serde::de::IgnoredAny;

use super::{Lock, Locks, table};
use crate::fs::names::Node;

pub struct Scope {
    /// Of `flock`, and of `fcntl` locks. None if the user wants them however far they reach.
    reach: Option<[Reach; 2]>,
    /// For each card that was there at the last look: its host, if that is another node and has a mount.
    hosts: Mutex<HashMap<RankId, Option<String>>>,
    doubted: AtomicBool,
}

impl Scope {
    pub fn new(backing: &Backing, local_locks: bool) -> Result<Self> {
        let filesystem = filesystem_of(backing.path())?;
        let reach = [LockKind::Flock, LockKind::Fcntl].map(|kind| filesystem.reach(kind));
        let (hosts, doubted) = Default::default();
        Ok(Self { reach: (!local_locks).then_some(reach), hosts, doubted })
    }

    fn other_node(&self, backing: &Backing) -> Result<Option<String>> {
        let (mut known, mut seen) = (std::mem::take(&mut *self.hosts.lock()), HashMap::new());
        let mut found = None;
        for rank in survey::ranks(backing)? {
            let host = match known.remove(&rank) {
                Some(host) => host,
                None if found.is_some() => continue,
                None => survey::card::<IgnoredAny>(backing, rank)?.and_then(|(card, _)| {
                    let here = this_host();
                    // Containers on one kernel have names of their own, and share its locks.
                    let shares_kernel = card.boot == here.boot && !here.boot.is_empty();
                    let elsewhere = card.host != here.name && !shares_kernel;
                    (elsewhere && card.mountpoint.is_some()).then_some(card.host)
                }),
            };
            found = found.or_else(|| host.clone());
            seen.insert(rank, host);
        }
        *self.hosts.lock() = seen;
        Ok(found)
    }
}

impl Locks {
    /// Fails if the lock is known to mean nothing to another node that has a mount, and warns if it may.
    pub(super) fn ensure_reach(&self, node: &Node, lock: Lock) -> Result<()> {
        let (scope, backing) = (&self.scope, self.names.backing());
        match scope.reach.as_ref().map(|reach| &reach[usize::from(lock.range.is_some())]) {
            Some(Reach::OneNode(setting)) => {
                let Some(host) = scope.other_node(backing)? else { return Ok(()) };
                let message = format!(
                    "a lock was refused: with `{setting}` the backing's locks hold on one node only, and \
                     {host:?} has a mount too; if that will do, set local_locks = true"
                );
                self.files.warnings.add(message.clone());
                Err(Error::new(Errno::NOLCK, message))
            }
            Some(Reach::Unknown)
                if !scope.doubted.load(Relaxed) && !table(node).used.load(Relaxed) =>
            {
                if let Ok(Some(host)) = scope.other_node(backing) {
                    scope.doubted.store(true, Relaxed);
                    self.files.warnings.add(format!(
                        "a program took a lock, and it is not known whether this kind of backing shows that \
                         to {host:?}; once you have tried it, set local_locks = true"
                    ));
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
