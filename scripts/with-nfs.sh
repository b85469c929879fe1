#!/bin/bash
# Runs a command on a machine with four real NFS clients of one export.
#
#   scripts/with-nfs.sh [--nfs-version 3|4.0|4.1|4.2] [--options MOUNT_OPTIONS] [--root-squash] COMMAND...
#
# The version is 4.2 unless given. The options, such as nocto, are added to each client's.
# With --root-squash the server takes root for nobody, as most sites' do.
# The machine is Debian's kernel under emulation, with no network device and this host's files
# read-only. PLAIT_TEST_BACKINGS names the four client mounts and TMPDIR a local disk. The command's
# output and errors both arrive on standard output, and its status is this script's.
# PLAIT_NFS_TIMEOUT limits the whole run, in seconds.
set -euo pipefail
usage() {
    echo "usage: $0 [--nfs-version 3|4.0|4.1|4.2] [--options MOUNT_OPTIONS] [--root-squash] COMMAND..." >&2
    exit 2
}
nfs_version=4.2 squash=no_root_squash options=
while [[ ${1-} = --* ]]; do
    case $1=${2-} in
        --nfs-version=3 | --nfs-version=4.[012]) nfs_version=$2 ;;
        --options=?*) options=$2 ;;
        --root-squash=*) squash=root_squash; shift; continue ;;
        *) usage ;;
    esac
    shift 2
done
[ $# -gt 0 ] || usage
rig=nfs modules=(nfsd nfsv3 nfsv4) settings="$nfs_version $squash $options" limit=${PLAIT_NFS_TIMEOUT:-3600}
# shellcheck source=scripts/emulated/machine.sh
. "$(dirname "$0")/emulated/machine.sh"
