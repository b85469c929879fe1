//! Ends a command whose mount has gone from the backing's path.
//!
//! A dead daemon leaves its mount standing, and calls on it fail. But root can unmount it, and the kernel
//! detaches it if the directory underneath is removed or turns stale. The path then leads to the backing.

use std::fs;
use std::io::PipeWriter;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use plaitfs_engine::{Context, Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, kill_process};

use crate::locate::Table;

/// Passes over the node's processes, for those that were forked during the pass before.
const KILL_PASSES: usize = 8;

pub struct Watch {
    /// Closing it ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<Result<()>>,
}

impl Watch {
    /// `process` has a mount namespace of its own, with the mount at `dir`.
    pub fn start(process: u32, dir: &Path) -> Result<Self> {
        let (table, dir) = (Table::of(process)?, PathBuf::from(dir));
        let namespace = namespace_of(process).context(|| "cannot find the command's namespace")?;
        let (stopped, stop) = std::io::pipe()?;
        let watching = move || {
            loop {
                let mut events =
                    [PollFd::new(&table, PollFlags::PRI), PollFd::new(&stopped, PollFlags::IN)];
                retry_on_intr(|| poll(&mut events, None))?;
                if !is_mounted(&table, &dir)? {
                    kill_all_in(namespace)?;
                    return Err(Error::new(
                        Errno::NOTCONN,
                        format!(
                            "the command lost its mount, since {dir:?} was unmounted, moved or removed; \
                            check what it wrote last"
                        ),
                    ));
                }
                if !events[1].revents().is_empty() {
                    return Ok(());
                }
            }
        };
        Ok(Self { stop, thread: std::thread::Builder::new().spawn(watching)? })
    }

    /// Fails if the mount did not last. Lets go of the namespace, which would keep the mount in use.
    pub fn finish(self) -> Result<()> {
        drop(self.stop);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Reads twice before it says no, since an old kernel may skip a line of a table that is changing.
fn is_mounted(table: &Table, dir: &Path) -> Result<bool> {
    let look = || Ok::<_, Error>(table.first_mounted([dir])?.is_some_and(|found| found.is_ours()));
    Ok(look()? || look()?)
}

fn namespace_of(process: u32) -> std::io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{process}/ns/mnt"))?.ino())
}

/// That is the command and its descendants, even those that have left their parents.
fn kill_all_in(namespace: u64) -> Result<()> {
    for _ in 0..KILL_PASSES {
        fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(|process| namespace_of(*process).is_ok_and(|own| own == namespace))
            .filter_map(|process| Pid::from_raw(process as i32))
            .for_each(|process| _ = kill_process(process, Signal::KILL));
    }
    Ok(())
}
