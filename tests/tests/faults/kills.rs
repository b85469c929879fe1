//! Kills and suspensions at random moments, under load.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::thread::sleep;
use std::time::Duration;

use plaitfs_tests::records::MAX_WRITERS;
use plaitfs_tests::{Rank, bypass};
use rustix::process::Signal;

use crate::load::{FILE, Load, audit};
use crate::{backing, impatient};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// Reads what a rank shows beyond the bytes that were seen before.
fn read_on(rank: &Rank, seen: &mut Vec<u8>) {
    let mut file = File::open(rank.path(FILE)).unwrap();
    let len = file.metadata().unwrap().len();
    assert!(len >= seen.len() as u64, "the file shrank from {} to {len}", seen.len());
    file.seek(SeekFrom::Start(seen.len() as u64)).unwrap();
    file.take(len - seen.len() as u64).read_to_end(seen).unwrap();
}

#[test]
fn random_kills_and_suspensions_lose_no_acknowledged_record() {
    const RANKS: usize = 4;
    let (seed, faults) = (setting("PLAIT_TEST_SEED", 1), setting("PLAIT_TEST_FAULTS", 50));
    println!("PLAIT_TEST_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = impatient(RANKS).start();
    let mut loads: Vec<_> = (0..RANKS).map(|rank| Load::start(&cluster[rank], rank)).collect();
    let mut rank_of_writer: Vec<_> = (0..RANKS).collect();
    let (mut writers, mut seen) = (Vec::new(), Vec::new());
    for fault in 0..faults {
        sleep(Duration::from_millis(random.u64(..100)));
        let victim = random.usize(..RANKS);
        let witness = (victim + random.usize(1..RANKS)) % RANKS;
        let kill = fault % 2 == 0 && rank_of_writer.len() < MAX_WRITERS;
        println!("{} rank {victim}", if kill { "killing" } else { "suspending" });
        if kill {
            cluster[victim].kill();
        } else {
            cluster[victim].suspend();
        }
        // Otherwise the victim is back before the others have given up on it.
        if random.bool() {
            loads[witness].await_sync();
            read_on(&cluster[witness], &mut seen);
        } else {
            sleep(Duration::from_millis(random.u64(..200)));
        }
        if kill {
            writers.push(loads.remove(victim).await_death());
            cluster[victim].start();
            loads.insert(victim, Load::start(&cluster[victim], rank_of_writer.len()));
            rank_of_writer.push(victim);
        } else {
            cluster[victim].resume();
        }
    }
    loads.iter().for_each(Load::await_sync);
    writers.extend(loads.into_iter().map(Load::stop));
    bypass::assert_taken_if_preloaded(&cluster);
    cluster.unmount_all();

    let bytes = fs::read(cluster.main_file(FILE)).unwrap();
    let records = audit(&bytes, &writers, |progress| &progress.acknowledged);
    let changed = (0..seen.len()).find(|at| bytes.get(*at) != Some(&seen[*at]));
    assert_eq!(changed.map(|at| (at, seen[at])), None, "a byte that had been read has changed");
    for rank in 0..RANKS {
        let writers = records.iter().map(|record| record.writer);
        let in_order = writers.filter(|writer| rank_of_writer[*writer] == rank).is_sorted();
        assert!(in_order, "rank {rank} merged newer records before its old ones");
    }
    let lost = backing::entries(&cluster, "lost+found");
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn what_was_synced_survives_the_loss_of_every_rank_and_journal() {
    let cluster = impatient(3).prepare();
    fs::write(cluster.main_file(FILE), "").unwrap();
    let (mut writers, mut seen) = (Vec::new(), Vec::new());
    for round in 0..3 {
        cluster.start_all();
        read_on(&cluster[round], &mut seen);
        audit(&seen, &writers, |progress| &progress.synced);
        let start = |rank| Load::start(&cluster[rank], round * 3 + rank);
        let loads = [0, 1, 2].map(start);
        loads.iter().for_each(Load::await_sync);
        cluster.ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        writers.extend(loads.map(Load::await_death));
        for rank in &cluster.ranks {
            rank.wait_exit();
            fs::remove_dir_all(&rank.journal).unwrap();
        }
    }
    cluster[0].start();
    read_on(&cluster[0], &mut seen);
    audit(&seen, &writers, |progress| &progress.synced);
    cluster[0].unmount();
    assert!(fs::read(cluster.main_file(FILE)).unwrap() == seen);
}
