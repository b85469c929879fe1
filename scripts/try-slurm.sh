#!/bin/bash
# Runs the Slurm examples, and jobs that are signalled, cancelled and timed out, on a real Slurm.
#
#   scripts/try-slurm.sh PACKAGE.deb [WORD]     only the cases with WORD in their names
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
[ "${1-}" = --inside ] || exec "$scripts/with-overlay.sh" "$scripts/try-slurm.sh" --inside "$@"

dpkg --install --no-triggers "$2" >/dev/null
"$scripts/slurm/start.sh"
install -d -o researcher /scratch/researcher /scratch/project
install "$scripts/slurm/cases.sh" /scratch/
if ! setpriv --reuid researcher --regid researcher --init-groups --reset-env /scratch/cases.sh "${3-}"; then
    tail -n 15 /var/log/slurm/*.log >&2
    exit 1
fi
