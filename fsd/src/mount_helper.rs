//! `mount.fuse.plait` and `umount.fuse.plait`: the names under which mount(8) and umount(8) run `plait`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::{Args, Parser};
use plaitfs_config::Flags;
use plaitfs_engine::{Context, Result};

use crate::cli::{self, invalid};
use crate::control::{Connection, MERGE_TIME, Request};
use crate::locate;

/// mount(8)'s status for a failure to mount or unmount.
const FAILED: u8 = 32;
/// Options that are for mount(8) or systemd, or that ask for no more than a mount does anyway. It passes
/// `dev` and `suid` for `defaults`; like any FUSE mount, ours allows neither.
const IGNORED: [&str; 17] = [
    "_netdev", "async", "atime", "auto", "defaults", "dev", "exec", "noatime", "noauto", "nodev",
    "nofail", "nosuid", "relatime", "rw", "suid", "user", "users",
];

/// Mount plaitfs from mount(8) or /etc/fstab, where its type is fuse.plait
///
/// An option is a flag of plait-mount(1), such as rail=ib0, config=FILE or allow_other. For umount(8),
/// umount.fuse.plait merges everything first, and fails if it cannot.
#[derive(Parser)]
#[command(name = "mount.fuse.plait")]
pub struct MountHelper {
    /// The shared directory
    backing: PathBuf,
    /// Where to show it
    mountpoint: PathBuf,
    /// Options, with commas between
    #[arg(short, value_delimiter = ',')]
    options: Vec<String>,
    /// Ignore unknown options
    #[arg(short)]
    sloppy: bool,
    /// Check the options, and do not mount
    #[arg(short)]
    fake: bool,
    #[arg(short, hide = true)]
    no_mtab: bool,
    #[arg(short, hide = true)]
    verbose: bool,
    #[arg(short, hide = true)]
    type_name: Option<String>,
}

/// The outcome, if this program was run under a helper's name.
pub fn run() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let outcome = match Path::new(&arguments.next()?).file_name()?.to_str()? {
        "mount.fuse.plait" => MountHelper::parse().mount(),
        "umount.fuse.plait" => unmount(&arguments.collect::<Vec<_>>()),
        _ => return None,
    };
    Some(cli::exit(outcome, FAILED))
}

impl MountHelper {
    fn mount(&self) -> Result<ExitCode> {
        let definition = Flags::augment_args(clap::Command::new("mount"));
        let known: Vec<_> = definition.get_arguments().filter_map(clap::Arg::get_long).collect();
        let mut plait = Command::new(std::env::current_exe()?);
        plait.args(if self.fake { &["config", "show"][..] } else { &["mount"] });
        for option in &self.options {
            let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            let flag = name.replace('_', "-");
            if known.contains(&flag.as_str()) {
                plait.arg(format!("--{flag}{value}"));
            } else if !(self.sloppy || name.is_empty() || IGNORED.contains(&name)) {
                let known = known.join(", ");
                return Err(invalid(format!(
                    "cannot mount with {name:?}; the options are: {known}"
                )));
            }
        }
        plait.arg("--").arg(&self.backing).arg(&self.mountpoint);
        let status = plait.stdout(std::process::Stdio::null()).status()?;
        Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
    }
}

/// The kernel's unmount does not wait for the daemon, and at shutdown the backing goes next. So merge first.
///
/// `plait unmount` would not do: the daemon would remove its own mount, when the caller may mean a copy in
/// another namespace.
fn unmount(arguments: &[OsString]) -> Result<ExitCode> {
    let hurried = arguments.iter().any(|argument| argument == "-l" || argument == "-f");
    let mountpoint = arguments.first().map(OsString::as_os_str).unwrap_or(OsStr::new(""));
    // A mount that is dead, or another user's, can still be unmounted.
    let daemon = || Connection::open(&locate::on_mount(mountpoint.as_ref())?);
    if !hurried && let Ok(mut daemon) = daemon() {
        daemon
            .call(&Request::Sync { file: None, timeout: MERGE_TIME })
            .context(|| format!("{mountpoint:?} is still mounted (-l unmounts regardless)"))?;
    }
    Err(Command::new("/bin/umount").arg("-i").args(arguments).exec())
        .context(|| "cannot run umount")
}
