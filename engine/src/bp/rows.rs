//! Turns spans into the rows of an export, and counts them beforehand: BP3 states sizes before data.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::NONE;
use super::layout::{Attribute, PAYLOAD, VARIABLES};
use super::sink::Sink;
use crate::format::index::{Batch, Origin};
use crate::history::{Appended, History, Query, Source, Span, Visitor};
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
}

/// Writes one variable's element of each row.
pub fn put_column(rows: &[Row], id: usize, sink: &mut Sink<'_>) -> Result<()> {
    fn put<const WIDTH: usize>(rows: &[Row], id: usize, sink: &mut Sink<'_>) -> Result<()> {
        let mut elements = [[0; WIDTH]; 64];
        rows.chunks(elements.len()).try_for_each(|rows| {
            for (element, row) in elements.iter_mut().zip(rows) {
                element.copy_from_slice(&row.0[id].to_le_bytes()[..WIDTH]);
            }
            sink.put(elements[..rows.len()].as_flattened())
        })
    }
    if VARIABLES[id].width == 4 { put::<4>(rows, id, sink) } else { put::<8>(rows, id, sink) }
}

/// The least and greatest of no values.
pub const NO_BOUNDS: (i64, i64) = (i64::MAX, i64::MIN);

/// Widens bounds to hold one variable's element of each row.
pub fn widen(bounds: (i64, i64), rows: &[Row], id: usize) -> (i64, i64) {
    let values = rows.iter().map(|row| row.0[id]);
    values.fold(bounds, |(least, greatest), value| (least.min(value), greatest.max(value)))
}

/// Numbers ranks in the order of their first records.
#[derive(Clone, Default)]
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
pub struct Portion {
    pub first_row: u64,
    pub rows: u64,
    pub offset: u64,
    pub len: u64,
}

#[derive(Default)]
pub struct Census {
    pub rows: u64,
    pub len: u64,
    /// At most one for each data file, of about equal lengths. None is empty.
    pub portions: Vec<Portion>,
    share_len: u64,
    ranks: Ranks,
}

impl Visitor for Census {
    fn span(&mut self, span: Span<'_>) -> Result<()> {
        if let Source::Appended(record) = span.source {
            self.ranks.number(record.author.origin, record.origin);
        }
        self.count(1, span.len);
        Ok(())
    }

    fn takes_batch(&mut self, batch: &Batch) -> bool {
        let Batch { summary, origins, .. } = batch;
        let in_one_share = self.len + summary.len <= self.portions.len() as u64 * self.share_len;
        if in_one_share {
            (0..)
                .zip(origins)
                .for_each(|(position, origin)| _ = self.ranks.number(position, origin));
            self.count(summary.records.min(summary.len), summary.len);
        }
        in_one_share
    }
}

impl Census {
    pub fn take(history: &History, files: usize) -> Result<Self> {
        let mut census =
            Self { share_len: history.len().div_ceil(files as u64), ..Self::default() };
        history.walk_with(&Query { offsets: 0..history.len(), times: None }, &mut census)?;
        Ok(census)
    }

    fn count(&mut self, rows: u64, len: u64) {
        if self.len >= self.portions.len() as u64 * self.share_len {
            self.portions.push(Portion {
                first_row: self.rows,
                offset: self.len,
                ..Portion::default()
            });
        }
        let portion = self.portions.last_mut().expect("the first row starts a portion");
        portion.rows += rows;
        portion.len += len;
        self.rows += rows;
        self.len += len;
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
        let (mut ranks, mut rows) = (self.ranks.clone(), 0);
        let changed =
            || Error::new(Errno::AGAIN, "the index is changing or malformed; run plait verify");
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
