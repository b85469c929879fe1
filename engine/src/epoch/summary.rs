//! What holders say of their streams. An owner decides by digests alone.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::packed::Packed;
use crate::clock::Estimate;
use crate::journal::RecordInfo;
use crate::{Date, RankId, Stamp, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub bytes: u64,
    pub records: u64,
}

impl Limits {
    pub fn times(self, factor: u64) -> Self {
        Self { bytes: self.bytes * factor, records: self.records * factor }
    }
}

/// A stream's answer to a cut.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub stream: StreamId,
    pub standing: Standing,
    /// Where the digests start. What lies between the mark and here is never to be merged.
    pub from: u64,
    pub digests: Vec<Digest>,
    /// The stamp of the first record that is before the cut, and yet in no digest.
    pub more: Option<Stamp>,
    /// All of the digests' records, if they are so few that their builder need not ask for them.
    pub fetched: Option<Fetched>,
    /// Of the stream's last append, if that is known.
    pub date: Option<Date>,
    /// It has records that an edit which lengthens the file would move from the offsets that they named.
    pub placed: bool,
}

/// Records from a position on, and their bytes if there are few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fetched {
    pub host: String,
    pub from: u64,
    /// The holder's rule for the file is `write_once`.
    pub once: bool,
    pub records: Packed,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Open,
    /// No handle is open.
    Idle,
    /// The stream has ended, and is merged.
    #[default]
    Closed,
}

/// Records that lie end to end in their stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub records: u64,
    pub bytes: u64,
    pub first: Stamp,
    pub last: Stamp,
}

/// Adds the next record. Each digest ends with the record that takes it to `grain` bytes.
#[inline]
pub fn digest(digests: &mut Vec<Digest>, RecordInfo { stamp, len, .. }: RecordInfo, grain: u64) {
    match digests.last_mut().filter(|open| open.bytes < grain) {
        Some(open) => {
            (open.records, open.bytes, open.last) = (open.records + 1, open.bytes + len, stamp)
        }
        None => digests.push(Digest { records: 1, bytes: len, first: stamp, last: stamp }),
    }
}

/// A summary, with what the owner knows of where it came from.
#[derive(Clone, Debug)]
pub struct Input {
    /// A position in the proposed state's members.
    pub member: usize,
    pub holder: RankId,
    pub clock: Estimate,
    /// The cut's time, on the holder's clock.
    pub until: Stamp,
    /// Records from before this time, on the owner's clock, are late.
    pub late_before: Stamp,
    pub summary: Summary,
}

impl Input {
    pub fn bytes(&self) -> u64 {
        self.summary.digests.iter().map(|digest| digest.bytes).sum()
    }
}
