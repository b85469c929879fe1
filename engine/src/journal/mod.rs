//! A rank's journal: mapped segments that take appends at once, and keep them until they are merged.
//!
//! This file is the writers' side. `merging.rs` and `spill.rs` are the protocol's side.

mod batch;
mod dir;
mod entry;
mod files;
mod fragments;
mod lanes;
mod log;
mod merging;
mod placement;
mod records;
mod recover;
mod room;
mod spill;
mod stream;
#[cfg(test)]
mod tests;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::io::Errno;

pub use self::dir::{JournalDir, Occupancy};
pub use self::lanes::Applicant;
use self::lanes::Lanes;
use self::log::Log;
pub use self::log::{Geometry, HeapStorage, Memory, Storage};
pub(crate) use self::merging::Run;
pub use self::records::{Append, MAX_HELD_LINE, MAX_WRITE, More};
pub use self::recover::Damage;
pub(crate) use self::spill::Spill;
use self::stream::Stream;
pub use self::stream::{Call, Host, Inquiry, RecordInfo, Source, StreamInfo};
pub use self::text::is_text;
use crate::format::listing::Head;
use crate::{Calendar, Date, Error, FileId, FileKey, Losses, Stamp, StreamId};

/// Why an append was not taken. Nothing of it is in the journal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Merging will make room: wait, and try again.
    Full,
    /// The stream has ended, because its file's state was removed: open another.
    Stale,
    /// The write named an offset, and the file's end has since been moved by an edit.
    Stretched,
    /// Call [`Journal::abandon`], and give the writer this error.
    Failed(Error),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub used_bytes: u64,
    pub max_bytes: u64,
    /// Appended and not yet merged, held bytes included.
    pub backlog_bytes: u64,
    pub streams: usize,
    pub appended_records: u64,
    pub appended_bytes: u64,
    /// Those of the appended records that came through lanes, and the lanes that there are now.
    pub bypassed_records: u64,
    pub bypassed_bytes: u64,
    pub lanes: usize,
}

/// How a file will be once the records that are known of are merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Tally {
    pub len: u64,
    /// Of the last append, if that is known.
    pub date: Option<Date>,
    /// If not, the backing shows all there is.
    pub unmerged: bool,
}

pub struct Journal {
    pub losses: Losses,
    pub calendar: Arc<Calendar>,
    inner: Mutex<Inner>,
    room: Condvar,
    lanes_stirred: Condvar,
}

struct Inner {
    log: Log,
    lanes: Lanes,
    host: Host,
    /// By serial, which no other stream in any of the segments has.
    streams: BTreeMap<u64, Stream>,
    next_serial: u64,
    /// The stream that a new handle on each file gets.
    open: BTreeMap<FileKey, u64>,
    shut: bool,
    woken: BTreeSet<(FileKey, StreamId)>,
    waker: Box<dyn Fn() + Send>,
    appended: (u64, u64),
    calendar: Arc<Calendar>,
    /// Why spills have lately failed.
    spill_error: Option<Error>,
}

impl Journal {
    /// `waker` is called, under the journal's lock, when the protocol is due an `Event::Journal`.
    pub fn set_waker(&self, waker: impl Fn() + Send + 'static) {
        self.inner.lock().waker = Box::new(waker);
    }

    /// Takes a handle on the stream that this rank already has for a file, provided that the rank has
    /// missed nothing that `head` shows to be finished. `len` is the file's visible length.
    pub fn reopen(&self, key: FileKey, head: &Head, len: u64) -> Option<StreamId> {
        let mut inner = self.inner.lock();
        let stream = inner.open_stream(key, head.id).filter(|stream| stream.is_current(head))?;
        // Nothing forbids a change from outside while the file is closed and merged.
        if stream.handles == 0 && stream.places.is_empty() {
            stream.file_len = len;
        }
        Some(stream.take_handle())
    }

