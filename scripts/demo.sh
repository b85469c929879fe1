#!/bin/bash
# Starts three ranks on two loopback rails, appends with ordinary tools and shows the merged file.
#
#   scripts/demo.sh [PLAIT]
set -euo pipefail
plait=${1:-${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/release/plait}
plait=$(realpath "$plait")
work=$(mktemp -d)
cd "$work"

mounted=()
finish() {
    for node in "${mounted[@]}"; do
        "$plait" unmount "$node" || fusermount3 -uz "$node"
    done
    rm -rf --one-file-system "$work"
}
trap finish EXIT

plait() {
    "$plait" "$@"
}

show() {
    echo "\$ $1"
    eval "$1"
}

echo "# Three nodes mount one shared directory."
mkdir shared node{1,2,3}
for n in 1 2 3; do
    show "plait mount shared node$n --journal-dir journal$n --rail 127.0.0.1 --rail 127.0.0.2"
    mounted+=("node$n")
done

echo $'\n# Each appends to the same file.'
for step in 1 2; do
    show "echo 'step $step: echo on node 1' >> node1/run.log"
    show "echo 'step $step: tee on node 2' | tee -a node2/run.log > /dev/null"
    show "awk 'BEGIN { print \"step $step: awk on node 3\" >> \"node3/run.log\" }'"
done

echo $'\n# Any node reads it all, in time order.'
show "cat node2/run.log"

echo $'\n# All three at once lose nothing.'
show "for n in 1 2 3; do seq 100000 >> node\$n/numbers.txt & done; wait"
show "wc -l node1/numbers.txt"
show "plait status node1"

echo $'\n# What stays behind is an ordinary file.'
for node in "${mounted[@]}"; do
    show "plait unmount $node"
    mounted=("${mounted[@]:1}")
done
show "cat shared/run.log"
[ "$(wc -l <shared/run.log)" = 6 ] && [ "$(wc -l <shared/numbers.txt)" = 300000 ]
