#!/bin/bash
# Runs two ranks of release 1 beside two of this build, on one file. They cannot talk, and must lose nothing.
#
#   scripts/try-mixed.sh PLAIT BUILD_DIR
#
# Release 1 is built in BUILD_DIR from the repository's history, unless it is there already.
set -euo pipefail
[ $# = 2 ] || { echo "usage: $0 PLAIT BUILD_DIR" >&2; exit 2; }
new=$(realpath "$1")
build=$(realpath -m "$2")
old=$build/target/release/plait
if [ ! -x "$old" ]; then
    mkdir -p "$build"
    git -C "$(dirname "$0")/.." archive 9ca6a57 | tar -x -C "$build"
    cargo build --release --workspace --manifest-path "$build/Cargo.toml" --target-dir "$build/target"
fi
programs=("$old" "$new" "$old" "$new")
work=$(mktemp -d)
cd "$work"

finish() {
    for rank in "${!programs[@]}"; do
        ! mountpoint -q "mount$rank" || "${programs[rank]}" unmount "mount$rank" || fusermount3 -uz "mount$rank"
    done
    rm -rf --one-file-system "$work"
}
trap finish EXIT

# Every rank appends its own numbered lines at once, and syncs them as it goes.
append_from_all() {
    local writers=()
    for rank in "${!programs[@]}"; do
        for step in 0 1 2 3 4; do
            seq -f "$1 $rank %g" $((step * 20000)) $((step * 20000 + 19999)) >>"mount$rank/run.log"
            sync "mount$rank/run.log"
        done &
        writers+=($!)
    done
    for writer in "${writers[@]}"; do wait "$writer"; done
}

check_lines() {
    [ "$(wc -l <backing/run.log)" = 400000 ]
    for rank in "${!programs[@]}"; do
        grep "^$1 $rank " backing/run.log | cmp - <(seq -f "$1 $rank %g" 0 99999)
    done
}

mkdir backing
for rank in "${!programs[@]}"; do
    "${programs[rank]}" mount backing "mount$rank" --journal-dir "journal$rank" --rail 127.0.0.1 --deadline 500ms
done
append_from_all first
check_lines first
for editor in 0 1; do
    : >"mount$editor/run.log"
    append_from_all "after$editor"
    check_lines "after$editor"
done
"$new" status mount1 | grep 'version 1 of the wire'
for rank in "${!programs[@]}"; do "${programs[rank]}" unmount "mount$rank"; done
"$old" verify backing/run.log
"$new" verify backing/run.log
[ -z "$(ls backing/.plait/lost+found)" ]
echo "release 1 and this build have merged every line"
