//! A merge between two hosts whose rails are slower than everything else.

use std::fs;
use std::io::Write;
use std::time::{Duration, Instant};

use plaitfs_tests::hosts::Hosts;
use plaitfs_tests::mounts::Tmpfs;
use plaitfs_tests::records::{Writer, assert_complete};

use crate::measure::{Effort, Side, ranks};
use crate::table::{Table, Target};

const RECORD: usize = 250_000;

/// The two ranks' records alternate, so the one builder must fetch half of every epoch, and the rails
/// are busy in one direction only.
const CONFIG: &str = "merge.aggregators = 1";

pub fn shaped(effort: Effort) -> Table {
    let records = effort.size(400);
    let rails: [&[u32]; 4] = [&[400], &[200], &[400, 400], &[400, 200]];
    let sides = rails.map(|rails| Side::new("", Target::None, move || merge(rails, records)));
    let megabytes = (records * RECORD) as f64 / 1e6;
    let rates: Vec<_> = effort.medians(&sides).iter().map(|seconds| megabytes / seconds).collect();
    let [fast, slow, equal, unequal] = rates[..] else { unreachable!("one for each side") };
    Table::figures(
        &format!(
            "Appends by two ranks until synced: {megabytes:.0} MB cross the rails, and all files are in memory."
        ),
        &[
            ("one rail of 400 Mbit/s", fast, " MB/s", Target::None),
            ("one rail of 200 Mbit/s", slow, " MB/s", Target::None),
            ("400 + 400", equal, " MB/s", Target::None),
            ("400 + 200", unequal, " MB/s", Target::None),
            ("400 + 400, over one of them", equal / fast, "x", Target::AtLeast(1.8)),
            ("400 + 200, over their sum", unequal / (fast + slow), "x", Target::AtLeast(0.85)),
        ],
    )
}

fn merge(megabits: &[u32], records: usize) -> Duration {
    let mut cluster = ranks(2).config(CONFIG).prepare();
    let memory = Tmpfs::new(&cluster, 4096);
    let hosts = Hosts::join(&mut cluster, megabits.len());
    megabits.iter().enumerate().for_each(|(rail, megabits)| hosts.shape(rail, *megabits));
    fs::create_dir(memory.path.join("backing")).unwrap();
    for (number, rank) in cluster.ranks.iter_mut().enumerate() {
        rank.backing = memory.path.join("backing");
        rank.journal = memory.path.join(format!("journal{number}"));
    }
    cluster.start_all();
    let files = [0, 1].map(|rank| cluster[rank].open_append("merged.bin"));
    let made = [0, 1].map(|rank| {
        let mut writer = Writer::new(rank);
        (0..records).map(|_| writer.record(RECORD)).collect::<Vec<_>>()
    });

    let carried = || (0..megabits.len()).map(|rail| hosts.carried(rail)).sum::<u64>();
    let (before, start) = (carried(), Instant::now());
    for (first, second) in made[0].iter().zip(&made[1]) {
        (&files[0]).write_all(first).unwrap();
        (&files[1]).write_all(second).unwrap();
    }
    files.iter().for_each(|file| file.sync_all().unwrap());
    let time = start.elapsed();
    let share = (carried() - before) as f64 / (records * RECORD) as f64;
    assert!(share >= 0.9, "the rails carried only {share:.2} of one rank's bytes");
    assert_complete(&cluster.main_file("merged.bin"), &[records as u32; 2]);
    time
}
