//! Running programs, and the tests themselves, under `plait exec`.

use std::ffi::OsStr;
use std::process::Command;

use crate::{Cluster, Run, patience, programs};

/// The ways in which a [`scene`] can write its lines. `CALLS` in its environment chooses one.
pub const CALLS: [&str; 2] = ["write", "stdio"];

/// `plait exec -- PROGRAM`, which ends with the cluster.
pub fn command(cluster: &Cluster, program: impl AsRef<OsStr>) -> Command {
    let mut command = cluster.command(programs::plait());
    command.args(["exec", "--"]).arg(program);
    command
}

/// Runs the tests of this program that `filters` choose once more, with the library preloaded into them
/// and all that they start. `settings` are defaults for their environment.
#[track_caller]
pub fn rerun(filters: &[&str], settings: &[(&str, &str)]) {
    let turn = Cluster::of(0).lifetime(patience() * 20).prepare();
    let mut tests = command(&turn, std::env::current_exe().unwrap());
    tests.envs(settings.iter().copied()).args(filters);
    tests.envs(
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PLAIT_TEST_")),
    );
    let outcome = tests.outcome_within(patience() * 20);
    let passed = outcome.status.success() && !outcome.stdout.contains(" 0 passed");
    assert!(passed, "{}\n{}", outcome.stdout, outcome.stderr);
}

/// For a test that [`rerun`] runs too.
#[track_caller]
pub fn assert_taken_if_preloaded(cluster: &Cluster) {
    let preloaded = std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains("plait-preload"));
    let bypassed: u64 =
        cluster.ranks.iter().map(|rank| rank.status().counters.bypassed_records).sum();
    assert_eq!(bypassed > 0, preloaded, "{bypassed} records bypassed the kernel");
}

/// The command for a scene of `bypass.c`, which appends to a file on the first rank's mount.
#[track_caller]
pub fn scene(cluster: &Cluster, name: &str, file: &str) -> Command {
    let program = cluster.root().join("bypass");
    if !program.exists() {
        std::fs::write(program.with_extension("c"), include_str!("bypass.c")).unwrap();
        cluster.command("cc").args(["-w", "-pthread", "-o", "bypass", "bypass.c"]).succeeds();
    }
    let mut command = command(cluster, program);
    command.args([name, file]).current_dir(&cluster[0].mountpoint);
    command
}

/// Requires whole lines of `bypass.c`, with each writer's once and in order. Gives each writer's count.
#[track_caller]
pub fn count_lines(text: &str) -> Vec<usize> {
    let mut counts = Vec::new();
    for line in text.split_inclusive('\n') {
        let writer = line[..1].parse::<usize>().unwrap_or_else(|_| panic!("torn: {line:?}"));
        counts.resize(counts.len().max(writer + 1), 0);
        let number = counts[writer];
        let dots = if number % 97 == 0 { number % 5000 } else { number % 60 };
        assert_eq!(line, format!("{writer} {number} {dots} {}\n", ".".repeat(dots)));
        counts[writer] += 1;
    }
    counts
}
