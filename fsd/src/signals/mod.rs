//! Passes signals on to a child, so that it gets each exactly once.

mod witness;

use std::fs::File;
use std::process::{Child, ExitStatus};

use plaitfs_engine::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::origin::{Origin, WithOrigin};

pub(crate) use self::witness::WITNESS;
use self::witness::Witness;
use crate::cli;

const FORWARDED: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

/// Catches the signals that ask a job to stop or to save its state, and that of a child's end. They stay
/// caught for good, so that they do not cut a merge short.
pub fn catch() -> Result<SignalsInfo<WithOrigin>> {
    let caught = FORWARDED.into_iter().filter(|it| *it != Signal::HUP || !is_under_nohup());
    Ok(SignalsInfo::new(caught.chain([Signal::CHILD]).map(Signal::as_raw))?)
}

/// A handler would undo that, for the children too.
fn is_under_nohup() -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only reads the old.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Waits for a child, and passes on to it the signals that come meanwhile.
pub fn forwarding_signals(start: impl FnOnce() -> Result<Child>) -> Result<ExitStatus> {
    let mut signals = catch()?;
    let mut child = start()?;
    // After the child, so that its witness has no signal that the child was too young for.
    let mut relay = Relay::start();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for origin in signals.wait() {
            relay.pass_on(&origin, &[Pid::from_child(&child)]);
        }
    }
}

pub struct Relay(Option<Witness>);

impl Relay {
    /// Without a witness a signal may come twice, which is better than never.
    pub fn start() -> Self {
        let start_witness = |_| Witness::start().inspect_err(|error| cli::warn(error)).ok();
        Self(std::env::var_os("SLURM_STEP_ID").and_then(start_witness))
    }

    /// Sends a signal to those children that have not had it. None if it is not one to pass on.
    pub fn pass_on(&mut self, origin: &Origin, children: &[Pid]) -> Option<Signal> {
        let signal = FORWARDED.into_iter().find(|signal| signal.as_raw() == origin.signal)?;
        if !self.0.as_mut().is_some_and(|witness| was_for_whole_step(witness, signal, origin)) {
            for child in children.iter().filter(|child| !was_typed(signal, **child)) {
                let _ = kill_process(*child, signal);
            }
        }
        Some(signal)
    }
}

/// A terminal sends these to the whole foreground group, so the child has had its own.
fn was_typed(signal: Signal, child: Pid) -> bool {
    let foreground = || rustix::termios::tcgetpgrp(File::open("/dev/tty").ok()?).ok();
    matches!(signal, Signal::INT | Signal::QUIT)
        && foreground().is_some_and(|group| rustix::process::getpgid(Some(child)) == Ok(group))
}

/// The witness is asked whoever the sender is, so that it does not keep the signal for a later question.
fn was_for_whole_step(witness: &mut Witness, signal: Signal, origin: &Origin) -> bool {
    let sender =
        origin.process.and_then(|from| std::fs::read(format!("/proc/{}/comm", from.pid)).ok());
    let from_slurm = sender.is_some_and(|name| name == b"slurmstepd\n");
    witness.had(signal, from_slurm) && from_slurm
}
