//! What waits for what: writers for a slow backing, readers for a merge, and programs for the library.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use plaitfs_tests::records::Writer;
use plaitfs_tests::{Cluster, Run, bypass};

use crate::job::{Job, Manner, WRITERS, mounts};
use crate::measure::{Effort, Timing, median, ranks, timed};
use crate::table::{Table, Target};

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Puts the ranks, which are not running, behind one bindfs that caches nothing. Gives what is beneath.
pub fn behind_bindfs(
    cluster: &mut Cluster,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
) -> PathBuf {
    let (beneath, view) = (cluster[0].backing.clone(), cluster.root().join("view"));
    fs::create_dir(&view).unwrap();
    let mut bindfs = cluster.command("bindfs");
    bindfs.args([
        "--no-allow-other",
        "--multithreaded",
        "-o",
        "attr_timeout=0,direct_io,big_writes",
    ]);
    adjust(&mut bindfs).args([&beneath, &view]).succeeds();
    cluster.ranks.iter_mut().for_each(|rank| rank.backing = view.clone());
    beneath
}

/// Ranks whose backing delays each reply. Also gives what is beneath.
fn on_slow_backing() -> (Cluster, PathBuf) {
    let mut cluster = ranks(WRITERS).prepare();
    fs::write(cluster.root().join("slow.c"), include_str!("slow_replies.c")).unwrap();
    cluster.command("cc").args(["-shared", "-fPIC", "-o", "slow.so", "slow.c"]).succeeds();
    let library = cluster.root().join("slow.so");
    let beneath = behind_bindfs(&mut cluster, |bindfs| bindfs.env("LD_PRELOAD", library));
    let delay = timed(|| _ = fs::metadata(&cluster[0].backing));
    assert!(delay >= Duration::from_millis(10), "the backing is not slow");
    cluster.start_all();
    (cluster, beneath)
}

pub fn slow_backing(effort: Effort) -> Table {
    let (fast, (slow, beneath)) = (ranks(WRITERS).start(), on_slow_backing());
    let job = Job::new(&fast, 100, effort.size(200_000));
    let mut figures = Vec::new();
    for (name, manner, job) in
        [("bypass", Manner::Bypass, job.clone()), ("plain mount", Manner::Plain, job.part(5))]
    {
        let sides = [(&fast, &fast[0].backing), (&slow, &beneath)];
        let runs = effort.interleave(&sides, |(cluster, result)| {
            job.run(cluster, manner, &mounts(cluster), result)
        });
        let [fast, slow] = [0, 1].map(|side| milliseconds(Timing::median(&runs[side]).blocked));
        figures.extend([
            (
                format!("{name}, {} records, local backing", job.records()),
                fast,
                " ms",
                Target::None,
            ),
            (format!("{name}, slow backing"), slow, " ms", Target::None),
            (format!("{name}, slow / local"), slow / fast, "x", Target::AtMost(1.1)),
        ]);
    }
    Table::figures(
        "A writer's time in `write`, with records of 100 B, when the backing takes 10 ms for each operation.",
        &figures,
    )
}

pub fn read_after_append(effort: Effort) -> Table {
    let cluster = ranks(WRITERS).start();
    let files: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("data")).collect();
    let (mut reader, mut writer) = (File::open(cluster[1].path("data")).unwrap(), Writer::new(0));
    let mut sample = |_| {
        std::thread::sleep(Duration::from_millis(5));
        let (record, mut read) = (writer.record(100), [0; 100]);
        let time = timed(|| {
            (&files[0]).write_all(&record).and_then(|()| reader.read_exact(&mut read)).unwrap()
        });
        assert_eq!(record, read);
        time
    };
    let count = effort.size(200);
    let rounds = effort.interleave(&[()], |()| {
        let mut times: Vec<_> = (0..count).map(&mut sample).collect();
        times.sort();
        [50, 99].map(|percent| times[(count * percent).div_ceil(100) - 1])
    });
    let [half, most] =
        [0, 1].map(|at| milliseconds(median(rounds[0].iter().map(|round| round[at]).collect())));
    Table::figures(
        &format!(
            "From the start of an append until another rank has read it, {count} times a run. {WRITERS} ranks have the file open."
        ),
        &[
            ("median", half, " ms", Target::None),
            ("99th percentile", most, " ms", Target::AtMost(20.0)),
        ],
    )
}

pub fn preloading(effort: Effort) -> Table {
    let cluster = ranks(0).prepare();
    let library = bypass::command(&cluster, "printenv").arg("LD_PRELOAD").succeeds();
    let start = |side: &usize| {
        let mut command: Command =
            if *side == 2 { bypass::command(&cluster, "true") } else { cluster.command("true") };
        command.envs((*side == 1).then_some(("LD_PRELOAD", library.trim())));
        timed(|| assert!(command.status().unwrap().success()))
    };
    let starts = Effort { rounds: effort.rounds * 40, ..effort }.interleave(&[0, 1, 2], start);
    let [bare, child, first] = [0, 1, 2].map(|side| milliseconds(median(starts[side].clone())));
    fs::write(cluster.root().join("other_io.c"), include_str!("other_io.c")).unwrap();
    cluster.command("cc").args(["-O2", "-o", "other_io", "other_io.c", "-ldl"]).succeeds();
    let ratio = bypass::command(&cluster, "./other_io").succeeds();
    Table::figures(
        "What the preloaded library adds to things that it does not speed up.",
        &[
            ("the start of a process", child - bare, " ms", Target::AtMost(2.0)),
            ("the same, with `plait exec` itself", first - bare, " ms", Target::AtMost(2.0)),
            (
                "appends of 100 B to a local file",
                ratio.trim().parse().unwrap(),
                "%",
                Target::AtMost(2.0),
            ),
        ],
    )
}
