//! Starts `plaitd` in the background, and shakes hands with it over its standard input and output.
//!
//! The launcher sends a [`Greeting`]. The daemon mounts, and answers with its card or an error. It stays
//! only if it is then sent the cards of its fellow ranks, so a launcher that fails leaves nothing mounted.

use std::io::{BufReader, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::{Errno, FdFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::control::read_line;
use crate::text::to_json;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    /// The rank's number under `--mpi`.
    pub number: Option<u32>,
}

/// One of the programs that are installed beside this one.
pub(crate) fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    if !path.exists() {
        let hint = if name == "plait-mpi" {
            "this plaitfs was built without the `mpi` feature"
        } else {
            "reinstall plaitfs"
        };
        return Err(Error::new(Errno::NOENT, format!("{path:?} is missing; {hint}")));
    }
    Ok(path)
}

/// Replaces this process with a sibling, which gets the same arguments. Returns only on failure.
pub fn become_program(name: &str) -> Error {
    let path = match sibling(name) {
        Ok(path) => path,
        Err(error) => return error,
    };
    let error = Command::new(&path).args(std::env::args_os().skip(1)).exec();
    Error::new(Errno::NOEXEC, format!("cannot run {path:?}: {error}"))
}

pub struct Daemon(Child);

impl Daemon {
    /// Gives the daemon this process's arguments.
    pub fn spawn(greeting: Greeting) -> Result<Self> {
        let (path, inherited) = (sibling("plaitd")?, inherited()?);
        let mut command = Command::new(&path);
        command
            .arg("--handshake")
            .args(std::env::args_os().skip(1))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let detach = move || {
            for fd in &inherited {
                // SAFETY: it is borrowed only to set a flag, which fails harmlessly if it has closed.
                let _ = rustix::io::fcntl_setfd(
                    unsafe { BorrowedFd::borrow_raw(*fd) },
                    FdFlags::CLOEXEC,
                );
            }
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: `detach` makes plain system calls, and neither locks nor allocates.
        unsafe { command.pre_exec(detach) };
        let mut daemon = Self(command.spawn().context(|| format!("cannot run {path:?}"))?);
        // A daemon that could not even start is reported by `card`.
        let _ = daemon.send(&greeting);
        Ok(daemon)
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let sent = self.0.stdin.as_mut().ok_or(Errno::IO)?.write_all(to_json(message)?.as_bytes());
        sent.map_err(|_| Error::new(Errno::IO, "plaitd ended just after it had mounted"))
    }

    /// Waits until the mount serves requests.
    pub fn card(&mut self) -> Result<Value> {
        let mut output = BufReader::new(self.0.stdout.take().ok_or(Errno::IO)?);
        read_line::<Result<Value>>(&mut output)?.unwrap_or_else(|| {
            let status = self.0.wait()?;
            Err(Error::new(Errno::IO, format!("plaitd ended before it had mounted ({status})")))
        })
    }

    pub fn confirm(mut self, cards: &[Value]) -> Result<Child> {
        self.send(&cards).map(|()| self.0)
    }

    /// Waits for the daemon to unmount and end.
    pub fn dismiss(mut self) {
        let _ = self.0.wait();
    }
}

/// Returns once the mount serves requests.
pub fn detached() -> Result<Child> {
    let mut daemon = Daemon::spawn(Greeting::default())?;
    match daemon.card() {
        Ok(_) => daemon.confirm(&[]),
        Err(error) => {
            daemon.dismiss();
            Err(error)
        }
    }
}

/// The descriptors above standard error. In a daemon they would keep its launcher's pipes, sockets and
/// locks open for good.
pub(crate) fn inherited() -> Result<Vec<RawFd>> {
    let names = std::fs::read_dir("/proc/self/fd").context(|| "cannot list /proc/self/fd")?;
    Ok(names
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|fd| *fd > 2)
        .collect())
}
