//! Moves records from the lanes to the log, oldest first, by the same rules as the kernel's writes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use parking_lot::MutexGuard;
use plaitfs_config::Records;
use plaitfs_lanes::ring::{MAX_RECORD, Record};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::lane::{Lane, Slot};
use crate::journal::batch::Row;
use crate::journal::entry::{ALIGN, HEADER_LEN};
use crate::journal::{Append, Inner, Journal, Refusal};
use crate::{Error, Stamp};

/// A batch stays in the processor's cache while it is summed and copied.
const MAX_BATCH: usize = 128 << 10;
const BYTES_PER_LOCK: u64 = 512 << 10;

/// The daemon's own copy of the records of one step.
#[derive(Default)]
pub struct Scratch {
    bytes: Vec<u8>,
    rows: Vec<Row>,
}

/// What one drain is to take.
///
/// A record that is stamped by the horizon began after all that had returned before it, which are
/// therefore within the tails. One that is stamped later may have overtaken another lane's.
struct Pass {
    horizon: Stamp,
    /// Each lane's id, and its tail just after the horizon.
    tails: Vec<(u64, u64)>,
    /// A stamp after this one is false.
    ceiling: Stamp,
}

/// What a lane has next.
enum Next {
    Due(Record, Stamp),
    Nothing,
    Garbage,
}

impl Pass {
    fn new(inner: &Inner, horizon: Stamp) -> Self {
        let waiting = inner.lanes.all.iter().filter(|(_, lane)| !lane.is_drained());
        let tails = waiting.map(|(id, lane)| (*id, lane.tail())).collect();
        Self { horizon, tails, ceiling: Stamp::now() }
    }

    #[inline]
    fn next(&self, lane: &Lane, position: u64, tail: u64) -> Next {
        if position >= tail.min(lane.end.unwrap_or(tail)) {
            return Next::Nothing;
        }
        let found = lane.ring().record(position, tail, lane.ledger.capacity());
        let slot = found.and_then(|record| lane.slots.get(record.slot)?.as_ref());
        let (Some(record), Some(slot)) = (found, slot) else { return Next::Garbage };
        let stamp = Stamp(record.stamp);
        if slot.until.is_some_and(|until| record.end > until) {
            Next::Garbage
        } else if stamp > self.horizon && stamp <= self.ceiling {
            Next::Nothing
        } else {
            Next::Due(record, stamp.min(self.horizon).max(slot.granted))
        }
    }
}

/// Drains all that was published before the call, and lets others have the lock meanwhile.
pub fn fairly(inner: &mut MutexGuard<'_, Inner>) {
    if !inner.lanes.all.values().all(Lane::is_drained) {
        until(inner, |_| false);
    }
}

/// The same, but stops as soon as it has done `enough`.
pub fn until(inner: &mut MutexGuard<'_, Inner>, enough: impl Fn(&Inner) -> bool) {
    let pass = Pass::new(inner, Stamp::now());
    // A call that is still under way after the tails were read is no earlier than their records.
    let laned = inner.streams.values().filter(|stream| stream.slots > 0);
    let inquiries: Vec<_> = laned.filter_map(|stream| stream.inquiry()).collect();
    if !inquiries.is_empty() {
        MutexGuard::unlocked(inner, || inquiries.into_iter().for_each(|inquiry| inquiry()));
    }
    while !inner.advance(&pass, BYTES_PER_LOCK) && !enough(inner) {
        MutexGuard::bump(inner);
    }
}

impl Journal {
    /// Locks the journal, with every append that has returned in it unless the lanes are stalled.
    pub(in crate::journal) fn drained(&self) -> MutexGuard<'_, Inner> {
        let mut inner = self.inner.lock();
        fairly(&mut inner);
        inner
    }
}

impl Inner {
    pub(super) fn drain_lanes(&mut self) {
        self.drain_until(Stamp::now());
    }

