//! A rank that sleeps through changes to its file.
//!
//! No program is started while a file is open on a suspended rank: its copy of the descriptor could
//! not be closed.

use std::fs::{self, File};
use std::io::Write;

use plaitfs_tests::{Cluster, wait_until};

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
    files[1].write_all(b"new\n").and_then(|()| files[1].sync_all()).unwrap();
    files[0].write_all(b"last\n").unwrap();
    assert_eq!(cluster[1].read("run.log"), "fresh\nnew\nlast\n");
    drop(files);
    cluster.unmount_all();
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
