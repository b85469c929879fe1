//! What is done straight to the backing while a file is active, and what clients leave there.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use plaitfs_tests::view::{Fault, View};
use plaitfs_tests::{Cluster, Run, as_root, patience, wait_until};
use rustix::process::Signal;

use crate::{backing, unhurried};

#[test]
fn bytes_appended_to_a_main_file_during_merges_are_kept_and_so_is_every_record() {
    let cluster = Cluster::of(2).local_backing().start();
    let files = [0, 1].map(|rank| cluster[rank].open_append("run.log"));
    let mut outside = File::options().append(true).open(cluster.main_file("run.log")).unwrap();
    let mut appended = 0;
    std::thread::scope(|scope| {
        let write = |(rank, mut file): (usize, &File)| {
            for number in 0..300 {
                file.write_all(format!("<{rank} {number}>\n").as_bytes())
                    .and_then(|()| file.sync_all())
                    .unwrap();
            }
        };
        let writers: Vec<_> =
            files.iter().enumerate().map(|it| scope.spawn(move || write(it))).collect();
        while !writers.iter().all(|writer| writer.is_finished()) {
            appended += outside.write(&[b'#'; 30]).unwrap();
            std::thread::sleep(Duration::from_micros(500));
        }
    });
    drop(files);
    cluster.unmount_all();
    let (main, saved) =
        (fs::read_to_string(cluster.main_file("run.log")).unwrap(), backing::lost(&cluster));
    assert!(!saved.is_empty() && saved.bytes().all(|byte| byte == b'#'), "{saved:?}");
    assert!(backing::entries(&cluster, "lost+found").len() < 10, "each epoch has a file");
    assert_eq!(main.matches('#').count() + saved.len(), appended);
    for rank in 0..2 {
        let own: Vec<_> = main
            .split_inclusive('\n')
            .map(|line| line.trim_start_matches('#'))
            .filter(|line| line.starts_with(&format!("<{rank} ")))
            .collect();
        assert_eq!(own, (0..300).map(|number| format!("<{rank} {number}>\n")).collect::<Vec<_>>());
    }
}

#[test]
fn a_leftover_of_nfs_in_a_state_directory_stops_neither_appends_nor_gc() {
    let cluster = Cluster::of(1).local_backing().start();
    let leave = |inode: u64| {
        let dir = cluster.main_file(".plait/files").join(inode.to_string());
        fs::create_dir(&dir)
            .and_then(|()| fs::write(dir.join(".nfs00000000000a"), "old index"))
            .unwrap();
        dir
    };
    leave(File::create(cluster.main_file("run.log")).unwrap().metadata().unwrap().ino());
    cluster[0].append("run.log", "line\n");
    assert_eq!(cluster[0].read("run.log"), "line\n");
    let (dead, emptied) = (leave(u64::MAX), cluster.main_file(".plait/files/1"));
    fs::create_dir(&emptied).unwrap();
    cluster[0].unmount();
    fs::write(cluster.main_file(".plait/tmp/.nfs00000000000b"), "old pin").unwrap();
    backing::gc(&cluster).succeeds();
    assert!(!dead.exists() && !emptied.exists());
    backing::assert_tidy(&cluster);
}

/// The next truncation of `logs/run.log` moves it, since rank 2 was killed while it owned an epoch.
fn with_an_unconfirmed_writer(cluster: &Cluster, view: &View) -> [File; 2] {
    fs::create_dir(cluster.main_file("logs")).unwrap();
    let mut doomed = cluster[2].open_append("logs/run.log");
    doomed.write_all(b"first\n").and_then(|()| doomed.sync_all()).unwrap();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append("logs/run.log"));
    let failing = view.inject("pread64", Fault::Errno("EIO"));
    doomed.write_all(b"second\n").and_then(|()| doomed.sync_all()).unwrap_err();
    cluster[2].kill();
    drop(failing);
    files[0].write_all(b"third\n").and_then(|()| files[0].sync_all()).unwrap();
    files
}

#[test]
fn a_file_that_was_renamed_far_away_moves_to_a_fresh_inode_under_its_new_name() {
    as_root(|| {
        let mut cluster = unhurried(3).local_backing().prepare();
        let view = View::of(&mut cluster, 2);
        cluster.start_all();
        let [mut file, _other] = with_an_unconfirmed_writer(&cluster, &view);
        let (old, new) = (cluster.main_file("logs/run.log"), cluster.main_file("a/b/kept.log"));
        fs::create_dir_all(new.parent().unwrap()).and_then(|()| fs::rename(&old, &new)).unwrap();
        fs::write(&old, "another file\n").unwrap();
        let before = File::open(&new).unwrap();
        file.set_len(6).unwrap();
        file.write_all(b"last\n").and_then(|()| file.sync_all()).unwrap();
        assert_ne!(new.metadata().unwrap().ino(), before.metadata().unwrap().ino());
        assert_eq!(
            [&new, &old].map(|path| fs::read_to_string(path).unwrap()),
            ["first\nlast\n", "another file\n"]
        );
        assert_eq!(before.metadata().unwrap().len(), 0, "the old inode keeps its room");
    });
}

#[test]
fn an_append_that_finds_the_name_hidden_by_a_move_joins_the_moved_file() {
    as_root(|| {
        let mut cluster = unhurried(3).local_backing().prepare();
        let views = [0, 1, 2].map(|rank| View::of(&mut cluster, rank));
        cluster.start_all();
        let [mover, _other] = with_an_unconfirmed_writer(&cluster, &views[2]);
        let dir = views[0].backing.join("logs");
        // The view hides a file that is open through it, and only then renames another over its name.
        let reader = File::open(cluster[0].path("logs/run.log")).unwrap();
        // The head and the alias are renamed before that.
        let slow = views[0].inject_once("/^rename", Fault::Delay(Duration::from_secs(3)), 4);
        std::thread::scope(|scope| {
            let truncation = scope.spawn(|| mover.set_len(0));
            wait_until("the name is hidden", || !dir.join("run.log").exists());
            let mut file = cluster[1].open_append("logs/run.log");
            file.write_all(b"fresh\n").and_then(|()| file.sync_all()).unwrap();
            truncation.join().unwrap().unwrap();
            drop(slow);
        });
        drop((mover, reader));
        assert_eq!(fs::read_to_string(dir.join("run.log")).unwrap(), "fresh\n");
        wait_until("nothing else is left", || fs::read_dir(&dir).unwrap().count() == 1);
    });
}

#[test]
fn a_move_that_died_after_hiding_the_name_gives_it_back() {
    as_root(|| {
        let mut cluster = unhurried(3).local_backing().prepare();
        let views = [0, 2].map(|rank| View::of(&mut cluster, rank));
        cluster.start_all();
        let [mover, mut other] = with_an_unconfirmed_writer(&cluster, &views[1]);
        let dir = views[0].backing.join("logs");
        let slow = views[0].inject_once("/^rename", Fault::Delay(patience()), 4);
        let reader = File::open(cluster[0].path("logs/run.log")).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| mover.set_len(6).unwrap_err());
            wait_until("the name is hidden", || !dir.join("run.log").exists());
            cluster[0].signal(Signal::KILL);
            views[0].kill();
            drop(slow);
        });
        drop((mover, reader));
        // As the client would at the last close.
        for entry in fs::read_dir(&dir).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().starts_with(".fuse_hidden") {
                fs::remove_file(entry.path()).unwrap();
            }
        }
        other.write_all(b"last\n").and_then(|()| other.sync_all()).unwrap();
        assert_eq!(fs::read_to_string(dir.join("run.log")).unwrap(), "first\nlast\n");
    });
}
