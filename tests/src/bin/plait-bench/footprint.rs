//! What a rank costs in processor time and memory, and how fast a short command starts.

use std::fs;
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Rank};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::job::WRITERS;
use crate::measure::{Effort, median, ranks};
use crate::table::{Table, Target};

const BUSY_MIB: Target = Target::AtMost(256.0);

/// The largest value of a field of `/proc/PID/status` among the ranks, in MiB.
fn memory(ranks: &[Rank], field: &str) -> f64 {
    let of = |rank: &Rank| {
        let status = fs::read_to_string(format!("/proc/{}/status", rank.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
    };
    ranks.iter().map(of).fold(0.0, f64::max)
}

/// User and system time, in seconds.
fn processor_time(rank: &Rank) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", rank.pid())).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: f64 = times.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// The most anonymous memory, which leaves out the mapped journal, of any rank during `work`.
pub fn peak_memory<T>(cluster: &Cluster, work: impl FnOnce() -> T) -> (f64, T) {
    let (ranks, (working, done)) = (&cluster.ranks[..], mpsc::channel::<()>());
    thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let mut peak = memory(ranks, "RssAnon");
            while done.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
                peak = memory(ranks, "RssAnon").max(peak);
            }
            peak
        });
        let outcome = work();
        drop(working);
        (watcher.join().unwrap(), outcome)
    })
}

pub fn idle(effort: Effort) -> Table {
    let cluster = ranks(WRITERS).start();
    let _held: Vec<_> = cluster.ranks.iter().map(|rank| rank.open_append("idle.log")).collect();
    cluster.ranks.iter().for_each(|rank| rank.append("idle.log", "line\n"));
    cluster.ranks.iter().for_each(Rank::sync);
    let seconds = effort.size(10);
    let before: Vec<_> = cluster.ranks.iter().map(processor_time).collect();
    thread::sleep(Duration::from_secs(seconds as u64));
    let used = cluster.ranks.iter().zip(before).map(|(rank, before)| processor_time(rank) - before);
    let share = 100.0 * used.fold(0.0, f64::max) / seconds as f64;
    Table::figures(
        &format!("The costliest of {WRITERS} ranks that hold one file open, idle for {seconds} s."),
        &[
            ("share of a core", share, "%", Target::AtMost(0.5)),
            ("resident memory", memory(&cluster.ranks, "VmRSS"), " MiB", Target::AtMost(64.0)),
        ],
    )
}

pub fn many_files(effort: Effort) -> Table {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let mut cluster = ranks(1).prepare();
    cluster.ranks[0].prefix = vec!["prlimit".into(), "--nofile=1024:1024".into()];
    cluster.start_all();
    let names: Vec<_> = (0..effort.size(10_000)).map(|number| format!("{number}.bin")).collect();
    let start = Instant::now();
    let (peak, ()) = peak_memory(&cluster, || {
        let open = |name| (cluster[0].open_append(name), Writer::new(0));
        let mut files: Vec<_> = names.iter().map(open).collect();
        for _ in 0..10 {
            files.iter_mut().for_each(|(file, writer)| writer.append(file, 100));
        }
        let outcome = cluster[0].plait("sync").args(["--timeout", "30min"]).output().unwrap();
        assert!(outcome.status.success(), "{outcome:?}");
    });
    let seconds = start.elapsed().as_secs_f64();
    names.iter().for_each(|name| _ = assert_complete(&cluster.main_file(name), &[10]));
    Table::figures(
        &format!("{} open files get 10 records each; the rank has 1,024 descriptors.", names.len()),
        &[
            ("time until synced", seconds, " s", Target::None),
            ("peak anonymous memory", peak, " MiB", BUSY_MIB),
        ],
    )
}

pub fn start_up(effort: Effort) -> Table {
    let cluster = ranks(1).start();
    let run = |_| {
        let mut command = cluster[0].plait("status");
        let start = Instant::now();
        assert!(command.stdout(Stdio::null()).status().unwrap().success());
        start.elapsed()
    };
    let milliseconds = median((0..effort.size(100)).map(run).collect()).as_secs_f64() * 1000.0;
    let row = ("`plait status MOUNTPOINT`", milliseconds, " ms", Target::AtMost(20.0));
    Table::figures("A short command, from start to exit.", &[row])
}
