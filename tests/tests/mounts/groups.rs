//! Two users of one group, each with a daemon of their own, in the group's directory.

use plaitfs_tests::{Account, Cluster, Run};

/// `one` and `two` run a command as those users, who share group 100. `three` is not in it.
const PRELUDE: &str = r#"
chmod 755 .; install -d -m 2770 -g 100 project; umask 007
as() { local id=$1 groups=$2; shift 2; HOME=$PWD/home$id setpriv --reuid $id --regid $id --groups $groups "$@"; }
one() { as 1 100 sh -ec "$1"; }; two() { as 2 100 sh -ec "$1"; }; three() { as 3 3 sh -ec "$1"; }
refused() { ! "$@" 2> said || { echo "not refused: $*" >&2; exit 1; }; }
for id in 1 2 3; do install -d -m 700 -o $id -g $id home$id; done
mount_as() { as $1 100 plait mount project home$1/m --journal-dir home$1/j --rail 127.0.0.1 --deadline 500ms; }
"#;

fn run(script: &str) -> String {
    let cluster = Cluster::of(0).prepare();
    std::fs::set_permissions(
        cluster.root().join("plait.toml"),
        std::os::unix::fs::PermissionsExt::from_mode(0o644),
    )
    .unwrap();
    Account::Root.bash(&cluster, &format!("{PRELUDE}{script}")).succeeds()
}

#[test]
fn members_append_to_one_file_and_share_its_history_and_its_pointer() {
    let script = r#"mount_as 1; mount_as 2
        one 'echo first >> home1/m/all.log'
        one 'for n in $(seq 100); do echo $n; done >> home1/m/all.log' &
        two 'for n in $(seq 100); do echo $n; done >> home2/m/all.log'; wait $!
        two 'wc -l < home2/m/all.log; plait log home2/m/all.log | wc -l; plait take home2/m/all.log'
        one 'plait take home1/m/all.log; plait unmount home1/m'
        two 'plait verify home2/m/all.log | grep -o "201 sound"; : > home2/m/all.log; echo last >> home2/m/all.log'
        refused two 'touch -d yesterday home2/m/all.log'
        two 'plait unmount home2/m; plait gc project > /dev/null'
        one 'plait log --raw project/all.log'
        refused three 'plait log project/all.log'
        find project/.plait -perm /007 -o ! -group 100"#;
    assert_eq!(run(script), "201\n201\nfirst\n1\n201 sound\nlast\n");
}

#[test]
fn a_backing_is_private_unless_its_first_user_shares_new_files_and_then_stays_so() {
    let script = r#"(umask 022; mount_as 1); one 'plait unmount home1/m'
        mount_as 1; one 'umask 077; echo secret >> home1/m/a.log; plait unmount home1/m'
        refused mount_as 2; grep -o 'belongs to user id 1' said
        find project/.plait -perm /077"#;
    assert_eq!(run(script), "belongs to user id 1\n");
}

#[test]
fn nothing_of_a_private_file_reaches_the_state() {
    let script = r#"mount_as 1; mount_as 2
        one 'cd home1/m; mkdir -m 700 hidden; for name in closed readable hidden/open acl; do echo SECRET > $name; done
            chmod 600 closed; chmod 640 readable'
        # The mode is 660, of which the group gets nothing.
        python3 -c 'import os, struct
entries = (1, 6, -1), (2, 6, 3), (4, 0, -1), (16, 6, -1), (32, 0, -1)
os.setxattr("project/acl", "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("<HHi", *it) for it in entries))'
        for name in closed readable hidden/open acl; do
            refused one "echo SECRET >> home1/m/$name"
            refused one "plait take home1/m/$name"; grep -q 'is private' said
            refused one "echo SECRET | SLURM_PROCID=0 SLURM_NTASKS=1 plait ordered home1/m/$name"
            one "echo SECRET 2 > home1/m/$name; grep -q 2 home1/m/$name"
        done
        one 'plait status home1/m | grep -c "is private"'
        one 'cd home1/m; echo shared >> a.log; chmod 600 a.log; cat a.log; echo SECRET > a.log; cat a.log'
        refused one 'exec 3>> home1/m/b.log; chmod 600 home1/m/b.log'; grep -o busy said
        grep -rl SECRET project/.plait || true
        one 'plait unmount home1/m'; two 'plait unmount home2/m'"#;
    assert_eq!(run(script), "4\nshared\nSECRET\nbusy\n");
}

#[test]
fn what_a_member_puts_in_the_state_leads_no_daemon_to_a_private_file_or_out_of_the_backing() {
    let script = r#"mount_as 1
        one 'echo mine > home1/m/private; chmod 600 home1/m/private; mkdir home1/outside
            echo one >> home1/m/a.log; sync home1/m/a.log'
        state=project/.plait/files/$(stat -c %i project/a.log); pin=$(echo $state/pin.*)

        # State that is made up for a private file does not divert its writes.
        two "cp -r $state project/.plait/files/$(stat -c %i project/private)"
        one 'printf M | dd of=home1/m/private conv=notrunc status=none; cat home1/m/private'

        # A directory of the state leads outside.
        two 'mv project/.plait/tmp project/.plait/kept; ln -s ../../home1/outside project/.plait/tmp'
        refused one 'echo two >> home1/m/b.log'
        two 'rm project/.plait/tmp; mv project/.plait/kept project/.plait/tmp'
        ls -A home1/outside

        # The private file takes the place of the stage log, and then of the pin.
        for entry in $(echo project/.plait/stage/*) $pin; do
            one 'echo more >> home1/m/a.log; sync home1/m/a.log'; test -e $entry || entry=$(echo $state/pin.*)
            two "mv $entry project/kept; mv project/private $entry"
            refused one 'echo more >> home1/m/a.log; sync home1/m/a.log'
            two "mv $entry project/private; mv project/kept $entry"
            stat -c %a project/private; cat project/private
        done
        one 'plait unmount home1/m'"#;
    assert_eq!(run(script), "Mine\n600\nMine\n600\nMine\n");
}

#[test]
fn a_dead_members_journal_is_left_for_that_member() {
    let script = r#"mount_as 1; one 'echo one >> home1/m/a.log'
        kill -9 $(cat home1/j/lock); while ! flock -n home1/j/lock true; do sleep 0.01; done; umount -l home1/m
        chmod 755 home1; mv home1/j home1/away
        two 'plait gc project --rail 127.0.0.1 --deadline 100ms | grep -o "removed 0 cards"; plait recover project'
        mv home1/away home1/j
        one 'plait recover project --rail 127.0.0.1 > /dev/null'; cat project/a.log"#;
    assert_eq!(run(script), "removed 0 cards\nno dead rank has a journal on this node\none\n");
}
