//! Each error from each kind of call on the backing, once or for as long as a job takes.

use std::fs::{self, File};
use std::io::{self, Write};

use plaitfs_tests::view::{Fault, Injection, View};
use plaitfs_tests::{Cluster, Rank, as_root, patience, wait_until};

use crate::{backing, short_deadline};

const ERRORS: [&str; 7] = ["ESTALE", "ENOENT", "EIO", "EROFS", "ENOSPC", "EDQUOT", "EACCES"];

/// As `strace` names them, with about how many of each a job makes.
const CALLS: [(&str, usize); 11] = [
    ("%%stat", 200),
    ("/^open", 40),
    ("getdents64", 20),
    ("pread64", 4),
    ("pwrite64", 8),
    ("fsync,fdatasync", 12),
    ("/truncate", 1),
    ("/^rename", 6),
    ("/^link", 1),
    ("/^(unlink|rmdir)", 2),
    ("/^mkdir", 1),
];

fn add(mut file: &File, line: &str) -> io::Result<()> {
    file.write_all(line.as_bytes()).expect("an append needs no backing");
    file.sync_all()
}

/// Works on a sick rank, whose calls may fail, and on a healthy one, whose calls may not. Gives how many
/// of the backing's were spoiled.
fn job(sick: &Rank, healthy: &Rank, name: &str, inject: impl FnOnce() -> Injection) -> usize {
    let [kept, cut, removed, new] =
        ["kept", "cut", "removed", "new"].map(|kind| format!("{name}.{kind}"));
    let main = |name: &str| fs::read_to_string(healthy.backing.join(name)).unwrap_or_default();
    let files = [&kept, &cut, &removed].map(|name| sick.open_append(name));
    files.iter().for_each(|file| add(file, "one\n").unwrap());
    let [kept_file, cut_file, removed_file] = files;
    drop(removed_file);

    let injection = inject();
    if add(&kept_file, "two\n").is_ok() {
        assert_eq!(main(&kept), "one\ntwo\n", "{name}: a sync succeeded");
    }
    (&kept_file).write_all(b"three\n").unwrap();
    if let Ok(text) = fs::read_to_string(sick.path(&kept)) {
        assert_eq!(text, "one\ntwo\nthree\n", "{name}: a read succeeded");
    }
    add(&healthy.open_append(&kept), "four\n").unwrap_or_else(|error| panic!("{name}: {error}"));
    let truncated = cut_file.set_len(0).is_ok();
    (&cut_file).write_all(b"two\n").unwrap();
    let opened = File::options().append(true).create(true).open(sick.path(&new));
    opened.iter().for_each(|mut file| file.write_all(b"one\n").unwrap());
    let _ = fs::remove_file(sick.path(&removed));
    let count = injection.count();
    drop(injection);

    // The same descriptors still append through the journal.
    for mut file in [&kept_file].into_iter().chain(&opened) {
        file.write_all(b"last\n").unwrap();
        wait_until("a sync succeeds", || file.sync_all().is_ok());
    }
    wait_until("a sync succeeds", || cut_file.sync_all().is_ok());
    assert_eq!(main(&kept), "one\ntwo\nthree\nfour\nlast\n", "{name}");
    assert_eq!(main(&new), if opened.is_ok() { "one\nlast\n" } else { "" }, "{name}");
    // A truncation that failed may still take effect, before or after the append.
    let possible = if truncated { &["two\n"][..] } else { &["two\n", "one\ntwo\n", ""] };
    assert!(possible.contains(&&*main(&cut)), "{name}: {:?}", main(&cut));
    count
}

/// Each error has a rank of its own, so that they go side by side.
fn with_each_error(each: impl Fn(&Rank, &Rank, &View, &'static str) + Sync) {
    as_root(|| {
        let builder = Cluster::of(ERRORS.len() + 1).local_backing().lifetime(patience() * 10);
        let mut cluster = builder.config(&short_deadline()).prepare();
        let views: Vec<_> = (1..=ERRORS.len()).map(|rank| View::of(&mut cluster, rank)).collect();
        cluster.start_all();
        std::thread::scope(|scope| {
            for ((sick, view), error) in cluster.ranks[1..].iter().zip(&views).zip(ERRORS) {
                let (healthy, each) = (&cluster[0], &each);
                scope.spawn(move || each(sick, healthy, view, error));
            }
        });
        cluster.unmount_all();
        assert_eq!(backing::entries(&cluster, "lost+found"), [""; 0].map(std::path::PathBuf::from));
    });
}

#[test]
fn no_lasting_error_drops_diverts_or_hides_a_record_or_reaches_a_healthy_rank() {
    with_each_error(|sick, healthy, view, error| {
        for (kind, (calls, _)) in CALLS.into_iter().enumerate() {
            let name = format!("{error}-{kind}");
            let count = job(sick, healthy, &name, || view.inject(calls, Fault::Errno(error)));
            assert!(count > 0, "{name}: the job made none of {calls}");
        }
    });
}

#[test]
fn nor_does_a_single_one() {
    let seed = std::env::var("PLAIT_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    with_each_error(|sick, healthy, view, error| {
        let mut rng =
            fastrand::Rng::with_seed(seed << 32 | u64::from(crc32fast::hash(error.as_bytes())));
        let mut count = 0;
        for (kind, (calls, most)) in CALLS.into_iter().enumerate() {
            let nth = rng.usize(1..=most);
            let name = format!("{error}-{kind}-{nth}");
            count +=
                job(sick, healthy, &name, || view.inject_once(calls, Fault::Errno(error), nth));
        }
        assert!(count > CALLS.len() / 2, "{error} struck only {count} jobs");
    });
}
