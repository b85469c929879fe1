//! What a builder needs to know of a stream's records, in about 7 bytes for each.
//!
//! A row is the record's length, doubled, plus one if a new writer follows; the time since the record
//! before; and the checksum. Going through serde would take longer than the merge.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::format::Writer;
use crate::format::fields::{Fields, put_number};
use crate::journal::RecordInfo;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packed(Bytes);

/// Each row is relative to the one before.
#[derive(Default)]
pub struct Packer {
    rows: Vec<u8>,
    last: (Stamp, Writer),
}

impl Packer {
    #[inline]
    pub fn push(&mut self, RecordInfo { stamp, len, crc, writer }: RecordInfo) {
        let (before, last_writer) = std::mem::replace(&mut self.last, (stamp, writer));
        put_number(&mut self.rows, len << 1 | u64::from(writer != last_writer));
        if writer != last_writer {
            let Writer { pid, task, job } = writer;
            put_number(&mut self.rows, pid.into());
            for number in [task, job] {
                put_number(&mut self.rows, number.map_or(0, |number| u64::from(number) + 1));
            }
        }
        put_number(&mut self.rows, stamp.0.wrapping_sub(before.0) as u64);
        self.rows.extend_from_slice(&crc.to_le_bytes());
    }

    pub fn finish(self) -> Packed {
        Packed(self.rows.into())
    }
}

impl FromIterator<RecordInfo> for Packed {
    fn from_iter<T: IntoIterator<Item = RecordInfo>>(records: T) -> Self {
        let mut packer = Packer::default();
        records.into_iter().for_each(|record| packer.push(record));
        packer.finish()
    }
}

pub struct Unpacker<'a> {
    rest: Fields<'a>,
    last: (Stamp, Writer),
}

impl Packed {
    pub fn iter(&self) -> Unpacker<'_> {
        Unpacker { rest: Fields(&self.0), last: Default::default() }
    }
}

impl Iterator for Unpacker<'_> {
    type Item = RecordInfo;

    #[inline(always)]
    fn next(&mut self) -> Option<RecordInfo> {
        let Self { rest, last: (stamp, writer) } = self;
        let doubled: u64 = rest.number()?;
        if doubled & 1 == 1 {
            let pid = rest.number()?;
            let mut optional = || Some(rest.number::<u64>()?.checked_sub(1).map(|it| it as u32));
            *writer = Writer { pid, task: optional()?, job: optional()? };
        }
        stamp.0 = stamp.0.wrapping_add_unsigned(rest.number()?);
        let crc = u32::from_le_bytes(rest.array()?);
        Some(RecordInfo { stamp: *stamp, len: doubled >> 1, crc, writer: *writer })
    }
}
