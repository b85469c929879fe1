//! A rank that answers on the fabric while its view of the backing hangs or fails.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use plaitfs_tests::view::{CHANGES, Fault, View};
use plaitfs_tests::{Cluster, Run, as_root, wait_until};

use crate::unhurried;

/// Rank 1 is behind the view, and owns `run.log`.
fn owned_behind_a_view() -> (Cluster, View, File) {
    let mut cluster = unhurried(3).local_backing().prepare();
    let view = View::of(&mut cluster, 1);
    cluster.start_all();
    let mut file = cluster[1].open_append("run.log");
    file.write_all(b"first\n").and_then(|()| file.sync_all()).unwrap();
    // A rank needs the backing to learn another's address.
    for rank in [0, 2] {
        assert_eq!(cluster[rank].read("run.log"), "first\n");
    }
    (cluster, view, file)
}

fn others_go_on(cluster: &Cluster, mut file: &File) {
    file.write_all(b"sick\n").unwrap();
    for rank in [0, 2] {
        let mut file = cluster[rank].open_append("run.log");
        writeln!(file, "{rank}").and_then(|()| file.sync_all()).unwrap();
    }
    assert_eq!(fs::read_to_string(cluster.main_file("run.log")).unwrap(), "first\nsick\n0\n2\n");

    let sick = cluster[1].status();
    let peers = cluster[0].status().peers;
    assert!(
        peers.iter().any(|peer| peer.rank == sick.rank && peer.sick && peer.reachable),
        "{peers:?}"
    );
    assert!(cluster[0].plait("status").succeeds().contains("SICK"));
    let log = fs::read_to_string(&cluster[0].log).unwrap();
    let rank = &sick.rank[..8];
    for words in [
        format!("rank {rank} is sick for \"run.log\": "),
        format!("took \"run.log\" over from rank {rank}: "),
    ] {
        assert!(log.contains(&words), "no {words} in\n{log}");
    }
}

fn recovers(cluster: &Cluster, mut file: File) {
    file.write_all(b"well\n").and_then(|()| file.sync_all()).unwrap();
    drop(file);
    cluster.unmount_all();
    assert_eq!(
        fs::read_to_string(cluster.main_file("run.log")).unwrap(),
        "first\nsick\n0\n2\nwell\n"
    );
}

#[test]
fn an_owner_whose_view_hangs_is_passed_over_and_shown_as_sick() {
    let (cluster, view, file) = owned_behind_a_view();
    let hang = view.hang();
    others_go_on(&cluster, &file);
    wait_until("the rank says what is wrong", || {
        cluster[1].status().sickness.is_some_and(|symptom| symptom.contains("has not answered"))
    });
    drop(hang);
    wait_until("the rank is well", || cluster[1].status().sickness.is_none());
    recovers(&cluster, file);
}

#[test]
fn an_owner_whose_view_is_read_only_keeps_its_error_to_itself() {
    as_root(|| {
        let (cluster, view, file) = owned_behind_a_view();
        let injection = view.inject(CHANGES, Fault::Errno("EROFS"));
        others_go_on(&cluster, &file);
        assert!(cluster[1].status().last_error.is_some_and(|error| error.contains("Read-only")));
        assert_eq!(cluster[0].status().last_error, None);
        drop(injection);
        recovers(&cluster, file);
    });
}

#[test]
fn a_truncation_is_made_once_though_its_rank_stalls_through_many_other_edits() {
    as_root(|| {
        let (cluster, view, file) = owned_behind_a_view();
        let main = || fs::read_to_string(cluster.main_file("run.log")).unwrap();
        let mut other = cluster[0].open_append("run.log");
        let slow = view.inject("fdatasync", Fault::Delay(Duration::from_millis(200)));
        std::thread::scope(|scope| {
            let truncation = scope.spawn(|| file.set_len(0));
            wait_until("the file is empty", || main().is_empty());
            cluster[1].suspend();
            other.write_all(b"result\n").and_then(|()| other.sync_all()).unwrap();
            let editor = File::options().write(true).open(cluster[0].path("run.log")).unwrap();
            (0..40)
                .for_each(|_| std::os::unix::fs::FileExt::write_all_at(&editor, b"R", 0).unwrap());
            drop(slow);
            cluster[1].resume();
            truncation.join().unwrap().unwrap();
        });
        assert_eq!(cluster[1].read("run.log"), "Result\n");
    });
}

/// That is what Lustre needs, and any backing gets whose sync of a directory is not known to work.
#[test]
fn a_decision_is_synced_through_the_head_itself() {
    as_root(|| {
        let (_cluster, view, mut file) = owned_behind_a_view();
        let trace =
            view.inject("/^open,/^rename,fsync,pwrite64", Fault::Delay(Duration::from_micros(1)));
        file.write_all(b"second\n").and_then(|()| file.sync_all()).unwrap();
        let calls = trace.calls();
        let (_, decided) = calls.split_once("rename").unwrap();
        let (unwritten, _) = decided.split_once("second").map_or((decided, ""), |parts| parts);
        let mut lines = unwritten
            .lines()
            .skip_while(|line| !(line.contains("open") && line.contains("/head.")));
        let descriptor =
            lines.next().and_then(|line| line.rsplit_once("= ")?.1.split(' ').next()).unwrap();
        assert!(lines.any(|line| line.contains(&format!("fsync({descriptor})"))), "{calls}");
    });
}
