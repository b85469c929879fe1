//! `plait run`: a mount for the life of a command, shared by all such commands on the node.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::{self, Mount, invalid};
use crate::control::{Connection, Request};
use crate::places::Places;
use crate::{launch, locate};

/// The status for a failure to mount or merge, which a command's own is unlikely to be. `env` uses it too.
pub const FAILED: u8 = 125;

const MERGE_TIME: Duration = Duration::from_secs(600);
const FORWARDED: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub fn run(mount: &Mount, command: &[OsString]) -> Result<ExitCode> {
    let places = Places::new(&mount.config()?, None)?;
    let (mut lease, daemon) = lease(&places)?;
    let status = supervise(command);
    let merged = lease.call(&Request::Release { timeout: MERGE_TIME });
    drop(lease);
    // Slurm kills what a job leaves running, and other jobs may be using this one's daemon.
    if let Some(mut daemon) = daemon.filter(|_| std::env::var_os("SLURM_JOB_ID").is_some()) {
        daemon.wait()?;
    }
    merged.context(|| "the command has ended, but its appends are not merged")?;
    Ok(match status {
        Ok(status) => exit_code(status),
        Err(error) => cli::exit(Err(error.clone()), if error.is_missing() { 127 } else { 126 }),
    })
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// Joins the mount that is there, or starts one. Gives the daemon if it started one.
fn lease(places: &Places) -> Result<(Connection, Option<Child>)> {
    let lock = places.private_file("lock")?;
    let lock = File::create(&lock).context(|| format!("cannot create {lock:?}"))?;
    lock.lock()?;
    let (started, mut daemon) = (Instant::now(), None);
    loop {
        let error = match locate::mount_info(&places.mountpoint)
            .ok()
            .flatten()
            .filter(|info| info.path.is_empty())
        {
            Some(info) if info.backing != places.backing => {
                return Err(invalid(format!(
                    "the mountpoint {:?} is in use for {:?}",
                    places.mountpoint, info.backing
                )));
            }
            Some(info) => match Connection::open(&info)
                .and_then(|mut lease| lease.call(&Request::Lease).map(|_| lease))
            {
                Ok(lease) => return Ok((lease, daemon)),
                Err(error) => error,
            },
            None => match launch::detached() {
                Ok(child) => {
                    daemon = Some(child);
                    continue;
                }
                Err(error) => error,
            },
        };
        // The last command's daemon may be on its way out, with the mount or the journal still its own.
        let leaving = matches!(
            error.errno(),
            Errno::SHUTDOWN | Errno::INPROGRESS | Errno::NOTCONN | Errno::CONNREFUSED
        );
        if !leaving || started.elapsed() > MERGE_TIME {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn supervise(command: &[OsString]) -> Result<ExitStatus> {
    let program = &command[0];
    forwarding_signals(|| {
        std::process::Command::new(program)
            .args(&command[1..])
            .spawn()
            .context(|| format!("cannot run {program:?}"))
    })
}

/// Waits for a child, and passes on to it the signals that ask a job to stop or to save its state. They
/// stay caught afterwards, so that they do not cut the merge short.
pub fn forwarding_signals(start: impl FnOnce() -> Result<Child>) -> Result<ExitStatus> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listen = |number: Signal| {
            signal(SignalKind::from_raw(number.as_raw())).map(|stream| (number, stream))
        };
        let mut signals = FORWARDED
            .into_iter()
            .chain([Signal::CHILD])
            .map(listen)
            .collect::<Result<Vec<_>, _>>()?;
        let mut child = start()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok::<_, Error>(status);
            }
            let next = signals
                .iter_mut()
                .map(|(number, stream)| Box::pin(async { stream.recv().await.map(|()| *number) }));
            let (received, ..) = futures::future::select_all(next).await;
            let pid = Pid::from_child(&child);
            // A terminal sends these to the whole foreground group, so the child has had its own.
            let typed =
                matches!(received, Some(Signal::INT | Signal::QUIT)) && is_in_foreground(pid);
            if let Some(number) = received.filter(|number| *number != Signal::CHILD && !typed) {
                let _ = kill_process(pid, number);
            }
        }
    })
}

fn is_in_foreground(pid: Pid) -> bool {
    let foreground =
        File::open("/dev/tty").ok().and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
    foreground.is_some() && foreground == rustix::process::getpgid(Some(pid)).ok()
}
