//! Checks every record of a main file against its checksum in the index.

use std::ops::Range;

use super::{Appended, Extent, History, Query, Source, Span};
use crate::Result;
use crate::format::index::{Author, Origin};

/// Damaged ranges past this many are counted, but not listed.
pub const MAX_FINDINGS: usize = 50_000;

/// Threads share a file in parts of at least this size.
const LEAST_PORTION: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Verdict {
    pub sound_records: u64,
    pub damaged_records: u64,
    /// Bytes that have no checksum, and are no sign of damage.
    pub foreign_bytes: u64,
    pub edited_bytes: u64,
    /// In file order. Neighbouring records of one writer make one finding.
    pub findings: Vec<Finding>,
    pub unlisted: u64,
    pub index_damage: Option<u64>,
    /// The file has bytes, and no index.
    pub lacks_index: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub bytes: Range<u64>,
    pub fault: Fault,
    pub writer: Option<WrittenBy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The bytes fail their checksum.
    Changed,
    /// The main file ends before them.
    Missing,
    /// Their entry in the index is damaged.
    Unindexed,
}

#[derive(Debug, PartialEq, Eq)]
pub struct WrittenBy {
    pub origin: Origin,
    pub author: Author,
    /// Of the first record.
    pub time: i64,
}

impl Finding {
    fn continues(&self, earlier: &Self) -> bool {
        let who =
            |finding: &Self| finding.writer.as_ref().map(|by| (by.origin.rank, by.author.writer));
        earlier.bytes.end == self.bytes.start
            && earlier.fault == self.fault
            && who(earlier) == who(self)
    }
}

impl Verdict {
    pub fn is_sound(&self) -> bool {
        self.findings.is_empty() && self.index_damage.is_none() && !self.lacks_index
    }

    fn found(&mut self, span: &Span<'_>, fault: Fault, record: Option<Appended<'_>>) {
        self.damaged_records += u64::from(record.is_some());
        let writer = record.map(|Appended { origin, author, time, .. }| WrittenBy {
            origin: origin.clone(),
            author,
            time,
        });
        self.list(Finding { bytes: span.bytes(), fault, writer });
    }

    fn list(&mut self, finding: Finding) {
        if let Some(last) = self.findings.last_mut().filter(|last| finding.continues(last)) {
            last.bytes.end = finding.bytes.end;
        } else if self.findings.len() < MAX_FINDINGS {
            self.findings.push(finding);
        } else {
            self.unlisted += 1;
        }
    }

    fn append(&mut self, next: Self) {
        self.sound_records += next.sound_records;
        self.damaged_records += next.damaged_records;
        self.foreign_bytes += next.foreign_bytes;
        self.edited_bytes += next.edited_bytes;
        self.unlisted += next.unlisted;
        next.findings.into_iter().for_each(|finding| self.list(finding));
    }
}

impl History {
    /// `progress` is told of each further stretch of the main file that has been checked.
    pub fn verify(&self, progress: &(dyn Fn(u64) + Sync)) -> Result<Verdict> {
        let threads = (self.len() / LEAST_PORTION).clamp(1, super::threads() as u64);
        let bound = |n: u64| if n == threads { u64::MAX } else { self.len() / threads * n };
        let mut verdict = Verdict {
            index_damage: self.index_damage(),
            lacks_index: !self.has_index() && !self.is_empty(),
            ..Verdict::default()
        };
        std::thread::scope(|scope| {
            let start =
                |n| scope.spawn(move || self.verify_share(bound(n)..bound(n + 1), progress));
            let shares: Vec<_> = (0..threads).map(start).collect();
            shares.into_iter().try_for_each(|share| {
                share.join().expect("a check does not panic").map(|share| verdict.append(share))
            })
        })?;
        if !verdict.findings.is_empty() {
            self.ensure_unedited()?;
        }
        Ok(verdict)
    }

    fn verify_share(&self, offsets: Range<u64>, progress: &dyn Fn(u64)) -> Result<Verdict> {
        let (mut verdict, mut contents, mut unreported) = (Verdict::default(), self.contents(), 0);
        self.walk(&Query { offsets, times: None }, |span| {
            match span.source {
                Source::Appended(record) => match record.extent {
                    Extent::Whole { crc } if contents.crc(span.bytes())? == crc => {
                        verdict.sound_records += 1
                    }
                    Extent::Whole { .. } => verdict.found(&span, Fault::Changed, Some(record)),
                    Extent::Missing => verdict.found(&span, Fault::Missing, Some(record)),
                    Extent::Part => verdict.edited_bytes += span.len,
                },
                Source::Overwritten => verdict.edited_bytes += span.len,
                Source::Foreign => verdict.foreign_bytes += span.len,
                Source::Unindexed => verdict.found(&span, Fault::Unindexed, None),
            }
            unreported += span.len;
            if unreported >= LEAST_PORTION {
                progress(std::mem::take(&mut unreported));
            }
            Ok(())
        })?;
        progress(unreported);
        Ok(verdict)
    }
}
