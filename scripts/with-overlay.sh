#!/bin/bash
# Runs a command, as root, on a throwaway copy of this machine.
#
#   scripts/with-overlay.sh COMMAND...
#
# Changes to /usr, /etc, /var, /run and the top directory stay in memory. The copy has its own
# processes, a network of loopback alone, a user `researcher`, and a /dev/fuse that anyone may open.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [ "${1-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
    [ "$(id -u)" = 0 ] || exec sudo --preserve-env "$0" "$@"
    work=$(mktemp -d)
    trap 'rmdir "$work"' EXIT
    unshare --net --mount --pid --uts --kill-child "$0" --inside "$work" "$@"
    exit
fi
root=$2
shift 2
# As the first process of its namespace, this shell gets only the signals that it handles.
trap 'exit 130' INT TERM

mount -t tmpfs -o mode=755 tmpfs "$root"
for top in /*; do
    if [ -L "$top" ]; then
        cp -P "$top" "$root/"
    elif [ -d "$top" ]; then
        mkdir "$root$top"
        case $top in
            /usr | /etc | /var)
                layer=$root/.layers$top
                mkdir -p "$layer"/{upper,work}
                mount -t overlay -o "xino=off,lowerdir=$top,upperdir=$layer/upper,workdir=$layer/work" \
                    overlay "$root$top" ;;
            /proc) mount -t proc proc "$root/proc" ;;
            /run) mkdir -m 1777 "$root/run/lock" ;;
            # Copies of the mounts that other tests have below it would keep them busy.
            /tmp) mount --bind /tmp "$root/tmp" ;;
            *) mount --rbind "$top" "$root$top" ;;
        esac
    fi
done
mknod -m 666 "$root/.fuse" c 10 229
mount --bind "$root/.fuse" "$root/dev/fuse"

start=$PWD
cd "$root"
mkdir .old
pivot_root . .old
umount --lazy /.old
cd "$start"

ip link set lo up
useradd --no-log-init --create-home --home-dir /researcher --shell /bin/bash researcher
"$@"
