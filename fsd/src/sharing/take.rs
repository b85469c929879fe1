//! `plait take`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use plaitfs_client::{Amount, File, Mode};
use plaitfs_config::parse_size;
use plaitfs_engine::{Context, Result};

use super::{failure, open, to_stdout};
use crate::cli::print;

/// The pauses between looks at an empty queue.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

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
