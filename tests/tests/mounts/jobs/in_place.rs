//! `plait run DIR -- COMMAND`: the mount at the backing's own path.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use plaitfs_tests::{Account, Cluster, Run, programs, wait_until};

/// `$D` is the backing, and `$E` the same through another client, if there is one.
const PRELUDE: &str = r#"
set -o pipefail
mkdir -m 700 "$D"
await() { until [ -e "$HOME/$1" ]; do sleep 0.02; done; }
kind() { if [[ $(plait status --json "$1" 2>&1) = *'"counters"'* ]]; then echo mount; else echo plain; fi; }
status() { local code=0; "$@" 2>&1 || code=$?; echo "status $code"; }
export -f await kind
"#;
const NOTHING_IS_LEFT: &str = r#"
if grep -F "$D" /proc/self/mounts | grep fuse.plait; then exit 1; fi
find /var/tmp/plait-$UID/mounts -mindepth 1 -newer "$HOME/../plait.toml"
"#;

fn cluster() -> Cluster {
    let cluster = Cluster::of(2).config("fabric.rails = '127.0.0.1'").prepare();
    fs::set_permissions(&cluster[0].backing, Permissions::from_mode(0o777)).unwrap();
    cluster
}

fn bash(cluster: &Cluster, account: Account, script: &str) -> Command {
    let mut command = account.bash(cluster, &format!("{PRELUDE}{script}{NOTHING_IS_LEFT}"));
    command.env("D", cluster[0].backing.join("a dir")).env("E", cluster[1].backing.join("a dir"));
    command
}

/// Gives the script's output, with `DIR` for the backing.
#[track_caller]
fn output(account: Account, script: &str) -> String {
    let cluster = cluster();
    let text = bash(&cluster, account, script).succeeds();
    wait_until("the daemons have ended", || cluster.processes().is_empty());
    text.replace(cluster[0].backing.join("a dir").to_str().unwrap(), "DIR")
}

/// `make test-nfs` runs this where root is squashed, too.
#[test]
fn an_ordinary_users_jobs_append_to_one_file_by_its_own_path() {
    let script = r#"
        job() {
            cd "$2"
            SLURM_JOB_ID=$1 plait run . -- bash -euc '
                touch ~/$0; await 1; await 2
                for n in $(seq 100); do echo $0$n; echo $0$n >> "$PWD/opened.log"; done
                plait status . --json | grep -o "\"pid\":[0-9]*" >> daemons' $1 >> inherited.log
        }
        touch "$D/inherited.log"
        job 1 "$D" & first=$!
        job 2 "$E" & second=$!
        wait $first; wait $second
        for file in inherited.log opened.log; do
            sort "$D/$file" | cmp - <(printf '%s\n' {1,2}{1..100} | sort)
            test -O "$D/$file"
            plait log --json "$D/$file" | grep -o '"rank":"[^"]*"' | sort | uniq -c | awk '{print $1}'
        done
        sort -u "$D/daemons" | wc -l"#;
    assert_eq!(output(Account::User, script), "100\n100\n100\n100\n2\n");
}

#[test]
fn only_the_command_sees_the_mount_and_it_keeps_its_ids_and_status() {
    let script = r#"
        ids="$(id -u) $(id -g) $(grep CapEff /proc/self/status)"
        status plait run "$D" -- bash -c '
            test "$0" = "$(id -u) $(id -g) $(grep CapEff /proc/self/status)" && kind "$D"
            touch ~/started; await seen; exit 42' "$ids" > inside &
        await started
        kind "$D"
        touch seen
        wait
        cat inside
        status plait run "$D" -- ./no-such-program | tail -n 1"#;
    for account in [Account::User, Account::Root] {
        assert_eq!(output(account, script), "plain\nmount\nstatus 42\nstatus 127\n", "{account:?}");
    }
}

