#!/bin/bash
# Installs the Debian and Python packages that are missing for each named set.
#
#   scripts/install-deps.sh build|package|test|lint|nfs|rdma|gluster|ceph|mpich|slurm|bench...
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

packages_of() {
    case $1 in
        build) echo build-essential ca-certificates pkg-config fuse3 libfabric-dev libclang-dev \
            libopenmpi-dev openmpi-bin ;;
        package) echo "$(packages_of build)" rpm ;;
        test) echo "$(packages_of build)" gfortran rsync python3-venv iproute2 nftables util-linux faketime \
            mpich libmpich-dev python3-mpi4py strace bindfs xfsprogs environment-modules man-db systemd zsh fish ;;
        lint) echo "$(packages_of build)" shellcheck python3-venv ;;
        nfs) echo "$(packages_of test)" "$(emulator)" nfs-kernel-server ;;
        rdma) echo "$(packages_of test)" "$(emulator)" ibverbs-providers ;;
        gluster) echo "$(packages_of test)" glusterfs-server ;;
        ceph) echo "$(packages_of test)" ceph-mon ceph-osd ceph-mds ceph-fuse ;;
        mpich) echo "$(packages_of build)" mpich libmpich-dev ;;
        slurm) echo "$(packages_of test)" slurmctld slurmd slurm-client munge ;;
        bench) echo git "$(packages_of gluster)" "$(packages_of mpich)" "$(packages_of ceph)" \
            "$(packages_of nfs)" ;;
        *) echo "install-deps: unknown set '$1'; name build, package, test, lint, nfs, rdma, gluster, ceph, mpich, slurm or bench" >&2
            exit 2 ;;
    esac
}

emulator() {
    # The rig boots an x86-64 kernel on the host's own root directory.
    if [ "$(uname -m)" = x86_64 ]; then echo qemu-system-x86; fi
    echo busybox-static cpio kmod e2fsprogs
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

may_install() {
    as_root true 2>/dev/null
}

at_least() {
    printf '%s\n' "$2" "$1" | sort --version-sort --check=quiet
}

updated=
update() {
    [ "$updated" ] || as_root apt-get update -qq
    updated=yes
}

install() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! may_install; then
        echo "install-deps: no root here; assuming the equivalents of: ${missing[*]}" >&2
        return
    fi
    echo "install-deps: installing ${missing[*]}" >&2
    update
    # The rigs run their own NFS, GlusterFS, Ceph and Slurm servers, so the host's must not start.
    # Debian's installers ask policy-rc.d first; one that the administrator wrote is left alone.
    local policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'as_root rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
        as_root chmod +x $policy
    fi
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

candidate() {
    LC_ALL=C apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9][0-9.]*\).*/\1/p'
}

install_rust() {
    local wanted present suffix
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    if present=$(cargo --version 2>/dev/null | cut -d' ' -f2); then
        at_least "$present" "$wanted" && return
        echo "install-deps: Rust $present is older than $wanted; update it (rustup update)" >&2
        exit 1
    fi
    if ! may_install; then
        echo "install-deps: there is no cargo; install Rust $wanted or later with rustup" >&2
        exit 1
    fi
    update
    # A stable release carries a current compiler under the name rustc-web.
    for suffix in '' -web; do
        if at_least "$(candidate "rustc$suffix")" "$wanted"; then
            install "rustc$suffix" "cargo$suffix" "rustfmt$suffix" "rust$suffix-clippy"
            return
        fi
    done
    if [ -z "$(candidate rustup)" ]; then
        echo "install-deps: apt has no Rust $wanted; install it with rustup" >&2
        exit 1
    fi
    install rustup
    rustup default stable
}

# The tests read exports back with ADIOS2's own reader.
install_adios2() {
    local tools=${CARGO_TARGET_DIR:-$root/target}/python-tools
    [[ " $* " = *" test "* ]] || return 0
    "$tools/bin/python" -c 'import adios2' 2>/dev/null && return
    python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet 'adios2>=2.12,<3'
}

# The public filesystem test suites.
install_suites() {
    local suites=${CARGO_TARGET_DIR:-$root/target}/fs-suites
    [[ " $* " = *" test "* ]] || return 0
    [ -x "$suites/bin/pjdfstest" ] && [ -x "$suites/bin/fsx" ] && return
    cargo install --quiet --debug --root "$suites" --target-dir "$suites/build" pjdfstest@0.2.2 fsx@0.3.2
    rm -rf "$suites/build"
}

packages=
for set in "${@:-build}"; do
    packages+=" $(packages_of "$set")"
done
if ! command -v apt-get >/dev/null; then
    echo "install-deps: no apt here; assuming Rust and the equivalents of:$packages" >&2
    install_adios2 "$@"
    install_suites "$@"
    exit 0
fi
mapfile -t packages < <(xargs -n1 <<<"$packages" | sort -u)
install "${packages[@]}"
install_rust
install_adios2 "$@"
install_suites "$@"
