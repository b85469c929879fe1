//! One step of global arrays, so that `payload` is the main file. Each data file has one group.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use rustix::io::Errno;

use super::group::Group;
use super::indices::Indices;
use super::layout::{Attribute, Block, PAYLOAD, VARIABLES};
use super::rows::{Census, NO_BOUNDS, Portion, put_column, widen};
use super::sink::{Sink, reserve};
use crate::history::History;
use crate::{Error, Result};

const COLUMN_BUFFER: usize = 512 << 10;

/// How many rows are turned into columns at once. They should stay in the processor's cache.
const ROWS_AT_ONCE: usize = 512;

/// How much of the payload is copied between reports of progress.
const STRIDE: u64 = 8 << 20;

/// Returns the length of the first data file.
pub fn write(
    history: &History,
    census: &Census,
    attributes: &[Attribute],
    files: &[&File],
    indices: &mut Indices,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<u64> {
    let mut blocks: Vec<_> =
        census.portions.iter().map(|portion| blocks_of(portion, census)).collect();
    let places: Vec<_> =
        blocks.iter().map(|blocks| group(0, blocks, &[]).element_offsets()).collect();
    for ((portion, file), places) in census.portions.iter().zip(files).zip(&places) {
        reserve(file, places[PAYLOAD] + portion.len);
    }
    std::thread::scope(|scope| {
        let copy = scope.spawn(|| {
            (census.portions.iter().zip(files).zip(&places)).try_for_each(
                |((portion, file), places)| {
                    copy_payload(history.main_file(), portion, file, places[PAYLOAD], progress)
                },
            )
        });
        let columns = write_columns(history, census, files, &places, &mut blocks);
        copy.join().expect("a copy does not panic").and(columns)
    })?;
    // The export of an empty file still has its attributes.
    blocks.resize(blocks.len().max(1), Vec::new());
    let mut ends = Vec::new();
    for (number, (blocks, file)) in blocks.iter().zip(files).enumerate() {
        let mut sink = Sink::new(file, 0, 4096);
        group(number as u32, blocks, if number == 0 { attributes } else { &[] }).write(
            &mut sink,
            indices,
            |_, len, sink| sink.skip(len),
        )?;
        sink.flush()?;
        ends.push(sink.offset());
    }
    Ok(ends[0])
}

fn group<'a>(number: u32, blocks: &'a [Block], attributes: &'a [Attribute]) -> Group<'a> {
    Group { step: 1, rank: number, subfile: number, blocks, attributes }
}

fn blocks_of(portion: &Portion, census: &Census) -> Vec<Block> {
    let block = |count, shape, start| Block { count, shape, start, bounds: NO_BOUNDS };
    let mut blocks = vec![block(portion.rows, census.rows, portion.first_row); VARIABLES.len()];
    blocks[PAYLOAD] = block(portion.len, census.len, portion.offset);
    blocks
}

/// Lets the kernel copy, or share, the bytes. Nothing else uses the two files' positions meanwhile.
fn copy_payload(
    mut main: &File,
    portion: &Portion,
    mut out: &File,
    at: u64,
    progress: &dyn Fn(u64),
) -> Result<()> {
    main.seek(SeekFrom::Start(portion.offset))?;
    out.seek(SeekFrom::Start(at))?;
    let mut left = portion.len;
    while left > 0 {
        let copied = io::copy(&mut main.take(left.min(STRIDE)), &mut out)?;
        if copied == 0 {
            return Err(Error::new(Errno::AGAIN, "the file was truncated meanwhile; try again"));
        }
        left -= copied;
        progress(copied);
    }
    Ok(())
}

/// Writes every variable but the payload, and notes the bounds of its blocks.
fn write_columns(
    history: &History,
    census: &Census,
    files: &[&File],
    places: &[Vec<u64>],
    blocks: &mut [Vec<Block>],
) -> Result<()> {
    let (mut portion, mut written) = (0, 0);
    let (mut sinks, mut rows) = (Vec::new(), Vec::with_capacity(ROWS_AT_ONCE));
    census.walk(history, |row, _| {
        rows.push(row);
        let ends_portion = written + rows.len() as u64 == census.portions[portion].rows;
        if !ends_portion && rows.len() < ROWS_AT_ONCE {
            return Ok(());
        }
        if written == 0 {
            let sink = |at: &u64| Sink::new(files[portion], *at, COLUMN_BUFFER);
            sinks = places[portion][..PAYLOAD].iter().map(sink).collect();
        }
        for (id, (sink, block)) in sinks.iter_mut().zip(&mut blocks[portion]).enumerate() {
            put_column(&rows, id, sink)?;
            block.bounds = widen(block.bounds, &rows, id);
        }
        written += rows.len() as u64;
        rows.clear();
        if ends_portion {
            (portion, written) = (portion + 1, 0);
            sinks.iter_mut().try_for_each(Sink::flush)?;
        }
        Ok(())
    })
}
