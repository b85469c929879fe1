//! The Debian package, installed on a throwaway machine.

use std::os::unix::net::UnixDatagram;

use plaitfs_tests::{Cluster, Run, mounts, patience, programs};
use rustix::process::{Pid, Signal, kill_process};

use crate::machine::{checkout, on_a_new_machine, package};

#[track_caller]
fn once_installed(script: &str) -> String {
    // Some systems tell dpkg to leave man pages out.
    let install = r#"dpkg --install --no-triggers --path-include '*' "$FILE" >&2"#;
    on_a_new_machine(&package(".deb"), &format!("{install}\n{script}"))
}

#[test]
fn the_package_runs_the_main_job_and_can_be_removed() {
    let script = "as_researcher main_job
        systemd-analyze verify --man=no plait@example.service 2>&1 | grep plait || true
        dpkg --purge --no-triggers plaitfs >&2
        ls -d /usr/bin/plait* /sbin/*.plait /etc/plait /usr/share/plait 2> /dev/null || echo gone";
    assert_eq!(once_installed(script), "/usr/bin/plait merged 3000 lines\ngone\n");
}

#[test]
fn every_command_has_a_man_page_and_completes_in_each_shell() {
    let script = r#"
        plait --help | sed -n '/^Commands:/,/^$/ s/^  \([a-z-]\+\) .*/\1/p' | sort > commands
        grep -x mount commands
        for command in $(grep -vx help commands); do man -w "plait-$command" >&2; done
        man plait-mount | grep -o -m1 -e --journal-dir
        man plait-run | grep -o -m1 -e '-- <COMMAND>'
        man umount.fuse.plait | grep -o -m1 /etc/fstab

        source /usr/share/bash-completion/completions/plait
        COMP_WORDS=(plait "") COMP_CWORD=1
        _plait plait "" plait
        printf '%s\n' "${COMPREPLY[@]}" | grep -v ^- | sort | diff - commands
        HOME=$PWD fish -c 'complete -C "plait "' | cut -f1 | sort | diff - commands
        zsh -fc 'autoload compinit; compinit -uD; echo $_comps[plait]'"#;
    assert_eq!(once_installed(script), "mount\n--journal-dir\n-- <COMMAND>\n/etc/fstab\n_plait\n");
}

#[test]
fn fstab_mounts_for_all_users_and_umount_merges_first() {
    let script = r#"
        mkdir -m 1777 "/the backing" /mnt-point
        mount -t tmpfs -o size=8m tmpfs "/the backing"
        printf 'merge.interval = "1h"\n' > /etc/plait/site.toml
        options=_netdev,nofail,allow_other,rail=127.0.0.1,config=/etc/plait/site.toml,journal_dir=/var/j
        echo "/the\\040backing /mnt-point fuse.plait $options 0 0" > /etc/fstab
        mount -a
        mount -a
        findmnt -no FSTYPE /mnt-point
        as_researcher 'echo hello >> /mnt-point/all.log'
        head -c 8M /dev/zero > "/the backing/filler" 2> /dev/null || true
        as_researcher 'seq 100000 >> /mnt-point/all.log'
        umount /mnt-point 2>&1 | grep -o 'still mounted' || echo "status $?"
        rm "/the backing/filler"
        umount /mnt-point
        wc -l < "/the backing/all.log"
        findmnt /mnt-point || echo unmounted"#;
    assert_eq!(once_installed(script), "fuse.plait\nstill mounted\nstatus 32\n100001\nunmounted\n");
}

#[test]
fn mount_refuses_what_it_cannot_honour_and_umount_clears_a_dead_mount() {
    let script = r#"
        mkdir /backing /point
        try() { mount -t fuse.plait "$@" 2>&1 | cut -d';' -f1 || echo "status $?"; }
        try -o ro /backing /point
        try -o interval=soon -f /backing /point | grep -c -e --interval -e 'status 32'
        try -o rail=127.0.0.1 /missing /point | tail -n 1
        try -s -o unknown,rail=127.0.0.1,journal-dir=/var/j /backing /point
        echo kept >> /point/all.log
        kill -KILL $(cat /var/j/lock)
        wait_until '! stat -f /point &> /dev/null'
        umount /point
        wait_until 'plait status /backing | grep -w dead > /dev/null'
        plait recover /backing
        cat /backing/all.log"#;
    let expected = "plait: cannot mount with \"ro\"\nstatus 32\n2\nstatus 32\n\
        merged \"/var/j\": 5 bytes for 1 files\nkept\n";
    assert_eq!(once_installed(script), expected);
}

#[test]
fn the_units_command_says_when_it_is_ready_and_merges_when_stopped() {
    let unit = std::fs::read_to_string(checkout().join("packaging/plait@.service")).unwrap();
    let start =
        unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/plait ")).unwrap();
    let settings = "backing = '$BACKING'\nmountpoint = 'mount0'\n\
        journal.dir = 'journal0'\nfabric.rails = '127.0.0.1'";
    let cluster = Cluster::of(1).local_backing().config(settings).prepare();
    let socket = UnixDatagram::bind(cluster.root().join("notify")).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    let mut service = cluster.command(programs::plait());
    service.args(start.replace("/etc/plait/%i", "plait").split(' ')).env_remove("PLAIT_CONFIG");
    service.env("NOTIFY_SOCKET", cluster.root().join("notify")).env("BACKING", &cluster[0].backing);
    let mut service = service.spawn().unwrap();

    let mut message = [0; 64];
    let len = socket.recv(&mut message).unwrap();
    assert_eq!(&message[..len], b"READY=1");
    assert!(mounts::is_mounted(&cluster[0].mountpoint));
    // systemd listens only to the process that it started.
    assert_eq!(cluster[0].status().pid, service.id());
    cluster[0].bash("echo last >> all.log").succeeds();
    kill_process(Pid::from_child(&service), Signal::TERM).unwrap();
    assert!(service.wait().unwrap().success());
    assert_eq!(std::fs::read_to_string(cluster.main_file("all.log")).unwrap(), "last\n");
}
