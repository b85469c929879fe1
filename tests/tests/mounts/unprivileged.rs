//! An ordinary user mounts through `fusermount3`.

use plaitfs_tests::{Account, Cluster, Run};

const AS_USER: &str = r#"
test "$(id -u)" != 0
mkdir shared a b
for rank in a b; do
    plait mount shared $rank --journal-dir journal-$rank --rail 127.0.0.1 >&2
done
echo one >> a/run.log
cat b/run.log
echo two >> b/run.log
plait unmount a >&2
plait unmount b >&2
if grep "$PWD" /proc/self/mountinfo; then exit 1; fi
test -O shared/run.log
cat shared/run.log
"#;

#[test]
fn an_ordinary_user_mounts_appends_and_unmounts() {
    let cluster = Cluster::of(0).prepare();
    assert_eq!(Account::User.bash(&cluster, AS_USER).succeeds(), "one\none\ntwo\n");
}

#[test]
fn a_user_who_may_not_open_the_device_is_told_so() {
    // The device is the script's own copy.
    let script = "chmod 600 ../dev/fuse; chown 1 .; exec setpriv --reuid 1 --regid 1 --clear-groups \
        bash -ec 'mkdir shared; plait run shared --rail 127.0.0.1 -- true'";
    let cluster = Cluster::of(0).prepare();
    let error = Account::Root.bash(&cluster, script).is_refused();
    assert!(error.contains("cannot open /dev/fuse"), "{error}");
}
