//! `flock` and `fcntl` locks, taken on the backing so that they hold across ranks.
//!
//! Each owner gets a descriptor of its own. Closing one may wait for the backing, so it is never done
//! under the table's lock.

mod beacons;
mod closing;
mod kept;
mod scope;
mod wal;

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs_engine::{Result, Stamp};
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;

use self::beacons::Beacons;
use self::closing::Closing;
use self::kept::Kept;
use self::scope::Scope;
use crate::fs::Caller;
use crate::fs::appends::Appends;
use crate::fs::files::{Files, Handle};
use crate::fs::names::{Names, Node, Range, conflict, set_lock};
use crate::fs::waits::Waits;

/// Each waiter has a thread, and some must be left for the requests that would end the wait.
const MAX_WAITERS: usize = 768;
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const MAX_PAUSE: Duration = Duration::from_millis(20);
/// Trouble with one file's locks is logged no more often than this.
const LOG_GAP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Lock {
    pub owner: u64,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: i32,
    /// None for `flock`.
    pub range: Option<Range>,
}

struct Held {
    file: Arc<File>,
    /// The handle through which the owner last asked for a lock.
    through: u64,
    /// It has got one, and so may have appended under it.
    granted: bool,
    /// It has got one since it last unlocked the whole file.
    locked: bool,
}

/// What a close leaves for [`Locks::unlock_closed`] to do.
pub struct Closed {
    node: Arc<Node>,
    /// The locks that the process has lost, and their number in [`Closing`].
    lost: Option<(u64, Held)>,
    /// The handle, if it has other locks and this is its first close.
    closing: Option<u64>,
}

pub struct Locks {
    names: Arc<Names>,
    files: Arc<Files>,
    appends: Arc<Appends>,
    waits: Arc<Waits>,
    kept: Arc<Kept>,
    closing: Arc<Closing>,
    beacons: Beacons,
    scope: Scope,
    waiters: AtomicUsize,
}

/// The locks on one file.
#[derive(Default)]
struct Table {
    /// By owner, and by whether the lock is an `flock`.
    held: Mutex<HashMap<(u64, bool), Held>>,
    used: AtomicBool,
    logged: Mutex<Option<Instant>>,
}

impl Table {
    fn has_locks_through(&self, handle: u64) -> bool {
        self.held.lock().values().any(|held| held.through == handle && held.locked)
    }

    fn may_log(&self) -> bool {
        let mut logged = self.logged.lock();
        logged.take_if(|when| when.elapsed() > LOG_GAP);
        logged.is_none() && logged.replace(Instant::now()).is_none()
    }
}

fn table(node: &Node) -> &Table {
    node.slots.get()
}

fn try_lock(file: &File, Lock { kind, range, .. }: Lock) -> rustix::io::Result<()> {
    let attempt = match (range, kind) {
        (Some(range), _) => set_lock(file, kind, range),
        (None, libc::F_RDLCK) => fs::flock(file, FlockOperation::NonBlockingLockShared),
        (None, libc::F_WRLCK) => fs::flock(file, FlockOperation::NonBlockingLockExclusive),
        (None, _) => fs::flock(file, FlockOperation::Unlock),
    };
    // `ENOSYS` would make the kernel lock on this node only, and say nothing.
    attempt.map_err(|errno| match errno {
        Errno::ACCESS => Errno::AGAIN,
        Errno::NOSYS | Errno::OPNOTSUPP => Errno::NOLCK,
        errno => errno,
    })
}

impl Locks {
    pub fn new(
        names: Arc<Names>,
        files: Arc<Files>,
        appends: Arc<Appends>,
        waits: Arc<Waits>,
        local_locks: bool,
    ) -> Result<Self> {
        let kept = Kept::tended(waits.engine().clone())?;
        let (closing, beacons) =
            (Closing::tended(waits.engine().clone())?, Beacons::new(names.clone()));
        let (scope, waiters) = (Scope::new(names.backing(), local_locks)?, AtomicUsize::new(0));
        Ok(Self { names, files, appends, waits, kept, closing, beacons, scope, waiters })
    }

