#!/bin/bash
# Plants each bug of engine/tests/planted in a copy of the source, and requires that the simulator finds it.
#
#   scripts/try-planted.sh BUILD_DIR [WORD]
#
# A patch starts with what it breaks, and then a pattern for the promise that a seed must report.
# One that seeds seldom meet names the story that catches it.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 BUILD_DIR [WORD]" >&2; exit 2; }
build=$(realpath -m "$1")
cd "$(dirname "$0")/.."
mkdir -p "$build"
git ls-files -z | tar -c --null -T - | tar -x -m -C "$build"
cd "$build"
for bug in engine/tests/planted/*"${2:-}"*.patch; do
    patch -s -p1 <"$bug"
    story=$(sed -n 's/^Caught by: //p' "$bug")
    start='^PLAIT_SIM_SEED=.*'
    [ -z "$story" ] || start=
    cargo test -p plaitfs-engine --test simulation --target-dir target -- --nocapture "${story:-every_seed}" >report 2>&1 || true
    patch -s -p1 -R <"$bug"
    if ! grep -m1 -E "$start($(sed -n 's/^Caught as: //p' "$bug"))" report; then
        tail -n 30 report
        echo "the simulator has missed $bug" >&2
        exit 1
    fi
done
