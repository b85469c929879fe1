//! What befalls a record that has outgrown the journal, before it is merged.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use plaitfs_tests::programs::plait;
use plaitfs_tests::view::{Fault, View};
use plaitfs_tests::{Cluster, Run, as_root, wait_until};
use rustix::io::Errno;

use crate::short_deadline;

const LEN: usize = 20 << 20;

fn contents() -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// With its writer, which has not closed the file.
fn spilled() -> (Cluster, File) {
    let cluster = Cluster::of(2).config("journal.max_size = '8MiB'").start();
    let mut file = cluster[0].open_append("a.gz");
    contents().chunks(100_000).for_each(|piece| file.write_all(piece).unwrap());
    (cluster, file)
}

fn only_entry(cluster: &Cluster, dir: &str) -> PathBuf {
    let entries = fs::read_dir(cluster.main_file(".plait").join(dir)).unwrap();
    let [entry] = entries.flatten().collect::<Vec<_>>().try_into().unwrap();
    entry.path()
}

#[test]
fn it_outlives_its_daemon() {
    let (cluster, file) = spilled();
    cluster[0].kill();
    drop(file);
    cluster[0].start();
    cluster.unmount_all();
    assert!(fs::read(cluster.main_file("a.gz")).unwrap() == contents());
    assert_eq!(fs::read_dir(cluster.main_file(".plait/spills")).unwrap().count(), 0);
}

#[test]
fn gc_keeps_its_start_for_a_dead_rank_and_saves_it_if_the_journal_is_lost() {
    let (cluster, file) = spilled();
    cluster[0].kill();
    drop(file);
    let gc = |options: &[&str]| {
        let mut gc = cluster.command(plait());
        gc.arg("gc").arg(&cluster[1].backing).args(["--rail", "127.0.0.1"]).args(options).succeeds()
    };
    gc(&[]);
    let start = fs::read(only_entry(&cluster, "spills")).unwrap();
    gc(&["--forget", "all"]);
    assert!(start.len() > LEN / 2 && contents().starts_with(&start));
    assert!(fs::read(only_entry(&cluster, "lost+found")).unwrap() == start);
}

#[test]
fn the_loss_of_its_start_fails_the_sync_and_holds_up_nobody() {
    let (cluster, mut file) = spilled();
    file.write_all(b"the end").unwrap();
    // Whatever the spiller was doing, it is done by the time that a fresh daemon has the journal.
    cluster[0].kill();
    drop(file);
    fs::remove_file(only_entry(&cluster, "spills")).unwrap();
    cluster[0].start();
    cluster[1].append("a.gz", "other");
    assert!(cluster[0].plait("unmount").is_refused().contains("a.gz"));
    assert_eq!(cluster[1].read("a.gz"), "other");
    assert!(fs::read(only_entry(&cluster, "lost+found")).unwrap().ends_with(b"the end"));
}

#[test]
fn readers_get_no_end_of_file_while_its_start_cannot_be_read() {
    as_root(|| {
        let config = short_deadline() + "journal.max_size = '8MiB'";
        let mut cluster = Cluster::of(2).config(&config).prepare();
        let view = View::of(&mut cluster, 0);
        cluster.start_all();
        let mut file = cluster[0].open_append("a.gz");
        contents().chunks(100_000).for_each(|piece| file.write_all(piece).unwrap());
        let fault = view.inject("pread64", Fault::Errno("EIO"));
        drop(file);
        let read = || fs::read(cluster[1].path("a.gz"));
        assert_eq!(
            read().map(|bytes| bytes.len()).unwrap_err().raw_os_error(),
            Some(Errno::IO.raw_os_error())
        );
        drop(fault);
        wait_until("the record is merged", || read().is_ok_and(|bytes| bytes == contents()));
    });
}
