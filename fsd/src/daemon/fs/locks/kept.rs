//! Lets go of locks, but only once this rank's records are merged, so that whoever takes one next
//! appends after them, even to another file. While merging fails the lock is *kept*.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use super::{Lock, Locks, Range, try_lock};
use crate::driver::Engine;
use crate::fs::Caller;

/// Each has a descriptor. With so many, the rank takes no more locks.
const MAX_KEPT: usize = 256;
const RETRY: Duration = Duration::from_millis(250);

/// The descriptor that has the locks, and the unlock that is due. Without one, it is to be closed.
pub type Release = (Arc<File>, Option<Lock>);

#[derive(Default)]
pub struct Kept {
    due: Mutex<Vec<Arc<Release>>>,
    added: Condvar,
    /// Held while releases are made, so that none is made again after its owner has locked anew.
    turn: Mutex<()>,
}

impl Kept {
    /// Starts the thread that tries again.
    pub fn tended(engine: Engine) -> Result<Arc<Self>> {
        let kept = Arc::new(Self::default());
        let tended = kept.clone();
        let merge =
            move || engine.ask(Command::Sync(None), drop).recv().map_err(|_| Errno::SHUTDOWN)?;
        std::thread::Builder::new().name("kept-locks".into()).spawn(move || {
            loop {
                tended.added.wait_while(&mut tended.due.lock(), |due| due.is_empty());
                match tended.release_after(&merge) {
                    Ok(()) => tracing::info!("the records are merged, and their locks released"),
                    Err(_) => std::thread::sleep(RETRY),
                }
            }
        })?;
        Ok(kept)
    }

    pub fn ensure_room(&self) -> Result<()> {
        if self.due.lock().len() < MAX_KEPT { Ok(()) } else { Err(Errno::NOLCK.into()) }
    }

    /// Makes the releases that were due before `merge` began.
    fn release_after(&self, merge: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.due.lock().clone();
        merge()?;
        let _turn = self.turn.lock();
        let mut failure = None;
        for release in &before {
            if self.due.lock().iter().any(|due| Arc::ptr_eq(due, release)) {
                let is_due = |due: &&Arc<Release>| Arc::ptr_eq(&due.0, &release.0);
                let closed =
                    Arc::strong_count(&release.0) == self.due.lock().iter().filter(is_due).count();
                match release.1.map_or(Ok(()), |unlock| try_lock(&release.0, unlock)) {
                    // Once its owner has closed the file, dropping the descriptor does as well.
                    Err(errno) if !closed => failure = Some(errno),
                    _ => self.due.lock().retain(|due| !Arc::ptr_eq(due, release)),
                }
            }
        }
        Ok(failure.map_or(Ok(()), Err)?)
    }
}

impl Locks {
    /// If this fails, the releases are made when they can be.
    pub(super) fn let_go(&self, caller: &Caller, releases: Vec<Release>) -> Result<()> {
        let unlock = |(file, unlock): &Release| {
            // A backing that is FUSE itself would hear of the close late.
            if unlock.is_none() && self.names.backing().has_stale_attributes() {
                for range in [None, Some(Range::ALL)] {
                    let _ = try_lock(file, Lock { owner: 0, kind: libc::F_UNLCK, range });
                }
            }
            unlock.map_or(Ok(()), |lock| try_lock(file, lock))
        };
        let released =
            self.appends.publish(caller).and_then(|()| Ok(releases.iter().try_for_each(unlock)?));
        released.inspect_err(|error: &Error| {
            tracing::warn!("keeping a lock until this rank's records are merged: {error}");
            self.kept.due.lock().extend(releases.into_iter().map(Arc::new));
            self.kept.added.notify_one();
        })
    }

    /// An owner's unlocks that are still due come before whatever it asks next.
    pub(super) fn catch_up_on(&self, caller: &Caller, file: &Arc<File>) -> Result<()> {
        if !self.kept.due.lock().iter().any(|due| Arc::ptr_eq(&due.0, file)) {
            return Ok(());
        }
        self.kept.release_after(|| self.appends.publish(caller))
    }
}
