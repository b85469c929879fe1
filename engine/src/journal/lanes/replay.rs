//! Takes up the lanes that an earlier incarnation left.
//!
//! | Found | Done |
//! |---|---|
//! | a step whose entries are all in the log | the cursor moves past its records |
//! | a step with only some | they are dropped, and the step is made again |
//! | records after the cursor | drained; they continue their writer's draft |
//! | the same, from before a reboot | to `lost+found`, since neither they nor the cursor were synced |

use std::collections::BTreeMap;
use std::path::Path;

use plaitfs_config::Records;
use plaitfs_lanes::ring::SLOTS;

use super::lane::{self, Lane, Slot};
use super::ledger::Terms;
use super::{Inner, Lanes};
use crate::journal::entry::{Header, Kind, footprint};
use crate::journal::log::Log;
use crate::journal::{Source, Stream};
use crate::{RankId, Result, Stamp};

impl Lanes {
    /// Opens the lanes of these numbers. From now on their writers can add nothing.
    pub fn open(dir: &Path, numbers: Vec<u32>) -> Result<Self> {
        let mut all = BTreeMap::new();
        for number in numbers {
            match Lane::open(dir, number)? {
                // The id of a live lane is odd.
                Some(lane) => drop(all.insert(u64::from(number) * 2, lane)),
                None => lane::remove(dir, number),
            }
        }
        Ok(Self { dir: Some(dir.into()), all, ..Self::default() })
    }

    pub fn terms(&self) -> impl Iterator<Item = Terms> {
        self.all.values().flat_map(|lane| lane.ledger.all_terms())
    }

    /// Finishes or undoes the step that a kill interrupted. It comes before the log is read.
    pub fn settle_steps(&mut self, log: &mut Log, boot: &str) {
        for lane in self.all.values_mut() {
            let Some((mut at, bytes)) = lane.ledger.unfinished() else { continue };
            if !lane.ledger.all_terms().all(|terms| terms.info.host.boot == boot) {
                lane.ledger.roll_back();
                continue;
            }
            let segment = log.segments().find(|(number, _)| *number == at.segment);
            let segment = segment.map_or(&[][..], |(_, bytes)| bytes);
            let (mut parts, mut found) = (Vec::new(), 0);
            // What follows the last entry of a recycled segment is spent.
            while let Some((kind, header)) = Header::parse(segment, at.offset as usize)
                && !header.is_spent()
            {
                if kind != Kind::Stream {
                    parts.push(at);
                    found += header.span() as u64;
                }
                at.offset += footprint(header.len()) as u32;
            }
            if found >= bytes {
                lane.ledger.commit();
            } else {
                parts.into_iter().for_each(|at| log.header_mut(at).spend());
                lane.ledger.roll_back();
            }
        }
    }
}

impl Inner {
    /// Drains the lanes into their streams, which have been restored.
    pub(in crate::journal) fn replay_lanes(&mut self, rank: RankId) {
        let mut lanes = std::mem::take(&mut self.lanes.all);
        for (id, lane) in &mut lanes {
            let restore = |number: usize| {
                let source = Source { handle: number as u64, process: *id };
                let slot = self.restore_slot(lane.ledger.terms(number)?, source, rank)?;
                Some(Slot { until: lane.end, ..slot })
            };
            lane.slots = (0..SLOTS).map(restore).collect();
        }
        self.lanes.all = lanes;
        for lane in self.lanes.all.values() {
            let (cursor, capacity) = (lane.ledger.cursor(), lane.ledger.capacity());
            let Some(first) = lane.ring().record(cursor, lane.tail(), capacity) else { continue };
            for (_, slot) in lane.slots() {
                if let Some(stream) = self.streams.get_mut(&slot.stream.serial) {
                    stream.seal_finished_drafts(
                        &mut self.log,
                        slot.records,
                        Stamp(first.stamp.max(0)),
                    );
                }
            }
        }
        self.drain_until(Stamp::MAX);
        self.streams.retain(|_, stream| !stream.is_empty());
    }

    fn restore_slot(&mut self, terms: Terms, source: Source, rank: RankId) -> Option<Slot> {
        let Terms { info, writer, mut records, floor, draft } = terms;
        let mut id = self.stream(info.id)?.info.id;
        if info.host.boot != self.host.boot {
            (id, records) = (self.adopt_strays(&info, &[], rank), Records::Writes);
        }
        let (stream, log) = self.stream_and_log(id.serial);
        stream.slots += 1;
        if id == info.id {
            stream.end = stream.end.max(floor);
            stream.drafts_made = stream.drafts_made.max(draft);
            stream.resume_draft(log, source, draft);
        }
        let (token, granted) = (0, Stamp(0));
        Some(Slot { stream: id, source, writer, records, token, granted, until: None, seals: true })
    }
}

impl Stream {
    /// A draft that no lane continues may be a write that had returned, which comes before their records.
    fn seal_finished_drafts(&mut self, log: &mut Log, records: Records, stamp: Stamp) {
        let ends_line = |at| matches!(log.payload(at).last(), Some(b'\n' | b'\r'));
        let lines = records == Records::Lines;
        let finished = |parts: &mut Vec<_>| !lines || parts.last().copied().is_some_and(ends_line);
        for parts in self.recovered_drafts.extract_if(.., finished).collect::<Vec<_>>() {
            self.seal(log, &parts, stamp);
        }
    }
}
