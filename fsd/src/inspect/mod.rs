//! The commands that read a file's index: `plait log`, `plait verify` and `plait export`.

mod export;
mod log;
mod print;
mod time;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use plaitfs_engine::Result;
use plaitfs_engine::history::History;

use crate::locate::main_file;

#[derive(clap::Subcommand)]
pub enum Inspect {
    /// Show who wrote each record of a file, and when
    Log(log::Log),
    /// Check a file against its index, and name what is damaged
    Verify(verify::Verify),
    /// Write a file and its index as an ADIOS BP3 file
    Export(export::Export),
}

impl Inspect {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Log(log) => log.run(),
            Self::Verify(verify) => verify.run(),
            Self::Export(export) => export.run(),
        }
    }
}

/// Opens a file for a command that can do without its index, and says so if it has to.
fn open(file: &Path, catalog: Option<&Path>) -> Result<History> {
    let main = main_file(file)?;
    let history = History::open(main.backing, &main.path, catalog)?;
    if history.index_damage().is_some() {
        eprintln!("plait: the index of {file:?} is damaged, so some writers may be unknown");
    } else if !history.has_index() && !history.is_empty() {
        eprintln!("plait: {file:?} has no index, so its writers are unknown");
    }
    Ok(history)
}

fn catalog_dir() -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(cache.join("plait/seek-points-1"))
}

/// Draws only if standard error is a terminal, and clears itself when dropped.
fn progress_bar(bytes: u64) -> ProgressBar {
    let template = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear)
}
