//! A scratch filesystem's purge of old files and empty directories, which takes those in `.plait/` too.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use plaitfs_tests::view::View;
use plaitfs_tests::{Cluster, Run, patience, programs, wait_until, wait_within};
use rustix::process::{Pid, Signal, kill_process};

use crate::proofs::failing;
use crate::{backing, unhurried};

const DIRS: [&str; 8] =
    ["files", "lost+found", "peers", "pointers", "readers", "spills", "stage", "tmp"];

/// Runs a script in `.plait/`.
fn in_state(cluster: &Cluster, script: &str) -> String {
    cluster
        .command("bash")
        .args(["-ec", script])
        .current_dir(cluster.main_file(".plait"))
        .succeeds()
}

fn on_file(cluster: &Cluster, subcommand: &str, file: PathBuf) -> Command {
    let mut command = cluster.command(programs::plait());
    command.arg(subcommand).arg(file);
    command
}

/// An idle backing with two files, of which one has a pointer.
fn used(ranks: usize) -> Cluster {
    let cluster = Cluster::of(ranks).prepare();
    cluster[0].start();
    ["a", "b"].iter().for_each(|name| cluster[0].append(name, "one\n"));
    on_file(&cluster, "take", cluster[0].path("a")).succeeds();
    cluster[0].unmount();
    cluster
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_purged_backing_mounts_and_says_what_is_gone() {
    let purges = [
        ("find . -type d -empty -delete", "tmp, peers, stage, lost+found\n"),
        ("rm key", "key; at least 0 files have lost their history, and 0 their"),
        (
            "find . -type f -delete",
            "backing.json, key; at least 2 files have lost their history, and 1",
        ),
    ];
    for (purge, gone) in purges {
        let cluster = used(1);
        in_state(&cluster, purge);
        let mounted = cluster[0].mount_command().outcome();
        assert!(mounted.status.success() && mounted.stderr.contains(gone), "{purge}: {mounted:?}");
        ["a", "fresh"].iter().for_each(|name| cluster[0].append(name, "two\n"));
        cluster[0].unmount();
        assert_eq!(
            ["a", "fresh"].map(|name| text(cluster.main_file(name))),
            ["one\ntwo\n", "two\n"]
        );
        assert_eq!(text(cluster[0].journal.join("log")).matches(gone).count(), 1, "{purge}");
        assert_eq!(in_state(&cluster, "ls -A").lines().count(), DIRS.len() + 2);
    }
}

#[test]
fn the_other_commands_work_on_a_purged_backing() {
    let cluster = used(1);
    let purge = || in_state(&cluster, "rm -f backing.json key; find . -type d -empty -delete");
    purge();
    let purged = ["backing.json", "key", "tmp", "peers", "stage", "lost+found"];
    assert_eq!(backing::survey(&cluster)["purged"], serde_json::json!(purged));
    assert!(on_file(&cluster, "log", cluster.main_file("a")).succeeds().contains("one"));
    assert!(on_file(&cluster, "verify", cluster.main_file("a")).succeeds().contains("1 sound"));
    let doctor = backing::plait(&cluster, "doctor").args(["--rail", "127.0.0.1"]).outcome().stdout;
    assert!(doctor.contains("purged: 6") && doctor.contains("live ranks: 0"), "{doctor}");
    assert_eq!(in_state(&cluster, "ls -A"), "files\npointers\n");
    for subcommand in ["gc", "recover"] {
        purge();
        let outcome = backing::plait(&cluster, subcommand).args(["--rail", "127.0.0.1"]).outcome();
        assert!(
            outcome.status.success() && outcome.stderr.contains(&purged.join(", ")),
            "{outcome:?}"
        );
    }
    assert_eq!(backing::entries(&cluster, "files").len(), 2);
}

#[test]
fn ranks_that_start_together_after_a_purge_agree_on_the_id_and_the_key() {
    let cluster = used(4);
    in_state(&cluster, "rm backing.json key; find . -type d -empty -delete");
    cluster.start_all();
    let id = |file: PathBuf, field| {
        serde_json::from_str::<serde_json::Value>(&text(file)).unwrap()[field].clone()
    };
    let files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("a")).collect();
    files.iter().for_each(|mut file| file.write_all(b"two\n").unwrap());
    // Only ranks that share a key can show each other's pending records.
    assert_eq!(cluster[0].read("a"), "one\ntwo\ntwo\ntwo\ntwo\n");
    for rank in &cluster.ranks {
        let bound = id(rank.journal.join("journal.json"), "backing");
        assert_eq!(bound, id(cluster.main_file(".plait/backing.json"), "id"));
    }
}

#[test]
fn an_error_is_not_taken_for_a_purge_and_spare_directories_can_wait_for_room() {
    let cluster = used(1);
    let (state, identity) = (cluster.main_file(".plait"), "cksum backing.json key");
    let before = in_state(&cluster, identity);
    let mut run = backing::plait(&cluster, "run");
    run.arg(&cluster[0].mountpoint).arg("--journal-dir").arg(&cluster[0].journal);
    run.args(["--rail", "127.0.0.1", "--", "true"]);
    for (fault, path) in
        [("openat:error=ENOENT", Path::new("key")), ("getdents64:error=ENOENT", &state)]
    {
        failing(&cluster, &run, fault, path).is_refused();
        assert_eq!(in_state(&cluster, identity), before, "{fault}");
    }
    in_state(&cluster, "rmdir lost+found readers");
    failing(&cluster, &run, "mkdirat:error=ENOSPC", &state).succeeds();
    assert!(!state.join("lost+found").exists());
}

