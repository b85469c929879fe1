//! Writers under `plait exec` that stop, die or scribble, and daemons that die under them.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use plaitfs_tests::bypass::{self, CALLS, count_lines, scene};
use plaitfs_tests::{Cluster, Run, wait_until};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::backing;

/// The lines that the scene `halt` writes before the one in which it stops.
const BEFORE_HALT: usize = 20;

fn halted(cluster: &Cluster, file: &str, calls: &str) -> Child {
    let child = scene(cluster, "halt", file).env("CALLS", calls).spawn().unwrap();
    let status = format!("/proc/{}/status", child.id());
    wait_until("the writer has stopped", || {
        fs::read_to_string(&status).unwrap().contains("State:\tT")
    });
    child
}

fn end(mut child: Child, signal: Signal) -> Option<i32> {
    kill_process(Pid::from_child(&child), signal).unwrap();
    child.wait().unwrap().code()
}

fn main_lines(cluster: &Cluster, file: &str) -> Vec<usize> {
    count_lines(&fs::read_to_string(cluster.main_file(file)).unwrap())
}

#[test]
fn the_kill_tests_pass_with_the_bypass() {
    bypass::rerun(&["kills::"], &[("PLAIT_TEST_FAULTS", "16")]);
}

#[test]
fn a_writer_that_is_stopped_or_killed_in_a_record_holds_up_nobody() {
    let cluster = Cluster::of(2).start();
    let ends = [(Signal::KILL, BEFORE_HALT), (Signal::CONT, BEFORE_HALT + 1)];
    for ((signal, lines), calls) in ends.into_iter().flat_map(|end| CALLS.map(|it| (end, it))) {
        let file = &format!("{calls}-{lines}.log");
        let writer = halted(&cluster, file, calls);
        cluster[0].append(file, "1 0 0 \n");
        cluster[0].sync();
        assert_eq!(main_lines(&cluster, file), [BEFORE_HALT, 1]);
        end(writer, signal);
        assert_eq!(count_lines(&cluster[1].read(file)), [lines, 1]);
    }
}

#[test]
fn a_record_that_was_begun_before_a_recovery_is_not_acknowledged_after_it() {
    for calls in CALLS {
        let cluster = Cluster::of(1).start();
        let writer = halted(&cluster, "a.log", calls);
        cluster[0].kill();
        backing::recover(&cluster, 0).succeeds();
        assert_eq!(end(writer, Signal::CONT), Some(Errno::NOTCONN.raw_os_error()));
        assert_eq!(main_lines(&cluster, "a.log"), [BEFORE_HALT]);
    }
}

#[test]
fn a_daemon_that_is_killed_at_full_speed_loses_and_repeats_nothing() {
    let (cluster, mut random) = (Cluster::of(1).prepare(), fastrand::Rng::with_seed(1));
    for round in 0..12 {
        let file = format!("{round}.{}", ["log", "bin", "gz"][round % 3]);
        cluster[0].start();
        let mut flood = scene(&cluster, "flood", &file);
        let writer = flood.env("CALLS", CALLS[round / 6]).stdout(Stdio::piped()).spawn().unwrap();
        wait_until("the bypass is taken", || cluster[0].status().counters.bypassed_records > 0);
        std::thread::sleep(Duration::from_millis(random.u64(..100)));
        if round % 6 >= 3 {
            // So that the lane is left with much in it.
            cluster[0].suspend();
            std::thread::sleep(Duration::from_millis(20));
        }
        cluster[0].kill();
        let told = String::from_utf8(writer.wait_with_output().unwrap().stdout).unwrap();
        let [errno, taken] =
            told.split_whitespace().flat_map(str::parse).collect::<Vec<usize>>()[..]
        else {
            panic!("the writer said {told:?}")
        };
        assert!(matches!(
            Errno::from_raw_os_error(errno as i32),
            Errno::NOTCONN | Errno::CONNABORTED
        ));
        backing::recover(&cluster, 0).succeeds();
        let found = main_lines(&cluster, &file)[0];
        assert!((taken..=taken + 1).contains(&found), "{found} of {taken} lines are in {file}");
    }
    assert_eq!(crate::backing::entries(&cluster, "lost+found").len(), 0);
}

#[test]
fn writers_wait_for_a_small_journal_and_are_not_harmed_by_a_scribbler() {
    let cluster = Cluster::of(1).config("journal.max_size = '8MiB'").start();
    let writers = [0, 1].map(|writer| {
        let mut plenty = scene(&cluster, "plenty", "a.log");
        plenty.env("CALLS", CALLS[writer]).arg(writer.to_string()).spawn().unwrap()
    });
    scene(&cluster, "scribble", "junk.log").succeeds();
    assert!(writers.into_iter().all(|mut writer| writer.wait().unwrap().success()));
    assert!(cluster[0].status().counters.bypassed_records > 10_000);
    cluster[0].unmount();
    assert_eq!(main_lines(&cluster, "a.log"), [200_000; 2]);
    assert!(fs::read_to_string(&cluster[0].log).unwrap().contains("damaged its lane"));
}
