//! Appends to one file: plaitfs with and without the bypass, beside every peer.

use std::cell::Cell;
use std::path::PathBuf;

use plaitfs_tests::Cluster;

use crate::job::{Job, Manner, WRITERS};
use crate::measure::{Effort, Timing, ranks};
use crate::mpi::{Library, Mpi};
use crate::table::Table;
use crate::table::Target::{AtLeast, AtMost};
use crate::{null_fs, plot};

const BYPASS: &str = "plaitfs, `plait exec`";
const PLAIN: &str = "plaitfs, plain mount";
const NULL: &str = "empty FUSE handler, 4 threads";
const LONE_NULL: &str = "empty FUSE handler, 1 thread";
const LOCAL: &str = "local file (one node only)";
const GLUSTER: &str = "GlusterFS";

struct Contender<'a> {
    name: &'static str,
    job: Job,
    run: Box<dyn Fn(&Job) -> Timing + 'a>,
}

/// A contender's medians.
#[derive(Clone, Copy)]
struct Score {
    name: &'static str,
    records: usize,
    rate: f64,
    /// Microseconds in each write.
    blocked: f64,
}

struct Scores(Vec<Score>);

impl<'a> Contender<'a> {
    fn new(name: &'static str, job: Job, run: impl Fn(&Job) -> Timing + 'a) -> Self {
        Self { name, job, run: Box::new(run) }
    }

    fn gluster(cluster: &'a Cluster, job: Job, manner: Manner) -> Self {
        let clients = std::env::var_os("PLAIT_TEST_BACKINGS").expect("the rig names its clients");
        let clients: Vec<PathBuf> = std::env::split_paths(&clients).collect();
        Self::new(GLUSTER, job, move |job| job.run(cluster, manner, &clients, &clients[0]))
    }
}

impl Scores {
    fn of(effort: Effort, contenders: &[Contender]) -> Self {
        let runs = effort.interleave(contenders, |contender| (contender.run)(&contender.job));
        let score = |(Contender { name, job, .. }, runs): (&Contender, Vec<Timing>)| {
            let Timing { total, blocked } = Timing::median(&runs);
            let (records, blocked) =
                (job.records(), blocked.as_secs_f64() * 1e6 / job.count as f64);
            Score { name, records, rate: records as f64 / total.as_secs_f64(), blocked }
        };
        Self(contenders.iter().zip(runs).map(score).collect())
    }

    fn get(&self, name: &str) -> Option<Score> {
        self.0.iter().find(|score| score.name == name).copied()
    }

    fn table(&self, job: &str) -> Table {
        let row = |&Score { name, records, rate, blocked }: &Score| {
            format!("{name} | {records} | {rate:.0} | {:.2}x | {blocked:.2}", self.0[0].rate / rate)
        };
        let columns =
            ["Side", "Records", "Records/s until synced", "First row / this", "µs in each write"];
        Table::rows(job, &columns, self.0.iter().map(row))
    }
}