    pub fn append(&self, id: StreamId, append: &mut Append<'_>) -> Result<(), Refusal> {
        let mut inner = self.drained();
        if inner.shut {
            return Err(Refusal::Failed(Error::new(Errno::SHUTDOWN, "the mount is shutting down")));
        }
        if inner.stream(id).is_none_or(|stream| stream.condemned) {
            return Err(Refusal::Stale);
        }
        if append.bytes.is_empty() {
            return Ok(());
        }
        if !append.continues && inner.stream_and_log(id.serial).0.placement.refuses(append) {
            return Err(Refusal::Stretched);
        }
        if !matches!(append.more, More::No) {
            // Another thread's records must not come between the pieces in their shared draft.
            inner.revoke_sources(id, false, |source| source == append.source);
        }
        if inner.lanes.stalled {
            return Err(inner.shortage(id.serial));
        }
        let outcome = inner.append(id.serial, append);
        let stream = inner.stream_and_log(id.serial).0;
        stream.starved = outcome == Err(Refusal::Full);
        if outcome.is_ok() {
            stream.date = stream.date.max(Some(append.date));
            stream.placement.note(append);
            inner.appended.0 += u64::from(!append.continues);
            inner.appended.1 += append.bytes.len() as u64;
        }
        inner.wake_if_due(id);
        outcome
    }

    /// Like [`Journal::drained`], having found out whether the stream's latest call has returned, if that
    /// is from a chosen source.
    fn inquired(&self, id: StreamId, chosen: impl Fn(Source) -> bool) -> MutexGuard<'_, Inner> {
        let mut inner = self.drained();
        let calls =
            |stream: &&mut Stream| stream.open_call.as_ref().is_some_and(|it| chosen(it.source));
        if let Some(inquiry) = inner.stream(id).filter(calls).and_then(|stream| stream.inquiry()) {
            MutexGuard::unlocked(&mut inner, inquiry);
        }
        inner
    }

    /// Gives up on an append, and drops what came before it in the same record.
    pub fn abandon(&self, id: StreamId, append: &Append<'_>, error: &Error) {
        self.inner.lock().with(id, |stream, log| stream.abandon(log, append, error));
    }

    pub fn wait_for_room(&self, limit: Duration) {
        self.room.wait_for(&mut self.inner.lock(), limit);
    }

    /// A process has closed a descriptor: what it left unfinished becomes a record. Fails if its record
    /// had to be dropped.
    pub fn flush(&self, id: StreamId, source: Source, now: Stamp) -> Result<(), Error> {
        let mut inner = self.inquired(id, |other| other == source);
        let lagging = inner.revoke_sources(id, true, |other| other == source);
        let refused = inner.with(id, |stream, log| {
            if lagging.is_empty() && stream.drafts.contains_key(&source) {
                stream.seal_drafts(log, now, |other| other == source);
            }
            stream.refused.remove(&source)
        });
        refused.flatten().map_or(Ok(()), Err)
    }

    /// Makes records of all that is held for one handle, and says whether the stream has any to merge.
    pub fn seal_handle(&self, id: StreamId, handle: u64, now: Stamp) -> bool {
        let mut inner = self.inquired(id, |source| source.handle == handle);
        inner.seal_sources(id, now, |source| source.handle == handle);
        inner.stream(id).is_some_and(|stream| stream.pending() > 0)
    }

    /// Gives back a handle from [`Journal::reopen`] or `Command::Open`.
    pub fn close(&self, id: StreamId, handle: u64, now: Stamp) {
        let mut inner = self.drained();
        inner.with(id, |stream, log| {
            if stream.open_call.as_ref().is_some_and(|open| open.source.handle == handle) {
                stream.end_call(log);
            }
        });
        inner.seal_sources(id, now, |source| source.handle == handle);
        inner.with(id, |stream, _| {
            stream.refused.retain(|source, _| source.handle != handle);
            stream.buffered.remove(&handle);
            stream.handles = stream.handles.saturating_sub(1);
        });
    }

    /// What this rank alone knows of a file, if it appends to it. Also says whether, as of `head`, no
    /// other rank can have anything to add.
    pub fn tally(&self, key: FileKey, head: &Head) -> Option<(Tally, bool)> {
        let id = self.inner.lock().open_stream(key, head.id)?.info.id;
        let mut inner = self.inquired(id, |_| true);
        let stalled = inner.lanes.stalled;
        inner.with(id, |stream, log| {
            stream.end_call_if_returned(log);
            let unmerged = stream.end.saturating_sub(stream.merged);
            let tally = Tally {
                len: stream.file_len + unmerged,
                date: stream.date,
                unmerged: unmerged > 0,
            };
            (tally, stream.alone && stream.is_current(head) && !stalled)
        })
    }

    pub fn usage(&self) -> Usage {
        let inner = self.drained();
        Usage {
            used_bytes: inner.log.live_bytes,
            max_bytes: inner.log.geometry.capacity(),
            backlog_bytes: inner
                .streams
                .values()
                .map(|stream| stream.sealed() + stream.held_bytes)
                .sum::<u64>()
                + u64::from(inner.lanes.stalled),
            streams: inner.streams.len(),
            appended_records: inner.appended.0,
            appended_bytes: inner.appended.1,
            bypassed_records: inner.lanes.bypassed.0,
            bypassed_bytes: inner.lanes.bypassed.1,
            lanes: inner.lanes.count(),
        }
    }

    /// The files that it has streams for.
    pub fn files(&self) -> BTreeSet<FileKey> {
        self.inner.lock().streams.values().map(|stream| stream.info.key).collect()
    }

    /// Frees the segments that a burst left spare.
    pub fn trim(&self) {
        self.inner.lock().log.trim();
    }

    /// What a crash at this moment would leave.
    pub fn copy_segments(&self) -> Vec<(u32, Vec<u8>)> {
        self.inner.lock().log.segments().map(|(number, bytes)| (number, bytes.to_vec())).collect()
    }
}

