//! What a scheduler does to `plait run`. `make test-slurm` has a real one do it.

use std::fs::{self, File};
use std::process::{Child, Command};

use plaitfs_tests::{Cluster, Run, mounts, programs, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::machine::on_a_new_machine;

/// A command that appends its name, and ends when `NAME.go` exists.
struct Job<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    process: Child,
}

impl<'a> Job<'a> {
    fn start(cluster: &'a Cluster, name: &'a str, prepare: impl FnOnce(&mut Command)) -> Self {
        let script = "trap 'echo $0 >> signalled' USR1; echo $0 >> mount0/job.log; touch $0.started
            until [ -e $0.go ]; do sleep 0.02; done";
        let mut command = cluster.command(programs::plait());
        command.arg("run").arg(&cluster[0].backing).args(["mount0", "--journal-dir", "journal0"]);
        command.args(["--rail", "127.0.0.1", "--", "bash", "-c", script, name]);
        prepare(command.stderr(File::create(cluster.root().join(name)).unwrap()));
        let process = command.spawn().unwrap();
        wait_until("the job has started", || {
            cluster.root().join(format!("{name}.started")).exists()
        });
        Self { cluster, name, process }
    }

    fn let_go(&self) {
        fs::write(self.cluster.root().join(format!("{}.go", self.name)), "").unwrap();
    }

    /// Gives the status and the errors.
    fn finish(mut self) -> (Option<i32>, String) {
        self.let_go();
        let status = self.process.wait().unwrap();
        (status.code(), fs::read_to_string(self.cluster.root().join(self.name)).unwrap())
    }
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[test]
fn a_warning_signal_reaches_the_command_and_spares_the_daemon() {
    let cluster = Cluster::of(1).prepare();
    let job = Job::start(&cluster, "a", |_| ());
    signal(cluster[0].status().pid, Signal::USR1);
    signal(job.process.id(), Signal::USR1);
    wait_until("the command has had the signal", || cluster.root().join("signalled").exists());
    assert_eq!(job.finish(), (Some(0), String::new()));
}

#[test]
fn when_the_daemon_dies_the_last_command_merges_its_journal() {
    let cluster = Cluster::of(1).prepare();
    let [first, last] = ["a", "b"].map(|name| Job::start(&cluster, name, |_| ()));
    signal(cluster[0].status().pid, Signal::KILL);
    let (status, errors) = first.finish();
    assert!(status == Some(125) && errors.contains("the last command"), "{errors}");
    assert!(fs::write(cluster[0].path("late.log"), "").is_err());
    let (status, errors) = last.finish();
    assert!(status == Some(125) && errors.contains("had succeeded are merged"), "{errors}");
    assert_eq!(fs::read_to_string(cluster.main_file("job.log")).unwrap(), "a\nb\n");
    assert!(!mounts::is_mounted(&cluster[0].mountpoint));
}

#[test]
fn a_job_is_told_when_its_mount_is_another_jobs() {
    let cluster = Cluster::of(1).prepare();
    let [lender, fellow, borrower] = [("a", "7"), ("b", "7"), ("c", "8")].map(|(name, id)| {
        Job::start(&cluster, name, |command| _ = command.env("SLURM_JOB_ID", id))
    });
    lender.let_go();
    assert_eq!(fellow.finish(), (Some(0), String::new()));
    let (status, errors) = borrower.finish();
    assert!(status == Some(0) && errors.contains("job 7's"), "{errors}");
    assert_eq!(lender.finish(), (Some(0), String::new()));
}

#[test]
fn a_command_that_meets_a_daemon_on_its_way_out_tries_again() {
    let cluster = Cluster::of(1).start();
    // The moment is too short to hit, so strace plays a socket that has just gone, and one just closed.
    for fault in ["connect:error=ENOENT", "recvfrom:error=ECONNRESET"] {
        let mut run = cluster.command("strace");
        run.args(["-o", "trace", "-e", &format!("inject={fault}:when=1")]).arg(programs::plait());
        run.arg("run").arg(&cluster[0].backing).args([
            "mount0",
            "--rail",
            "127.0.0.1",
            "--",
            "true",
        ]);
        run.succeeds();
        assert!(fs::read_to_string(cluster.root().join("trace")).unwrap().contains("INJECTED"));
    }
}

#[test]
fn recover_finds_every_dead_journal_on_the_node_and_leaves_live_ranks_alone() {
    let cluster = Cluster::of(3)
        .local_backing()
        .config("merge.deadline = '300ms'\njournal.dir = 'journal2'")
        .start();
    for (rank, line) in cluster.ranks[..2].iter().zip(["a\n", "b\n"]) {
        rank.append("all.log", line);
        rank.kill();
    }
    let mut recover = cluster.command(programs::plait());
    recover.arg("recover").arg(&cluster[0].backing).args(["--rail", "127.0.0.1"]);
    let output = recover.succeeds();
    assert!(output.contains("journal0") && output.contains("journal1"), "{output}");
    assert_eq!(cluster[2].read("all.log"), "a\nb\n");
    assert_eq!(recover.succeeds(), "no dead rank has a journal on this node\n");
}

#[test]
fn jobs_leave_nothing_on_the_node_but_a_log_that_says_something() {
    let script = r#"
        plait=$FILE
        mount -t tmpfs tmpfs /var/tmp
        task() { "$plait" run shared "$1" --rail 127.0.0.1 -- bash -c 'echo line >> $0/all.log' "$1"; }
        mkdir shared
        # Tasks that come as others go meet each stage of the clearing up.
        for job in 1 2; do
            tasks=()
            for delay in $(seq 0 0.04 0.44); do
                (sleep "$delay"; task job$job) &
                tasks+=($!)
            done
            for task in "${tasks[@]}"; do wait "$task"; done
        done
        wc -l < shared/all.log
        find /var/tmp -mindepth 2
        NOTIFY_SOCKET=$PWD/nowhere task job3
        grep -o 'cannot notify' /var/tmp/*/*/log"#;
    assert_eq!(on_a_new_machine(programs::plait().as_ref(), script), "24\ncannot notify\n");
}
