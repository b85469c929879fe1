//! A rank that sleeps through changes to its file.
//!
//! No program is started while a file is open on a suspended rank: its copy of the descriptor could
//! not be closed.

use std::fs::{self, File};
use std::io::Write;

use plaitfs_tests::mounts::is_mounted;
use plaitfs_tests::{Cluster, Run, programs, wait_until};
use rustix::io::Errno;

use crate::{backing, unhurried};

/// Both ranks have the file open, and rank 1 is suspended with a record that is not merged.
fn suspended_with_a_record() -> (Cluster, [File; 2]) {
    let cluster = unhurried(2).start();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append("run.log"));
    for file in &mut files {
        file.write_all(b"merged\n").and_then(|()| file.sync_all()).unwrap();
    }
    files[1].write_all(b"old\n").unwrap();
    cluster[1].suspend();
    (cluster, files)
}

#[test]
fn the_others_go_on_and_a_suspended_ranks_records_join_late() {
    let (cluster, mut files) = suspended_with_a_record();
    files[0].write_all(b"meanwhile\n").and_then(|()| files[0].sync_all()).unwrap();
    assert_eq!(cluster[0].read("run.log"), "merged\nmerged\nmeanwhile\n");
    cluster[1].resume();
    files[1].write_all(b"new\n").and_then(|()| files[1].sync_all()).unwrap();
    assert_eq!(cluster[0].read("run.log"), "merged\nmerged\nmeanwhile\nold\nnew\n");
}

#[test]
fn records_from_before_a_missed_truncation_go_to_lost_and_found() {
    let (cluster, mut files) = suspended_with_a_record();
    fs::write(cluster[0].path("run.log"), "fresh\n").unwrap();
    cluster[1].resume();
    // Trying again must not pass the record off as synced.
    for _ in 0..2 {
        assert_eq!(files[1].sync_all().unwrap_err().raw_os_error(), Some(Errno::IO.raw_os_error()));
    }
    files[1].write_all(b"new\n").and_then(|()| files[1].sync_all()).unwrap();
    files[0].write_all(b"last\n").unwrap();
    assert_eq!(cluster[1].read("run.log"), "fresh\nnew\nlast\n");
    drop(files);
    assert_eq!(cluster[1].status().incidents["set_aside"], 1);
    cluster[0].unmount();
    let error = cluster[1].plait("unmount").is_refused();
    assert!(error.contains("\"run.log\" was truncated") && error.contains("lost+found"), "{error}");
    assert!(!cluster[1].wait_exit().success() && !is_mounted(&cluster[1].mountpoint));
    assert_eq!(fs::read_to_string(cluster.main_file("run.log")).unwrap(), "fresh\nnew\nlast\n");
    assert_eq!(backing::lost(&cluster), "old\n");

    let listed = &backing::survey(&cluster)["lost_and_found"][0];
    assert_eq!(listed["bytes"], 4);
    assert!(listed["path"].as_str().unwrap().contains("run.log"), "{listed}");
}

#[test]
fn records_of_a_file_that_was_replaced_meanwhile_stay_out_of_the_new_one() {
    let (cluster, [first, second]) = suspended_with_a_record();
    drop(first);
    fs::remove_file(cluster[0].path("run.log")).unwrap();
    cluster[0].append("run.log", "another file\n");
    cluster[1].kill();
    drop(second);
    cluster[1].start();
    wait_until("the record is in lost+found", || backing::lost(&cluster) == "old\n");
    assert_eq!(cluster[1].read("run.log"), "another file\n");
}

#[test]
fn a_run_fails_if_its_records_were_set_aside_and_a_later_one_on_the_same_mount_does_not() {
    let cluster = unhurried(2).start();
    let _owner = cluster[0].open_append("run.log");
    let run = |script: &str| {
        let mut run = cluster.command(programs::plait());
        run.arg("run").args([&cluster[1].backing, &cluster[1].mountpoint]);
        run.args(["--rail", "127.0.0.1", "--", "bash", "-ec", script, "bash"]);
        run.args([0, 1].map(|rank| cluster[rank].path("run.log")))
            .arg(cluster[1].pid().to_string());
        run
    };
    let outcome = run(r#"echo old >> "$2"; kill -STOP "$3"; : > "$1"; kill -CONT "$3""#).outcome();
    assert_eq!(outcome.status.code(), Some(125), "{outcome:?}");
    assert!(outcome.stderr.contains("4 bytes are in .plait/lost+found/run.log."), "{outcome:?}");
    run(r#"echo new >> "$2""#).succeeds();
    assert_eq!([cluster[0].read("run.log"), backing::lost(&cluster)], ["new\n", "old\n"]);
}
