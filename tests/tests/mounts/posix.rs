//! The rest of the filesystem, across ranks and on files that are being appended to.

mod caching;
mod directories;
mod replacing;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use plaitfs_tests::{Cluster, Run, programs, wait_until};

#[test]
fn links_attributes_and_times_work_on_a_file_with_pending_appends() {
    let cluster = Cluster::of(2).local_backing().start();
    cluster[0].append("a.log", "one\n");
    let script = r#"ln a.log b.log; echo two >> b.log; chmod 640 a.log; touch -d @1000000000 b.log
        python3 -c 'import os; os.setxattr("a.log", "user.note", b"hi"); print(os.listxattr("b.log"), os.getxattr("b.log", "user.note"))'"#;
    assert_eq!(cluster[1].bash(script).succeeds(), "['user.note'] b'hi'\n");
    assert_eq!(cluster[0].bash("stat -c '%h %a %Y %s' a.log").succeeds(), "2 640 1000000000 8\n");
    cluster.unmount_all();
    let meta = fs::metadata(cluster.main_file("a.log")).unwrap();
    assert_eq!((meta.nlink(), meta.mtime(), meta.len()), (2, 1_000_000_000, 8));
}

#[test]
fn fallocate_and_holes_follow_pending_appends() {
    let cluster = Cluster::of(2).local_backing().start();
    cluster[0].append("f", "abcdef");
    cluster[1]
        .bash("fallocate -l 3 f; fallocate -l 8 f; fallocate -p -o 1 -l 2 f; truncate -s 1G sparse")
        .succeeds();
    cluster[0].append("f", "g");
    cluster[0].append("sparse", "end");
    assert_eq!(cluster[1].read("f"), "a\0\0def\0\0g");
    assert_eq!(cluster[1].bash("tail -c 3 sparse").succeeds(), "end");
    assert!(fs::metadata(cluster.main_file("sparse")).unwrap().blocks() < 100);
    let sizes = |dir| rustix::fs::statvfs(dir).map(|fs| (fs.f_blocks, fs.f_frsize)).unwrap();
    assert_eq!(sizes(&cluster[0].mountpoint), sizes(&cluster[0].backing));
}

#[test]
fn programs_run_from_the_mount_and_map_its_files() {
    let cluster = Cluster::of(2).start();
    cluster[0].bash("cat /bin/echo >> prog; chmod +x prog; printf hello > mapped").succeeds();
    let script = r#"./prog ran; python3 -c 'import mmap; f = open("mapped", "r+b"); m = mmap.mmap(f.fileno(), 0); m[0:1] = b"J"; m.flush()'"#;
    assert_eq!(cluster[1].bash(script).succeeds(), "ran\n");
    assert_eq!(cluster[0].read("mapped"), "Jello");
}

#[test]
fn an_unlinked_file_stays_usable_and_then_leaves_nothing() {
    let cluster = Cluster::of(2).local_backing().start();
    let mut writer = cluster[0].open_append("gone");
    let mut reader = File::open(cluster[1].path("gone")).unwrap();
    writer.write_all(b"before ").unwrap();
    fs::remove_file(cluster[1].path("gone")).unwrap();
    writer.write_all(b"after").unwrap();
    assert_eq!(writer.metadata().map(|meta| (meta.nlink(), meta.len())).unwrap(), (0, 12));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "before after");
    drop((reader, writer));
    cluster.unmount_all();
    for dir in ["files", "lost+found"] {
        assert_eq!(
            fs::read_dir(cluster.main_file(".plait").join(dir)).unwrap().count(),
            0,
            "in {dir}"
        );
    }
}

#[test]
fn a_file_that_is_made_read_only_still_gets_its_open_writers_records() {
    let cluster = Cluster::of(2).start();
    let mut file = cluster[0].open_append("ro");
    fs::set_permissions(cluster[1].path("ro"), fs::Permissions::from_mode(0o444)).unwrap();
    file.write_all(b"late").unwrap();
    assert_eq!(cluster[1].read("ro"), "late");
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o444);
}

#[test]
fn huge_directories_and_names_that_are_not_utf8_are_listed_and_appended_to() {
    let cluster = Cluster::of(2).local_backing().start();
    let mut names: Vec<_> = (0..20_000).map(|number| format!("file-{number}").into()).collect();
    names.iter().for_each(|name| drop(File::create(cluster.main_file(name)).unwrap()));
    let odd = OsStr::from_bytes(b"caf\xe9 \n\"$(x).log");
    cluster[0].append(odd, "text\n");
    assert_eq!(cluster[1].read(odd), "text\n");
    let mut listed: Vec<_> = fs::read_dir(&cluster[1].mountpoint)
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    names.push(odd.to_owned());
    names.sort();
    listed.sort();
    assert!(listed == names);
}

