//! The protocol's side of the journal. Long jobs let go of the lock often, so writers do not wait.

use std::ops::Range;

use rustix::io::Errno;

use super::stream::Stream;
use super::{Host, Journal, RecordInfo, StreamInfo};
use crate::{Date, Epoch, Error, FileId, FileKey, RankId, Result, Stamp, StreamId};

const ENTRIES_PER_LOCK: usize = 2048;
const BYTES_PER_LOCK: u64 = 256 << 10;

/// How a stream stands.
#[derive(Clone, Debug)]
pub(crate) struct Backlog {
    /// Bytes that can be merged now, and those plus the ones of a call that has yet to return.
    pub sealed: u64,
    pub pending: u64,
    pub end: u64,
    pub merged: u64,
    /// Of the newest record, and of the last append.
    pub stamp: Stamp,
    pub date: Option<Date>,
    pub in_use: bool,
    pub opens: u64,
    /// The journal needs room, or is being shut.
    pub pressed: bool,
}

/// A run of a stream's records that lie end to end.
#[derive(Default)]
pub(crate) struct Run {
    pub from: u64,
    pub len: u64,
    /// The stamp of the first record that a limit left out.
    pub more: Option<Stamp>,
}

impl Journal {
    pub(crate) fn host(&self) -> Host {
        self.inner.lock().host.clone()
    }

    /// Starts a stream, with one handle. New handles get it once it is [`Journal::publish`]ed.
    pub(crate) fn start_stream(
        &self,
        rank: RankId,
        key: FileKey,
        file: FileId,
        path: &[u8],
    ) -> StreamInfo {
        let mut inner = self.inner.lock();
        let id = StreamId { rank, serial: inner.next_serial };
        inner.next_serial += 1;
        let info = StreamInfo { id, key, file, path: path.to_vec(), host: inner.host.clone() };
        let mut stream = Stream::new(info.clone());
        stream.take_handle();
        inner.streams.insert(id.serial, stream);
        info
    }

    pub(crate) fn publish(&self, key: FileKey, id: StreamId) {
        self.inner.lock().open.insert(key, id.serial);
    }

    /// Takes a handle on the stream that this rank has for a file, however far behind it is.
    pub(crate) fn rejoin(&self, key: FileKey, file: FileId) -> Option<StreamId> {
        self.inner.lock().open_stream(key, file).map(Stream::take_handle)
    }

    pub(crate) fn streams(&self) -> Vec<StreamInfo> {
        self.inner.lock().streams.values().map(|stream| stream.info.clone()).collect()
    }

    pub(crate) fn path_of(&self, key: FileKey) -> Option<Vec<u8>> {
        let inner = self.inner.lock();
        Some(inner.streams.values().rfind(|stream| stream.info.key == key)?.info.path.clone())
    }

    pub(crate) fn take_woken(&self) -> impl Iterator<Item = (FileKey, StreamId)> + use<> {
        std::mem::take(&mut self.inner.lock().woken).into_iter()
    }

    pub(crate) fn backlog(&self, id: StreamId) -> Option<Backlog> {
        let mut inner = self.inquired(id, |_| true);
        let (shut, stalled) = (inner.shut, inner.lanes.stalled);
        let pressed = shut || inner.log.is_filling() || inner.log.storage_error.is_some();
        inner.with(id, |stream, log| {
            stream.end_call_if_returned(log);
            let (merged, opens) = (stream.merged, stream.opens);
            // While a lane may have records that the log has no room for, no sync must succeed.
            let lagging = stalled && stream.slots > 0;
            Backlog {
                sealed: stream.sealed() + u64::from(lagging),
                pending: stream.pending() + u64::from(lagging),
                end: if lagging { u64::MAX } else { stream.end },
                merged,
                stamp: stream.last_stamp,
                date: stream.date,
                in_use: stream.handles > 0 && !shut,
                opens,
                pressed,
            }
        })
    }

    /// Whether a merge can take nothing more from before a position.
    pub(crate) fn has_merged(&self, id: StreamId, end: u64) -> bool {
        self.backlog(id).is_none_or(|it| it.sealed == 0 || it.merged >= end)
    }

    /// An end that was taken while lanes lagged is unknown until they have caught up.
    pub(crate) fn settle_end(&self, id: StreamId, end: u64) -> u64 {
        self.backlog(id).map_or(end, |it| it.end.min(end))
    }

    /// Asks for one wake-up: when so many bytes are pending, or, if `on_close`, when no handle is left.
    pub(crate) fn watch(&self, id: StreamId, pending: u64, on_close: bool) {
        self.inner.lock().with(id, |stream, _| {
            (stream.wake_at, stream.wake_on_close) = (Some(pending), on_close)
        });
    }

    pub(crate) fn note_late(&self, id: StreamId) {
        self.inner.lock().with(id, |stream, _| stream.times_late += 1);
    }

    /// Rises whenever records of the stream may join their file after newer ones.
    pub fn times_late(&self, id: StreamId) -> u64 {
        self.inner.lock().with(id, |stream, _| stream.times_late).unwrap_or(0)
    }

    pub(crate) fn set_error(&self, id: StreamId, error: Option<Error>) {
        self.inner.lock().with(id, |stream, _| stream.error = error);
        self.room.notify_all();
    }

