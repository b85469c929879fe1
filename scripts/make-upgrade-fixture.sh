#!/bin/bash
# Keeps what a release leaves behind when it is killed in each phase of an epoch, for the upgrade test.
#
#   scripts/make-upgrade-fixture.sh OLD_PROGRAMS_DIR tests/fixtures/release-N.ext4.xz
#
# State is found by inode number and birth, so the result is a filesystem image. Each directory at its
# top is one phase, with a backing and the journals of two ranks. Each rank has synced "old RANK" to
# run.log and then appended "new RANK", and the file's first line has been taken. It needs root.
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 OLD_PROGRAMS_DIR OUT.ext4.xz" >&2; exit 2; }
if [ $$ != 1 ]; then
    exec unshare --mount --uts --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi
PATH=$(realpath "$1"):$PATH:/usr/sbin:/sbin
out=$(realpath -m "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Nothing of this machine may reach the image.
hostname fixture
echo 00000000-0000-4000-8000-000000000001 >"$work/boot"
mount --bind "$work/boot" /proc/sys/kernel/random/boot_id
ip link set lo up
truncate -s 64M "$work/image"
mkfs.ext4 -q -b 4096 -I 256 -N 512 -m 0 -O ^has_journal,^resize_inode "$work/image"
mount -o loop,discard "$work/image" /mnt

# Nothing is merged, or taken over, unless it is asked for.
export PLAIT_CONFIG=$work/plait.toml
cat >"$PLAIT_CONFIG" <<'END'
journal.max_size = '8MiB'
merge = { interval = '1min', deadline = '1min' }
END

await() {
    for _ in $(seq 600); do
        if "$@"; then return; fi
        sleep 0.05
    done
    echo "$0: in $PWD, waited in vain for: $*" >&2
    cat "$work/log" >&2
    exit 1
}

is_done() { compgen -G 'backing/.plait/files/*/head.*.done' >/dev/null; }
is_traced() { ! grep -qs 'TracerPid:.0$' "/proc/${daemons[0]}"/task/*/status "/proc/${daemons[1]}"/task/*/status; }
one_is_dead() { [ ! -e "/proc/${daemons[0]}/fd/0" ] || [ ! -e "/proc/${daemons[1]}/fd/0" ]; }

start() {
    mkdir -p "/mnt/$1/backing"
    cd "/mnt/$1"
    daemons=()
    for rank in 0 1; do
        plait mount backing "mount$rank" --journal-dir "journal$rank" --rail 127.0.0.1 --foreground 2>>"$work/log" &
        daemons+=($!)
        disown
        await test -S "journal$rank/control"
        await mountpoint -q "mount$rank"
    done
    exec 3>>mount0/run.log 4>>mount1/run.log
    echo 'old 0' >&3
    echo 'old 1' >&4
    plait sync mount0/run.log
    plait take mount0/run.log >/dev/null
    # The catalogs are updated once a second.
    sleep 2
    await is_done
    echo 'new 0' >&3
    echo 'new 1' >&4
    pin=$(echo "$PWD"/backing/.plait/files/*/pin.*)
}

kill_ranks() {
    kill -KILL "${daemons[@]}" 2>/dev/null || true
    exec 3>&- 4>&-
    wait
    await umount mount0
    await umount mount1
}

# Runs a command, and kills the ranks just before the first of them makes one of CALLS on PATH.
kill_at() {
    strace -qq -f -o /dev/null -e "inject=$1:error=EIO:signal=KILL" -P "$2" -p "${daemons[*]}" 3>&- 4>&- &
    await is_traced
    "${@:3}" 2>/dev/null 3>&- 4>&- &
    await one_is_dead
    kill_ranks
}

start journaled
kill_ranks

start staged
kill_at /^rename "$PWD/backing/.plait" plait sync mount0/run.log

start decided
kill_at pwrite64 "$pin" plait sync mount0/run.log

start written
kill_at fdatasync "$pin" plait sync mount0/run.log

start "done"
plait sync mount0/run.log
await is_done
kill_ranks

start truncating
kill_at ftruncate "$pin" truncate -s 12 mount0/run.log

# Whoever takes over an unfinished truncation moves the file to a fresh inode.
start moving
kill_at ftruncate "$pin" truncate -s 12 mount0/run.log
strace -qq -f -o /dev/null -e inject=/^rename:error=EIO:signal=KILL -P "$PWD/backing" \
    plait gc backing --rail 127.0.0.1 &
wait $! 2>/dev/null || true

start resting
exec 3>&- 4>&-
plait unmount mount0
plait unmount mount1

cd /
rmdir /mnt/*/mount? /mnt/lost+found
# A fresh card would have the test send messages to whatever has its port by then.
find /mnt/*/backing/.plait/peers -type f -exec touch --date 2001-01-01 {} +
await umount /mnt
mkdir -p "$(dirname "$out")"
xz -9e <"$work/image" >"$out"
