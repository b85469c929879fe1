//! The `plait` command.

use std::fs;
use std::process::Stdio;

use plaitfs_tests::{Cluster, Run, mounts, programs, wait_until};

#[test]
fn a_detached_mount_serves_at_once_and_ends_with_unmount() {
    let cluster = Cluster::of(1).prepare();
    let rank = &cluster[0];
    // This reads the pipes to their end, as `$(plait mount ...)` does: the daemon must close them.
    let output = rank.mount_command().stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(mounts::is_mounted(&rank.mountpoint));
    rank.append("a.log", "detached\n");
    rank.unmount();
    assert_eq!(fs::read_to_string(cluster.main_file("a.log")).unwrap(), "detached\n");
    wait_until("the daemon has ended", || cluster.processes().is_empty());
}

#[test]
fn mount_takes_relative_paths_and_paths_from_the_file() {
    let config = "backing = 'data'\nfabric.rails = ['127.0.0.1']";
    let cluster = Cluster::of(1).config(config).prepare();
    fs::create_dir(cluster.root().join("data")).unwrap();
    let plait = || cluster.command(programs::plait());
    plait().args(["mount", "--journal-dir", "j"]).env("PLAIT_MOUNTPOINT", "mount0").succeeds();
    cluster[0].append("a.log", "relative\n");
    plait().args(["unmount", "mount0/"]).succeeds();
    assert_eq!(fs::read_to_string(cluster.root().join("data/a.log")).unwrap(), "relative\n");
}

#[test]
fn sync_merges_one_file_or_the_whole_mount() {
    let cluster = Cluster::of(1).start();
    let rank = &cluster[0];
    rank.append("a.log", "a\n");
    rank.append("b.log", "b\n");
    rank.command(programs::plait()).arg("sync").arg(rank.path("a.log")).succeeds();
    assert_eq!(fs::read(cluster.main_file("a.log")).unwrap(), b"a\n");
    rank.sync();
    assert_eq!(fs::read(cluster.main_file("b.log")).unwrap(), b"b\n");
}

#[test]
fn status_describes_the_rank_and_counts_its_work() {
    let cluster = Cluster::of(1).config("journal.max_size = '64MiB'").start();
    let rank = &cluster[0];
    (0..3).for_each(|_| rank.append("a.bin", "12345"));
    rank.sync();
    let status = rank.status();
    assert_eq!((status.version, status.pid), (1, rank.pid()));
    assert_eq!((&status.backing, &status.mountpoint), (&rank.backing, &rank.mountpoint));
    assert_eq!((&status.journal.dir, status.journal.max_bytes), (&rank.journal, 64 << 20));
    assert_eq!((status.backlog_bytes, status.last_error), (0, None));
    let counters = status.counters;
    assert_eq!((counters.appended_records, counters.appended_bytes), (3, 15));
    assert!(counters.epochs >= 1 && counters.aggregated_bytes == 15, "{counters:?}");
    assert_eq!(status.rails.len(), 2);
    for (rail, address) in status.rails.iter().zip(&rank.rails) {
        assert!(rail.healthy && rail.address.contains(address), "{rail:?}");
    }
}

#[test]
fn short_commands_load_neither_libfabric_nor_libmpi() {
    let cluster = Cluster::of(1).start();
    for subcommand in ["status", "sync", "unmount"] {
        // The dynamic loader reports each library, whether linked or opened later.
        let outcome = cluster[0].plait(subcommand).env("LD_DEBUG", "files").outcome();
        assert!(outcome.status.success() && outcome.stderr.contains("libc.so"), "{outcome:?}");
        for library in ["libfabric", "libmpi"] {
            assert!(!outcome.stderr.contains(library), "`plait {subcommand}` loads {library}");
        }
    }
}

#[test]
fn config_shows_where_a_value_came_from_and_checks_a_file() {
    let cluster = Cluster::of(0).config("[merge]\naggregators = 7").prepare();
    let config = |words: &[&str]| {
        let mut command = cluster.command(programs::plait());
        command.arg("config").args(words);
        command
    };
    let shown = config(&["show"]).succeeds();
    assert!(
        shown
            .lines()
            .any(|line| line.starts_with("aggregators = 7") && line.contains("plait.toml:2")),
        "{shown}"
    );
    config(&["check", "plait.toml"]).succeeds();
    fs::write(cluster.root().join("bad.toml"), "profil = true").unwrap();
    assert!(config(&["check", "bad.toml"]).is_refused().contains("`profile`"));
}
