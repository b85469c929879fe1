//! The skew between a peer's clock and ours, and bounds that are certain to contain it.
//!
//! A reply was stamped after its request left and before it arrived, which bounds the skew on both
//! sides. Intersecting the bounds of many calls keeps the best of each direction.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Stamp;

/// Bounds widen by one part in this many of the time that passes: 100 ppm, twice a common crystal's error.
const DRIFT: i64 = 10_000;

/// A peer's clock minus ours, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skew(pub i64);

impl Skew {
    pub fn to_ours(self, theirs: Stamp) -> Stamp {
        theirs.shifted(self.0.saturating_neg())
    }

    pub fn to_theirs(self, ours: Stamp) -> Stamp {
        ours.shifted(self.0)
    }
}

/// A skew lies between `low` and `high`, as of `at`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimate {
    low: i64,
    high: i64,
    at: Stamp,
}

impl Estimate {
    /// From a request that left at `sent`, whose reply was stamped `theirs` and came at `received`.
    pub fn measure(sent: Stamp, theirs: Stamp, received: Stamp) -> Self {
        Self {
            low: theirs.0.saturating_sub(received.0),
            high: theirs.0.saturating_sub(sent.0),
            at: sent,
        }
        .aged(received)
    }

    /// The skew of a third clock, which the peer measured as `next` some time after `asked`.
    pub fn then(self, next: Self, asked: Stamp) -> Self {
        let next = Self { at: asked, ..next }.aged(self.at);
        Self {
            low: self.low.saturating_add(next.low),
            high: self.high.saturating_add(next.high),
            at: self.at,
        }
    }

    /// The best guess.
    pub fn skew(self) -> Skew {
        Skew(self.low.midpoint(self.high))
    }

    pub fn aged(self, now: Stamp) -> Self {
        let drift = now.since(self.at).as_nanos() as i64 / DRIFT;
        Self { low: self.low.saturating_sub(drift), high: self.high.saturating_add(drift), at: now }
    }

    /// Bounds that do not meet mean that a clock has jumped, as a paused virtual machine's does.
    pub fn refined(self, sample: Self) -> Self {
        let old = self.aged(sample.at);
        let both =
            Self { low: old.low.max(sample.low), high: old.high.min(sample.high), at: sample.at };
        if both.low <= both.high { both } else { sample }
    }

    pub fn error(self) -> Duration {
        Duration::from_nanos(self.high.abs_diff(self.low).div_ceil(2))
    }

    /// The most that the error can grow to in this time.
    pub fn error_after(self, span: Duration) -> Duration {
        self.aged(self.at + span).error()
    }

    /// The least, and the greatest, that the peer's clock can have read when ours read `ours`.
    pub fn to_theirs(self, ours: Stamp) -> (Stamp, Stamp) {
        (ours.shifted(self.low), ours.shifted(self.high))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOURS: i64 = 5 * 3600 * 1_000_000_000;

    fn call(sent: i64, there: i64, back: i64, skew: i64) -> Estimate {
        Estimate::measure(Stamp(sent), Stamp(sent + there + skew), Stamp(sent + there + back))
    }

    #[test]
    fn two_lopsided_calls_give_a_tight_skew() {
        let estimate = call(0, 10, 5_000, HOURS).refined(call(6_000, 3_000, 10, HOURS));
        assert_eq!(estimate.error(), Duration::from_nanos(10));
        assert_eq!(estimate.skew().to_ours(Stamp(HOURS + 77)), Stamp(77));
    }

    #[test]
    fn a_jump_of_the_peers_clock_discards_older_calls() {
        let estimate = call(0, 1, 1, 0).refined(call(100, 50, 50, HOURS));
        assert_eq!(estimate.skew().to_ours(Stamp(HOURS)), Stamp(0));
        assert_eq!(estimate.error(), Duration::from_nanos(50));
    }

    #[test]
    fn errors_add_up_along_relays() {
        let estimate = call(0, 10, 10, HOURS).then(call(0, 30, 30, -2 * HOURS), Stamp(0));
        assert_eq!((estimate.skew(), estimate.error()), (Skew(-HOURS), Duration::from_nanos(40)));
    }

    #[test]
    fn the_error_grows_by_100_ppm() {
        assert_eq!(call(0, 0, 0, 0).aged(Stamp(1_000_000_000)).error(), Duration::from_micros(100));
    }
}
