//! A backing, or a journal's disk, with no room left.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use plaitfs_tests::mounts::{Tmpfs, is_mounted};
use plaitfs_tests::records::{Record, Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, as_root, wait_until};

fn on_small_backing() -> (Cluster, Tmpfs) {
    let config = "journal.max_size = '8MiB'";
    let mut cluster = Cluster::of(1).config(config).prepare();
    let disk = Tmpfs::new(&cluster, 48);
    cluster.ranks[0].backing = disk.path.clone();
    cluster.start_all();
    (cluster, disk)
}

/// Takes all the room that is left, and returns the file that has it.
fn fill(disk: &Tmpfs) -> PathBuf {
    let path = disk.path.join("ballast");
    assert_no_space(io::copy(&mut io::repeat(1), &mut File::create(&path).unwrap()));
    path
}

#[track_caller]
fn assert_no_space(outcome: io::Result<impl Debug>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull, "{error}");
}

#[test]
fn a_full_backing_fails_every_sync_keeps_the_journal_and_resumes_by_itself() {
    as_root(|| {
        let (cluster, disk) = on_small_backing();
        let (rank, mut writer) = (&cluster[0], Writer::new(0));
        let file = rank.open_append("out.bin");
        writer.append(&file, 1000);
        file.sync_all().unwrap();
        let ballast = fill(&disk);
        (0..10).for_each(|_| writer.append(&file, 200_000));
        assert_no_space(file.sync_all());
        drop(file);
        for subcommand in ["sync", "unmount"] {
            let error = rank.plait(subcommand).is_refused();
            assert!(error.contains("No space left"), "{error}");
        }
        let status = rank.status();
        assert!(is_mounted(&rank.mountpoint) && status.backlog_bytes > 0, "{status:?}");
        assert!(status.last_error.is_some_and(|error| error.contains("No space left")));

        fs::remove_file(ballast).unwrap();
        wait_until("the backlog is merged", || rank.status().backlog_bytes == 0);
        assert_complete(&cluster.main_file("out.bin"), &[11]);
        rank.unmount();
    });
}

#[test]
fn write_fails_once_the_journal_is_full_too_and_loses_nothing_that_it_took() {
    as_root(|| {
        let (cluster, disk) = on_small_backing();
        let mut file = cluster[0].open_append("out.bin");
        let ballast = fill(&disk);
        let record = |sequence| Record { writer: 0, sequence, length: 100_000 }.bytes();
        let mut taken = 0;
        assert_no_space(
            (0..200)
                .try_for_each(|sequence| file.write_all(&record(sequence)).map(|()| taken += 1)),
        );
        assert!(taken >= 40, "an 8 MiB journal took only {taken} records");

        fs::remove_file(ballast).unwrap();
        wait_until("there is room again", || file.write_all(&record(taken)).is_ok());
        file.sync_all().unwrap();
        assert_complete(&cluster.main_file("out.bin"), &[taken + 1]);
    });
}

#[test]
fn unlink_and_truncate_make_room_on_a_full_backing() {
    as_root(|| {
        let (cluster, disk) = on_small_backing();
        let rank = &cluster[0];
        let [mut truncated, removed] = ["truncated", "removed"].map(|name| {
            let mut file = rank.open_append(name);
            file.write_all(&[1; 1_000_000]).and_then(|()| file.sync_all()).unwrap();
            file
        });
        drop(removed);
        let room = || rustix::fs::statvfs(&disk.path).unwrap().f_bavail;
        fill(&disk);
        fs::remove_file(rank.path("removed")).unwrap();
        wait_until("the removed file's room is free", || room() > 200);

        fill(&disk);
        truncated.set_len(0).unwrap();
        truncated.write_all(b"again").and_then(|()| truncated.sync_all()).unwrap();
        assert_eq!(fs::read_to_string(cluster.main_file("truncated")).unwrap(), "again");
    });
}

#[test]
fn truncate_works_on_a_full_backing_while_records_are_stuck() {
    as_root(|| {
        let (cluster, disk) = on_small_backing();
        let mut file = cluster[0].open_append("runaway");
        file.write_all(&[1; 1_000_000]).and_then(|()| file.sync_all()).unwrap();
        fill(&disk);
        (0..3).for_each(|_| file.write_all(&[2; 1_000_000]).unwrap());
        assert_no_space(file.sync_all());
        File::create(cluster[0].path("runaway")).unwrap();
        file.write_all(b"again").and_then(|()| file.sync_all()).unwrap();
        assert_eq!(fs::read_to_string(cluster.main_file("runaway")).unwrap(), "again");
    });
}

#[test]
fn a_full_journal_disk_fails_or_slows_writes_and_kills_nothing() {
    as_root(|| {
        let mut cluster = Cluster::of(1).config("journal.max_size = '16MiB'").prepare();
        let disk = Tmpfs::new(&cluster, 8);
        cluster.ranks[0].journal = disk.path.join("journal");
        cluster.start_all();
        let ballast = fill(&disk);
        let mut file = cluster[0].open_append("out.bin");
        assert_no_space(file.write(b"refused"));

        // The disk is still smaller than the journal may grow, and than the output.
        fs::remove_file(ballast).unwrap();
        let mut writer = Writer::new(0);
        (0..100).for_each(|_| writer.append(&file, 200_000));
        drop(file);
        cluster.unmount_all();
        assert_complete(&cluster.main_file("out.bin"), &[100]);
    });
}
