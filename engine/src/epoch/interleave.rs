//! Merges the records of one range by time, and lays them out in blocks.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};

use bytes::Bytes;

use super::divide::Range;
use super::packed::Unpacker;
use super::proposed::Share;
use super::summary::{Fetched, Limits};
use crate::Epoch;
use crate::format::index::{Author, Batch, BatchBuilder, Origin};
use crate::journal::RecordInfo;

/// How to put one block of the main file together.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub offset: u64,
    pub slices: Vec<Slice>,
    /// It is one slice, of large records under `write_once`.
    pub once: bool,
    /// In file order: a position in `slices`, and how many of its bytes come next.
    runs: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    /// A position in the range's sources.
    pub source: usize,
    pub from: u64,
    pub len: u32,
}

impl Layout {
    pub fn bytes(&self) -> u64 {
        self.slices.iter().map(|slice| u64::from(slice.len)).sum()
    }

    /// Makes the block of its slices' bytes.
    pub fn assemble(&self, slices: &[Bytes]) -> Bytes {
        if let [only] = slices {
            return only.clone();
        }
        let mut rests: Vec<&[u8]> = slices.iter().map(|bytes| &bytes[..]).collect();
        let mut block = Vec::with_capacity(self.bytes() as usize);
        for &(slice, len) in &self.runs {
            block.extend_from_slice(
                rests[slice as usize].split_off(..len as usize).expect("a slice is whole"),
            );
        }
        block.into()
    }
}

/// How far one source has come.
struct Cursor<'a> {
    next: Option<RecordInfo>,
    rest: Unpacker<'a>,
    /// Of its last record, and likely to be that of its next.
    author: Option<(Author, u32)>,
    /// The offset of the last block that it was in, and its place in that one's slices.
    slot: Option<(u64, u32)>,
}

/// A k-way merge. The key is the converted time, then the order of the sources, then position. Gives the
/// share, so far with nothing staged, its index entry, and blocks that cross no multiple of `block`.
/// Under `write_once`, a `large` record shares a block only with its like from the same source.
pub fn interleave(
    range: &Range,
    fetched: &[Fetched],
    (epoch, to_wall): (Epoch, i64),
    (limits, block, large): (Limits, u64, u64),
) -> (Share, Batch, Vec<Layout>) {
    let sources = &range.sources;
    let key = |source: usize, record: Option<RecordInfo>| {
        Some(Reverse((sources[source].skew.to_ours(record?.stamp), source)))
    };
    let start =
        |mut rest| Cursor { next: Unpacker::next(&mut rest), rest, author: None, slot: None };
    let mut cursors: Vec<_> = fetched.iter().map(|it| start(it.records.iter())).collect();
    let mut heads: BinaryHeap<_> =
        cursors.iter().enumerate().filter_map(|(source, it)| key(source, it.next)).collect();
    let skipped = fetched.iter().zip(sources).map(|(it, source)| it.from - source.window.from);
    let mut offset = range.offset + skipped.sum::<u64>();
    let mut batch = BatchBuilder::new(epoch, offset);
    let spans = fetched.iter().map(|fetched| (fetched.from, 0)).collect();
    let mut share = Share { spans, ..Share::default() };
    let (mut origins, mut authors, mut numbers) = (Vec::new(), Vec::new(), BTreeMap::new());
    // The last block ends here, and is for this source alone if it is to be written once.
    let (mut layouts, mut block_end, mut reserved_for) = (Vec::<Layout>::new(), offset, None);

    while let Some(mut head) = heads.peek_mut() {
        let Reverse((time, source)) = *head;
        if batch.summary().len >= limits.bytes || batch.summary().records >= limits.records {
            share.left_out = Some(time);
            break;
        }
        let cursor = &mut cursors[source];
        let record = cursor.next.expect("a source leaves the heap with its last record");
        let origin = cursor.author.map(|(author, _)| author.origin).unwrap_or_else(|| {
            let rank = sources[source].window.stream.rank;
            origins.push(Origin { rank, host: fetched[source].host.clone() });
            origins.len() as u32 - 1
        });
        let author =
            Author { origin, writer: record.writer, late: time < sources[source].late_before };
        let number = match cursor.author {
            Some((last, number)) if last == author => number,
            _ => {
                let number = *numbers.entry(author).or_insert_with(|| {
                    authors.push(author);
                    authors.len() as u32 - 1
                });
                cursor.author.insert((author, number)).1
            }
        };
        batch.push(number, time.shifted(to_wall).0, record.len, record.crc);
        share.newest = Some(time);

        let once = record.len >= large && fetched[source].once;
        if std::mem::replace(&mut reserved_for, once.then_some(source)) != reserved_for {
            block_end = offset;
        }
        let (end, (start, taken)) = (offset + record.len, &mut share.spans[source]);
        while offset < end {
            if offset == block_end {
                layouts.push(Layout { offset, slices: Vec::new(), once, runs: Vec::new() });
                block_end = (offset + 1).next_multiple_of(block);
            }
            let layout = layouts.last_mut().expect("the first offset starts a block");
            let slot = match cursor.slot {
                Some((of, slot)) if of == layout.offset => slot,
                _ => {
                    layout.slices.push(Slice { source, from: *start + *taken, len: 0 });
                    cursor.slot.insert((layout.offset, layout.slices.len() as u32 - 1)).1
                }
            };
            let len = end.min(block_end) - offset;
            layout.slices[slot as usize].len += len as u32;
            match layout.runs.last_mut().filter(|(last, _)| *last == slot) {
                Some((_, run)) => *run += len as u32,
                None => layout.runs.push((slot, len as u32)),
            }
            (offset, *taken) = (offset + len, *taken + len);
        }
        cursor.next = cursor.rest.next();
        match key(source, cursor.next) {
            Some(next) => *head = next,
            None => drop(PeekMut::pop(head)),
        }
    }
    (share, batch.finish(origins, authors), layouts)
}
