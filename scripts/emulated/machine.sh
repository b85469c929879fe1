# shellcheck shell=bash
# shellcheck disable=SC2154
# Sourced by the rigs that need another kernel. It boots Debian's under emulation, with no network
# device and this host's files read-only, and exits with the status of the command in the arguments.
#
# $rig names the script here that prepares the machine, which finds $settings in /run/job/settings.
# $modules are loaded first, and $limit is the seconds that the whole run may take.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cache=$(realpath -m "${CARGO_TARGET_DIR:-$here/../../target}/$rig")
PATH=$PATH:/usr/sbin:/sbin

work=$(mktemp -d)
emulator=
trap '[ -z "$emulator" ] || kill "$emulator" || true; rm -rf "$work"' EXIT

# Unpacks the kernel's package, without installing it, and packs the modules that the guest needs.
build_boot_files() {
    local package version tree=$work/kernel image=$work/initramfs
    package=$(LC_ALL=C apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    echo "with-$rig: fetching $package" >&2
    (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg -x "$work"/linux-image-*.deb "$tree"
    [ -e "$tree/lib" ] || ln -s usr/lib "$tree/lib"
    version=$(ls "$tree/lib/modules")
    depmod -b "$tree" "$version"
    mkdir -p "$image"/{bin,dev,host,modules} "$cache"
    modprobe -d "$tree" -S "$version" --ignore-install --show-depends -a \
        virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 fuse "${modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r module; do
            cp "$module" "$image/modules/"
            basename "$module"
        done >"$image/module-order"
    cp /bin/busybox "$image/bin/"
    cp "$here/init.sh" "$image/init"
    (cd "$image" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
    mv "$tree/boot/vmlinuz-$version" "$cache/vmlinuz"
    mv "$work/initramfs.cpio" "$cache/initramfs"
    rm -rf "$tree"
}
[[ $cache/initramfs -nt $here/init.sh && $cache/initramfs -nt $0 ]] || build_boot_files

mkdir "$work/job"
cat "$here/$rig.sh" "$here/command.sh" >"$work/job/guest.sh"
echo "$settings" >"$work/job/settings"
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
timeout "$limit" qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G \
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
    echo "with-$rig: the machine stopped before the command finished; its console said:" >&2
    tail -n 60 "$work/console" >&2
    exit 125
fi
exit "$(cat "$work/job/status")"
