//! Waiting on behalf of a process, in a way that a signal can end.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use super::Fs;

pub const POLL: Duration = Duration::from_millis(50);

/// Programs do not expect `EINTR` from a regular file, and the kernel restarts nothing for us. So a
/// signal that is not fatal ends only a wait that is longer than one silent rank explains.
const GRACE: Duration = Duration::from_secs(5);
const REMEMBERED_INTERRUPTS: usize = 4096;

/// The process behind a request.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub request: u64,
    /// A thread id, or zero if the process is outside our pid namespace.
    pub thread: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Default)]
pub struct Waits {
    interrupted: Mutex<VecDeque<u64>>,
    /// Requests that were answered for a dying caller, and whose threads have yet to come back.
    abandoned: RwLock<BTreeSet<u64>>,
    pub for_locks: AtomicUsize,
}

impl Caller {
    /// The same, for waits that no signal may end. The kernel numbers its requests from 1.
    pub fn steadfast(&self) -> Self {
        Self { request: 0, ..*self }
    }
}

impl Fs {
    pub fn interrupt(&self, request: u64) {
        let mut interrupted = self.waits.interrupted.lock();
        interrupted.truncate(REMEMBERED_INTERRUPTS - 1);
        interrupted.push_front(request);
    }

    /// Call it before a request is answered in place of its thread, and [`Fs::came_back`] when that ends.
    pub fn abandon(&self, caller: &Caller) {
        self.waits.abandoned.write().insert(caller.request);
    }

    pub fn came_back(&self, caller: &Caller) {
        self.waits.abandoned.write().remove(&caller.request);
    }

    /// Runs a step that must precede the answer, or else never happen. It must not touch the backing.
    pub(super) fn before_answer<T>(&self, caller: &Caller, step: impl FnOnce() -> T) -> Result<T> {
        let abandoned = self.waits.abandoned.read();
        if abandoned.contains(&caller.request) { Err(Errno::INTR.into()) } else { Ok(step()) }
    }

    /// Keeps a change from starting once its caller is gone, and others may have moved on.
    pub fn ensure_awaited(&self, caller: &Caller) -> Result<()> {
        self.before_answer(caller, || ())
    }

    pub(super) fn is_interrupted(&self, caller: &Caller) -> bool {
        self.waits.interrupted.lock().contains(&caller.request)
            || self.ensure_awaited(caller).is_err()
    }

    /// Fails if a wait that began at `since` should end.
    pub(super) fn go_on(&self, caller: &Caller, since: Instant) -> Result<()> {
        if self.is_interrupted(caller) && (since.elapsed() > GRACE || caller.is_killed()) {
            return Err(Errno::INTR.into());
        }
        self.ensure_awaited(caller)
    }

    pub(super) fn command(&self, caller: &Caller, command: Command) -> Result<Outcome> {
        self.command_then(caller, command, |outcome| outcome)
    }

    /// The command goes on if the wait is interrupted, and what `then` makes of its outcome is dropped.
    pub(super) fn command_then<T: Send + 'static>(
        &self,
        caller: &Caller,
        command: Command,
        then: impl FnOnce(Outcome) -> T + Send + 'static,
    ) -> Result<T> {
        self.ensure_awaited(caller)?;
        let (since, (sender, result)) = (Instant::now(), sync_channel(1));
        self.engine.submit(command, move |outcome| drop(sender.send(outcome.map(then))));
        loop {
            match result.recv_timeout(POLL) {
                Ok(result) => return result.map_err(for_a_program),
                Err(RecvTimeoutError::Timeout) => self.go_on(caller, since)?,
                Err(RecvTimeoutError::Disconnected) => return Err(Errno::SHUTDOWN.into()),
            }
        }
    }
}

/// An errno about the protocol's own files would mislead a program about the one that it named.
pub fn for_a_program(error: Error) -> Error {
    use Errno as E;
    match error.errno() {
        E::NOSPC
        | E::DQUOT
        | E::FBIG
        | E::ROFS
        | E::ACCESS
        | E::PERM
        | E::STALE
        | E::XDEV
        | E::SHUTDOWN => error,
        _ => Error::new(E::IO, error.to_string()),
    }
}
