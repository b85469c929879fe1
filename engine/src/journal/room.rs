//! Finds room in the log for a part, or else says what its writer should do.

use rustix::io::Errno;

use super::stream::Stream;
use super::{Inner, Refusal};
use crate::Error;

impl Inner {
    /// Sees to it that a part of a stream fits in the segment being filled.
    pub(super) fn make_room(&mut self, serial: u64, len: usize) -> Result<(), Refusal> {
        let fits = |inner: &mut Self| {
            let (stream, log) = inner.stream_and_log(serial);
            stream.room_needed(log, len) <= log.room()
        };
        if self.log.can_list_more() && fits(self) {
            return Ok(());
        }
        let turned = self.log.can_list_more() && (self.log.turn_over(false) || self.gather());
        let fitted = turned && fits(self);
        if !fitted || self.log.is_filling() {
            let waiting = self.streams.values().filter(|stream| !stream.places.is_empty());
            self.woken.extend(waiting.map(|stream| (stream.info.key, stream.info.id)));
            (self.waker)();
        }
        if fitted { Ok(()) } else { Err(self.shortage(serial)) }
    }

    /// What to tell a writer to a stream when there is no room.
    pub(super) fn shortage(&self, serial: u64) -> Refusal {
        // Two long calls that each wait for the other to return would wait for ever.
        let mergeable = |stream: &Stream| {
            (stream.info.id.serial != serial && !stream.starved) || !stream.places.is_empty()
        };
        if self
            .streams
            .values()
            .any(|stream| stream.pending() > 0 && stream.error.is_none() && mergeable(stream))
        {
            return Refusal::Full;
        }
        if self.longest_to_spill().is_some() {
            return self.spill_error.clone().map_or(Refusal::Full, Refusal::Failed);
        }
        let cause = self
            .streams
            .values()
            .filter(|stream| !stream.places.is_empty())
            .find_map(|stream| stream.error.clone())
            .or_else(|| self.log.storage_error.clone());
        let unfinished = || {
            Error::new(
                Errno::FBIG,
                "the journal is full of unfinished records; raise journal.max_size",
            )
        };
        Refusal::Failed(cause.unwrap_or_else(unfinished))
    }

    /// Frees a segment that only a few parts keep, such as held lines or those of a file that cannot be
    /// merged, by copying them to the reserved segment.
    fn gather(&mut self) -> bool {
        let Some(sparse) = self.log.sparsest().filter(|_| self.log.turn_over(true)) else {
            return false;
        };
        for stream in self.streams.values_mut() {
            stream.evacuate(&mut self.log, sparse);
        }
        true
    }
}
