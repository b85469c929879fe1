//! Changes of modes and names that cross what another rank is doing to the same main file.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use plaitfs_tests::view::{Fault, View};
use plaitfs_tests::{Cluster, as_root, wait_until};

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

#[test]
fn a_name_changes_only_after_the_epoch_of_a_move_that_has_begun() {
    let cluster = Cluster::of(1).local_backing().config("merge.interval = '1min'").start();
    let path = |name: &str| cluster[0].path(name);
    fs::write(path("other"), "").unwrap();
    type Change<'a> = &'a dyn Fn(&str) -> std::io::Result<()>;
    let changes: [(&str, Change); 4] = [
        ("renamed", &|name| fs::rename(path(name), path("new"))),
        ("replaced", &|name| fs::rename(path("other"), path(name))),
        ("linked", &|name| fs::hard_link(path(name), path("link"))),
        ("removed", &|name| fs::remove_file(path(name))),
    ];
    for (name, change) in changes {
        let mut file = cluster[0].open_append(name);
        let main = File::open(cluster.main_file(name)).unwrap();
        let state = format!(".plait/files/{}", main.metadata().unwrap().ino());
        File::create(cluster.main_file(state).join("swap.1.1.1")).unwrap();
        file.write_all(b"pending").unwrap();
        change(name).unwrap();
        assert_eq!(std::io::read_to_string(main).unwrap(), "pending", "{name}");
    }
}

#[test]
fn a_read_that_stalls_while_the_file_comes_to_rest_misses_nothing() {
    as_root(|| {
        let mut cluster =
            Cluster::of(2).local_backing().config("merge.interval = '1min'").prepare();
        let view = View::of(&mut cluster, 1);
        cluster.ranks.iter().for_each(|rank| rank.start());
        fs::write(cluster[0].path("f"), "").unwrap();
        let mut reader = File::open(cluster[1].path("f")).unwrap();
        cluster[0].append("f", "acknowledged\n");
        let stall = view.inject_once("getdents64", Fault::Delay(Duration::from_secs(3)), 1);
        std::thread::scope(|scope| {
            let read = scope.spawn(move || {
                let mut bytes = [0; 100];
                std::io::Read::read(&mut reader, &mut bytes).unwrap()
            });
            wait_until("the state is being listed", || stall.calls().contains("getdents64"));
            cluster[0].unmount();
            assert_eq!(read.join().unwrap(), "acknowledged\n".len());
        });
    });
}
