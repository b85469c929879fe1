//! The first reading of an index: what was edited, what is damaged, and where to seek.

use std::ops::{Range, RangeInclusive};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::edits::Edits;
use super::outline::{Outline, Run, outline};
use super::window::{ReadAt, Window};
use crate::format::envelope::HEADER_LEN;
use crate::format::frame::Birth;
use crate::format::index::Entry;
use crate::{Error, Result};

/// A section holds at least this much of the index, and more if there would be too many.
const SECTION_LEN: u64 = 128 << 10;
const MAX_SECTIONS: usize = 8192;

/// Separate truncations and overwrites that still matter. Each takes about 50 bytes of memory.
const MAX_EDITS: usize = 1_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The end of the last sound entry.
    pub end: u64,
    /// Where that entry starts, and a checksum of its header, by which to know the index again.
    last_entry: (u64, u32),
    last_batch: u64,
    /// The end, in the main file, of the last batch, unless it was cut since.
    described: u64,
    pub sections: Vec<Section>,
    doublings: u32,
    pub edits: Edits,
    /// The inode number and birth in the newest snapshot.
    pub identity: Option<(u64, Birth)>,
    pub first_damage: Option<u64>,
}

/// A stretch of the index, with bounds on what its batches describe.
#[derive(Clone, Serialize, Deserialize)]
pub struct Section {
    pub entries: Range<u64>,
    pub times: RangeInclusive<i64>,
    pub greatest_offset: u64,
}

impl Section {
    fn absorb(&mut self, next: &Self) {
        self.entries.end = next.entries.end;
        let (ours, theirs) = (&self.times, &next.times);
        self.times = *ours.start().min(theirs.start())..=*ours.end().max(theirs.end());
        self.greatest_offset = self.greatest_offset.max(next.greatest_offset);
    }
}

fn header_crc(index: &dyn ReadAt, at: u64) -> Result<u32> {
    // A header ends with the checksum of the rest, so the checksum of all of it never varies.
    Ok(crc32fast::hash(Window::new(index).get(at, HEADER_LEN - 4)?))
}

impl Survey {
    /// Whether this is a survey of the start of `index`, which a restored backup would not be.
    pub fn fits(&self, index: &dyn ReadAt, len: u64) -> Result<bool> {
        Ok(self.end <= len && header_crc(index, self.last_entry.0)? == self.last_entry.1)
    }

    /// Reads on to the index's length. If the survey does not fit the index, starts again.
    pub fn extended(mut self, index: &dyn ReadAt, len: u64) -> Result<Self> {
        if self.end > 0 && !self.fits(index, len)? {
            self = Self::default();
        }
        outline(index, self.end..len, SECTION_LEN, |place, outline| {
            self.add(place, &outline);
            if self.edits.count() > MAX_EDITS {
                let message = format!(
                    "it has over {MAX_EDITS} separate truncations and overwrites, the most that can be read"
                );
                return Err(Error::new(Errno::FBIG, message));
            }
            Ok(())
        })?;
        self.last_entry.1 = header_crc(index, self.last_entry.0)?;
        Ok(self)
    }

    fn add(&mut self, place: Range<u64>, outline: &Outline) {
        let mut at = place.start;
        if at > self.end {
            self.first_damage.get_or_insert(self.end);
        }
        match outline {
            Outline::Batches(run) => {
                self.add_batches(place.clone(), run);
                at = run.last;
            }
            Outline::Other(entry) => self.add_other(at, entry),
        }
        if let Some(section) = self.sections.last_mut() {
            section.entries.end = place.end;
        }
        (self.end, self.last_entry.0) = (place.end, at);
    }

    fn add_other(&mut self, at: u64, entry: &Entry) {
        match entry {
            Entry::Batch(_) => {}
            Entry::Truncate { len } => self.truncate(at, *len),
            Entry::Overwrite { offset, len } => {
                let end = offset.saturating_add(*len).min(self.described);
                self.edits.overwrite(at, *offset..end, self.last_batch);
            }
            Entry::Snapshot(state) => {
                self.identity = Some((state.inode, state.birth));
                if state.len < self.described {
                    self.truncate(at, state.len);
                }
            }
        }
    }

    fn truncate(&mut self, at: u64, len: u64) {
        self.edits.truncate(at, len);
        self.described = self.described.min(len);
        if len == 0 {
            self.sections.clear();
            self.first_damage = None;
        }
    }

    fn add_batches(&mut self, place: Range<u64>, run: &Run) {
        // Only a truncation can have made room for this batch, so its entry was lost.
        if run.bytes.start < self.described {
            self.truncate(place.start - 1, run.bytes.start);
        }
        self.described = run.bytes.end;
        self.last_batch = run.last;
        // Sections touch, so that a walk sees any damage between two batches.
        let start = self.sections.last().map_or(self.end, |last| last.entries.end);
        let section = Section {
            entries: start..place.end,
            times: run.times.clone(),
            greatest_offset: self.described,
        };
        match self.sections.last_mut() {
            Some(last) if start - last.entries.start < SECTION_LEN << self.doublings => {
                last.absorb(&section)
            }
            _ => self.sections.push(section),
        }
        if self.sections.len() == MAX_SECTIONS {
            let join = |pair: &[Section]| {
                let mut joined = pair[0].clone();
                joined.absorb(&pair[1]);
                joined
            };
            self.sections = self.sections.chunks(2).map(join).collect();
            self.doublings += 1;
        }
    }
}
