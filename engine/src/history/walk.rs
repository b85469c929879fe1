//! The second reading of an index: what is left of each record, and what lies between records.

use std::ops::Range;

use super::entries::Entries;
use super::survey::{Section, Survey};
use super::window::ReadAt;
use crate::format::index::{Author, Batch, Entry, Origin, Skimmed};
use crate::{Context, Epoch, Result};

/// Which spans a walk visits.
#[derive(Clone, Debug)]
pub struct Query {
    /// Records that start here, and the bytes here that belong to no record.
    pub offsets: Range<u64>,
    /// If present, nothing but the records of these times, in nanoseconds since 1970.
    pub times: Option<Range<i64>>,
}

impl Query {
    /// Also the records that are missing from the end of the main file.
    pub const ALL: Self = Self { offsets: 0..u64::MAX, times: None };
}

/// Some bytes of the main file that have one source. It is never empty.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub offset: u64,
    pub len: u64,
    pub source: Source<'a>,
}

impl Span<'_> {
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    Appended(Appended<'a>),
    /// A positional write through a mount replaced these bytes of a record.
    Overwritten,
    /// Plaitfs did not append these bytes.
    Foreign,
    /// The entry that would describe these bytes is damaged.
    Unindexed,
}

#[derive(Clone, Copy, Debug)]
pub struct Appended<'a> {
    pub epoch: Epoch,
    pub time: i64,
    pub origin: &'a Origin,
    pub author: Author,
    pub extent: Extent,
}

/// How much of its record a span is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole {
        crc: u32,
    },
    /// The rest was overwritten or cut off, so the checksum is of no use.
    Part,
    /// The span is past the end of a main file that was shortened from outside.
    Missing,
}

pub trait Visitor {
    fn span(&mut self, span: Span<'_>) -> Result<()>;

    /// Offers a batch of which every record is whole and wanted. If the visitor takes it, it is given
    /// no spans for them.
    fn takes_batch(&mut self, _batch: &Batch) -> bool {
        false
    }
}

impl<F: FnMut(Span<'_>) -> Result<()>> Visitor for F {
    #[inline]
    fn span(&mut self, span: Span<'_>) -> Result<()> {
        self(span)
    }
}

pub struct Walk<'a> {
    pub survey: &'a Survey,
    pub len: u64,
    pub settled: bool,
    pub lacks_tail: bool,
    pub query: &'a Query,
}

/// A walk under way.
struct Walker<'a, V> {
    walk: &'a Walk<'a>,
    visitor: &'a mut V,
    /// Everything before this offset has been dealt with.
    reached: u64,
    /// Whether the index had damage since the last record.
    after_damage: bool,
    /// The next record is past the query, or still being merged.
    stopped: bool,
}

impl Walk<'_> {
    pub fn run(&self, index: &dyn ReadAt, visitor: &mut impl Visitor) -> Result<u64> {
        let Query { offsets, .. } = self.query;
        let Survey { sections, first_damage, .. } = self.survey;
        let first = sections.first().map_or(u64::MAX, |section| section.entries.start);
        let after_damage = first_damage.is_some_and(|at| at < first);
        let mut walker =
            Walker { walk: self, visitor, reached: offsets.start, after_damage, stopped: false };
        let (mut entries, mut batch) = (Entries::new(index, 0..0), Batch::default());
        'sections: for (number, section) in sections.iter().enumerate() {
            // The last section before the range is read too: damage at its end bears on what follows.
            let before = |section: &Section| section.greatest_offset < offsets.start;
            let passed = before(section) && sections.get(number + 1).is_some_and(before);
            if passed || !self.wants_times(*section.times.start(), *section.times.end()) {
                continue;
            }
            entries.rest = section.entries.clone();
            let mut expected = section.entries.start;
            while let Some((place, body)) = entries.next().context(|| "cannot read the index")? {
                walker.after_damage |= place.start > expected;
                expected = place.end;
                let Skimmed::Batch(summary, rest) = Entry::skim(body)? else { continue };
                batch.unpack(summary, rest)?;
                if !walker.batch(place.start, &batch)? {
                    break 'sections;
                }
            }
            walker.after_damage |= expected < section.entries.end;
        }
        if !walker.stopped {
            walker.after_damage |= self.lacks_tail;
            walker.gap_until(self.len)?;
        }
        Ok(walker.reached.min(self.len))
    }

    fn wants_times(&self, first: i64, last: i64) -> bool {
        self.query.times.as_ref().is_none_or(|times| first < times.end && last >= times.start)
    }
}

