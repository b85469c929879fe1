//! Makes namespaces, and finds the one user namespace that a user's commands on a node have in common.
//!
//! Linux keeps the processes of sibling user namespaces out of each other's memory and descriptors, and MPI
//! libraries need both. So each `plait run` keeps the namespace open, and says so with a read lock on the
//! directory of hidden mounts. The lock's owner and offset tell a newcomer the process and the descriptor.
//! Unlike a note in a file, a lock cannot outlive its process.

use std::fs::{self, File, TryLockError};
use std::io::{BufReader, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use plaitfs_engine::backing::fd_path;
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{
    CapabilitySet, LinkNameSpaceType, UnshareFlags, capabilities, move_into_link_name_space,
    unshare_unsafe,
};

use crate::cli::print;
use crate::control::read_line;
use crate::helpers::Helper;
use crate::places::hidden_mounts;
use crate::text::to_json;

/// How long another command may take to make the namespace, or to let go of it.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(10);
/// A lock's offset has a descriptor's number in so many low bits.
const DESCRIPTOR_BITS: u32 = 30;

pub const MAKE_NAMESPACES: Helper = Helper { name: "plait-namespaces", main: make_and_hold };

pub struct UserNamespace {
    /// First, so that the lock goes before what it points to.
    _advertisement: File,
    namespace: File,
}

impl UserNamespace {
    /// None for a process that may mount without one. Fails if a command could not get its mount namespace.
    pub fn obtain() -> Result<Option<Self>> {
        if may_mount()? {
            return check_namespaces().map(|()| None);
        }
        let (dir, region, started) = (File::open(hidden_mounts()?)?, region(), Instant::now());
        let namespace = loop {
            let error = match find_or_make(&dir, region)? {
                Ok(namespace) => break namespace,
                Err(error) => error,
            };
            if started.elapsed() > PATIENCE {
                return Err(error)
                    .context(|| "cannot join the user namespace of this node's other commands");
            }
            std::thread::sleep(PAUSE);
        };
        lock_call(
            &dir,
            libc::F_SETLK,
            libc::F_RDLCK,
            region + i64::from(namespace.as_raw_fd()),
            1,
        )?;
        dir.unlock()?;
        Ok(Some(Self { _advertisement: dir, namespace }))
    }

    /// Good for as long as this lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd()).into()
    }
}

fn may_mount() -> Result<bool> {
    Ok(capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Where the locks of the processes that can share a namespace with this one start.
fn region() -> i64 {
    // A kernel without such namespaces has no links for them.
    let [pids, users] =
        ["pid", "user"].map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).ok());
    let kin = format!("{pids:?} {users:?} {}", getegid().as_raw());
    i64::from(crc32fast::hash(kin.as_bytes())) << DESCRIPTOR_BITS
}

/// The inner error may pass. A maker takes a `flock` on `dir`, and keeps it.
fn find_or_make(dir: &File, region: i64) -> Result<Result<File>> {
    if let Some(held) = holder(dir, region)? {
        return Ok(open_namespace(&held));
    }
    match dir.try_lock() {
        Ok(()) => match holder(dir, region)? {
            Some(held) => Ok(open_namespace(&held)),
            None => make().map(Ok),
        },
        Err(TryLockError::WouldBlock) => Ok(Err(Error::new(
            Errno::TIMEDOUT,
            format!("one is still making it after {PATIENCE:?}"),
        ))),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Another process's descriptor for the namespace.
fn holder(dir: &File, region: i64) -> Result<Option<PathBuf>> {
    let lock = lock_call(dir, libc::F_GETLK, libc::F_WRLCK, region, 1 << DESCRIPTOR_BITS)?;
    let held = i32::from(lock.l_type) != libc::F_UNLCK;
    Ok(held.then(|| format!("/proc/{}/fd/{}", lock.l_pid, lock.l_start - region).into()))
}

/// Fails if the holder has let go meanwhile.
fn open_namespace(path: &Path) -> Result<File> {
    let file = File::open(path).context(|| format!("cannot open {path:?}"))?;
    match fs::read_link(fd_path(&file))?.to_string_lossy().starts_with("user:[") {
        true => Ok(file),
        false => Err(Error::new(Errno::STALE, format!("{path:?} is not a user namespace"))),
    }
}

fn lock_call(file: &File, call: i32, kind: i32, start: i64, len: i64) -> Result<libc::flock> {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: the descriptor is open, and both calls take a pointer to such a structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), call, &mut lock) } {
        0 => Ok(lock),
        _ => Err(std::io::Error::last_os_error()).context(|| "cannot lock the hidden mounts"),
    }
}

/// Fails if this user could not give a command a mount namespace.
pub fn check_namespaces() -> Result<()> {
    with_helper(|_| Ok(()))
}

fn make() -> Result<File> {
    with_helper(|pid| {
        File::open(format!("/proc/{pid}/ns/user")).context(|| "cannot open the new user namespace")
    })
}

/// Has a helper make the namespaces, and gives its process id to `visit`.
fn with_helper<T>(visit: impl FnOnce(u32) -> Result<T>) -> Result<T> {
    let mut helper =
        MAKE_NAMESPACES.command()?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let made = read_line::<Result<()>>(&mut BufReader::new(helper.stdout.take().ok_or(Errno::IO)?));
    let killed = || Err(Error::new(Errno::IO, "the process that was to make the namespaces died"));
    let outcome =
        made.and_then(|made| made.unwrap_or_else(killed)).and_then(|()| visit(helper.id()));
    helper.wait()?;
    outcome
}

/// Reports the outcome, and stays until its input ends. It tries the mount namespace as well, since a
/// security module may grant a user namespace with no power in it.
fn make_and_hold() -> Result<ExitCode> {
    let users = if may_mount()? { Ok(()) } else { new_user_namespace() };
    print(to_json(&users.and_then(|()| new_mount_namespace()))?)?;
    let _ = std::io::stdin().read(&mut [0]);
    Ok(ExitCode::SUCCESS)
}

/// The user and the group keep their ids.
fn new_user_namespace() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER, "user")?;
    let settings = [
        ("setgroups", "deny".to_owned()),
        ("uid_map", format!("{user} {user} 1")),
        ("gid_map", format!("{group} {group} 1")),
    ];
    settings.iter().try_for_each(|(name, text)| {
        fs::write(format!("/proc/self/{name}"), text)
            .context(|| format!("cannot set the {name} of a user namespace"))
    })
}

pub fn join_user_namespace(path: &Path) -> Result<()> {
    move_into_link_name_space(open_namespace(path)?.as_fd(), Some(LinkNameSpaceType::User))
        .context(|| "cannot join the user namespace")
}

/// Mounts from outside, such as the automounter's, still arrive in it. None leave it.
pub fn new_mount_namespace() -> Result<()> {
    unshare(UnshareFlags::NEWNS, "mount")?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context(|| "cannot keep a mount namespace private")
}

fn unshare(flag: UnshareFlags, kind: &str) -> Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    let outcome = match unsafe { unshare_unsafe(flag) } {
        Err(Errno::NOSPC) => Err(Error::new(
            Errno::PERM,
            "this node's limit on namespaces (sysctl user) allows no more",
        )),
        outcome => outcome.map_err(Error::from),
    };
    outcome.context(|| format!("cannot make a {kind} namespace"))
}
