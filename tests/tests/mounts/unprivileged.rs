//! An ordinary user mounts through `fusermount3`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use plaitfs_tests::{Cluster, Run, programs};

const AS_USER: &str = r#"
test "$(id -u)" != 0
cd home
export HOME=$PWD
mkdir shared a b
for rank in a b; do
    "$PROGRAMS/plait" mount shared $rank --journal-dir journal-$rank --rail 127.0.0.1 >&2
done
echo one >> a/run.log
cat b/run.log
echo two >> b/run.log
"$PROGRAMS/plait" unmount a >&2
"$PROGRAMS/plait" unmount b >&2
if grep "$PWD" /proc/self/mountinfo; then exit 1; fi
test -O shared/run.log
cat shared/run.log
"#;

/// `/dev/fuse` may be for root only, and the build directory private. In a mount namespace of its
/// own, the user gets a device node and a view of the programs.
const BECOME_USER: &str = r#"
mkdir dev programs
mount -t tmpfs tmpfs dev
mknod -m 666 dev/fuse c 10 229
mount --bind dev/fuse /dev/fuse
mount --bind "$PROGRAMS" programs
chown 65534:65534 home
unset XDG_RUNTIME_DIR XDG_STATE_HOME
PROGRAMS=$PWD/programs exec setpriv --reuid 65534 --regid 65534 --clear-groups bash -euc "$0"
"#;

#[test]
fn an_ordinary_user_mounts_appends_and_unmounts() {
    let cluster = Cluster::of(0).prepare();
    fs::create_dir(cluster.root().join("home")).unwrap();
    fs::set_permissions(cluster.root(), Permissions::from_mode(0o755)).unwrap();
    let words: &[&str] = if rustix::process::geteuid().is_root() {
        &["unshare", "--mount", "bash", "-euc", BECOME_USER, AS_USER]
    } else {
        &["bash", "-euc", AS_USER]
    };
    let mut command = cluster.command(words[0]);
    command.args(&words[1..]).env("PROGRAMS", programs::plait().parent().unwrap());
    assert_eq!(command.succeeds(), "one\none\ntwo\n");
}
