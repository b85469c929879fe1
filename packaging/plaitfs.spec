# build.sh lays the files out, and names their place and the version.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
# Only plait-mpi needs MPI, which comes from a module.
%global __requires_exclude ^lib(mpi|open-)

Name: plaitfs
Version: %{plait_version}
Release: 1
Summary: FUSE filesystem in which every node of a cluster can append to one file
License: MIT OR Apache-2.0
Requires: fuse3, libfabric >= 1.17

%description
Appends go into a local journal at once. The nodes merge their journals by
timestamp, over libfabric, into one plain file on a shared filesystem.

%install
cp -a %{tree}/. %{buildroot}

%files
%dir /etc/plait
/usr/bin/*
/usr/sbin/*
/usr/lib64/libplait.so
/usr/lib/systemd/system/*
/usr/share/plait
/usr/share/doc/plaitfs
/usr/share/man/*/*
/usr/share/bash-completion/completions/*
/usr/share/zsh/site-functions/*
/usr/share/fish/vendor_completions.d/*
