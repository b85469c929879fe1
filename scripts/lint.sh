#!/bin/bash
# Checks the formatting and lints of the Rust, shell and Python code.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() {
    find . \( -name target -o -name .git \) -prune -o -type f -name "$1" -print
}

cargo fmt --all --check
rustfmt --edition 2024 --check fuzz/fuzz_targets/*.rs
cargo clippy --workspace --all-targets -- -D warnings
cargo check --workspace
for bug in engine/tests/planted/*.patch; do patch -s -p1 --dry-run <"$bug"; done

mapfile -t shell < <(sources '*.sh'; sources '*.sbatch')
shellcheck .ci/run "${shell[@]}"

mapfile -t python < <(sources '*.py')
if [ ${#python[@]} -gt 0 ]; then
    tools=${CARGO_TARGET_DIR:-target}/python-tools
    if [ ! -x "$tools/bin/mypy" ]; then
        python3 -m venv "$tools"
        "$tools/bin/pip" install --quiet ruff mypy
    fi
    "$tools/bin/ruff" check --no-cache "${python[@]}"
    "$tools/bin/mypy" --cache-dir "$tools/cache" --ignore-missing-imports "${python[@]}"
fi
