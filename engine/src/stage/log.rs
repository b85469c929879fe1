//! The room in a stage log, which is lent out in extents and used again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use crate::runtime::Shared;

/// Extents share no page, so writing one cannot tear another.
const PAGE: u64 = 4096;
/// Staged bytes that are also kept in memory, to save reading them back.
const MAX_CACHED: u64 = 64 << 20;
pub const RESERVE: u64 = 256 << 10;

/// The log is sparse, and keeps long-lived frames below short-lived data so that it can shrink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// Written when the rank starts, so that it can still truncate a file on a full backing.
    Reserve,
    Frames,
    Data,
}

impl Zone {
    fn range(self) -> Range<u64> {
        match self {
            Self::Reserve => 0..RESERVE,
            Self::Frames => RESERVE..u64::MAX,
            Self::Data => 2 * RESERVE..u64::MAX,
        }
    }
}

#[derive(Default)]
pub struct Log {
    /// Runs of extents in use, from start to end. Neighbours are joined, so there are few to search.
    used: BTreeMap<u64, u64>,
    cache: BTreeMap<u64, Bytes>,
    cached: u64,
    /// The end of the furthest extent since the file was last shortened.
    pub reach: u64,
    pub shrinking: bool,
}

impl Log {
    /// Only the reserve can run out.
    fn allocate(&mut self, zone: Zone, lead: u64, bytes: &Bytes) -> Option<Range<u64>> {
        let (len, mut at) =
            ((lead + bytes.len().max(1) as u64).next_multiple_of(PAGE), zone.range().start);
        for (start, end) in &self.used {
            if *start >= at + len {
                break;
            }
            at = at.max(*end);
        }
        let range = Some(at..at + len).filter(|range| range.end <= zone.range().end)?;
        let before = self.used.range(..at).next_back().filter(|(_, end)| **end == at);
        let start = before.map_or(at, |(start, _)| *start);
        let end = self.used.remove(&range.end).unwrap_or(range.end);
        self.used.insert(start, end);
        self.reach = self.reach.max(range.end);
        if zone != Zone::Frames && self.cached + bytes.len() as u64 <= MAX_CACHED {
            self.cached += bytes.len() as u64;
            self.cache.insert(at, bytes.clone());
        }
        Some(range)
    }

    fn free(&mut self, range: &Range<u64>) {
        self.cached -= self.cache.remove(&range.start).map_or(0, |bytes| bytes.len() as u64);
        let run = self.used.range(..=range.start).next_back();
        let (&start, &end) = run.expect("an extent lies in a run");
        self.used.remove(&start);
        let rests = [(start, range.start), (range.end, end)];
        self.used.extend(rests.into_iter().filter(|(start, end)| start < end));
    }

    pub fn cached(&self, at: u64) -> Option<Bytes> {
        self.cache.get(&(at / PAGE * PAGE)).cloned()
    }

    /// How short the file may be cut.
    pub fn needed(&self) -> u64 {
        self.used.last_key_value().map_or(0, |(_, end)| *end).max(Zone::Data.range().start)
    }
}

/// Room in the stage log, given back on drop.
pub struct Extent {
    log: Shared<Log>,
    range: Range<u64>,
    /// How far into its first page the bytes start.
    lead: u64,
}

impl Extent {
    /// Bytes of several pages lie in them as they will at `offset` in the main file, so that they can be cloned.
    pub(super) fn new(
        log: &Shared<Log>,
        zone: Zone,
        offset: u64,
        bytes: &Bytes,
    ) -> Option<Rc<Self>> {
        let lead = if bytes.len() as u64 > PAGE { offset % PAGE } else { 0 };
        let range = log.with(|log| log.allocate(zone, lead, bytes))?;
        Some(Rc::new(Self { log: log.clone(), range, lead }))
    }

    pub(super) fn at(&self) -> u64 {
        self.range.start + self.lead
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.log.with(|log| log.free(&self.range));
    }
}
