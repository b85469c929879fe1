//! Keeps an edit from moving writes that named an offset.
//!
//! Such a write is taken for an append if its offset is the end of the file. Writes to places that do not
//! overlap then land where they said, unless an edit *stretches* the file first. So before an edit does
//! that, every member stops taking them, and those that it has taken are merged.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Append, Journal};
use crate::{Stamp, StreamId};

const REMEMBERED_EDITS: usize = 64;

#[derive(Default)]
pub struct Placement {
    stretches: u64,
    /// Such a write has come since `end` was set.
    dirty: bool,
    /// The position that is past all the others.
    end: u64,
    /// When the latest edits were announced, and the offsets that they change.
    edits: VecDeque<(Stamp, Range<u64>)>,
}

impl Placement {
    pub fn refuses(&self, append: &Append<'_>) -> bool {
        append.stretches.is_some_and(|known| known != self.stretches)
    }

    pub fn note(&mut self, append: &Append<'_>) {
        self.dirty |= append.stretches.is_some();
    }
}

impl Journal {
    /// Counts the edits that have been about to stretch a stream's file. An append that names an older
    /// count is refused.
    pub fn stretches(&self, id: StreamId) -> u64 {
        self.inner.lock().stream(id).map_or(0, |stream| stream.placement.stretches)
    }

    pub(crate) fn note_edit(&self, id: StreamId, now: Stamp, span: Range<u64>) {
        self.inner.lock().with(id, |stream, _| {
            let edits = &mut stream.placement.edits;
            edits.push_back((now, span));
            // The oldest entry comes to stand for all before it.
            if edits.len() > REMEMBERED_EDITS {
                let (_, oldest) = edits.pop_front().expect("there are many");
                let next = &mut edits[0].1;
                *next = next.start.min(oldest.start)..next.end.max(oldest.end);
            }
        });
    }

    /// Whether an edit may have changed some of these offsets of a stream's file, since a time.
    pub fn was_edited(&self, id: StreamId, since: Stamp, span: Range<u64>) -> bool {
        let mut inner = self.inner.lock();
        let mut edits = inner.stream(id).into_iter().flat_map(|stream| &stream.placement.edits);
        edits.any(|(at, edit)| *at >= since && edit.start < span.end && span.start < edit.end)
    }

    /// Counts another stretch, and says whether it must wait for records after `mark` to be merged.
    pub(crate) fn stretch(&self, id: StreamId, mark: u64, now: Stamp) -> bool {
        let waits = self.inquired(id, |_| true).with(id, |stream, log| {
            stream.placement.stretches += 1;
            if stream.placement.dirty {
                stream.seal_drafts(log, now, |_| true);
                stream.placement.end = stream.end;
                stream.placement.dirty = stream.open_call.is_some();
            }
            stream.placement.dirty || stream.placement.end > mark
        });
        waits == Some(true)
    }
}
