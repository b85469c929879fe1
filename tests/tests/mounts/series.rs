//! Ordered writes that are started without waiting for the last.

use std::time::Duration;
use std::{fs, thread};

use plaitfs_client::{Error, File, Group, Mode, Request, Share};
use plaitfs_tests::{Cluster, Rank, Run, programs};

fn member(rank: &Rank, task: usize, tasks: usize) -> File {
    let group = Group::new(task as u32, tasks as u32).unwrap();
    File::open(rank.path("out"), Mode::ReadWrite).unwrap().in_group(group)
}

fn start(file: &File, part: &str) -> Request<()> {
    file.start_write_ordered(part.into()).unwrap()
}

/// A line of `len` bytes more than its label, or nothing.
fn part(round: usize, task: usize, len: Option<usize>) -> String {
    len.map(|len| format!("{round} {task} {}\n", "x".repeat(len))).unwrap_or_default()
}

/// Each task keeps up to its window of rounds open. Checks the file, and that each part is a record.
fn write_rounds(
    cluster: &Cluster,
    (rounds, windows): (usize, &[usize]),
    len: impl Fn(usize, usize) -> Option<usize> + Sync,
) {
    let (tasks, part) = (windows.len(), &|round, task| part(round, task, len(round, task)));
    thread::scope(|scope| {
        for (task, rank) in cluster.ranks.iter().cycle().take(tasks).enumerate() {
            scope.spawn(move || {
                let file = member(rank, task, tasks);
                for batch in Vec::from_iter(0..rounds).chunks(windows[task]) {
                    let open =
                        Vec::from_iter(batch.iter().map(|it| start(&file, &part(*it, task))));
                    open.into_iter().for_each(|request| request.wait().unwrap());
                }
            });
        }
    });
    let all = (0..rounds).flat_map(|round| (0..tasks).map(move |task| part(round, task)));
    assert!(fs::read_to_string(cluster.main_file("out")).unwrap() == all.collect::<String>());
    let plait = |arguments: &[&str]| {
        cluster[0].command(programs::plait()).args(arguments).arg(cluster[0].path("out")).succeeds()
    };
    plait(&["verify"]);
    for task in 0..tasks {
        let log = |form| plait(&["log", "--task", &task.to_string(), form]);
        let own: String = (0..rounds).map(|round| part(round, task)).collect();
        assert!(log("--raw") == own, "the log misplaces the parts of task {task}");
        assert_eq!(log("--json").lines().count(), own.lines().count());
    }
}

#[test]
fn small_rounds_share_epochs_and_each_part_is_a_record() {
    let cluster = Cluster::of(3).start();
    write_rounds(&cluster, (5000, &[5000; 4]), |round, task| {
        (round % 7 != task).then_some(round % 90)
    });
    let epochs: u64 = cluster.ranks.iter().map(|rank| rank.status().counters.epochs).sum();
    assert!(epochs < 2500, "5000 rounds took {epochs} epochs");
}

#[test]
fn tasks_may_differ_in_their_parts_sizes_and_in_how_many_they_start() {
    let sizes = [None, Some(10), Some(40_000), Some(700_000), Some(5 << 20)];
    write_rounds(&Cluster::of(2).start(), (24, &[24, 5, 24, 7]), |round, task| match task {
        0 => Some(round),
        1 => sizes[round % 5],
        2 => Some(900_000 + round),
        _ => sizes[round % 3],
    });
}

#[test]
fn a_task_that_waits_for_each_round_keeps_step_with_one_that_does_not() {
    write_rounds(&Cluster::of(2).start(), (30, &[30, 1]), |round, _| Some(round));
}

#[test]
fn the_parts_after_a_failed_one_are_not_written() {
    let cluster = Cluster::of(2).start();
    let group = Group::new(0, 2).unwrap().with_timeout(Duration::from_secs(3));
    let (first, second) = (member(&cluster[0], 0, 2).in_group(group), member(&cluster[1], 1, 2));
    let [landed, timed_out, after, last] = ["a", "b", "c", "d"].map(|part| start(&first, part));
    second.write_ordered(b"1").unwrap();
    landed.wait().unwrap();
    assert!(matches!(timed_out.wait(), Err(Error::TimedOut(_))));
    let late = start(&first, "e");
    for request in [after, late, last] {
        let error = request.wait().unwrap_err().to_string();
        assert!(error.contains("not written") && error.contains("missing task 1"), "{error}");
    }

    let afresh = start(&first, "f");
    second.write_ordered(b"2").unwrap();
    afresh.wait().unwrap();
    assert_eq!(cluster[0].read("out"), "a1f2");
}

#[test]
fn cancelling_a_part_cancels_the_later_ones_and_spares_the_earlier() {
    let cluster = Cluster::of(2).start();
    let (first, second) = (member(&cluster[0], 0, 2), member(&cluster[1], 1, 2));
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|part| start(&first, part));
    second.write_ordered(b"1").unwrap();
    a.wait().unwrap();
    assert!(matches!(first.read_ordered(Share::Even), Err(Error::CollectiveOpen)));
    assert!(matches!(c.cancel(), Err(Error::Cancelled)));
    let [two, three] = ["2", "3"].map(|part| start(&second, part));
    assert!(matches!(d.wait(), Err(Error::Cancelled)));
    [b, two].into_iter().for_each(|request| request.wait().unwrap());
    assert_eq!(cluster[0].read("out"), "a1b2");

    first.write_ordered(b"e").unwrap();
    three.wait().unwrap();
    assert_eq!(cluster[0].read("out"), "a1b2e3");
}

#[test]
fn a_started_part_follows_the_appends_that_were_started_before_it() {
    let cluster = Cluster::of(1).start();
    let file = member(&cluster[0], 0, 1);
    let both = |round| {
        let append = file.start_write_shared(format!("append {round}\n").into()).unwrap();
        [append, start(&file, &format!("part {round}\n"))]
    };
    Vec::from_iter((0..200).flat_map(both)).into_iter().for_each(|request| request.wait().unwrap());
    let text = cluster[0].read("out");
    let place = |kind, round| text.find(&format!("{kind} {round}\n")).unwrap();
    assert!((0..200).all(|round| place("append", round) < place("part", round)));
}