impl<V: Visitor> Walker<'_, V> {
    /// Visits what is left of the batch at this index offset. Says whether the walk goes on.
    fn batch(&mut self, at: u64, batch: &Batch) -> Result<bool> {
        let (walk, summary) = (self.walk, &batch.summary);
        let edits = &walk.survey.edits;
        let end = summary.offset.saturating_add(summary.len).min(edits.limit_from(at));
        if end <= summary.offset || !walk.wants_times(summary.first_time, summary.last_time) {
            return Ok(true);
        }
        self.gap_until(summary.offset)?;
        self.after_damage = false;
        if end <= self.reached {
            return Ok(true);
        }
        let edited = edits.overwritten(summary.offset..end, at).next().is_some();
        let inside = summary.offset == self.reached && end <= walk.len.min(walk.query.offsets.end);
        let whole = inside && !edited && end - summary.offset == summary.len;
        if whole && walk.query.times.is_none() && self.visitor.takes_batch(batch) {
            self.reached = end;
            return Ok(true);
        }
        for record in batch.records().map_while(Result::ok) {
            let whole_end = record.offset + record.len;
            let bytes = record.offset..whole_end.min(end);
            if bytes.start >= end {
                break;
            }
            if bytes.start >= walk.query.offsets.end || (bytes.end > walk.len && !walk.settled) {
                self.stopped = true;
                return Ok(false);
            }
            let wanted = bytes.start >= self.reached && walk.wants_times(record.time, record.time);
            self.reached = self.reached.max(bytes.end);
            if !wanted || bytes.is_empty() {
                continue;
            }
            let author = batch.authors[record.author as usize];
            let appended = Appended {
                epoch: summary.epoch,
                time: record.time,
                origin: &batch.origins[author.origin as usize],
                author,
                extent: Extent::Whole { crc: record.crc },
            };
            let intact = whole_end <= end.min(walk.len)
                && !(edited && edits.overwritten(bytes.clone(), at).next().is_some());
            if intact {
                self.emit(bytes, Source::Appended(appended))?;
            } else {
                self.remains(at, bytes, appended)?;
            }
        }
        // Records that end short of their summary are malformed.
        self.after_damage = self.reached < end;
        Ok(true)
    }

    /// Visits the pieces of a record that is no longer whole.
    fn remains(&mut self, at: u64, bytes: Range<u64>, record: Appended<'_>) -> Result<()> {
        let walk = self.walk;
        let piece = |extent| Source::Appended(Appended { extent, ..record });
        let (mut next, end) = (bytes.start, walk.len.clamp(bytes.start, bytes.end));
        for overwritten in walk.survey.edits.overwritten(next..end, at) {
            self.emit(next..overwritten.start, piece(Extent::Part))?;
            next = overwritten.end;
            if walk.query.times.is_none() {
                self.emit(overwritten, Source::Overwritten)?;
            }
        }
        self.emit(next..end, piece(Extent::Part))?;
        if walk.query.offsets.end > walk.len {
            self.emit(end..bytes.end, piece(Extent::Missing))?;
        }
        Ok(())
    }

    fn gap_until(&mut self, offset: u64) -> Result<()> {
        let end = offset.min(self.walk.len).min(self.walk.query.offsets.end);
        if self.walk.query.times.is_none() {
            let source = if self.after_damage { Source::Unindexed } else { Source::Foreign };
            self.emit(self.reached..end, source)?;
        }
        self.reached = self.reached.max(end);
        Ok(())
    }

    #[inline(always)]
    fn emit(&mut self, bytes: Range<u64>, source: Source<'_>) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.visitor.span(Span { offset: bytes.start, len: bytes.end - bytes.start, source })
    }
}
