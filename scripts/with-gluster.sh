#!/bin/bash
# Runs a command, as root, beside four GlusterFS clients of one volume.
#
#   scripts/with-gluster.sh [--strict] COMMAND...
#
# Server, clients and command share private network, mount and process namespaces, so nothing
# outlives the command. PLAIT_TEST_BACKINGS names the four client mounts. --strict turns off the
# caching that makes GlusterFS tear concurrent appends.
set -euo pipefail
# shellcheck source=scripts/private-host.sh
. "$(dirname "$0")/private-host.sh"
strict=
if [ "$1" = --strict ]; then
    strict=yes
    shift
fi

# GlusterFS refuses a brick on 127.0.0.1.
server=127.0.0.2
mkdir -p "$work"/{state,brick}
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

step glusterd --volfile "$work/glusterd.vol"
step gluster --mode=script volume create shared "$server:$work/brick" force
options=()
if [ "$strict" ]; then
    step gluster --mode=script volume set shared performance.write-behind off
    options=(--direct-io-mode=enable)
fi
step gluster --mode=script volume start shared

mount_client() {
    glusterfs --volfile-server "$server" --volfile-id shared "${options[@]}" "$1"
}
run_beside_clients mount_client "$@"
