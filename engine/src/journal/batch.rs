//! A batch: one writer's successive records in one entry, which shares out the cost of a header.
//!
//! The payload is the records end to end, and then a row for each.

use zerocopy::little_endian::{I64, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Stamp;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Row {
    stamp: I64,
    end: U32,
    crc: U32,
}

impl Row {
    pub fn new(stamp: Stamp, end: usize, crc: u32) -> Self {
        Self { stamp: stamp.0.into(), end: (end as u32).into(), crc: crc.into() }
    }

    pub fn stamp(&self) -> Stamp {
        Stamp(self.stamp.get())
    }

    /// The offset after the record, from the start of the batch.
    pub fn end(&self) -> u64 {
        self.end.get().into()
    }

    pub fn crc(&self) -> u32 {
        self.crc.get()
    }
}

/// The rows after `span` bytes of records. There are none if the payload is not a batch's.
pub fn rows(payload: &[u8], span: usize) -> &[Row] {
    payload.get(span..).and_then(|table| <[Row]>::ref_from_bytes(table).ok()).unwrap_or_default()
}

/// The offset at which the record of row `number` starts.
pub fn start_of(rows: &[Row], number: usize) -> u64 {
    rows[..number].last().map_or(0, Row::end)
}

/// Whether the rows divide `span` bytes into records.
pub fn is_sound(rows: &[Row], span: usize) -> bool {
    rows.last().is_some_and(|last| last.end() == span as u64)
        && (0..rows.len()).all(|number| start_of(rows, number) < rows[number].end())
}