    /// Closing any descriptor of a file releases the process's `fcntl` locks on it. The handle's own locks
    /// stay, since other descriptors may share them.
    pub fn close(&self, handle: &Handle, owner: u64) -> Option<Closed> {
        let node = &handle.node;
        let lost = table(node).held.lock().remove(&(owner, false));
        let lost = lost.map(|held| (self.names.new_id(), held));
        if let Some((number, _)) = lost {
            self.closing.enter(number, node, true);
        }
        let first =
            table(node).has_locks_through(handle.id) && self.closing.enter(handle.id, node, false);
        let closing = first.then_some(handle.id);
        (first || lost.is_some()).then(|| Closed { node: node.clone(), lost, closing })
    }

    /// Says whether a handle that is being released may have locks.
    pub fn begin_release(&self, Handle { id, node, .. }: &Handle) -> bool {
        let used = table(node).used.load(Relaxed);
        if used && (self.closing.has(*id) || table(node).has_locks_through(*id)) {
            self.closing.enter(*id, node, true);
        }
        used
    }

    fn lock_file(&self, handle: &Handle, lock: Lock) -> Result<Arc<File>> {
        let (node, key) = (&handle.node, (lock.owner, lock.range.is_none()));
        if let Some(held) = table(node).held.lock().get(&key) {
            return Ok(held.file.clone());
        }
        // The owner may go on to lock through other handles, and NFS needs write access even for `flock`.
        // Unless the open is uncached, its client may get a delegation, and then answer queries alone.
        let open = |access| self.names.open_node(node, access | self.names.backing().uncached());
        Ok(Arc::new(open(OFlags::RDWR).or_else(|_| open(handle.access))?.into()))
    }

    /// Gives the kind and range of a lock that stands in the way, or else `F_UNLCK`.
    pub fn test_lock(&self, caller: &Caller, handle: u64, lock: Lock) -> Result<(i32, Range)> {
        let (handle, range) = (self.files.handle(handle)?, lock.range.ok_or(Errno::INVAL)?);
        self.ensure_reach(&handle.node, lock)?;
        let file = self.lock_file(&handle, lock)?;
        if self.opens_wal(&handle.node, lock) {
            self.ensure_unclaimed(&handle.node, &file)?;
        }
        let test = || conflict(&file, lock.kind, range);
        Ok(self.lasting_obstacle(caller, &handle.node, test)?.unwrap_or((libc::F_UNLCK, range)))
    }

    /// The kernel names the owner of an open file's locks by that file's address, which the next `open`
    /// may get while the release is still on its way. The new file must not inherit the old one's locks.
    fn await_namesake(&self, caller: &Caller, handle: &Handle, key: (u64, bool)) -> Result<()> {
        let node = &handle.node;
        let through = || table(node).held.lock().get(&key).map(|held| held.through);
        if through().is_some_and(|other| other != handle.id && self.closing.has(other)) {
            self.have_release(caller, node, vec![self.names.rank()], Stamp::now())?;
        }
        while through().is_some_and(|handle| self.files.handle(handle).is_err()) {
            if self.waits.is_interrupted(caller) {
                return Err(Errno::INTR.into());
            }
            std::thread::sleep(FIRST_PAUSE);
        }
        Ok(())
    }

