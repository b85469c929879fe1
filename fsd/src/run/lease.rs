//! A command's hold on a mount, which it shares with the others on the node.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

use crate::cli::invalid;
use crate::control::{Connection, MERGE_TIME, Request};
use crate::launch;
use crate::locate::{self, MountInfo};
use crate::places::{JOB, Places};

/// Tries, a tenth of a second apart, at a daemon that may or may not be leaving.
const MAX_DOUBTS: u32 = 30;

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
pub struct Lease {
    connection: Connection,
    /// If this command started it.
    daemon: Option<Child>,
    pub info: MountInfo,
    /// A shared lock on the journal directory, which counts the commands even when the daemon is dead.
    in_use: File,
}

impl Lease {
    /// Joins the mount that is there, or starts one.
    pub fn take(places: &Places) -> Result<Self> {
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

    pub fn join(info: MountInfo) -> Result<Self> {
        let mut connection = Connection::open(&info)?;
        connection.call(&Request::Lease)?;
        let in_use = File::open(&info.journal_dir)?;
        in_use.lock_shared()?;
        Ok(Self { connection, daemon: None, info, in_use })
    }

    /// The Slurm job that the daemon runs in, if that is not this command's.
    pub fn other_job(&self) -> Option<u64> {
        let environment =
            std::fs::read(format!("/proc/{}/environ", self.connection.pid()?)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let job =
            environment.split('\0').find_map(|entry| entry.strip_prefix(JOB)?.strip_prefix('='))?;
        job.parse().ok().filter(|_| std::env::var_os(JOB).is_none_or(|own| own != job))
    }

    /// Merges everything. Gives false if the daemon is dead, and it falls to this command to recover.
    pub fn release(self) -> Result<bool> {
        let Self { mut connection, daemon, in_use, .. } = self;
        connection.tell_warnings();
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
