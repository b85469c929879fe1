//! Lanes: rings in shared memory, to which processes append with no system call.
//!
//! The journal drains them before anything that must see their records. This file gives out lanes and
//! slots, and takes them back.

mod drain;
mod lane;
mod ledger;
mod mapping;
mod replay;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::MutexGuard;
use plaitfs_config::Records;
use plaitfs_lanes::grant::{Grant, Request};
use plaitfs_lanes::ring::{MAX_RECORD, SLOTS};
use rustix::io::Errno;

use self::drain::Scratch;
use self::lane::{FIRST_CAPACITY, Lane, Slot};
pub(super) use self::lane::{RING, remove};
use self::ledger::Terms;
use super::{Inner, Journal, Source};
use crate::backing::random_bytes;
use crate::format::Writer;
use crate::{FileKey, Result, Stamp, StreamId};

/// Further processes append through the kernel.
const MAX_LANES: usize = 512;
/// A full ring grows by this factor, while all the growth is within this fraction of the journal's size.
const GROWTH: u64 = 8;
const GROWTH_SHARE: u64 = 8;
/// A longer ring is no faster: the writer pays as much for its fresh pages as the drain takes.
const MAX_CAPACITY: u64 = 8 << 20;
/// A lane is removed when it has gone unused for so long: with no slot, and with some.
const VACANT_LIFE: Duration = Duration::from_secs(1);
const IDLE_LIFE: Duration = Duration::from_secs(30);
/// Positions must not reach the tail's flags.
const LAST_POSITION: u64 = 1 << 60;
/// The pause between looks at the lanes doubles after each that finds less than so many bytes.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(64)];
const BUSY_BYTES: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Lanes {
    /// None for a journal on the heap.
    dir: Option<PathBuf>,
    /// By id.
    all: BTreeMap<u64, Lane>,
    tokens_made: u32,
    /// The journal had no room for the last drain.
    pub stalled: bool,
    /// The records that have come through lanes, and their bytes.
    pub bypassed: (u64, u64),
    drained_bytes: u64,
    scratch: Scratch,
}

/// Who asks for a slot.
pub struct Applicant {
    pub stream: StreamId,
    pub handle: u64,
    pub records: Records,
    /// The process, if it is known other than by its lane.
    pub process: Option<u64>,
    /// Called only for a new slot.
    pub writer: Box<dyn FnOnce() -> Writer>,
}

impl Lanes {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    fn each_slot(
        &mut self,
        serial: u64,
        mut change: impl FnMut(&mut ledger::Ledger, usize, &Slot),
    ) {
        for Lane { ledger, slots, .. } in self.all.values_mut() {
            for (number, slot) in slots.iter().enumerate() {
                if let Some(slot) = slot.as_ref().filter(|slot| slot.stream.serial == serial) {
                    change(ledger, number, slot);
                }
            }
        }
    }

    /// Call it before a stream's records are freed, after which the log may not show how long it is.
    pub fn note_end(&mut self, serial: u64, end: u64) {
        self.each_slot(serial, |ledger, number, _| ledger.set_floor(number, end));
    }

    pub fn note_draft(&mut self, serial: u64, source: Source, draft: u32) {
        self.each_slot(serial, |ledger, number, slot| {
            if slot.source == source {
                ledger.set_draft(number, draft);
            }
        });
    }

    fn add(&mut self, process: u64) -> Result<(u64, File)> {
        let dir = self.dir.as_ref().ok_or(Errno::NOTTY)?;
        let free = |number: &u32| self.all.values().all(|lane| lane.number != *number);
        let number = (0..MAX_LANES as u32).find(free).ok_or(Errno::MFILE)?;
        let (lane, file) = Lane::create(dir, number, process)?;
        let id = u64::from_le_bytes(random_bytes()) | 1;
        self.all.insert(id, lane);
        Ok((id, file))
    }

