//! Turns writes into records, by the file's rule.
//!
//! Bytes that are not yet a whole record are *held* in a draft: they are in the journal, so they survive
//! the daemon, but they have no place in the stream, so they hold up no other writer.

use plaitfs_config::Records;
use rustix::io::Errno;

use super::entry::{Header, Kind};
use super::log::{Location, Log};
use super::stream::{Call, Draft, Inquiry, OpenCall, Place, Source, Stream};
use super::text::ends_buffer_in_line;
use super::{Inner, Refusal};
use crate::format::Writer;
use crate::{Date, Error, Stamp};

/// The longest `write` that is kept whole.
pub const MAX_WRITE: u64 = 256 << 20;

/// The longest record. A frame must list all of its blocks.
const MAX_RECORD: u64 = 1 << 40;

/// A partial line longer than this is merged as it is.
pub const MAX_HELD_LINE: u64 = 1 << 20;

/// Whether more pieces of the same call may follow this one.
pub enum More {
    No,
    Possible(Box<dyn Call>),
    /// The piece has the greatest size that the kernel sends.
    Likely(Box<dyn Call>),
}

pub struct Append<'a> {
    pub source: Source,
    pub writer: Writer,
    pub records: Records,
    pub stamp: Stamp,
    pub date: Date,
    /// For a write that named an offset: see [`Journal::stretches`](super::Journal::stretches).
    pub stretches: Option<u64>,
    pub bytes: &'a [u8],
    /// The previous piece from this source belongs to the same call.
    pub continues: bool,
    /// Taken when the append succeeds.
    pub more: More,
}

impl<'a> Append<'a> {
    /// A whole `write` call, which is one record.
    pub fn whole(writer: Writer, stamp: Stamp, bytes: &'a [u8]) -> Self {
        let source = Source::default();
        Self {
            source,
            writer,
            records: Records::Writes,
            stamp,
            date: Date(stamp.0),
            stretches: None,
            bytes,
            continues: false,
            more: More::No,
        }
    }
}

impl Inner {
    pub(super) fn append(&mut self, serial: u64, append: &mut Append<'_>) -> Result<(), Refusal> {
        let (stream, log) = self.stream_and_log(serial);
        if let Some(error) = stream.refused.get(&append.source).cloned() {
            // The rest of a `close` record would be a fragment; after any other, the writer starts afresh.
            if append.records != Records::Close {
                stream.refused.remove(&append.source);
            }
            return Err(Refusal::Failed(error));
        }
        let continues = append.continues && stream.is_in_call(append.source);
        if !continues {
            stream.end_call(log);
        }
        let records = stream.rule_for(append, continues);
        let whole = stream.whole_records_in(records, append.bytes);
        let simple = whole == append.bytes.len() && whole <= log.geometry.max_part();
        if simple && matches!(append.more, More::No) && !stream.drafts.contains_key(&append.source)
        {
            return self.append_record(serial, append);
        }
        self.hold(serial, append, (records, whole), continues)?;

        let (stream, log) = self.stream_and_log(serial);
        stream.open_call = None;
        match std::mem::replace(&mut append.more, More::No) {
            More::No => stream.seal_ready(log, append.source),
            More::Possible(call) | More::Likely(call) => {
                stream.open_call = Some(OpenCall { source: append.source, call });
            }
        }
        Ok(())
    }

    /// Takes a lane's record, and leaves another source's call open. A refusal waits for its next call.
    pub(super) fn append_beside_call(
        &mut self,
        serial: u64,
        mut append: Append<'_>,
    ) -> Result<(), Refusal> {
        let call = self.stream_and_log(serial).0.open_call.take();
        let outcome = self.append(serial, &mut append);
        let (stream, log) = self.stream_and_log(serial);
        stream.open_call = call;
        if let Err(Refusal::Failed(error)) = &outcome {
            stream.abandon(log, &append, error);
            stream.refused.insert(append.source, error.clone());
        }
        outcome
    }

    fn append_record(&mut self, serial: u64, append: &Append<'_>) -> Result<(), Refusal> {
        self.make_room(serial, append.bytes.len())?;
        let (stream, log) = self.stream_and_log(serial);
        let mut header = Header::new(Kind::Part, serial, append.writer, append.bytes);
        let seal = stream.next_seal(append.bytes.len() as u64, append.stamp, true, true);
        header.set_seal(seal);
        let at = stream.push(log, header, append.bytes);
        stream.places.push_back(Place { position: seal.position, at });
        Ok(())
    }

