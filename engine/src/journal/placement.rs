//! Keeps an edit from moving writes that named an offset.
//!
//! Such a write is taken for an append if its offset is the end of the file. Writes to places that do not
//! overlap then land where they said, unless an edit *stretches* the file first. So before an edit does
//! that, every member stops taking them, and those that it has taken are merged.

use super::{Append, Journal};
use crate::{Stamp, StreamId};

#[derive(Default)]
pub struct Placement {
    stretches: u64,
    /// Such a write has come since `end` was set.
    dirty: bool,
    /// The position that is past all the others.
    end: u64,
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

    /// Counts another, and says whether it must wait for records after `mark` to be merged.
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
