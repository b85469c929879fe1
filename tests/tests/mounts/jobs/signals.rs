//! Slurm signals a task alone, or with its descendants. Either way the command gets each signal once.

use plaitfs_tests::{Account, Cluster, Run};

/// The script plays Slurm's step daemon. The first USR1 is for all, and reaches the task last, so that
/// a second copy could not merge with it. `plait run` passes signals on in turn, so that would precede the USR2.
const STEP: &str = r#"
printf slurmstepd > /proc/$$/comm
mkdir shared
SLURM_JOB_ID=7 SLURM_STEP_ID=0 plait run shared $MOUNTPOINT -- /usr/bin/python3 -uc '
import signal
signals = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready")
while (got := signal.sigwait(signals)) != signal.SIGTERM:
    print(got.name)' > got &
task=$!
lines() { until [ "$(cat got | wc -l)" -ge $1 ]; do sleep 0.02; done; }
lines 1
kill -USR1 $(grep -l "^PPid:.$task$" /proc/[0-9]*/status 2> /dev/null | cut -d/ -f3)
lines 2
kill -USR1 $task
kill -USR2 $task
lines 3
kill -USR1 $task
lines 4
kill -TERM $task
wait $task
xargs < got
"#;

#[test]
fn the_command_gets_a_signal_once_whether_slurm_sends_it_to_all_or_only_to_the_task() {
    for mountpoint in ["mount", ""] {
        let cluster = Cluster::of(0).config("fabric.rails = '127.0.0.1'").prepare();
        let got = Account::User.bash(&cluster, STEP).env("MOUNTPOINT", mountpoint).succeeds();
        assert_eq!(got, "ready SIGUSR1 SIGUSR2 SIGUSR1\n");
    }
}