    /// Adds a piece to its source's draft, all or nothing. Its first `whole` bytes complete a record.
    fn hold(
        &mut self,
        serial: u64,
        append: &Append<'_>,
        (rule, whole): (Records, usize),
        continues: bool,
    ) -> Result<(), Refusal> {
        let (stream, log) = self.stream_and_log(serial);
        let (max_part, len) = (log.geometry.max_part(), append.bytes.len() as u64);
        let max_held = log.geometry.capacity() - 2 * log.geometry.segment_len as u64;
        let (stamp, may_spill) = (append.stamp, rule == Records::Close);
        if !stream.drafts.contains_key(&append.source) {
            let number = stream.drafts_made.checked_add(1).unwrap_or(1);
            stream.drafts_made = number;
            stream.drafts.insert(append.source, Draft { number, stamp, ..Draft::default() });
            if stream.slots > 0 {
                self.lanes.note_draft(serial, append.source, number);
            }
        }
        let draft = self.stream_and_log(serial).0.draft(append.source);
        if !continues {
            (draft.before_call, draft.call_len) = (draft.parts.len(), 0);
        }
        let (parts_before, mut ready) = (draft.parts.len(), draft.ready);
        if rule == Records::Auto {
            ready = (0, 0);
        }
        let mut outcome = if draft.call_len + len > MAX_WRITE {
            Err(too_large("a single write is longer than 256 MiB"))
        } else if draft.len + len > MAX_RECORD {
            Err(too_large("a record is longer than 1 TiB"))
        } else if len + if may_spill { draft.call_len } else { draft.len } > max_held {
            Err(too_large("a write is larger than the journal can hold; raise journal.max_size"))
        } else {
            Ok(())
        };

        let kind = if matches!(append.more, More::Likely(_)) { Kind::Piece } else { Kind::Part };
        let (records, rest) = append.bytes.split_at(whole);
        let parts = records.chunks(max_part).map(|part| (part, true));
        for (part, completes) in parts.chain(rest.chunks(max_part).map(|part| (part, false))) {
            outcome = outcome.and_then(|()| self.make_room(serial, part.len()));
            if outcome.is_err() {
                break;
            }
            let (stream, log) = self.stream_and_log(serial);
            let draft = stream.draft(append.source);
            draft.parts_made += 1;
            let header = Header::new(kind, serial, append.writer, part)
                .in_draft(draft.number, draft.parts_made);
            let at = stream.push(log, header, part);
            stream.held_bytes += part.len() as u64;
            let draft = stream.draft(append.source);
            draft.parts.push(at);
            draft.len += part.len() as u64;
            if completes || (rule == Records::Lines && draft.len - ready.1 > MAX_HELD_LINE) {
                ready = (draft.parts.len(), draft.len);
            }
        }

        let (stream, log) = self.stream_and_log(serial);
        if outcome.is_err() {
            stream.drop_parts(log, append.source, parts_before);
            return outcome;
        }
        let draft = stream.draft(append.source);
        (draft.ready, draft.stamp) = (ready, stamp);
        (draft.pid, draft.may_spill) = (append.writer.pid, may_spill);
        draft.call_len += len;
        Ok(())
    }
}

fn too_large(message: &str) -> Refusal {
    Refusal::Failed(Error::new(Errno::FBIG, message))
}

impl Stream {
    fn draft(&mut self, source: Source) -> &mut Draft {
        self.drafts.get_mut(&source).expect("the draft was just made")
    }

    /// What `Auto` comes to for a piece. It stays `Auto` only for a first buffer, which is held whole.
    fn rule_for(&mut self, append: &Append<'_>, continues: bool) -> Records {
        let Append { source, records: Records::Auto, bytes, .. } = *append else {
            return append.records;
        };
        if self.buffered.contains(&source.handle) {
            return Records::Lines;
        }
        let draft = self.drafts.get(&source);
        let (earlier, follows_buffer) = match draft {
            Some(draft) if continues => (draft.call_len, draft.before_call > 0),
            draft => (0, draft.is_some()),
        };
        if !ends_buffer_in_line(earlier, bytes) {
            Records::Writes
        } else if follows_buffer {
            self.buffered.insert(source.handle);
            Records::Lines
        } else {
            Records::Auto
        }
    }

    /// Whether a whole call, with nothing held before it, is one record.
    #[inline]
    pub(super) fn is_record(&mut self, handle: u64, records: Records, bytes: &[u8]) -> bool {
        match records {
            Records::Auto if self.buffered.contains(&handle) => {
                self.whole_records_in(Records::Lines, bytes) == bytes.len()
            }
            Records::Auto => !ends_buffer_in_line(0, bytes),
            records => self.whole_records_in(records, bytes) == bytes.len(),
        }
    }

