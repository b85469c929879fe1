//! Man pages and shell completions, made from the definition of the command line.

use std::path::Path;

use clap::CommandFactory;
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
        std::fs::create_dir_all(&commands)?;
        std::fs::create_dir_all(&helpers)?;
        clap_mangen::generate_to(Cli::command(), &commands)?;
        Man::new(MountHelper::command()).section("8").generate_to(&helpers).map(drop)
    };
    write().context(|| format!("cannot write the man pages in {dir:?}"))
}
