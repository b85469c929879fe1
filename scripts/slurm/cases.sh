#!/bin/bash
# What try-slurm.sh tries, as an ordinary user. Each case has a new directory, with `results` as its backing.
# They are outside /scratch/researcher, the prolog's backing, since no new backing may be inside one in use.
#
# The jobs' own shells expand what is in single quotes.
# shellcheck disable=SC2016,SC2317
set -uo pipefail

wait_until() {
    local deadline=$((SECONDS + 240))
    until eval "$1"; do
        [ $SECONDS -lt $deadline ] || { echo "waited in vain until $1"; return 1; }
        sleep 0.2
    done
}

all_end() { wait_until '[ -z "$(squeue --noheader)" ]'; }
started() { wait_until "[ \$(find . -name 'started.*' | wc -l) = $1 ]"; }
state() { scontrol show job "$1" | grep -o 'JobState=[A-Z_]*' | cut -d= -f2 | sort -u; }
sorted() { sort -n "$1" | xargs; }

expect() {
    [ "$1" = "$2" ] || { echo "expected '$2', and got '$1'"; return 1; }
}

# submit SCRIPT [OPTION...] runs a script as each task of one step, with the mountpoint in $M.
submit() {
    TASK=$1 sbatch --parsable "${@:2}" \
        --wrap 'export M=${SHARED:-/tmp/plait-$SLURM_JOB_ID}; srun plait run results $M -- bash -c "$TASK"'
}

# The same with no mountpoint, so that $M is the backing's own path.
submit_in_place() {
    TASK=$1 M=$PWD/results sbatch --parsable "${@:2}" --wrap 'srun plait run results -- bash -c "$TASK"'
}

# The nodes have merged all, and have no mount of any job's.
is_clean() {
    all_end
    expect "$(plait status results --json | grep -o '"ranks":[^]]*]')" '"ranks":[]'
    expect "$(srun --nodes=2 findmnt -rno TARGET -t fuse.plait | sort -u)" /run/plait/researcher
    all_end
}

# A task that appends 1 to 100 under its number, and then waits to be stopped.
APPEND='for n in $(seq 100); do echo $((SLURM_PROCID * 100 + n)) >> $M/all.log; done
    touch started.$SLURM_JOB_ID.$SLURM_PROCID; while :; do sleep 0.1; done'
SAVE='trap "sleep 1; echo 0 >> $M/all.log; exit 0" TERM;'

case_the_job_example_has_a_line_from_each_of_16_tasks() {
    job=$(sbatch --parsable /usr/share/plait/slurm/job.sbatch)
    is_clean
    expect "$(state "$job")" COMPLETED
    expect "$(cut -d' ' -f2 results/tasks.log | sorted -)" "$(seq 0 15 | xargs)"
    expect "$(plait log results/tasks.log --task 15 --json | grep -c node2)" 1
}

case_the_array_example_has_a_row_from_each_job() {
    job=$(sbatch --parsable /usr/share/plait/slurm/array.sbatch)
    is_clean
    expect "$(state "$job")" COMPLETED
    expect "$(sorted results/squares.csv)" "$(for n in $(seq 20); do echo "$n,$((n * n))"; done | xargs)"
}

case_64_tasks_on_two_nodes_append_at_once() {
    job=$(submit 'seq $((SLURM_PROCID * 1000 + 1)) $((SLURM_PROCID * 1000 + 1000)) >> $M/all.log' \
        --nodes=2 --ntasks=64 --overcommit)
    is_clean
    expect "$(state "$job")" COMPLETED
    sort -n results/all.log | cmp - <(seq 64000)
}

