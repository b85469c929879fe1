//! A lane's ledger: what recovery must know of it, in a file that the writer never sees.

use std::sync::atomic::{Ordering, compiler_fence};

use plaitfs_config::Records;
use plaitfs_lanes::ring::SLOTS;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::format::Writer;
use crate::journal::entry::NO_TASK;
use crate::journal::log::Location;
use crate::journal::{Memory, StreamInfo};

/// The magic number, the version and two bytes of feature bits.
pub const MAGIC: [u8; 8] = *b"PLLG\x01\0\0\0";
pub const LEN: usize = size_of::<Layout>();

/// A path only names bytes in `lost+found`, so its end will do.
const MAX_PATH: usize = 200;
const RULES: [Records; 3] = [Records::Writes, Records::Lines, Records::Close];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    magic: [u8; 8],
    capacity: U64,
    /// The position up to which the ring is in the journal, and where the step under way will take it.
    cursor: U64,
    goal: U64,
    /// Where that step writes its entries, and how many bytes of records they have in all.
    segment: U32,
    offset: U32,
    bytes: U64,
    unused: [u8; 464],
    slots: [Line; SLOTS],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Line {
    floor: U64,
    draft: U32,
    pid: U32,
    task: U32,
    /// Zero for a free slot. Otherwise, one more than a position in [`RULES`].
    rule: U16,
    info_len: U16,
    info: [u8; 484],
    /// Or zero, as release 1 leaves it.
    job: U32,
}

/// What a slot's records are.
pub struct Terms {
    pub info: StreamInfo,
    pub writer: Writer,
    pub records: Records,
    /// The stream had reached this position when its records were last freed.
    pub floor: u64,
    /// The number of the draft that the slot's records continue, if the journal still holds it.
    pub draft: u32,
}

pub struct Ledger(Memory);

/// A kill keeps the stores before this, if it keeps any after it.
fn in_order() {
    compiler_fence(Ordering::SeqCst);
}

impl Ledger {
    pub fn create(memory: Memory) -> Self {
        let mut ledger = Self(memory);
        ledger.layout_mut().magic = MAGIC;
        ledger
    }

    pub fn open(memory: Memory) -> Option<Self> {
        (memory.len() == LEN && memory.starts_with(&MAGIC)).then_some(Self(memory))
    }

    fn layout(&self) -> &Layout {
        Layout::ref_from_bytes(&self.0).expect("the length was checked")
    }

    fn layout_mut(&mut self) -> &mut Layout {
        in_order();
        Layout::mut_from_bytes(&mut self.0).expect("the length was checked")
    }

    pub fn capacity(&self) -> u64 {
        self.layout().capacity.get()
    }

    pub fn set_capacity(&mut self, capacity: u64) {
        self.layout_mut().capacity = capacity.into();
    }

    pub fn cursor(&self) -> u64 {
        self.layout().cursor.get()
    }

    /// Entries with `bytes` of records are about to be written at `at`, for the ring up to `goal`.
    pub fn begin(&mut self, goal: u64, at: Location, bytes: usize) {
        let layout = self.layout_mut();
        (layout.segment, layout.offset) = (at.segment.into(), at.offset.into());
        layout.bytes = (bytes as u64).into();
        self.layout_mut().goal = goal.into();
        in_order();
    }

    /// The step that a kill interrupted: where its entries are, and how many bytes make them complete.
    pub fn unfinished(&self) -> Option<(Location, u64)> {
        let Layout { cursor, goal, segment, offset, bytes, .. } = self.layout();
        let at = Location { segment: segment.get(), offset: offset.get() };
        (cursor != goal).then_some((at, bytes.get()))
    }

    pub fn commit(&mut self) {
        let layout = self.layout_mut();
        layout.cursor = layout.goal;
        in_order();
    }

    pub fn roll_back(&mut self) {
        let layout = self.layout_mut();
        layout.goal = layout.cursor;
    }

    /// Says whether the terms fit.
    pub fn enter(&mut self, slot: usize, mut terms: Terms) -> bool {
        terms.info.path.drain(..terms.info.path.len().saturating_sub(MAX_PATH));
        let line = &mut self.layout_mut().slots[slot];
        let Ok(info) = postcard::to_slice(&terms.info, &mut line.info) else { return false };
        line.info_len = (info.len() as u16).into();
        (line.floor, line.draft) = (terms.floor.into(), terms.draft.into());
        line.pid = terms.writer.pid.into();
        line.task = terms.writer.task.unwrap_or(NO_TASK).into();
        line.job = terms.writer.job.unwrap_or(0).into();
        // After a crash, `Auto` is replayed as `Writes`.
        let rule = RULES.iter().position(|rule| *rule == terms.records).unwrap_or(0);
        self.layout_mut().slots[slot].rule = (rule as u16 + 1).into();
        true
    }

    pub fn terms(&self, slot: usize) -> Option<Terms> {
        let line = &self.layout().slots[slot];
        let task = Some(line.task.get()).filter(|task| *task != NO_TASK);
        let job = Some(line.job.get()).filter(|job| *job != 0);
        Some(Terms {
            records: *RULES.get(usize::from(line.rule.get()).checked_sub(1)?)?,
            info: postcard::from_bytes(line.info.get(..line.info_len.get().into())?).ok()?,
            writer: Writer { pid: line.pid.get(), task, job },
            floor: line.floor.get(),
            draft: line.draft.get(),
        })
    }

    pub fn all_terms(&self) -> impl Iterator<Item = Terms> {
        (0..SLOTS).filter_map(|slot| self.terms(slot))
    }

    pub fn set_floor(&mut self, slot: usize, floor: u64) {
        self.layout_mut().slots[slot].floor = floor.into();
        in_order();
    }

    pub fn set_draft(&mut self, slot: usize, draft: u32) {
        self.layout_mut().slots[slot].draft = draft.into();
        in_order();
    }

    pub fn erase(&mut self, slot: usize) {
        self.layout_mut().slots[slot].rule = 0.into();
    }
}
