//! Root's mount for all users, and the public test suites, which need one. These tests run as root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use plaitfs_tests::view::{Fault, View};
use plaitfs_tests::{Cluster, Run, patience, programs, wait_until};

pub fn site(ranks: usize) -> Cluster {
    opened(prepared(ranks))
}

fn prepared(ranks: usize) -> Cluster {
    assert!(rustix::process::geteuid().is_root(), "a site-wide mount needs root");
    Cluster::of(ranks).local_backing().config("allow_other = true").prepare()
}

fn opened(cluster: Cluster) -> Cluster {
    cluster.start_all();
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

/// Python, with `attempt`, which prints how a call ended, and `become`.
const AS_USER: &str = "import errno, os, sys
def attempt(call):
    try: call(); print('ok')
    except OSError as error: print(errno.errorcode[error.errno])
def become(user): os.setgroups([]); os.setresgid(user, user, 0); os.setresuid(user, user, 0)
";

#[track_caller]
fn python(cluster: &Cluster, script: &str) -> String {
    cluster.command("python3").args(["-c", &format!("{AS_USER}{script}")]).succeeds()
}

#[test]
fn attributes_that_the_kernel_does_not_check_are_set_as_their_caller() {
    let mut cluster = prepared(1);
    let view = View::of(&mut cluster, 0);
    let cluster = opened(cluster);
    cluster[0].bash("touch f; chmod 644 f").succeeds();
    // A backing such as NFS decides by the ids that come with the call. This shows the daemon's.
    let trace = cluster.root().join("trace");
    let mut strace = cluster.command("strace");
    strace.args(["-f", "-e", "trace=setfsuid,capset,setxattr,removexattr", "-p"]);
    strace.arg(cluster[0].pid().to_string()).stderr(fs::File::create(&trace).unwrap());
    let mut strace = strace.spawn().unwrap();
    wait_until("strace has attached", || fs::read_to_string(&trace).unwrap().contains("attached"));
    let refusing = view.inject("/xattr$", Fault::Errno("EOPNOTSUPP"));
    python(
        &cluster,
        "become(1001)
attempt(lambda: os.setxattr('mount0/f', 'system.nfs4_acl', b'acl'))
attempt(lambda: os.removexattr('mount0/f', 'system.nfs4_acl'))",
    );
    drop(refusing);
    cluster[0].unmount();
    strace.wait().unwrap();
    let trace = fs::read_to_string(trace).unwrap();
    let lines: Vec<_> = trace.lines().collect();
    let calls: Vec<_> = lines.windows(3).filter(|three| three[2].contains("nfs4_acl")).collect();
    assert_eq!(calls.len(), 2, "{trace}");
    for three in calls {
        assert!(
            three[0].contains("setfsuid(1001)") && three[1].contains("effective=0,"),
            "{trace}"
        );
    }
}

#[test]
fn a_user_sees_no_trusted_attribute_and_disarms_a_file_by_writing() {
    let cluster = site(1);
    let script = "import struct
open('mount0/f', 'w').close(); os.chmod('mount0/f', 0o666)
os.setxattr('mount0/f', 'trusted.note', b'x')
os.setxattr('mount0/f', 'security.capability', struct.pack('<5I', 0x2000001, 1 << 13, 0, 0, 0))
become(1001)
print([name for name in os.listxattr('mount0/f') if name.startswith('trusted')])
attempt(lambda: os.removexattr('mount0/f', 'security.capability'))
attempt(lambda: os.write(os.open('mount0/f', os.O_WRONLY), b'x'))
attempt(lambda: os.getxattr('mount0/f', 'security.capability'))";
    assert_eq!(python(&cluster, script), "[]\nEPERM\nok\nENODATA\n");
}

#[test]
fn a_descriptor_gives_no_right_that_another_rank_has_taken_away() {
    let cluster = site(2);
    let script = "file = os.open('mount0/f', os.O_WRONLY | os.O_CREAT); os.fchown(file, 1001, 1001)
os.chown('mount1/f', 0, 0); os.chmod('mount1/f', 0o4755)
become(1001)
attempt(lambda: os.fchmod(file, 0o4777))
attempt(lambda: os.fchown(file, -1, 1001))
attempt(lambda: os.utime(file, (1, 1)))
attempt(lambda: os.write(file, b'x'))
print(oct(os.stat('mount1/f').st_mode))";
    assert_eq!(python(&cluster, script), "EPERM\nEPERM\nEPERM\nok\n0o100755\n");
}

#[test]
fn modes_decide_on_a_backing_without_acls() {
    let mut cluster = prepared(1);
    let disk = cluster.root().join("ramfs");
    fs::create_dir(&disk).unwrap();
    cluster.command("mount").args(["-t", "ramfs", "none"]).arg(&disk).succeeds();
    cluster.ranks[0].backing = disk;
    let cluster = opened(cluster);
    let script = "for name, mode in ('shared', 0o666), ('private', 0o600):
    open('mount0/' + name, 'w').close(); os.chmod('mount0/' + name, mode)
become(1001)
attempt(lambda: os.write(os.open('mount0/shared', os.O_WRONLY | os.O_APPEND), b'mine'))
attempt(lambda: open('mount0/private'))";
    assert_eq!(python(&cluster, script), "ok\nEACCES\n");
    assert_eq!(cluster[0].read("shared"), "mine");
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
