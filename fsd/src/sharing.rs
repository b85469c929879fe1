//! `plait ordered` and `plait take`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use plaitfs_client::{self as client, Amount, File, Group, Mode, Share};
use plaitfs_config::{parse_duration, parse_size};
use plaitfs_engine::{Context, Error, Result};
use rustix::io::Errno;

use crate::cli::{exit, invalid, print};

/// The status of a round that may have happened, and so is not simply to be tried again.
const UNCERTAIN: u8 = 3;

/// The pauses between looks at an empty queue.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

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

#[derive(Args)]
pub struct Take {
    /// A file on a mount
    file: PathBuf,
    /// How many lines to take, or records or bytes
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_count, default_value = "1")]
    count: u64,
    /// Take records, as they were appended
    #[arg(long, conflicts_with = "bytes")]
    records: bool,
    /// Take bytes
    #[arg(long)]
    bytes: bool,
    /// Wait until there are that many, printing them as they come
    #[arg(long, short)]
    follow: bool,
    /// Take nothing, and print the pointer's offset in bytes
    #[arg(long, conflicts_with_all = ["count", "records", "bytes", "follow"])]
    position: bool,
    /// Take nothing, and move the pointer to this offset in bytes
    #[arg(long, value_name = "OFFSET", value_parser = parse_size)]
    #[arg(conflicts_with_all = ["count", "records", "bytes", "follow", "position"])]
    seek: Option<u64>,
}

fn parse_count(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?).filter(|count| *count > 0).ok_or_else(|| "take at least 1".into())
}

/// Never `EPIPE`: what was taken and could not be printed is lost, which is no quiet success.
fn failure(error: client::Error) -> Error {
    match error {
        client::Error::NoGroup => invalid(format!("{error}; pass --task and --tasks")),
        client::Error::Uncertain(message) => Error::new(Errno::INPROGRESS, message),
        error => Error::new(Errno::IO, error.to_string()),
    }
}

fn open(path: &Path, mode: Mode) -> Result<File> {
    File::open(path, mode).map_err(failure).context(|| format!("cannot open {path:?}"))
}

/// Prints what `read` gives, and passes on its count.
fn to_stdout(read: impl FnOnce(&mut dyn Write) -> client::Result<u64>) -> Result<u64> {
    let mut output = io::stdout().lock();
    read(&mut output).and_then(|count| Ok(output.flush().map(|()| count)?)).map_err(failure)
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

impl Take {
    pub fn run(self) -> Result<ExitCode> {
        let file = open(&self.file, Mode::Read)?;
        let outcome = match self.seek {
            Some(offset) => file.seek(offset).map_err(failure).map(|()| true),
            None if self.position => file
                .position()
                .map_err(failure)
                .and_then(|offset| print(format_args!("{offset}\n")).map(|()| true)),
            None => self.take(&file),
        };
        let found = outcome.context(|| format!("cannot take from {:?}", self.file))?;
        Ok(if found { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Says whether there was anything.
    fn take(&self, file: &File) -> Result<bool> {
        let amount = match self {
            Self { records: true, .. } => Amount::Records,
            Self { bytes: true, .. } => Amount::Bytes,
            Self { follow: true, .. } => Amount::WholeLines,
            _ => Amount::Lines,
        };
        let (mut left, mut pause) = (self.count, FIRST_PAUSE);
        loop {
            let taken = to_stdout(|output| file.read_shared_to(amount(left), output))?;
            left -= taken;
            if left == 0 || !self.follow {
                return Ok(left < self.count);
            }
            pause = if taken > 0 { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            std::thread::sleep(pause);
        }
    }
}
