//! Each mistake gets one clear line and a non-zero status, and leaves nothing mounted.

use std::fs;

use plaitfs_tests::{Cluster, Rank, Run, mounts, wait_until};

/// Requires that the rank is refused, detached and in the foreground, in a line that has `words`.
#[track_caller]
fn assert_refused(cluster: &Cluster, rank: &Rank, words: &[&str]) {
    let (mounted, running) = (mounts::below(cluster.root()), cluster.processes());
    for options in [&[][..], &["--foreground"]] {
        let line = rank.mount_command().args(options).is_refused();
        assert!(words.iter().all(|word| line.contains(word)), "{line:?} lacks one of {words:?}");
        assert_eq!(mounts::below(cluster.root()), mounted);
        assert!(!mounts::is_mounted(&rank.mountpoint) || mounted.contains(&rank.mountpoint));
        wait_until("no daemon is left", || cluster.processes() == running);
    }
}

#[test]
fn a_missing_backing_is_refused() {
    let mut cluster = Cluster::of(1).prepare();
    cluster.ranks[0].backing.push("absent");
    assert_refused(&cluster, &cluster[0], &["backing", "absent"]);
    assert!(!cluster[0].backing.exists());
}

#[test]
fn a_mountpoint_in_use_is_refused_and_its_rank_goes_on() {
    let mut cluster = Cluster::of(2).prepare();
    cluster.ranks[1].mountpoint = cluster[0].mountpoint.clone();
    cluster[0].start();
    cluster[0].append("a.log", "safe\n");
    assert_refused(&cluster, &cluster[1], &["mount0"]);
    assert_eq!(cluster[0].read("a.log"), "safe\n");
    cluster[0].unmount();
}

#[test]
fn a_mountpoint_inside_the_backing_is_refused_even_through_a_symlink() {
    let mut cluster = Cluster::of(2).local_backing().prepare();
    let (inner, link) = (cluster.main_file("inner"), cluster.root().join("link"));
    fs::create_dir(&inner).unwrap();
    std::os::unix::fs::symlink(&inner, &link).unwrap();
    cluster.ranks[0].mountpoint = inner;
    cluster.ranks[1].mountpoint = link;
    for rank in &cluster.ranks {
        assert_refused(&cluster, rank, &["inside", "backing"]);
    }
}

#[test]
fn a_locked_journal_is_refused() {
    let mut cluster = Cluster::of(2).prepare();
    cluster.ranks[1].journal = cluster[0].journal.clone();
    cluster[0].start();
    cluster[0].append("a.log", "safe\n");
    assert_refused(&cluster, &cluster[1], &["journal0", "in use"]);
    assert_eq!(cluster[0].read("a.log"), "safe\n");
}

#[test]
fn the_journal_of_another_backing_is_refused_and_kept() {
    let home = Cluster::of(1).start();
    home[0].append("a.log", "safe\n");
    home[0].kill();
    let mut other = Cluster::of(1).prepare();
    other.ranks[0].journal = home[0].journal.clone();
    assert_refused(&other, &other[0], &["journal0", "backing"]);
    home[0].start();
    assert_eq!(home[0].read("a.log"), "safe\n");
}

#[test]
fn an_unknown_rail_is_refused() {
    let mut cluster = Cluster::of(1).prepare();
    cluster.ranks[0].rails[1] = "nosuch0".into();
    assert_refused(&cluster, &cluster[0], &["rail", "nosuch0"]);
}

#[test]
fn an_unknown_provider_is_refused() {
    let cluster = Cluster::of(1).config("fabric.provider = 'nosuch'").prepare();
    assert_refused(&cluster, &cluster[0], &["provider", "nosuch"]);
}

#[test]
fn a_misspelt_key_is_refused() {
    let cluster = Cluster::of(1).config("[merge]\nintervall = '1s'").prepare();
    assert_refused(&cluster, &cluster[0], &["plait.toml:2", "`merge.interval`"]);
}

#[test]
fn a_missing_fuse_device_is_refused() {
    let mut cluster = Cluster::of(1).prepare();
    let without_fuse = r#"mkdir -p dev && mount -t tmpfs tmpfs dev &&
        for node in null zero urandom; do touch dev/$node; mount --bind /dev/$node dev/$node; done &&
        mount --rbind dev /dev && exec "$@""#;
    let own_user = (!rustix::process::geteuid().is_root()).then_some("--map-root-user");
    let words = ["unshare"].into_iter().chain(own_user);
    let words = words.chain(["--mount", "sh", "-c", without_fuse, "sh"]);
    cluster.ranks[0].prefix = words.map(Into::into).collect();
    assert_refused(&cluster, &cluster[0], &["/dev/fuse"]);
}

#[test]
fn sync_and_unmount_refuse_a_directory_that_is_no_mount() {
    let cluster = Cluster::of(1).prepare();
    for subcommand in ["sync", "unmount", "status"] {
        let line = cluster[0].plait(subcommand).is_refused();
        assert!(line.contains("mount0"), "{line}");
    }
}

#[test]
fn a_rank_with_another_provider_is_told_which_key_differs() {
    let mut cluster = Cluster::of(2).prepare();
    cluster[0].start();
    cluster.ranks[1].prefix = ["env", "PLAIT_FABRIC_PROVIDER=sockets"].map(Into::into).into();
    assert_refused(&cluster, &cluster[1], &["same fabric.provider", "sockets"]);
}

#[test]
fn a_journal_inside_the_backing_or_among_other_files_is_refused() {
    let mut cluster = Cluster::of(2).local_backing().prepare();
    cluster.ranks[0].journal = cluster.main_file("journal");
    assert_refused(&cluster, &cluster[0], &["journal", "inside the backing"]);
    fs::create_dir(&cluster[1].journal).unwrap();
    fs::write(cluster[1].journal.join("thesis.tex"), "").unwrap();
    assert_refused(&cluster, &cluster[1], &["journal1", "not a journal"]);
}
