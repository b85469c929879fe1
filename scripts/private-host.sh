# shellcheck shell=bash
# Sourced by the rigs that run a server on this machine. It starts the rig again as root, in private
# network, mount and process namespaces, with the same arguments and an empty directory, $work.
PATH=$PATH:/usr/sbin:/sbin

if [ "${1-}" != --inside ]; then
    [ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
    [ "$(id -u)" = 0 ] || exec sudo --preserve-env "$0" "$@"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    unshare --net --mount --pid --uts --mount-proc --kill-child "$0" --inside "$work" "$@"
    exit
fi
work=$2
shift 2
# As the first process of its namespace, this shell gets only the signals that it handles.
trap 'exit 130' INT TERM
ip link set lo up
hostname localhost
mkdir "$work/log"

# Runs one step of the set-up. If it fails, shows the logs and ends the rig.
step() {
    "$@" >>"$work/log/steps.log" 2>&1 && return
    echo "$(basename "$0" .sh): $* failed:" >&2
    tail -n 10 "$work"/log/*.log >&2
    exit 125
}

# run_beside_clients MOUNT COMMAND...: calls MOUNT with each of four directories, then runs the command.
run_beside_clients() {
    local client clients=("$work"/client{0,1,2,3})
    for client in "${clients[@]}"; do
        mkdir "$client"
        step "$1" "$client"
        step mountpoint "$client"
    done
    step ls "${clients[@]}"
    PLAIT_TEST_BACKINGS=$(IFS=:; echo "${clients[*]}")
    export PLAIT_TEST_BACKINGS
    "${@:2}"
}