#[test]
fn the_working_directory_and_the_shells_appending_descriptors_lead_through_the_mount() {
    let script = r#"
        mkdir "$D/sub"
        cp /bin/bash "$D/sub/program"
        ln -s "$D/sub" link
        cd link
        echo before > out.log
        {
            flock 9
            plait run .. -- ./program -euc '
                kind .; echo error >&2; echo third >&3
                for fd in 1 2 3 4 5 9; do kind /proc/$$/fd/$fd | cat >> ~/kinds; done
                flock -n 9; echo replaced >&5' 3>> third.log 4< . 5> plain.txt
            echo after
        } >> out.log 2>&1 9>> lock
        cat out.log third.log plain.txt
        xargs < ~/kinds"#;
    let expected =
        "before\nmount\nerror\nafter\nthird\nreplaced\nmount mount mount mount plain plain\n";
    assert_eq!(output(Account::User, script), expected);
}

#[test]
fn a_directory_of_another_of_the_users_groups_can_be_written() {
    let script = r#"
        group=$(id -G | awk '{print $NF}')
        chgrp $group "$D"; chmod g+s "$D"
        echo one > "$D/old.log"
        plait run "$D" -- bash -euc 'cd "$D"; echo two >> old.log; mkdir new; mv old.log new'
        test $(stat -c %g "$D/new") = $group
        cat "$D/new/old.log""#;
    assert_eq!(output(Account::User, script), "one\ntwo\n");
}

#[test]
fn plaits_own_commands_work_on_the_directory_from_inside() {
    let script = r#"
        plait run "$D" -- bash -euo pipefail -c '
            cd "$D"
            SLURM_PROCID=7 sh -c "echo one >> all.log"
            seq -w 900 | plait exec -- dd bs=4 iflag=fullblock status=none >> all.log
            plait sync .; plait sync all.log
            plait status "$D" | grep -o "$D at .*"
            plait status . --json | grep -c "\"bypassed_records\":[1-9]"
            plait log --task 7 --raw all.log
            plait take all.log
            echo part | plait ordered parts --task 0 --tasks 1
            plait run . -- sh -c "echo nested >> parts"
            cat parts
            plait verify all.log >&2
            plait export all.log all.bp >&2; test -s all.bp
            plait gc . >&2
            plait recover "$D"
            plait doctor . | grep -c "is mounted, and has had no error"'"#;
    let expected =
        "DIR at DIR\n1\none\none\npart\nnested\nno dead rank has a journal on this node\n1\n";
    for account in [Account::User, Account::Root] {
        assert_eq!(output(account, script), expected, "{account:?}");
    }
}

