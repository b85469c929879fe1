//! The control socket: lines of JSON between a command and a daemon. It lives in the journal directory,
//! which only the daemon's user can enter.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plaitfs_engine::backing::fd_path;
use plaitfs_engine::{Context, Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cli::{invalid, warn};
use crate::locate::{self, MountInfo};
use crate::report::RankReport;
use crate::text::to_json;

/// The longest line in either direction. The status of 10,000 peers takes about 2 MB.
pub const MAX_LINE: u64 = 16 << 20;
/// How long the last merge of a mount may take, when nobody has set a limit.
pub const MERGE_TIME: Duration = Duration::from_secs(600);
/// How long a daemon has to answer, beyond the time that the request itself allows.
const SLACK: Duration = Duration::from_secs(20);

/// A later release adds variants, and changes none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Sync {
        file: Option<OsString>,
        timeout: Duration,
    },
    Unmount {
        timeout: Duration,
    },
    /// Keeps a mount that `plait run` started, until `Release` or the end of the connection.
    Lease,
    /// Merges everything, and unmounts if no other lease is left.
    Release {
        timeout: Duration,
    },
    /// What users must be told of their programs' writes, since this connection's lease began.
    Warnings,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Done,
    Status(Box<RankReport>),
    Warnings(Vec<String>),
}

/// Calls `use_socket` with a path that is short enough for a socket address, wherever the journal is.
pub fn at_socket<T>(
    journal_dir: &Path,
    use_socket: impl FnOnce(PathBuf) -> std::io::Result<T>,
) -> Result<T> {
    let dir = rustix::fs::open(journal_dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok(use_socket(fd_path(&dir).join("control"))?)
}

/// None at the end of the input.
pub fn read_line<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = Vec::new();
    if input.take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    from_line(&line).map(Some)
}

pub fn from_line<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|error| {
        Error::new(Errno::PROTO, format!("plait and plaitd differ in version: {error}"))
    })
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(info: &MountInfo) -> Result<Self> {
        let stream = at_socket(&info.journal_dir, UnixStream::connect).map_err(|error| match error
            .errno()
        {
            Errno::ACCESS => Error::new(Errno::ACCESS, "it belongs to another user id"),
            _ => error,
        });
        Ok(Self(BufReader::new(
            stream.context(|| format!("cannot reach the daemon of {:?}", info.mountpoint))?,
        )))
    }

    /// The daemon's process id.
    pub fn pid(&self) -> Option<i32> {
        let daemon = rustix::net::sockopt::socket_peercred(self.0.get_ref()).ok()?;
        Some(daemon.pid.as_raw_pid())
    }

    /// Prints the warnings since the lease. A daemon of release 1 has none to give.
    pub fn tell_warnings(&mut self) {
        if let Ok(Response::Warnings(warnings)) = self.call(&Request::Warnings) {
            warnings.iter().for_each(|warning| warn(format_args!("{warning}")));
        }
    }

    pub fn call(&mut self, request: &Request) -> Result<Response> {
        let allowed = match request {
            Request::Sync { timeout, .. }
            | Request::Unmount { timeout }
            | Request::Release { timeout } => *timeout,
            Request::Status | Request::Lease | Request::Warnings => Duration::ZERO,
        };
        let died =
            || Error::new(Errno::NOTCONN, "the daemon died; mount again to merge its journal");
        self.0.get_mut().set_read_timeout(Some(allowed.saturating_add(SLACK)))?;
        self.0.get_mut().write_all(to_json(request)?.as_bytes()).map_err(|_| died())?;
        match read_line::<Result<Response>>(&mut self.0) {
            Ok(response) => response.ok_or_else(died)?,
            Err(error) if error.errno() == Errno::AGAIN => {
                Err(Error::new(Errno::TIMEDOUT, "the daemon does not answer"))
            }
            Err(error) if error.errno() == Errno::CONNRESET => Err(died()),
            Err(error) => Err(error),
        }
    }
}

pub fn call(info: &MountInfo, request: &Request) -> Result<Response> {
    Connection::open(info)?.call(request)
}

pub fn status(info: &MountInfo) -> Result<Box<RankReport>> {
    match call(info, &Request::Status)? {
        Response::Status(report) => Ok(report),
        _ => Err(invalid("the daemon sent no status")),
    }
}

pub fn unmount(mountpoint: &Path, timeout: Duration) -> Result<()> {
    let info = locate::on_mount(mountpoint)?;
    if !info.path.is_empty() {
        return Err(invalid(format!(
            "{mountpoint:?} is not a mountpoint; it is inside {:?}",
            info.mountpoint
        )));
    }
    call(&info, &Request::Unmount { timeout }).map(drop)
}