#[test]
fn a_journal_from_before_the_purge_is_recovered_and_that_is_logged() {
    let cluster = unhurried(2).start();
    let files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("run.log")).collect();
    files.iter().for_each(|mut file| file.write_all(b"pending\n").unwrap());
    cluster.ranks.iter().for_each(|rank| rank.kill());
    drop(files);
    in_state(&cluster, "rm backing.json key");
    assert!(backing::recover(&cluster, 1).succeeds().contains("merged"));
    cluster[0].start();
    cluster[0].unmount();
    assert_eq!(text(cluster.main_file("run.log")), "pending\npending\n");
    let log = text(&cluster[0].log);
    let told =
        |line: &str| line.contains("INFO recovered") && line.ends_with("8 bytes for 1 files");
    assert_eq!(log.lines().filter(|line| told(line)).count(), 1, "{log}");
}

#[test]
fn a_default_journal_is_found_though_it_is_named_after_the_old_id() {
    let cluster = unhurried(1).prepare();
    let plait = |subcommand| {
        let mut command = backing::plait(&cluster, subcommand);
        command.args((subcommand != "recover").then_some(&cluster[0].mountpoint));
        command.args(["--rail", "127.0.0.1"]);
        command
    };
    for (subcommand, merged) in [("run", "line\n"), ("recover", "line\nline\n")] {
        plait("mount").succeeds();
        let status = cluster[0].status();
        cluster[0].append("run.log", "line\n");
        kill_process(Pid::from_raw(status.pid as i32).unwrap(), Signal::KILL).unwrap();
        let survey = || backing::survey(&cluster)["ranks"][0].clone();
        wait_until("the rank is dead", || survey()["state"] == "dead");
        let journal = survey()["journal_dir"].as_str().unwrap().to_owned();
        in_state(&cluster, "rm backing.json peers/*");
        plait(subcommand).args(["--", "true"].iter().filter(|_| subcommand == "run")).succeeds();
        wait_until("its daemon has ended", || cluster.processes().is_empty());
        fs::remove_dir_all(journal).unwrap();
        assert_eq!(text(cluster.main_file("run.log")), merged, "{subcommand}");
    }
}

#[test]
fn a_live_rank_puts_back_what_is_purged_and_keeps_the_rest_fresh() {
    let cluster = used(1);
    cluster[0].start();
    // It beats soon after it starts, and next only after 20 s.
    let mut file = cluster[0].open_append("a");
    file.write_all(b"two\n").and_then(|()| file.sync_all()).unwrap();
    // Each child of this process would close the file, and so wait for the suspended rank.
    let mut holder = cluster.command("sleep").arg("infinity").stdout(file).spawn().unwrap();
    cluster[0].suspend();
    let before = in_state(&cluster, "cksum backing.json key");
    in_state(
        &cluster,
        "cp peers/* peers/0; find . -exec touch --date '40 days ago' {} +; rm key; rmdir tmp",
    );
    cluster[0].resume();

    // Another rank's card, the pin, and the state of the file that is not in use.
    let spared = "{ echo ./peers/0; find ./files/$(stat -c %i ../b) ./files/*/pin.*; } | sort";
    let old = || in_state(&cluster, "find . -mtime +30 | sort");
    wait_until("the state is fresh", || old() == in_state(&cluster, spared));
    // A beat that was suspended halfway freshens, and leaves the mending to the next.
    let top = "test -d tmp && cksum backing.json key 2> /dev/null || true";
    wait_until("all is back", || in_state(&cluster, top) == before);
    assert_eq!(in_state(&cluster, "find ../a -mtime +30"), "../a\n");
    holder.kill().and_then(|()| holder.wait()).unwrap();
}

#[test]
fn a_live_rank_puts_back_its_card_and_the_backing_keeps_its_id() {
    let cluster = Cluster::of(1).start();
    cluster[0].suspend();
    let identity = "cksum backing.json key peers/* 2> /dev/null || true";
    let before = in_state(&cluster, identity);
    in_state(&cluster, "find . -mindepth 1 -delete");
    cluster[0].resume();
    let told = || text(&cluster[0].log).contains("purged from .plait: backing.json, key");
    wait_until("all is back", || told() && in_state(&cluster, identity) == before);
    assert!(DIRS.iter().all(|dir| cluster.main_file(".plait").join(dir).is_dir()));
    cluster[0].append("run.log", "line\n");
    cluster[0].unmount();
    assert_eq!(text(cluster.main_file("run.log")), "line\n");
}

#[test]
fn a_hung_backing_stops_neither_the_care_of_the_journal_nor_the_log() {
    let mut cluster = Cluster::of(1).local_backing().prepare();
    let view = View::of(&mut cluster, 0);
    let journal = &cluster[0].journal;
    cluster[0].mount_command().succeeds();
    cluster[0].append("run.log", "line\n");
    let reader = fs::File::open(cluster[0].path("run.log")).unwrap();
    let hang = view.hang();
    let age = "truncate -s 17M log; touch --date '40 days ago' *";
    cluster.command("sh").args(["-ec", age]).current_dir(journal).succeeds();
    let modified = || journal.join("journal.json").metadata().unwrap().modified().unwrap();
    wait_until("the journal is fresh, and the log is rotated", || {
        modified().elapsed().unwrap_or_default().as_secs() < 3600
            && journal.join("log.old").exists()
    });
    let told = || fs::read_to_string(journal.join("log")).is_ok_and(|log| log.contains("waited"));
    wait_within(patience() * 2, "the log says that the heartbeat hangs", told);
    drop((hang, reader));
    cluster[0].unmount();
    assert_eq!(text(view.backing.join("run.log")), "line\n");
    assert_eq!(fs::read_dir(view.backing.join(".plait/peers")).unwrap().count(), 0);
}
