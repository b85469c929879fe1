//! Turns spans into the rows of an export, and counts them beforehand: BP3 states sizes before data.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::NONE;
use super::layout::{Attribute, PAYLOAD, VARIABLES};
use super::output::Sink;
use crate::format::index::Origin;
use crate::history::{Appended, History, Query, Source};
use crate::{Epoch, Error, RankId, Result};

/// A record, or other bytes with one source. The values are in the order of the variables.
#[derive(Clone, Copy)]
pub struct Row(pub [i64; PAYLOAD]);

impl Row {
    pub fn rank(&self) -> u32 {
        self.0[0] as u32
    }

    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.0[4] as u64..(self.0[4] + self.0[5]) as u64
    }

    /// Writes the row's element of one variable.
    #[inline]
    pub fn put(&self, id: usize, sink: &mut Sink<'_>) -> Result<()> {
        // Two fixed sizes compile to plain stores.
        match VARIABLES[id].width {
            4 => sink.put(&(self.0[id] as u32).to_le_bytes()),
            _ => sink.put(&self.0[id].to_le_bytes()),
        }
    }
}

/// The least and greatest value of each variable in some rows.
pub struct Bounds(pub [(i64, i64); PAYLOAD]);

impl Bounds {
    pub const EMPTY: Self = Self([(i64::MAX, i64::MIN); PAYLOAD]);

    #[inline]
    pub fn include(&mut self, row: &Row) {
        for ((least, greatest), value) in self.0.iter_mut().zip(row.0) {
            (*least, *greatest) = (value.min(*least), value.max(*greatest));
        }
    }
}

/// Numbers ranks in the order of their first records.
#[derive(Default)]
struct Ranks {
    origins: Vec<Origin>,
    numbers: BTreeMap<RankId, u32>,
    /// By position in the current batch's origins, which saves a search for each record.
    recent: Vec<Option<(RankId, u32)>>,
}

impl Ranks {
    #[inline]
    fn number(&mut self, position: u32, origin: &Origin) -> u32 {
        match self.recent.get(position as usize) {
            Some(Some((rank, number))) if *rank == origin.rank => *number,
            _ => self.find(position as usize, origin),
        }
    }

    fn find(&mut self, position: usize, origin: &Origin) -> u32 {
        let number = *self.numbers.entry(origin.rank).or_insert_with(|| {
            self.origins.push(origin.clone());
            self.origins.len() as u32 - 1
        });
        self.recent.resize(self.recent.len().max(position + 1), None);
        self.recent[position] = Some((origin.rank, number));
        number
    }
}

/// Consecutive rows that go to one data file.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub first_row: u64,
    pub rows: u64,
    pub offset: u64,
    pub len: u64,
}

pub struct Census {
    pub rows: u64,
    pub len: u64,
    /// At most one for each data file, of about equal lengths. None is empty.
    pub shares: Vec<Share>,
    ranks: Ranks,
}

impl Census {
    pub fn take(history: &History, files: usize) -> Result<Self> {
        let (mut shares, mut ranks) = (Vec::<Share>::new(), Ranks::default());
        let (share_len, mut rows) = (history.len().div_ceil(files as u64), 0);
        let len = history.walk(&Query { offsets: 0..history.len(), times: None }, |span| {
            if let Source::Appended(record) = span.source {
                ranks.number(record.author.origin, record.origin);
            }
            if span.offset >= shares.len() as u64 * share_len {
                shares.push(Share { first_row: rows, offset: span.offset, ..Share::default() });
            }
            let share = shares.last_mut().expect("the first span starts a share");
            share.rows += 1;
            share.len += span.len;
            rows += 1;
            Ok(())
        })?;
        Ok(Self { rows, len, shares, ranks })
    }

    pub fn attributes(&self, history: &History) -> Vec<Attribute> {
        let mut attributes = vec![
            Attribute::new("source", &history.name().to_string_lossy()),
            Attribute::new("format", "plaitfs export 1"),
        ];
        for (number, Origin { rank, host }) in self.ranks.origins.iter().enumerate() {
            attributes.push(Attribute::new(format!("ranks/{number}/id"), &rank.to_string()));
            attributes.push(Attribute::new(format!("ranks/{number}/host"), host));
        }
        attributes
    }

    /// Visits the rows that were counted, each with its epoch if it has one.
    pub fn walk(
        &self,
        history: &History,
        mut visit: impl FnMut(Row, Option<Epoch>) -> Result<()>,
    ) -> Result<()> {
        let (mut ranks, mut rows) = (Ranks::default(), 0);
        let changed = || Error::new(Errno::AGAIN, "the index changed meanwhile; try again");
        history.walk(&Query { offsets: 0..self.len, times: None }, |span| {
            let (rank, task, epoch, time) = match span.source {
                Source::Appended(Appended { origin, author, epoch, time, .. }) => {
                    (ranks.number(author.origin, origin), author.writer.task, Some(epoch), time)
                }
                _ => (NONE, None, None, 0),
            };
            rows += 1;
            if rows > self.rows {
                return Err(changed());
            }
            let (task, number) = (task.unwrap_or(NONE).into(), epoch.unwrap_or_default().0 as i64);
            visit(
                Row([rank.into(), task, number, time, span.offset as i64, span.len as i64]),
                epoch,
            )
        })?;
        if rows == self.rows { Ok(()) } else { Err(changed()) }
    }
}
