//! How quick this rank's own view of the backing is, and so whether another's is worse.
//!
//! A backing that is slow for everyone makes nobody sick: a rank measures its own pace before it passes
//! one over.

use std::time::Duration;

use crate::Stamp;

/// Another rank's operation is stuck if it has taken this many times as long as one of ours.
const LAG: u32 = 8;
/// How many deadlines a large operation of ours speaks for, and the most that it can excuse.
const BULK_DEADLINES: u32 = 15;

pub struct Pace {
    deadline: Duration,
    /// How long a small synced write takes here, and when that was found.
    measured: Option<(Duration, Stamp)>,
    /// When the write that is under way began, and the pace before it.
    measuring: Option<(Stamp, Duration)>,
}

impl Pace {
    pub fn new(deadline: Duration) -> Self {
        Self { deadline, measured: None, measuring: None }
    }

    fn within(&self, age: Duration, now: Stamp) -> Option<Duration> {
        self.measured.filter(|(_, at)| now.since(*at) < age).map(|(pace, _)| pace)
    }

    /// Says whether a measurement is due, and so has begun.
    pub fn begin(&mut self, now: Stamp) -> bool {
        let due = self.measuring.is_none() && self.within(self.deadline / 4, now).is_none();
        if due {
            self.measuring = Some((now, self.within(self.deadline * 2, now).unwrap_or_default()));
        }
        due
    }

    /// One lucky write does not make up for a slow backing.
    pub fn end(&mut self, now: Stamp) {
        let taken = |(since, earlier): (_, Duration)| (now.since(since).max(earlier / 2), now);
        self.measured = self.measuring.take().map(taken);
    }

    /// Whether this rank would do better than one with an operation that is so far `overdue`. `large` is
    /// how long its own last large operation took, and when.
    pub fn outpaces(
        &self,
        overdue: Duration,
        large: Option<(Duration, Stamp)>,
        now: Stamp,
    ) -> bool {
        let running = self.measuring.map_or(Duration::ZERO, |(since, _)| now.since(since));
        let most = self.deadline * BULK_DEADLINES;
        let large = large.filter(|(_, at)| now.since(*at) < most);
        self.within(self.deadline * 2, now).is_some_and(|pace| overdue > pace.max(running) * LAG)
            && large.is_none_or(|(took, _)| overdue > most.min(took * 4))
    }
}
