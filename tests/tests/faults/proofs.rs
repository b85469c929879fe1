//! Commands on a backing take neither an error nor one walk of the tree for proof that something is gone.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use plaitfs_engine::backing::Backing;
use plaitfs_engine::bp::{self, Arrangement};
use plaitfs_engine::history::History;
use plaitfs_tests::{Cluster, Run, programs};

use crate::backing::{self, entries};

/// `command`, with a fault in the form of strace's `inject` in its calls on `path`.
pub fn failing(cluster: &Cluster, command: &Command, fault: &str, path: &Path) -> Command {
    let mut strace = cluster.command("strace");
    strace.args(["-qq", "-f", "-o", "/dev/null", "-e", &format!("inject={fault}"), "-P"]).arg(path);
    strace.arg(command.get_program()).args(command.get_args());
    strace
}

/// An idle backing in which each of these directories has a file with a history and a pointer.
fn with_files_in(dirs: &str) -> Cluster {
    let cluster = Cluster::of(1).start();
    let script = format!(
        "for dir in {dirs}; do mkdir -p $dir; seq 3 >> $dir/f; \"$PLAIT\" take $dir/f; done"
    );
    cluster[0].bash(&script).env("PLAIT", programs::plait()).succeeds();
    cluster.unmount_all();
    cluster
}

fn states_and_pointers(cluster: &Cluster) -> [usize; 2] {
    ["files", "pointers"].map(|dir| entries(cluster, dir).len())
}

#[test]
fn gc_keeps_the_state_of_files_whose_directories_move_meanwhile() {
    const PLACES: usize = 2000;
    let cluster = with_files_in("0/job{0..4}");
    let top = &cluster[0].backing;
    (1..PLACES).for_each(|place| fs::create_dir(top.join(place.to_string())).unwrap());
    let stop = AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut places = [0; 5];
            for job in (0..5).cycle().take_while(|_| !stop.load(Ordering::Relaxed)) {
                let from = std::mem::replace(&mut places[job], fastrand::usize(..PLACES));
                let [from, to] = [from, places[job]].map(|at| top.join(format!("{at}/job{job}")));
                fs::rename(from, to).unwrap();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let mut gc = backing::gc(&cluster);
        let outcomes = scope.spawn(move || [(); 6].map(|()| gc.succeeds())).join();
        stop.store(true, Ordering::Relaxed);
        outcomes.unwrap()
    });
    assert_eq!(states_and_pointers(&cluster), [5, 5], "{outcomes:?}");
}

#[test]
fn gc_keeps_everything_and_says_so_while_a_directory_cannot_be_listed() {
    let cluster = with_files_in("kept gone");
    fs::remove_file(cluster.main_file("gone/f")).unwrap();
    let gc = |fault| failing(&cluster, &backing::gc(&cluster), fault, &cluster.main_file("kept"));
    for fault in ["getdents64:error=ENOENT", "getdents64:retval=0"] {
        let outcome = gc(fault).outcome();
        let said = outcome.stderr.contains("cannot be proved") && outcome.stderr.contains("kept");
        assert!(outcome.status.success() && said, "{fault}: {outcome:?}");
        assert_eq!(states_and_pointers(&cluster), [2, 2], "{fault}");
    }
    assert!(gc("getdents64:error=ESTALE:when=1").succeeds().contains("state of 1 deleted"));
    assert_eq!(states_and_pointers(&cluster), [1, 1]);
}

#[test]
fn gc_finds_a_file_that_is_deeper_than_the_longest_path() {
    let cluster = with_files_in("kept gone");
    let bury = "cd \"$0\"; rm gone/f; long=$(printf %0200d 0)
        for _ in $(seq 30); do mkdir above; mv kept above/$long; mv above kept; done";
    cluster.command("sh").args(["-ec", bury]).arg(&cluster[0].backing).succeeds();
    assert!(backing::gc(&cluster).succeeds().contains("state of 1 deleted"));
    assert_eq!(states_and_pointers(&cluster), [1, 1]);
}

#[test]
fn a_card_that_cannot_be_read_is_not_a_rank_that_has_left() {
    let cluster = Cluster::of(1).start();
    let (cards, logs) = (entries(&cluster, "peers"), entries(&cluster, "stage"));
    let card = Path::new("peers").join(cards[0].file_name().unwrap());
    let faults = ["ENOENT", "ESTALE", "EIO", "EACCES"].map(|errno| format!("openat:error={errno}"));
    let faults = faults.iter().map(|fault| (&**fault, &*card));
    let dir = cards[0].parent().unwrap();
    for (fault, path) in faults.chain([("getdents64:error=ENOENT", dir)]) {
        for command in [backing::gc(&cluster), backing::plait(&cluster, "status")] {
            let error = failing(&cluster, &command, fault, path).is_refused();
            assert!(error.contains("card") || error.contains("peers"), "{fault}: {error}");
        }
        assert_eq!(entries(&cluster, "stage"), logs, "{fault}");
    }
    let status = backing::plait(&cluster, "status");
    let once = failing(&cluster, &status, "openat:error=ESTALE:when=1", &card).succeeds();
    assert!(once.contains("live"), "{once}");
}

#[test]
fn an_export_notices_an_overwrite_though_the_file_has_left_its_path() {
    let cluster = Cluster::of(1).start();
    cluster[0].append("run.log", "first\nsecond\n");
    cluster[0].sync();
    let backing = Backing::open(&cluster[0].backing).unwrap();
    let history = History::open(backing, &cluster.main_file("run.log"), None).unwrap();
    let export = || {
        let arrangement = Arrangement { steps: false, subfiles: None };
        bp::export(&history, &cluster.root().join("out.bp"), arrangement, &|_| ()).map(drop)
    };
    fs::rename(cluster[0].path("run.log"), cluster[0].path("old.log")).unwrap();
    export().unwrap();
    let file = fs::File::options().write(true).open(cluster[0].path("old.log")).unwrap();
    file.write_all_at(b"F", 0).and_then(|()| file.sync_all()).unwrap();
    assert!(export().unwrap_err().to_string().contains("overwritten meanwhile"));
}
