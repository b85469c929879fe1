//! The commands that one worker has running, and the signals that come for them.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use plaitfs_engine::{Context, Result};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use signal_hook::iterator::exfiltrator::origin::Origin;

use super::ledger::Turn;
use crate::signals::{self, Relay};

/// A scheduler signals a job's processes one by one. So long after a command has ended, the worker's own
/// signal may still come, and show that the status says nothing of the line.
const GRACE: Duration = Duration::from_millis(500);

struct Running {
    turn: Turn,
    child: Child,
}

pub struct Commands {
    command: Vec<OsString>,
    running: Vec<Running>,
    /// Oldest first, each with the end of its grace.
    ended: VecDeque<(Instant, Turn, ExitStatus)>,
    signals: Receiver<Origin>,
    relay: Relay,
    /// The signal that has asked the worker to stop.
    pub stopped_by: Option<Signal>,
}

impl Commands {
    pub fn of(command: Vec<OsString>) -> Result<Self> {
        let (mut caught, (sender, signals)) = (signals::catch()?, sync_channel(64));
        std::thread::spawn(move || caught.forever().try_for_each(|origin| sender.send(origin)));
        let (running, ended) = Default::default();
        Ok(Self { command, running, ended, signals, relay: Relay::start(), stopped_by: None })
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.ended.is_empty()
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
        self.running.push(Running { turn, child });
        Ok(())
    }

    /// Passes on the signals that have come, waiting at most so long for one.
    pub fn listen(&mut self, time: Duration) {
        let first = self.signals.recv_timeout(time).ok();
        for origin in first.into_iter().chain(self.signals.try_iter()) {
            let children: Vec<_> =
                self.running.iter().map(|it| Pid::from_child(&it.child)).collect();
            let signal = self.relay.pass_on(&origin, &children);
            let stop = signal.filter(|it| !matches!(*it, Signal::USR1 | Signal::USR2));
            self.stopped_by = self.stopped_by.or(stop);
        }
    }

    /// Waits at most so long for a signal or a command's end. Gives the statuses whose grace is over.
    pub fn wait(&mut self, time: Duration) -> Result<Vec<(Turn, ExitStatus)>> {
        // The news of one command's end may have been heard already, before another's start.
        let time = if self.reap()? { Duration::ZERO } else { time };
        let due = self.ended.front().map(|(due, ..)| due.saturating_duration_since(Instant::now()));
        self.listen(due.unwrap_or(time).min(time));
        self.reap()?;
        let now = Instant::now();
        let ripe = self.ended.partition_point(|(due, ..)| *due <= now || self.stopped_by.is_some());
        Ok(self.ended.drain(..ripe).map(|(_, turn, status)| (turn, status)).collect())
    }

    /// Says whether any command has ended since the last call.
    fn reap(&mut self) -> Result<bool> {
        let before = self.running.len();
        for at in (0..before).rev() {
            if let Some(status) = self.running[at].child.try_wait()? {
                let turn = self.running.swap_remove(at).turn;
                self.ended.push_back((Instant::now() + GRACE, turn, status));
            }
        }
        Ok(self.running.len() < before)
    }
}
