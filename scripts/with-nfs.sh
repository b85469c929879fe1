#!/bin/bash
# Runs a command on a machine with four real NFS clients of one export.
#
#   scripts/with-nfs.sh [--nfs-version 3|4.0|4.1|4.2] [--options MOUNT_OPTIONS] [--root-squash] COMMAND...
#
# The version is 4.2 unless given. The options, such as nocto, are added to each client's.
# With --root-squash the server takes root for nobody, as most sites' do.
# The machine is Debian's kernel under emulation, with no network device and this host's files
# read-only. PLAIT_TEST_BACKINGS names the four client mounts and TMPDIR a local disk. The command's
# output and errors both arrive on standard output, and its status is this script's.
# PLAIT_NFS_TIMEOUT limits the whole run, in seconds.
set -euo pipefail
usage() {
    echo "usage: $0 [--nfs-version 3|4.0|4.1|4.2] [--options MOUNT_OPTIONS] [--root-squash] COMMAND..." >&2
    exit 2
}
nfs_version=4.2 squash=no_root_squash options=
while [[ ${1-} = --* ]]; do
    case $1=${2-} in
        --nfs-version=3 | --nfs-version=4.[012]) nfs_version=$2 ;;
        --options=?*) options=$2 ;;
        --root-squash=*) squash=root_squash; shift; continue ;;
        *) usage ;;
    esac
    shift 2
done
[ $# -gt 0 ] || usage
scripts=$(cd "$(dirname "$0")" && pwd)
cache=$(realpath -m "${CARGO_TARGET_DIR:-$scripts/../target}/nfs")
PATH=$PATH:/usr/sbin:/sbin

work=$(mktemp -d)
emulator=
trap '[ -z "$emulator" ] || kill "$emulator" || true; rm -rf "$work"' EXIT

# Unpacks the kernel's package, without installing it, and packs the modules that the guest needs.
build_boot_files() {
    local package version tree=$work/kernel image=$work/initramfs
    package=$(LC_ALL=C apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    echo "with-nfs: fetching $package" >&2
    (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg -x "$work"/linux-image-*.deb "$tree"
    [ -e "$tree/lib" ] || ln -s usr/lib "$tree/lib"
    version=$(ls "$tree/lib/modules")
    depmod -b "$tree" "$version"
    mkdir -p "$image"/{bin,dev,host,modules} "$cache"
    modprobe -d "$tree" -S "$version" --ignore-install --show-depends -a \
        virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 nfsd nfsv3 nfsv4 fuse |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r module; do
            cp "$module" "$image/modules/"
            basename "$module"
        done >"$image/module-order"
    cp /bin/busybox "$image/bin/"
    cp "$scripts/nfs/init.sh" "$image/init"
    (cd "$image" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
    mv "$tree/boot/vmlinuz-$version" "$cache/vmlinuz"
    mv "$work/initramfs.cpio" "$cache/initramfs"
    rm -rf "$tree"
}
[[ $cache/initramfs -nt $scripts/nfs/init.sh && $cache/initramfs -nt $0 ]] || build_boot_files

mkdir "$work/job"
cp "$scripts/nfs/guest.sh" "$work/job/"
echo "$nfs_version $squash $options" >"$work/job/mount"
{
    for name in PATH HOME $(compgen -e | grep -E '^(PLAIT_|RUST_|LD_LIBRARY_PATH$)' || true); do
        printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf 'cd %q && exec' "$PWD"
    printf ' %q' "$@"
} >"$work/job/command"
truncate -s 16G "$work/disk"
mkfs.ext4 -q -E lazy_journal_init=1 "$work/disk"

share=security_model=none,multidevs=remap
timeout "${PLAIT_NFS_TIMEOUT:-3600}" qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G \
    -nic none -nodefaults -display none -no-reboot \
    -kernel "$cache/vmlinuz" -initrd "$cache/initramfs" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
    -serial "file:$work/console" -serial stdio \
    -virtfs "local,path=/,mount_tag=host,readonly=on,$share" \
    -virtfs "local,path=$work/job,mount_tag=job,$share" \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" </dev/null &
emulator=$!
wait "$emulator" || true
emulator=

if [ ! -s "$work/job/status" ]; then
    echo "with-nfs: the machine stopped before the command finished; its console said:" >&2
    tail -n 60 "$work/console" >&2
    exit 125
fi
exit "$(cat "$work/job/status")"
