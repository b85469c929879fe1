//! Plans an epoch: merges the members' records by time.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};

use super::clock::Offset;
use super::message::{Described, Digest};
use crate::format::index::{Author, Batch, BatchBuilder, Origin};
use crate::{Epoch, RankId, Stamp};

/// One stream's answer to a cut.
pub struct Input {
    pub holder: RankId,
    pub offset: Offset,
    /// Records from before this time, on the owner's clock, are late.
    pub late_before: Stamp,
    pub described: Described,
    /// In place of the records, if mergers are to merge them; with the cut's time on the holder's clock.
    pub digest: Option<(Digest, Stamp)>,
}

impl Input {
    pub fn described_len(&self) -> u64 {
        let of_records = || self.described.records.iter().map(|record| record.len).sum();
        self.digest.map_or_else(of_records, |(digest, _)| digest.bytes)
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    pub records: usize,
}

pub struct Plan {
    /// In file order: a position in the inputs, and how many of its bytes come next.
    pub runs: Vec<(usize, u64)>,
    /// How many bytes of each input are in the epoch.
    pub taken: Vec<u64>,
    /// The time of the newest record in the epoch, and of the oldest that a limit left out.
    pub newest: Stamp,
    pub left_out: Option<Stamp>,
    pub batch: Batch,
}

/// A k-way merge. The key is the converted time, then the order of `inputs`, then position.
pub fn merge(
    inputs: &[Input],
    limits: Limits,
    epoch: Epoch,
    offset: u64,
    wall_offset: i64,
) -> Plan {
    let next = |source: usize, index: usize| {
        let input = &inputs[source];
        input
            .described
            .records
            .get(index)
            .map(|record| Reverse((input.offset.to_ours(record.stamp), source, index)))
    };
    // Nothing may overtake a record that its holder had no room to describe.
    let horizon =
        inputs.iter().filter_map(|input| Some(input.offset.to_ours(input.described.more?))).min();
    let mut heads: BinaryHeap<_> = (0..inputs.len()).filter_map(|source| next(source, 0)).collect();
    let mut batch = BatchBuilder::new(epoch, offset);
    let (mut runs, mut taken) = (Vec::<(usize, u64)>::new(), vec![0; inputs.len()]);
    let (mut origins, mut authors, mut numbers) = (Vec::new(), Vec::new(), BTreeMap::new());
    let (mut newest, mut left_out) = (Stamp::MIN, horizon);
    // For each input: the author of its last record, which is likely to be that of its next.
    let mut recent: Vec<Option<(Author, u32)>> = vec![None; inputs.len()];

    while let Some(mut head) = heads.peek_mut() {
        let Reverse((time, source, index)) = *head;
        let full =
            batch.summary().len >= limits.bytes || batch.summary().records >= limits.records as u64;
        if full || horizon.is_some_and(|horizon| time > horizon) {
            left_out = Some(horizon.map_or(time, |horizon| horizon.min(time)));
            break;
        }
        let Input { described, late_before, .. } = &inputs[source];
        let record = &described.records[index];
        let origin = recent[source].map(|(author, _)| author.origin).unwrap_or_else(|| {
            origins.push(Origin { rank: described.stream.rank, host: described.host.clone() });
            origins.len() as u32 - 1
        });
        let author = Author { origin, writer: record.writer, late: time < *late_before };
        let number = match recent[source] {
            Some((last, number)) if last == author => number,
            _ => *numbers.entry(author).or_insert_with(|| {
                authors.push(author);
                authors.len() as u32 - 1
            }),
        };
        recent[source] = Some((author, number));
        batch.push(number, time.shifted(wall_offset).0, record.len, record.crc);
        match runs.last_mut().filter(|(last, _)| *last == source) {
            Some((_, len)) => *len += record.len,
            None => runs.push((source, record.len)),
        }
        taken[source] += record.len;
        newest = time;
        match next(source, index + 1) {
            Some(next) => *head = next,
            None => drop(PeekMut::pop(head)),
        }
    }
    Plan { runs, taken, newest, left_out, batch: batch.finish(origins, authors) }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::StreamId;
    use crate::format::Writer;
    use crate::journal::RecordInfo;
    use crate::protocol::message::Standing;

    pub const NO_LIMIT: Limits = Limits { bytes: u64::MAX, records: usize::MAX };

    /// A stream whose clock is `ahead`, with records at these true times and of these lengths.
    pub fn input(rank: u128, ahead: i64, records: &[(i64, u64)], more: Option<i64>) -> Input {
        let record = |&(time, len): &(i64, u64)| RecordInfo {
            stamp: Stamp(time + ahead),
            len,
            crc: 0,
            writer: Writer::default(),
        };
        let described = Described {
            stream: StreamId { rank: RankId(rank), serial: 0 },
            host: String::new(),
            standing: Standing::Open,
            from: 1000,
            records: records.iter().map(record).collect(),
            more: more.map(|time| Stamp(time + ahead)),
        };
        let offset = Offset::measure(Stamp(0), Stamp(ahead), Stamp(0));
        Input { holder: RankId(rank), offset, late_before: Stamp::MIN, described, digest: None }
    }

    #[test]
    fn records_merge_by_converted_time() {
        let inputs = [
            input(1, 1 << 40, &[(1, 5), (4, 6)], None),
            input(2, -(1 << 40), &[(2, 7), (3, 8)], None),
        ];
        let plan = merge(&inputs, NO_LIMIT, Epoch(1), 100, 0);
        assert_eq!(plan.runs, [(0, 5), (1, 15), (0, 6)]);
        let placed: Vec<_> = plan
            .batch
            .records()
            .map(|record| record.map(|r| (r.time, r.offset)).unwrap())
            .collect();
        assert_eq!(placed, [(1, 100), (2, 105), (3, 112), (4, 120)]);
    }

    #[test]
    fn no_record_overtakes_one_that_was_not_described() {
        let inputs = [input(1, 0, &[(1, 5)], Some(3)), input(2, 0, &[(2, 7), (4, 8)], None)];
        let plan = merge(&inputs, NO_LIMIT, Epoch(1), 0, 0);
        assert_eq!((plan.taken, plan.left_out), (vec![5, 7], Some(Stamp(3))));
    }
}
