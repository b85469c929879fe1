#!/bin/bash
# Inside with-nfs.sh's machine: serves a directory over NFS, and mounts it four times.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
read -r version squash options </run/job/settings

mkdir -m 1777 /run/disk/export
mkdir /var/lib/nfs/{v4recovery,sm,sm.bak}
touch /var/lib/nfs/{etab,rmtab}
mount -t nfsd nfsd /proc/fs/nfsd
exportfs -i -o "rw,fsid=0,$squash,no_subtree_check" 127.0.0.1:/run/disk/export
if [ "$version" = 3 ]; then
    # Version 3 finds its services through rpcbind, and has no locks without statd.
    mkdir /run/rpcbind
    rpcbind
    rpc.statd --no-notify
    export=/run/disk/export serving=(--nfs-version 3)
else
    export=/ serving=(--no-nfs-version 3)
fi
rpc.mountd "${serving[@]}"
rpc.nfsd "${serving[@]}" --grace-time 10 --lease-time 10 8

# nosharecache gives each mount caches of its own, as separate nodes have.
clients=(/run/nfs/{0,1,2,3})
for client in "${clients[@]}"; do
    mkdir -p "$client"
    mount -t nfs -o "vers=$version,nosharecache${options:+,$options}" "127.0.0.1:$export" "$client"
done
# The first create waits out the server's grace period.
touch "${clients[0]}/ready"
[ "$squash" = no_root_squash ] || [ "$(stat -c %u "${clients[0]}/ready")" = 65534 ]
rm "${clients[0]}/ready"

PLAIT_TEST_BACKINGS=$(IFS=:; echo "${clients[*]}")
export PLAIT_TEST_BACKINGS
