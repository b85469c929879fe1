//! The lines of a queue, each with the key by which the ledger knows it.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plaitfs_engine::{Context, Result};

use crate::cli::invalid;

const MOST_LINES: usize = 10_000_000;
const MOST_BYTES: u64 = 2 << 30;
/// Linux passes no longer argument.
const LONGEST_LINE: usize = (128 << 10) - 1;

/// Made of a line's text, and of how many equal lines precede it. So a queue can be edited between jobs.
pub type Key = u128;

pub struct Line {
    pub key: Key,
    /// From 1, as an editor counts.
    pub number: usize,
    pub text: Box<[u8]>,
    ended: bool,
}

pub struct Queue {
    path: PathBuf,
    seen: Option<(u64, u64, i64, i64)>,
    /// The last line at the first read, which needs no newline.
    first_end: Option<Key>,
    /// The number of a line that is left out, since somebody may be half way through adding it.
    pub unfinished: Option<usize>,
}

impl Queue {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), seen: None, first_end: None, unfinished: None }
    }

    /// All lines, unless the file is as it was at the last call.
    pub fn read_if_changed(&mut self) -> Result<Option<Vec<Line>>> {
        self.read().context(|| format!("cannot read the queue {:?}", self.path))
    }

    fn read(&mut self) -> Result<Option<Vec<Line>>> {
        if !self.path.metadata()?.is_file() {
            return Err(invalid("it must be a regular file, since it is read more than once"));
        }
        let file = File::open(&self.path)?;
        let stamp = |it: Metadata| (it.ino(), it.len(), it.mtime(), it.mtime_nsec());
        let now = stamp(file.metadata()?);
        if now.1 > MOST_BYTES {
            return Err(invalid("it is larger than 2 GiB; split it"));
        }
        let before = self.seen.replace(now);
        if before == Some(now) {
            return Ok(None);
        }
        let mut lines = lines(BufReader::with_capacity(1 << 20, file))?;
        if before.is_none() {
            self.first_end = lines.last().map(|line| line.key);
        }
        let unfinished = lines.pop_if(|line| !line.ended && Some(line.key) != self.first_end);
        self.unfinished = unfinished.map(|line| line.number);
        Ok(Some(lines))
    }
}

pub(super) fn lines(mut input: impl BufRead) -> Result<Vec<Line>> {
    let (mut lines, mut read) = (Vec::new(), Vec::new());
    let mut repeats = HashMap::<Key, u128>::new();
    for number in 1.. {
        read.clear();
        // Room for a byte order mark, CR, LF, and one byte too many.
        if input.by_ref().take(LONGEST_LINE as u64 + 6).read_until(b'\n', &mut read)? == 0 {
            break;
        }
        let text = read.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&read);
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let fault = match text {
            _ if text.contains(&0) => "has a NUL byte, as UTF-16 does; no argument can hold one",
            _ if text.len() > LONGEST_LINE => "has 128 KiB or more; no argument can hold that",
            _ if text.trim_ascii().is_empty() => continue,
            _ if lines.len() == MOST_LINES => "is past the limit of 10,000,000; split the queue",
            _ => {
                let hash = blake3::hash(text);
                let first = Key::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at]));
                let earlier = repeats.entry(first).or_default();
                let (key, ended) = (first.wrapping_add(*earlier), read.ends_with(b"\n"));
                lines.push(Line { key, number, text: text.into(), ended });
                *earlier += 1;
                continue;
            }
        };
        return Err(invalid(format!("line {number} {fault}")));
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(text: &str) -> Vec<Key> {
        lines(text.as_bytes()).unwrap().iter().map(|line| line.key).collect()
    }

    #[test]
    fn a_queue_from_an_editor_reads_like_a_clean_one() {
        assert_eq!(keys("\u{feff}a b\r\n\r\n \t\n c\r\nd"), keys("a b\n c\nd\n"));
    }

    #[test]
    fn a_line_that_is_being_added_waits_for_its_newline() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut queue = Queue::at(file.path());
        for (text, count) in [("a\nb", 2), ("aa\nb", 2), ("a\nb\nhal", 2), ("a\nb\nhalf\n", 3)] {
            std::fs::write(&file, text).unwrap();
            assert_eq!(queue.read_if_changed().unwrap().unwrap().len(), count, "{text:?}");
            assert_eq!(queue.unfinished, text.ends_with("hal").then_some(3));
        }
    }

    #[test]
    fn equal_lines_are_separate_work_and_an_edit_moves_no_key() {
        let (before, after) = (keys("a\nb\na\n"), keys("new\na\na\n"));
        assert_ne!(before[0], before[2]);
        assert_eq!([before[0], before[2]], after[1..]);
    }

    #[test]
    fn a_line_that_cannot_be_an_argument_is_named() {
        let longest = "x".repeat(LONGEST_LINE);
        assert_eq!(keys(&format!("\u{feff}{longest}\r\n")).len(), 1);
        for (text, cause) in [(format!("a\n{longest}x\n"), "128 KiB"), ("\na\0".into(), "NUL")] {
            let error = lines(text.as_bytes()).err().unwrap().to_string();
            assert!(error.contains("line 2") && error.contains(cause), "{error}");
        }
    }
}
