//! `stat` tells the truth about a file that other ranks append to.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::time::{Duration, SystemTime};

use plaitfs_tests::{Cluster, Rank, Run, wait_until};
use std::os::unix::fs::MetadataExt;

/// Nothing is merged unless it is asked for, while a file has several members.
const UNHURRIED: &str = "merge.interval = '1h'";

fn size(rank: &Rank, name: &str) -> u64 {
    fs::metadata(rank.path(name)).unwrap().len()
}

fn modified(rank: &Rank, name: &str) -> SystemTime {
    fs::metadata(rank.path(name)).unwrap().modified().unwrap()
}

fn await_rest(cluster: &Cluster, name: &str) {
    wait_until("the file is at rest", || {
        fs::metadata(cluster.main_file(name)).unwrap().nlink() == 1
    });
}

#[test]
fn a_size_counts_every_ranks_records_and_merges_none() {
    let cluster = Cluster::of(3).config(UNHURRIED).start();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append("a.log"));
    let epochs = || cluster.ranks.iter().map(|rank| rank.status().counters.epochs).sum::<u64>();
    let before = epochs();
    for count in 1..=20 {
        files[count as usize % 2].write_all(b"line\n").unwrap();
        assert!(cluster.ranks.iter().all(|rank| size(rank, "a.log") == 5 * count));
    }
    assert_eq!((epochs(), fs::read(cluster.main_file("a.log")).unwrap()), (before, Vec::new()));
}

#[test]
fn a_rule_keeps_a_size_lazy() {
    let rule = format!("files = [{{ match = '*.log', size = 'lazy' }}]\n{UNHURRIED}");
    let cluster = Cluster::of(2).config(&rule).start();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append("a.log"));
    files[0].write_all(b"line\n").unwrap();
    assert_eq!([0, 1].map(|rank| size(&cluster[rank], "a.log")), [5, 0]);
}

#[test]
fn a_size_does_without_a_dead_rank_and_counts_its_records_once_they_are_recovered() {
    let cluster = Cluster::of(3).config("merge = { interval = '1h', deadline = '300ms' }").start();
    let mut files = [1, 0].map(|rank| cluster[rank].open_append("a.log"));
    files[0].write_all(b"living\n").unwrap();
    files[1].write_all(b"owner\n").unwrap();
    cluster[0].kill();
    assert_eq!(size(&cluster[2], "a.log"), 7);
    drop(files);
    cluster[0].start();
    wait_until("they are counted", || size(&cluster[2], "a.log") == 13);
    assert_eq!(cluster[2].read("a.log"), "living\nowner\n");
}

#[test]
fn archivers_see_what_another_rank_has_just_closed() {
    let cluster = Cluster::of(2).start();
    cluster[0].bash("seq 2000 >> a.log; seq 1000 >> b.txt; seq 500 >> c").succeeds();
    let script = "tar c a.log | tar xO | wc -l; find . -empty -delete; test -s b.txt; wc -c < c";
    assert_eq!(cluster[1].bash(script).succeeds(), "2000\n1892\n");
}

#[test]
fn the_copying_calls_reach_the_end_that_an_open_has_merged() {
    let cluster = Cluster::of(2).start();
    let script = "import os, sys
source, target = os.open(sys.argv[1], os.O_RDONLY), os.open('copy', os.O_WRONLY | os.O_CREAT)
print({'sendfile': lambda: os.sendfile(target, source, None, 9999),
       'splice': lambda: os.splice(source, os.pipe()[1], 9999),
       'range': lambda: os.copy_file_range(source, target, 9999)}[sys.argv[1]]())";
    for call in ["sendfile", "splice", "range"] {
        cluster[0].append(call, [b'x'; 5000]);
        let mut copy = cluster[1].bash(&format!("python3 -c \"$SCRIPT\" {call}"));
        assert_eq!(copy.env("SCRIPT", script).succeeds(), "5000\n", "{call}");
    }
}

#[test]
fn a_lookup_takes_no_size_back_from_a_reader() {
    let cluster = Cluster::of(2).config(UNHURRIED).start();
    let _members = [0, 1].map(|rank| cluster[rank].open_append("f"));
    let script = "import mmap, os, sys
file = open('f', 'rb')
with open(sys.argv[1], 'ab') as other: other.write(b'x' * 9000)
mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
os.close(os.open('f', os.O_PATH))
print(mapped[:].count(b'x'))";
    let mut reader = cluster[1].bash("python3 -c \"$SCRIPT\" \"$OTHER\"");
    assert_eq!(
        reader.env("SCRIPT", script).env("OTHER", cluster[0].path("f")).succeeds(),
        "9000\n"
    );
}

