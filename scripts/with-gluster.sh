#!/bin/bash
# Runs a command, as root, beside four GlusterFS clients of one volume.
#
#   scripts/with-gluster.sh [--strict] COMMAND...
#
# Server, clients and command share private network, mount and process namespaces, so nothing
# outlives the command. PLAIT_TEST_BACKINGS names the four client mounts. --strict turns off the
# caching that makes GlusterFS tear concurrent appends.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [ "${1-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "usage: $0 [--strict] COMMAND..." >&2; exit 2; }
    [ "$(id -u)" = 0 ] || exec sudo --preserve-env "$0" "$@"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    unshare --net --mount --pid --uts --mount-proc --kill-child "$0" --inside "$work" "$@"
    exit
fi
work=$2
shift 2
# As the first process of its namespace, this shell gets only the signals that it handles.
trap 'exit 130' INT TERM
strict=
if [ "$1" = --strict ]; then
    strict=yes
    shift
fi

# GlusterFS refuses a brick on 127.0.0.1.
server=127.0.0.2
ip link set lo up
hostname localhost
mkdir -p "$work"/{state,log,brick}
mount --bind "$work/state" /var/lib/glusterd
mount --bind "$work/log" /var/log/glusterfs
mount -t tmpfs tmpfs /run
cat >"$work/glusterd.vol" <<VOLUME
volume management
    type mgmt/glusterd
    option working-directory /var/lib/glusterd
    option transport-type socket
    option transport.socket.bind-address $server
end-volume
VOLUME

step() {
    "$@" >>"$work/log/steps.log" 2>&1 && return
    echo "with-gluster: $* failed:" >&2
    tail -n 10 "$work"/log/*.log >&2
    exit 125
}
step glusterd --volfile "$work/glusterd.vol"
step gluster --mode=script volume create shared "$server:$work/brick" force
options=()
if [ "$strict" ]; then
    step gluster --mode=script volume set shared performance.write-behind off
    options=(--direct-io-mode=enable)
fi
step gluster --mode=script volume start shared

clients=("$work"/client{0,1,2,3})
for client in "${clients[@]}"; do
    mkdir "$client"
    step glusterfs --volfile-server "$server" --volfile-id shared "${options[@]}" "$client"
    step mountpoint "$client"
done
step ls "${clients[@]}"

PLAIT_TEST_BACKINGS=$(IFS=:; echo "${clients[*]}")
export PLAIT_TEST_BACKINGS
"$@"
