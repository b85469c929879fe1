//! A step for each epoch, of local arrays with a block for each rank. A rank keeps to one data file.

use std::fs::File;

use super::indices::Indices;
use super::layout::{Attribute, Block, Group, PAYLOAD, VARIABLES};
use super::output::Sink;
use super::rows::{Census, NO_BOUNDS, Row, put_column, widen};
use crate::Result;
use crate::history::{Contents, History};

/// An epoch with more rows becomes several steps. Real epochs have fewer.
const MAX_ROWS: usize = 1 << 19;

/// An epoch's bytes are sorted by rank in memory if there are at most this many.
const MAX_HELD: u64 = 32 << 20;

/// For all the data files together.
const BUFFERS: usize = 16 << 20;

struct Steps<'a> {
    contents: Contents<'a>,
    sinks: Vec<Sink<'a>>,
    indices: &'a mut Indices,
    /// Emptied by the first group.
    attributes: &'a [Attribute],
    progress: &'a dyn Fn(u64),
    written: u32,
    rows: Vec<Row>,
}

/// Returns the length of the first data file.
pub fn write(
    history: &History,
    census: &Census,
    attributes: &[Attribute],
    files: &[&File],
    indices: &mut Indices,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<u64> {
    let capacity = (BUFFERS / files.len()).min(1 << 20);
    let sinks = files.iter().map(|file| Sink::new(file, 0, capacity)).collect();
    let contents = history.contents();
    let mut steps =
        Steps { contents, sinks, indices, attributes, progress, written: 0, rows: Vec::new() };
    let mut current = None;
    census.walk(history, |row, epoch| {
        // Bytes of no epoch stay with the epoch before them, or at the start with the first.
        let next_epoch = epoch.zip(current).is_some_and(|(epoch, current)| epoch != current);
        if next_epoch || steps.rows.len() == MAX_ROWS {
            steps.write_step()?;
        }
        current = epoch.or(current);
        steps.rows.push(row);
        Ok(())
    })?;
    steps.write_step()?;
    steps.sinks.iter_mut().try_for_each(Sink::flush)?;
    Ok(steps.sinks[0].offset())
}

impl Steps<'_> {
    fn write_step(&mut self) -> Result<()> {
        let (Some(first), Some(last)) = (self.rows.first(), self.rows.last()) else {
            return Ok(());
        };
        let bytes = first.bytes().start..last.bytes().end;
        self.contents.expect_jumps(bytes.clone(), MAX_HELD)?;
        self.written += 1;
        self.rows.sort_by_key(Row::rank);
        for rows in self.rows.chunk_by(|a, b| a.rank() == b.rank()) {
            let (rank, blocks) = (rows[0].rank(), blocks_of(rows));
            let subfile = rank % self.sinks.len() as u32;
            let attributes = std::mem::take(&mut self.attributes);
            let group = Group { step: self.written, rank, subfile, blocks: &blocks, attributes };
            group.write(&mut self.sinks[subfile as usize], self.indices, |id, _, sink| {
                if id != PAYLOAD {
                    return put_column(rows, id, sink);
                }
                rows.iter()
                    .try_for_each(|row| self.contents.read(row.bytes(), |piece| sink.put(piece)))
            })?;
        }
        self.rows.clear();
        (self.progress)(bytes.end - bytes.start);
        Ok(())
    }
}

fn blocks_of(rows: &[Row]) -> [Block; VARIABLES.len()] {
    std::array::from_fn(|id| match id {
        PAYLOAD => {
            let count = rows.iter().map(|row| row.bytes().end - row.bytes().start).sum();
            Block { count, ..Block::default() }
        }
        _ => Block {
            count: rows.len() as u64,
            bounds: widen(NO_BOUNDS, rows, id),
            ..Block::default()
        },
    })
}
