//! Records that describe themselves, and the check that a file has each once, whole and in order.
//!
//! The first byte holds a form in its top two bits and the writer in the rest. NUL is no form.
//!
//! | Form | Length | After the first byte |
//! |---|---|---|
//! | 1 | 1 | nothing |
//! | 2 | 2 to 12 | four bits each of sequence and length; filler |
//! | 3 | 13 or more | length, sequence and the filler's CRC-32, as little-endian `u32`; filler |
//!
//! The filler is a function of writer and sequence, so it vouches for a short record's place too.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

pub const MAX_WRITERS: usize = 64;
const HEADER: usize = 13;
/// Bounds what a damaged length can make the checker allocate.
const MAX_LENGTH: usize = 1 << 30;

/// A record that passed the check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub writer: usize,
    pub sequence: u32,
    pub length: usize,
}

impl Record {
    pub fn bytes(self) -> Vec<u8> {
        let Record { writer, sequence, length } = self;
        assert!(writer < MAX_WRITERS && (1..=MAX_LENGTH).contains(&length));
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed((writer as u64) << 32 | u64::from(sequence)).fill(&mut bytes);
        let form = match length {
            1 => 1,
            2..HEADER => {
                bytes[1] = (sequence as u8) << 4 | length as u8;
                2
            }
            _ => {
                let fields = [length as u32, sequence, crc32fast::hash(&bytes[HEADER..])];
                bytes[1..HEADER].copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
                3
            }
        };
        bytes[0] = form << 6 | writer as u8;
        bytes
    }
}

/// Numbers one writer's records from 0.
#[derive(Debug)]
pub struct Writer {
    id: usize,
    written: u32,
}

impl Writer {
    pub fn new(id: usize) -> Self {
        Writer { id, written: 0 }
    }

    /// The bytes of the next record.
    pub fn record(&mut self, length: usize) -> Vec<u8> {
        self.written += 1;
        Record { writer: self.id, sequence: self.written - 1, length }.bytes()
    }

    /// Writes the next record with exactly one `write`.
    #[track_caller]
    pub fn append(&mut self, mut file: &File, length: usize) {
        assert_eq!(file.write(&self.record(length)).unwrap(), length, "a short write");
    }

    pub fn written(&self) -> u32 {
        self.written
    }
}

/// Reads whole records to the end. Each writer's must count up from 0 with none missed or doubled.
pub fn check(source: impl Read) -> Result<Vec<Record>, String> {
    let mut source = BufReader::with_capacity(1 << 20, source);
    let (mut records, mut next, mut offset) = (Vec::new(), [0; MAX_WRITERS], 0);
    while !source.fill_buf().map_err(|error| format!("at byte {offset}: {error}"))?.is_empty() {
        let record = read_record(&mut source, &next).map_err(|problem| {
            format!("at byte {offset}, after {:?}: {problem}", records.last())
        })?;
        next[record.writer] += 1;
        offset += record.length;
        records.push(record);
    }
    Ok(records)
}

fn read_record(source: &mut impl Read, next: &[u32; MAX_WRITERS]) -> Result<Record, String> {
    let mut read_to = |bytes: &mut Vec<u8>, length: usize| {
        let have = bytes.len();
        bytes.resize(length, 0);
        source.read_exact(&mut bytes[have..]).map_err(|error| format!("cut short: {error}"))
    };
    let mut bytes = Vec::new();
    read_to(&mut bytes, 1)?;
    let writer = usize::from(bytes[0]) % MAX_WRITERS;
    let sequence = next[writer];
    let length = match bytes[0] >> 6 {
        0 => return Err(format!("{:#04x} starts no record", bytes[0])),
        1 => 1,
        2 => read_to(&mut bytes, 2).map(|()| usize::from(bytes[1] & 0xf))?,
        _ => {
            read_to(&mut bytes, HEADER)?;
            let field = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
            if field(5) != sequence {
                return Err(format!(
                    "writer {writer}'s record {} where {sequence} was due",
                    field(5)
                ));
            }
            field(1) as usize
        }
    };
    if !(bytes.len()..=MAX_LENGTH).contains(&length) {
        return Err(format!("{length} is no record's length"));
    }
    read_to(&mut bytes, length)?;
    let record = Record { writer, sequence, length };
    if bytes == record.bytes() { Ok(record) } else { Err(format!("{record:?} is damaged")) }
}

/// Requires that `path` holds exactly `counts[w]` records of each writer `w`, once, whole and in
/// order. Returns them in the file's order.
#[track_caller]
pub fn assert_complete(path: &Path, counts: &[u32]) -> Vec<Record> {
    let checked = File::open(path).map_err(|error| error.to_string()).and_then(check);
    let records = match checked {
        Ok(records) => records,
        Err(problem) => panic!("{}: {problem}", path.display()),
    };
    let mut found = vec![0; counts.len()];
    for record in &records {
        found.resize(found.len().max(record.writer + 1), 0);
        found[record.writer] += 1;
    }
    assert_eq!(found, counts, "records of each writer in {}", path.display());
    records
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Vec<Vec<u8>> {
        let mut writers = [Writer::new(0), Writer::new(63)];
        let lengths = [1, 2, 5, 12, 13, 14, 100].into_iter();
        lengths.flat_map(|length| writers.each_mut().map(|writer| writer.record(length))).collect()
    }

    #[test]
    fn interleaved_records_of_every_form_pass() {
        let records = check(&sample().concat()[..]).unwrap();
        assert_eq!(records.len(), 14);
        assert_eq!(records[13], Record { writer: 63, sequence: 6, length: 100 });
    }

    #[test]
    fn a_lost_doubled_or_reordered_record_is_caught() {
        for at in 0..12 {
            let (mut lost, mut doubled, mut swapped) = (sample(), sample(), sample());
            lost.remove(at);
            doubled.insert(at, doubled[at].clone());
            swapped.swap(at, at + 2);
            for records in [lost, doubled, swapped] {
                assert!(check(&records.concat()[..]).is_err(), "record {at}");
            }
        }
    }

    #[test]
    fn any_changed_byte_or_torn_tail_is_caught() {
        let good = sample().concat();
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert!(check(&bad[..]).is_err(), "byte {at}");
        }
        assert!(check(&good[..good.len() - 1]).is_err());
        assert!(check(&[&good[..], &[0]].concat()[..]).is_err());
    }
}
