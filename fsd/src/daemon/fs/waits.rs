//! Waiting on behalf of a process, in a way that a signal can end.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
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
    pub for_locks: AtomicUsize,
}

impl Caller {
    /// The same, for waits that no signal may end. The kernel numbers its requests from 1.
    pub fn steadfast(&self) -> Self {
        Self { request: 0, ..*self }
    }

    /// The kernel turns every fatal signal into a pending `SIGKILL`.
    fn is_dying(&self) -> bool {
        let pending = self.status().and_then(|status| status.mask("SigPnd"));
        pending.is_some_and(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
    }
}

impl Fs {
    pub fn interrupt(&self, request: u64) {
        let mut interrupted = self.waits.interrupted.lock();
        interrupted.truncate(REMEMBERED_INTERRUPTS - 1);
        interrupted.push_front(request);
    }

    pub(super) fn is_interrupted(&self, caller: &Caller) -> bool {
        self.waits.interrupted.lock().contains(&caller.request)
    }

    /// Fails if a wait that began at `since` should end.
    pub(super) fn go_on(&self, caller: &Caller, since: Instant) -> Result<()> {
        if self.is_interrupted(caller) && (since.elapsed() > GRACE || caller.is_dying()) {
            return Err(Errno::INTR.into());
        }
        Ok(())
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
