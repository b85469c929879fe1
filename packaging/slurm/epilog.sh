#!/bin/bash
# A Slurm epilog that merges what a killed job left in its journals, and ends the mount of prolog.sh
# after the user's last job on the node. It is of use without the prolog too.
#
#   Epilog=/etc/slurm/plait/epilog.sh
set -u
PATH=/usr/local/bin:/usr/bin:/bin

user=$SLURM_JOB_USER
jobs=/run/plait/.jobs/$user

# Users choose the paths below, so root touches none of them itself.
as_user() {
    local output
    output=$(timeout 120 setpriv --reuid "$user" --regid "$SLURM_JOB_GID" --init-groups \
        env -i PATH="$PATH" USER="$user" SLURM_JOB_ID="$SLURM_JOB_ID" "$@" 2>&1 </dev/null) && return
    logger -t plait-epilog -- "job $SLURM_JOB_ID: $*: $output"
    return 1
}

findmnt --raw --noheadings --types fuse.plait --options "user_id=$SLURM_JOB_UID" --output SOURCE,TARGET |
    while read -r backing mountpoint; do
        printf -v backing %b "$backing"
        printf -v mountpoint %b "$mountpoint"
        as_user plait recover "$backing"
        # A mountpoint that ends in the job's id will not be used again.
        if [[ $mountpoint = *[!0-9]"$SLURM_JOB_ID" ]]; then
            as_user fusermount3 -uz "$mountpoint" && as_user rmdir "$mountpoint"
        fi
    done

# A job that had a mount namespace of its own leaves a journal, and no mount to find it by.
[ ! -d "/var/tmp/plait-$SLURM_JOB_UID" ] || as_user plait recover

if [ -d "$jobs" ]; then
    exec 9<"$jobs"
    flock 9
    rm -f "$jobs/$SLURM_JOB_ID"
    if [ -z "$(ls "$jobs")" ] && [ "$(findmnt --noheadings --mountpoint "/run/plait/$user")" ]; then
        as_user plait unmount "/run/plait/$user" --timeout 100s && rmdir "/run/plait/$user"
    fi
fi
exit 0
