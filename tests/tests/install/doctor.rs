//! `plait doctor` on healthy and broken nodes, backings, mountpoints and journals.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use plaitfs_tests::mounts::Tmpfs;
use plaitfs_tests::{Cluster, Run, programs};

use crate::machine::on_a_new_machine;

/// The warnings and failures, each on one line with its fix. Checks that the status agrees with them.
#[track_caller]
pub fn complaints(doctor: &mut Command) -> Vec<String> {
    let outcome = doctor.outcome();
    let complaints = complaints_in(&outcome.stdout);
    let failed = complaints.iter().any(|line| line.starts_with("FAIL"));
    assert_eq!((outcome.status.code(), &*outcome.stderr), (Some(failed.into()), ""), "{outcome:?}");
    complaints
}

fn complaints_in(output: &str) -> Vec<String> {
    let joined = output.replace("\n            fix:", " fix:");
    let lines = joined.lines().filter(|line| !line.starts_with("ok "));
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Requires exactly these complaints. In each, `*` stands for any text.
#[track_caller]
pub fn assert_complaints(found: &[String], expected: &[&str]) {
    let matches = |(line, pattern): (&String, &&str)| {
        let rest = |rest: &'_ str, part| rest.split_once(part).map(|(_, rest)| rest.to_owned());
        pattern.split('*').try_fold(line.clone(), |line, part| rest(&line, part)).is_some()
    };
    let agree = found.len() == expected.len() && found.iter().zip(expected).all(matches);
    assert!(agree, "found {found:#?}\nexpected {expected:#?}");
}

/// Small enough for any disk that tests run on. The journal is not in the test's own directory, which
/// may be in memory.
pub fn node(ranks: usize) -> Cluster {
    let journal = concat!(env!("CARGO_TARGET_TMPDIR"), "/doctor-journal");
    let config = format!("journal = {{ max_size = '16MiB', dir = '{journal}' }}");
    Cluster::of(ranks).local_backing().config(&config).prepare()
}

/// `plait doctor`, after any words of `prefix`, on the first rank's backing.
fn doctor(cluster: &Cluster, prefix: &str) -> Command {
    let mut command = cluster.command("env");
    command.args(prefix.split_whitespace()).arg(programs::plait());
    command.args(["doctor", "--rail", "127.0.0.1"]).arg(&cluster[0].backing);
    command
}

#[test]
fn a_healthy_set_up_gets_no_complaint_and_is_left_as_it_was() {
    let cluster = node(1);
    let output = doctor(&cluster, "").arg("new/mountpoint").succeeds();
    assert_complaints(&complaints_in(&output), &[]);
    let expected = [
        "/dev/fuse can be opened",
        "is setuid root",
        "renames are atomic",
        "hard links work",
        "locks work",
        "journal.max_size is 16.0 MiB",
        "the provider is tcp",
        "lo (127.0.0.1) can use: auto, ",
        "sockets",
    ];
    for fact in expected {
        assert!(output.contains(fact), "{fact:?} is not in:\n{output}");
    }
    assert_eq!(fs::read_dir(&cluster[0].backing).unwrap().count(), 0);
    assert!(!cluster.root().join("new").exists());
}

#[test]
fn with_no_arguments_it_checks_the_machine_as_the_user_finds_it() {
    let script = r#"
        mkdir /programs; cp "$FILE"/plait{,d} /programs
        mkdir -p /etc/plait; echo 'journal.max_size = "8MiB"' > /etc/plait/plait.toml
        try() { as_researcher "$* /programs/plait doctor" || echo "status $?"; }
        try
        ip link add eth0 type veth peer eth1; ip addr add 10.0.0.1/24 dev eth0
        ip link set eth0 up; ip link set eth1 up
        wait_until 'ip link show eth0 | grep -q "state UP"'
        try
        try PLAIT_BACKING=/var/tmp
        try PLAIT_ALLOW_OTHER=yes setpriv --no-new-privs
        chmod u-s /usr/bin/fusermount3; chmod 600 /.fuse
        try
        mount -t tmpfs tmpfs /dev
        mknod -m 666 /dev/null c 1 3
        try PATH=/nowhere"#;
    let output = on_a_new_machine(programs::plait().parent().unwrap(), script);
    assert!(
        output.contains("eth0 (10.0.0.1) can use") && output.contains("not built in"),
        "{output}"
    );
    let expected = [
        "WARN fabric the only rail is loopback*fix: bring up",
        "FAIL backing hard links*another device number*fix: choose",
        "status 1",
        "FAIL fuse this process may not gain privileges*fix: mount outside",
        "FAIL fuse only root may set allow_other*fix:*user_allow_other",
        "status 1",
        "FAIL fuse cannot open /dev/fuse: Permission denied*fix:*chmod 666",
        "FAIL fuse*fusermount3\" is not setuid root fix:*chmod u+s",
        "status 1",
        "FAIL fuse cannot open /dev/fuse: No such file*fix:*modprobe fuse",
        "FAIL fuse fusermount3 is not on the PATH fix: install the package fuse3",
        "status 1",
    ];
    assert_complaints(&complaints_in(&output), &expected);
}

#[test]
fn when_libraries_do_not_load_it_names_them_and_checks_the_rest() {
    let cluster = node(1);
    for library in ["libfabric.so.1", "libmpi.so.40"] {
        fs::write(cluster.root().join(library), "").unwrap();
    }
    let mut doctor = doctor(&cluster, "");
    doctor.env("LD_LIBRARY_PATH", cluster.root());
    let expected = [
        "WARN mpi plait-mpi does not run*libmpi.so.40*fix:*load the MPI",
        "FAIL fabric plaitd does not run*libfabric.so.1*fix: install libfabric",
    ];
    assert_complaints(&complaints(&mut doctor), &expected);
    assert!(doctor.outcome().stdout.contains("renames are atomic"));
}

#[test]
fn a_backing_that_breaks_a_rule_is_caught() {
    let cluster = node(1);
    let cases = [
        ("/^rename:retval=0", "FAIL backing renames are not sound: 4 of 4*fix: choose"),
        ("/^rename:error=EXDEV", "FAIL backing renames are not sound: Invalid cross-device*fix:"),
        ("/^link:error=EPERM", "FAIL backing hard links do not work: Operation not permitted*fix:"),
        ("flock:error=ENOSYS", "WARN backing flock fails*fix:*Lustre: `flock`"),
        ("flock:retval=0", "WARN backing flock gave one exclusive lock to two holders fix:"),
    ];
    for (fault, complaint) in cases {
        // strace makes the system calls fail as that filesystem's would. It leaves the siblings alone.
        let strace = format!("strace -f -b execve -qq -o /dev/null -e inject={fault}");
        assert_complaints(&complaints(&mut doctor(&cluster, &strace)), &[complaint]);
        assert_eq!(fs::read_dir(&cluster[0].backing).unwrap().count(), 0);
    }
}

#[test]
fn node_local_locks_and_a_remote_journal_are_seen_in_the_mount_table() {
    let cluster = node(1);
    fs::write(cluster.root().join("table"), "server:/fs / lustre rw,localflock 0 0\n").unwrap();
    fs::write(cluster.root().join("pretend"), r#"mount --bind table /proc/$$/mounts && exec "$@""#)
        .unwrap();
    let expected = [
        "WARN backing with `localflock`, locks hold on one node only fix:",
        "WARN journal*is on lustre*fix: set journal.dir",
    ];
    assert_complaints(
        &complaints(&mut doctor(&cluster, "unshare --mount bash pretend")),
        &expected,
    );
}

#[test]
fn a_backing_that_is_missing_or_exposed_or_has_stranded_records_is_caught() {
    let cluster = node(2);
    let check = |expected| assert_complaints(&complaints(&mut doctor(&cluster, "")), expected);
    cluster.start_all();
    cluster.ranks.iter().for_each(|rank| rank.kill());
    fs::remove_dir_all(&cluster[1].journal).unwrap();
    fs::write(cluster.main_file(".plait/lost+found/bytes"), "").unwrap();
    check(&[
        "WARN backing dead ranks' journals on this node: 1 fix: run `plait recover",
        "WARN backing dead ranks whose journals are gone: 1 fix: run `plait gc",
        "WARN backing files in lost+found: 1 fix:",
    ]);
    fs::set_permissions(cluster.main_file(".plait"), Permissions::from_mode(0o755)).unwrap();
    check(&["FAIL backing*only its owner can use fix: run chmod 700"]);
    fs::remove_dir_all(&cluster[0].backing).unwrap();
    check(&["FAIL backing cannot write in*No such file*fix: name a directory"]);
}

#[test]
fn a_journal_in_memory_or_short_of_space_or_in_a_used_directory_is_caught() {
    let cluster = node(1);
    let disk = Tmpfs::new(&cluster, 12);
    let check = |journal: &str, expected: &[&str]| {
        assert_complaints(
            &complaints(doctor(&cluster, "").args(["--journal-dir", journal])),
            expected,
        )
    };
    let in_memory = "WARN journal*is on tmpfs*fix: set journal.dir";
    check("tmpfs/j", &[in_memory, "WARN journal 12.0 MiB is free*fix:*lower journal.max_size"]);
    fs::write(disk.path.join("filler"), vec![1; 10 << 20]).unwrap();
    check("tmpfs/j", &[in_memory, "FAIL journal 2.0 MiB is free*fix: free some space"]);
    check("tmpfs", &["FAIL journal*is not empty, and is not a journal fix:"]);
    check("tmpfs/filler/j", &["FAIL journal*filler\" is not a directory fix:"]);
    std::os::unix::fs::chown(&disk.path, Some(1234), None).unwrap();
    check("tmpfs", &["FAIL journal*belongs to user id 1234 fix:"]);
}

#[test]
fn a_mountpoint_that_is_taken_or_dead_or_hides_files_is_caught() {
    let cluster = node(1);
    let _disk = Tmpfs::new(&cluster, 1);
    let check = |mountpoint: &str, expected| {
        assert_complaints(&complaints(doctor(&cluster, "").arg(mountpoint)), expected)
    };
    check("tmpfs", &["FAIL mountpoint*in use by a tmpfs mount fix:"]);
    check("plait.toml", &["FAIL mountpoint*is not a directory fix:"]);
    fs::write(cluster[0].path("stray.log"), "").unwrap();
    check("mount0", &["WARN mountpoint*has files of its own*fix: move them"]);
    cluster[0].start();
    check("mount0", &[]);
    cluster[0].kill();
    check("mount0", &["WARN backing dead ranks'", "WARN mountpoint*is dead fix: mount again"]);
    let mut alone = cluster[0].plait("doctor");
    let expected = ["FAIL backing*mount0*fix: its daemon is dead; mount again"];
    assert_complaints(&complaints(alone.args(["--rail", "127.0.0.1"])), &expected);
}

#[test]
fn mistakes_in_the_settings_are_named() {
    let cluster = node(1);
    fs::write(cluster.root().join("typo.toml"), "[merge]\nintervall = '1s'").unwrap();
    let inside = cluster.main_file("inside");
    let cases: [(&[&str], &str); 4] = [
        (&["--config", "typo.toml"], "FAIL config typo.toml:2: unknown key*fix:*`merge.interval`"),
        (&[inside.to_str().unwrap()], "FAIL config the mountpoint*is inside*fix: choose"),
        (&["--rail", "ib9"], "FAIL fabric rail \"ib9\" is not*fix: set fabric.rails to*lo"),
        (&["--provider", "pigeon"], "FAIL fabric*\"pigeon\"*fix: set fabric.provider to*sockets"),
    ];
    for (arguments, complaint) in cases {
        assert_complaints(&complaints(doctor(&cluster, "").args(arguments)), &[complaint]);
    }
}
