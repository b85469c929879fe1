#!/bin/bash
# Runs the main job from the tarball and from the RPM, as root, on a system that has only glibc 2.28.
#
#   scripts/try-old-glibc.sh PACKAGES
#
# The system is conda-forge's C library, bash, coreutils and libfabric, in namespaces of its own.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$(realpath -m "${CARGO_TARGET_DIR:-$checkout/target}/old-system")
if [ "${1-}" != --inside ]; then
    [ $# = 1 ] || { echo "usage: $0 PACKAGES" >&2; exit 2; }
    machine=$(uname -m)
    [ -x "$tools/bin/bash" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$tools" \
        --override-channels --channel conda-forge "sysroot_linux-${machine/x86_64/64}=2.28" \
        bash coreutils diffutils sed libfabric
fi
# shellcheck source=scripts/private-host.sh
. "$checkout/scripts/private-host.sh"

root=$work/root
cp -a "$tools"/*-conda-linux-gnu/sysroot "$root"
mkdir -p "$root"/{dev,proc,sys,tmp,var/tmp,opt,from-tarball,from-rpm} "$root$tools"
tar xf "$1"/plaitfs-*-"$(uname -m)".tar.gz -C "$root/opt" --strip-components 1
step rpm --root "$root" --dbpath /rpmdb --install --nodeps "$1"/plaitfs-*."$(uname -m)".rpm
mount --bind -o ro "$tools" "$root$tools"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t sysfs sysfs "$root/sys"
mount --rbind "$root" "$root"

cat "$checkout/tests/tests/install/prelude.sh" - >"$root/job" <<'JOB'
[[ $(/lib64/libc.so.6) = *'version 2.28'* ]]
main_job
mkdir echoed
plait run --bypass --rail 127.0.0.1 echoed mounted -- bash -euc '
    for n in {1..1000}; do echo $n; done >>mounted/all.log
    [[ $(plait status --json mounted) = *\"bypassed_records\":992,* ]]'
seq 1000 | cmp - echoed/all.log
JOB
for installed in tarball:/opt rpm:/usr; do
    chroot "$root" "$tools/bin/env" -i -C "/from-${installed%:*}" PATH="${installed#*:}/bin:$tools/bin" \
        LD_LIBRARY_PATH="$tools/lib" bash /job
done
