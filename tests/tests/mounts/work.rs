//! `plait work`, whose workers and ranks may die at any time.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use plaitfs_tests::{Cluster, Rank, Run, programs, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// The line is the script's `$1`.
fn work(rank: &Rank, options: &[&str], script: &str) -> Command {
    let mut command = rank.command(programs::plait());
    command.current_dir(rank.path("")).args(["work", "queue"]).args(options);
    command.args(["--", "sh", "-c", script, "sh"]);
    command
}

/// As from a login node, which has no mount.
fn status(cluster: &Cluster) -> Value {
    let mut command = cluster.command(programs::plait());
    command.args(["work", "--status", "--json"]).arg(cluster.main_file("queue"));
    serde_json::from_str(&command.succeeds()).unwrap()
}

fn with_queue(ranks: usize, lines: impl AsRef<[u8]>) -> Cluster {
    let cluster = Cluster::of(ranks).start();
    fs::write(cluster[0].path("queue"), lines).unwrap();
    cluster
}

fn numbers(count: usize) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

fn results(cluster: &Cluster) -> Vec<usize> {
    let text = fs::read_to_string(cluster.main_file("results")).unwrap();
    let mut results: Vec<_> = text.lines().map(|line| line.parse().unwrap()).collect();
    results.sort_unstable();
    results
}

fn ends(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{said}");
    said
}

const RECORD: &str = r#"echo "$1" >> results"#;

#[test]
fn workers_that_live_run_each_line_once_and_a_later_job_runs_only_new_lines() {
    let cluster = with_queue(3, numbers(200));
    let start = |at: usize| work(&cluster[at % 3], &["-j3", "--lease=1h"], RECORD).spawn().unwrap();
    for mut worker in (0..5).map(start).collect::<Vec<_>>() {
        assert!(worker.wait().unwrap().success());
    }
    assert!(results(&cluster).into_iter().eq(1..=200));
    assert!(ends(&mut work(&cluster[0], &[], RECORD), 0).contains("nothing was left"));
    cluster[1].append("queue", "201\n");
    work(&cluster[2], &[], RECORD).succeeds();
    assert!(results(&cluster).into_iter().eq(1..=201));
}

#[test]
fn every_result_is_there_though_workers_and_ranks_are_killed() {
    let cluster = with_queue(3, numbers(1000));
    let start = |at: usize| {
        let options = ["-j4", "--lease=2s", "--tries=10"];
        let script = format!("sleep 0.05; {RECORD}");
        work(&cluster[at % 3], &options, &script).stderr(Stdio::null()).spawn().unwrap()
    };
    let end = |worker: &mut Child| worker.kill().and_then(|()| worker.wait()).unwrap();
    let mut workers: Vec<_> = (0..6).map(start).collect();
    let mut random = fastrand::Rng::with_seed(18);
    let done = || status(&cluster)["done"].as_u64().unwrap();
    for stage in 0..18 {
        wait_until("more lines are done", || done() >= 50 * stage);
        std::thread::sleep(Duration::from_millis(random.u64(..50)));
        let victim = random.usize(..6);
        let mut victims = vec![victim];
        if stage % 3 == 0 {
            // A node's power fails, so only what has reached the backing can be counted on.
            cluster[victim % 3].kill();
            let done = done();
            assert!(done == 0 || BTreeSet::from_iter(results(&cluster)).len() as u64 >= done);
            cluster[victim % 3].start();
            victims.push((victim + 3) % 6);
        }
        for victim in victims {
            end(&mut workers[victim]);
            workers[victim] = start(victim);
        }
    }
    workers.iter_mut().for_each(|worker| _ = end(worker));
    assert!(start(0).wait().unwrap().success());
    assert!(BTreeSet::from_iter(results(&cluster)).into_iter().eq(1..=1000));
    let all = json!({"done": 1000, "running": 0, "failed": 0, "waiting": 0, "failures": []});
    assert_eq!(status(&cluster), all);
}

