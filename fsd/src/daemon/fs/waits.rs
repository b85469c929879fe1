//! Waiting on behalf of a process, in a way that a signal can end.

use std::collections::{BTreeSet, VecDeque};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use plaitfs_engine::format::listing::Listing;
use plaitfs_engine::protocol::{Command, Outcome};
use plaitfs_engine::{Error, Result, access};
use rustix::io::Errno;

use super::caller::Caller;
use crate::driver::Engine;

pub const POLL: Duration = Duration::from_millis(50);

/// Programs do not expect `EINTR` from a regular file, and the kernel restarts nothing for us. So a
/// signal that is not fatal ends only a wait that is longer than one silent rank explains.
const GRACE: Duration = Duration::from_secs(5);
const REMEMBERED_INTERRUPTS: usize = 4096;

pub struct Waits {
    engine: Engine,
    interrupted: Mutex<VecDeque<u64>>,
    /// Requests that were answered for a dying caller, and whose threads have yet to come back.
    abandoned: RwLock<BTreeSet<u64>>,
}

impl Waits {
    pub fn new(engine: Engine) -> Self {
        Self { engine, interrupted: Mutex::default(), abandoned: RwLock::default() }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn interrupt(&self, request: u64) {
        let mut interrupted = self.interrupted.lock();
        interrupted.truncate(REMEMBERED_INTERRUPTS - 1);
        interrupted.push_front(request);
    }

    /// Call it before a request is answered in place of its thread, and [`Self::came_back`] when that ends.
    pub fn abandon(&self, caller: &Caller) {
        self.abandoned.write().insert(caller.request);
    }

    pub fn came_back(&self, caller: &Caller) {
        self.abandoned.write().remove(&caller.request);
    }

    /// Runs a step that must precede the answer, or else never happen. It must not touch the backing.
    pub fn before_answer<T>(&self, caller: &Caller, step: impl FnOnce() -> T) -> Result<T> {
        let abandoned = self.abandoned.read();
        if abandoned.contains(&caller.request) { Err(Errno::INTR.into()) } else { Ok(step()) }
    }

    /// Keeps a change from starting once its caller is gone, and others may have moved on.
    pub fn ensure_awaited(&self, caller: &Caller) -> Result<()> {
        self.before_answer(caller, || ())
    }

    pub fn is_interrupted(&self, caller: &Caller) -> bool {
        self.interrupted.lock().contains(&caller.request) || self.ensure_awaited(caller).is_err()
    }

    /// Fails if a wait that began at `since` should end.
    pub fn go_on(&self, caller: &Caller, since: Instant) -> Result<()> {
        if self.is_interrupted(caller) && (since.elapsed() > GRACE || caller.is_killed()) {
            return Err(Errno::INTR.into());
        }
        self.ensure_awaited(caller)
    }

    pub fn command(&self, caller: &Caller, command: Command) -> Result<Outcome> {
        self.command_then(caller, command, |outcome| outcome)
    }

    /// Merges what all ranks have appended to a file, and says whether there could have been anything.
    pub fn merge(&self, caller: &Caller, listing: &Listing, reading: bool) -> Result<bool> {
        let Some(merge) = access::merge_first(listing, reading) else { return Ok(false) };
        self.command(caller, merge).map(|_| true)
    }

    /// The command goes on if the wait is interrupted, and what `then` makes of its outcome is dropped.
    pub fn command_then<T: Send + 'static>(
        &self,
        caller: &Caller,
        command: Command,
        then: impl FnOnce(Outcome) -> T + Send + 'static,
    ) -> Result<T> {
        self.ensure_awaited(caller)?;
        let (since, result) = (Instant::now(), self.engine.ask(command, then));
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

/// Lets a failure to merge pass, but not an interruption.
pub fn unless_unmerged(merged: Result<()>) -> Result<()> {
    merged.or_else(|error| if error.errno() == Errno::INTR { Err(error) } else { Ok(()) })
}
