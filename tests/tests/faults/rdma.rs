//! Ranks on two Soft-RoCE rails. `make test-rdma` runs these on the machine of `scripts/with-rdma.sh`.

use std::fs::{self, File};

use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, wait_until};

use crate::impatient;

const RAILS: [&str; 2] = ["roce0", "roce1"];
const VERBS: &str = "verbs;ofi_rxm";

/// A writer on each rank.
struct Job {
    writers: Vec<(File, Writer)>,
    cluster: Cluster,
}

/// A rank for each prefix of the daemon's command.
fn prepare(prefixes: &[&str]) -> Cluster {
    let mut cluster = impatient(prefixes.len()).prepare();
    for (rank, prefix) in cluster.ranks.iter_mut().zip(prefixes) {
        rank.rails = RAILS.map(Into::into).into();
        rank.prefix = prefix.split_whitespace().map(Into::into).collect();
    }
    cluster
}

impl Job {
    fn start(prefixes: &[&str]) -> Job {
        let cluster = prepare(prefixes);
        cluster.start_all();
        let writer = |id| (cluster[id].open_append("all.bin"), Writer::new(id));
        Job { writers: (0..prefixes.len()).map(writer).collect(), cluster }
    }

    /// All append and sync, after which all must be in the main file.
    fn exchange(&mut self) {
        for length in [100, 200_000, 4096, 1_000_000] {
            self.writers.iter_mut().for_each(|(file, writer)| writer.append(file, length));
        }
        self.writers.iter().for_each(|(file, _)| file.sync_all().unwrap());
        let counts: Vec<_> = self.writers.iter().map(|(_, writer)| writer.written()).collect();
        assert_complete(&self.cluster.main_file("all.bin"), &counts);
    }

    /// What a rank has sent and received over TCP, and over each RDMA rail.
    fn carried(&self, rank: usize) -> [u64; 3] {
        let mut carried = [0; 3];
        for rail in self.cluster[rank].status().rails {
            let number = RAILS.iter().position(|name| *name == rail.name).unwrap();
            let place = if rail.provider == VERBS { 1 + number } else { 0 };
            carried[place] += rail.sent_bytes + rail.received_bytes;
        }
        carried
    }

    /// Goes on until an exchange has taken a rank's records these ways, and no others.
    #[track_caller]
    fn exchange_until(&mut self, rank: usize, ways: [bool; 3]) {
        wait_until(&format!("rank {rank} uses {ways:?} of TCP and the RDMA rails"), || {
            let before = self.carried(rank);
            self.exchange();
            let after = self.carried(rank);
            (0..3).all(|way| match after[way] - before[way] {
                bytes if ways[way] => bytes > 50_000,
                bytes => bytes == 0,
            })
        });
    }

    fn set_link(&self, rail: usize, state: &str) {
        self.cluster.command("ip").args(["link", "set", RAILS[rail], state]).succeeds();
    }
}

fn packets_sent(device: usize) -> u64 {
    let path = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/sent_pkts");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs the machine of make test-rdma"]
fn ranks_merge_over_rdma_by_default_and_over_tcp_with_one_that_lacks_it() {
    let before = [0, 1].map(packets_sent);
    let mut job = Job::start(&["", "", "", "env FI_PROVIDER=^verbs"]);
    job.exchange_until(3, [true, false, false]);
    wait_until("records have crossed both devices", || {
        job.exchange();
        (0..2).all(|device| packets_sent(device) > before[device] + 500)
    });
    let text = job.cluster[0].plait("status").succeeds();
    assert_eq!(text.matches(VERBS).count(), 2, "{text}");
    assert!(job.cluster.ranks.iter().all(|rank| rank.status().fallback.is_none()));
    let findings = job.cluster[0].plait("doctor").succeeds();
    assert!(
        findings.contains("3 of 3 answer on roce1") && findings.contains("4 of 4"),
        "{findings}"
    );
}

#[test]
#[ignore = "needs the machine of make test-rdma"]
fn merging_leaves_a_failed_rail_for_the_other_then_for_tcp_and_returns() {
    let mut job = Job::start(&["", ""]);
    job.exchange_until(0, [false, true, true]);
    // TCP between two addresses of one machine goes on whatever becomes of their links.
    job.set_link(0, "down");
    job.exchange_until(0, [false, false, true]);
    job.set_link(1, "down");
    job.exchange_until(0, [true, false, false]);
    (0..2).for_each(|rail| job.set_link(rail, "up"));
    job.exchange_until(0, [false, true, true]);
}

#[test]
#[ignore = "needs the machine of make test-rdma"]
fn with_little_locked_memory_a_rank_falls_back_or_refuses_and_says_why() {
    let limited = "prlimit --memlock=8388608 setpriv --bounding-set -ipc_lock,-sys_resource";
    let mut job = Job::start(&["", limited]);
    job.exchange_until(1, [true, false, false]);
    let reason = job.cluster[1].status().fallback.unwrap();
    assert!(reason.contains("`ulimit -l` allows 8192"), "{reason}");
    assert!(job.cluster[1].plait("status").succeeds().contains(&reason));
    drop(job);

    let cluster = prepare(&[limited]);
    let refusal = cluster[0].mount_command().args(["--provider", "verbs"]).is_refused();
    assert!(refusal.contains("`ulimit -l` allows 8192"), "{refusal}");
}
