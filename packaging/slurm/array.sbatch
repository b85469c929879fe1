#!/bin/bash
# Every job of an array adds its row to one table:
#
#   sbatch array.sbatch
#
#SBATCH --array=1-20
#SBATCH --time=10

backing=$SLURM_SUBMIT_DIR/results
# Each job of the array has its own SLURM_JOB_ID, and so its own daemon, which no other job's end can take.
mountpoint=/tmp/plait-$SLURM_JOB_ID
mkdir -p "$backing"

# shellcheck disable=SC2016
exec plait run "$backing" "$mountpoint" -- \
    bash -c 'echo "$SLURM_ARRAY_TASK_ID,$((SLURM_ARRAY_TASK_ID ** 2))" >> "$1"' - "$mountpoint/squares.csv"