case_ordered_and_exec_work_in_a_step() {
    job=$(submit 'echo $SLURM_PROCID | plait ordered $M/ordered.log
        yes $SLURM_PROCID | head -n 100 | plait exec -- dd bs=2 iflag=fullblock >> $M/all.log' \
        --nodes=2 --ntasks=8)
    is_clean
    expect "$(state "$job") $(xargs <results/ordered.log)" "COMPLETED 0 1 2 3 4 5 6 7"
    expect "$(sort results/all.log | uniq -c | xargs)" "$(seq -f '100 %g' 0 7 | xargs)"
}

case_in_place_tasks_work_in_the_backing_and_share_a_user_namespace_on_each_node() {
    cd results
    job=$(TASK='echo $SLURM_PROCID >> all.log; readlink /proc/self/ns/user >> namespaces.log
        until [ $(wc -l < namespaces.log) = 8 ]; do sleep 0.1; done' \
        sbatch --parsable --nodes=2 --ntasks=8 --wrap 'srun plait run . -- bash -c "$TASK"')
    cd ..
    is_clean
    expect "$(state "$job") $(sorted results/all.log)" "COMPLETED 0 1 2 3 4 5 6 7"
    expect "$(sort -u results/namespaces.log | wc -l)" 2
    expect "$(plait log results/all.log --task 7 --json | grep -c node2)" 1
}

case_in_place_an_arrays_own_output_goes_through_the_mount() {
    job=$(sbatch --parsable --array=1-12 --open-mode=append --output=results/all.log \
        --wrap 'plait run results -- printenv SLURM_ARRAY_TASK_ID')
    is_clean
    expect "$(state "$job") $(sorted results/all.log)" "COMPLETED $(seq 12 | xargs)"
    expect "$(plait log results/all.log --task 12 --raw)" 12
}

case_in_place_a_cancelled_job_keeps_its_last_words() {
    job=$(submit_in_place "$SAVE $APPEND" --nodes=2 --ntasks=4)
    started 4
    scancel "$job"
    is_clean
    expect "$(sorted results/all.log)" "0 0 0 0 $(seq 400 | xargs)"
}

case_in_place_the_epilog_merges_what_a_killed_step_left() {
    job=$(submit_in_place "$APPEND" --nodes=2 --ntasks=4)
    started 4
    scancel --signal=KILL "$job.0"
    is_clean
    expect "$(sorted results/all.log)" "$(seq 400 | xargs)"
}

case_an_array_can_share_one_mountpoint() {
    job=$(SHARED=/tmp/shared submit 'sleep 1; echo $SLURM_ARRAY_TASK_ID >> $M/all.log' --array=1-24)
    is_clean
    expect "$(state "$job")" COMPLETED
    expect "$(sorted results/all.log)" "$(seq 24 | xargs)"
}

case_a_warning_signal_reaches_each_task_once_and_spares_the_mount() {
    job=$(submit 'exec python3 -c "
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open(\"started.$SLURM_PROCID\", \"w\")
count = 0
while signal.sigtimedwait([signal.SIGUSR1], 2 if count else 200): count += 1
print(count, file=open(\"$M/all.log\", \"a\"))"' --nodes=2 --ntasks=4)
    started 4
    scancel --signal=USR1 "$job"
    is_clean
    expect "$(state "$job")" COMPLETED
    expect "$(sorted results/all.log)" "1 1 1 1"
}

case_a_cancelled_job_keeps_its_last_words() {
    job=$(submit "$SAVE $APPEND" --nodes=2 --ntasks=4)
    started 4
    scancel "$job"
    is_clean
    expect "$(sorted results/all.log)" "0 0 0 0 $(seq 400 | xargs)"
}

case_a_job_that_times_out_keeps_its_last_words() {
    job=$(submit "$SAVE $APPEND" --nodes=2 --ntasks=4 --time=1)
    is_clean
    expect "$(state "$job")" TIMEOUT
    expect "$(sorted results/all.log)" "0 0 0 0 $(seq 400 | xargs)"
}

case_the_epilog_merges_what_a_killed_step_left() {
    job=$(submit "$APPEND" --nodes=2 --ntasks=4)
    started 4
    scancel --signal=KILL "$job.0"
    is_clean
    expect "$(sorted results/all.log)" "$(seq 400 | xargs)"
}

case_a_job_merges_its_appends_when_the_job_that_lent_it_a_mount_is_killed() {
    export SHARED=/tmp/shared
    lender=$(submit 'touch started.lender; sleep 200' --nodelist=node1)
    started 1
    job=$(submit 'echo 1 >> $M/all.log; touch started.borrower; until [ -e go ]; do sleep 0.1; done' \
        --nodelist=node1)
    started 2
    scancel --signal=KILL "$lender.0"
    wait_until '[ -z "$(squeue --noheader --jobs $lender)" ]'
    touch go
    is_clean
    expect "$(state "$job") $(sorted results/all.log)" "FAILED 1"
    grep -q "job $lender" "slurm-$job.out"
}

case_the_prologs_mount_outlives_a_killed_job_and_goes_with_the_last() {
    export M=/run/plait/researcher
    killed=$(sbatch --parsable --nodelist=node1 --wrap "srun bash -c '$APPEND'")
    started 1
    job=$(sbatch --parsable --nodelist=node1 \
        --wrap 'touch started.second; until [ -e go ]; do sleep 0.1; done; echo 101 >> $M/all.log')
    started 2
    scancel --signal=KILL "$killed.0"
    wait_until '[ -z "$(squeue --noheader --jobs $killed)" ]'
    touch go
    all_end
    expect "$(state "$job") $(sorted /scratch/researcher/all.log)" "COMPLETED $(seq 101 | xargs)"
    plait status /scratch/researcher | grep -q "No rank"
}

case_the_doctor_reaches_the_other_node() {
    submit 'touch started.$SLURM_PROCID; until [ -e go ]; do sleep 0.1; done' --nodes=2 >/dev/null
    started 2
    srun --nodes=1 plait doctor results >doctor.out
    touch go
    is_clean
    grep -q '2 of 2 answer on eth0' doctor.out
}

wait_until '[ "$(sinfo --noheader --states idle --format %D)" = 2 ]' || exit
passed=0 failed=0
for name in $(compgen -A function case_ | grep -- "$1"); do
    mkdir -p "/scratch/project/$name/results"
    cd "/scratch/project/$name" || exit
    (set -e; "$name")
    # A subshell that `if` tests would ignore `set -e`.
    # shellcheck disable=SC2181
    if [ $? = 0 ]; then
        echo "${name#case_} ... ok"
        passed=$((passed + 1))
    else
        echo "${name#case_} ... FAILED"
        failed=$((failed + 1))
        tail -n 8 ./*.out
        scancel --user researcher
        all_end
    fi
done
echo "$passed passed, $failed failed"
[ $failed = 0 ] && [ $passed -gt 0 ]
