//! `plait ordered`, writing and reading.

use std::fs;
use std::process::Command;
use std::thread;

use plaitfs_client::{Error, File, Group, Mode};
use plaitfs_tests::{Cluster, Outcome, Rank, Run, programs, wait_until};

/// Runs `script` on a rank's mount, with `ordered` standing for this task's `plait ordered`.
fn task(rank: &Rank, task: usize, tasks: usize, script: &str) -> Command {
    let define =
        format!("ordered() {{ \"$PLAIT\" ordered --task {task} --tasks {tasks} \"$@\"; }}");
    let mut command = rank.bash(&format!("{define}\nT={task}\n{script}"));
    command.env("PLAIT", programs::plait());
    command
}

fn together(commands: impl IntoIterator<Item = Command>) -> Vec<Outcome> {
    let running: Vec<_> =
        commands.into_iter().map(|mut one| thread::spawn(move || one.outcome())).collect();
    running.into_iter().map(|thread| thread.join().unwrap()).collect()
}

/// Deals the tasks out over the ranks, and gives their outputs.
#[track_caller]
fn all_succeed(cluster: &Cluster, tasks: usize, script: &str) -> Vec<String> {
    let ranks = cluster.ranks.iter().cycle().take(tasks).enumerate();
    let outcomes = together(ranks.map(|(number, rank)| task(rank, number, tasks, script)));
    assert!(outcomes.iter().all(|outcome| outcome.status.success()), "{outcomes:#?}");
    outcomes.into_iter().map(|outcome| outcome.stdout).collect()
}

fn member(rank: &Rank, task: u32, tasks: u32) -> File {
    File::open(rank.path("out"), Mode::Write).unwrap().in_group(Group::new(task, tasks).unwrap())
}

/// Returns once some task is waiting in a round of more than one, which refuses a round of one.
fn wait_for_round(rank: &Rank) {
    wait_until("a task is waiting", || {
        matches!(member(rank, 0, 1).write_ordered(b""), Err(Error::Refused(_)))
    });
}

/// Keeps a task waiting, even though [`wait_for_round`] may be first and have it refused.
fn insisting(script: &str) -> String {
    format!(
        "until {script} 2> \"../said$T\"; do grep -q 'counts' \"../said$T\" || {{ cat \"../said$T\" >&2; exit 1; }}; done"
    )
}

