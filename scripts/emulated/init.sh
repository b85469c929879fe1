#!/bin/busybox sh
# shellcheck shell=dash
# The first process of an emulated machine: mounts the host's files, and enters them.
set -e
/bin/busybox --install -s /bin
while read -r module; do
    insmod "/modules/$module" || echo "could not load $module"
done </module-order

mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
ln -s /proc/self/fd /host/dev/fd
for directory in run dev/shm var/lib/nfs; do
    mount -t tmpfs tmpfs "/host/$directory"
done
mkdir /host/run/job /host/run/disk
mount -t 9p -o trans=virtio,version=9p2000.L job /host/run/job
mount -t ext4 -o noinit_itable /host/dev/vda /host/run/disk
ip link set lo up
hostname localhost

# Linux gives no user namespace to a process whose root is not that of its mount namespace.
cd /host
mount -o move . /
chroot . /bin/bash /run/job/guest.sh || true
reboot -nf
