//! Dates appends as the backing would have dated a write, so that `make` can compare the two.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::StatxTimestamp;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::Stamp;

const SECOND: i64 = 1_000_000_000;

/// A file's time: nanoseconds since 1970, on the backing's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Date(pub i64);

impl Date {
    /// The seconds, and the nanoseconds after them.
    pub fn split(self) -> (i64, u32) {
        (self.0.div_euclid(SECOND), self.0.rem_euclid(SECOND) as u32)
    }
}

impl From<StatxTimestamp> for Date {
    fn from(time: StatxTimestamp) -> Self {
        Self(time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec.into()))
    }
}

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND + time.tv_nsec
}

#[derive(Default)]
pub struct Calendar {
    /// What to add to this node's wall clock.
    offset: AtomicI64,
    /// The backing keeps no fractions, as Lustre.
    whole_seconds: AtomicBool,
    /// The latest time that a file was seen to have. Kernels give some changes a finer time than the rest.
    floor: AtomicI64,
}

impl Calendar {
    /// For an append that is being made now. A later write to any file gets no earlier time.
    #[inline]
    pub fn now(&self) -> Date {
        self.convert(read(ClockId::RealtimeCoarse))
    }

    /// For one that was made at `stamp`.
    pub fn date(&self, stamp: Stamp) -> Date {
        self.convert(read(ClockId::RealtimeCoarse).min(stamp.shifted(Stamp::wall_offset()).0))
    }

    fn convert(&self, wall: i64) -> Date {
        let date = wall.saturating_add(self.offset.load(Relaxed)).max(self.floor.load(Relaxed));
        Date(if self.whole_seconds.load(Relaxed) { date - date.rem_euclid(SECOND) } else { date })
    }

    /// No later append is dated before a file's time, unless that is in the future.
    pub fn note(&self, Date(time): Date) {
        let now = || read(ClockId::Realtime).saturating_add(self.offset.load(Relaxed));
        if time > self.floor.load(Relaxed) && time <= now() {
            self.floor.fetch_max(time, Relaxed);
        }
    }

    /// Learns the backing's clock from `touch`, which sets a file's time to the present and gives that.
    pub fn calibrate<E>(
        &self,
        touch: impl FnOnce() -> Result<SystemTime, E>,
    ) -> Result<SystemTime, E> {
        let before = read(ClockId::RealtimeCoarse);
        let time = touch()?;
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        self.set(before, Date(nanos.min(1 << 62) as i64), read(ClockId::Realtime));
        Ok(time)
    }

    /// Keeps the offset unless the reading rules it out, and then moves it no further than it must.
    fn set(&self, before: i64, Date(time): Date, after: i64) {
        let whole_seconds = time % SECOND == 0;
        let latest = time + if whole_seconds { SECOND } else { 0 };
        let offset = self.offset.load(Relaxed).min(latest - before).max(time - after);
        self.whole_seconds.store(whole_seconds, Relaxed);
        self.offset.store(offset, Relaxed);
        self.floor.fetch_min(after + offset, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_offset_is_the_least_that_explains_the_backings_time() {
        for (time, date) in [(5_005, 7_000), (9_010, 11_000), (1_000, 3_000)] {
            let calendar = Calendar::default();
            calendar.set(5_000, Date(time), 5_010);
            assert_eq!(calendar.convert(7_000), Date(date));
        }
    }

    #[test]
    fn a_backing_of_whole_seconds_gets_them() {
        let calendar = Calendar::default();
        calendar.set(5 * SECOND + 800, Date(5 * SECOND), 5 * SECOND + 900);
        assert_eq!(calendar.convert(7 * SECOND + 10), Date(7 * SECOND));
    }

    #[test]
    fn an_append_is_no_older_than_a_file_that_was_seen_unless_that_is_in_the_future() {
        let (calendar, fine) = (Calendar::default(), Date(read(ClockId::Realtime)));
        calendar.note(fine);
        calendar.note(Date(fine.0 + 3600 * SECOND));
        assert_eq!(calendar.convert(0), fine);
    }
}
