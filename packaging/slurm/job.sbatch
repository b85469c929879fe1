#!/bin/bash
# Every task on every node appends to one file:
#
#   sbatch job.sbatch
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=10

backing=$SLURM_SUBMIT_DIR/results
mountpoint=/tmp/plait-$SLURM_JOB_ID
mkdir -p "$backing"

# The tasks of a node share one mount. Put your own program after the two dashes.
# shellcheck disable=SC2016
srun plait run "$backing" "$mountpoint" -- \
    bash -c 'echo "task $SLURM_PROCID on $(hostname)" >> "$1"' - "$mountpoint/tasks.log"
