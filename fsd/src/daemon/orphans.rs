//! Has the journals that dead ranks left on this node merged, when their backing is next mounted here.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use plaitfs::places::{default_journals, resolve};
use plaitfs::survey::{self, Health};
use plaitfs_config::{Config, Source};
use plaitfs_engine::backing::Backing;
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

/// How many entries beside the mount's own journal are looked at.
const MAX_NEIGHBOURS: usize = 4096;

/// Merges them one by one, and gives a line for the log about each. As in `plait recover`, a flag that
/// names a journal means that one alone.
pub fn merge(config: &Config, backing: &Backing, own: &Path) -> Vec<Result<String>> {
    if matches!(config.sources.of("journal.dir"), Source::Flag(_)) {
        return Vec::new();
    }
    match find(backing, own, config.journal.dir.is_some()) {
        Ok(dirs) => {
            dirs.iter().filter_map(|dir| recover(config, backing, dir).transpose()).collect()
        }
        Err(error) => vec![Err(error)],
    }
}

/// Looks in the default place, and beside a journal that is configured. It reads no cards but theirs,
/// since every rank of a large job does this at once.
fn find(backing: &Backing, own: &Path, is_configured: bool) -> Result<Vec<PathBuf>> {
    let mut dirs = default_journals(backing)?;
    // This directory may be shared with other nodes, whose locks may not show here.
    let died_here = |dir: &PathBuf| {
        let user = rustix::process::geteuid().as_raw();
        dir.symlink_metadata().is_ok_and(|meta| meta.is_dir() && meta.uid() == user)
            && JournalDir::belongs_to(dir, backing) == Ok(true)
            && JournalDir::is_locked(dir) == Ok(false)
            && JournalDir::last_use(dir).is_some_and(|(_, ranks)| {
                let entries = survey::examine(backing, ranks, std::time::SystemTime::now());
                entries
                    .is_ok_and(|it| !it.is_empty() && it.iter().all(|it| it.state == Health::Dead))
            })
    };
    let beside = own.parent().filter(|_| is_configured).and_then(|dir| dir.read_dir().ok());
    let beside = beside.into_iter().flatten().flatten().take(MAX_NEIGHBOURS);
    dirs.extend(beside.map(|entry| entry.path()).filter(died_here));
    dirs.retain(|dir| JournalDir::is_locked(dir) == Ok(false));
    dirs.iter().map(|dir| resolve(dir)).collect()
}

/// In a process of its own, which the mount's end does not cut short. None if another got there first.
fn recover(config: &Config, backing: &Backing, dir: &Path) -> Result<Option<String>> {
    let fabric = &config.fabric;
    let mut command = Command::new("/proc/self/exe");
    command.arg("recover").arg(backing.path()).arg("--journal-dir").arg(dir);
    // The mount's own file may have been named by a relative path.
    command.args(["--config", "/dev/null", "--provider", &fabric.provider]);
    command.args(fabric.rails.iter().map(|rail| format!("--rail={rail}")));
    command.args(fabric.ports.iter().map(|it| format!("--ports={}-{}", it.start(), it.end())));
    let output = command.stdin(Stdio::null()).output().context(|| "cannot run `plait recover`")?;
    let said = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        return Ok(Some(said(&output.stdout)));
    }
    let error = said(&output.stderr);
    let was_taken =
        error.contains("is in use by process") || error.contains("no journal to recover");
    if was_taken { Ok(None) } else { Err(Error::new(Errno::IO, error)) }
}
