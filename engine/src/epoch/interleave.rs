//! Merges the records of one range by time, and lays them out in blocks.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};

use bytes::Bytes;

use super::divide::Range;
use super::proposed::Share;
use super::summary::{Fetched, Limits};
use crate::Epoch;
use crate::format::index::{Author, Batch, BatchBuilder, Origin};

/// How to put one block of the main file together.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    pub offset: u64,
    pub slices: Vec<Slice>,
    /// In file order: a position in `slices`, and how many of its bytes come next.
    runs: Vec<(usize, u32)>,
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
                rests[slice].split_off(..len as usize).expect("a slice is whole"),
            );
        }
        block.into()
    }
}

/// A k-way merge. The key is the converted time, then the order of the sources, then position. Gives the
/// share, so far with nothing staged, its index entry, and blocks that cross no multiple of `block`.
pub fn interleave(
    range: &Range,
    fetched: &[Fetched],
    (epoch, to_wall): (Epoch, i64),
    (limits, block): (Limits, u64),
) -> (Share, Batch, Vec<Layout>) {
    let sources = &range.sources;
    let next = |source: usize, index: usize| {
        let record = fetched[source].records.get(index)?;
        Some(Reverse((sources[source].skew.to_ours(record.stamp), source, index)))
    };
    let skipped = fetched.iter().zip(sources).map(|(it, source)| it.from - source.window.from);
    let mut offset = range.offset + skipped.sum::<u64>();
    let mut heads: BinaryHeap<_> =
        (0..sources.len()).filter_map(|source| next(source, 0)).collect();
    let mut batch = BatchBuilder::new(epoch, offset);
    let spans = fetched.iter().map(|fetched| (fetched.from, 0)).collect();
    let mut share = Share { spans, ..Share::default() };
    let (mut origins, mut authors, mut numbers) = (Vec::new(), Vec::new(), BTreeMap::new());
    // For each source: the author of its last record, which is likely to be that of its next.
    let mut recent: Vec<Option<(Author, u32)>> = vec![None; sources.len()];
    // And the offset of the last block that it was in, with its place in that one's slices.
    let (mut slots, mut layouts) = (vec![None; sources.len()], Vec::<Layout>::new());
    let mut block_end = offset;

    while let Some(mut head) = heads.peek_mut() {
        let Reverse((time, source, index)) = *head;
        if batch.summary().len >= limits.bytes || batch.summary().records >= limits.records {
            share.left_out = Some(time);
            break;
        }
        let record = &fetched[source].records[index];
        let origin = recent[source].map(|(author, _)| author.origin).unwrap_or_else(|| {
            let rank = sources[source].window.stream.rank;
            origins.push(Origin { rank, host: fetched[source].host.clone() });
            origins.len() as u32 - 1
        });
        let author =
            Author { origin, writer: record.writer, late: time < sources[source].late_before };
        let number = match recent[source] {
            Some((last, number)) if last == author => number,
            _ => *numbers.entry(author).or_insert_with(|| {
                authors.push(author);
                authors.len() as u32 - 1
            }),
        };
        recent[source] = Some((author, number));
        batch.push(number, time.shifted(to_wall).0, record.len, record.crc);
        share.newest = Some(time);

        let (end, (start, taken)) = (offset + record.len, &mut share.spans[source]);
        while offset < end {
            if offset == block_end {
                layouts.push(Layout { offset, slices: Vec::new(), runs: Vec::new() });
                block_end = (offset + 1).next_multiple_of(block);
            }
            let layout = layouts.last_mut().expect("the first offset starts a block");
            let slot = match slots[source] {
                Some((of, slot)) if of == layout.offset => slot,
                _ => {
                    layout.slices.push(Slice { source, from: *start + *taken, len: 0 });
                    slots[source].insert((layout.offset, layout.slices.len() - 1)).1
                }
            };
            let len = end.min(block_end) - offset;
            layout.slices[slot].len += len as u32;
            match layout.runs.last_mut().filter(|(last, _)| *last == slot) {
                Some((_, run)) => *run += len as u32,
                None => layout.runs.push((slot, len as u32)),
            }
            (offset, *taken) = (offset + len, *taken + len);
        }
        match next(source, index + 1) {
            Some(next) => *head = next,
            None => drop(PeekMut::pop(head)),
        }
    }
    (share, batch.finish(origins, authors), layouts)
}
