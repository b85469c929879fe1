//! Runs the sides of a comparison in turn, and takes medians.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use plaitfs_tests::{Builder, Cluster};

use crate::table::{Table, Target};

pub const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Effort {
    pub rounds: usize,
    pub shrink: usize,
}

#[derive(Clone, Copy)]
pub struct Timing {
    /// Until the data is synced.
    pub total: Duration,
    /// What a writer spent writing, on average.
    pub blocked: Duration,
}

impl Timing {
    pub fn median(runs: &[Timing]) -> Timing {
        let of = |field: fn(&Timing) -> Duration| median(runs.iter().map(field).collect());
        Timing { total: of(|run| run.total), blocked: of(|run| run.blocked) }
    }
}

/// One way to do a job.
pub struct Side<'a> {
    name: &'a str,
    /// For the rate of plaitfs over this side's.
    target: Target,
    /// Does the job once, checks its output, and returns the time that counts.
    run: Box<dyn Fn() -> Duration + 'a>,
}

impl<'a> Side<'a> {
    pub fn new(name: &'a str, target: Target, run: impl Fn() -> Duration + 'a) -> Self {
        Side { name, target, run: Box::new(run) }
    }
}

impl Effort {
    pub fn size(self, full: usize) -> usize {
        full.div_ceil(self.shrink)
    }

    /// Each side's results. Each round starts with another side, so that none always inherits the
    /// same one's leftovers.
    pub fn interleave<S, T>(self, sides: &[S], mut run: impl FnMut(&S) -> T) -> Vec<Vec<T>> {
        let mut results: Vec<_> = sides.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds {
            for turn in 0..sides.len() {
                let side = (round + turn) % sides.len();
                results[side].push(run(&sides[side]));
            }
        }
        results
    }

    /// Each side's median, in seconds.
    pub fn medians(self, sides: &[Side]) -> Vec<f64> {
        let times = self.interleave(sides, |side| (side.run)());
        times.into_iter().map(|times| median(times).as_secs_f64()).collect()
    }

    /// Compares plaitfs, the first side, with the rest, at a job of `amount` units.
    pub fn compare(self, job: &str, amount: usize, unit: &str, sides: &[Side]) -> Table {
        let rate = |(side, seconds): (&Side<'_>, f64)| (side.target, amount as f64 / seconds);
        let rates = sides.iter().zip(self.medians(sides)).map(rate);
        let rows: Vec<_> =
            sides.iter().zip(rates).map(|(s, (t, rate))| (s.name, rate, t)).collect();
        Table::rates(job, &format!("{unit}/s"), &rows)
    }
}

pub fn median(times: Vec<Duration>) -> Duration {
    Duration::from_secs_f64(median_of(times.iter().map(Duration::as_secs_f64).collect()))
}

pub fn median_of(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    (figures[(figures.len() - 1) / 2] + figures[figures.len() / 2]) / 2.0
}

pub fn timed(job: impl FnOnce()) -> Duration {
    let start = Instant::now();
    job();
    start.elapsed()
}

/// Removes most of what is below a directory, many entries at a time. Where the disk discards each freed
/// block at once, doing that one by one takes longer than the measurement.
pub fn clear(dir: &Path) {
    let script = r#"for kind in f d; do
        find "$0" -mindepth 1 -type $kind '(' -type f -o -empty ')' -print0 | xargs -0r -P 16 -n 200 rm -d
    done"#;
    assert!(Command::new("sh").args(["-ec", script]).arg(dir).status().unwrap().success());
}

/// Ranks with default settings, on the local disk that the peers use too.
pub fn ranks(count: usize) -> Builder {
    Cluster::of(count).local_backing().lifetime(HOUR)
}

/// A file name that no earlier run has used.
pub fn fresh_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("bench-{}-{}.bin", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}
