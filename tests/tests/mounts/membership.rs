//! Ranks join and leave at any time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, wait_until};

#[test]
fn a_file_outlives_every_rank_that_wrote_it() {
    let cluster = Cluster::of(3).prepare();
    cluster[0].start();
    cluster[0].append("relay.log", "0\n");
    cluster[1].start();
    assert_eq!(cluster[1].read("relay.log"), "0\n");
    cluster[0].unmount();
    cluster[1].append("relay.log", "1\n");
    cluster[1].unmount();
    cluster[2].start();
    cluster[2].append("relay.log", "2\n");
    assert_eq!(cluster[2].read("relay.log"), "0\n1\n2\n");
}

#[test]
fn a_rank_joins_and_leaves_while_another_writes() {
    let cluster = Cluster::of(2).prepare();
    cluster[0].start();
    let done = AtomicBool::new(false);
    let steady = thread::scope(|scope| {
        let steady = scope.spawn(|| {
            let (file, mut writer) = (cluster[0].open_append("busy.bin"), Writer::new(0));
            while !done.load(Ordering::Relaxed) {
                writer.append(&file, 300);
                thread::sleep(Duration::from_millis(1));
            }
            writer.written()
        });
        let visitor = scope.spawn(|| {
            let mut writer = Writer::new(1);
            for _ in 0..3 {
                cluster[1].start();
                (0..50).for_each(|_| cluster[1].append("busy.bin", writer.record(200)));
                cluster[1].unmount();
            }
        });
        let visited = visitor.join();
        done.store(true, Ordering::Relaxed);
        visited.unwrap();
        steady.join().unwrap()
    });
    cluster[0].unmount();
    assert_complete(&cluster.main_file("busy.bin"), &[steady, 150]);
}

#[test]
fn ranks_that_share_a_file_see_each_other() {
    let cluster = Cluster::of(2).start();
    let _held = [0, 1].map(|rank| cluster[rank].open_append("shared.log"));
    cluster.ranks.iter().for_each(|rank| rank.append("shared.log", "line\n"));
    assert_eq!(cluster[0].read("shared.log"), "line\nline\n");
    for (one, other) in [(0, 1), (1, 0)] {
        let other = cluster[other].status().rank;
        wait_until("the other rank is a reachable peer", || {
            cluster[one].status().peers.iter().any(|peer| peer.rank == other && peer.reachable)
        });
    }
}

#[test]
fn a_killed_rank_replays_its_journal_once() {
    let cluster = Cluster::of(1).start();
    let mut writer = Writer::new(0);
    for _ in 0..2 {
        (0..100).for_each(|_| cluster[0].append("kept.bin", writer.record(500)));
        cluster[0].restart();
    }
    assert_complete(&cluster[0].path("kept.bin"), &[200]);
}

#[test]
fn a_suspended_rank_stops_nobody_and_loses_nothing() {
    let cluster = Cluster::of(2).config("merge.deadline = '300ms'").start();
    let mut writers = [0, 1].map(Writer::new);
    cluster[0].append("both.bin", writers[0].record(100));
    cluster[0].suspend();
    cluster[1].append("both.bin", writers[1].record(100));
    cluster[1].sync();
    cluster[0].resume();
    cluster.unmount_all();
    assert_complete(&cluster.main_file("both.bin"), &[1, 1]);
}
