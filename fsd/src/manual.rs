//! Man pages and shell completions, made from the definition of the command line.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use plaitfs_engine::{Context, Result};

use crate::cli::{Cli, print};
use crate::mount_helper::MountHelper;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "plait", &mut script);
    print(String::from_utf8_lossy(&script))
}

/// Writes `man1` and `man8` in a directory such as `/usr/share/man`.
pub fn man_pages(dir: &Path) -> Result<()> {
    let (commands, helpers) = (dir.join("man1"), dir.join("man8"));
    let write = || {
        let mut plait = Cli::command().disable_help_subcommand(true);
        plait.build();
        std::fs::create_dir_all(&commands)?;
        std::fs::create_dir_all(&helpers)?;
        clap_mangen::generate_to(with_usage(plait), &commands)?;
        Man::new(with_usage(MountHelper::command())).section("8").generate_to(&helpers).map(drop)
    };
    write().context(|| format!("cannot write the man pages in {dir:?}"))
}

/// The generator's own synopsis leaves out `--` and the values of options.
fn with_usage(mut command: Command) -> Command {
    let usage = command.render_usage().to_string();
    command
        .override_usage(usage.trim_start_matches("Usage: ").to_owned())
        .mut_subcommands(with_usage)
}
