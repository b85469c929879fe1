#!/bin/bash
# Inside with-rdma.sh's machine: makes two links that lead nowhere, each with a Soft-RoCE device.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

for rail in 0 1; do
    ip link add "roce$rail" mtu 4200 type dummy
    ip addr add "10.$rail.0.1/24" dev "roce$rail"
    ip link set "roce$rail" up
    rdma link add "rxe$rail" type rxe netdev "roce$rail"
done
ulimit -l unlimited
# libfabric sizes a queue by the peers that it expects, and by default asks more than Soft-RoCE has.
export FI_UNIVERSE_SIZE=64
