//! Ordered writes and shared reads.

use std::fs;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use plaitfs_client::{Amount, File, Group, Mode};
use plaitfs_tests::{Cluster, Rank, Run, programs};

use crate::measure::{Effort, HOUR, Side, fresh_name, ranks};
use crate::table::{Table, Target};

const TASKS: usize = 4;
const LINE: usize = 100;

fn cluster_with_mpi() -> Cluster {
    let cluster = ranks(TASKS).start();
    fs::write(cluster.root().join("shared_pointer.c"), include_str!("shared_pointer.c")).unwrap();
    let mut compiler = cluster.command(programs::open_mpi("mpicc"));
    compiler.args(["-O2", "-o", "shared_pointer", "shared_pointer.c"]).succeeds();
    cluster
}

/// Gives the time, and the number of reads.
fn on_mpi(
    cluster: &Cluster,
    (pointer, tasks): (&str, usize),
    job: (&str, &Path),
    sizes: [usize; 2],
) -> (Duration, usize) {
    let mut mpirun = cluster.mpirun();
    mpirun.args(["--mca", "io", "ompio", "--mca", "sharedfp", pointer, "-n", &tasks.to_string()]);
    mpirun.args(["./shared_pointer", job.0]).arg(job.1).args(sizes.map(|size| size.to_string()));
    let outcome = mpirun.outcome_within(HOUR);
    assert!(outcome.status.success(), "{outcome:?}");
    let (seconds, reads) = outcome.stdout.trim().split_once(' ').unwrap();
    (Duration::from_secs_f64(seconds.parse().unwrap()), reads.parse().unwrap())
}

/// Runs a task on each rank, all starting together.
pub fn on_each<'a, T: Send>(
    ranks: impl IntoIterator<Item = &'a Rank>,
    task: impl Fn(usize, &Rank) -> T + Sync,
) -> (Duration, Vec<T>) {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let (ready, task) = (&Barrier::new(ranks.len() + 1), &task);
    thread::scope(|scope| {
        let run = |(number, rank)| scope.spawn(move || (ready.wait(), task(number, rank)).1);
        let threads: Vec<_> = ranks.into_iter().enumerate().map(run).collect();
        ready.wait();
        let start = Instant::now();
        let results = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        (start.elapsed(), results)
    })
}

pub fn ordered(effort: Effort, length: usize, rounds: usize) -> Table {
    let (cluster, rounds) = (cluster_with_mpi(), effort.size(rounds));
    let parts: Vec<_> = (0..TASKS).map(|task| vec![b'a' + task as u8; length]).collect();
    let check = |path: &Path| {
        let (bytes, round) = (fs::read(path).unwrap(), parts.concat());
        assert!(
            bytes.len() == rounds * round.len()
                && bytes.chunks(round.len()).all(|found| found == round)
        );
        fs::remove_file(path).unwrap();
    };
    let on_plait = |waits: bool| {
        let name = fresh_name();
        let (time, _) = on_each(&cluster.ranks, |task, rank| {
            let group = Group::new(task as u32, TASKS as u32).unwrap();
            let file = File::open(rank.path(&name), Mode::Write).unwrap().in_group(group);
            if waits {
                (0..rounds).for_each(|_| file.write_ordered(&parts[task]).unwrap());
            } else {
                let start = |_| file.start_write_ordered(parts[task].clone()).unwrap();
                let requests: Vec<_> = (0..rounds).map(start).collect();
                requests.into_iter().for_each(|request| request.wait().unwrap());
            }
            file.sync().unwrap();
        });
        check(&cluster[0].path(name));
        time
    };
    let with = |pointer| {
        let path = cluster.root().join(fresh_name());
        let (time, _) = on_mpi(&cluster, (pointer, TASKS), ("write", &path), [length, rounds]);
        check(&path);
        time
    };
    let target = Target::AtLeast(if length >= 1 << 20 { 0.9 } else { 0.5 });
    let sides = [
        Side::new("plaitfs, started without waiting", Target::None, || on_plait(false)),
        Side::new("plaitfs, one at a time", Target::None, || on_plait(true)),
        Side::new("Open MPI, `sharedfp lockedfile`", target, || with("lockedfile")),
        Side::new("Open MPI, `sharedfp sm`", target, || with("sm")),
    ];
    let job = format!(
        "{rounds} ordered rounds of {TASKS} parts of {length} B, until synced. plaitfs syncs each round before it reports it; Open MPI syncs once."
    );
    effort.compare(&job, rounds, "Rounds", &sides)
}

pub fn shared_reads(effort: Effort, takers: usize, batch: u64, lines: usize) -> Table {
    let (cluster, lines) = (cluster_with_mpi(), effort.size(lines));
    let text: String = (0..lines).map(|number| format!("{number:099}\n")).collect();
    let queue = cluster.main_file("queue");
    fs::write(&queue, &text).unwrap();
    fs::File::open(&queue).unwrap().sync_all().unwrap();
    let on_plait = || {
        File::open(cluster[0].path("queue"), Mode::Read).unwrap().seek(0).unwrap();
        let (time, taken) = on_each(cluster.ranks.iter().cycle().take(takers), |_, rank| {
            let (file, mut taken) =
                (File::open(rank.path("queue"), Mode::Read).unwrap(), Vec::new());
            while file.read_shared_to(Amount::Lines(batch), &mut taken).unwrap() > 0 {}
            taken
        });
        let mut taken: Vec<_> = taken.iter().flat_map(|taken| taken.chunks(LINE)).collect();
        taken.sort();
        assert!(taken.concat() == text.as_bytes(), "not every line was taken once");
        time
    };
    let on_locked_file = || {
        let (time, reads) = on_mpi(&cluster, ("lockedfile", takers), ("read", &queue), [LINE, 0]);
        assert_eq!(reads, lines);
        time
    };
    let target = match (takers, batch) {
        (_, 2..) => Target::AtLeast(1.0),
        (64.., _) => Target::AtLeast(0.5),
        _ => Target::None,
    };
    let sides = [
        Side::new("plaitfs", Target::None, on_plait),
        Side::new("Open MPI, `sharedfp lockedfile`, one at a time", target, on_locked_file),
    ];
    let job = format!(
        "{takers} tasks on {TASKS} ranks take {lines} lines of {LINE} B, {batch} at a time. plaitfs syncs its pointer each time; Open MPI never does."
    );
    effort.compare(&job, lines, "Lines", &sides)
}
