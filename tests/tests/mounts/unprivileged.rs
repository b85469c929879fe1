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
