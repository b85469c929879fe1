//! The journal's space: a bounded set of segments, filled in turn and recycled when all is spent.

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::atomic::{Ordering, compiler_fence};

use zerocopy::{FromBytes, IntoBytes};

use super::batch::{self, Row};
use super::entry::{FEATURES, HEADER_LEN, Header, JOBS, SEGMENT_HEADER, SPILLS, footprint};
use super::spill::Spill;
use crate::{Error, Result};

/// The most unmerged entries, which bounds the memory that finds them. Past it the journal is full.
const MAX_ENTRIES: usize = 4 << 20;

/// A segment's bytes. Stores to them outlive the process.
pub type Memory = Box<dyn DerefMut<Target = [u8]> + Send>;

/// Where segments come from.
pub trait Storage: Send {
    fn create(&mut self, number: u32, len: usize) -> Result<Memory>;
    fn remove(&mut self, number: u32);
}

/// Segments on the heap, for simulation and fuzzing.
pub struct HeapStorage;

impl Storage for HeapStorage {
    fn create(&mut self, _number: u32, len: usize) -> Result<Memory> {
        Ok(Box::new(vec![0; len]))
    }

    fn remove(&mut self, _number: u32) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub segment_len: usize,
    /// At least three. One is kept back, for gathering what lingers in the others.
    pub max_segments: usize,
}

impl Geometry {
    pub fn for_size(max_size: u64) -> Self {
        let segment_len = (max_size / 8).clamp(2 << 20, 16 << 20) & !0xf_ffff;
        Self {
            segment_len: segment_len as usize,
            max_segments: (max_size / segment_len).max(3) as usize,
        }
    }

    /// The longest payload of one entry.
    pub fn max_part(&self) -> usize {
        self.segment_len / 2
    }

    pub fn capacity(&self) -> u64 {
        (self.segment_len * self.max_segments) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub segment: u32,
    pub offset: u32,
}

struct Segment {
    memory: Memory,
    /// The room taken by parts that are not spent.
    live: usize,
}

pub struct Log {
    pub geometry: Geometry,
    storage: Box<dyn Storage>,
    segments: BTreeMap<u32, Segment>,
    /// The next free place in the segment being filled.
    tail: Option<Location>,
    spare: Vec<u32>,
    /// Counts the times that filling has moved to another segment.
    pub turn: u64,
    pub live_bytes: u64,
    pub live_entries: usize,
    /// The limits are doubled, for records that their writers were told had been taken.
    pub overdraft: bool,
    /// Why the storage last gave no segment.
    pub storage_error: Option<Error>,
    /// The spills of records that were merged or dropped, until they are removed.
    pub spent_spills: Vec<Spill>,
}

impl Log {
    pub fn new(
        storage: Box<dyn Storage>,
        geometry: Geometry,
        existing: Vec<(u32, Memory)>,
    ) -> Self {
        let segments = existing
            .into_iter()
            .map(|(number, memory)| (number, Segment { memory, live: 0 }))
            .collect();
        let spare = Vec::new();
        Self {
            geometry,
            storage,
            segments,
            tail: None,
            spare,
            turn: 0,
            live_bytes: 0,
            live_entries: 0,
            overdraft: false,
            storage_error: None,
            spent_spills: Vec::new(),
        }
    }

    pub fn segments(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.segments.iter().map(|(number, segment)| (*number, &segment.memory[..]))
    }

    pub fn header(&self, at: Location) -> &Header {
        let bytes = &self.segments[&at.segment].memory[at.offset as usize..];
        Header::ref_from_prefix(bytes).expect("a location is that of an entry").0
    }

    pub fn header_mut(&mut self, at: Location) -> &mut Header {
        let bytes = &mut self.segment(at.segment).memory[at.offset as usize..];
        Header::mut_from_prefix(bytes).expect("a location is that of an entry").0
    }

    pub fn payload(&self, at: Location) -> &[u8] {
        &self.segments[&at.segment].memory[at.offset as usize + HEADER_LEN..]
            [..self.header(at).len()]
    }

    /// An entry's header, its bytes of the stream, and its rows if it is a batch.
    pub fn entry(&self, at: Location) -> (&Header, &[u8], &[Row]) {
        let bytes = &self.segments[&at.segment].memory[at.offset as usize..];
        let (header, rest) =
            Header::ref_from_prefix(bytes).expect("a location is that of an entry");
        (header, &rest[..header.span()], batch::rows(&rest[..header.len()], header.span()))
    }

    /// What an entry stands for, if it is a stub.
    pub fn spill(&self, at: Location) -> Option<Spill> {
        self.header(at).is_stub().then(|| Spill::decode(self.payload(at)))?
    }

    /// How many of its stream's bytes an entry has, or stands for.
    pub fn span(&self, at: Location) -> u64 {
        self.spill(at).map_or_else(|| self.header(at).span() as u64, |spill| spill.len)
    }

    pub fn tail(&self) -> Option<Location> {
        self.tail
    }

    fn allowing(&self, limit: usize) -> usize {
        limit << usize::from(self.overdraft)
    }

    pub fn can_list_more(&self) -> bool {
        self.live_entries < self.allowing(MAX_ENTRIES)
    }

