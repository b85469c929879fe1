//! Four writers append to one file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use plaitfs_tests::Cluster;
use plaitfs_tests::records::{Writer, assert_complete};

use crate::measure::{Effort, Side, fresh_name, ranks};
use crate::null_fs;
use crate::table::{Table, Target};

pub const WRITERS: usize = 4;
const GLUSTER: &str = "GlusterFS, direct I/O, no write-behind";
const NO_GLUSTER: &str = "GlusterFS was not measured: run through `make bench`.";

pub struct Job {
    pub length: usize,
    /// Each writer's records, made before the clock starts.
    pub streams: Vec<Vec<u8>>,
    reopen: bool,
}

impl Job {
    pub fn new(length: usize, records: usize) -> Job {
        let stream = |id| {
            let mut writer = Writer::new(id);
            (0..records.div_ceil(WRITERS))
                .map(|_| writer.record(length))
                .collect::<Vec<_>>()
                .concat()
        };
        Job { length, streams: (0..WRITERS).map(stream).collect(), reopen: false }
    }

    pub fn records(&self) -> usize {
        WRITERS * self.streams[0].len() / self.length
    }

    pub fn describe(&self) -> String {
        let (records, length) = (self.records(), self.length);
        format!(
            "{WRITERS} writers append {records} records of {length} B to one file, until synced."
        )
    }

    pub fn check(&self, path: &Path) {
        assert_complete(path, &[(self.records() / WRITERS) as u32; WRITERS]);
    }

    /// Times the writers, one in each directory, from before their opens until after their fsyncs.
    fn write(&self, directories: &[PathBuf], name: &str) -> Duration {
        let ready = Barrier::new(WRITERS + 1);
        let start = thread::scope(|scope| {
            for (stream, directory) in self.streams.iter().zip(directories.iter().cycle()) {
                let (path, ready) = (directory.join(name), &ready);
                scope.spawn(move || {
                    let open = || File::options().append(true).create(true).open(&path).unwrap();
                    ready.wait();
                    let mut file = open();
                    for record in stream.chunks(self.length) {
                        assert_eq!(file.write(record).unwrap(), record.len());
                        if self.reopen {
                            drop(file);
                            file = open();
                        }
                    }
                    file.sync_all().unwrap();
                });
            }
            let start = Instant::now();
            ready.wait();
            start
        });
        start.elapsed()
    }

    /// Writes through `directories`, and checks the file that appears in `result`.
    fn run(&self, directories: &[PathBuf], result: &Path) -> Duration {
        let name = fresh_name();
        let time = self.write(directories, &name);
        self.check(&result.join(&name));
        fs::remove_file(directories[0].join(name)).unwrap();
        time
    }

    pub fn on_plait(&self, cluster: &Cluster) -> Duration {
        let mounts: Vec<_> = cluster.ranks.iter().map(|rank| rank.mountpoint.clone()).collect();
        self.run(&mounts, &cluster[0].backing)
    }

    fn on_local_disk<'a>(&'a self, cluster: &'a Cluster) -> Side<'a> {
        let run = || self.run(&[cluster.root().into()], cluster.root());
        Side::new("the local filesystem (one node only)", Target::None, run)
    }

    fn on_gluster(&self, target: Target) -> Option<Side<'_>> {
        let clients: Vec<_> =
            std::env::split_paths(&std::env::var_os("PLAIT_TEST_BACKINGS")?).collect();
        Some(Side::new(GLUSTER, target, move || self.run(&clients, &clients[0])))
    }
}

pub fn rate(effort: Effort, length: usize, records: usize) -> Table {
    let (job, cluster) = (Job::new(length, effort.size(records)), ranks(WRITERS).start());
    let null_mounts: Vec<_> = (0..WRITERS).map(|number| null_fs::mount(&cluster, number)).collect();
    let target = if length == 100 { Target::AtLeast(0.7) } else { Target::None };
    let mut sides = vec![
        Side::new("plaitfs", Target::None, || job.on_plait(&cluster)),
        Side::new("a FUSE handler that does nothing", target, || job.write(&null_mounts, "any")),
        job.on_local_disk(&cluster),
    ];
    let absent = match job.on_gluster(Target::None) {
        _ if length > 128 << 10 => Some("GlusterFS tears records of this size."),
        None => Some(NO_GLUSTER),
        Some(side) => {
            sides.push(side);
            None
        }
    };
    let table = effort.compare(&job.describe(), job.records(), "Records", &sides);
    absent.into_iter().fold(table, Table::note)
}

pub fn reopen(effort: Effort) -> Table {
    let job = Job { reopen: true, ..Job::new(100, effort.size(20_000)) };
    let cluster = ranks(WRITERS).start();
    let plait = Side::new("plaitfs", Target::None, || job.on_plait(&cluster));
    let mut sides = vec![plait, job.on_local_disk(&cluster)];
    let gluster = job.on_gluster(Target::AtLeast(4.0));
    let absent = gluster.is_none().then_some(NO_GLUSTER);
    sides.extend(gluster);
    let title = format!("{} Each record has its own open and close.", job.describe());
    absent.into_iter().fold(effort.compare(&title, job.records(), "Records", &sides), Table::note)
}

pub fn scaling(effort: Effort) -> Table {
    let cluster = &ranks(WRITERS).start();
    let jobs = [1, 10].map(|times| Job::new(100, times * effort.size(100_000)));
    let sides = jobs.each_ref().map(|job| Side::new("", Target::None, || job.on_plait(cluster)));
    let seconds = effort.medians(&sides);
    Table::figures(
        &jobs[0].describe(),
        &[
            ("that job", seconds[0], " s", Target::None),
            ("ten times the records", seconds[1], " s", Target::None),
            ("ratio", seconds[1] / seconds[0], "x", Target::AtMost(11.0)),
        ],
    )
}
