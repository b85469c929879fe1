//! What lock holders and readers are told while records cannot be merged.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use plaitfs_tests::mounts::Tmpfs;
use plaitfs_tests::{Cluster, Run, as_root, wait_until};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const WRITTEN: &str = "#!/bin/sh\n";

/// The first rank has `f` open, and the backing is full until the path that is given is removed.
fn on_a_full_backing() -> (Cluster, Tmpfs, File, PathBuf) {
    let mut cluster = Cluster::of(2).prepare();
    let disk = Tmpfs::new(&cluster, 16);
    cluster.ranks.iter_mut().for_each(|rank| rank.backing = disk.path.clone());
    cluster.start_all();
    let mut file = cluster[0].open_append("f");
    file.write_all(WRITTEN.as_bytes()).and_then(|()| file.sync_all()).unwrap();
    let ballast = disk.path.join("ballast");
    io::copy(&mut io::repeat(1), &mut File::create(&ballast).unwrap()).unwrap_err();
    file.write_all(&[b'#'; 100_000]).unwrap();
    (cluster, disk, file, ballast)
}

#[test]
fn a_lock_is_kept_until_its_holders_records_are_merged() {
    as_root(|| {
        let (cluster, _disk, _file, ballast) = on_a_full_backing();
        let [unlocked, closed] = ["unlocked", "closed"].map(|name| {
            let file = File::create(cluster[0].path(name)).unwrap();
            file.lock().unwrap();
            file
        });
        assert_eq!(unlocked.unlock().unwrap_err().kind(), ErrorKind::StorageFull);
        drop(closed);
        let take = "import fcntl, os, sys
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
os.close(file)";
        let take = |path| cluster.command("python3").args(["-c", take, path]).outcome();
        assert!(take("mount0/ranged").stderr.contains("No space left"));
        assert!(take("mount1/ranged").stderr.contains("BlockingIOError"));
        let rivals = ["unlocked", "closed"].map(|name| File::open(cluster[1].path(name)).unwrap());
        for rival in &rivals {
            assert!(matches!(rival.try_lock(), Err(TryLockError::WouldBlock)));
        }

        fs::remove_file(ballast).unwrap();
        for rival in &rivals {
            wait_until("the lock is free", || rival.try_lock().is_ok());
            assert_eq!(fs::read(cluster.main_file("f")).unwrap().len(), WRITTEN.len() + 100_000);
        }
        wait_until("the range is free", || take("mount1/ranged").status.success());
    });
}

#[test]
fn a_reader_gets_what_is_written_and_then_the_error() {
    as_root(|| {
        let (cluster, _disk, _file, ballast) = on_a_full_backing();
        let (mut reader, mut text) = (File::open(cluster[1].path("f")).unwrap(), Vec::new());
        assert_eq!(reader.read_to_end(&mut text).unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(text, WRITTEN.as_bytes());
        assert_eq!(seek(&reader, SeekFrom::Data(0)), Ok(0));
        assert_eq!(seek(&reader, SeekFrom::Hole(0)), Err(Errno::NOSPC));
        assert_eq!(seek(&reader, SeekFrom::Data(text.len() as u64)), Err(Errno::NOSPC));
        drop(reader);
        fs::set_permissions(cluster.main_file("f"), fs::Permissions::from_mode(0o755)).unwrap();
        for command in ["cat f > ../copy", "cp f ../copy", "tar cf ../copy f", "./f"] {
            let outcome = cluster[1].bash(command).outcome();
            let told = !outcome.status.success()
                && ["No space left", "shrank"].iter().any(|why| outcome.stderr.contains(why));
            assert!(told, "{command}: {outcome:?}");
        }

        fs::remove_file(ballast).unwrap();
        let mut reader = File::open(cluster[1].path("f")).unwrap();
        let len = (WRITTEN.len() + 100_000) as u64;
        assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), len);
        assert_eq!(reader.metadata().unwrap().len(), len);
    });
}

#[test]
fn a_truncation_fails_if_it_reaches_into_records_that_cannot_be_merged() {
    as_root(|| {
        let (cluster, _disk, file, ballast) = on_a_full_backing();
        let len = WRITTEN.len() as u64;
        assert_eq!(file.set_len(len + 20).unwrap_err().kind(), ErrorKind::StorageFull);
        file.set_len(len).unwrap();
        fs::remove_file(ballast).unwrap();
        file.sync_all().unwrap();
        assert_eq!(cluster[1].read("f"), WRITTEN);
    });
}

#[test]
fn a_reader_of_a_removed_file_is_told_that_its_records_were_dropped() {
    as_root(|| {
        let (cluster, disk, file, _ballast) = on_a_full_backing();
        let readers = [0, 1].map(|rank| File::open(cluster[rank].path("f")).unwrap());
        let editor = File::options().write(true).open(cluster[1].path("f")).unwrap();
        drop(file);
        fs::remove_file(cluster[0].path("f")).unwrap();
        let states = || fs::read_dir(disk.path.join(".plait/files")).unwrap().count();
        wait_until("the file is dropped", || states() == 0);
        let edits = [
            editor.set_len(30),
            editor.write_all_at(b"x", 0),
            editor.set_modified(SystemTime::now()),
        ];
        assert_eq!(edits.map(|edit| edit.unwrap_err().kind()), [ErrorKind::StorageFull; 3]);
        for mut reader in readers {
            let outcome = reader.read_to_end(&mut Vec::new());
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::StorageFull);
        }
    });
}
