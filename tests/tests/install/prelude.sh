# shellcheck shell=bash
# Comes before each script of the install tests.
set -Eeuo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR

# Runs a script as an ordinary user, in that user's home, with these functions.
as_researcher() {
    setpriv --reuid researcher --regid researcher --init-groups --reset-env \
        bash -Eeuo pipefail -c "$(trap -p ERR; declare -f); cd; $1"
}

wait_until() {
    local deadline=$((SECONDS + 30))
    until eval "$1"; do
        [ $SECONDS -lt $deadline ]
        sleep 0.02
    done
}

# Starts two ranks with the launcher of the MPI that plaitfs was built with.
launch_two() {
    if [[ $(ldd "$(command -v plait-mpi)") = *libmpich* ]]; then
        UCX_TLS=self,sm mpirun.mpich -launcher fork -localhost 127.0.0.1 -n 2 "$@"
    else
        mpirun.openmpi --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo -n 2 "$@"
    fi
}

# Six writers on three ranks append to one file, three of them under `plait exec`.
main_job() {
    local rank writer writers=()
    # One write for each line of 10 bytes.
    local append=(dd bs=10 iflag=fullblock status=none)
    mkdir shared
    for rank in 0 1 2; do
        plait mount shared node$rank --rail 127.0.0.1 --rail 127.0.0.2
    done
    for rank in 0 1 2; do
        seq -f "fuse$rank %03g" 500 | "${append[@]}" >>node$rank/all.log &
        writers+=($!)
        seq -f "exec$rank %03g" 500 | plait exec -- "${append[@]}" >>node$rank/all.log &
        writers+=($!)
    done
    for writer in "${writers[@]}"; do wait "$writer"; done
    cp node0/all.log seen.log
    for rank in 0 1 2; do
        [[ $(plait status node$rank --json) =~ \"bypassed_records\":[1-9] ]]
        plait unmount node$rank
    done
    cmp seen.log shared/all.log
    for writer in {fuse,exec}{0,1,2}; do
        sed -n "s/^$writer //p" shared/all.log | cmp - <(seq -w 500)
    done
    plait verify shared/all.log >&2
    echo "$(realpath "$(command -v plait)") merged $(wc -l <shared/all.log) lines"
}
