#!/bin/bash
# A Slurm prolog that shows /scratch/USER at /run/plait/USER while that user has a job on the node.
# The daemon runs as the user but outside the job, so no job's end can kill it. It needs epilog.sh.
#
#   Prolog=/etc/slurm/plait/prolog.sh
#   PrologFlags=Alloc
set -u
PATH=/usr/local/bin:/usr/bin:/bin

user=$SLURM_JOB_USER
backing=/scratch/$user
mountpoint=/run/plait/$user
jobs=/run/plait/.jobs/$user

as_user() {
    timeout 60 setpriv --reuid "$user" --regid "$SLURM_JOB_GID" --init-groups \
        env -i PATH="$PATH" USER="$user" SLURM_JOB_ID="$SLURM_JOB_ID" "$@"
}

install -d -m 755 /run/plait
install -d -m 700 "$jobs"
exec 9<"$jobs"
flock 9
touch "$jobs/$SLURM_JOB_ID"

if ! as_user plait status "$mountpoint" >/dev/null 2>&1; then
    # A dead mount may be in the way, and `plait mount` clears it.
    install -d -m 700 -o "$user" "$mountpoint" 2>/dev/null
    if ! error=$(as_user plait mount "$backing" "$mountpoint" 2>&1); then
        logger -t plait-prolog -- "job $SLURM_JOB_ID: $error"
        # So that the job's writes fail, and do not land on this node's own disk.
        rmdir "$mountpoint"
    fi
fi
# Slurm drains a node whose prolog fails, which one user's directory must not bring about.
exit 0
