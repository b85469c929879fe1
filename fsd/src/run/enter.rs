//! The helper that enters a mount namespace, puts the mount in the backing's place, and becomes the command.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::Parser;
use plaitfs_engine::backing::fd_path;
use plaitfs_engine::{Context, Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive};

use super::descriptors::Inherited;
use super::in_place::refusal;
use super::namespaces::{join_user_namespace, new_mount_namespace};
use crate::helpers::Helper;
use crate::{cli, locate};

pub const ENTER: Helper = Helper { name: "plait-enter", main: enter };

#[derive(Parser)]
struct Arguments {
    /// A byte sent here says that all is in place, and the answer that the command may start.
    socket: RawFd,
    backing: PathBuf,
    mountpoint: PathBuf,
    user_namespace: Option<PathBuf>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn enter() -> Result<ExitCode> {
    let Arguments { socket, backing, mountpoint, user_namespace, command } = Arguments::parse();
    // SAFETY: `plait run` left this descriptor open for us, and nothing else here owns it.
    let mut socket = unsafe { UnixStream::from_raw_fd(socket) };
    let inherited = Inherited::below(&backing)?;
    let working_dir = std::env::current_dir().ok().filter(|dir| dir.starts_with(&backing));

    let entered = user_namespace.map_or(Ok(()), |path| join_user_namespace(&path));
    entered
        .and_then(|()| new_mount_namespace())
        .and_then(|()| exchange(&backing, &mountpoint))
        .map_err(|error| refusal(&backing, error))?;
    if locate::mount_info(&backing)?.is_none_or(|info| info.backing != backing) {
        return Err(Error::new(Errno::NOTCONN, "the mount went before the command could start"));
    }
    // These lead into the backing still, whatever is mounted over it.
    if let Some(dir) = working_dir {
        std::env::set_current_dir(&dir).context(|| format!("cannot enter {dir:?} on the mount"))?;
    }
    inherited.reopen()?;

    if starts_tasks_elsewhere(Path::new(&command[0])) {
        cli::warn(format_args!(
            "tasks that srun starts, or that run on other nodes, will use {backing:?} without the mount; \
            put `plait run` after `srun` or `mpirun`"
        ));
    }
    let admitted = socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut [0]));
    admitted.map_err(|_| Error::new(Errno::IO, "`plait run` ended before its command started"))?;
    drop(socket);
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    Err(error)
        .context(|| format!("cannot run {:?}", command[0]))
        .or_else(|error| Ok(cli::cannot_run(error)))
}

/// Shows the mount at the backing's path, and the backing at the mountpoint, for [`locate::uncovered`].
fn exchange(backing: &Path, mountpoint: &Path) -> Result<()> {
    let mounted = rustix::fs::open(mountpoint, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .context(|| format!("cannot open {mountpoint:?}"))?;
    let covering = || {
        mount_bind_recursive(backing, mountpoint)?;
        // Whoever unmounts the mount finds nothing, and can write nothing.
        mount("plait", backing, "tmpfs", MountFlags::RDONLY, c"mode=0")?;
        mount_bind(fd_path(&mounted), backing)
    };
    covering().context(|| "cannot mount over it")
}

/// Whether the command is `srun`, or a batch script that has several nodes to itself.
fn starts_tasks_elsewhere(program: &Path) -> bool {
    let is_task = ["SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    let has_nodes = std::env::var("SLURM_JOB_NUM_NODES").is_ok_and(|count| count != "1");
    program.file_name().is_some_and(|name| name == "srun") || has_nodes && !is_task
}
