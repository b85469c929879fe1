//! Filesystems that lack something, and sites that count inodes.

use std::fs::{self, File};
use std::process::Command;

use plaitfs_tests::view::View;
use plaitfs_tests::{Cluster, Run, as_root, mounts, programs};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use serde_json::Value;

use crate::backing;

/// `plait run`, of a job that leaves a trace. With a fault, strace spoils each `link`.
fn job(cluster: &Cluster, fault: Option<&str>) -> Command {
    let mut job = cluster.command("env");
    if let Some(fault) = fault {
        job.args(["strace", "-fqq", "-o", "/dev/null", "-e", &format!("inject=linkat:{fault}")]);
    }
    job.arg(programs::plait()).arg("run").arg(&cluster[0].backing).arg(&cluster[0].mountpoint);
    job.args(["--journal-dir", "journal", "--rail", "127.0.0.1", "--", "touch", "started"]);
    job
}

fn description(cluster: &Cluster) -> Value {
    serde_json::from_slice(&fs::read(cluster.main_file(".plait/backing.json")).unwrap()).unwrap()
}

#[test]
fn a_filesystem_without_hard_links_is_refused_before_the_job_and_checked_only_once() {
    let cluster = Cluster::of(1).local_backing().prepare();
    let is_refused = || {
        let said = job(&cluster, Some("error=EPERM")).is_refused();
        assert!(said.contains("hard links do not work: Operation not permitted"), "{said}");
        assert!(fs::remove_file(cluster.root().join("started")).is_err());
    };
    is_refused();
    assert_eq!(fs::read_dir(&cluster[0].backing).unwrap().count(), 0);
    job(&cluster, None).succeeds();
    fs::remove_file(cluster.root().join("started")).unwrap();

    // As release 1 left it.
    let (checked, mut unchecked) = (description(&cluster), description(&cluster));
    unchecked.as_object_mut().unwrap().remove("home").unwrap();
    fs::write(cluster.main_file(".plait/backing.json"), unchecked.to_string()).unwrap();
    is_refused();
    job(&cluster, None).succeeds();
    assert_eq!(description(&cluster), checked);
    job(&cluster, Some("error=EPERM")).succeeds();
    backing::assert_tidy(&cluster);
}

#[test]
fn a_link_that_turns_out_to_be_symbolic_is_refused() {
    let source = "#include <unistd.h>
        int linkat(int a, const char *from, int b, const char *to, int f) { return symlinkat(from, b, to); }
        int link(const char *from, const char *to) { return symlink(from, to); }";
    let mut cluster = Cluster::of(1).local_backing().prepare();
    fs::write(cluster.root().join("link.c"), source).unwrap();
    cluster.command("cc").args(["-shared", "-fPIC", "-o", "link.so", "link.c"]).succeeds();
    let _view = View::preloaded(&mut cluster, 0, "link.so");
    let said = cluster[0].mount_command().is_refused();
    assert!(said.contains("hard links do not work"), "{said}");
    assert!(!mounts::is_mounted(&cluster[0].mountpoint));
}

#[test]
fn a_file_with_no_mark_of_birth_keeps_its_pointer_and_history_in_another_directory() {
    let mut cluster = Cluster::of(2).local_backing().prepare();
    let _views = [0, 1].map(|rank| View::of(&mut cluster, rank));
    cluster.start_all();
    let plait = |words: &str, path| {
        cluster.command(programs::plait()).args(words.split(' ')).arg(path).succeeds()
    };
    cluster[0].append("queue", "1\n2\n");
    assert_eq!(plait("take", cluster[0].path("queue")), "1\n");
    cluster[0].bash("mkdir other; mv queue other").succeeds();
    assert_eq!(plait("take", cluster[1].path("other/queue")), "2\n");
    assert!(plait("verify", cluster[1].path("other/queue")).contains("1 sound"));
}

#[test]
fn a_lock_that_holds_on_one_node_is_refused_while_another_node_has_a_mount() {
    as_root(|| {
        let mut cluster = Cluster::of(2).local_backing().prepare();
        fs::write(cluster.root().join("table"), "server:/fs / nfs rw,local_lock=flock 0 0\n")
            .unwrap();
        let pretend = r#"mount --bind table /proc/$$/mounts && exec "$@""#;
        for (rank, flag) in cluster.ranks.iter_mut().zip(["false", "true"]) {
            let setting = format!("PLAIT_LOCAL_LOCKS={flag}");
            rank.prefix = ["env", &setting, "sh", "-c", pretend, "sh"].map(Into::into).into();
        }
        cluster.start_all();
        let open = |rank: usize| File::create(cluster[rank].path("lock")).unwrap();
        let lock = |rank| {
            let file = open(rank);
            flock(&file, FlockOperation::LockExclusive)
        };
        assert_eq!(lock(0), Ok(()));

        let mut card: Value =
            serde_json::from_slice(&fs::read(&backing::entries(&cluster, "peers")[0]).unwrap())
                .unwrap();
        let (id, path) = ("f".repeat(32), cluster.main_file(".plait/peers"));
        (card["rank"], card["host"], card["boot"]) =
            (id.clone().into(), "far".into(), "other".into());
        fs::write(path.join(&id), card.to_string()).unwrap();
        assert_eq!((lock(0), lock(1)), (Err(Errno::NOLCK), Ok(())));
        assert_eq!(fcntl_lock(open(0), FlockOperation::LockExclusive), Ok(()));
        let status = cluster[0].plait("status").succeeds();
        assert!(status.contains("local_lock=flock") && status.contains("far"), "{status}");

        fs::remove_file(path.join(id)).unwrap();
        assert_eq!(lock(0), Ok(()));
    });
}

#[test]
fn gc_drops_the_histories_that_it_is_asked_to_unless_they_are_in_use() {
    let cluster = Cluster::of(1).start();
    let script = "mkdir old; for name in old/a old/queue old/open kept; do echo 1 >> $name; done";
    cluster[0].bash(script).succeeds();
    cluster.command(programs::plait()).arg("take").arg(cluster[0].path("old/queue")).succeeds();
    cluster[0].unmount();
    cluster[0].start();
    let _open = cluster[0].open_append("old/open");
    let drop = |path| {
        let mut gc = backing::gc(&cluster);
        gc.args(["--drop-history", "old", "--drop-history", path]);
        gc
    };
    for path in ["..", ".plait/files", "missing"] {
        assert!(drop(path).is_refused().contains(path));
    }
    assert_eq!(backing::entries(&cluster, "files").len(), 4);
    assert!(drop("old/a").succeeds().contains("dropped 1 histories, and kept 2"));
    assert_eq!(backing::entries(&cluster, "files").len(), 3);
    cluster[0].append("old/a", "2\n");
    assert_eq!(cluster[0].read("old/a"), "1\n2\n");
    let verdict =
        cluster.command(programs::plait()).arg("verify").arg(cluster[0].path("old/a")).succeeds();
    assert!(verdict.contains("1 sound"), "{verdict}");
}
