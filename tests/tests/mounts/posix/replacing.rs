//! Names and inode numbers that pass from one file to another.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use plaitfs_tests::{Cluster, wait_until};
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};

fn make(path: &Path, kind: FileType) {
    match kind {
        FileType::Directory => fs::create_dir(path).unwrap(),
        FileType::Symlink => symlink("target", path).unwrap(),
        kind => mknodat(CWD, path, kind, Mode::RWXU, 0).unwrap(),
    }
}

fn remove(path: &Path) {
    fs::remove_file(path).or_else(|_| fs::remove_dir(path)).unwrap();
}

/// Reuse cannot be forced, but ext4 and XFS nearly always give out the number that was freed last.
#[test]
fn a_descriptor_of_any_kind_of_file_never_reaches_the_next_one_with_its_number() {
    use FileType::{Directory, Fifo, RegularFile, Socket, Symlink};
    let cluster = Cluster::of(2).local_backing().start();
    let kinds = [RegularFile, Directory, Symlink, Fifo, Socket];
    let pairs = kinds.into_iter().flat_map(|old| kinds.map(|new| (old, new)));
    for (remover, (old, new)) in pairs.flat_map(|pair| [(0, pair), (1, pair)]) {
        let (name, main) = (cluster[0].path("name"), cluster.main_file("name"));
        make(&main, old);
        let how = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let held = File::from(rustix::fs::open(&name, how, Mode::empty()).unwrap());
        remove(&cluster[remover].path("name"));
        make(&main, new);

        let at = format!("{old:?}, then {new:?}, removed on rank {remover}");
        let describe = |path| fs::symlink_metadata(path).map(|it| (it.ino(), it.mode())).unwrap();
        let made = describe(&main);
        assert_eq!(describe(&name), made, "{at}");
        assert_eq!(held.metadata().map_or(0, |meta| meta.nlink()), 0, "{at}");
        let through = format!("/proc/self/fd/{}", held.as_raw_fd());
        let _ = fs::set_permissions(through, fs::Permissions::from_mode(0o1));
        assert_eq!(describe(&main), made, "{at}");
        remove(&main);
    }
}

#[test]
fn a_descriptor_of_a_removed_file_does_not_reach_the_pin_of_the_next_one() {
    let cluster = Cluster::of(2).local_backing().start();
    for round in 0..10 {
        fs::write(cluster.main_file("old"), "").unwrap();
        let how = OFlags::PATH | OFlags::CLOEXEC;
        let held = rustix::fs::open(cluster[0].path("old"), how, Mode::empty()).unwrap();
        fs::remove_file(cluster[1].path("old")).unwrap();
        cluster[1].append(format!("new{round}"), "precious");
        let _ = fs::write(format!("/proc/self/fd/{}", held.as_raw_fd()), "stray");
        assert_eq!(cluster[0].read(format!("new{round}")), "precious");
    }
}

#[test]
fn an_open_file_can_be_read_after_another_rank_has_replaced_it() {
    let cluster = Cluster::of(2).start();
    fs::write(cluster[0].path("state"), "old").unwrap();
    let reader = File::open(cluster[1].path("state")).unwrap();
    fs::write(cluster[0].path("next"), "newer").unwrap();
    fs::rename(cluster[0].path("next"), cluster[0].path("state")).unwrap();
    assert_eq!(cluster[1].read("state"), "newer");
    for _ in 0..2 {
        assert_eq!(reader.metadata().map(|meta| (meta.nlink(), meta.len())).unwrap(), (0, 3));
    }
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
}

#[test]
fn a_file_or_link_that_keeps_being_replaced_can_always_be_used() {
    let cluster = Cluster::of(2).local_backing().start();
    fs::write(cluster[0].path("state"), "whole").unwrap();
    symlink("state", cluster[0].path("current")).unwrap();
    let (publisher, readers) = (&cluster[0], &cluster.ranks);
    std::thread::scope(|scope| {
        let publishing = scope.spawn(move || {
            for _ in 0..1000 {
                fs::write(publisher.path("next"), "whole").unwrap();
                fs::rename(publisher.path("next"), publisher.path("state")).unwrap();
                symlink("state", publisher.path("next")).unwrap();
                fs::rename(publisher.path("next"), publisher.path("current")).unwrap();
            }
        });
        while !publishing.is_finished() {
            for rank in readers {
                assert_eq!(rank.read("state"), "whole");
                assert_eq!(fs::metadata(rank.path("state")).unwrap().len(), 5);
                assert_eq!(rank.read("current"), "whole");
            }
        }
    });
    wait_until("no rank holds a version open", || {
        let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let mut all = readers.iter().flat_map(|rank| descriptors(rank.pid()));
        !all.any(|fd| {
            fs::read_link(fd.path()).is_ok_and(|file| file.to_string_lossy().contains("/state"))
        })
    });
}
