//! Rails that fall silent, between two network namespaces.

use std::fs::File;

use plaitfs_tests::hosts::Hosts;
use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Run, as_root, programs, wait_until};

use crate::impatient;

/// A writer on each host.
struct Pair {
    files: [File; 2],
    writers: [Writer; 2],
    hosts: Hosts,
    cluster: Cluster,
}

impl Pair {
    fn start() -> Pair {
        let mut cluster = impatient(2).prepare();
        let hosts = Hosts::join(&mut cluster, 2);
        Pair::on(cluster, hosts)
    }

    fn on(cluster: Cluster, hosts: Hosts) -> Pair {
        cluster.start_all();
        let files = [0, 1].map(|rank| cluster[rank].open_append("both.bin"));
        Pair { files, writers: [0, 1].map(Writer::new), hosts, cluster }
    }

    /// Both sides append and sync, after which all must be in the main file.
    fn exchange(&mut self) {
        for side in [0, 1, 0, 1] {
            self.writers[side].append(&self.files[side], 200_000);
        }
        self.files.iter().for_each(|file| file.sync_all().unwrap());
        let counts = self.writers.each_ref().map(Writer::written);
        assert_complete(&self.cluster.main_file("both.bin"), &counts);
    }

    /// Goes on until the rails that are `up`, and only they, are healthy and have delivered records.
    #[track_caller]
    fn exchange_until(&mut self, up: [bool; 2]) {
        let received = |cluster: &Cluster, rail: usize| -> u64 {
            cluster.ranks.iter().map(|rank| rank.status().rails[rail].received_bytes).sum()
        };
        let before = [0, 1].map(|rail| received(&self.cluster, rail));
        wait_until(&format!("the rails are {up:?}"), || {
            self.exchange();
            let status = self.cluster[0].status();
            (0..2).all(|rail| {
                let busy = received(&self.cluster, rail) > before[rail] + 100_000;
                status.rails[rail].healthy == up[rail] && (busy || !up[rail])
            })
        });
    }
}

#[test]
fn merging_leaves_a_cut_rail_and_returns_when_it_heals() {
    as_root(|| {
        let mut pair = Pair::start();
        pair.exchange_until([true, true]);
        pair.hosts.cut(&[0]);
        pair.exchange_until([false, true]);
        pair.hosts.cut(&[]);
        pair.exchange_until([true, true]);
    });
}

#[test]
fn with_every_rail_cut_each_side_merges_through_the_backing() {
    as_root(|| {
        let mut pair = Pair::start();
        pair.exchange_until([true, true]);
        pair.hosts.cut(&[0, 1]);
        (0..3).for_each(|_| pair.exchange());
        let peers = pair.cluster.ranks.iter().flat_map(|rank| rank.status().peers);
        assert!(peers.into_iter().any(|peer| !peer.reachable));
        pair.hosts.cut(&[]);
        pair.exchange_until([true, true]);
    });
}

#[test]
fn a_firewall_that_keeps_ranks_apart_is_reported_and_a_range_of_ports_gets_through_it() {
    as_root(|| {
        let mut cluster = impatient(2).prepare();
        let hosts = Hosts::join(&mut cluster, 2);
        hosts.allow_only("7000-7009");
        let mut pair = Pair::on(cluster, hosts);
        pair.exchange();
        wait_until("a rank says that it cannot reach the other", || {
            let mut errors = pair.cluster.ranks.iter().filter_map(|rank| rank.status().last_error);
            errors.any(|error| error.contains("no rail reaches") && error.contains("fabric.ports"))
        });

        let Pair { mut cluster, hosts, files, .. } = pair;
        drop(files);
        std::fs::remove_file(cluster[0].path("both.bin")).unwrap();
        cluster.unmount_all();
        for rank in &mut cluster.ranks {
            rank.prefix.extend(["env", "PLAIT_FABRIC_PORTS=7000-7009"].map(Into::into));
        }
        let mut pair = Pair::on(cluster, hosts);
        pair.exchange_until([true, true]);
        assert!(pair.cluster.ranks.iter().all(|rank| rank.status().last_error.is_none()));
    });
}

#[test]
fn from_another_host_a_rank_that_was_just_killed_is_not_called_live() {
    as_root(|| {
        let mut cluster = impatient(2).prepare();
        let _hosts = Hosts::join(&mut cluster, 2);
        let rename = ["unshare", "--uts", "sh", "-c", "hostname compute7; exec \"$@\"", "sh"];
        cluster.ranks[1].prefix.extend(rename.map(Into::into));
        cluster.start_all();
        let status = || {
            let mut command = cluster[0].command(programs::plait());
            command.arg("status").arg(&cluster[0].backing).succeeds()
        };
        assert_eq!(status().matches(" live ").count(), 2);
        cluster[1].kill();
        let text = status();
        assert_eq!(
            (text.matches(" live ").count(), text.matches(" silent ").count()),
            (1, 1),
            "{text}"
        );
        let advice = format!("on compute7: plait recover {}\n", cluster[0].backing.display());
        assert!(text.contains(&advice), "{text}");
    });
}