impl Stream {
    /// Whether this rank has missed nothing that `head` shows to be finished.
    fn is_current(&self, head: &Head) -> bool {
        let finished = head.epoch.0.saturating_sub(u64::from(!head.is_finished()));
        self.current.is_some_and(|current| current.0 >= finished)
    }

    fn take_handle(&mut self) -> StreamId {
        self.handles += 1;
        self.opens += 1;
        self.info.id
    }
}

impl Inner {
    fn stream(&mut self, id: StreamId) -> Option<&mut Stream> {
        self.streams.get_mut(&id.serial).filter(|stream| stream.info.id == id)
    }

    fn open_stream(&mut self, key: FileKey, file: FileId) -> Option<&mut Stream> {
        let stream = self.streams.get_mut(self.open.get(&key)?)?;
        (stream.info.file == file && !stream.condemned).then_some(stream)
    }

    fn stream_and_log(&mut self, serial: u64) -> (&mut Stream, &mut Log) {
        (
            self.streams.get_mut(&serial).expect("the stream was found under this lock"),
            &mut self.log,
        )
    }

    /// Changes a stream, if it still exists, and wakes the protocol if that gives it work.
    fn with<T>(
        &mut self,
        id: StreamId,
        change: impl FnOnce(&mut Stream, &mut Log) -> T,
    ) -> Option<T> {
        self.stream(id)?;
        let (stream, log) = self.stream_and_log(id.serial);
        let spent = log.spent_spills.len();
        let outcome = change(stream, log);
        if log.spent_spills.len() > spent {
            (self.waker)();
        }
        self.wake_if_due(id);
        Some(outcome)
    }

    fn seal_sources(&mut self, id: StreamId, now: Stamp, chosen: impl Fn(Source) -> bool) {
        let lagging = self.revoke_sources(id, true, &chosen);
        let chosen = |source: Source| chosen(source) && !lagging.contains(&source);
        self.with(id, |stream, log| stream.seal_drafts(log, now, chosen));
    }

    fn wake_if_due(&mut self, id: StreamId) {
        let (stream, _) = self.stream_and_log(id.serial);
        if stream.wake_at.is_some_and(|bytes| stream.pending() >= bytes)
            || (stream.wake_on_close && stream.handles == 0)
        {
            (stream.wake_at, stream.wake_on_close) = (None, false);
            let key = stream.info.key;
            self.woken.insert((key, id));
            (self.waker)();
        }
    }
}