#[test]
fn rounds_land_in_task_order_after_earlier_appends_and_are_indexed() {
    let cluster = Cluster::of(3).config("merge.interval = '1min'").start();
    cluster[1].append("out", "before\n");
    let script = "for round in 0 1 2; do
        { [ $T = $round ] || echo \"$round $T\"; } | ordered out; done";
    all_succeed(&cluster, 5, script);
    let parts = (0..3)
        .flat_map(|round| (0..5).filter(move |task| *task != round).map(move |task| (round, task)));
    let expected: String = parts.map(|(round, task)| format!("{round} {task}\n")).collect();
    assert_eq!(
        fs::read_to_string(cluster.main_file("out")).unwrap(),
        format!("before\n{expected}")
    );
    let checks = "\"$PLAIT\" verify out > /dev/null; \"$PLAIT\" log --task 1 --raw out";
    assert_eq!(task(&cluster[0], 0, 1, checks).succeeds(), "0 1\n2 1\n");
}

#[test]
fn a_round_of_empty_parts_succeeds_and_adds_nothing() {
    let cluster = Cluster::of(2).start();
    all_succeed(&cluster, 2, "ordered out < /dev/null");
    assert_eq!(cluster[0].read("out"), "");
}

#[test]
fn a_part_may_be_larger_than_the_journal_and_than_memory() {
    let cluster = Cluster::of(2).config("journal.max_size = '16MiB'").start();
    let part = "yes part$T | head -c $((T * 150000000 + 7))";
    all_succeed(&cluster, 2, &format!("set +o pipefail; {part} | (ulimit -v 100000; ordered out)"));
    let compare = format!(
        "set +o pipefail; for T in 0 1; do {part}; done | cmp - out; \"$PLAIT\" verify out"
    );
    task(&cluster[0], 0, 1, &compare).succeeds();
}

#[test]
fn groups_keep_jobs_apart() {
    let cluster = Cluster::of(2).start();
    let job = |(group, number): (&str, usize)| {
        task(
            &cluster[number],
            number,
            2,
            &format!("echo {group}$T | ordered out --group '{group} \"'"),
        )
    };
    let outcomes = together([("a", 1), ("b", 0), ("a", 0), ("b", 1)].map(job));
    assert!(outcomes.iter().all(|outcome| outcome.status.success()), "{outcomes:#?}");
    assert!(["a0\na1\nb0\nb1\n", "b0\nb1\na0\na1\n"].contains(&&*cluster[0].read("out")));
}

#[test]
fn at_a_timeout_every_waiting_task_names_the_missing_and_appends_go_on() {
    let cluster = Cluster::of(2).start();
    let mut patient = task(&cluster[0], 0, 4, &insisting("echo zero | ordered out"));
    let patient = thread::spawn(move || patient.outcome());
    wait_for_round(&cluster[1]);
    cluster[0].append("out", "meanwhile\n");
    assert_eq!(cluster[1].read("out"), "meanwhile\n");

    let hasty = task(&cluster[1], 2, 4, "echo two | ordered out --timeout 300ms").is_refused();
    let patient = patient.join().unwrap();
    assert!(!patient.status.success());
    for said in [hasty, patient.stderr] {
        assert!(said.ends_with("missing tasks 1, 3\n"), "{said}");
    }
    all_succeed(&cluster, 4, "echo $T | ordered out");
    assert_eq!(cluster[1].read("out"), "meanwhile\n0\n1\n2\n3\n");
}

#[test]
fn a_repeated_task_and_another_count_are_refused_and_the_round_goes_on() {
    let cluster = Cluster::of(2).start();
    let mut first = task(&cluster[0], 0, 2, &insisting("echo first | ordered out"));
    let first = thread::spawn(move || first.succeeds());
    wait_for_round(&cluster[1]);
    let repeated = task(&cluster[1], 0, 2, "echo again | ordered out").is_refused();
    assert!(repeated.contains("task 0 is repeated"), "{repeated}");
    let miscounted = task(&cluster[1], 1, 3, "echo three | ordered out").is_refused();
    assert!(miscounted.contains("counts 3 tasks, but task 0 is waiting for 2"), "{miscounted}");
    task(&cluster[1], 1, 2, "echo second | ordered out").succeeds();
    first.join().unwrap();
    assert_eq!(cluster[0].read("out"), "first\nsecond\n");
}

#[test]
fn the_part_of_a_killed_task_or_rank_does_not_land_and_it_can_start_again() {
    let cluster = Cluster::of(2).config("merge.deadline = '300ms'").start();
    for kill_rank in [false, true] {
        let script = insisting("echo doomed | ordered out");
        let mut doomed = task(&cluster[0], 0, 2, &script);
        let mut doomed =
            std::os::unix::process::CommandExt::process_group(&mut doomed, 0).spawn().unwrap();
        wait_for_round(&cluster[1]);
        if kill_rank {
            cluster[0].kill();
        }
        let group = rustix::process::Pid::from_child(&doomed);
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        doomed.wait().unwrap();
        wait_until("the part is withdrawn", || {
            member(&cluster[1], 0, 1).write_ordered(b"").is_ok()
        });
        if kill_rank {
            cluster[0].start();
        }
        all_succeed(&cluster, 2, "echo $T | ordered out");
    }
    assert_eq!(cluster[0].read("out"), "0\n1\n0\n1\n");
}

#[test]
fn an_even_split_gives_every_line_to_one_task_in_order() {
    let cluster = Cluster::of(2).start();
    let long = format!("a\n{}\nb", "x".repeat(100_000));
    let numbers: String = (100..200).map(|number| format!("{number}\n")).collect();
    for (name, text) in [("numbers", &*numbers), ("long", &long), ("one", "1\n"), ("empty", "")] {
        cluster[0].append(name, text);
        let shares = all_succeed(&cluster, 4, &format!("ordered --read {name}"));
        assert_eq!(shares.concat(), text, "{name}");
        let whole = |share: &String| share.is_empty() || share.ends_with(['\n', 'b']);
        assert!(shares.iter().all(whole), "{name}");
        assert!(name != "numbers" || shares.iter().all(|share| share.lines().count() == 25));
    }
}

#[test]
fn an_ordered_read_shares_the_pointer_with_take_and_outlives_its_host() {
    let cluster = Cluster::of(2).start();
    fs::write(cluster.main_file("in"), "first\nabcdefghijklmnop").unwrap();
    assert_eq!(
        task(&cluster[0], 0, 1, "\"$PLAIT\" take in; ordered --read in --bytes 1").succeeds(),
        "first\na"
    );
    assert_eq!(all_succeed(&cluster, 4, "ordered --read in --bytes $T"), ["", "b", "cd", "efg"]);
    cluster[0].unmount();
    cluster[0].start();
    assert_eq!(all_succeed(&cluster, 3, "ordered --read in --bytes 5"), ["hijkl", "mnop", ""]);
    let alone = task(&cluster[0], 1, 2, "ordered --read in --timeout 100ms").is_refused();
    assert!(alone.ends_with("missing task 0\n"), "{alone}");
}

#[test]
fn mistakes_are_named_and_create_nothing() {
    let cluster = Cluster::of(1).start();
    for (arguments, cause) in [
        ("out", "pass --task and --tasks"),
        ("out --task 2 --tasks 2", "no task 2 among 2"),
        ("out --task 0 --tasks 0", "from 1 to 50000 tasks"),
        ("../out --task 0 --tasks 1", "not a regular file on a plaitfs mount"),
        ("none/out --task 0 --tasks 1", "No such file"),
        ("--read out --task 0 --tasks 1", "No such file"),
    ] {
        let said =
            task(&cluster[0], 0, 1, &format!("env -i \"$PLAIT\" ordered {arguments}")).is_refused();
        assert!(said.contains(cause), "{arguments}: {said}");
    }
    assert!(!cluster.main_file("out").exists() && !cluster.root().join("out").exists());
}

#[test]
fn ordered_writes_and_reads_give_the_bytes_that_open_mpi_gives() {
    let (cluster, mut rng) = (Cluster::of(4).start(), fastrand::Rng::with_seed(1));
    let at = |name: String| cluster.root().join(name);
    let numbered = || (0..3).flat_map(|round| (0..4).map(move |rank| format!("{round}.{rank}")));
    let lens = [100, 0, 5_000_000, 1, 0, 0, 7, 0, 70_000, 4096, 33, 1 << 20];
    for (number, len) in numbered().zip(lens) {
        let mut bytes = vec![0; len];
        rng.fill(&mut bytes);
        fs::write(at(format!("part.{number}")), bytes).unwrap();
    }
    fs::write(at("ordered.c".into()), include_str!("ordered.c")).unwrap();
    cluster.command(programs::open_mpi("mpicc")).args(["-o", "ordered", "ordered.c"]).succeeds();
    let mpirun = |program: &[&str]| {
        let mut command = cluster.mpirun();
        command.args(["-n", "4"]).args(program);
        command.env("PLAIT", programs::plait()).succeeds();
    };
    mpirun(&[
        "--mca",
        "io",
        "ompio",
        "--mca",
        "sharedfp",
        "lockedfile",
        "./ordered",
        "by-mpi",
        "3",
    ]);
    let script = r#"T=$OMPI_COMM_WORLD_RANK
        for round in 0 1 2; do "$PLAIT" ordered mount$T/out < part.$round.$T; done
        for round in 0 1 2; do
            len=$(wc -c < part.$round.$(((T + 1) % 4)))
            "$PLAIT" ordered --read --bytes $len mount$T/out > plait.$round.$T
        done"#;
    mpirun(&["bash", "-ec", script]);

    let by_mpi = fs::read(at("by-mpi".into())).unwrap();
    assert_eq!(by_mpi.len(), lens.iter().sum::<usize>());
    assert!(by_mpi == fs::read(cluster.main_file("out")).unwrap(), "the files differ");
    for number in numbered() {
        let [ours, theirs] =
            ["plait", "mpi"].map(|who| fs::read(at(format!("{who}.{number}"))).unwrap());
        assert!(ours == theirs, "share {number} differs");
    }
}
