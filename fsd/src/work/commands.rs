//! The commands that one worker has running, and the signals that come for them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use plaitfs_engine::{Context, Result};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use signal_hook::iterator::exfiltrator::origin::Origin;

use super::ledger::Turn;
use crate::signals::{self, Relay};

/// A scheduler signals a job's processes one by one. So long after a signal has ended a command, the
/// worker's own may still come, and show that the line was not at fault.
const GRACE: Duration = Duration::from_millis(500);

struct Running {
    turn: Turn,
    child: Child,
    ended: Option<Instant>,
}

pub struct Commands {
    command: Vec<OsString>,
    running: Vec<Running>,
    signals: Receiver<Origin>,
    relay: Relay,
    /// The signal that has asked the worker to stop.
    pub stopped_by: Option<Signal>,
}

impl Commands {
    pub fn of(command: Vec<OsString>) -> Result<Self> {
        let (mut caught, (sender, signals)) = (signals::catch()?, sync_channel(64));
        std::thread::spawn(move || caught.forever().try_for_each(|origin| sender.send(origin)));
        Ok(Self { command, running: Vec::new(), signals, relay: Relay::start(), stopped_by: None })
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    pub fn start(&mut self, turn: Turn, line: &[u8]) -> Result<()> {
        let (mut command, worker) = (Command::new(&self.command[0]), getpid());
        command.args(&self.command[1..]).arg(OsStr::from_bytes(line)).stdin(Stdio::null());
        // A dead worker's line will be run again, and should not be running still.
        let die_with_worker = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(worker) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        };
        // SAFETY: it makes two system calls, and takes no lock.
        let child = unsafe { command.pre_exec(die_with_worker) }.spawn();
        let child = child.context(|| format!("cannot run {:?}", self.command[0]))?;
        self.running.push(Running { turn, child, ended: None });
        Ok(())
    }

    /// Passes on the signals that have come, waiting at most so long for one.
    pub fn listen(&mut self, time: Duration) {
        let first = self.signals.recv_timeout(time).ok();
        for origin in first.into_iter().chain(self.signals.try_iter()) {
            // The id of a child that has been waited for may be another process's by now.
            let live = |it: &mut Running| {
                matches!(it.child.try_wait(), Ok(None)).then(|| Pid::from_child(&it.child))
            };
            let children: Vec<Pid> = self.running.iter_mut().filter_map(live).collect();
            let signal = self.relay.pass_on(&origin, &children);
            let stop = signal.filter(|it| !matches!(*it, Signal::USR1 | Signal::USR2));
            self.stopped_by = self.stopped_by.or(stop);
        }
    }

    /// Whether a command has ended since [`Self::take_ended`] last looked.
    pub fn has_ended(&mut self) -> bool {
        self.running
            .iter_mut()
            .any(|it| it.ended.is_none() && matches!(it.child.try_wait(), Ok(Some(_))))
    }

    pub fn take_ended(&mut self) -> Result<Vec<(Turn, ExitStatus)>> {
        let mut ended = Vec::new();
        for at in (0..self.running.len()).rev() {
            let it = &mut self.running[at];
            let Some(status) = it.child.try_wait()? else { continue };
            let by_signal = status.signal().is_some() || status.code() > Some(128);
            let fresh = it.ended.get_or_insert_with(Instant::now).elapsed() < GRACE;
            if !(by_signal && fresh && self.stopped_by.is_none()) {
                ended.push((self.running.swap_remove(at).turn, status));
            }
        }
        Ok(ended)
    }
}
