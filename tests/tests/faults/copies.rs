//! A copy of a backing keeps who wrote what, and how far each queue was taken, but is a backing of its own.

use std::fs;
use std::path::{Path, PathBuf};

use plaitfs_tests::{Cluster, Run, programs};

use crate::backing;

/// Each makes `copy` of `$0`.
const COPIERS: [&str; 3] = [
    "cp -a \"$0\" copy",
    "mkdir copy; tar c -C \"$0\" . | tar x -C copy",
    // A second link to each file, the indexes too.
    "cp -al \"$0\" copy",
];
const LOGS: [&str; 4] = ["a.log", "a.log.1", "deep/er/b.log", "twin.log"];

pub fn plait(cluster: &Cluster, words: &str, path: impl AsRef<Path>) -> String {
    cluster.command(programs::plait()).args(words.split(' ')).arg(path.as_ref()).succeeds()
}

pub fn copy(cluster: &Cluster, script: &str, original: &Path) -> PathBuf {
    let script = format!("rm -rf copy; {script}");
    cluster.command("sh").args(["-ec", &script]).arg(original).succeeds();
    cluster.root().join("copy")
}

/// With a log that was rotated at rest, two with the same bytes, and queues with and without an index.
fn used(ranks: usize) -> Cluster {
    let cluster = Cluster::of(ranks).local_backing().start();
    let script = "mkdir -p deep/er; echo head >> a.log; echo old >> a.log; seq 5 > queue
        seq 3 >> deep/er/b.log; SLURM_PROCID=7 seq 3 >> twin.log";
    cluster[0].bash(script).succeeds();
    cluster.unmount_all();
    cluster[0].start();
    cluster[0].bash("mv a.log a.log.1; echo head >> a.log; echo new >> a.log").succeeds();
    for queue in ["queue", "deep/er/b.log"] {
        assert_eq!(plait(&cluster, "take", cluster[0].path(queue)), "1\n");
    }
    cluster[0].unmount();
    cluster
}

fn histories(cluster: &Cluster, top: &Path) -> [String; 4] {
    LOGS.map(|name| plait(cluster, "log --json", top.join(name)))
}

#[test]
fn histories_and_pointers_work_in_a_copy_before_and_after_ranks_mount_it_together() {
    let mut cluster = used(3);
    let original = cluster[0].backing.clone();
    let before = histories(&cluster, &original);
    assert!(before[3].contains("\"task\":7") && !before[2].contains("\"task\":7"), "{before:?}");
    for copier in COPIERS {
        let copy = copy(&cluster, copier, &original);
        assert_eq!(histories(&cluster, &copy), before, "{copier}");
        assert!(plait(&cluster, "verify", copy.join("a.log.1")).contains("2 sound"), "{copier}");
        let mut export = cluster.command(programs::plait());
        let exported = export.arg("export").arg(copy.join("a.log")).arg("copy/a.bp").outcome();
        assert!(exported.status.success() && !exported.stderr.contains("index"), "{exported:?}");
        cluster.ranks.iter_mut().for_each(|rank| rank.backing = copy.clone());
        cluster.start_all();
        assert_eq!(histories(&cluster, &cluster[1].mountpoint), before, "{copier}");
        for queue in ["queue", "deep/er/b.log"] {
            assert_eq!(plait(&cluster, "take", cluster[2].path(queue)), "2\n", "{copier}");
        }
        if !copier.contains("-al") {
            cluster.on_every_rank("echo more >> a.log.1");
            assert!(plait(&cluster, "verify", cluster[0].path("a.log.1")).contains("5 sound"));
        }
        cluster.unmount_all();
        backing::assert_tidy(&cluster);
        assert_eq!(backing::entries(&cluster, "lost+found"), [] as [PathBuf; 0], "{copier}");
        assert_eq!(histories(&cluster, &original), before, "{copier}");
    }
}

#[test]
fn a_file_that_differs_from_the_one_that_had_its_path_gets_neither_its_history_nor_its_pointer() {
    let mut cluster = used(1);
    let changes = "; seq 4 6 > copy/deep/er/b.log; touch -d yesterday copy/queue";
    let copy = copy(&cluster, &(COPIERS[0].to_owned() + changes), &cluster[0].backing);
    let verify = cluster.command(programs::plait()).arg("verify").arg(copy.join(LOGS[2])).outcome();
    assert!(!verify.status.success() && format!("{verify:?}").contains("no index"), "{verify:?}");
    cluster.ranks[0].backing = copy;
    cluster[0].start();
    let said = fs::read_to_string(&cluster[0].log).unwrap();
    assert!(said.contains("1 indexes fit no file") && said.contains("2 pointers fit no"), "{said}");
    assert_eq!(plait(&cluster, "take", cluster[0].path(LOGS[2])), "4\n");
    assert_eq!(plait(&cluster, "take", cluster[0].path("queue")), "1\n");
}

#[test]
fn a_mount_that_fails_at_any_rename_leaves_a_copy_that_can_be_read_and_mounted() {
    let mut cluster = used(1);
    let original = cluster[0].backing.clone();
    let before = histories(&cluster, &original);
    for nth in 1.. {
        cluster.ranks[0].backing = copy(&cluster, COPIERS[0], &original);
        let mut strace = cluster.command("strace");
        strace.args(["-fqq", "-o", "/dev/null", "-e"]);
        strace.arg(format!("inject=renameat,renameat2:error=EIO:when={nth}+"));
        let gc = backing::gc(&cluster);
        let said = strace.arg(gc.get_program()).args(gc.get_args()).outcome().stderr;
        assert_eq!(histories(&cluster, &cluster[0].backing), before, "{nth}: {said}");
        cluster[0].start();
        assert_eq!(histories(&cluster, &cluster[0].mountpoint), before, "{nth}: {said}");
        for queue in ["queue", "deep/er/b.log"] {
            assert_eq!(plait(&cluster, "take", cluster[0].path(queue)), "2\n", "{nth}: {said}");
        }
        cluster[0].unmount();
        if said.contains("it keeps") {
            assert!(nth > 8, "only {nth} renames were tried");
            break;
        }
    }
}

#[test]
fn a_copy_never_takes_the_journal_of_the_original() {
    let mut cluster = crate::unhurried(1).local_backing().start();
    cluster[0].append("a.log", "one\n");
    cluster[0].sync();
    cluster[0].append("a.log", "two\n");
    cluster[0].kill();
    let original = cluster[0].backing.clone();
    cluster.ranks[0].backing = copy(&cluster, COPIERS[0], &original);
    let said = backing::plait(&cluster, "recover").args(["--rail", "127.0.0.1"]).outcome();
    assert!(
        said.stdout.contains("no dead rank") && said.stderr.contains("1 files were active"),
        "{said:?}"
    );
    assert!(backing::recover(&cluster, 0).is_refused().contains("belongs to another backing"));
    assert!(plait(&cluster, "verify", cluster.main_file("a.log")).contains("1 sound"));
    assert_eq!(fs::read_to_string(cluster.main_file("a.log")).unwrap(), "one\n");
    cluster.ranks[0].backing = original;
    cluster[0].start();
    assert_eq!(cluster[0].read("a.log"), "one\ntwo\n");
}
