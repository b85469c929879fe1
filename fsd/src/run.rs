//! `plait run`: a mount for the life of a command, shared by all such commands on the node.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

use crate::cli::{self, Mount, invalid};
use crate::control::{Connection, MERGE_TIME, Request};
use crate::launch;
use crate::locate::{self, MountInfo};
use crate::places::Places;
pub use crate::signals::forwarding_signals;

/// The status for a failure to mount or merge, which a command's own is unlikely to be. `env` uses it too.
pub const FAILED: u8 = 125;

/// Tries, a tenth of a second apart, at a daemon that may or may not be leaving.
const MAX_DOUBTS: u32 = 30;
const JOB: &str = "SLURM_JOB_ID";

pub fn run(mount: &Mount, command: &[OsString]) -> Result<ExitCode> {
    let places = Places::new(&mount.config()?, None)?;
    let lease = Lease::take(&places)?;
    if let Some(job) = lease.other_job() {
        cli::warn(format_args!(
            "this mount is job {job}'s, and ends if that is cancelled or times out; \
            to be safe from that, put ${JOB} in the mountpoint"
        ));
    }
    let program = &command[0];
    let status = forwarding_signals(|| {
        Command::new(program)
            .args(&command[1..])
            .spawn()
            .context(|| format!("cannot run {program:?}"))
    });
    let unmerged = || "the command has ended, but its appends are not merged";
    let journal_dir = lease.journal_dir.clone();
    if !lease.release().context(unmerged)? {
        // A new rank on the same journal merges it, and clears the dead mount.
        let again = Lease::take(&places).context(unmerged)?;
        let same = again.journal_dir == journal_dir;
        let fate = match again.release().context(unmerged)? && same {
            true => "the appends that had succeeded are merged".to_owned(),
            false => format!("run `plait recover` to merge {journal_dir:?}"),
        };
        return Err(Error::new(
            Errno::NOTCONN,
            format!("the daemon died under the command; {fate}"),
        ));
    }
    Ok(status.map_or_else(cli::cannot_run, exit_code))
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// Lets one command at a time start or join a mount. Its file goes with it.
struct Turn {
    path: PathBuf,
    _lock: File,
}

impl Turn {
    fn wait(path: PathBuf) -> Result<Self> {
        loop {
            let lock = File::create(&path).context(|| format!("cannot create {path:?}"))?;
            lock.lock()?;
            if lock.metadata()?.nlink() > 0 {
                return Ok(Self { path, _lock: lock });
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// One command's hold on a mount.
struct Lease {
    connection: Connection,
    /// If this command started it.
    daemon: Option<Child>,
    journal_dir: PathBuf,
    /// A shared lock on that directory, which counts the commands even when the daemon is dead.
    in_use: File,
}

impl Lease {
    /// Joins the mount that is there, or starts one.
    fn take(places: &Places) -> Result<Self> {
        let _turn = Turn::wait(places.private_file("lock")?)?;
        let (started, mut daemon, mut doubts) = (Instant::now(), None, 0);
        loop {
            let mounted = locate::mount_info(&places.mountpoint).ok().flatten();
            // The last command's daemon may be on its way out. It gives up its mount, its socket and its
            // journal one by one, and in between looks like one that is broken, or somebody else's.
            let (error, doubtful) = match mounted.filter(|info| info.path.is_empty()) {
                Some(info) if info.backing != places.backing => {
                    return Err(invalid(format!(
                        "the mountpoint {:?} is in use for {:?}",
                        places.mountpoint, info.backing
                    )));
                }
                Some(info) => match Self::join(info) {
                    Ok(lease) => return Ok(Self { daemon, ..lease }),
                    Err(error) => (error, Errno::NOENT),
                },
                None => match launch::detached() {
                    Ok(child) => {
                        daemon = Some(child);
                        continue;
                    }
                    Err(error) => (error, Errno::BUSY),
                },
            };
            let retry = match error.errno() {
                Errno::SHUTDOWN | Errno::INPROGRESS | Errno::NOTCONN | Errno::CONNREFUSED => {
                    started.elapsed() < MERGE_TIME
                }
                errno => {
                    doubts += 1;
                    errno == doubtful && doubts < MAX_DOUBTS
                }
            };
            if !retry {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn join(info: MountInfo) -> Result<Self> {
        let mut connection = Connection::open(&info)?;
        connection.call(&Request::Lease)?;
        let in_use = File::open(&info.journal_dir)?;
        in_use.lock_shared()?;
        Ok(Self { connection, daemon: None, journal_dir: info.journal_dir, in_use })
    }

    /// The Slurm job that the daemon runs in, if that is not this command's.
    fn other_job(&self) -> Option<u64> {
        let environment =
            std::fs::read(format!("/proc/{}/environ", self.connection.pid()?)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let job =
            environment.split('\0').find_map(|entry| entry.strip_prefix(JOB)?.strip_prefix('='))?;
        job.parse().ok().filter(|_| std::env::var_os(JOB).is_none_or(|own| own != job))
    }

    /// Merges everything. Gives false if the daemon is dead, and it falls to this command to recover.
    fn release(self) -> Result<bool> {
        let Self { mut connection, daemon, in_use, .. } = self;
        let merged = connection.call(&Request::Release { timeout: MERGE_TIME });
        drop(connection);
        in_use.unlock()?;
        // Slurm kills what a task leaves running, and other tasks may be using this one's daemon.
        if let Some(mut daemon) = daemon.filter(|_| std::env::var_os(JOB).is_some()) {
            daemon.wait()?;
        }
        match merged {
            Err(error) if error.errno() != Errno::NOTCONN => Err(error),
            // While a dead mount stands, writes to it fail. Without it they would land on the node's disk.
            Err(_) if in_use.try_lock().is_err() => Err(Error::new(
                Errno::NOTCONN,
                "the daemon died; the last command that uses the mount will merge its journal",
            )),
            merged => Ok(merged.is_ok()),
        }
    }
}
