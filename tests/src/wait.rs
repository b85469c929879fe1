//! Waiting for a condition, with a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything that should happen promptly may take. It only bounds a failure.
pub fn patience() -> Duration {
    let factor = std::env::var("PLAIT_TEST_PATIENCE")
        .map_or(1, |text| text.parse().expect("PLAIT_TEST_PATIENCE is a whole number"));
    Duration::from_secs(30) * factor
}

/// Polls `condition` until it holds, and panics when [`patience`] runs out.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_within(patience(), what, condition);
}

/// Polls `condition` until it holds, and panics after `limit`.
#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}
