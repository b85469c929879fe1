//! What a rank costs in processor time and memory, and how fast a short command starts.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Rank};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::job::WRITERS;
use crate::measure::{Effort, clear, median, median_of, ranks, timed};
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
        &format!(
            "The costliest of {WRITERS} ranks that hold one file open, idle for {seconds} s, measured once."
        ),
        &[
            ("share of a core", share, "%", Target::AtMost(0.5)),
            ("resident memory", memory(&cluster.ranks, "VmRSS"), " MiB", Target::AtMost(64.0)),
        ],
    )
}

/// Gives the seconds until `sync` has returned. The files are made in `dir`, and checked in `beneath`.
fn fill_files(count: usize, dir: &Path, beneath: &Path, sync: impl FnOnce()) -> f64 {
    let names: Vec<_> = (0..count).map(|number| format!("{number}.bin")).collect();
    let mut files = Vec::new();
    let time = timed(|| {
        let open = |name| File::options().append(true).create(true).open(dir.join(name)).unwrap();
        files.extend(names.iter().map(|name| (open(name), Writer::new(0))));
        for _ in 0..10 {
            files.iter_mut().for_each(|(file, writer)| writer.append(file, 100));
        }
        sync();
    });
    names.iter().for_each(|name| _ = assert_complete(&beneath.join(name), &[10]));
    time.as_secs_f64()
}

pub fn many_files(effort: Effort) -> Table {
    let (limit, count) = (getrlimit(Resource::Nofile), effort.size(10_000));
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    // Nothing is removed until the end, since ext4 then searches past the freed inodes for minutes.
    let mut used = Vec::new();
    let runs = effort.interleave(&[true, false], |on_plait| {
        let mut cluster = ranks(1).prepare();
        cluster.ranks[0].prefix = vec!["prlimit".into(), "--nofile=1024:1024".into()];
        let rank = &cluster[0];
        let sync_disk = || rustix::fs::syncfs(File::open(&rank.backing).unwrap()).unwrap();
        sync_disk();
        let run = if *on_plait {
            rank.start();
            let sync = || assert!(rank.plait("sync").status().unwrap().success());
            let run =
                peak_memory(&cluster, || fill_files(count, &rank.mountpoint, &rank.backing, sync));
            rank.kill();
            run
        } else {
            (0.0, fill_files(count, &rank.backing, &rank.backing, sync_disk))
        };
        used.push(cluster);
        run
    });
    used.iter().for_each(|cluster| clear(&cluster[0].backing));
    let [ours, local] = [0, 1].map(|side| median_of(runs[side].iter().map(|run| run.1).collect()));
    let peak = median_of(runs[0].iter().map(|run| run.0).collect());
    Table::figures(
        &format!("{count} open files get 10 records each; the rank has 1,024 descriptors."),
        &[
            ("time until synced", ours, " s", Target::AtMost(11.3)),
            ("the same on the local disk, with one `syncfs`", local, " s", Target::None),
            ("ratio of the times", ours / local, "x", Target::None),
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
