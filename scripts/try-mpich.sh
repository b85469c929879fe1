#!/bin/bash
# Checks `plait mount --mpi` under MPICH's launcher: all ranks mount, or none does.
#
#   scripts/try-mpich.sh PLAIT     a plait that was built with MPICC=mpicc.mpich
set -euo pipefail
plait=$(realpath "$1")
work=$(mktemp -d)
cd "$work"
clean_up() {
    for mount in mount?; do "$plait" unmount "$mount" 2>/dev/null || true; done
    rm -rf --one-file-system "$work"
}
trap clean_up EXIT
mkdir backing

mount_all() {
    UCX_TLS=self,sm mpirun.mpich -launcher fork -localhost 127.0.0.1 -n 3 "$plait" mount --mpi \
        backing 'mount{rank}' --journal-dir 'journal{rank}' --rail 127.0.0.1
}

touch journal1
if mount_all 2>errors; then exit 1; fi
grep "rank 1 on $(uname -n) failed" errors
if grep "$work" /proc/self/mounts; then exit 1; fi
rm journal1

mount_all
for rank in 0 1 2; do echo "$rank" >>"mount$rank/all.log"; done
[ "$(sort mount0/all.log | xargs)" = "0 1 2" ]
echo "1 passed, 0 failed"
