//! Making a backing inside another.

use std::fs;
use std::process::Stdio;

use plaitfs_tests::{Cluster, Run, programs, wait_until};

use crate::proofs::failing;

/// The second rank's backing is an empty directory in the first one's.
fn nested() -> Cluster {
    let mut cluster = Cluster::of(2).local_backing().prepare();
    cluster.ranks[1].backing = cluster.main_file("jobs/inner");
    fs::create_dir_all(&cluster[1].backing).unwrap();
    cluster
}

#[track_caller]
fn assert_names_the_outer_and_leaves_nothing(cluster: &Cluster, error: &str) {
    assert!(error.contains(&format!("inside {:?}", cluster[0].backing)), "{error}");
    assert_eq!(fs::read_dir(&cluster[1].backing).unwrap().count(), 0);
}

#[test]
fn a_backing_is_made_inside_another_only_while_that_is_known_to_be_idle() {
    let cluster = nested();
    cluster[0].start();
    assert_names_the_outer_and_leaves_nothing(&cluster, &cluster[1].mount_command().is_refused());
    let mut doctor = cluster.command(programs::plait());
    let doctor = doctor.arg("doctor").arg(&cluster[1].backing).args(["--rail", "127.0.0.1"]);
    assert_names_the_outer_and_leaves_nothing(&cluster, &doctor.outcome().stdout);
    cluster[0].unmount();
    let peers = cluster.main_file(".plait/peers");
    let mut blind = failing(&cluster, &cluster[1].mount_command(), "getdents64:error=EIO", &peers);
    assert_names_the_outer_and_leaves_nothing(&cluster, &blind.is_refused());

    cluster[1].start();
    cluster[1].unmount();
    cluster.start_all();
    cluster[1].append("run.log", "line\n");
    assert_eq!(cluster[1].read("run.log"), "line\n");
}

#[test]
fn an_outer_backing_that_is_mounted_after_the_first_check_is_noticed() {
    let cluster = nested();
    let inner = &cluster[1].backing;
    let errors = cluster.root().join("errors");
    // It stops at its first directory, which it makes only once that check has passed.
    let mut mount =
        failing(&cluster, &cluster[1].mount_command(), "mkdirat:signal=STOP:when=1", inner);
    let mut mount =
        mount.stdin(Stdio::null()).stderr(fs::File::create(&errors).unwrap()).spawn().unwrap();
    wait_until("it has begun", || fs::read_dir(inner).unwrap().count() > 0);
    cluster[0].start();
    wait_until("it has ended", || {
        for pid in cluster.processes() {
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::CONT);
        }
        mount.try_wait().unwrap().is_some()
    });
    assert!(!mount.wait().unwrap().success());
    assert_names_the_outer_and_leaves_nothing(&cluster, &fs::read_to_string(errors).unwrap());
}

#[test]
fn a_backing_inside_the_state_of_another_is_refused() {
    let mut cluster = nested();
    cluster[0].start();
    cluster[0].unmount();
    for inside in [".plait", ".plait/files"] {
        cluster.ranks[1].backing = cluster.main_file(inside);
        let error = cluster[1].mount_command().is_refused();
        assert!(
            error.contains("own state") && !cluster[1].backing.join(".plait").exists(),
            "{error}"
        );
    }
}
