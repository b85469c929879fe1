//! `plait exec`: runs a command whose appends bypass the kernel.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use plaitfs_engine::{Context, Result};

/// Replaces this process with the command.
pub fn exec(command: &[OsString]) -> Result<ExitCode> {
    Err(Command::new(&command[0]).args(&command[1..]).exec())
        .context(|| format!("cannot run {:?}", command[0]))
}
