#!/bin/bash
# Packs built programs as a relocatable tarball and, where their tools are, as a .deb and an RPM.
#
#   packaging/build.sh PROGRAMS OUT     such as target/release target/package
#
# Programs for another machine get only a tarball. Name that machine in CROSS, and in PLAIT a plait
# that runs here.
set -euo pipefail
umask 022
[ $# = 2 ] || { echo "usage: $0 PROGRAMS OUT" >&2; exit 2; }
source=$(cd "$(dirname "$0")/.." && pwd)
programs=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
plait=$(realpath "${PLAIT:-$programs/plait}")
version=$("$plait" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# What all packages have, below a prefix.
fill() {
    local share=$1/share program
    mkdir -p "$1/bin" "$share"/{plait,doc/plaitfs} \
        "$share"/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    for program in "$programs"/plait{,d,-mpi}; do
        # Without the `mpi` feature there is no plait-mpi. Symbols stay, for backtraces.
        [[ $program = *-mpi && ! -e $program ]] ||
            "${CROSS:+$CROSS-linux-gnu-}strip" --strip-debug -o "$1/bin/${program##*/}" "$program"
    done
    # It comes out of the program, which must run here for that.
    [ -n "${CROSS-}" ] || "$plait" library "$1/lib"
    "$plait" man-pages "$share/man"
    gzip -9n "$share"/man/*/*
    ln -s mount.fuse.plait.8.gz "$share/man/man8/umount.fuse.plait.8.gz"
    "$plait" completions bash >"$share/bash-completion/completions/plait"
    "$plait" completions zsh >"$share/zsh/vendor-completions/_plait"
    "$plait" completions fish >"$share/fish/vendor_completions.d/plait.fish"
    cp -r "$source"/packaging/{plait.toml,slurm} "$share/plait/"
    cp -r "$source"/{README.md,docs,LICENSE-*} "$share/doc/plaitfs/"
    # The manual's links lead here.
    ln -s ../../plait "$share/doc/plaitfs/packaging"
    chmod -R u=rwX,go=rX "$1"
}

tarball() {
    local name=plaitfs-$version file
    file=$out/$name-${CROSS:-$(uname -m)}.tar.gz
    cp -al prefix "$name"
    install -Dm644 "$source/packaging/modulefile" "$name/modulefiles/plaitfs/$version"
    tar --owner 0 --group 0 --numeric-owner --sort name -czf "$file" "$name"
    echo "$file"
}

deb() {
    local architecture libraries file mpi=()
    architecture=$(dpkg --print-architecture)
    file=$out/plaitfs_${version}_$architecture.deb
    mkdir -p root/{DEBIAN,etc/plait,sbin} debian
    cp -al prefix root/usr
    ln -s /usr/bin/plait root/sbin/mount.fuse.plait
    ln -s /usr/bin/plait root/sbin/umount.fuse.plait
    install -Dm644 -t root/lib/systemd/system "$source/packaging/plait@.service"
    install -m644 "$source/LICENSE-MIT" root/usr/share/doc/plaitfs/copyright

    # dpkg-shlibdeps wants a source package's control file, and reads nothing that we need from it.
    echo 'Source: plaitfs' >debian/control
    [ ! -e prefix/bin/plait-mpi ] || mpi=(-dRecommends root/usr/bin/plait-mpi)
    # The symbols that plaitd uses are old, but it asks libfabric for the behaviour of 1.17.
    echo 'libfabric 1 libfabric1 (>= 1.17)' >debian/shlibs.local
    libraries=$(dpkg-shlibdeps -O -dDepends root/usr/bin/plait{,d} "${mpi[@]}" |
        sed 's/^shlibs://; s/=/: /; s/^Depends: /&fuse3, /')
    cat >root/DEBIAN/control <<CONTROL
Package: plaitfs
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-plaitfs maintainers}${DEBEMAIL:+ <$DEBEMAIL>}
Installed-Size: $(du -sk --apparent-size root | cut -f1)
$libraries
Section: net
Priority: optional
Description: FUSE filesystem in which every node of a cluster can append to one file
 Appends go into a local journal at once. The nodes merge their journals by
 timestamp, over libfabric, into one plain file on a shared filesystem.
CONTROL
    dpkg-deb --root-owner-group -Zgzip -z6 --build root "$file" >/dev/null
    echo "$file"
}

rpm() {
    mkdir -p tree/etc/plait
    cp -al prefix tree/usr
    mv tree/usr/share/zsh/{vendor-completions,site-functions}
    mv tree/usr/{lib,lib64}
    mkdir tree/usr/sbin
    ln -s ../bin/plait tree/usr/sbin/mount.fuse.plait
    ln -s ../bin/plait tree/usr/sbin/umount.fuse.plait
    install -Dm644 -t tree/usr/lib/systemd/system "$source/packaging/plait@.service"
    rpmbuild --quiet -bb --define "_topdir $work/rpm" --define "_rpmdir $out" --define "tree $work/tree" \
        --define "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm" \
        --define "plait_version $version" "$source/packaging/plaitfs.spec" >&2
    echo "$out/plaitfs-$version-1.$(uname -m).rpm"
}

fill prefix
tarball
[ -z "${CROSS-}" ] || exit 0
if command -v dpkg-shlibdeps >/dev/null; then deb; fi
if command -v rpmbuild >/dev/null; then rpm; fi