#[test]
fn a_line_is_one_argument_whatever_it_holds() {
    let lines = b"two words\n$(touch pwned); *\n--help\n'\"\\\n\xff\xfe\n";
    let cluster = with_queue(1, lines);
    work(&cluster[0], &[], r#"test $# = 1 && printf '%s\n' "$1" >> results"#).succeeds();
    assert_eq!(fs::read(cluster.main_file("results")).unwrap(), lines);
    assert!(!cluster.main_file("pwned").exists());
}

#[test]
fn a_failing_line_is_retried_and_listed_and_more_tries_run_it_again() {
    let cluster = with_queue(1, numbers(3));
    let script = format!("{RECORD}; test $1 != 2 || test -e fixed || exit 7");
    for _ in 0..2 {
        let said = ends(&mut work(&cluster[0], &[], &script), 1);
        assert!(said.contains(r#"gave up line 2 after 3 tries: "2""#), "{said}");
        assert_eq!(cluster[0].read("results"), "1\n2\n3\n2\n2\n");
    }
    let failure = json!([{"line": 2, "text": "2", "tries": 3, "how": "exit status: 7"}]);
    assert_eq!(status(&cluster)["failures"], failure);
    fs::write(cluster[0].path("fixed"), "").unwrap();
    work(&cluster[0], &["--tries=4"], &script).succeeds();
    assert_eq!(status(&cluster)["done"], 3);
}

#[test]
fn a_worker_that_is_told_to_stop_gives_its_lines_back_at_no_cost() {
    let cluster = with_queue(1, numbers(3));
    let options = ["-j2", "--tries=1", "--lease=1h"];
    let script = "trap 'exit 0' TERM; touch up$1; while sleep 0.05; do :; done";
    let mut worker = work(&cluster[0], &options, script).spawn().unwrap();
    wait_until("two run", || ["up1", "up2"].iter().all(|name| cluster.main_file(name).exists()));
    assert_eq!(
        (&status(&cluster)["running"], &status(&cluster)["waiting"]),
        (&json!(2), &json!(1))
    );
    kill_process(Pid::from_child(&worker), Signal::TERM).unwrap();
    assert_eq!(worker.wait().unwrap().code(), Some(143));
    work(&cluster[0], &options, RECORD).succeeds();
    assert_eq!(results(&cluster), [1, 2, 3]);
}

#[test]
fn a_command_that_gets_the_signal_before_its_worker_is_not_done() {
    let cluster = with_queue(1, numbers(1));
    // The worker gets its own once it has waited for the command.
    let script = "(while kill -0 $$; do :; done; kill $PPID) 2> /dev/null & exit 0";
    ends(&mut work(&cluster[0], &[], script), 143);
    assert_eq!(status(&cluster)["waiting"], 1);
}

#[test]
fn a_hangup_stops_nothing_under_nohup() {
    let cluster = with_queue(1, numbers(2));
    let script = format!("kill -HUP $PPID $$; {RECORD}");
    let mut nohup = cluster[0].command("nohup");
    nohup.current_dir(cluster[0].path("")).arg(programs::plait());
    nohup.args(["work", "queue", "--", "sh", "-c", &script, "sh"]).succeeds();
    assert_eq!(results(&cluster), [1, 2]);
}

#[test]
fn the_status_reads_a_ledger_that_is_in_the_middle_of_a_merge() {
    let cluster = with_queue(1, numbers(2));
    work(&cluster[0], &[], RECORD).succeeds();
    let ledger = cluster[0].read("queue.work");
    cluster[0].unmount();
    for end in ["\0\0\0\n", r#"{"vers"#] {
        fs::write(cluster.main_file("queue.work"), ledger.clone() + end).unwrap();
        assert_eq!(status(&cluster)["done"], 2);
    }
}

#[test]
fn a_line_that_outlasts_the_lease_stays_with_its_live_worker() {
    let cluster = with_queue(2, numbers(1));
    let script = format!("{RECORD}; sleep 7");
    let start = |at: usize| work(&cluster[at], &["--lease=5s"], &script).spawn().unwrap();
    assert!([0, 1].map(start).iter_mut().all(|worker| worker.wait().unwrap().success()));
    assert_eq!(results(&cluster), [1]);
}

#[test]
fn mistakes_are_named_and_cost_no_line() {
    let cluster = with_queue(1, numbers(2));
    let plait = |arguments: &[&str]| {
        let mut command = cluster[0].command(programs::plait());
        command.current_dir(cluster[0].path("")).arg("work").args(arguments);
        command
    };
    assert!(ends(&mut plait(&["queue", "-j2", "--", "typo"]), 127).contains("typo"));
    assert!(ends(&mut plait(&["absent", "--", "true"]), 2).contains("absent"));
    let pipe = ["/dev/stdin", "--ledger=other", "--", "true"];
    assert!(ends(plait(&pipe).stdin(Stdio::piped()), 2).contains("regular file"));
    assert!(ends(&mut plait(&["queue", "--ledger=queue", "--", "true"]), 2).contains("line 1"));
    let bare = cluster.main_file("queue");
    let said = ends(&mut plait(&[bare.to_str().unwrap(), "--", "true"]), 2);
    assert!(said.contains("not on a plaitfs mount"), "{said}");
    work(&cluster[0], &["--tries=1", "--lease=1h"], RECORD).succeeds();
    assert_eq!(results(&cluster), [1, 2]);
}

#[test]
fn a_terminal_shows_progress() {
    let cluster = with_queue(1, numbers(2));
    let worker = format!("stty cols 100; TERM=xterm {:?} work queue -- sleep", programs::plait());
    let mut script = cluster[0].command("script");
    let shown =
        script.current_dir(cluster[0].path("")).args(["-qec", &worker, "/dev/null"]).succeeds();
    assert!(shown.contains("1 done, 1 running, 0 failed, 0 waiting"), "{shown}");
}
