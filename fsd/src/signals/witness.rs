//! A second child, which shows whether a signal came to our children too.
//!
//! Slurm signals a task alone or with all its descendants, as the site has set it up, and the signal does not
//! say which.

use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitCode, Stdio};
use std::time::Duration;

use plaitfs_engine::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::Signal;

use crate::helpers::Helper;

/// How long a sender may take to get from one process to the next.
const SPREAD: Duration = Duration::from_secs(1);

/// A witness that has not answered by then is stopped, and is given up.
const ANSWER_TIME: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub const WITNESS: Helper = Helper { name: "plait-witness", main: testify };

pub struct Witness(Child);

impl Witness {
    pub fn start() -> Result<Self> {
        let mut command = WITNESS.command()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // From its birth, so that every signal waits until it is asked about.
        let block_all = || {
            let mut all = MaybeUninit::uninit();
            // SAFETY: the first call fills the set that the second reads.
            unsafe {
                libc::sigfillset(all.as_mut_ptr());
                libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
            }
            Ok(())
        };
        // SAFETY: `block_all` neither locks nor allocates.
        unsafe { command.pre_exec(block_all) };
        command.spawn().map(Self).context(|| "cannot start the witness of signals")
    }

    /// Whether it has had the signal since it was last asked. If `patient`, it waits for it a while. A dead
    /// witness has not.
    pub fn had(&mut self, signal: Signal, patient: bool) -> bool {
        let mut ask = || {
            let mut answer = [0];
            self.0.stdin.as_mut()?.write_all(&[signal.as_raw() as u8, patient.into()]).ok()?;
            let answers = self.0.stdout.take()?;
            let ready = || poll(&mut [PollFd::new(&answers, PollFlags::IN)], Some(&ANSWER_TIME));
            retry_on_intr(ready).ok().filter(|count| *count == 1)?;
            self.0.stdout.insert(answers).read_exact(&mut answer).ok()?;
            Some(answer == [1])
        };
        ask().unwrap_or(false)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Answers until its input ends.
fn testify() -> Result<ExitCode> {
    let (mut question, mut answers) = ([0; 2], std::io::stdout());
    while std::io::stdin().read_exact(&mut question).is_ok() {
        let [signal, patient] = question;
        let had = take(signal.into(), if patient == 1 { SPREAD } else { Duration::ZERO });
        answers.write_all(&[had.into()]).and_then(|()| answers.flush())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Takes a blocked signal, if it is pending or comes in time.
fn take(signal: i32, limit: Duration) -> bool {
    let limit =
        libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    let mut set = MaybeUninit::uninit();
    loop {
        // SAFETY: the first call initialises the set, and the last may be given no place for details.
        let taken = unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), signal);
            libc::sigtimedwait(set.as_ptr(), std::ptr::null_mut(), &limit)
        };
        // A suspension of the job interrupts it.
        if taken == signal || std::io::Error::last_os_error().raw_os_error() != Some(libc::EINTR) {
            return taken == signal;
        }
    }
}
