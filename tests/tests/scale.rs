//! Sixty-four real ranks on one file: twice as many as an owner calls directly.

use std::fs::File;
use std::thread;
use std::time::Duration;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, patience, programs};

const RANKS: usize = 64;
const RECORDS: u32 = 200;

/// The ranks share a few cores, so a live one may be slow to answer.
const CONFIG: &str =
    "[journal]\nmax_size = '16MiB'\n[merge]\nstripe_size = '64KiB'\ndeadline = '4s'";

struct Member {
    number: usize,
    file: File,
    writer: Writer,
}

fn append_together(members: &mut [Member]) {
    thread::scope(|scope| {
        for Member { number, file, writer } in members {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(*number as u64);
                for _ in 0..RECORDS {
                    writer.append(file, random.usize(1..2000));
                    thread::sleep(Duration::from_millis(1));
                }
                file.sync_data().unwrap();
            });
        }
    });
}

#[test]
fn sixty_four_ranks_merge_through_the_tree_and_go_round_a_dead_relay() {
    let cluster = Cluster::of(RANKS).config(CONFIG).lifetime(patience() * 8).start();
    let mut members: Vec<Member> = thread::scope(|scope| {
        let opening: Vec<_> =
            cluster.ranks.iter().map(|rank| scope.spawn(|| rank.open_append("all.bin"))).collect();
        let files = opening.into_iter().map(|opening| opening.join().unwrap()).enumerate();
        files.map(|(number, file)| Member { number, file, writer: Writer::new(number) }).collect()
    });
    append_together(&mut members);
    assert_complete(&cluster.main_file("all.bin"), &[RECORDS; RANKS]);

    let statuses: Vec<_> = cluster.ranks.iter().map(|rank| rank.status()).collect();
    let owner = (0..RANKS).max_by_key(|rank| statuses[*rank].counters.epochs).unwrap();
    let written = |rank: usize| statuses[rank].counters.aggregated_bytes;
    let builders = (0..RANKS).filter(|rank| written(*rank) > 0).count();
    assert!(written(owner) == 0 && builders > 1, "the owner did not leave the merge to builders");
    let measured = statuses[owner].peers.iter().filter_map(|peer| peer.clock_error_ns).max();
    assert!(measured.is_some_and(|error| error > 0), "{:?}", statuses[owner].peers);

    // The lowest id of each group relays for the rest.
    let others = (0..RANKS).filter(|rank| *rank != owner);
    let relay = others.min_by_key(|rank| &statuses[*rank].rank).unwrap();
    let Member { file, mut writer, .. } = members.remove(relay);
    writer.append(&file, 100);
    cluster[relay].kill();
    drop(file);
    append_together(&mut members);
    let mut late = cluster.command(programs::plait());
    assert_eq!(late.args(["log", "--late"]).arg(cluster.main_file("all.bin")).succeeds(), "");

    cluster[relay].restart();
    cluster[relay].sync();
    let mut counts = [2 * RECORDS; RANKS];
    counts[relay] = RECORDS + 1;
    let seen = assert_complete(&cluster[(owner + 1) % RANKS].path("all.bin"), &counts);
    drop(members);
    thread::scope(|scope| cluster.ranks.iter().for_each(|rank| _ = scope.spawn(|| rank.unmount())));
    assert!(seen == assert_complete(&cluster.main_file("all.bin"), &counts));
    cluster.command(programs::plait()).arg("verify").arg(cluster.main_file("all.bin")).succeeds();
}
