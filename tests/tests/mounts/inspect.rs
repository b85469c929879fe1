//! `plait log`, `plait verify` and `plait export` on files that real ranks merged.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use plaitfs_tests::{Cluster, Run, programs, wait_until};
use serde_json::Value;

fn plait(cluster: &Cluster, subcommand: &str, file: &Path) -> Command {
    let mut command = cluster.command(programs::plait());
    command.env("XDG_CACHE_HOME", cluster.root()).arg(subcommand).arg(file);
    command
}

fn records(cluster: &Cluster, file: &Path) -> Vec<Value> {
    let lines = plait(cluster, "log", file).arg("--json").succeeds();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Tasks 0 to 3, on two ranks, append `TASK:a` and then `TASK:b` to `job.log` in turn.
fn job() -> Cluster {
    let cluster = Cluster::of(2).start();
    for (round, task) in ["a", "b"].into_iter().flat_map(|round| (0..4).map(move |t| (round, t))) {
        let script = format!("echo {task}:{round} >> job.log; sync job.log");
        cluster[task % 2].bash(&script).env("SLURM_PROCID", task.to_string()).succeeds();
    }
    cluster
}

fn index_of(cluster: &Cluster, name: &str) -> PathBuf {
    let inode = fs::metadata(cluster.main_file(name)).unwrap().ino();
    let entries = fs::read_dir(cluster.main_file(format!(".plait/files/{inode}"))).unwrap();
    let mut entries = entries.map(Result::unwrap);
    entries.find(|entry| entry.file_name().to_string_lossy().starts_with("head.")).unwrap().path()
}

fn scribble(path: &Path, offset: u64) {
    File::options().write(true).open(path).unwrap().write_all_at(b"??", offset).unwrap();
}

#[test]
fn log_filters_by_task_rank_host_and_time() {
    let cluster = job();
    let file = cluster[0].path("job.log");
    let all = records(&cluster, &file);
    let raw = |words: &[&str]| plait(&cluster, "log", &file).arg("--raw").args(words).succeeds();
    let field = |record: usize, name: &str| all[record][name].as_str().unwrap();

    assert_eq!(raw(&[]), cluster[0].read("job.log"));
    assert_eq!(raw(&["--task", "2"]), "2:a\n2:b\n");
    assert_eq!(raw(&["--task", "0,3", "--host", field(0, "host")]), "0:a\n3:a\n0:b\n3:b\n");
    assert_eq!(raw(&["--task", "0-1,3", "-n", "4"]), "3:a\n0:b\n1:b\n3:b\n");
    assert_eq!((raw(&["-n", "0"]), raw(&["-n", "99"])), (String::new(), raw(&[])));
    let backwards = plait(&cluster, "log", &file).args(["--task", "3-1"]).outcome();
    assert!(
        backwards.status.code() == Some(2) && backwards.stderr.contains("0-3"),
        "{backwards:?}"
    );
    assert_eq!(raw(&["--rank", &field(1, "rank")[..8]]), "1:a\n3:a\n1:b\n3:b\n");
    assert_eq!(raw(&["--since", field(2, "time"), "--until", field(4, "time")]), "2:a\n3:a\n");
    assert_eq!(raw(&["--since", "1h ago"]), raw(&[]));
    assert_eq!(raw(&["--host", "elsewhere"]) + &raw(&["--late"]), "");

    let line = plait(&cluster, "log", &file).env("TZ", "UTC").args(["--task", "1"]).succeeds();
    let (time, host, rank) = (&field(1, "time")[..26], field(1, "host"), &field(1, "rank")[..8]);
    let first = format!("{time}+00:00 {host} rank={rank} pid={} task=1 | 1:a", all[1]["pid"]);
    assert_eq!(line.lines().next(), Some(&*first));
}

#[test]
fn the_task_is_that_of_the_process_that_wrote() {
    let cluster = Cluster::of(1).start();
    let script = "exec >> job.log
        echo $$
        SLURM_PROCID=7 bash -c 'echo $$'
        env -u SLURM_PROCID OMPI_COMM_WORLD_RANK=8 bash -c 'echo $$'
        env -i bash -c 'echo $$'
        echo $$";
    cluster[0].bash(script).env("SLURM_PROCID", "1").succeeds();
    let records = records(&cluster, &cluster[0].path("job.log"));
    let tasks: Vec<_> = records.iter().map(|record| record["task"].as_u64()).collect();
    assert_eq!(tasks, [Some(1), Some(7), Some(8), None, Some(1)]);
    for record in records {
        assert_eq!(record["text"], format!("{}\n", record["pid"]));
    }
}

#[test]
fn an_array_of_lsf_or_grid_engine_names_its_records() {
    let cluster = Cluster::of(1).start();
    let script = "exec >> job.log
        env -i LSB_JOBID=77 LSB_JOBINDEX=2 bash -c 'echo element'
        env -i LSB_JOBID=78 LSB_JOBINDEX=0 bash -c 'echo plain'
        env -i JOB_ID=4 SGE_TASK_ID=11 bash -c 'echo element'
        env -i JOB_ID=5 SGE_TASK_ID=undefined bash -c 'echo plain'
        env -i JOB_ID=6 bash -c 'echo no scheduler'";
    cluster[0].bash(script).succeeds();
    let records = records(&cluster, &cluster[0].path("job.log"));
    let column = |name| records.iter().map(|record| record[name].as_u64()).collect::<Vec<_>>();
    assert_eq!(column("job"), [Some(77), Some(78), Some(4), Some(5), None]);
    assert_eq!(column("task"), [Some(2), None, Some(11), None, None]);
}

#[test]
fn bytes_that_plaitfs_did_not_append_are_shown_as_such() {
    let cluster = Cluster::of(1).start();
    fs::write(cluster.main_file("job.log"), "header\n").unwrap();
    cluster[0].append("job.log", "one\n");
    cluster[0].append("job.log", "two\n");
    cluster[0].sync();
    let file = cluster[0].path("job.log");
    scribble(&file, 7);
    let records = records(&cluster, &file);
    let sources: Vec<_> = records.iter().map(|r| [&r["source"], &r["text"]]).collect();
    let wanted =
        [["other", "header\n"], ["overwrite", "??"], ["append", "e\n"], ["append", "two\n"]];
    assert_eq!(serde_json::json!(sources), serde_json::json!(wanted));
    let lines = plait(&cluster, "log", &file).succeeds();
    assert!(lines.starts_with("(not appended by plaitfs) | header\n"), "{lines}");
    plait(&cluster, "verify", &file).succeeds();
}

#[test]
fn control_characters_are_escaped_only_on_a_terminal() {
    let cluster = Cluster::of(1).start();
    let (file, text) = (cluster[0].path("job.log"), "\x1b[2J\u{9b}red\n");
    cluster[0].append("job.log", text);
    assert_eq!(plait(&cluster, "log", &file).arg("--raw").succeeds(), text);
    for style in [&[][..], &["--raw"], &["--json"]] {
        let mut python = cluster.command("python3");
        python.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(programs::plait());
        let shown = python.arg("log").arg(&file).args(style).succeeds();
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\u{9b}']), "{shown:?}");
    }
}

#[test]
fn follow_goes_on_through_truncation_and_rotation() {
    let cluster = Cluster::of(2).start();
    let (file, out) = (cluster[0].path("job.log"), cluster.root().join("followed"));
    cluster[1].append("job.log", "one\n");
    let mut follow = plait(&cluster, "log", &file);
    follow.args(["--follow", "--raw"]).stdout(File::create(&out).unwrap()).stderr(Stdio::null());
    let mut follow = follow.spawn().unwrap();
    let shows = |text: &str| wait_until(text, || fs::read_to_string(&out).unwrap() == text);
    shows("one\n");
    cluster[1].append("job.log", "two\n");
    shows("one\ntwo\n");
    cluster[1].bash(": > job.log; echo longer than before >> job.log").succeeds();
    shows("one\ntwo\nlonger than before\n");
    cluster[0].bash("mv job.log old.log; echo rotated >> job.log").succeeds();
    shows("one\ntwo\nlonger than before\nrotated\n");
    follow.kill().unwrap();
    follow.wait().unwrap();
}

#[test]
fn a_closed_pipe_ends_log_quietly() {
    let cluster = Cluster::of(1).start();
    cluster[0].append("long.log", "line\n".repeat(100_000));
    cluster[0].append("quiet.log", "line\n");
    for name in ["long.log", "quiet.log"] {
        let mut log = plait(&cluster, "log", &cluster[0].path(name));
        let mut log =
            log.arg("--follow").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let first = BufReader::new(log.stdout.take().unwrap()).lines().next();
        assert!(first.unwrap().unwrap().ends_with("| line"));
        wait_until("plait log has ended", || log.try_wait().unwrap().is_some());
        let output = log.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn verify_names_the_writer_of_damaged_bytes_with_no_daemon() {
    let cluster = job();
    assert!(plait(&cluster, "verify", &cluster[1].path("job.log")).succeeds().contains("8 sound"));
    cluster.unmount_all();
    let file = cluster.main_file("job.log");
    scribble(&file, 9);
    let outcome = plait(&cluster, "verify", &file).outcome();
    assert_eq!(outcome.status.code(), Some(1), "{outcome:?}");
    let lines: Vec<_> = outcome.stdout.lines().collect();
    assert!(
        lines[0].starts_with("bytes 8-11 are damaged") && lines[0].contains("task=2"),
        "{lines:?}"
    );
    assert!(lines[1].ends_with("7 sound records, 1 damaged"), "{lines:?}");
    assert_eq!(records(&cluster, &file)[2]["check"], "damaged");
}

#[test]
fn verify_finds_no_damage_in_a_file_that_is_being_merged() {
    let cluster = Cluster::of(2).config("[merge]\ninterval = \"10ms\"\n").start();
    cluster[0].append("job.log", "first\n");
    cluster[0].sync();
    let script = "for n in $(seq 30); do seq 20000 >> job.log; sync job.log; done";
    let mut writers: Vec<_> =
        cluster.ranks.iter().map(|r| r.bash(script).spawn().unwrap()).collect();
    while writers.iter_mut().any(|writer| writer.try_wait().unwrap().is_none()) {
        let report = plait(&cluster, "verify", &cluster.main_file("job.log")).succeeds();
        assert_eq!(report.lines().count(), 1, "{report}");
    }
    assert!(writers.iter_mut().all(|writer| writer.wait().unwrap().success()));
}

#[test]
fn a_missing_or_damaged_index_stops_neither_reading_nor_appending() {
    type Harm = fn(&Path);
    let harms: [(&str, Harm); 4] = [
        ("missing.log", |index| fs::remove_file(index).unwrap()),
        ("empty.log", |index| fs::write(index, "").unwrap()),
        ("start.log", |index| scribble(index, 0)),
        ("end.log", |index| scribble(index, fs::metadata(index).unwrap().len() - 2)),
    ];
    let cluster = Cluster::of(1).start();
    harms.iter().for_each(|(name, _)| cluster[0].append(name, "before\n"));
    cluster.unmount_all();
    for (name, harm) in harms {
        harm(&index_of(&cluster, name));
        let outcome = plait(&cluster, "verify", &cluster.main_file(name)).outcome();
        assert!(
            outcome.status.code() == Some(1) && outcome.stdout.contains("index"),
            "{outcome:?}"
        );
    }
    cluster.start_all();
    for (name, _) in harms {
        assert_eq!(cluster[0].read(name), "before\n");
        cluster[0].append(name, "after\n");
        assert_eq!(cluster[0].read(name), "before\nafter\n");
        let records = records(&cluster, &cluster[0].path(name));
        assert!(records[0]["text"] == "before\n" && records[1]["check"] == "ok", "{records:?}");
    }
}

#[test]
fn adios2_reads_the_export_of_a_merged_file() {
    let cluster = job();
    let python = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../python-tools/bin/python");
    for (options, steps) in [(&[][..], 1), (&["--steps", "--subfiles", "2"], 8)] {
        plait(&cluster, "export", &cluster[1].path("job.log"))
            .arg("out.bp")
            .args(options)
            .succeeds();
        let mut read = cluster.command(&python);
        read.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/read_export.py")).arg("out.bp");
        let json = read.arg(cluster.main_file("job.log")).succeeds();
        let export: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(export["steps"].as_array().unwrap().len(), steps);
        assert_eq!(export["steps"][0][0]["rows"][0]["task"], 0);
    }
}

#[test]
fn what_is_not_a_file_of_a_backing_is_refused_in_one_line() {
    let cluster = Cluster::of(1).start();
    cluster[0].bash("mkdir dir; mkfifo fifo").succeeds();
    let paths = ["absent", "dir", "fifo"].map(|name| cluster[0].path(name));
    for path in paths.iter().chain([&cluster.main_file("fifo"), &cluster.root().join("plait.toml")])
    {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(plait(&cluster, "log", path).is_refused().contains(name));
    }
}

#[test]
fn a_recovered_ranks_records_are_late_and_keep_their_time() {
    let cluster = Cluster::of(2).config("[merge]\ninterval = '1h'\ndeadline = '300ms'").start();
    let _shared = cluster[1].open_append("a.log");
    cluster[0].append("a.log", "early\n");
    cluster[0].kill();
    cluster[1].append("a.log", "prompt\n");
    cluster[1].sync();
    cluster[0].start();
    let file = cluster[1].path("a.log");
    assert_eq!(cluster[1].read("a.log"), "prompt\nearly\n");
    assert_eq!(plait(&cluster, "log", &file).args(["--raw", "--late"]).succeeds(), "early\n");
    let all = records(&cluster, &file);
    assert!(all[1]["time"].as_str().unwrap() < all[0]["time"].as_str().unwrap(), "{all:?}");
}

#[test]
fn records_keep_their_job_through_a_lane_a_partial_line_a_round_and_a_kill() {
    let cluster = Cluster::of(2).config("merge.interval = '1h'").start();
    let script = r#"exec >> job.log
        SLURM_JOB_ID=13 "$PLAIT" ordered job.log --task 0 --tasks 1 <<< ordered
        SLURM_JOB_ID=10 SLURM_PROCID=0 bash -c 'printf fi; echo rst'
        PBS_JOBID=11.head RANK=5 LOCAL_RANK=0 "$PLAIT" exec bash -c 'for n in {1..50}; do echo $n; done'
        echo none
        PLAIT_JOB=12 PLAIT_TASK=0 bash -c 'echo last'"#;
    let _held = cluster[1].open_append("job.log");
    let mut writers = cluster[0].bash(script);
    writers.env_remove("SLURM_JOB_ID").env("PLAIT", plaitfs_tests::programs::plait()).succeeds();
    cluster[0].restart();
    let file = cluster[1].path("job.log");
    let raw = |words: &[&str]| plait(&cluster, "log", &file).arg("--raw").args(words).succeeds();
    assert_eq!(raw(&["--job", "10,12-13", "--task", "0"]), "ordered\nfirst\nlast\n");
    assert_eq!(raw(&["--job", "11", "--task", "5", "-n", "2"]), "49\n50\n");
    assert_eq!(raw(&["--job", "11"]).lines().count(), 50);
    let all = records(&cluster, &file);
    assert_eq!((&all[1]["job"], all[52]["job"].is_null()), (&10.into(), true));
    let line = plait(&cluster, "log", &file).args(["-n", "1"]).succeeds();
    assert!(line.contains(" job=12 task=0 ") && line.ends_with("| last\n"), "{line}");
}
