//! A step for each epoch, of local arrays with a block for each rank. A rank keeps to one data file.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::mpsc::{self, SyncSender};

use rustix::io::Errno;

use super::group::Group;
use super::indices::Indices;
use super::layout::{Attribute, Block, PAYLOAD, VARIABLES};
use super::rows::{Census, NO_BOUNDS, Row, put_column, widen};
use super::sink::{Sink, reserve};
use crate::Result;
use crate::history::{Contents, History};

/// An epoch with more rows becomes several steps. Only the largest that builders make have more.
const MAX_ROWS: usize = 1 << 19;

/// The rows that are worth handing from one thread to the other.
const PARCEL_ROWS: usize = 1 << 14;

/// A step up to this size has its bytes gathered by the thread that sorts it, which evens the two threads' work.
const MAX_GATHERED: u64 = 1 << 20;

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
}

struct Step {
    bytes: Range<u64>,
    /// By rank.
    rows: Vec<Row>,
    /// The rows' bytes, in their order.
    gathered: Option<Vec<u8>>,
}

impl Step {
    fn of(rows: &[Row], contents: &mut Contents<'_>) -> Result<Self> {
        let bytes = rows[0].bytes().start..rows[rows.len() - 1].bytes().end;
        // Sorting the places is quicker than moving whole rows about.
        let mut places: Vec<u64> =
            (0..).zip(rows).map(|(at, row)| u64::from(row.rank()) << 32 | at).collect();
        places.sort_unstable();
        let rows: Vec<Row> = places.into_iter().map(|place| rows[place as u32 as usize]).collect();
        let (len, mut gathered) = (bytes.end - bytes.start, None);
        if len <= MAX_GATHERED {
            contents.expect_jumps(bytes.clone(), MAX_GATHERED)?;
            let gathered = gathered.insert(Vec::with_capacity(len as usize));
            for row in &rows {
                contents.read(row.bytes(), |piece| Ok(gathered.write_all(piece)?))?;
            }
        }
        Ok(Self { bytes, rows, gathered })
    }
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
    let capacity = (BUFFERS / files.len()).min(256 << 10);
    let sinks = files.iter().map(|file| Sink::new(file, 0, capacity)).collect();
    let contents = history.contents();
    let mut steps = Steps { contents, sinks, indices, attributes, progress, written: 0 };
    if let [only] = files {
        reserve(only, census.len);
    }
    std::thread::scope(|scope| {
        let (sender, parcels) = mpsc::sync_channel(0);
        let sorting = scope.spawn(move || sort_steps(history, census, &sender));
        let written = parcels.into_iter().flatten().try_for_each(|step| steps.write_step(&step));
        written.and(sorting.join().expect("a walk does not panic"))
    })?;
    steps.sinks.iter_mut().try_for_each(Sink::flush)?;
    Ok(steps.sinks[0].offset())
}

/// Reads the index while another thread writes, and sends it the steps some at a time.
fn sort_steps(history: &History, census: &Census, sender: &SyncSender<Vec<Step>>) -> Result<()> {
    let (mut parcel, mut parcelled, mut contents) = (Vec::new(), (0, 0), history.contents());
    let mut end_step = |rows: &mut Vec<Row>, is_last: bool| {
        if !rows.is_empty() {
            let step = Step::of(rows, &mut contents)?;
            parcelled.0 += rows.drain(..).len();
            parcelled.1 += step.gathered.as_ref().map_or(0, Vec::len) as u64;
            parcel.push(step);
        }
        if is_last || parcelled.0 >= PARCEL_ROWS || parcelled.1 >= MAX_GATHERED {
            parcelled = (0, 0);
            // The writer has failed, and has an error of its own to give.
            sender.send(std::mem::take(&mut parcel)).map_err(|_| Errno::PIPE)?;
        }
        Result::<()>::Ok(())
    };
    let (mut rows, mut current) = (Vec::new(), None);
    census.walk(history, |row, epoch| {
        // Bytes of no epoch stay with the epoch before them, or at the start with the first.
        let next_epoch = epoch.zip(current).is_some_and(|(epoch, current)| epoch != current);
        if next_epoch || rows.len() == MAX_ROWS {
            end_step(&mut rows, false)?;
        }
        current = epoch.or(current);
        rows.push(row);
        Ok(())
    })?;
    end_step(&mut rows, true)
}

impl Steps<'_> {
    fn write_step(&mut self, Step { bytes, rows, gathered }: &Step) -> Result<()> {
        let mut gathered = gathered.as_deref();
        if gathered.is_none() {
            self.contents.expect_jumps(bytes.clone(), MAX_HELD)?;
        }
        self.written += 1;
        for rows in rows.chunk_by(|a, b| a.rank() == b.rank()) {
            let (rank, blocks) = (rows[0].rank(), blocks_of(rows));
            let subfile = rank % self.sinks.len() as u32;
            let attributes = std::mem::take(&mut self.attributes);
            let group = Group { step: self.written, rank, subfile, blocks: &blocks, attributes };
            group.write(&mut self.sinks[subfile as usize], self.indices, |id, len, sink| {
                if id != PAYLOAD {
                    return put_column(rows, id, sink);
                } else if let Some(rest) = &mut gathered {
                    return sink
                        .put(rest.split_off(..len as usize).expect("it has every row's bytes"));
                }
                rows.iter()
                    .try_for_each(|row| self.contents.read(row.bytes(), |piece| sink.put(piece)))
            })?;
        }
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