#[test]
fn ranks_that_take_turns_are_told_their_true_offsets() {
    let cluster = Cluster::of(3).config(UNHURRIED).start();
    let mut files = [0, 1, 2].map(|rank| cluster[rank].open_append("store"));
    let mut expected = String::new();
    for number in 0..300 {
        let (file, record) = (&mut files[number * number % 7 % 3], format!("{number};"));
        assert_eq!(file.seek(SeekFrom::End(0)).unwrap(), expected.len() as u64);
        file.write_all(record.as_bytes()).unwrap();
        expected += &record;
    }
    assert_eq!(cluster[0].read("store"), expected);
}

#[test]
fn a_partial_line_counts_only_for_the_process_that_can_read_it() {
    let cluster = Cluster::of(2).start();
    let mut file = cluster[0].open_append("a.log");
    file.write_all(b"started\nsolving").unwrap();
    for rank in &cluster.ranks {
        assert_eq!(rank.bash("stat -c %s a.log; cat a.log").succeeds(), "8\nstarted\n");
    }
    let mut text = String::new();
    assert_eq!(size(&cluster[0], "a.log"), 15);
    File::open(cluster[0].path("a.log")).unwrap().read_to_string(&mut text).unwrap();
    assert_eq!(text, "started\nsolving");
}

#[test]
fn the_time_is_the_last_appends_on_every_rank_and_stays() {
    let cluster = Cluster::of(3).config("merge.interval = '2s'").start();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append("a.log"));
    files[0].write_all(b"first\n").unwrap();
    std::thread::sleep(Duration::from_millis(50));
    fs::write(cluster[1].path("before"), "").unwrap();
    let before = modified(&cluster[1], "before");
    files[1].write_all(b"last\n").unwrap();
    fs::write(cluster[1].path("after"), "").unwrap();
    let time = modified(&cluster[2], "a.log");
    // Across a network, the backing's clock is known only to within a call.
    let slack =
        Duration::from_millis(if cluster[0].backing == cluster[1].backing { 0 } else { 1000 });
    assert!((before - slack..=modified(&cluster[1], "after") + slack).contains(&time));
    let stays = || cluster.ranks.iter().for_each(|rank| assert_eq!(modified(rank, "a.log"), time));
    stays();
    cluster[2].read("a.log");
    stays();
    drop(files);
    await_rest(&cluster, "a.log");
    stays();
}

#[test]
fn a_time_that_is_set_stays_though_a_record_was_unfinished() {
    let (cluster, time) =
        (Cluster::of(2).start(), SystemTime::UNIX_EPOCH + Duration::from_secs(999));
    for name in ["a.log", "a.gz"] {
        let mut file = cluster[0].open_append(name);
        file.write_all(b"line\nhalf").unwrap();
        file.set_modified(time).unwrap();
        drop(file);
        assert_eq!(cluster[1].read(name), "line\nhalf");
        assert_eq!([0, 1].map(|rank| modified(&cluster[rank], name)), [time; 2]);
    }
}

#[test]
fn a_close_does_not_date_a_write_that_might_have_had_more_pieces() {
    let cluster = Cluster::of(1).start();
    let mut file = cluster[0].open_append("data");
    file.write_all(&[1; 1000]).unwrap();
    let written = SystemTime::now();
    std::thread::sleep(Duration::from_millis(30));
    drop(file);
    assert!(modified(&cluster[0], "data") <= written);
}

#[test]
fn held_bytes_are_newer_than_a_copy_that_lacks_them() {
    let cluster = Cluster::of(2).start();
    let mut file = cluster[0].open_append("a.log");
    file.write_all(b"half").unwrap();
    cluster[1].bash("sleep 0.1; cp a.log copy; test ! -s copy; sleep 0.1").succeeds();
    drop(file);
    cluster[1].bash("test a.log -nt copy").succeeds();
}

#[test]
fn syncing_a_directory_merges() {
    let cluster = Cluster::of(1).start();
    cluster[0].bash("mkdir -p a/b; echo line >> a/b/c.log; sync a").succeeds();
    assert_eq!(fs::read_to_string(cluster.main_file("a/b/c.log")).unwrap(), "line\n");
}
