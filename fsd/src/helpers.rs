//! The small processes that `plait` needs beside itself. Each is `plait` again, started under another name.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use plaitfs_engine::Result;

use crate::launch::sibling;
use crate::{cli, run, signals};

pub struct Helper {
    pub name: &'static str,
    /// It starts with one thread, which a change of namespace requires.
    pub main: fn() -> Result<ExitCode>,
}

const HELPERS: [Helper; 3] = [run::MAKE_NAMESPACES, run::ENTER, signals::WITNESS];

impl Helper {
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(sibling("plait")?);
        command.arg0(self.name);
        Ok(command)
    }
}

/// None if this process is not a helper.
pub fn run() -> Option<ExitCode> {
    let name = std::env::args_os().next()?;
    let helper = HELPERS.iter().find(|helper| name == helper.name)?;
    Some(cli::exit((helper.main)(), run::FAILED))
}
