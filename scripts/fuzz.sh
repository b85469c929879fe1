#!/bin/bash
# Runs every fuzz target side by side. What makes one fail is saved in fuzz/artifacts.
#
#   scripts/fuzz.sh SECONDS [OPTIONS OF CARGO FUZZ]...
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 SECONDS [OPTIONS OF CARGO FUZZ]..." >&2; exit 2; }
cd "$(dirname "$0")/.."
seconds=$1
shift
# The sanitizers need a nightly compiler, and the decoders have no unsafe code.
options=(--sanitizer none "$@")

cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
cargo fuzz build "${options[@]}"
mkdir -p fuzz/artifacts
declare -A runs
for target in $(cargo fuzz list); do
    cargo fuzz run "${options[@]}" "$target" -- -max_total_time="$seconds" -timeout=60 \
        >"fuzz/artifacts/$target.log" 2>&1 &
    runs[$target]=$!
done
status=0
for target in "${!runs[@]}"; do
    if wait "${runs[$target]}"; then
        echo "$target: $(tail -n 1 "fuzz/artifacts/$target.log")"
    else
        status=1
        tail -n 40 "fuzz/artifacts/$target.log"
    fi
done
exit $status