    pub(super) fn drain_until(&mut self, horizon: Stamp) {
        self.advance(&Pass::new(self, horizon), u64::MAX);
    }

    /// Drains about `budget` bytes, and says whether the pass is over.
    fn advance(&mut self, pass: &Pass, budget: u64) -> bool {
        let limit = self.lanes.drained_bytes.saturating_add(budget);
        let mut queue: BinaryHeap<_> =
            pass.tails.iter().map(|(id, tail)| Reverse((Stamp::MIN, *id, *tail))).collect();
        let mut scratch = std::mem::take(&mut self.lanes.scratch);
        scratch.bytes.resize(MAX_RECORD, 0);
        (self.lanes.stalled, self.log.overdraft) = (false, true);
        while !self.lanes.stalled
            && self.lanes.drained_bytes < limit
            && let Some(Reverse((_, id, tail))) = queue.pop()
        {
            let Some(lane) = self.lanes.all.get(&id) else { continue };
            let rival = queue.peek().map_or(Stamp::MAX, |Reverse((stamp, ..))| *stamp);
            match pass.next(lane, lane.ledger.cursor(), tail) {
                Next::Due(record, stamp) => {
                    if stamp <= rival {
                        self.step(pass, &mut scratch, (id, tail), (record, stamp), rival);
                    }
                    queue.push(Reverse((stamp, id, tail)));
                }
                Next::Nothing if lane.ledger.cursor() <= lane.tail() => {}
                Next::Nothing | Next::Garbage => self.give_up(id),
            }
        }
        (self.lanes.scratch, self.log.overdraft) = (scratch, false);
        // Writers that go through the kernel wait for room there.
        let crowded = self.lanes.stalled || self.log.is_crowded();
        for lane in self.lanes.all.values_mut() {
            lane.revoke(false, |slot| crowded && slot.until.is_none());
        }
        self.free_slots();
        self.lanes.stalled || queue.is_empty()
    }

    /// Takes one record, and those after it that can share its entry and are no later than `rival`.
    fn step(
        &mut self,
        pass: &Pass,
        Scratch { bytes, rows }: &mut Scratch,
        (id, tail): (u64, u64),
        (first, stamp): (Record, Stamp),
        rival: Stamp,
    ) {
        let lane = &self.lanes.all[&id];
        let slot = lane.slots[first.slot].expect("a record that is due has a slot");
        let Slot { source, writer, records, .. } = slot;
        let serial = slot.stream.serial;
        let stream = self.streams.get_mut(&serial).expect("a stream outlasts its slots");
        // A record may go before a call that is still under way, but never inside it.
        stream.end_call_if_returned(&mut self.log);

        let plain = records != Records::Close
            && !stream.drafts.contains_key(&source)
            && !stream.refused.contains_key(&source);
        let max_len = MAX_BATCH.min(self.log.geometry.max_part());
        let (mut len, mut goal, mut latest) =
            (first.size(), first.end, stream.last_stamp.max(stamp));
        lane.ring().copy(&first, bytes);
        rows.clear();
        if plain && len < max_len / 2 && stream.is_record(source.handle, records, &bytes[..len]) {
            rows.push(Row::new(latest, len, crc32fast::hash(&bytes[..len])));
            while let Next::Due(record, stamp) = pass.next(lane, goal, tail)
                && record.slot == first.slot
                && stamp <= rival
                && len + record.size() + size_of::<Row>() * (rows.len() + 1) <= max_len
            {
                let copy = &mut bytes[len..][..record.size()];
                lane.ring().copy(&record, copy);
                if !stream.is_record(source.handle, records, copy) {
                    break;
                }
                (len, goal, latest) = (len + copy.len(), record.end, latest.max(stamp));
                rows.push(Row::new(latest, len, crc32fast::hash(copy)));
            }
        }
        if !lane.ring().is_intact() {
            return self.give_up(id);
        }

        let table = if rows.len() > 1 { rows.as_bytes() } else { &[] };
        bytes[len..][..table.len()].copy_from_slice(table);
        // A write that ends within a line makes two entries, and both must be in one segment.
        if self.make_room(serial, len + table.len() + HEADER_LEN + ALIGN).is_err() {
            self.lanes.stalled = true;
            return;
        }
        let at = self.log.tail().expect("there is room");
        self.lane(id).ledger.begin(goal, at, len);
        let (stream, log) = self.stream_and_log(serial);
        let outcome = if table.is_empty() {
            let append = Append { source, records, ..Append::whole(writer, stamp, &bytes[..len]) };
            self.append_beside_call(serial, append)
        } else {
            stream.push_batch(log, writer, &bytes[..len + table.len()], len);
            Ok(())
        };
        let count = rows.len().max(1) as u64;
        let lane = self.lane(id);
        if outcome == Err(Refusal::Full) {
            lane.ledger.roll_back();
            self.lanes.stalled = true;
            return;
        }
        lane.ledger.commit();
        lane.ring().set_head(goal);
        lane.last_used = pass.ceiling;
        if outcome.is_err() {
            // The record is dropped whole. The writer's next call goes through the kernel, and is told.
            lane.revoke(false, |other| other.source == source);
        }
        self.lanes.bypassed = (self.lanes.bypassed.0 + count, self.lanes.bypassed.1 + len as u64);
        self.lanes.drained_bytes += len as u64 + count * size_of::<Row>() as u64;
        self.appended = (self.appended.0 + count, self.appended.1 + len as u64);
        let date = self.calendar.date(latest);
        let stream = self.stream_and_log(serial).0;
        stream.date = stream.date.max(stream.rebase.is_none().then_some(date));
        self.wake_if_due(slot.stream);
    }