pub fn rate(effort: Effort, size: &'static str, length: usize, records: usize) -> Table {
    let cluster = &ranks(WRITERS).start();
    let job = Job::new(cluster, length, effort.size(records));
    let damaged = &Cell::new(0);
    let null = |name, threads, job| {
        let mounts = [(); WRITERS].map(|()| null_fs::mount(cluster, threads));
        Contender::new(name, job, move |job| job.write(cluster, Manner::Plain, &mounts, "any"))
    };
    // What a side's share of the records is divided by, for it to take about a second.
    let (fuse, shared_memory, locking, slowest) = match length {
        ..1000 => (12, 3, 20, 160),
        1000..100_000 => (2, 2, 3, 12),
        _ => (1, 1, 2, 2),
    };
    let mut contenders = vec![
        Contender::new(BYPASS, job.clone(), |job| job.on_plait(cluster, Manner::Bypass)),
        Contender::new(PLAIN, job.part(fuse), |job| job.on_plait(cluster, Manner::Plain)),
        null(NULL, 4, job.part(fuse)),
        null(LONE_NULL, 1, job.part(fuse)),
        Contender::new(LOCAL, job.clone(), |job| job.on_local_disk(cluster, Manner::Plain)),
    ];
    let pointers = [
        ("Open MPI `sm` (one node only)", Library::OpenMpi("sm"), shared_memory),
        ("Open MPI `lockedfile`", Library::OpenMpi("lockedfile"), locking),
        ("Open MPI `individual`", Library::OpenMpi("individual"), slowest),
        ("MPICH", Library::Mpich, locking),
    ];
    let mut notes = vec!["A side with fewer records is too slow to be given them all."];
    for (name, library, divisor) in pointers {
        match Mpi::compile(cluster, library, damaged) {
            Some(mpi) => {
                contenders.push(Contender::new(name, job.part(divisor), move |job| mpi.run(job)))
            }
            None => notes.push("MPICH was not measured: `mpicc.mpich` is not installed."),
        }
    }
    if length > 128 << 10 {
        notes.push("GlusterFS tears records of this size.");
    } else {
        notes.push("GlusterFS has direct I/O and no write-behind, without which it tears records.");
        contenders.push(Contender::gluster(cluster, job.part(slowest), Manner::Plain));
    }

    let scores = Scores::of(effort, &contenders);
    let damage = format!("`individual` left a wrong file in {} of the runs.", damaged.get());
    notes.extend((damaged.get() > 0).then_some(&*damage));
    plot::add_panel(size, scores.0.iter().map(|score| (score.name, score.rate)).collect());
    let [bypass, plain, null, lone, local] =
        [BYPASS, PLAIN, NULL, LONE_NULL, LOCAL].map(|name| scores.get(name).unwrap());
    let mpi = pointers.iter().filter_map(|(name, ..)| scores.get(name)).map(|score| score.rate);
    let mut ratios = if length < 1000 {
        vec![
            ("bypass / local file, rate", bypass.rate / local.rate, "x", AtLeast(5.0)),
            (
                "bypass / fastest MPI, rate",
                bypass.rate / mpi.fold(0.0, f64::max),
                "x",
                AtLeast(3.0),
            ),
            (
                "local file / bypass, time in `write`",
                local.blocked / bypass.blocked,
                "x",
                AtLeast(10.0),
            ),
            (
                "plain mount / empty handler with 4 threads, rate",
                plain.rate / null.rate,
                "x",
                AtLeast(0.85),
            ),
            (
                "plain mount / empty handler with 1 thread, rate",
                plain.rate / lone.rate,
                "x",
                AtLeast(0.85),
            ),
        ]
    } else {
        vec![
            (
                "bypass / local file, rate",
                bypass.rate / local.rate,
                "x",
                AtLeast(if length < 1 << 20 { 0.9 } else { 0.45 }),
            ),
            (
                "bypass / local file, time in `write`",
                bypass.blocked / local.blocked,
                "x",
                AtMost(1.0),
            ),
        ]
    };
    let gluster = scores.get(GLUSTER).filter(|_| length < 1000);
    ratios.extend(
        gluster
            .map(|it| ("plain mount / GlusterFS, rate", plain.rate / it.rate, "x", AtLeast(8.0))),
    );
    let title =
        format!("{WRITERS} processes on {WRITERS} ranks append records of {size} to one file.");
    scores.table(&title).and(Table::figures(&notes.join(" "), &ratios))
}

pub fn reopen(effort: Effort) -> Table {
    let (cluster, manner) = (&ranks(WRITERS).start(), Manner::Reopening);
    let job = Job::new(cluster, 100, effort.size(100_000));
    let contenders = [
        Contender::new(PLAIN, job.part(10), |job| job.on_plait(cluster, manner)),
        Contender::new(LOCAL, job.clone(), |job| job.on_local_disk(cluster, manner)),
        Contender::gluster(cluster, job.part(60), manner),
    ];
    let scores = Scores::of(effort, &contenders);
    let over = |side: usize| scores.0[0].rate / scores.0[side].rate;
    let ratios = [
        ("plain mount / local file, rate", over(1), "x", AtLeast(0.07)),
        ("plain mount / GlusterFS, rate", over(2), "x", AtLeast(4.0)),
    ];
    scores
        .table(&format!("{WRITERS} processes open a file, append 100 B and close it."))
        .and(Table::figures("The time in `write` includes the open and the close.", &ratios))
}
