//! `plait run`: a mount for the life of a command, shared by all such commands on the node.
//!
//! With no mountpoint, the command runs *in place*. The daemon mounts at a hidden mountpoint, as it would at
//! any other, and only the command gets a mount namespace, in which that mount covers the backing. This process
//! and the daemon stay outside: in a user namespace, other groups' files would have no owner that FUSE could
//! name, and `fusermount3` no power to clear a dead mount.

mod descriptors;
mod enter;
mod in_place;
mod lease;
mod namespaces;
mod watch;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

pub(crate) use self::enter::ENTER;
use self::lease::Lease;
use self::namespaces::UserNamespace;
pub(crate) use self::namespaces::{MAKE_NAMESPACES, check_namespaces};
use crate::cli::{self, Mount};
use crate::exec;
use crate::locate::{self, MountInfo};
use crate::places::{JOB, Places, resolve};
use crate::signals::forwarding_signals;

/// The status for a failure to mount or merge, which a command's own is unlikely to be. `env` uses it too.
pub const FAILED: u8 = 125;

const UNMERGED: &str = "the command has ended, but its appends are not merged";

/// What to run, and a variable to set for it and not for the daemon.
struct Program<'a> {
    words: &'a [OsString],
    variable: Option<(&'static str, OsString)>,
}

pub fn run(mount: &Mount, bypass: bool, words: &[OsString]) -> Result<ExitCode> {
    let config = mount.config()?;
    let command = &Program { words, variable: bypass.then(exec::bypass).transpose()? };
    if let (Some(dir), None) = (&config.backing, &config.mountpoint)
        && let Some(info) = mount_around(dir)?
    {
        return run_within(info, command);
    }
    let places = Places::for_run(&config)?;
    // Before the mount, so that a refusal leaves the directory untouched.
    let namespace = match places.in_place {
        true => {
            UserNamespace::obtain().map_err(|error| in_place::refusal(&places.backing, error))?
        }
        false => None,
    };
    let lease = Lease::take(&places)?;
    if let Some(job) = lease.other_job() {
        let place = if places.in_place { "journal directory" } else { "mountpoint" };
        cli::warn(format_args!(
            "this mount is job {job}'s, and ends if that is cancelled or times out; \
            to be safe from that, put ${JOB} in the {place}"
        ));
    }
    let status = match places.in_place {
        true => in_place::run(&places, namespace.as_ref(), command),
        false => {
            descriptors::warn_of_hidden_output(&places.mountpoint);
            Ok(run_plainly(command))
        }
    };
    finish(lease, &places).and(status)
}

fn mount_around(dir: &Path) -> Result<Option<MountInfo>> {
    match locate::filesystem_of(&resolve(dir)?)?.is_ours() {
        true => locate::mount_info(dir),
        false => Ok(None),
    }
}

/// The directory shows a mount already, as it does to a `plait run` within another.
fn run_within(info: MountInfo, command: &Program) -> Result<ExitCode> {
    let lease = Lease::join(info)?;
    let status = run_plainly(command);
    match lease.release().context(|| UNMERGED)? {
        true => Ok(status),
        false => Err(died("mount again to merge its journal")),
    }
}

fn run_plainly(command: &Program) -> ExitCode {
    let program = &command.words[0];
    let start = || {
        Command::new(program)
            .args(&command.words[1..])
            .envs(command.variable.clone())
            .spawn()
            .context(|| format!("cannot run {program:?}"))
    };
    forwarding_signals(start).map_or_else(cli::cannot_run, exit_code)
}

/// Merges everything, even if the daemon has died.
fn finish(lease: Lease, places: &Places) -> Result<()> {
    let MountInfo { journal_dir, temporary, .. } = lease.info.clone();
    if lease.release().context(|| UNMERGED)? {
        return Ok(());
    }
    // A new rank on the same journal merges it, and clears the dead mount.
    let again = Lease::take(places).context(|| UNMERGED)?;
    let same = again.info.journal_dir == journal_dir;
    let merged = again.release().context(|| UNMERGED)? && same;
    if temporary {
        let _ = std::fs::remove_dir(&places.mountpoint);
    }
    Err(match merged {
        true => died("the appends that had succeeded are merged"),
        false => died(&format!("run `plait recover` to merge {journal_dir:?}")),
    })
}

fn died(fate: &str) -> Error {
    Error::new(Errno::NOTCONN, format!("the daemon died under the command; {fate}"))
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
