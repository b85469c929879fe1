//! One stream's unmerged records: where they lie in the log, in stream order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batch;
use super::entry::{Header, Kind, Seal, footprint};
use super::log::{Location, Log};
use super::placement::Placement;
use super::spill::Spill;
use crate::format::Writer;
use crate::{Date, Epoch, Error, FileId, FileKey, Stamp, StreamId};

/// What a journal must say of a stream for any rank to merge it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamInfo {
    pub id: StreamId,
    pub key: FileKey,
    pub file: FileId,
    /// Names the stream's records if they go to `lost+found`.
    pub path: Vec<u8>,
    pub host: Host,
}

/// Where and when a rank runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// The kernel's boot id. While it is the same, no store to the journal has been lost.
    pub boot: String,
    /// See [`Stamp::wall_offset`].
    pub wall_offset: i64,
}

/// A record as a builder needs to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordInfo {
    pub stamp: Stamp,
    pub len: u64,
    pub crc: u32,
    pub writer: Writer,
}

/// One process writing through one open file. Each has its own draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub handle: u64,
    pub process: u64,
}

/// A system call that the kernel may deliver in several pieces. These methods run under the journal's
/// lock, and must not wait.
pub trait Call: Send {
    /// Whether it is known to have.
    fn has_returned(&self) -> bool;

    /// A way to bring that knowledge up to date, if it can lag.
    fn inquiry(&self) -> Option<Inquiry> {
        None
    }
}

/// Runs with the journal unlocked.
pub type Inquiry = Box<dyn FnOnce()>;

/// A source's bytes that are not yet a record.
#[derive(Default)]
pub struct Draft {
    pub number: u32,
    pub parts_made: u64,
    pub parts: Vec<Location>,
    pub len: u64,
    /// How many parts, and bytes, make a record once the call that brought them has returned.
    pub ready: (usize, u64),
    /// The number of parts from before the latest call, and the bytes that it has brought.
    pub before_call: usize,
    pub call_len: u64,
    pub stamp: Stamp,
    /// The process that last added to it.
    pub pid: u32,
    /// It lasts until a close, however long it gets.
    pub may_spill: bool,
}

/// The latest call, if it may not have returned. The kernel lets one call at a time append to a file.
pub struct OpenCall {
    pub source: Source,
    pub call: Box<dyn Call>,
}

/// A sealed part.
#[derive(Clone, Copy)]
pub struct Place {
    pub position: u64,
    pub at: Location,
}

#[derive(Default)]
pub struct Stream {
    pub info: StreamInfo,
    /// `info` as the log stores it, and the log's turn in which it last did.
    announcement: Vec<u8>,
    announced: Option<u64>,
    pub places: VecDeque<Place>,
    /// The places that are stubs, by position.
    pub spills: BTreeMap<u64, Spill>,
    /// The position after the last sealed record.
    pub end: u64,
    /// The position before which records are freed. A batch stays until all of its are.
    pub released: u64,
    pub last_stamp: Stamp,
    /// What the file's `mtime` should be for the latest append. A recovered stream has none.
    pub date: Option<Date>,
    /// For a recovered stream: what to add to its stamps, and the latest that they can be.
    pub rebase: Option<(i64, Stamp)>,
    /// A recovered stream's drafts. They are sealed once its mark is known, since the journal may have
    /// no trace left of how long the stream had become.
    pub recovered_drafts: Vec<Vec<Location>>,

    pub drafts: BTreeMap<Source, Draft>,
    pub drafts_made: u32,
    pub held_bytes: u64,
    pub open_call: Option<OpenCall>,
    /// Its latest append found no room.
    pub starved: bool,
    /// Writers whose record was dropped, and who have yet to be told.
    pub refused: BTreeMap<Source, Error>,
    pub uses_crlf: bool,
    /// The handles that were seen to flush buffers of text.
    pub buffered: BTreeSet<u64>,
    pub placement: Placement,

    pub handles: u32,
    pub opens: u64,
    /// The slots of lanes that append to it.
    pub slots: u32,
    /// The file's state is gone: the stream takes no more records.
    pub condemned: bool,
    /// The last finished epoch that this rank is sure to have kept up with.
    pub current: Option<Epoch>,
    /// At that epoch it was the file's only stream.
    pub alone: bool,
    /// The position merged, and the file's length at that point.
    pub merged: u64,
    pub file_len: u64,
    pub error: Option<Error>,
    /// Counts the cuts that found records here, after an epoch that had gone on without the stream.
    pub times_late: u64,
    /// When to wake the protocol: at so many pending bytes, or when the last handle closes.
    pub wake_at: Option<u64>,
    pub wake_on_close: bool,
}

impl Stream {
    pub fn new(info: StreamInfo) -> Self {
        let announcement = postcard::to_stdvec(&info).expect("a Vec grows");
        Self { info, announcement, last_stamp: Stamp::MIN, ..Self::default() }
    }

