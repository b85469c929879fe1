#!/bin/bash
# Compiles the programs for the packages, so that they run on glibc 2.28, and prints where they are.
#
#   packaging/compile.sh TARGET_DIR [MACHINE]
#
# The old C library is conda-forge's, which micromamba installs. Without micromamba the programs need
# this machine's, and a notice says so.
#
# Another machine, such as aarch64, takes its cross gcc, its Rust target, and its libfabric where
# pkg-config finds it. Its programs are built without MPI.
set -euo pipefail
[[ $# = [12] ]] || { echo "usage: $0 TARGET_DIR [MACHINE]" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
target=$(realpath -m "$1")
machine=${2:-$(uname -m)}
triple=$machine-unknown-linux-gnu
cd "$here/.."

export PLAIT_CC=cc
features=()
if [ "$machine" != "$(uname -m)" ]; then
    export PLAIT_CC=$machine-linux-gnu-gcc PKG_CONFIG_ALLOW_CROSS=1
    export PKG_CONFIG_PATH=${PKG_CONFIG_PATH:-/usr/lib/$machine-linux-gnu/pkgconfig}
    features=(--no-default-features)
elif ! command -v micromamba >/dev/null; then
    echo "compile: there is no micromamba, so the packages will need $(getconf GNU_LIBC_VERSION), not 2.28" >&2
    cargo build --release --workspace --target-dir "$target"
    echo "$target/release"
    exit
fi

prefix=$target/glibc-2.28-$machine
export PLAIT_SYSROOT=$prefix/$machine-conda-linux-gnu/sysroot
[ -d "$PLAIT_SYSROOT" ] || micromamba create --quiet --yes --prefix "$prefix" --override-channels \
    --channel conda-forge "sysroot_linux-${machine/x86_64/64}=2.28" >&2
cargo build --release --package plaitfs "${features[@]}" --target-dir "$target" --target "$triple" \
    --config "target.$triple.linker = '$here/sysroot-gcc.sh'"
echo "$target/$triple/release"
