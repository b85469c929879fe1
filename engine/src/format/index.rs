//! The entries of a file's index, which say who wrote which bytes, and when.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::Writer;
use super::envelope::{Enveloped, too_new};
use super::fields::{Fields, put_number};
use super::frame::State;
use crate::{Epoch, Error, RankId, Result};

/// An index is a run of these, each in its own envelope. Bytes of the main file that no batch covers
/// were not appended through plaitfs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Batch(Batch),
    /// The file was cut to this length: earlier batches no longer describe anything past it.
    Truncate {
        len: u64,
    },
    /// These bytes were replaced by a positional write.
    Overwrite {
        offset: u64,
        len: u64,
    },
    /// The state of a file that has no owner. Its `index_len` is the offset of this entry.
    Snapshot(State),
}

impl Enveloped for Entry {
    const MAGIC: [u8; 4] = *b"PLIX";
    const NAME: &str = "index entry";
    /// For a writer with a job.
    const FEATURES: u16 = 1;

    fn features(&self) -> u16 {
        let Self::Batch(batch) = self else { return 0 };
        batch.authors.iter().any(|author| author.writer.job.is_some()).into()
    }
}

/// An entry, of which a batch is left packed: an index can have millions.
pub(crate) enum Skimmed<'a> {
    /// With the rest of its body, for [`Batch::unpack`].
    Batch(Summary, Fields<'a>),
    Other(Box<Entry>),
}

impl Entry {
    #[inline]
    pub(crate) fn skim(body: &[u8]) -> Result<Skimmed<'_>> {
        const BATCH: &[u8] = &[0];
        let skimmed = match body.strip_prefix(BATCH).map(Fields) {
            Some(mut rest) => Summary::read(&mut rest).map(|summary| Skimmed::Batch(summary, rest)),
            None => postcard::from_bytes(body).ok().map(Skimmed::Other),
        };
        skimmed.ok_or_else(|| too_new(Self::NAME))
    }
}

/// The records of one epoch, or of one builder's share of it, which lie end to end in the main file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub summary: Summary,
    pub origins: Vec<Origin>,
    pub authors: Vec<Author>,
    packed: BytesMut,
}

/// The start of a batch, which is enough to seek by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub epoch: Epoch,
    pub offset: u64,
    pub len: u64,
    pub records: u64,
    /// The times of the first and last records, in nanoseconds since 1970 on the owner's wall clock.
    pub first_time: i64,
    pub last_time: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub rank: RankId,
    pub host: String,
}

/// What many records of a batch have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Author {
    /// A position in the batch's `origins`.
    pub origin: u32,
    pub writer: Writer,
    pub late: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// A position in the batch's `authors`.
    pub author: u32,
    pub time: i64,
    pub offset: u64,
    pub len: u64,
    pub crc: u32,
}

impl Summary {
    #[inline]
    fn read(fields: &mut Fields<'_>) -> Option<Self> {
        Some(Self {
            epoch: Epoch(fields.number()?),
            offset: fields.number()?,
            len: fields.number()?,
            records: fields.number()?,
            first_time: fields.signed()?,
            last_time: fields.signed()?,
        })
    }
}

impl Batch {
    /// Becomes a skimmed batch, in the memory that this one has.
    pub(crate) fn unpack(&mut self, summary: Summary, rest: Fields<'_>) -> Result<()> {
        self.summary = summary;
        self.read(rest).ok_or_else(|| too_new(Entry::NAME))
    }

    fn read(&mut self, mut fields: Fields<'_>) -> Option<()> {
        let origins = fields.number()?;
        self.origins.truncate(origins);
        for place in 0..origins {
            let (rank, host) = (RankId(u128::from_le_bytes(fields.array()?)), fields.bytes()?);
            if place == self.origins.len() {
                self.origins.push(Origin { rank, host: String::new() });
            }
            let origin = &mut self.origins[place];
            origin.rank = rank;
            if origin.host.as_bytes() != host {
                str::from_utf8(host).ok()?.clone_into(&mut origin.host);
            }
        }
        self.authors.clear();
        for _ in 0..fields.number::<usize>()? {
            let (origin, pid) = (fields.number()?, fields.number()?);
            let place = fields.number::<u32>().filter(|place| *place < 4)?;
            let task = if place & 1 != 0 { Some(fields.number()?) } else { None };
            let job = if place & 2 != 0 { Some(fields.number()?) } else { None };
            self.authors.push(Author {
                origin,
                writer: Writer { pid, task, job },
                late: fields.flag()?,
            });
        }
        self.packed.clear();
        self.packed.extend_from_slice(fields.bytes()?);
        Some(())
    }

    /// The records in file order. A batch whose parts disagree yields an error, and ends there.
    pub fn records(&self) -> impl Iterator<Item = Result<Record>> + '_ {
        let mut rest = Fields(&self.packed);
        let (mut time, mut offset) = (self.summary.first_time, self.summary.offset);
        std::iter::from_fn(move || {
            if rest.0.is_empty() {
                return None;
            }
            let mut read = || {
                let author: u32 = rest.number()?;
                self.origins.get(self.authors.get(author as usize)?.origin as usize)?;
                time = time.checked_add_unsigned(rest.number()?)?;
                let (len, crc) = (rest.number()?, u32::from_le_bytes(rest.array()?));
                let record = Record { author, time, offset, len, crc };
                offset = offset.checked_add(len)?;
                Some(record)
            };
            Some(read().ok_or_else(|| {
                rest = Fields(&[]);
                Error::damaged("an index entry has a malformed record")
            }))
        })
    }
}

/// Packs the records of a batch as they are planned.
pub struct BatchBuilder {
    summary: Summary,
    packed: Vec<u8>,
}

impl BatchBuilder {
    pub fn new(epoch: Epoch, offset: u64) -> Self {
        Self { summary: Summary { epoch, offset, ..Summary::default() }, packed: Vec::new() }
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Adds the next record. A time before the previous record's is raised to it.
    #[inline]
    pub fn push(&mut self, author: u32, time: i64, len: u64, crc: u32) {
        let summary = &mut self.summary;
        if summary.records == 0 {
            (summary.first_time, summary.last_time) = (time, time);
        }
        let time = time.max(summary.last_time);
        for number in [author.into(), time.abs_diff(summary.last_time), len] {
            put_number(&mut self.packed, number);
        }
        self.packed.extend_from_slice(&crc.to_le_bytes());
        summary.last_time = time;
        summary.records += 1;
        summary.len += len;
    }

    pub fn finish(self, origins: Vec<Origin>, authors: Vec<Author>) -> Batch {
        Batch { summary: self.summary, origins, authors, packed: Bytes::from(self.packed).into() }
    }
}
