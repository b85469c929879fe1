//! The job that most cases time: four processes append to one file, and sync it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, bypass};

use crate::measure::{Timing, fresh_name};

pub const WRITERS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Plain,
    /// Under `plait exec`.
    Bypass,
    /// With an open and a close for each record.
    Reopening,
}

#[derive(Clone)]
pub struct Job {
    pub length: usize,
    /// Of each writer.
    pub count: usize,
    /// With the writer's number after it, the file that has its records.
    pub input: PathBuf,
}

impl Job {
    /// Makes the records now, so that no clock sees that.
    pub fn new(cluster: &Cluster, length: usize, records: usize) -> Job {
        let job = Job {
            length,
            count: records.div_ceil(WRITERS),
            input: cluster.root().join(fresh_name()),
        };
        for id in 0..WRITERS {
            let (mut writer, mut file) = (Writer::new(id), File::create(job.input_of(id)).unwrap());
            let records: Vec<_> = (0..job.count).flat_map(|_| writer.record(length)).collect();
            file.write_all(&records).and_then(|()| file.sync_all()).unwrap();
        }
        job
    }

    /// The first of the records, for a slow side.
    pub fn part(&self, divisor: usize) -> Job {
        Job { count: self.count.div_ceil(divisor), ..self.clone() }
    }

    fn input_of(&self, writer: usize) -> String {
        format!("{}{writer}", self.input.display())
    }

    pub fn records(&self) -> usize {
        WRITERS * self.count
    }

    /// Checks a result, removes it by another `name` that it may have, and lets the disk catch up.
    pub fn check_and_remove(&self, result: &Path, name: &Path) {
        assert_complete(result, &[self.count as u32; WRITERS]);
        fs::remove_file(name).unwrap();
        File::open(result.parent().unwrap()).unwrap().sync_all().unwrap();
    }

    /// Times the writers, one in each directory, from before their opens until after their fsyncs.
    pub fn write(
        &self,
        cluster: &Cluster,
        manner: Manner,
        directories: &[PathBuf],
        name: &str,
    ) -> Timing {
        let program = std::env::current_exe().unwrap();
        let start = |(id, directory): (usize, &PathBuf)| {
            let mut command: Command = match manner {
                Manner::Bypass => bypass::command(cluster, &program),
                _ => cluster.command(&program),
            };
            command.args(["--writer", &self.input_of(id)]).arg(directory.join(name));
            let numbers = [self.length, self.count, (manner == Manner::Reopening).into()];
            command.args(numbers.map(|number| number.to_string()));
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            (BufReader::new(child.stdout.take().unwrap()).lines(), child)
        };
        let mut writers: Vec<_> = (0..WRITERS).zip(directories.iter().cycle()).map(start).collect();
        let mut step = || -> Vec<String> {
            writers
                .iter()
                .for_each(|(_, child)| child.stdin.as_ref().unwrap().write_all(b".").unwrap());
            writers
                .iter_mut()
                .map(|(said, _)| said.next().expect("a writer failed").unwrap())
                .collect()
        };
        step();
        let started = Instant::now();
        step();
        let blocked = step().into_iter().map(|nanos| Duration::from_nanos(nanos.parse().unwrap()));
        let timing = Timing {
            total: started.elapsed(),
            blocked: blocked.sum::<Duration>() / WRITERS as u32,
        };
        for (_, mut child) in writers {
            assert!(child.wait().unwrap().success());
        }
        timing
    }

    /// Writes through `directories`, and checks the file that appears in `result`.
    pub fn run(
        &self,
        cluster: &Cluster,
        manner: Manner,
        directories: &[PathBuf],
        result: &Path,
    ) -> Timing {
        let name = fresh_name();
        let timing = self.write(cluster, manner, directories, &name);
        self.check_and_remove(&result.join(&name), &directories[0].join(name));
        timing
    }

    pub fn on_plait(&self, cluster: &Cluster, manner: Manner) -> Timing {
        let bypassed = || cluster[0].status().counters.bypassed_records;
        let before = bypassed();
        let timing = self.run(cluster, manner, &mounts(cluster), &cluster[0].backing);
        assert_eq!(bypassed() > before, manner == Manner::Bypass && self.count > 8);
        timing
    }

    pub fn on_local_disk(&self, cluster: &Cluster, manner: Manner) -> Timing {
        self.run(cluster, manner, &[cluster.root().into()], cluster.root())
    }
}

pub fn mounts(cluster: &Cluster) -> Vec<PathBuf> {
    cluster.ranks.iter().map(|rank| rank.mountpoint.clone()).collect()
}

/// One writer. It takes a step for each byte of its standard input, and prints a line after it.
pub fn be_writer(arguments: &[String]) {
    let [input, output, length, count, reopen] = arguments else { panic!("{arguments:?}") };
    let [length, count, reopen] =
        [length, count, reopen].map(|number| number.parse::<usize>().unwrap());
    let wait = || std::io::stdin().read_exact(&mut [0]).unwrap();
    let try_open = || File::options().append(true).create(true).open(output);
    // GlusterFS can fail a client that loses the race to create the file.
    let open = || try_open().or_else(|_| try_open()).unwrap();
    let mut records = vec![0; length * count];
    wait();
    File::open(input).unwrap().read_exact(&mut records).unwrap();
    println!("ready");
    wait();
    let mut file = open();
    println!("open");
    wait();
    let started = Instant::now();
    for record in records.chunks(length) {
        assert_eq!(file.write(record).unwrap(), length);
        if reopen != 0 {
            drop(file);
            file = open();
        }
    }
    let blocked = started.elapsed();
    file.sync_all().unwrap();
    println!("{}", blocked.as_nanos());
    // Freeing the records would take a core from the others.
    let _ = std::io::stdin().read(&mut [0]);
}