    fn lane(&mut self, id: u64) -> &mut Lane {
        self.lanes.all.get_mut(&id).expect("the lane was found under this lock")
    }

    /// Drops the rest of a lane that its process has damaged, and keeps an error for its next call.
    fn give_up(&mut self, id: u64) {
        let Some(lane) = self.lanes.all.get_mut(&id) else { return };
        lane.close();
        lane.end = Some(lane.ledger.cursor());
        let error = Error::new(Errno::IO, "the process has overwritten or truncated its lane");
        for slot in lane.slots.iter_mut().flatten() {
            slot.until = lane.end;
            let stream = self.streams.get_mut(&slot.stream.serial);
            let stream = stream.expect("a stream outlasts its slots");
            stream.refused.insert(slot.source, error.clone());
            let (path, pid) = (String::from_utf8_lossy(&stream.info.path), slot.writer.pid);
            tracing::warn!("process {pid} damaged its lane, and may have lost appends to {path:?}");
        }
    }

    /// Forgets the revoked slots and closed lanes that have nothing left.
    fn free_slots(&mut self) {
        let mut freed = Vec::new();
        for lane in self.lanes.all.values_mut() {
            let cursor = lane.ledger.cursor();
            for (number, slot) in lane.slots.iter_mut().enumerate() {
                if let Some(slot) = slot.take_if(|slot| slot.until.is_some_and(|at| at <= cursor)) {
                    lane.ledger.erase(number);
                    freed.push(slot);
                }
            }
        }
        for slot in freed {
            self.with(slot.stream, |stream, log| {
                stream.slots -= 1;
                if slot.seals && stream.drafts.contains_key(&slot.source) {
                    stream.seal_drafts(log, Stamp::now(), |source| source == slot.source);
                }
            });
        }
        let spent = |_: &u64, lane: &mut Lane| {
            lane.end.is_some_and(|end| end <= lane.ledger.cursor()) && lane.slots().count() == 0
        };
        self.lanes.all.extract_if(.., spent).for_each(|(_, lane)| lane.remove());
        if self.lanes.all.is_empty() {
            self.lanes.scratch = Scratch::default();
        }
    }
}
