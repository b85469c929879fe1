//! `plait ordered`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use plaitfs_client::{Group, Mode, Share};
use plaitfs_config::{parse_duration, parse_size};
use plaitfs_engine::{Context, Result};
use rustix::io::Errno;

use super::{failure, open, to_stdout};
use crate::cli::exit;

/// The status of a round that may have happened, and so is not simply to be tried again.
const UNCERTAIN: u8 = 3;

#[derive(Args)]
pub struct Ordered {
    /// A file on a mount
    file: PathBuf,
    /// Print this task's share of the file: an even one, in whole lines
    #[arg(long)]
    read: bool,
    /// With --read: this many bytes from the shared pointer instead
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "read")]
    bytes: Option<u64>,
    /// This task's number, from 0 [default: from Slurm, Open MPI or MPICH]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// How many tasks there are [default: from Slurm, Open MPI or MPICH]
    #[arg(long, value_name = "N")]
    tasks: Option<u32>,
    /// Keeps these tasks apart from other jobs that use the file
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// How long to wait for the other tasks, from the end of the input
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10min")]
    timeout: Duration,
}

impl Ordered {
    pub fn run(self) -> ExitCode {
        let outcome = self.attend();
        let uncertain = outcome.as_ref().is_err_and(|error| error.errno() == Errno::INPROGRESS);
        exit(outcome.map(|()| ExitCode::SUCCESS), if uncertain { UNCERTAIN } else { 1 })
    }

    fn attend(self) -> Result<()> {
        let group = Group::from_env_except(self.task, self.tasks)
            .and_then(|group| group.named(self.group.unwrap_or_default()))
            .map_err(failure)?;
        let (task, mode) = (group.task(), if self.read { Mode::Read } else { Mode::Write });
        let file = open(&self.file, mode)?.in_group(group.with_timeout(self.timeout));
        let outcome = if self.read {
            let share = self.bytes.map_or(Share::Even, Share::Bytes);
            to_stdout(|output| file.read_ordered_to(share, output)).map(drop)
        } else {
            file.write_ordered_from(io::stdin().lock()).map_err(failure)
        };
        outcome.context(|| format!("{:?}, task {task}", self.file))
    }
}
