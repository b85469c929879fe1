//! Held bytes, as the process that wrote them and its descendants see them.

use super::stream::Draft;
use super::{Journal, Source};
use crate::{FileKey, Stamp, StreamId};

/// No buffered writer flushes less than this because its buffer is full.
const SHORT: u64 = 1024;

impl Journal {
    /// The short fragments that other processes have left on the handle of a source that has none, each
    /// with its process id.
    pub fn fragments(&self, id: StreamId, source: Source) -> Vec<(Source, u32)> {
        let mut inner = self.drained();
        let Some(stream) = inner.stream(id).filter(|it| !it.drafts.contains_key(&source)) else {
            return Vec::new();
        };
        let handle = Source { process: 0, ..source }..=Source { process: u64::MAX, ..source };
        let is_short = |(_, draft): &(_, &Draft)| draft.call_len < SHORT && !draft.may_spill;
        stream.drafts.range(handle).filter(is_short).map(|(of, draft)| (*of, draft.pid)).collect()
    }

    /// Lets a source go on with another's fragment. Call it between two of the file's `write` calls.
    pub fn hand_over(&self, id: StreamId, from: Source, to: Source) {
        let mut inner = self.drained();
        let moved = inner.with(id, |stream, log| {
            stream.end_call(log);
            let draft =
                (!stream.drafts.contains_key(&to)).then(|| stream.drafts.remove(&from))??;
            Some(stream.drafts.entry(to).or_insert(draft).number)
        });
        if let Some(Some(number)) = moved {
            inner.lanes.note_draft(id.serial, from, 0);
            inner.lanes.note_draft(id.serial, to, number);
        }
    }

    /// The sources that hold bytes of a file for a process, with how many: those of a partial line, or with
    /// `all` of any record. Its id is asked for only if anything is held, and with the journal unlocked.
    fn held_by(
        &self,
        key: FileKey,
        all: bool,
        pid: impl FnOnce() -> u32,
    ) -> Vec<(StreamId, Source, u64)> {
        let inner = self.drained();
        let stream = inner.open.get(&key).and_then(|serial| inner.streams.get(serial));
        let Some(id) = stream.filter(|it| it.held_bytes > 0).map(|it| it.info.id) else {
            return Vec::new();
        };
        drop(inner);
        let (pid, mut inner) = (pid(), self.inner.lock());
        let drafts = inner.stream(id).into_iter().flat_map(|stream| &stream.drafts);
        let own = drafts.filter(|(_, draft)| draft.pid == pid && (all || !draft.may_spill));
        own.map(|(source, draft)| (id, *source, draft.len)).collect()
    }

    /// How many bytes a process has in partial lines of a file.
    pub fn held_len(&self, key: FileKey, pid: impl FnOnce() -> u32) -> u64 {
        self.held_by(key, false, pid).iter().map(|(.., len)| len).sum()
    }

    /// Makes records of them, or of `all` that it holds.
    pub fn seal_process(&self, key: FileKey, all: bool, pid: impl FnOnce() -> u32) {
        self.held_by(key, all, pid).into_iter().for_each(|(id, of, _)| self.seal_source(id, of));
    }

    pub fn seal_source(&self, id: StreamId, source: Source) {
        let chosen = |other| other == source;
        self.date_held(id, chosen);
        self.inquired(id, chosen).seal_sources(id, Stamp::now(), chosen);
    }

    /// Call it before the chosen sources' bytes are sealed. Whoever has read the file meanwhile has not seen them.
    pub fn date_held(&self, id: StreamId, chosen: impl Fn(Source) -> bool) {
        let mut inner = self.drained();
        // What only waits for its call to return is as good as seen.
        let is_held = |(of, draft): (&Source, &Draft)| chosen(*of) && draft.len > draft.ready.1;
        if let Some(stream) = inner.stream(id).filter(|it| it.drafts.iter().any(is_held)) {
            stream.date = stream.date.max(Some(self.calendar.now()));
        }
    }
}