#[test]
fn exactly_one_rank_wins_each_exclusive_create() {
    let cluster = Cluster::of(3).start();
    let wins: Vec<usize> = std::thread::scope(|scope| {
        let race = |rank: &plaitfs_tests::Rank| {
            let created = |n| File::create_new(rank.path(format!("f{n}"))).is_ok();
            let linked = |n| std::os::unix::fs::symlink("x", rank.path(format!("l{n}"))).is_ok();
            (0..100).map(|n| usize::from(created(n)) + usize::from(linked(n))).sum()
        };
        let racers: Vec<_> =
            cluster.ranks.iter().map(|rank| scope.spawn(move || race(rank))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(wins.iter().sum::<usize>(), 200);
}

#[test]
fn changes_made_directly_between_mounts_are_taken_as_they_are() {
    let cluster = Cluster::of(1).prepare();
    let mut expected = String::new();
    for change in [
        "echo direct >> f.log",
        "sed -i s/direct/edited/ f.log",
        "truncate -s 3 f.log",
        "rm f.log; echo new > f.log",
        ":",
    ] {
        cluster[0].start();
        assert_eq!(fs::read_to_string(cluster[0].path("f.log")).unwrap_or_default(), expected);
        cluster[0].append("f.log", "mounted\n");
        cluster[0].unmount();
        assert_eq!(fs::read_to_string(cluster.main_file("f.log")).unwrap(), expected + "mounted\n");
        cluster.command("bash").args(["-ec", change]).current_dir(&cluster[0].backing).succeeds();
        expected = fs::read_to_string(cluster.main_file("f.log")).unwrap();
    }
}

#[test]
fn a_lone_writer_is_merged_without_being_asked() {
    let cluster = Cluster::of(1).local_backing().start();
    cluster[0].append("f.log", "line\n");
    wait_until("the file is merged and at rest", || {
        fs::metadata(cluster.main_file("f.log"))
            .is_ok_and(|meta| (meta.len(), meta.nlink()) == (5, 1))
    });
}

#[test]
fn tar_rsync_and_cp_copy_a_tree_in_and_out_unchanged() {
    let cluster = Cluster::of(2).local_backing().start();
    let describe = "(cd $1; find . -mindepth 1 -printf '%p %y %m %n %l %Ts\n' | sort; find . -type f | sort | xargs cksum)";
    let script = format!(
        "describe() {{ {describe}; }}
        mkdir -p tree/deep/er; cd tree; seq 50000 > deep/numbers; ln deep/numbers hard; ln -s deep/er link; mkfifo pipe
        truncate -s 5M deep/er/sparse; echo secret > private; chmod 400 private; touch -hd @1234567890 link private; cd ..
        mkdir mount0/tar; tar -C tree -c . | tar -C mount0/tar -xp; rsync -aH tree/ mount0/rsync; cp -a tree mount0/cp
        for copy in tar rsync cp; do diff <(describe tree) <(describe mount1/$copy); done
        echo pending >> mount0/cp/log.txt
        cp -a mount1/cp out; rm -r mount1/cp; cat out/log.txt"
    );
    assert_eq!(
        cluster.command("bash").args(["-euo", "pipefail", "-c", &script]).succeeds(),
        "pending\n"
    );
}

#[test]
fn mpi_io_writes_through_two_mounts() {
    let cluster = Cluster::of(2).start();
    let program = r#"#include <mpi.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            int rank, failed = 0; char path[64], line[8]; MPI_File f;
            MPI_Init(&argc, &argv); MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            for (int shared = 0; shared < 2; shared++) {
                snprintf(path, sizeof path, "mount%d/%s", rank, shared ? "shared" : "at_all");
                failed |= MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &f);
                for (int i = 0; i < 50; i++) {
                    snprintf(line, sizeof line, "%03d\n", 2 * i + rank);
                    failed |= shared ? MPI_File_write_shared(f, line, 4, MPI_CHAR, MPI_STATUS_IGNORE)
                        : MPI_File_write_at_all(f, 4 * (2 * i + rank), line, 4, MPI_CHAR, MPI_STATUS_IGNORE);
                }
                failed |= MPI_File_close(&f);
            }
            MPI_Finalize(); return failed != 0;
        }"#;
    fs::write(cluster.root().join("io.c"), program).unwrap();
    cluster.command(programs::open_mpi("mpicc")).args(["-o", "io", "io.c"]).succeeds();
    let mut mpirun = cluster.mpirun();
    // This is the shared pointer that works between nodes: a file beside the data, under fcntl locks.
    mpirun.args(["--mca", "sharedfp", "lockedfile", "-n", "2", "./io"]).succeeds();
    let expected: String = (0..100).map(|number| format!("{number:03}\n")).collect();
    assert_eq!(cluster[0].read("at_all"), expected);
    assert_eq!(cluster[1].bash("sort shared").succeeds(), expected);
}

#[test]
fn a_default_acl_takes_the_place_of_the_umask() {
    let cluster = Cluster::of(1).local_backing().start();
    // Version 2, and then all rights for the owner and the group, and none for others.
    let script = r#"mkdir plain shared; umask 077
        python3 -c "import os, struct; os.setxattr('shared', 'system.posix_acl_default',
            struct.pack('<I' + 'HHi' * 3, 2, 1, 7, -1, 4, 7, -1, 32, 0, -1))"
        for dir in plain shared; do touch $dir/a; mkdir $dir/b; mkfifo $dir/c; stat -c %a $dir/*; done"#;
    assert_eq!(cluster[0].bash(script).succeeds(), "600\n700\n600\n660\n770\n660\n");
}
