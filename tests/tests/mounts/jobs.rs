//! `plait run`: a mount for the life of a command.

mod in_place;
mod signals;

use std::fs::{self, File};
use std::process::Command;

use plaitfs_tests::{Cluster, Run, mounts, programs, wait_until};
use rustix::process::{Pid, Signal, kill_process};

fn run(cluster: &Cluster, script: &str) -> Command {
    let (mut command, rank) = (cluster.command(programs::plait()), &cluster[0]);
    command
        .arg("run")
        .arg(&rank.backing)
        .arg(&rank.mountpoint)
        .arg("--journal-dir")
        .arg(&rank.journal);
    command.args(["--rail", "127.0.0.1", "--", "bash", "-c", script]);
    command
}

#[track_caller]
fn assert_all_merged_and_gone(cluster: &Cluster, expected: &str) {
    let text = fs::read_to_string(cluster.main_file("job.log")).unwrap();
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort();
    assert_eq!(lines.join(" "), expected);
    assert!(!mounts::is_mounted(&cluster[0].mountpoint));
    wait_until("the daemon has ended", || cluster.processes().is_empty());
}

#[test]
fn run_merges_unmounts_and_returns_the_commands_status() {
    let cluster = Cluster::of(1).prepare();
    assert_eq!(
        run(&cluster, "echo done >> mount0/job.log; exit 42").outcome().status.code(),
        Some(42)
    );
    assert_all_merged_and_gone(&cluster, "done");
}

#[test]
fn run_ends_by_saying_that_writers_overwrote_each_other() {
    let cluster = Cluster::of(1).prepare();
    let script = "exec 3<> mount0/a.dat 4<> mount0/a.dat; echo first >&3; echo second >&4";
    let outcome = run(&cluster, script).outcome();
    assert!(
        outcome.status.success() && outcome.stderr.contains("pointer = \"shared\""),
        "{outcome:?}"
    );
}

#[test]
fn commands_share_one_mount_that_goes_with_the_last() {
    let cluster = Cluster::of(1).prepare();
    let mut last = run(
        &cluster,
        "touch started; until [ -e go ]; do sleep 0.02; done; echo z >> mount0/job.log",
    )
    .spawn()
    .unwrap();
    let mut others: Vec<_> = (0..4)
        .map(|task| run(&cluster, &format!("echo {task} >> mount0/job.log")).spawn().unwrap())
        .collect();
    assert!(others.iter_mut().all(|other| other.wait().unwrap().success()));
    wait_until("the last command has started", || cluster.root().join("started").exists());
    assert_eq!(mounts::below(cluster.root()).len(), 1);
    fs::write(cluster.root().join("go"), "").unwrap();
    assert!(last.wait().unwrap().success());
    assert_all_merged_and_gone(&cluster, "0 1 2 3 z");
}

#[test]
fn a_job_that_is_signalled_as_a_whole_can_still_save_its_state() {
    let cluster = Cluster::of(1).prepare();
    let script = "trap 'sleep 0.3; echo saved >> mount0/job.log; exit 3' TERM; touch started; while :; do sleep 0.02; done";
    let mut job = run(&cluster, script).spawn().unwrap();
    wait_until("the command has started", || cluster.root().join("started").exists());
    for pid in [cluster[0].status().pid, job.id()] {
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::TERM).unwrap();
    }
    assert_eq!(job.wait().unwrap().code(), Some(3));
    assert_all_merged_and_gone(&cluster, "saved");
}

#[test]
fn run_fails_if_the_commands_appends_cannot_be_merged() {
    let cluster = Cluster::of(1).local_backing().prepare();
    let backing = &cluster[0].backing;
    let mut full = cluster.command("unshare");
    full.args(["--mount", "bash", "-ec", r#"mount -t tmpfs -o size=1m tmpfs "$0"; exec "$@""#])
        .arg(backing);
    let job = run(&cluster, "head -c 3000000 /dev/zero >> mount0/job.bin");
    let outcome = full.arg(job.get_program()).args(job.get_args()).outcome();
    assert_eq!(outcome.status.code(), Some(125), "{outcome:?}");
    assert!(
        outcome.stderr.contains("No space left") && outcome.stderr.contains("journal0"),
        "{outcome:?}"
    );
}

#[test]
fn run_removes_a_mountpoint_only_if_it_made_it() {
    let cluster = Cluster::of(1).prepare();
    let mountpoint = &cluster[0].mountpoint;
    run(&cluster, "true").succeeds();
    fs::remove_dir(mountpoint).unwrap();
    run(&cluster, "echo a >> mount0/job.log").succeeds();
    assert!(!mountpoint.exists());

    let kill = r#"echo b >> mount0/job.log; kill -KILL $("$PLAIT" status mount0 --json | grep -oP '"pid":\K\d+')"#;
    let outcome = run(&cluster, kill).env("PLAIT", programs::plait()).outcome();
    assert_eq!(outcome.status.code(), Some(125), "{outcome:?}");
    assert!(!mountpoint.exists());
    assert_all_merged_and_gone(&cluster, "a b");
}

#[test]
fn run_warns_of_output_that_goes_underneath_the_mountpoint() {
    let cluster = Cluster::of(1).prepare();
    let errors = || {
        let log = File::options().append(true).create(true).open(cluster[0].path("job.log"));
        let (mut job, errors) = (run(&cluster, "echo line"), cluster.root().join("errors"));
        job.stdout(log.unwrap()).stderr(File::create(&errors).unwrap());
        assert!(job.status().unwrap().success());
        fs::read_to_string(errors).unwrap()
    };
    let warning = errors();
    assert!(warning.contains("job.log\" was opened before the mount"), "{warning}");
    cluster[0].mount_command().succeeds();
    assert_eq!(errors(), "");
    assert_eq!(cluster[0].read("job.log"), "line\n");
}
