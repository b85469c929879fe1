//! Root's mount for all users, and the public test suites, which need one. These tests run as root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use plaitfs_tests::{Cluster, Run, patience, programs};

pub fn site(ranks: usize) -> Cluster {
    assert!(rustix::process::geteuid().is_root(), "a site-wide mount needs root");
    let cluster = Cluster::of(ranks).local_backing().config("allow_other = true").start();
    for dir in [cluster.root(), &cluster[0].backing] {
        fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    }
    cluster
}

/// `scripts/install-deps.sh test` builds these.
fn suite(name: &str) -> PathBuf {
    let program =
        programs::plait().parent().unwrap().with_file_name("fs-suites").join("bin").join(name);
    assert!(program.exists(), "{program:?} is missing; run `scripts/install-deps.sh test`");
    program
}

#[test]
fn each_caller_is_checked_and_owns_what_it_creates() {
    let cluster = site(2);
    let script = r#"as() { local id=$1 groups=$2; shift 2; setpriv --reuid $id --regid $id --groups $groups bash -ec "$*"; }
        mkdir -m 770 team; chgrp 500 team
        as 1001 500 'umask 027; echo one >> team/a.log; mkdir team/d; ln -s a.log team/l'
        stat -c '%n %u %g %a' team/*
        as 1002 500 'echo two >> team/a.log' 2> /dev/null || echo no write
        as 1003 1003 'ls team' 2> /dev/null || echo no entry
        chmod 4666 team/a.log; as 1002 500 'echo three >> team/a.log'; stat -c %a team/a.log"#;
    let expected = "team/a.log 1001 1001 640\nteam/d 1001 1001 750\nteam/l 1001 1001 777\nno write\nno entry\n666\n";
    assert_eq!(cluster[0].bash(script).succeeds(), expected);
    assert_eq!(cluster[1].read("team/a.log"), "one\nthree\n");
}

#[test]
fn users_take_from_queues_that_they_may_write_and_write_in_order() {
    let cluster = site(1);
    fs::copy(programs::plait(), cluster.root().join("plait")).unwrap();
    let script = r#"as() { local id=$1; shift; setpriv --reuid $id --regid $id --clear-groups bash -ec "$*"; }
        mkdir -m 777 open; as 1001 'umask 022; seq 3 | ../plait ordered open/q --task 0 --tasks 1'
        as 1001 '../plait take open/q; head -n 1 .plait/take/open/q'
        as 1002 '../plait take open/q || cat .plait/take/open/q || ../plait take open/q --seek 0 || echo no' 2> /dev/null
        chmod 666 open/q; as 1002 '../plait take open/q'
        chmod 4666 open/q; as 1002 'echo 4 | ../plait ordered open/q --task 0 --tasks 1'; stat -c %a open/q"#;
    assert_eq!(cluster[0].bash(script).succeeds(), "1\n2\nno\n3\n666\n");
}

#[test]
fn pjdfstest_passes() {
    let cluster = site(1);
    fs::write(cluster.root().join("pjdfstest.toml"), include_str!("../../pjdfstest.toml")).unwrap();
    let mut command = cluster.command(suite("pjdfstest"));
    let outcome = command
        .args(["-c", "pjdfstest.toml", "-p"])
        .arg(&cluster[0].mountpoint)
        .outcome_within(patience() * 4);
    let trouble: Vec<&str> = outcome.stdout.lines().filter(|line| !line.ends_with("ok")).collect();
    assert!(
        outcome.status.success() && outcome.stdout.contains(" 0 failed"),
        "{}\n{}",
        trouble.join("\n"),
        outcome.stderr
    );
}

#[test]
fn fsx_passes_on_a_plain_file_and_on_one_that_is_open_for_appending() {
    let cluster = site(2);
    let weights = "close_open = 1\nposix_fallocate = 1\npunch_hole = 1\nsendfile = 1\nposix_fadvise = 1\ncopy_file_range = 1";
    fs::write(cluster.root().join("fsx.toml"), format!("[weights]\n{weights}")).unwrap();
    let _active = cluster[1].open_append("active");
    for (name, operations) in [("plain", "5000"), ("active", "500")] {
        let output = cluster
            .command(suite("fsx"))
            .args(["-f", "fsx.toml", "-S", "1", "-N", operations])
            .arg(cluster[0].path(name))
            .succeeds();
        assert!(output.contains("A-OK"), "{output}");
    }
}

#[test]
fn a_mount_by_root_has_the_type_of_any_other() {
    let cluster = site(1);
    let kind =
        cluster.command("findmnt").args(["-no", "FSTYPE"]).arg(&cluster[0].mountpoint).succeeds();
    assert_eq!(kind, "fuse.plait\n");
}
