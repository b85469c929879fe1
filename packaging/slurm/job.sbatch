#!/bin/bash
# Every task on every node appends to one file:
#
#   sbatch job.sbatch
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=10

mkdir -p results

# Each task finds a mount at `results`. Put your own program after the two dashes.
# Where users may not make namespaces, name a mountpoint, as array.sbatch does.
# shellcheck disable=SC2016
srun plait run results -- bash -c 'echo "task $SLURM_PROCID on $(hostname)" >> results/tasks.log'
