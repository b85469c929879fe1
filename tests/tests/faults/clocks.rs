//! Clocks that are hours apart, or step back.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, as_root};

const RANKS: usize = 3;

/// Has the ranks append in turn from their very first record, and requires that order in the file.
fn assert_turns_are_kept(cluster: &Cluster, before_turn: impl Fn(usize)) {
    const ROUNDS: usize = 40;
    let files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("turns.bin")).collect();
    let mut writers: Vec<_> = (0..RANKS).map(Writer::new).collect();
    let turns: Vec<_> = (0..ROUNDS * RANKS).map(|turn| turn % RANKS).collect();
    for (turn, &rank) in turns.iter().enumerate() {
        before_turn(turn);
        writers[rank].append(&files[rank], 100);
        sleep(Duration::from_millis(5));
    }
    let records = assert_complete(&cluster[1].path("turns.bin"), &[ROUNDS as u32; RANKS]);
    let order: Vec<_> = records.iter().map(|record| record.writer).collect();
    assert_eq!(order, turns, "{:?}", cluster[0].status().peers);
}

/// Gives a rank a wall clock that is wrong by the offset in the returned file.
fn fake_wall_clock(cluster: &mut Cluster, rank: usize, offset: &str) -> PathBuf {
    // `faketime` itself would stay between the test and the daemon.
    let ask = ["-m", "-f", "+0", "printenv", "LD_PRELOAD"];
    let library = cluster.command("faketime").args(ask).succeeds();
    let file = cluster.root().join(format!("offset{rank}"));
    fs::write(&file, offset).unwrap();
    let words = [
        "env",
        &format!("LD_PRELOAD={}", library.trim()),
        &format!("FAKETIME_TIMESTAMP_FILE={}", file.display()),
        "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
        "NO_FAKE_STAT=1",
    ];
    cluster.ranks[rank].prefix.extend(words.map(OsString::from));
    file
}

#[test]
fn appends_keep_their_order_across_clocks_that_are_hours_apart() {
    as_root(|| {
        let mut cluster = Cluster::of(RANKS).prepare();
        for (rank, seconds, wall) in [(0, "36000", "-5h"), (2, "10800", "+7h")] {
            let words = ["unshare", "--time", "--boottime", seconds, "--monotonic", seconds];
            cluster.ranks[rank].prefix = words.map(OsString::from).into();
            fake_wall_clock(&mut cluster, rank, wall);
        }
        cluster.start_all();
        let clock = |rank: usize| fs::read_link(format!("/proc/{}/ns/time", cluster[rank].pid()));
        assert_ne!(clock(0).unwrap(), clock(1).unwrap(), "this kernel kept the daemon's clock");
        assert_turns_are_kept(&cluster, |_| ());
    });
}

#[test]
fn appends_keep_their_order_while_wall_clocks_step_back() {
    let mut cluster = Cluster::of(RANKS).prepare();
    let offsets = [0, 1].map(|rank| fake_wall_clock(&mut cluster, rank, "+0"));
    cluster.start_all();
    assert_turns_are_kept(&cluster, |turn| {
        if turn % 25 == 24 {
            let next = cluster.root().join("next-offset");
            fs::write(&next, format!("-{turn}m")).unwrap();
            fs::rename(next, &offsets[turn % 2]).unwrap();
        }
    });
}
