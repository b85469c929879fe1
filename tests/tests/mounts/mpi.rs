//! `mpirun plait mount --mpi`: all ranks mount, or none does.

use std::fs;
use std::process::Command;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, mounts, programs, wait_until};

fn mpirun(cluster: &Cluster) -> Command {
    let mut command = cluster.mpirun();
    command.args(["-n", &cluster.ranks.len().to_string()]).arg(programs::plait());
    command.args(["mount", "--mpi"]).arg(&cluster[0].backing);
    command.arg(cluster.root().join("mount{rank}"));
    command.arg("--journal-dir").arg(cluster.root().join("journal{rank}"));
    command.args(["--rail", "127.0.0.1", "--rail", "127.0.0.2"]);
    command
}

#[test]
fn every_rank_mounts_and_outlives_mpirun() {
    let cluster = Cluster::of(3).local_backing().prepare();
    mpirun(&cluster).succeeds();
    for (id, rank) in cluster.ranks.iter().enumerate() {
        assert_eq!(rank.status().journal.dir, rank.journal);
        rank.append("all.bin", Writer::new(id).record(100));
    }
    assert_complete(&cluster[0].path("all.bin"), &[1; 3]);
    cluster.unmount_all();
    wait_until("every daemon has ended", || cluster.processes().is_empty());
}

#[test]
fn when_one_rank_fails_none_mounts_and_its_host_is_named() {
    let cluster = Cluster::of(3).local_backing().prepare();
    fs::write(&cluster[1].journal, "a file where the directory should be").unwrap();
    let outcome = mpirun(&cluster).outcome();
    assert!(!outcome.status.success(), "{outcome:?}");
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let mut errors = outcome.stderr.lines().filter(|line| line.starts_with("plait: "));
    assert!(errors.any(|l| l.contains(host.trim()) && l.contains("journal1")), "{outcome:?}");
    assert!(mounts::below(cluster.root()).is_empty());
    wait_until("every daemon has ended", || cluster.processes().is_empty());
}