    /// How many of a piece's bytes complete records.
    #[inline]
    fn whole_records_in(&mut self, records: Records, bytes: &[u8]) -> usize {
        match records {
            Records::Writes => bytes.len(),
            Records::Close | Records::Auto => 0,
            Records::Lines => {
                if let Some(newline) = memchr::memrchr(b'\n', bytes).filter(|at| *at > 0) {
                    self.uses_crlf = bytes[newline - 1] == b'\r';
                }
                // A final carriage return is a progress bar's, unless it may be half of a CRLF.
                let settled =
                    if self.uses_crlf { bytes.strip_suffix(b"\r").unwrap_or(bytes) } else { bytes };
                memchr::memrchr2(b'\n', b'\r', settled).map_or(0, |at| at + 1)
            }
        }
    }

    /// Gives a recovered draft back to its source, whose lane has more of it.
    pub(super) fn resume_draft(&mut self, log: &Log, source: Source, number: u32) {
        let numbers = |parts: &[Location]| log.header(parts[parts.len() - 1]).draft();
        let chosen = |parts: &mut Vec<Location>| numbers(parts).0 == number;
        if let Some(parts) = self.recovered_drafts.extract_if(.., chosen).next() {
            let len = parts.iter().map(|at| log.span(*at)).sum();
            let parts_made = numbers(&parts).1;
            self.held_bytes += len;
            self.drafts
                .insert(source, Draft { number, parts_made, parts, len, ..Draft::default() });
        }
    }

    pub(super) fn is_in_call(&self, source: Source) -> bool {
        self.open_call.as_ref().is_some_and(|open| open.source == source)
    }

    pub(super) fn inquiry(&self) -> Option<Inquiry> {
        self.open_call.as_ref()?.call.inquiry()
    }

    /// Seals what the latest call completed, now that it is known to have returned.
    pub(super) fn end_call(&mut self, log: &mut Log) {
        if let Some(open) = self.open_call.take() {
            self.seal_ready(log, open.source);
        }
    }

    pub(super) fn end_call_if_returned(&mut self, log: &mut Log) {
        if self.open_call.as_ref().is_some_and(|open| open.call.has_returned()) {
            self.end_call(log);
        }
    }

    fn seal_ready(&mut self, log: &mut Log, source: Source) {
        let Some(mut draft) = self.drafts.remove(&source) else { return };
        let (count, len) = std::mem::take(&mut draft.ready);
        self.seal(log, &draft.parts[..count], draft.stamp);
        self.held_bytes -= len;
        draft.len -= len;
        draft.parts.drain(..count);
        if !draft.parts.is_empty() {
            self.drafts.insert(source, draft);
        }
    }

    /// Seals, as they are, the drafts of the chosen sources, unless one is in the middle of a call.
    pub(super) fn seal_drafts(
        &mut self,
        log: &mut Log,
        now: Stamp,
        chosen: impl Fn(Source) -> bool,
    ) {
        self.end_call_if_returned(log);
        let busy = self.open_call.as_ref().map(|open| open.source);
        let drafts =
            self.drafts.extract_if(.., |source, _| chosen(*source) && busy != Some(*source));
        for (_, draft) in drafts.collect::<Vec<_>>() {
            self.seal(log, &draft.parts, now);
            self.held_bytes -= draft.len;
        }
    }

    /// Takes back the part of a record that was accepted before `error` stopped the rest.
    pub(super) fn abandon(&mut self, log: &mut Log, append: &Append<'_>, error: &Error) {
        let source = append.source;
        let in_call =
            append.continues && self.open_call.take_if(|open| open.source == source).is_some();
        let whole_draft = append.records == Records::Close && error.errno() != Errno::INTR;
        if whole_draft || in_call {
            let keep = self
                .drafts
                .get(&source)
                .filter(|_| !whole_draft)
                .map_or(0, |draft| draft.before_call);
            self.drop_parts(log, source, keep);
            self.drafts.entry(source).and_modify(|draft| draft.ready = (0, 0));
            // The kernel reports the earlier pieces as a short write. The error waits for the next call.
            self.refused.insert(source, error.clone());
        }
    }

    fn drop_parts(&mut self, log: &mut Log, source: Source, keep: usize) {
        let Some(draft) = self.drafts.get_mut(&source) else { return };
        for at in draft.parts.drain(keep..) {
            // Recovery takes a gap in the numbers for damage.
            draft.parts_made -= 1;
            let len = log.span(at);
            draft.len -= len;
            self.held_bytes -= len;
            log.discard(at);
        }
        if draft.parts.is_empty() {
            self.drafts.remove(&source);
        }
    }
}
