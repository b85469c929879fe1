//! Runs real ranks and journals from a seed, in virtual time, over a faulty network and backing.
//!
//! `PLAIT_SIM_SEEDS` sets how many seeds are run, and `PLAIT_SIM_FIRST` the first of them.
//! `PLAIT_SIM_SEED` replays one, and prints its history.

mod audit;
mod client;
mod daemon;
mod deleted_index;
mod faults;
mod ledger;
mod run;
mod scale;
mod scenario;
mod server;
mod sharing;
mod user;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs_engine::protocol::Tree;
use plaitfs_engine::protocol::planted::{Bug, plant};

use crate::client::Cache;
use crate::run::{run, run_story};
use crate::scenario::{Climate, Scenario};
use crate::world::MILLI;

const DEFAULT_SEEDS: u64 = 2000;
const MAX_REPORTED: usize = 20;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

/// The promise that a seed breaks, if any.
fn broken_promise(seed: u64, adjust: impl FnOnce(&mut Scenario)) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(|| run(seed, adjust))).err()?;
    let text = panic.downcast_ref::<String>().map(String::as_str);
    Some(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned())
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
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|seed| *seed < end && failures.lock().len() < MAX_REPORTED) {
            if let Some(promise) = broken_promise(seed, |_| ()) {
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
}

#[track_caller]
fn assert_kept(seeds: &[u64]) {
    for seed in seeds {
        assert_eq!(broken_promise(*seed, |_| ()), None, "seed {seed}");
    }
}

#[test]
fn a_deposed_owners_slow_write_to_its_stage_log_spoils_no_later_epoch() {
    assert_kept(&[6706, 6857, 52798]);
}

#[test]
fn a_task_that_was_suspended_while_its_round_landed_learns_of_it() {
    assert_kept(&[16147, 37153, 46353, 52173]);
}

#[test]
fn a_late_removal_spares_the_file_that_has_moved_to_the_same_inode_number() {
    assert_kept(&[76386]);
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
    let mut broken = (0..DEFAULT_SEEDS).filter_map(|seed| broken_promise(seed, &adjust));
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

fn assert_bug_caught(bug: Bug, words: &[&str]) {
    plant(Some(bug));
    assert_caught(words, |_| ());
    plant(None);
}

#[test]
fn truncating_under_a_suspended_writer_is_caught() {
    assert_bug_caught(Bug::TruncateUnderWriter, &["bytes moved", "no whole record"]);
}

#[test]
fn trusting_a_failed_aggregator_is_caught() {
    assert_bug_caught(Bug::TrustAggregators, &["no whole record"]);
}

#[test]
fn forgetting_a_missed_truncation_is_caught() {
    assert_bug_caught(Bug::ForgetTruncation, &["outlived a truncation"]);
}

#[test]
fn replaying_a_journal_from_its_start_is_caught() {
    assert_bug_caught(Bug::ForgetMark, &["merged twice"]);
}

#[test]
fn leaving_out_the_ranks_behind_a_dead_relay_is_caught() {
    plant(Some(Bug::TrustRelays));
    assert_caught(&["is late"], |scenario| {
        scenario.calm();
        (scenario.climate, scenario.rates.suspend) = (Climate::OneLoss, 0.003);
        (scenario.nodes, scenario.tree) = (5, Tree { threshold: 0, fanout: 1 });
    });
    plant(None);
}

#[test]
fn answering_a_petition_with_an_older_cut_is_caught() {
    assert_bug_caught(Bug::StalePetition, &["a reader missed"]);
}

#[test]
fn taking_a_round_whose_host_is_lost_to_have_failed_is_caught() {
    assert_bug_caught(Bug::AssumeRoundFailed, &["of a failed round", "merged twice"]);
}

#[test]
fn a_round_that_takes_many_deadlines_to_write_is_not_taken_over() {
    let slow_backing = |scenario: &mut Scenario| {
        scenario.calm();
        (scenario.nodes, scenario.tree, scenario.dated) = (2, Default::default(), None);
        (scenario.disk_latency, scenario.settings.deadline) =
            (40 * MILLI, Duration::from_millis(20));
    };
    assert_eq!(run_story(0, slow_backing, sharing::long_round).0, [120_003; 2]);
}

#[test]
fn appends_through_open_handles_outlive_the_deletion_of_the_index() {
    (0..100).for_each(|seed| _ = run_story(seed, Scenario::calm, deleted_index::story));
}
