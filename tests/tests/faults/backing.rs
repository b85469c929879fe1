//! The commands that take a backing, and a look at what is in its `.plait/`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use plaitfs_tests::{Cluster, Run, programs};
use serde_json::Value;

pub fn plait(cluster: &Cluster, subcommand: &str) -> Command {
    let mut command = cluster.command(programs::plait());
    command.arg(subcommand).arg(&cluster[0].backing);
    command
}

pub fn recover(cluster: &Cluster, rank: usize) -> Command {
    let mut command = plait(cluster, "recover");
    command.args(["--rail", "127.0.0.1", "--journal-dir"]).arg(&cluster[rank].journal);
    command
}

pub fn gc(cluster: &Cluster) -> Command {
    let mut command = plait(cluster, "gc");
    command.args(["--rail", "127.0.0.1"]);
    command
}

#[track_caller]
pub fn survey(cluster: &Cluster) -> Value {
    serde_json::from_str(&plait(cluster, "status").arg("--json").succeeds()).unwrap()
}

/// The entries of a directory in `.plait/`, in order.
#[track_caller]
pub fn entries(cluster: &Cluster, dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(cluster.main_file(".plait").join(dir)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// All that is in `lost+found`, joined.
pub fn lost(cluster: &Cluster) -> String {
    entries(cluster, "lost+found").iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

/// Requires that there is no card, stage log or temporary.
#[track_caller]
pub fn assert_tidy(cluster: &Cluster) {
    let left = ["peers", "stage", "tmp"].map(|dir| entries(cluster, dir)).concat();
    assert!(left.is_empty(), "left behind: {left:?}");
}
