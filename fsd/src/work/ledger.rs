//! The file in which workers say what they do, one JSON object a line.
//!
//! Every rank sees a file's appends in one order. That order is all the agreement that workers have.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plaitfs_engine::{Context, Result};
use serde::{Deserialize, Serialize};

use super::queue::Key;
use crate::cli::invalid;
use crate::text::to_json;

const VERSION: u32 = 1;
const LONGEST_ENTRY: u64 = 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    version: u32,
    /// Unix seconds.
    pub time: i64,
    pub worker: String,
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    /// A bid for a turn. The first in the file wins.
    Run {
        turn: Turn,
        lease_ms: u64,
    },
    Done {
        turn: Turn,
    },
    /// `last` says that the worker's tries are used up.
    Failed {
        turn: Turn,
        how: String,
        last: bool,
    },
    /// Stopped from outside, which costs no try.
    Dropped {
        turn: Turn,
    },
    Alive,
}

/// One run of one line.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    #[serde(with = "hexadecimal")]
    pub line: Key,
    pub number: u32,
}

mod hexadecimal {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(key: &u128, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{key:032x}"))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<u128, D::Error> {
        u128::from_str_radix(<&str>::deserialize(from)?, 16).map_err(Error::custom)
    }
}

impl Entry {
    pub fn new(worker: &str, event: Event) -> Self {
        let time = jiff::Timestamp::now().as_second();
        Self { version: VERSION, time, worker: worker.into(), event }
    }

    fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().filter(|entry: &Self| entry.version == VERSION)
    }
}

pub struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    count: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).context(|| format!("cannot read {path:?}"))?;
        Ok(Self { path: path.into(), file: BufReader::with_capacity(1 << 20, file), count: 0 })
    }

    /// Passes on the entries that have come since the last call.
    pub fn catch_up(&mut self, apply: impl FnMut(Entry)) -> Result<()> {
        self.read(|_| false, apply)
    }

    /// The same, once, for a ledger in the backing, whose end may be in the middle of a merge.
    pub fn glance(mut self, apply: impl FnMut(Entry)) -> Result<()> {
        let is_cut = |line: &[u8]| !line.ends_with(b"\n") && (line.len() as u64) < LONGEST_ENTRY;
        self.read(|line| line.contains(&0) || is_cut(line), apply)
    }

    fn read(&mut self, is_end: impl Fn(&[u8]) -> bool, mut apply: impl FnMut(Entry)) -> Result<()> {
        let (path, mut line) = (&self.path, Vec::new());
        loop {
            line.clear();
            let read = self.file.by_ref().take(LONGEST_ENTRY).read_until(b'\n', &mut line);
            if read.context(|| format!("cannot read {path:?}"))? == 0 || is_end(&line) {
                return Ok(());
            }
            self.count += 1;
            apply(Entry::parse(&line).ok_or_else(|| {
                invalid(format!(
                    "line {} of {path:?} is not one that this release of `plait work` writes; \
                     if the file is something else, name another with --ledger",
                    self.count
                ))
            })?);
        }
    }
}

#[derive(Clone)]
pub struct Writer {
    path: PathBuf,
    file: Arc<File>,
    pub worker: String,
}

impl Writer {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).open(path);
        let file = file.context(|| format!("cannot append to {path:?}"))?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let worker = format!("{host}:{}:{:08x}", std::process::id(), fastrand::u32(..));
        Ok(Self { path: path.into(), file: file.into(), worker })
    }

    pub fn append(&self, event: Event) -> Result<()> {
        let line = to_json(&Entry::new(&self.worker, event))?;
        let written = self.file.as_ref().write_all(line.as_bytes());
        written.context(|| format!("cannot append to {:?}", self.path))
    }

    /// Afterwards nothing can come before this worker's entries that is not there already.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().context(|| format!("cannot sync {:?}", self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_is_written_as_it_was_stored() {
        for line in include_str!("ledger-1.jsonl").split_inclusive('\n') {
            assert_eq!(to_json(&Entry::parse(line.as_bytes()).unwrap()).unwrap(), line);
            assert_eq!(Entry::parse(line.replacen(":1,", ":2,", 1).as_bytes()), None);
        }
    }
}
