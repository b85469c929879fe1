#!/bin/sh
# The linker of compile.sh: takes the C library and its start-up files from $PLAIT_SYSROOT.
#
# rustc tells what kind of linker it is by its name.
# This machine's libfabric and MPI may need a newer C library, but a node has its own of those.
libraries=$PLAIT_SYSROOT/usr/lib64
exec "$PLAIT_CC" --sysroot="$PLAIT_SYSROOT" -B "$libraries" -L "$libraries" "$@" -Wl,--allow-shlib-undefined
