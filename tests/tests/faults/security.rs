//! What is private, and who is refused.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::{MetadataExt, chown};
use std::time::Duration;

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Rank, Run, as_root, mounts};

use crate::backing;

#[test]
fn the_key_the_journal_and_the_control_socket_are_private_under_any_umask() {
    let mut cluster = Cluster::of(1).prepare();
    cluster.ranks[0].prefix = ["sh", "-c", "umask 0; exec \"$@\"", "sh"].map(Into::into).into();
    cluster.start_all();
    let rank = &cluster[0];
    rank.append("run.log", "secret\n");
    let in_backing = [".plait", ".plait/key"].map(|name| cluster.main_file(name));
    let in_journal = ["", "segment.0", "control"].map(|name| rank.journal.join(name));
    for path in in_backing.iter().chain(&in_journal) {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o077, 0, "{}", path.display());
    }
    assert!(fs::read(rank.path(".plait/key")).is_err(), "the mount shows the key");
}

fn peak_memory_kib(rank: &Rank) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", rank.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn garbage_on_a_rail_is_dropped_with_bounded_memory() {
    let cluster = Cluster::of(2).start();
    let files = [0, 1].map(|rank| cluster[rank].open_append("out.bin"));
    let mut writers = [0, 1].map(Writer::new);
    let (before, mut random) = (peak_memory_kib(&cluster[0]), fastrand::Rng::with_seed(1));
    for rail in cluster[0].status().rails {
        let address: SocketAddr = rail.address.parse().unwrap();
        assert!(address.ip().is_loopback());
        for length in [0, 1, 7, 32, 100, 4096, 65_536, 4 << 20] {
            let mut noise = vec![0; length];
            random.fill(&mut noise);
            for garbage in [noise, vec![0; length], vec![0xff; length]] {
                let mut stream = TcpStream::connect(address).unwrap();
                stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
                // The rank may hang up at any point.
                let _ = stream.write_all(&garbage);
            }
            (0..2).for_each(|side| writers[side].append(&files[side], 1000));
        }
    }
    assert_complete(&cluster[0].path("out.bin"), &[16, 16]);
    assert!(cluster[0].status().peers.iter().all(|peer| peer.reachable));
    let grown = peak_memory_kib(&cluster[0]) - before;
    assert!(grown < 32 << 10, "the daemon grew by {grown} KiB");
}

/// Requires that every command refuses the backing with these words.
#[track_caller]
fn assert_backing_is_refused(cluster: &Cluster, words: &str) {
    let status = backing::plait(cluster, "status");
    let commands =
        [cluster[0].mount_command(), status, backing::gc(cluster), backing::recover(cluster, 0)];
    for mut command in commands {
        let error = command.is_refused();
        assert!(error.contains(words), "{command:?}: {error}");
    }
    assert!(!mounts::is_mounted(&cluster[0].mountpoint));
}

#[test]
fn the_backing_of_another_user_is_refused() {
    as_root(|| {
        let cluster = Cluster::of(1).local_backing().start();
        cluster.unmount_all();
        let state = cluster.main_file(".plait");
        // In a user namespace there is no second id to give, but the real root's files are nobody's.
        if chown(&state, Some(65534), None).is_err() {
            rustix::mount::mount_bind("/proc/sys", &state).unwrap();
        }
        assert_backing_is_refused(&cluster, "belongs to user id 65534");
    });
}

#[test]
fn a_backing_of_a_newer_format_is_refused() {
    let cluster = Cluster::of(1).start();
    cluster.unmount_all();
    let path = cluster.main_file(".plait/backing.json");
    let original: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for field in ["version", "features"] {
        let mut newer = original.clone();
        newer[field] = 2.into();
        fs::write(&path, newer.to_string()).unwrap();
        assert_backing_is_refused(&cluster, "newer plaitfs");
    }
}