    /// Lengthens a ring as far as the limits allow. If the disk has no room, the ring does without.
    fn grow(&mut self, id: u64, room: usize, journal_size: u64) {
        let growth = |lane: &Lane| lane.ledger.capacity().saturating_sub(FIRST_CAPACITY);
        let spare =
            (journal_size / GROWTH_SHARE).saturating_sub(self.all.values().map(growth).sum());
        let Some(lane) = self.all.get_mut(&id) else { return };
        let capacity = lane.ledger.capacity();
        let wanted =
            (capacity.max(room as u64) * GROWTH).min(MAX_CAPACITY).min(capacity + spare / 2);
        if wanted >= capacity + FIRST_CAPACITY {
            let _ = lane.grow(wanted & !0xfff);
        }
    }
}

impl Journal {
    /// Answers a process that has the stream open for writing. A new lane comes with its file.
    pub fn grant(&self, request: Request, applicant: Applicant) -> Result<(Grant, Option<File>)> {
        // A new lane closes an old one, which drains them all. A longer one is asked for in a hurry.
        let mut inner = if request.socket != 0 { self.drained() } else { self.inner.lock() };
        let room = request.room.min(MAX_RECORD as u64) as usize;
        if inner.shut || inner.lanes.stalled || inner.log.is_crowded() {
            return Err(Errno::AGAIN.into());
        }
        let (mut id, mut file) = (request.lane, None);
        if request.socket != 0 {
            // The process has exec'd, or has ended and left its number to another.
            let process = applicant.process.ok_or(Errno::SRCH)?;
            inner.close_lanes(|lane| lane.process == Some(process));
            let added = inner.lanes.add(process)?;
            (id, file) = (added.0, Some(added.1));
        }
        let is_cramped =
            |inner: &Inner| inner.lanes.all.get(&id).is_some_and(|it| !it.has_room(room));
        if is_cramped(&inner) {
            let size = inner.log.geometry.capacity();
            inner.lanes.grow(id, room, size);
        }
        self.lanes_stirred.notify_one();
        if is_cramped(&inner) {
            // The writer goes on once it has a fair run, and the rest is drained beside it.
            let roomy = |lane: &Lane| lane.has_room(room.max(lane.ledger.capacity() as usize / 4));
            drain::until(&mut inner, |inner| inner.lanes.all.get(&id).is_none_or(roomy));
        }
        let lane = inner.lanes.all.get(&id).filter(|lane| lane.end.is_none());
        let Some(process) = lane.and_then(|lane| lane.process) else {
            return Ok((Grant { now: Stamp::now().0, ..Grant::default() }, None));
        };
        if is_cramped(&inner) {
            return Err(Errno::AGAIN.into());
        }
        let source = Source { handle: applicant.handle, process };
        let (slot, token) = match inner.slot_of(id, source, &applicant)? {
            Some(known) => known,
            None => {
                let Applicant { stream, records, writer, .. } = applicant;
                // Reading `/proc` can wait for an exec, which waits for this journal.
                let writer = MutexGuard::unlocked(&mut inner, writer);
                let (granted, token) = (Stamp::now(), 0);
                let slot = Slot {
                    stream,
                    source,
                    writer,
                    records,
                    token,
                    granted,
                    until: None,
                    seals: false,
                };
                inner.add_slot(id, slot)?
            }
        };
        Ok((Grant { lane: id, slot: slot as u8, token, now: Stamp::now().0 }, file))
    }

    /// Sends a file's next appends through the kernel.
    pub fn revoke_file(&self, key: FileKey) {
        let mut inner = self.drained();
        if let Some(&serial) = inner.open.get(&key) {
            inner.revoke(false, |slot| slot.stream.serial == serial);
        }
    }

    /// Drains the lanes as they fill, and removes those that are unused. Returns once the journal is shut.
    pub fn tend_lanes(&self) {
        let (mut inner, mut pause, mut seen) = (self.inner.lock(), PAUSES[0], 0);
        while !inner.shut {
            drain::fairly(&mut inner);
            let now = Stamp::now();
            inner.close_lanes(|lane| {
                let life = if lane.slots().next().is_some() { IDLE_LIFE } else { VACANT_LIFE };
                now.since(lane.last_used) > life || lane.ledger.cursor() > LAST_POSITION
            });
            let drained = inner.lanes.drained_bytes;
            let busy = drained - std::mem::replace(&mut seen, drained) > BUSY_BYTES;
            pause = if busy { PAUSES[0] } else { PAUSES[1].min(pause * 2) };
            if inner.shut {
                break;
            } else if inner.lanes.all.is_empty() {
                self.lanes_stirred.wait(&mut inner);
            } else if !self.lanes_stirred.wait_for(&mut inner, pause).timed_out() {
                pause = PAUSES[0];
            }
        }
    }
}

