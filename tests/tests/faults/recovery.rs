//! What becomes of the journal of a rank that was stopped.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use plaitfs_tests::{Cluster, Run, mounts};
use rustix::process::Signal;

use crate::{backing, unhurried};

const LINES: &str = "first line\nsecond line\nthird line\n";

/// Leaves `LINES` in the journal of a killed rank, and nowhere else.
fn killed_with_lines() -> Cluster {
    let cluster = unhurried(1).start();
    let mut file = cluster[0].open_append("run.log");
    LINES.split_inclusive('\n').for_each(|line| file.write_all(line.as_bytes()).unwrap());
    cluster[0].kill();
    assert_eq!(main_text(&cluster), "");
    cluster
}

fn main_text(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.main_file("run.log")).unwrap()
}

/// Overwrites the journal at a distance from the start of `text`.
fn spoil(cluster: &Cluster, text: &str, distance: isize, bytes: &[u8]) {
    let path = cluster[0].journal.join("segment.0");
    let segment = fs::read(&path).unwrap();
    let at = segment.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, at.strict_add_signed(distance) as u64).unwrap();
}

#[test]
fn the_next_mount_clears_the_dead_one_and_replays_the_journal_once() {
    let cluster = killed_with_lines();
    assert!(mounts::is_mounted(&cluster[0].mountpoint));
    for _ in 0..2 {
        cluster[0].restart();
        assert_eq!(cluster[0].read("run.log"), LINES);
    }
    cluster[0].unmount();
    assert_eq!(main_text(&cluster), LINES);
}

#[test]
fn recover_merges_a_journal_once_even_from_a_copy() {
    let cluster = killed_with_lines();
    let copy = cluster.root().join("copy");
    cluster.command("cp").arg("-a").args([&cluster[0].journal, &copy]).succeeds();
    assert!(backing::recover(&cluster, 0).succeeds().starts_with("merged"));
    assert_eq!(main_text(&cluster), LINES);
    assert!(backing::entries(&cluster, "peers").is_empty());
    assert!(backing::recover(&cluster, 0).is_refused().contains("no journal to recover"));

    fs::remove_dir_all(&cluster[0].journal).unwrap();
    fs::rename(copy, &cluster[0].journal).unwrap();
    backing::recover(&cluster, 0).succeeds();
    assert_eq!(main_text(&cluster), LINES);
}

#[test]
fn recover_joins_a_dead_ranks_records_late_while_another_rank_writes() {
    let cluster = unhurried(2).start();
    let mut survivor = cluster[0].open_append("run.log");
    cluster[1].append("run.log", "late\n");
    assert!(backing::recover(&cluster, 1).is_refused().contains("in use"));
    cluster[1].kill();
    survivor.write_all(b"before\n").and_then(|()| survivor.sync_all()).unwrap();
    backing::recover(&cluster, 1).succeeds();
    survivor.write_all(b"after\n").and_then(|()| survivor.sync_all()).unwrap();
    let text = main_text(&cluster);
    assert!(["before\nlate\nafter\n", "late\nbefore\nafter\n"].contains(&&*text), "{text}");
}

#[test]
fn damage_in_a_journal_is_reported_and_the_sound_records_are_saved() {
    let cluster = killed_with_lines();
    spoil(&cluster, "second line", 3, b"?");
    let error = backing::recover(&cluster, 0).is_refused();
    assert!(error.contains("damaged") && error.contains("journal0"), "{error}");
    assert_eq!(main_text(&cluster), "first line\nthird line\n");
}

#[test]
fn a_mount_reports_a_damaged_header_and_goes_on() {
    let cluster = killed_with_lines();
    spoil(&cluster, "second line", -64, &[0xff; 16]);
    cluster[0].start();
    assert!(cluster[0].status().last_error.is_some_and(|error| error.contains("damaged")));
    cluster[0].append("run.log", "fourth line\n");
    assert_eq!(cluster[0].read("run.log"), "first line\nthird line\nfourth line\n");
}

#[test]
fn a_torn_tail_is_dropped_without_complaint() {
    let cluster = killed_with_lines();
    // An entry's header is written last.
    spoil(&cluster, "third line", -64, &[0; 64]);
    backing::recover(&cluster, 0).succeeds();
    assert_eq!(main_text(&cluster), "first line\nsecond line\n");
}

#[test]
fn sigterm_and_sigint_merge_and_unmount() {
    let cluster = unhurried(2).start();
    for (rank, signal) in cluster.ranks.iter().zip([Signal::TERM, Signal::INT]) {
        rank.append("run.log", LINES);
        rank.signal(signal);
        assert!(rank.wait_exit().success());
        assert!(!mounts::is_mounted(&rank.mountpoint));
    }
    assert_eq!(main_text(&cluster), LINES.repeat(2));
    backing::assert_tidy(&cluster);
}
