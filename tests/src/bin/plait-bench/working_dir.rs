//! A mount as a working directory, beside bindfs, which only passes calls through.

use std::fs;
use std::path::Path;
use std::time::Duration;

use plaitfs_tests::Run;

use crate::measure::{Effort, Side, clear, fresh_name, ranks, timed};
use crate::table::{Table, Target};

/// bindfs keeps names for a second. A person's next command comes later than that.
const PAUSE: Duration = Duration::from_millis(1100);
const REREAD: &str = "import sys
for _ in range(int(sys.argv[1])): assert open('tree/d0/e0/f0.c', 'rb').read() == b'      0\\n' * 256";

pub fn jobs(effort: Effort) -> Table {
    let (cluster, files, reads) = (ranks(1).start(), effort.size(2000), effort.size(5000));
    let root = cluster.root();
    for number in 0..files {
        let dir = root.join(format!("tree/d{}/e{}", number % 10, number % 100));
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join(format!("f{number}.c")), format!("{number:7}\n").repeat(256)).unwrap();
    }
    let bash = |dir: &Path, script: &str| {
        let mut command = cluster.command("bash");
        command.args(["-ec", script]).env("ROOT", root).env("REREAD", REREAD);
        command.env("HOME", root).current_dir(dir).succeeds()
    };
    bash(root, "tar cf tree.tar tree; mkdir plain bound; bindfs --no-allow-other plain bound");
    let (plain, bound) = (root.join("plain"), root.join("bound"));
    let places = [(&cluster[0].mountpoint, &cluster[0].backing), (&bound, &plain)];
    for (mount, beneath) in places {
        let commit = "git -c user.name=bench -c user.email=bench@localhost commit -qm tree";
        bash(beneath, &format!("cp -r $ROOT/tree .; cd tree; git init -q; git add .; {commit}"));
        std::thread::sleep(PAUSE);
        // The first time, git reads every file, since the mount shows it other inodes.
        bash(mount, "touch tree/new; git -C tree status; sync -f $ROOT");
    }

    let untar = |mount: &Path, beneath: &Path| {
        let dir = fresh_name();
        let time =
            timed(|| _ = bash(mount, &format!("mkdir {dir}; tar xf $ROOT/tree.tar -C {dir}")));
        bash(beneath, &format!("diff -r $ROOT/tree {dir}/tree"));
        time
    };
    let status = |mount: &Path, _: &Path| {
        std::thread::sleep(PAUSE);
        timed(|| assert_eq!(bash(mount, "git -C tree status --porcelain"), "?? new\n"))
    };
    let reread = |mount: &Path, _: &Path| {
        timed(|| _ = bash(mount, &format!("/usr/bin/python3 -Sc \"$REREAD\" {reads}")))
    };
    let figures = |name: &str, job: &dyn Fn(&Path, &Path) -> Duration| {
        let sides =
            places.map(|(mount, beneath)| Side::new("", Target::None, || job(mount, beneath)));
        let [ours, theirs] = effort.medians(&sides)[..] else { unreachable!("one for each side") };
        let name = format!("{name}: {ours:.2} s, and bindfs {theirs:.2} s");
        (name, ours / theirs, "x", Target::AtMost(1.5))
    };
    let table = Table::figures(
        &format!("Time over bindfs's, in a tree of {files} files of 2 KiB."),
        &[
            figures("untar it", &untar),
            figures("`git status`", &status),
            figures(&format!("read one file {reads} times from Python"), &reread),
        ],
    );
    cluster[0].unmount();
    places.into_iter().for_each(|(_, beneath)| clear(beneath));
    table
}