    pub fn lock(&self, caller: &Caller, handle: u64, lock: Lock, wait: bool) -> Result<()> {
        let handle = self.files.handle(handle)?;
        let (node, key) = (&handle.node, (lock.owner, lock.range.is_none()));
        self.await_namesake(caller, &handle, key)?;
        let granted = |held: &Held| held.granted.then(|| held.file.clone());
        let holds = table(node).held.lock().get(&key).and_then(granted);
        let unlocks = lock.kind == libc::F_UNLCK;
        if let Some(file) = &holds {
            self.catch_up_on(caller, file)?;
            // Changing to a shared lock lets others in too.
            if lock.kind != libc::F_WRLCK {
                self.appends.seal(caller, &handle.appender);
                if unlocks {
                    self.let_go(caller, vec![(file.clone(), Some(lock))])?;
                    if lock.range.is_none_or(|range| range == Range::ALL) {
                        table(node).held.lock().entry(key).and_modify(|held| held.locked = false);
                    }
                    return Ok(());
                }
                self.appends.publish(caller)?;
            }
        } else if unlocks {
            return Ok(());
        }
        self.ensure_reach(node, lock)?;
        self.kept.ensure_room()?;
        let opened = self.lock_file(&handle, lock)?;
        // The closes of a caller that has died meanwhile would not have found this.
        let file = self.waits.before_answer(caller, || {
            table(node).used.store(true, Relaxed);
            let mut all = table(node).held.lock();
            let held = all.entry(key).or_insert(Held {
                file: opened.clone(),
                through: 0,
                granted: false,
                locked: false,
            });
            // A namesake's release may not even have begun. When it does, it must not take this lock away.
            held.through = handle.id;
            held.file.clone()
        })?;
        if self.opens_wal(node, lock) {
            self.claim(node, &file, holds.is_some())?;
        }
        let attempt = || match try_lock(&file, lock) {
            Err(Errno::AGAIN) => Ok(Some(Errno::AGAIN)),
            outcome => outcome.map(|()| None),
        };
        if wait {
            self.await_lock(caller, &file, lock)?;
        } else if let Some(refusal) = self.lasting_obstacle(caller, node, attempt)? {
            return Err(refusal.into());
        }
        let grant = |held: &mut Held| (held.granted, held.locked) = (true, true);
        table(node).held.lock().entry(key).and_modify(grant);
        // What the last holder wrote must be seen, as it is on NFS.
        self.names.backing().refresh(&file)
    }

    fn await_lock(&self, caller: &Caller, file: &File, lock: Lock) -> rustix::io::Result<()> {
        let waiters = self.waiters.fetch_add(1, Relaxed);
        let mut pause = FIRST_PAUSE;
        let outcome = loop {
            match try_lock(file, lock) {
                Err(Errno::AGAIN) => {}
                outcome => break outcome,
            }
            if waiters >= MAX_WAITERS || self.waits.is_interrupted(caller) {
                break Err(if waiters >= MAX_WAITERS { Errno::NOLCK } else { Errno::INTR });
            }
            // A blocking call could not be interrupted.
            std::thread::sleep(pause);
            pause = MAX_PAUSE.min(pause * 2);
        };
        self.waiters.fetch_sub(1, Relaxed);
        outcome
    }

    pub fn unlock_closed(&self, caller: &Caller, closed: Closed) -> Result<()> {
        closed.closing.inspect(|handle| self.announce(*handle, &closed.node));
        closed.lost.map_or(Ok(()), |(number, held)| self.end_release(caller, number, vec![held]))
    }

    /// Releases the locks that belong to an open file rather than to a process. Nobody awaits this.
    pub fn unlock_handle(&self, caller: &Caller, handle: &Handle) {
        let ours = |_: &(u64, bool), held: &mut Held| held.through == handle.id;
        let held = table(&handle.node).held.lock().extract_if(ours).map(|(_, held)| held).collect();
        let _ = self.end_release(caller, handle.id, held);
    }

    /// No signal cuts it short, since a `close` cannot be made again.
    fn end_release(&self, caller: &Caller, closing: u64, held: Vec<Held>) -> Result<()> {
        let granted = held.into_iter().filter(|held| held.granted);
        let releases: Vec<_> = granted.map(|held| (held.file, None)).collect();
        let outcome =
            if releases.is_empty() { Ok(()) } else { self.let_go(&caller.steadfast(), releases) };
        self.closing.leave(closing);
        outcome
    }
}
