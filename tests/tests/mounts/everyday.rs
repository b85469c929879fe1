//! Operations other than appends pass through to the backing.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use plaitfs_tests::Cluster;

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn files_are_created_overwritten_and_truncated() {
    let cluster = Cluster::of(2).start();
    fs::write(cluster[0].path("a"), "hello world").unwrap();
    assert_eq!(cluster[1].read("a"), "hello world");
    let file = File::options().write(true).open(cluster[1].path("a")).unwrap();
    file.write_all_at(b"WORLD!", 6).unwrap();
    file.sync_all().unwrap();
    assert_eq!(cluster[0].read("a"), "hello WORLD!");
    file.set_len(5).unwrap();
    assert_eq!(cluster[0].read("a"), "hello");
    assert_eq!(fs::read(cluster.main_file("a")).unwrap(), b"hello");
    let again = File::create_new(cluster[0].path("a"));
    assert_eq!(again.unwrap_err().kind(), ErrorKind::AlreadyExists);
}

#[test]
fn directories_renames_modes_and_symlinks_reach_the_backing() {
    let cluster = Cluster::of(1).start();
    let rank = &cluster[0];
    fs::create_dir_all(rank.path("d/e")).unwrap();
    fs::write(rank.path("d/e/a"), "text").unwrap();
    fs::rename(rank.path("d/e/a"), rank.path("d/b c")).unwrap();
    fs::set_permissions(rank.path("d/b c"), Permissions::from_mode(0o640)).unwrap();
    symlink("b c", rank.path("d/link")).unwrap();
    fs::rename(rank.path("d"), rank.path("moved")).unwrap();
    for top in [rank.path("moved"), cluster.main_file("moved")] {
        assert_eq!(names(&top), ["b c", "e", "link"]);
        assert_eq!(fs::read_link(top.join("link")).unwrap(), Path::new("b c"));
        assert_eq!(fs::read(top.join("link")).unwrap(), b"text");
        assert_eq!(fs::metadata(top.join("b c")).unwrap().permissions().mode() & 0o777, 0o640);
    }
    let not_empty = fs::remove_dir(rank.path("moved")).unwrap_err();
    assert_eq!(not_empty.kind(), ErrorKind::DirectoryNotEmpty);
    fs::remove_dir_all(rank.path("moved")).unwrap();
    assert_eq!(names(&rank.backing), [".plait"]);
}

#[test]
fn the_state_directory_is_hidden_and_cannot_be_replaced() {
    let cluster = Cluster::of(1).start();
    let (rank, state) = (&cluster[0], cluster[0].path(".plait"));
    fs::create_dir(rank.path("d")).unwrap();
    assert_eq!(names(&rank.mountpoint), ["d"]);
    assert_eq!(names(&state), [""; 0]);
    assert_eq!(fs::metadata(state.join("files")).unwrap_err().kind(), ErrorKind::NotFound);
    assert!(fs::remove_dir(&state).is_err());
    assert!(fs::create_dir(&state).is_err());
    assert!(fs::rename(rank.path("d"), &state).is_err());
    assert_eq!(names(&rank.backing), [".plait", "d"]);
}

#[test]
fn appends_follow_what_a_file_held_before_the_mount() {
    let cluster = Cluster::of(1).prepare();
    fs::write(cluster.main_file("old.log"), "before\n").unwrap();
    cluster.start_all();
    cluster[0].append("old.log", "after\n");
    assert_eq!(fs::metadata(cluster[0].path("old.log")).unwrap().len(), 13);
    assert_eq!(cluster[0].read("old.log"), "before\nafter\n");
}

#[test]
fn pending_appends_follow_a_rename() {
    let cluster = Cluster::of(2).start();
    cluster[0].append("run.log", "old\n");
    fs::rename(cluster[1].path("run.log"), cluster[1].path("run.log.1")).unwrap();
    cluster[0].append("run.log", "new\n");
    assert_eq!(cluster[1].read("run.log.1"), "old\n");
    assert_eq!(cluster[1].read("run.log"), "new\n");
}

#[test]
fn a_truncation_drops_the_appends_before_it_and_none_after() {
    let cluster = Cluster::of(2).start();
    cluster[0].append("run.log", "dropped\n");
    File::create(cluster[1].path("run.log")).unwrap();
    cluster[0].append("run.log", "kept\n");
    assert_eq!(cluster[1].read("run.log"), "kept\n");
}

#[test]
fn a_file_made_again_holds_none_of_the_unlinked_one() {
    let cluster = Cluster::of(2).start();
    cluster[0].append("run.log", "first file\n");
    fs::remove_file(cluster[1].path("run.log")).unwrap();
    cluster[0].append("run.log", "second file\n");
    cluster.unmount_all();
    assert_eq!(fs::read_to_string(cluster.main_file("run.log")).unwrap(), "second file\n");
}
