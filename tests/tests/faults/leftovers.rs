//! What ranks leave in the backing and on their nodes, how it is shown, and how it is cleared.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use plaitfs_tests::{Cluster, Run, wait_until};

use crate::backing::{self, assert_tidy, entries};
use crate::unhurried;

/// Every rank has synced one line, and then appended another.
fn with_records(ranks: usize) -> Cluster {
    let cluster = unhurried(ranks).start();
    let mut files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("run.log")).collect();
    for file in &mut files {
        file.write_all(b"synced\n").and_then(|()| file.sync_all()).unwrap();
    }
    files.iter_mut().for_each(|file| file.write_all(b"pending\n").unwrap());
    assert!(!entries(&cluster, "stage").is_empty());
    cluster
}

fn main_text(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.main_file("run.log")).unwrap()
}

#[test]
fn a_clean_shutdown_leaves_no_stage_log_card_or_pin() {
    let cluster = with_records(3);
    cluster.unmount_all();
    assert_tidy(&cluster);
    let links = rustix::fs::stat(cluster.main_file("run.log")).unwrap().st_nlink;
    assert_eq!((links, main_text(&cluster).lines().count()), (1, 6));
}

#[test]
fn status_of_a_backing_tells_live_ranks_from_dead_and_wiped_ones() {
    let cluster = with_records(3);
    let host = cluster[0].status().host;
    cluster[1].kill();
    cluster[2].kill();
    fs::remove_dir_all(&cluster[2].journal).unwrap();
    let survey = backing::survey(&cluster);
    let listed = survey["ranks"].as_array().unwrap();
    assert_eq!(listed.len(), 3);
    for (rank, state) in cluster.ranks.iter().zip(["live", "dead", "wiped"]) {
        let journal = rank.journal.to_str().unwrap();
        let entry = listed.iter().find(|entry| entry["journal_dir"] == journal).unwrap();
        assert!(entry["state"] == state && entry["host"] == *host, "{entry}");
    }
    let text = backing::plait(&cluster, "status").succeeds();
    for word in [&host, "dead", cluster[1].journal.to_str().unwrap(), "plait recover"] {
        assert!(text.contains(word), "no {word} in\n{text}");
    }
}

#[test]
fn gc_clears_what_wiped_ranks_and_deleted_files_left() {
    let cluster = with_records(2);
    cluster[0].append("deleted.log", "line\n");
    cluster[0].plait("sync").succeeds();
    for rank in &cluster.ranks {
        rank.kill();
        fs::remove_dir_all(&rank.journal).unwrap();
    }
    fs::remove_file(cluster.main_file("deleted.log")).unwrap();
    backing::gc(&cluster).succeeds();
    assert_tidy(&cluster);
    assert_eq!(entries(&cluster, "files").len(), 1);
    assert!(main_text(&cluster).starts_with("synced\nsynced\npending\n"));
}

#[test]
fn gc_spares_live_ranks_and_dead_journals() {
    let cluster = with_records(2);
    cluster[1].kill();
    assert!(backing::gc(&cluster).succeeds().contains("1 dead or silent"));
    assert_eq!(entries(&cluster, "peers").len(), 2);
    backing::recover(&cluster, 1).succeeds();
    cluster[0].unmount();
    assert_eq!(main_text(&cluster), "synced\nsynced\npending\npending\n");
    assert_tidy(&cluster);
}

#[test]
fn the_records_of_a_forgotten_rank_go_to_lost_and_found() {
    let cluster = with_records(1);
    cluster[0].kill();
    backing::gc(&cluster).args(["--forget", "all"]).succeeds();
    assert_tidy(&cluster);
    assert!(backing::recover(&cluster, 0).succeeds().contains("lost+found"));
    assert_eq!([main_text(&cluster), backing::lost(&cluster)], ["synced\n", "pending\n"]);
}

#[test]
fn a_cleaner_of_old_files_spares_the_journal_of_a_rank_that_has_run_for_weeks() {
    let cluster = with_records(1);
    let journal = &cluster[0].journal;
    let files = || fs::read_dir(journal).unwrap().map(|entry| entry.unwrap().path());
    // The lock last, since it is the one that the daemon watches.
    let others = files().filter(|path| !path.ends_with("lock"));
    let mut age = cluster.command("touch");
    age.args(["--date", "40 days ago"]).args(others).arg(journal.join("lock")).succeeds();
    let is_fresh = |path: PathBuf| {
        let age = path.metadata().and_then(|meta| meta.modified()).map(|time| time.elapsed());
        !matches!(age, Ok(Ok(age)) if age.as_secs() > 3600)
    };
    wait_until("the daemon has touched its files", || files().all(is_fresh));
    cluster[0].kill();

    let rule = cluster.root().join("clean.conf");
    fs::write(&rule, format!("e {} - - - m:30d\n", journal.display())).unwrap();
    cluster.command("systemd-tmpfiles").arg("--clean").arg(&rule).succeeds();
    backing::recover(&cluster, 0).succeeds();
    assert_eq!(main_text(&cluster), "synced\npending\n");
}
