#!/bin/bash
# Starts a Slurm cluster of two nodes inside with-overlay.sh, which ends it too.
#
# Each node has its own host name, network namespace, mounts, /tmp and /var/tmp. They share /scratch.
# Processes are tracked by descent, since control groups would be the real machine's.
set -euo pipefail
[ -d /.layers ] || { echo "$0 is for use inside with-overlay.sh" >&2; exit 2; }

hostname head
printf '127.0.0.1 localhost\n10.9.0.254 head\n10.9.0.1 node1\n10.9.0.2 node2\n' >/etc/hosts
ip link add switch type bridge
ip addr add 10.9.0.254/24 dev switch
ip link set switch up
mount -t tmpfs tmpfs /sys/fs/cgroup

mkdir -p /etc/slurm /var/log/slurm /var/spool/slurmctld /run/munge /run/plait
cp -r /usr/share/plait/slurm /etc/slurm/plait
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<'CONF'
ClusterName=test
SlurmctldHost=head
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd
SlurmdPidFile=/var/tmp/slurmd.pid
SlurmctldLogFile=/var/log/slurm/head.log
SlurmdLogFile=/var/log/slurm/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=5
Prolog=/etc/slurm/plait/prolog.sh
PrologFlags=Alloc
Epilog=/etc/slurm/plait/epilog.sh
NodeName=node[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

chown munge /run/munge
setpriv --reuid munge --regid munge --clear-groups munged
slurmctld
for n in 1 2; do
    ip netns add "node$n"
    ip link add "port$n" type veth peer eth0 netns "node$n"
    ip link set "port$n" master switch up
    nsenter --net="/run/netns/node$n" unshare --mount --uts bash -ec "
        hostname node$n
        ip addr add 10.9.0.$n/24 dev eth0
        ip link set eth0 up
        ip link set lo up
        mount -t tmpfs tmpfs /tmp
        mount -t tmpfs tmpfs /var/tmp
        mount -t tmpfs -o mode=755 tmpfs /run/plait
        slurmd"
done
