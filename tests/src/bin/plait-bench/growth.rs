//! How time, memory and the index grow with the job.

use std::fs;

use crate::footprint::peak_memory;
use crate::job::{Job, Manner, WRITERS, mounts};
use crate::measure::{Effort, median, median_of, ranks};
use crate::table::{Table, Target};

pub fn tenfold(effort: Effort, length: usize, records: usize) -> Table {
    let inputs = ranks(0).prepare();
    let large = Job::new(&inputs, length, 10 * effort.size(records));
    let jobs = [large.part(10), large];
    let runs = effort.interleave(&jobs, |job| {
        // New ranks, since a rank keeps its memory while it is busy.
        let cluster = ranks(WRITERS).start();
        let (peak, timing) = peak_memory(&cluster, || job.on_plait(&cluster, Manner::Bypass));
        (timing.total, peak)
    });
    let seconds =
        [0, 1].map(|job| median(runs[job].iter().map(|run| run.0).collect()).as_secs_f64());
    let memory = [0, 1].map(|job| median_of(runs[job].iter().map(|run| run.1).collect()));
    Table::figures(
        &format!(
            "{WRITERS} processes append {} records of {length} B through the bypass, and then ten times as many. \
             Memory is the most that any rank had in a run, beside its mapped journal.",
            jobs[0].records()
        ),
        &[
            ("time until synced", seconds[0], " s", Target::None),
            ("with ten times as many", seconds[1], " s", Target::None),
            ("ratio of the times", seconds[1] / seconds[0], "x", Target::AtMost(11.0)),
            ("memory", memory[0], " MiB", Target::None),
            ("with ten times as many", memory[1], " MiB", Target::AtMost(256.0)),
            ("ratio of the memory", memory[1] / memory[0], "x", Target::AtMost(1.1)),
        ],
    )
}

pub fn index(effort: Effort) -> Table {
    let size = |&(_, manner, records): &(&str, Manner, usize)| {
        let cluster = ranks(WRITERS).start();
        let job = Job::new(&cluster, 100, effort.size(records));
        job.write(&cluster, manner, &mounts(&cluster), "data");
        cluster.unmount_all();
        let list = |dir| fs::read_dir(dir).unwrap().map(Result::unwrap);
        let state = list(cluster.main_file(".plait/files")).flat_map(|file| list(file.path()));
        let bytes: u64 = state.map(|entry| entry.metadata().unwrap().len()).sum();
        job.check_and_remove(&cluster.main_file("data"), &cluster.main_file("data"));
        bytes as f64 / job.records() as f64
    };
    let sides = [("bypass", Manner::Bypass, 400_000), ("plain mount", Manner::Plain, 40_000)];
    let sizes = sides.iter().zip(effort.interleave(&sides, size));
    let figures: Vec<_> =
        sizes.map(|(side, runs)| (side.0, median_of(runs), " B", Target::AtMost(12.0))).collect();
    Table::figures("The size of a file's index for each record of 100 B.", &figures)
}
