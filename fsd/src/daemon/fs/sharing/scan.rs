//! Finds where the next lines, records or bytes of a file end.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs::cli::invalid;
use plaitfs_client::{self as client, Amount};
use plaitfs_engine::backing::{Backing, fd_path};
use plaitfs_engine::history::{History, Query, Source};
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use super::Sharing;
use crate::fs::names::View;

/// The first read allows so much for each line that is wanted. Later ones double, within these sizes.
const USUAL_LINE: u64 = 128;
const SMALLEST_READ: u64 = 1 << 10;
const LARGEST_READ: u64 = 1 << 20;
const HISTORY_LIFE: Duration = Duration::from_secs(5);

pub struct Found {
    pub end: u64,
    pub count: u64,
    /// There is less than was wanted.
    pub short: bool,
    /// A last line is held back, since it has no newline and some rank may be about to add to it.
    pub ragged: bool,
}

/// The index that was last taken from, of which the next take reads only what is new.
#[derive(Default)]
pub struct LastHistory(Mutex<Option<(History, Instant)>>);

impl LastHistory {
    /// It holds its file open, and closing that waits for a backing that hangs.
    pub fn drop_if_idle(&self) {
        let idle = self
            .0
            .try_lock()
            .and_then(|mut last| last.take_if(|(_, used)| used.elapsed() > HISTORY_LIFE));
        if let Some(idle) = idle {
            tokio::task::spawn_blocking(move || drop(idle));
        }
    }
}

impl Sharing {
    pub(super) fn scan(
        &self,
        file: &File,
        view: &View,
        start: u64,
        amount: Amount,
        through: Option<client::View>,
    ) -> Result<Found> {
        let len = through.map_or(view.len(), |through| through.len_in(view.len())).max(start);
        let (wanted, (mut end, mut count)) = match amount {
            Amount::Bytes(wanted) => {
                let count = wanted.min(len - start);
                (wanted, (start + count, count))
            }
            Amount::Lines(wanted) | Amount::WholeLines(wanted) => {
                (wanted, lines(file, start, len, wanted)?)
            }
            Amount::Records(wanted) => (wanted, self.records(file, start, wanted)?),
            _ => return Err(invalid("the mount's plaitd is too old for this unit")),
        };
        let unended = matches!(amount, Amount::Lines(_)) && count < wanted && end < len;
        let ragged = unended && view.listing.is_active();
        if unended && !ragged {
            (end, count) = (len, count + 1);
        }
        Ok(Found { end, count, short: count < wanted, ragged })
    }

    /// Gives the end and the count. If `start` is inside a record, the rest of that counts as one.
    fn records(&self, file: &File, start: u64, wanted: u64) -> Result<(u64, u64)> {
        let (backing, path) = (Backing::open(self.names.backing().path())?, fd_path(file));
        let last = self.history.0.lock().take();
        let history = match last {
            Some((last, _)) => last.reopen(backing, &path)?,
            None => History::open(backing, &path, None)?,
        };
        let (mut end, mut count) = (start, 0);
        let mut reach = |offset: u64| {
            if offset > end && count < wanted {
                (end, count) = (offset, count + 1);
            }
            if count < wanted { Ok(()) } else { Err(Error::from(Errno::CANCELED)) }
        };
        let query = Query { offsets: start..history.len().max(start), times: None };
        let walked = history.walk(&query, |span| {
            if matches!(span.source, Source::Unindexed) {
                return Err(Error::damaged("its index is damaged, so its records are not known"));
            }
            reach(span.offset).and_then(|()| reach(span.bytes().end))
        });
        match walked.and_then(reach) {
            Err(error) if error.errno() != Errno::CANCELED => return Err(error),
            _ => *self.history.0.lock() = Some((history, Instant::now())),
        }
        Ok((end, count))
    }
}

/// Gives the end and the count of the lines that have their newline.
fn lines(file: &File, start: u64, len: u64, wanted: u64) -> Result<(u64, u64)> {
    let (mut end, mut count) = (start, 0);
    let (mut at, mut buffer) = (start, Vec::new());
    while at < len && count < wanted {
        let size = (at - start).max(wanted.saturating_mul(USUAL_LINE));
        buffer.resize(size.clamp(SMALLEST_READ, LARGEST_READ).min(len - at) as usize, 0);
        let found = file.read_at(&mut buffer, at)?;
        if found == 0 {
            return Err(Error::new(Errno::AGAIN, "it was truncated meanwhile; try again"));
        }
        let room = usize::try_from(wanted - count).unwrap_or(usize::MAX);
        for newline in memchr::memchr_iter(b'\n', &buffer[..found]).take(room) {
            (end, count) = (at + newline as u64 + 1, count + 1);
        }
        at += found as u64;
    }
    Ok((end, count))
}
