//! Runs real ranks and journals from a seed, in virtual time, over a faulty network and backing.
//!
//! `PLAIT_SIM_SEEDS` sets how many seeds are run, and `PLAIT_SIM_FIRST` the first of them.
//! `PLAIT_SIM_SEED` replays one, and prints its history.

mod audit;
mod client;
mod collective;
mod daemon;
mod decisions;
mod faults;
mod ledger;
mod run;
mod scale;
mod scenario;
mod server;
mod sharing;
mod sickness;
mod stories;
mod syncs;
mod traps;
mod unsynced;
mod user;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs_engine::protocol::Incident;

use crate::client::Cache;
use crate::run::{Summary, run, run_story};
use crate::scenario::Scenario;
use crate::world::MILLI;

const DEFAULT_SEEDS: u64 = 2000;
const MAX_REPORTED: usize = 20;

/// With every [`Incident`], what the seeds must come upon. Otherwise they pass for want of trouble.
const RARE_PATHS: [&str; 13] = [
    "several rounds land in one epoch",
    "a failed copy lands",
    "an unstaged append is undone",
    "another rank finishes an unstaged append",
    "a record outgrows the journal",
    "a size counts unmerged records",
    "a file at rest is overwritten directly",
    "a crash loses a name",
    "a direct edit races with the first append",
    "a sync reports records that were set aside",
    "a truncation overtakes an unfinished epoch",
    "a write comes in pieces",
    "a dead rank's record is set aside",
];

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

/// Fails with the promise that a seed breaks.
fn attempt(seed: u64, adjust: impl FnOnce(&mut Scenario)) -> Result<Summary, String> {
    catch_unwind(AssertUnwindSafe(|| run(seed, adjust))).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}

#[test]
fn every_seed_keeps_the_promises() {
    if let Some(seed) = setting("PLAIT_SIM_SEED") {
        run(seed, |scenario| scenario.trace = true);
        return;
    }
    let first = setting("PLAIT_SIM_FIRST").unwrap_or(0);
    let end = first + setting("PLAIT_SIM_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let (next, failures) = (AtomicU64::new(first), Mutex::new(Vec::new()));
    let reached = Mutex::new(BTreeSet::new());
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|seed| *seed < end && failures.lock().len() < MAX_REPORTED) {
            if let Err(promise) =
                attempt(seed, |_| ()).map(|run| reached.lock().extend(run.reached))
            {
                let climate = Scenario::draw(&mut fastrand::Rng::with_seed(seed)).climate;
                let failure = format!("PLAIT_SIM_SEED={seed} ({climate:?}): {promise:.300}");
                // With `--nocapture`, a long run reports as it goes.
                eprintln!("{failure}");
                failures.lock().push(failure);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    for path in Incident::ALL.map(Incident::name).into_iter().chain(RARE_PATHS) {
        assert!(
            end - first < DEFAULT_SEEDS || reached.lock().contains(path),
            "never reached: {path}"
        );
    }
}

#[test]
fn a_seed_replays_identically() {
    let digests = || (0..20).map(|seed| run(seed, |_| ())).collect::<Vec<_>>();
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}

/// Asserts that one of the default seeds, which all pass otherwise, breaks a promise in these words.
fn assert_caught(words: &[&str], adjust: impl Fn(&mut Scenario)) {
    let mut broken = (0..DEFAULT_SEEDS).filter_map(|seed| attempt(seed, &adjust).err());
    assert!(broken.any(|promise| words.iter().any(|words| promise.contains(words))));
}

#[test]
fn writing_through_the_page_cache_is_caught() {
    assert_caught(&["bytes moved"], |scenario| scenario.through = Some(Cache::Pages));
}

#[test]
fn taking_sizes_from_the_attribute_cache_is_caught() {
    assert_caught(&["bytes moved"], |scenario| scenario.through = Some(Cache::Sizes));
}

#[test]
fn a_round_that_takes_many_deadlines_to_write_is_not_taken_over() {
    let slow_backing = |scenario: &mut Scenario| {
        scenario.calm();
        (scenario.nodes, scenario.settings.tree) = (2, Default::default());
        (scenario.disk_latency, scenario.settings.deadline) =
            (40 * MILLI, Duration::from_millis(20));
    };
    assert_eq!(run_story(0, slow_backing, sharing::long_round).0, [120_003; 2]);
}
