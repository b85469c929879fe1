# shellcheck shell=bash
# Follows the script that prepares an emulated machine: runs the command, and leaves its status.
mkdir -m 1777 /run/disk/tmp
export PLAIT_TEST_PATIENCE=10 TMPDIR=/run/disk/tmp
exec 3>/dev/ttyS1
stty raw 115200 <&3
status=0
bash /run/job/command </dev/null >&3 2>&3 3>&- || status=$?
# Changing a terminal's settings waits until its output has been sent.
stty raw <&3
echo "$status" >/run/job/status
