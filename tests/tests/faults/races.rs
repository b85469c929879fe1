//! Changes of modes and names that cross what another rank is doing to the same main file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use plaitfs_tests::{Cluster, wait_until};

#[test]
fn a_chmod_that_a_writing_rank_undoes_is_made_again() {
    let cluster = Cluster::of(2).local_backing().config("merge.deadline = '1min'").start();
    let _files = [0, 1].map(|rank| cluster[rank].open_append("f"));
    let mode = || fs::metadata(cluster.main_file("f")).unwrap().mode() & 0o777;
    let chmod = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    chmod(cluster.main_file("f"), 0o444);
    cluster[1].suspend();
    let path = cluster[0].path("f");
    std::thread::scope(|scope| {
        scope.spawn(move || chmod(path, 0o640));
        wait_until("the mode has changed", || mode() == 0o640);
        // As the suspended rank would, had it lifted the mode.
        chmod(cluster.main_file("f"), 0o444);
        cluster[1].resume();
    });
    assert_eq!(mode(), 0o640);
}