    /// The position after the records stamped up to `until`. With `seal_held`, drafts count too.
    pub(crate) fn cut(
        &self,
        id: StreamId,
        mark: u64,
        until: Stamp,
        seal_held: bool,
    ) -> Option<u64> {
        self.inquired(id, |_| true).with(id, |stream, log| {
            stream.end_call_if_returned(log);
            stream.seal_recovered(log, mark);
            if seal_held {
                stream.seal_drafts(log, until, |_| true);
            }
            stream.position_at(log, until)
        })
    }

    /// Describes the records in `span` to `each`, as far as the limits allow and damage left no gap.
    pub(crate) fn describe(
        &self,
        id: StreamId,
        span: Range<u64>,
        (max_records, max_bytes): (u64, u64),
        mut each: impl FnMut(RecordInfo),
    ) -> Run {
        let (mut run, mut count) = (Run { from: span.start, ..Run::default() }, 0);
        loop {
            let paused = self.inner.lock().with(id, |stream, log| {
                for (position, record) in stream.records(log, run.from + run.len) {
                    if position >= span.end {
                        break;
                    }
                    if count == 0 {
                        run.from = position;
                    }
                    if position != run.from + run.len
                        || count >= max_records
                        || run.len >= max_bytes
                    {
                        run.more = Some(record.stamp);
                        break;
                    }
                    each(record);
                    (run.len, count) = (run.len + record.len, count + 1);
                    if count.is_multiple_of(ENTRIES_PER_LOCK as u64) {
                        return true;
                    }
                }
                false
            });
            if paused != Some(true) {
                return run;
            }
        }
    }

    pub(crate) fn spans(&self, id: StreamId, from: u64, to: u64) -> Vec<Range<u64>> {
        self.inner.lock().with(id, |stream, log| stream.spans(log, from, to)).unwrap_or_default()
    }

    pub(crate) fn read(&self, id: StreamId, from: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let (before, at) = (bytes.len(), from.saturating_add(bytes.len() as u64));
            let to = at.saturating_add(BYTES_PER_LOCK.min((len - before) as u64));
            self.inner.lock().with(id, |stream, log| stream.read(log, at, to, &mut bytes));
            if bytes.len() == before {
                return Err(Error::new(Errno::AGAIN, "the records were merged meanwhile"));
            }
        }
        Ok(bytes)
    }

    /// An epoch has finished with the stream merged up to `mark`, and the file `file_len` long. Unless the
    /// rank has missed a truncation, `current` has its number, and whether the file has no other stream.
    pub(crate) fn advance(
        &self,
        id: StreamId,
        mark: u64,
        file_len: u64,
        current: Option<(Epoch, bool)>,
    ) {
        self.inner.lock().with(id, |stream, log| {
            stream.seal_recovered(log, mark);
            (stream.merged, stream.file_len) = (stream.merged.max(mark), file_len);
            stream.current = current.map(|(epoch, _)| epoch);
            stream.alone = current.is_some_and(|(_, alone)| alone);
        });
        self.release(id, mark);
    }

    /// Frees the records before `to`.
    pub(crate) fn release(&self, id: StreamId, to: u64) {
        let release_some = || {
            let mut inner = self.inner.lock();
            if let Some(end) = inner.stream(id).filter(|it| it.slots > 0).map(|it| it.end) {
                inner.lanes.note_end(id.serial, end);
            }
            inner.with(id, |stream, log| stream.release(log, to, ENTRIES_PER_LOCK))
        };
        while release_some() == Some(false) {}
        self.room.notify_all();
    }

    /// Closes a stream to writers, and makes records of what it holds.
    pub(crate) fn condemn(&self, id: StreamId, now: Stamp) {
        let mut inner = self.drained();
        inner.revoke_sources(id, true, |_| true);
        inner.with(id, |stream, log| {
            stream.end_call(log);
            stream.seal_recovered(log, 0);
            stream.seal_drafts(log, now, |_| true);
            (stream.condemned, stream.handles) = (true, 0);
        });
    }

    /// Forgets a stream, unless it has records or a handle. Says whether it is gone.
    pub(crate) fn retire(&self, id: StreamId) -> bool {
        let mut inner = self.inner.lock();
        let shut = inner.shut;
        let Some(stream) = inner.stream(id) else { return true };
        if !stream.is_empty() || (stream.handles > 0 && !shut) {
            return false;
        }
        let key = stream.info.key;
        inner.streams.remove(&id.serial);
        if inner.open.get(&key) == Some(&id.serial) {
            inner.open.remove(&key);
        }
        true
    }

    /// Refuses all further appends, and makes records of all that is held.
    pub(crate) fn shut(&self, now: Stamp) {
        let inner = &mut *self.inner.lock();
        inner.shut = true;
        inner.close_all_lanes();
        for id in inner.streams.values().map(|stream| stream.info.id).collect::<Vec<_>>() {
            let lagging = inner.revoke_sources(id, true, |_| true);
            let (stream, log) = inner.stream_and_log(id.serial);
            stream.end_call(log);
            stream.seal_drafts(log, now, |source| !lagging.contains(&source));
        }
        self.lanes_stirred.notify_all();
        self.room.notify_all();
    }
}
