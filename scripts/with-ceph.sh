#!/bin/bash
# Runs a command, as root, beside four ceph-fuse clients of one CephFS.
#
#   scripts/with-ceph.sh COMMAND...
#
# A monitor, an object server, a metadata server, the clients and the command share private network,
# mount and process namespaces, so nothing outlives the command. Objects are kept once, in a file
# below TMPDIR. PLAIT_TEST_BACKINGS names the four client mounts.
set -euo pipefail
# shellcheck source=scripts/private-host.sh
. "$(dirname "$0")/private-host.sh"

mkdir -p "$work"/{run,mon,osd,mds}
fsid=$(cat /proc/sys/kernel/random/uuid) osd=$(cat /proc/sys/kernel/random/uuid)
export CEPH_CONF=$work/ceph.conf
cat >"$CEPH_CONF" <<CONF
[global]
fsid = $fsid
mon host = v2:127.0.0.1:3300
public addr = 127.0.0.1
cluster addr = 127.0.0.1
ms bind msgr1 = false
auth cluster required = none
auth service required = none
auth client required = none
run dir = $work/run
crash dir = $work/run
admin socket =
log file = $work/log/\$name.log
mon cluster log file = $work/log/cluster.log
mon data = $work/mon
mon data avail crit = 1
osd data = $work/osd
mds data = $work/mds
bluestore block size = 16G
osd pool default size = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
CONF

step monmaptool --create --addv a '[v2:127.0.0.1:3300]' --fsid "$fsid" "$work/monmap"
step ceph-mon --mkfs -i a --monmap "$work/monmap"
step ceph-mon -i a
step ceph osd new "$osd" 0
step ceph-osd -i 0 --mkfs --osd-uuid "$osd"
step ceph-osd -i 0
step ceph-mds -i a
step ceph osd pool create metadata 4
step ceph osd pool create data 4
step ceph fs new shared metadata data

mount_client() {
    # It refuses until the metadata server is active.
    for _ in $(seq 60); do
        timeout 60 ceph-fuse "$1" && return
        sleep 1
    done
    return 1
}
# A sync takes this server long enough for the tests' ranks to take each other for sick.
export PLAIT_TEST_PATIENCE=5
run_beside_clients mount_client "$@"