#[test]
fn mpi_tasks_reach_each_others_memory_even_from_different_directories() {
    let cluster = cluster();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mounts/jobs/peek.c");
    cluster.command(programs::open_mpi("mpicc")).args([source, "-o", "peek"]).succeeds();
    let script = r#"
        mkdir "$D"/{0,1}
        $MPIRUN -n 4 bash -c 'cd "$D/$((OMPI_COMM_WORLD_RANK / 3))"; exec plait run . -- ~/../peek >> all.log'
        sort "$D"/*/all.log | xargs"#;
    let mpirun = format!("{} {}", programs::open_mpi("mpirun").display(), programs::MPIRUN_OPTIONS);
    let seen = bash(&cluster, Account::User, script).env("MPIRUN", mpirun).succeeds();
    assert_eq!(seen, "0>1 1>2 2>3 3>0\n");
}

#[test]
fn a_latecomer_shares_the_namespace_and_the_daemon_after_their_maker_has_gone() {
    let script = r#"
        task() {
            plait run "$D" -- bash -c '
                echo $(readlink /proc/self/ns/user) $(plait status "$D" --json | grep -o "\"pid\":[0-9]*")
                touch ~/$0; await $1' "$@"
        }
        task first second >> seen & first=$!
        await first
        task second third >> seen & second=$!
        wait $first
        task third third >> seen
        wait $second
        uniq -c seen | awk '{print $1, NF}'"#;
    assert_eq!(output(Account::User, script), "3 3\n");
}

#[test]
fn a_user_who_may_make_no_namespace_is_given_the_two_path_form() {
    // The limit is that of the script's own user namespace.
    let script = r#"
        confined() {
            unshare --user --map-current-user --keep-caps bash -euc '
                echo 0 > /proc/sys/user/max_user_namespaces
                exec setpriv --inh-caps -all --ambient-caps -all "$@"' - "$@"
        }
        status confined plait run "$D" -- touch "$D/ran"
        ls -A "$D"
        { confined plait doctor || true; } | grep -c 'WARN  namespace'"#;
    let text = output(Account::User, script);
    assert!(
        text.starts_with("plait: cannot show the mount at \"DIR\" itself: cannot make a user"),
        "{text}"
    );
    let advice = "plait run \"DIR\" /tmp/plait-$SLURM_JOB_ID -- COMMAND\nstatus 125\n1\n";
    assert!(text.ends_with(advice), "{text}");
}

#[test]
fn a_user_is_told_why_a_second_directory_cannot_be_mounted_from_inside() {
    let script = r#"mkdir other; status plait run "$D" -- plait run other -- true"#;
    let text = output(Account::User, script);
    assert!(text.ends_with("around this command a mountpoint\nstatus 125\n"), "{text}");
}

#[test]
fn commands_that_come_as_others_go_all_get_a_mount() {
    let script = r#"
        for delay in $(seq 0 0.06 1.4); do
            (sleep $delay; plait run "$D" -- echo line >> "$D/all.log") &
            tasks+=($!)
        done
        for task in "${tasks[@]}"; do wait $task; done
        plait log --json "$D/all.log" | grep -c '"pid":[1-9]'
        uniq -c "$D/all.log" | xargs"#;
    assert_eq!(output(Account::User, script), "24\n24 line\n");
}

#[test]
fn a_writer_whose_mount_is_unmounted_keeps_every_append_that_succeeded() {
    let script = r#"
        cd "$D"
        status plait run . -- bash -c '
            count=0
            while echo line 2> /dev/null >> all.log; do
                if ((++count == 10)); then plait unmount . & fi
            done
            wait; echo $count > ~/count' | tail -n 1
        test $(wc -l < all.log) = $(cat ~/count)"#;
    assert_eq!(output(Account::User, script), "status 125\n");
}

/// The command makes its mount go, and then writes by every way that it has, and ignores errors.
#[track_caller]
fn after_losing_the_mount(account: Account, how: &str) -> String {
    let script = format!(
        r#"
        cd "$D"
        status plait run . -- bash -c '
            exec 2> /dev/null
            echo kept >> all.log
            daemon=$(plait status . --json | grep -oP "\"pid\":\K[0-9]+")
            {how}
            while stat -f . > /dev/null; do sleep 0.02; done
            echo lost >> all.log; echo lost >> "$D/all.log"; echo lost > "$D/new"; echo lost >&3
            true' 3>> all.log
        ls; cat all.log"#
    );
    let text = output(account, &script);
    assert!(text.ends_with("\nstatus 125\nall.log\nkept\n"), "{text}");
    text
}

#[test]
fn when_the_daemon_is_killed_nothing_falls_through_to_the_backing() {
    let text = after_losing_the_mount(Account::User, "kill -KILL $daemon");
    assert!(text.contains("had succeeded are merged"), "{text}");
}

#[test]
fn after_plait_unmount_nothing_falls_through_to_the_backing() {
    after_losing_the_mount(Account::User, "plait unmount .");
}

#[test]
fn a_command_whose_mount_root_takes_away_is_ended_with_its_descendants() {
    // `plait run` is stopped meanwhile, so that the write is sure to be tried.
    let how = r#"setsid sleep 1000 &
        kill -STOP $PPID; umount --internal-only --lazy "$D"; echo lost >> "$D/all.log"; kill -CONT $PPID"#;
    let text = after_losing_the_mount(Account::Root, how);
    assert!(text.contains("the command lost its mount"), "{text}");
}

#[test]
fn a_directory_that_is_replaced_fails_its_command_and_gets_a_new_mount() {
    let script = r#"
        status plait run "$D" -- bash -c 'echo old >> "$D/all.log"; touch ~/started; await replaced' > told &
        await started
        mv "$D" "$D.old"; mkdir "$D"
        plait run "$D" -- bash -c 'echo new >> "$D/all.log"'
        touch replaced; wait
        grep -o 'lost its mount\|status.*' told
        cat "$D.old/all.log" "$D/all.log""#;
    assert_eq!(output(Account::User, script), "lost its mount\nstatus 125\nold\nnew\n");
}

#[test]
fn a_batch_script_with_several_nodes_is_told_that_its_tasks_get_no_mount() {
    let script = r#"
        export SLURM_JOB_NUM_NODES=2
        plait run "$D" -- true 2>&1 | grep -o 'put .*'
        SLURM_STEP_ID=0 plait run "$D" -- true 2>&1"#;
    assert_eq!(output(Account::User, script), "put `plait run` after `srun` or `mpirun`\n");
}

#[test]
fn a_configured_mountpoint_still_leaves_the_backing_as_it_is() {
    let script = r#"
        plait run "$D" -- true
        PLAIT_MOUNTPOINT=~/m plait run "$D" -- bash -c 'kind "$D"; echo line >> ~/m/all.log'
        cat "$D/all.log""#;
    assert_eq!(output(Account::User, script), "plain\nline\n");
}

#[test]
fn one_flag_gives_the_bypass_in_place_at_a_mountpoint_and_within_a_run() {
    let script = r#"
        job() {
            for n in {1001..1100}; do echo $n; done >> "$1"
            plait status "$1" | grep ^bypassed | tr -s ' '
            plait status --json "$1" | grep -o '"bypassed_bytes":[0-9]*'
        }
        export -f job
        plait run "$D" -- bash -c 'job "$D/a"'
        plait run --bypass "$D" -- bash -c 'job "$D/b"'
        plait run --bypass "$D" ~/mount -- bash -c 'job ~/mount/c'
        plait run "$D" -- plait run --bypass "$D" -- bash -c 'job "$D/d"'
        for file in a b c d; do seq 1001 1100 | cmp - "$D/$file"; done"#;
    let without = "bypassed 0 B in 0 writes, 0% of the writes\n\"bypassed_bytes\":0\n";
    let with = "bypassed 460 B in 92 writes, 92% of the writes\n\"bypassed_bytes\":460\n";
    assert_eq!(output(Account::User, script), [without, with, with, with].concat());
}

/// Leaves `killed` in a journal, by killing a job's every process.
const KILL_A_JOB: &str = r#"
    kill_a_job() {
        SLURM_JOB_ID=$1 plait run --interval 1h "$D" "$HOME/job$1" -- bash -c '
            exec 3>> "$0/all.log"; echo killed >&3
            kill -KILL $PPID $(plait status --json "$0" | grep -o "\"pid\":[0-9]*" | cut -d: -f2) $$' "$HOME/job$1" || true
        until plait status "$D" | grep -q ' dead '; do sleep 0.02; done
        fusermount3 -uz "$HOME/job$1"
    } 2> /dev/null
"#;

#[test]
fn the_next_job_on_a_node_merges_what_a_killed_one_left_whatever_its_mountpoint() {
    for journal in ["", "export PLAIT_JOURNAL_DIR='~/journals/$SLURM_JOB_ID'"] {
        let script = r#"
            kill_a_job 1
            SLURM_JOB_ID=2 plait run "$D" -- bash -c 'echo next >> "$D/all.log"'
            cat "$D/all.log"; plait status "$D" | head -n 1"#;
        let text = output(Account::User, &format!("{journal}{KILL_A_JOB}{script}"));
        assert!(text.starts_with("killed\nnext\nNo rank"), "{journal}: {text}");
    }
}

#[test]
fn recover_needs_no_backing_for_a_journal_in_the_default_place() {
    let script = r#"
        kill_a_job 1
        plait status "$D" | grep -o ': plait recover.*'
        plait recover > /dev/null; cat "$D/all.log"; plait recover
        plait run "$D" -- true"#;
    let text = output(Account::User, &format!("{KILL_A_JOB}{script}"));
    assert!(text.starts_with(": plait recover $'DIR'\nkilled\nno dead rank"), "{text}");
}
