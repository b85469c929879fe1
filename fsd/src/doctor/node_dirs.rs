//! Checks of a rank's directories on its own node: the mountpoint and the journal.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plaitfs_config::{Config, SMALLEST_JOURNAL};
use plaitfs_engine::{Context, Result};
use rustix::fs::Access;
use rustix::io::Errno;

use super::Finding;
use crate::cli::invalid;
use crate::places::{private_dir, resolve};
use crate::text::size;
use crate::{control, locate};

const MOUNTPOINT: &str = "mountpoint";
const JOURNAL: &str = "journal";
const IN_MEMORY: [&str; 2] = ["ramfs", "tmpfs"];
const REMOTE: [&str; 7] = ["beegfs", "ceph", "fuse.glusterfs", "gpfs", "lustre", "nfs", "nfs4"];

pub fn mountpoint(config: &Config) -> Vec<Finding> {
    let Some(path) = &config.mountpoint else { return Vec::new() };
    let fix = "name a directory of your own, with nothing mounted on it";
    vec![
        examine_mountpoint(path, config.backing.as_deref())
            .unwrap_or_else(|error| Finding::refusal(MOUNTPOINT, error, fix)),
    ]
}

fn examine_mountpoint(path: &Path, backing: Option<&Path>) -> Result<Finding> {
    let path = resolve(path)?;
    let Some(kind) = locate::mounted_at(&path)? else {
        writable_part(&path)?;
        return Ok(match fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_some()) {
            false => Finding::ok(MOUNTPOINT, format!("{path:?} is free")),
            true => Finding::warn(
                MOUNTPOINT,
                format!("{path:?} has files of its own, which a mount would hide"),
                "move them; a program may have written there while nothing was mounted",
            ),
        });
    };
    let info = match locate::mount_info(&path) {
        Err(error) if error.errno() == Errno::NOTCONN => {
            let problem = format!("the daemon of {path:?} is dead");
            return Ok(Finding::warn(MOUNTPOINT, problem, "mount again, which merges its journal"));
        }
        info => info?.ok_or_else(|| invalid(format!("{path:?} is in use by a {kind} mount")))?,
    };
    let served = resolve(&locate::uncovered(&info.backing)?)?;
    if backing.map(resolve).transpose()?.is_some_and(|backing| backing != served) {
        return Err(invalid(format!("{path:?} is in use for {:?}", info.backing)));
    }
    Ok(match control::status(&info)?.last_error {
        None => Finding::ok(MOUNTPOINT, format!("{path:?} is mounted, and has had no error")),
        Some(error) => Finding::warn(
            MOUNTPOINT,
            format!("the last error of {path:?} was: {error}"),
            format!("mend its cause; `plait sync {path:?}` shows whether merging works again"),
        ),
    })
}

pub fn journal(config: &Config) -> Vec<Finding> {
    let fix = "set journal.dir, or pass --journal-dir, to a new directory on a local disk";
    examine_journal(config, fix).unwrap_or_else(|error| vec![Finding::refusal(JOURNAL, error, fix)])
}

fn examine_journal(config: &Config, elsewhere: &str) -> Result<Vec<Finding>> {
    let path = match &config.journal.dir {
        Some(dir) => resolve(dir).and_then(|dir| check_claim(&dir).map(|()| dir))?,
        None => resolve(&private_dir()?)?,
    };
    let existing = writable_part(&path)?;
    let (kind, space) = (locate::filesystem_of(existing)?.kind, rustix::fs::statvfs(existing)?);
    let (free, wanted) = (space.f_bavail.saturating_mul(space.f_frsize), config.journal.max_size);

    let place = format!("{path:?} is on {kind}");
    let medium = if IN_MEMORY.contains(&kind.as_str()) {
        let risk = "so unmerged records take memory, and do not survive a reboot";
        Finding::warn(JOURNAL, format!("{place}, {risk}"), elsewhere)
    } else if REMOTE.contains(&kind.as_str()) {
        let risk = "so appends wait for the network, and nodes may collide on it";
        Finding::warn(JOURNAL, format!("{place}, {risk}"), elsewhere)
    } else {
        Finding::ok(JOURNAL, place)
    };
    let room = format!("{} is free, and journal.max_size is {}", size(free), size(wanted));
    let room = match free {
        ..SMALLEST_JOURNAL => {
            Finding::fail(JOURNAL, room, format!("free some space, or {elsewhere}"))
        }
        _ if free < wanted => {
            Finding::warn(JOURNAL, room, "free some space, or lower journal.max_size")
        }
        _ => Finding::ok(JOURNAL, room),
    };
    Ok(vec![medium, room])
}

/// A mount takes a directory that is new, empty or a journal already. Asking the journal's own code would
/// take its lock, and so could turn a real mount away.
fn check_claim(dir: &Path) -> Result<()> {
    let Ok(meta) = fs::metadata(dir) else { return Ok(()) };
    if meta.uid() != rustix::process::geteuid().as_raw() {
        return Err(invalid(format!("{dir:?} belongs to user id {}", meta.uid())));
    }
    if !dir.join("lock").exists() && fs::read_dir(dir).is_ok_and(|mut all| all.next().is_some()) {
        return Err(invalid(format!("{dir:?} is not empty, and is not a journal")));
    }
    Ok(())
}

/// The directory itself, or else the nearest above it, in which it would be created.
fn writable_part(dir: &Path) -> Result<&Path> {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    if !existing.is_dir() {
        return Err(invalid(format!("{existing:?} is not a directory")));
    }
    rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK)
        .context(|| format!("cannot write in {existing:?}"))?;
    Ok(existing)
}