impl Inner {
    /// The number and token of the slot that a source has, if it has one.
    fn slot_of(
        &self,
        id: u64,
        source: Source,
        applicant: &Applicant,
    ) -> Result<Option<(usize, u32)>> {
        let found = self.lanes.all[&id].slots().find(|(_, slot)| slot.source == source);
        match found {
            Some((_, slot)) if slot.until.is_some() || slot.stream != applicant.stream => {
                Err(Errno::AGAIN.into())
            }
            found => Ok(found.map(|(number, slot)| (number, slot.token))),
        }
    }

    fn add_slot(&mut self, id: u64, mut slot: Slot) -> Result<(usize, u32)> {
        let Self { streams, lanes, log, .. } = self;
        let takes = |stream: &&mut super::Stream| {
            stream.info.id == slot.stream
                && !stream.condemned
                && !stream.refused.contains_key(&slot.source)
        };
        let stream = streams.get_mut(&slot.stream.serial).filter(takes).ok_or(Errno::AGAIN)?;
        let lane = lanes.all.get_mut(&id).filter(|lane| lane.end.is_none()).ok_or(Errno::AGAIN)?;
        if stream.is_in_call(slot.source) {
            stream.end_call_if_returned(log);
        }
        // The pieces of a call must be neighbours in their source's draft.
        if stream.is_in_call(slot.source) {
            return Ok((0, 0));
        }
        let number = lane.slots.iter().position(Option::is_none).unwrap_or(lane.slots.len());
        let terms = Terms {
            info: stream.info.clone(),
            writer: slot.writer,
            records: slot.records,
            floor: stream.end,
            draft: stream.drafts.get(&slot.source).map_or(0, |draft| draft.number),
        };
        if number >= SLOTS || !lane.ledger.enter(number, terms) {
            return Err(Errno::MFILE.into());
        }
        lanes.tokens_made = lanes.tokens_made.checked_add(1).unwrap_or(1);
        slot.token = lanes.tokens_made;
        lane.slots.resize(lane.slots.len().max(number + 1), None);
        (lane.slots[number], lane.last_used) = (Some(slot), slot.granted);
        lane.ring().grant(number, slot.token);
        stream.slots += 1;
        Ok((number, slot.token))
    }

    /// Revokes slots, and drains their last records. With `seals`, what they hold then becomes a record.
    fn revoke(&mut self, seals: bool, chosen: impl Fn(&Slot) -> bool) {
        let revoked = self.lanes.all.values_mut().map(|lane| lane.revoke(seals, &chosen));
        if revoked.filter(|any| *any).count() > 0 {
            self.drain_lanes();
        }
    }

    /// Revokes the slots of a stream's chosen sources. Gives those whose records are still in a lane,
    /// for want of room.
    pub(super) fn revoke_sources(
        &mut self,
        id: StreamId,
        seals: bool,
        chosen: impl Fn(Source) -> bool,
    ) -> Vec<Source> {
        let mut lagging = Vec::new();
        if self.stream(id).is_some_and(|stream| stream.slots > 0) {
            self.revoke(seals, |slot| slot.stream == id && chosen(slot.source));
            self.lanes.each_slot(id.serial, |_, _, slot| {
                lagging.extend(chosen(slot.source).then_some(slot.source));
            });
        }
        lagging
    }

    pub(super) fn close_all_lanes(&mut self) {
        self.close_lanes(|_| true);
    }

    fn close_lanes(&mut self, chosen: impl Fn(&Lane) -> bool) {
        let chosen = self.lanes.all.values_mut().filter(|lane| lane.end.is_none() && chosen(lane));
        if chosen.map(Lane::close).count() > 0 {
            self.drain_lanes();
        }
    }
}
