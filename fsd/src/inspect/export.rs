//! `plait export`.

use std::path::PathBuf;
use std::process::ExitCode;

use plaitfs_engine::{Result, bp};

#[derive(clap::Args)]
pub struct Export {
    /// A file on a mount, or in the backing
    file: PathBuf,
    /// The file to write. Only an earlier export is replaced
    #[arg(value_name = "OUT.bp")]
    out: PathBuf,
    /// Write a step for each epoch and a block for each rank, instead of whole arrays
    #[arg(long)]
    steps: bool,
    /// Put the data in this many files, in OUT.bp.dir
    #[arg(long, value_name = "M")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(bp::MAX_SUBFILES)))]
    subfiles: Option<u32>,
}

impl Export {
    pub fn run(self) -> Result<ExitCode> {
        let history = super::open(&self.file, None)?;
        let bar = super::progress_bar(history.len());
        let arrangement = bp::Arrangement { steps: self.steps, subfiles: self.subfiles };
        bp::export(&history, &self.out, arrangement, &|bytes| bar.inc(bytes))?;
        Ok(ExitCode::SUCCESS)
    }
}
