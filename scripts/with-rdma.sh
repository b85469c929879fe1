#!/bin/bash
# Runs a command on a machine with two Soft-RoCE rails, roce0 and roce1.
#
#   scripts/with-rdma.sh COMMAND...
#
# The machine is that of with-nfs.sh, without NFS. The command may run for an hour.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
rig=rdma modules=(dummy crc32_generic rdma_rxe rdma_ucm) settings='' limit=3600
# shellcheck source=scripts/emulated/machine.sh
. "$(dirname "$0")/emulated/machine.sh"
