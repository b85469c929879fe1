//! A backing inside another owns its files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};

use plaitfs_tests::{Cluster, Run, programs};

#[track_caller]
fn assert_refused(outcome: io::Result<impl std::fmt::Debug>) {
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::CrossesDevices);
}

#[test]
fn the_outer_mount_neither_appends_nor_takes_nor_carries_names_across_the_border() {
    let cluster = Cluster::of(1).local_backing().start();
    let path = |name: &str| cluster[0].path(name);
    for dir in ["inner/.plait", "inner/deep/dir", "plain"] {
        fs::create_dir_all(cluster.main_file(dir)).unwrap();
    }
    for name in ["inner/deep/f", "plain/g"] {
        fs::write(path(name), "line\n").unwrap();
    }
    assert_refused(File::options().append(true).open(path("inner/deep/f")));
    assert_refused(fs::read(path(".plait/take/inner/deep/f")));
    let inner = cluster.main_file("inner").display().to_string();
    assert!(fs::read_to_string(&cluster[0].log).unwrap().contains(&inner));
    let mut take = cluster.command(programs::plait());
    assert!(take.arg("take").arg(path("inner/deep/f")).is_refused().contains(&inner));
    for (from, to) in [("inner/deep/f", "plain/f"), ("plain/g", "inner/g")] {
        assert_refused(fs::rename(path(from), path(to)));
        assert_refused(fs::hard_link(path(from), path(to)));
    }
    assert_refused(fs::rename(path("inner/deep/dir"), path("dir")));

    fs::rename(path("inner/deep/f"), path("inner/f")).unwrap();
    fs::rename(path("inner"), path("plain/inner")).unwrap();
    cluster[0].append("plain/g", "more\n");
    assert_eq!(
        ["plain/inner/f", "plain/g"].map(|name| cluster[0].read(name)),
        ["line\n", "line\nmore\n"]
    );
}