    pub fn sealed(&self) -> u64 {
        self.places.front().map_or(0, |place| self.end - place.position.max(self.released))
    }

    /// Whether it has no bytes, and no lane may have any for it.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
            && self.drafts.is_empty()
            && self.recovered_drafts.is_empty()
            && self.slots == 0
    }

    /// Bytes that are, or are about to be, sealed and unmerged.
    pub fn pending(&self) -> u64 {
        let draft = self.open_call.as_ref().and_then(|call| self.drafts.get(&call.source));
        self.sealed() + draft.map_or(0, |draft| draft.ready.1)
    }

    /// The room that a part of this stream needs in the segment being filled.
    pub fn room_needed(&self, log: &Log, payload: usize) -> usize {
        footprint(payload)
            + if self.announced == Some(log.turn) { 0 } else { footprint(self.announcement.len()) }
    }

    /// Writes a part, for which there must be room.
    pub fn push(&mut self, log: &mut Log, header: Header, payload: &[u8]) -> Location {
        if self.announced.replace(log.turn) != Some(log.turn) {
            let header = Header::new(
                Kind::Stream,
                self.info.id.serial,
                Writer::default(),
                &self.announcement,
            );
            log.push(header, &self.announcement);
        }
        let at = log.push(header, payload);
        log.keep(at);
        at
    }

    /// Gives the next `len` bytes of the stream to a part.
    pub fn next_seal(&mut self, len: u64, stamp: Stamp, first: bool, last: bool) -> Seal {
        self.last_stamp = self.last_stamp.max(stamp);
        let position = self.end;
        self.end += len;
        Seal { position, stamp: self.last_stamp, first, last }
    }

    /// Makes one record of held parts. It takes no room, so closing a file never waits.
    pub fn seal(&mut self, log: &mut Log, parts: &[Location], stamp: Stamp) {
        for (number, at) in parts.iter().enumerate() {
            let seal = self.next_seal(log.span(*at), stamp, number == 0, number + 1 == parts.len());
            log.header_mut(*at).set_seal(seal);
            self.add_place(log, Place { position: seal.position, at: *at });
        }
    }

    /// For a part that may be a stub.
    pub fn add_place(&mut self, log: &Log, place: Place) {
        self.spills.extend(log.spill(place.at).map(|spill| (place.position, spill)));
        self.places.push_back(place);
    }

    /// Makes records of a recovered stream's drafts, after the position that it is known to have reached.
    pub fn seal_recovered(&mut self, log: &mut Log, mark: u64) {
        self.end = self.end.max(mark);
        let rebase = self.rebase.map(|(shift, latest)| latest.shifted(shift.saturating_neg()));
        for parts in std::mem::take(&mut self.recovered_drafts) {
            self.seal(log, &parts, rebase.unwrap_or(self.last_stamp));
        }
    }

    /// Writes the `payload` of a batch, whose records are its first `span` bytes. There must be room.
    pub fn push_batch(&mut self, log: &mut Log, writer: Writer, payload: &[u8], span: usize) {
        let rows = batch::rows(payload, span);
        let seal = self.next_seal(span as u64, rows[0].stamp(), true, true);
        self.last_stamp = rows[rows.len() - 1].stamp();
        let mut header =
            Header::new(Kind::Batch, self.info.id.serial, writer, payload).spanning(span);
        header.set_seal(seal);
        let at = self.push(log, header, payload);
        self.places.push_back(Place { position: seal.position, at });
    }

    /// The ranges of positions, between `from` and `to`, that the journal has.
    pub fn spans(&self, log: &Log, from: u64, to: u64) -> Vec<Range<u64>> {
        let mut spans: Vec<Range<u64>> = Vec::new();
        for place in &self.places {
            let start = place.position.max(from).max(self.released);
            let end = to.min(place.position + log.span(place.at));
            match spans.last_mut().filter(|span| span.end == start) {
                _ if start >= end => {}
                Some(span) => span.end = end,
                None => spans.push(start..end),
            }
        }
        spans
    }

    fn rebased(&self, stamp: Stamp) -> Stamp {
        self.rebase.map_or(stamp, |(shift, latest)| stamp.shifted(shift).min(latest))
    }

    /// The position after the last record stamped no later than `until`.
    pub fn position_at(&self, log: &Log, until: Stamp) -> u64 {
        let due = |stamp| self.rebased(stamp) <= until;
        let count = self.places.partition_point(|place| due(log.header(place.at).seal().stamp));
        let within_batch = self.places.range(..count).next_back().and_then(|place| {
            let rows = log.entry(place.at).2;
            let count = rows.partition_point(|row| due(row.stamp()));
            (count < rows.len()).then(|| place.position + batch::start_of(rows, count))
        });
        let between = self.places.get(count).map_or(self.end, |place| place.position);
        within_batch.unwrap_or(between).max(self.released)
    }

    /// The records that start at or after `from`, each with its position.
    pub fn records<'a>(
        &'a self,
        log: &'a Log,
        from: u64,
    ) -> impl Iterator<Item = (u64, RecordInfo)> + 'a {
        let from = from.max(self.released);
        let count = self.places.partition_point(|place| place.position < from);
        let mut parts = self.places.range(count..);
        // The batch being read: its position, its writer, its rows, and the number of the next.
        let mut reading = self.places.range(..count).next_back().map(|place| {
            let (header, _, rows) = log.entry(place.at);
            let before = rows.partition_point(|row| place.position + row.end() < from);
            (place.position, header.writer(), rows, before + 1)
        });
        std::iter::from_fn(move || {
            loop {
                if let Some((position, writer, rows, number)) = &mut reading
                    && let Some(row) = rows.get(*number)
                {
                    let (start, stamp) =
                        (batch::start_of(rows, *number), self.rebased(row.stamp()));
                    *number += 1;
                    let (len, crc) = (row.end() - start, row.crc());
                    return Some((
                        *position + start,
                        RecordInfo { stamp, len, crc, writer: *writer },
                    ));
                }
                let first = parts.next()?;
                let (header, _, rows) = log.entry(first.at);
                if rows.is_empty() {
                    let rest = parts.by_ref().map(|place| log.header(place.at));
                    return Some((first.position, self.join(first.position, header, rest)?));
                }
                reading = Some((first.position, header.writer(), rows, 0));
            }
        })
    }

    /// Describes the record that starts with `header`, and takes its other parts from `rest`.
    fn join<'a>(
        &self,
        position: u64,
        mut header: &'a Header,
        mut rest: impl Iterator<Item = &'a Header>,
    ) -> Option<RecordInfo> {
        let (stamp, writer) = (self.rebased(header.seal().stamp), header.writer());
        let mut record = RecordInfo { stamp, len: header.len() as u64, crc: header.crc(), writer };
        if header.is_stub() {
            (record.len, record.crc) = self.spills.get(&position).map(|it| (it.len, it.crc))?;
        }
        while !header.seal().last {
            header = rest.next()?;
            let mut crc = crc32fast::Hasher::new_with_initial_len(record.crc, record.len);
            crc.combine(&crc32fast::Hasher::new_with_initial_len(
                header.crc(),
                header.len() as u64,
            ));
            record.crc = crc.finalize();
            record.len += header.len() as u64;
        }
        Some(record)
    }

    /// Copies the bytes from `from` up to `to`, or up to the first that the journal lacks.
    pub fn read(&self, log: &Log, mut from: u64, to: u64, out: &mut Vec<u8>) {
        let first = self.places.partition_point(|place| place.position <= from).saturating_sub(1);
        for place in self.places.range(first..) {
            let rest = from
                .checked_sub(place.position)
                .filter(|_| !log.header(place.at).is_stub())
                .and_then(|skip| log.entry(place.at).1.get(skip as usize..));
            let Some(rest) = rest.filter(|_| from < to) else { return };
            let wanted = &rest[..rest.len().min((to - from) as usize)];
            out.extend_from_slice(wanted);
            from += wanted.len() as u64;
        }
    }

    /// Spends at most `limit` of the parts before `to`, and says whether that was all of them.
    pub fn release(&mut self, log: &mut Log, to: u64, limit: usize) -> bool {
        let mut count = self.places.partition_point(|place| place.position < to);
        if let Some(last) = self.places.range(..count).next_back()
            && let (header, _, [_, ..]) = log.entry(last.at)
            && last.position + header.span() as u64 > to
        {
            (count, self.released) = (count - 1, self.released.max(to));
        }
        for place in self.places.drain(..count.min(limit)) {
            self.spills.remove(&place.position);
            log.discard(place.at);
        }
        if self.places.is_empty() {
            self.places.shrink_to(1024);
        }
        count <= limit
    }

    /// Copies this stream's parts out of a segment, as far as the one being filled has room.
    pub fn evacuate(&mut self, log: &mut Log, segment: u32) {
        let (mut places, mut drafts) =
            (std::mem::take(&mut self.places), std::mem::take(&mut self.drafts));
        let mut recovered = std::mem::take(&mut self.recovered_drafts);
        let held =
            drafts.values_mut().map(|draft| &mut draft.parts).chain(&mut recovered).flatten();
        for at in places
            .iter_mut()
            .map(|place| &mut place.at)
            .chain(held)
            .filter(|at| at.segment == segment)
        {
            let (header, payload) = (*log.header(*at), log.payload(*at).to_vec());
            if self.room_needed(log, payload.len()) <= log.room() {
                let copy = self.push(log, header, &payload);
                log.spend(std::mem::replace(at, copy));
            }
        }
        (self.places, self.drafts, self.recovered_drafts) = (places, drafts, recovered);
    }
}