    /// Whether the journal is too full to promise room to lanes.
    pub fn is_crowded(&self) -> bool {
        (self.segments.len() - self.spare.len() + 1) * 4 > self.geometry.max_segments * 3
            || self.live_entries * 4 > MAX_ENTRIES * 3
            || self.storage_error.is_some()
    }

    fn segment(&mut self, number: u32) -> &mut Segment {
        self.segments.get_mut(&number).expect("a segment stays while it holds a live entry")
    }

    /// The room left in the segment being filled.
    pub fn room(&self) -> usize {
        self.tail.map_or(0, |tail| self.geometry.segment_len - tail.offset as usize)
    }

    /// Whether over half of the segments are in use, so that merging should hurry.
    pub fn is_filling(&self) -> bool {
        (self.segments.len() - self.spare.len()) * 2 > self.geometry.max_segments
            || self.live_entries * 2 > MAX_ENTRIES
    }

    /// Moves on to an empty segment, if there is one. Only gathering may take the last.
    pub fn turn_over(&mut self, gathering: bool) -> bool {
        let previous = self.tail.map(|tail| tail.segment);
        let number = match previous.filter(|number| self.segments[number].live == 0) {
            Some(number) => number,
            None => {
                let in_use = self.segments.len() - self.spare.len();
                if in_use + usize::from(!gathering) >= self.allowing(self.geometry.max_segments) {
                    return false;
                }
                let Some(number) = self.spare.pop().or_else(|| self.grow()) else { return false };
                number
            }
        };
        self.tail = Some(Location { segment: number, offset: SEGMENT_HEADER.len() as u32 });
        self.turn += 1;
        true
    }

    fn grow(&mut self) -> Option<u32> {
        let number = (0..).find(|number| !self.segments.contains_key(number))?;
        let created = self.storage.create(number, self.geometry.segment_len);
        self.storage_error = created.as_ref().err().cloned();
        let mut memory = created.ok()?;
        memory[..SEGMENT_HEADER.len()].copy_from_slice(&SEGMENT_HEADER);
        self.segments.insert(number, Segment { memory, live: 0 });
        Some(number)
    }

    /// Writes an entry, for which there must be room.
    pub fn push(&mut self, header: Header, payload: &[u8]) -> Location {
        let at = self.tail.expect("there is room");
        let offset = at.offset as usize;
        let memory = &mut self.segment(at.segment).memory;
        if header.is_stub() {
            memory[FEATURES] |= SPILLS;
        }
        if header.has_job() {
            memory[FEATURES] |= JOBS;
        }
        let entry = &mut memory[offset..];
        entry[HEADER_LEN..][..payload.len()].copy_from_slice(payload);
        // With the header last, a kill leaves no header; a sound header on a bad payload is damage.
        compiler_fence(Ordering::SeqCst);
        entry[..HEADER_LEN].copy_from_slice(header.placed_at(offset).as_bytes());
        self.tail = Some(Location { offset: (offset + footprint(payload.len())) as u32, ..at });
        at
    }

    /// Keeps a part's segment until the part is spent.
    pub fn keep(&mut self, at: Location) {
        let size = footprint(self.header(at).len());
        self.segment(at.segment).live += size;
        self.live_bytes += size as u64;
        self.live_entries += 1;
    }

    /// Spends a part whose bytes no other entry has, or stands for.
    pub fn discard(&mut self, at: Location) {
        if let Some(spill) = self.spill(at) {
            self.spent_spills.push(spill);
        }
        self.spend(at);
    }

    pub fn spend(&mut self, at: Location) {
        let header = self.header_mut(at);
        header.spend();
        let size = footprint(header.len());
        self.live_bytes -= size as u64;
        self.live_entries -= 1;
        let segment = self.segment(at.segment);
        segment.live -= size;
        if segment.live == 0 && self.tail.is_none_or(|tail| tail.segment != at.segment) {
            self.recycle(at.segment);
        }
    }

    fn recycle(&mut self, number: u32) {
        // A recovered journal may have had another geometry, or other features.
        if self.segments[&number].memory.len() == self.geometry.segment_len
            && self.segments[&number].memory.starts_with(&SEGMENT_HEADER)
            && self.segments.len() <= self.geometry.max_segments
        {
            self.spare.push(number);
        } else {
            self.remove(number);
        }
    }

    fn remove(&mut self, number: u32) {
        self.segments.remove(&number);
        self.storage.remove(number);
    }

    /// Gives back every segment that holds nothing, except the one being filled.
    pub fn trim(&mut self) {
        let tail = self.tail.map(|tail| tail.segment);
        let empty = self
            .segments
            .iter()
            .filter(|(number, segment)| segment.live == 0 && Some(**number) != tail);
        for number in empty.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.remove(number);
        }
        self.spare.clear();
    }

    /// The finished segment that holds least, if gathering its parts elsewhere is worth the copy.
    pub fn sparsest(&self) -> Option<u32> {
        let tail = self.tail.map(|tail| tail.segment);
        let finished = self
            .segments
            .iter()
            .filter(|(number, segment)| segment.live > 0 && Some(**number) != tail);
        let (number, segment) = finished.min_by_key(|(_, segment)| segment.live)?;
        (segment.live <= self.geometry.segment_len / 4).then_some(*number)
    }
}
