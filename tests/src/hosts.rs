//! Two ranks in network namespaces of their own, joined by rails that can be cut or slowed.

use std::fs;
use std::process::Child;

use crate::{Cluster, Run, wait_until};

/// Each process keeps one namespace alive. Making them takes root.
pub struct Hosts {
    keepers: [Child; 2],
}

impl Hosts {
    /// Moves the two ranks of a prepared cluster to hosts that share only `rail0`, `rail1` and so on.
    pub fn join(cluster: &mut Cluster, rails: usize) -> Hosts {
        let keepers = [0, 1].map(|_| {
            cluster.command("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap()
        });
        let hosts = Hosts { keepers };
        let ours = fs::read_link("/proc/self/ns/net").unwrap();
        wait_until("the hosts have their namespaces", || {
            (0..2).all(|host| fs::read_link(hosts.namespace(host)).unwrap() != ours)
        });
        let far = hosts.keepers[1].id();
        for rail in 0..rails {
            hosts.run(0, &format!("ip link add rail{rail} type veth peer rail{rail} netns {far}"));
            for host in 0..2 {
                let address = format!("10.{rail}.0.{}/24 dev rail{rail}", host + 1);
                hosts.run(host, &format!("ip addr add {address}; ip link set rail{rail} up"));
            }
        }
        for (host, rank) in cluster.ranks.iter_mut().enumerate() {
            wait_until("the rails are up", || {
                hosts.run(host, "ip link set lo up; ip -o link").matches("state UP").count()
                    == rails
            });
            rank.prefix = vec!["nsenter".into(), format!("--net={}", hosts.namespace(host)).into()];
            rank.rails = (0..rails).map(|rail| format!("rail{rail}")).collect();
        }
        hosts
    }

    /// Silently drops all that crosses these rails, and heals the others.
    pub fn cut(&self, rails: &[usize]) {
        let drop = |rail| format!("add rule inet cut in iifname rail{rail} drop;");
        self.filter(&rails.iter().map(drop).collect::<String>());
    }

    /// Silently drops new connections to all ports but these.
    pub fn allow_only(&self, ports: &str) {
        self.filter(&format!("add rule inet cut in tcp flags == syn tcp dport != {ports} drop;"));
    }

    fn filter(&self, rules: &str) {
        let chain = "add chain inet cut in { type filter hook input priority 0; }";
        for host in 0..2 {
            self.run(host, &format!("nft 'flush ruleset; add table inet cut; {chain}; {rules}'"));
        }
    }

    /// Limits a rail in each direction.
    pub fn shape(&self, rail: usize, megabits: u32) {
        let limit = format!("tbf rate {megabits}mbit burst 256kb latency 20ms");
        for host in 0..2 {
            self.run(host, &format!("tc qdisc replace dev rail{rail} root {limit}"));
        }
    }

    /// The bytes that the kernel has carried over a rail, both ways together.
    pub fn carried(&self, rail: usize) -> u64 {
        let json = self.run(0, &format!("ip -json -stats link show rail{rail}"));
        let links: serde_json::Value = serde_json::from_str(&json).unwrap();
        ["rx", "tx"].iter().map(|way| links[0]["stats64"][way]["bytes"].as_u64().unwrap()).sum()
    }

    fn namespace(&self, host: usize) -> String {
        format!("/proc/{}/ns/net", self.keepers[host].id())
    }

    #[track_caller]
    fn run(&self, host: usize, script: &str) -> String {
        let mut command = std::process::Command::new("nsenter");
        command.arg(format!("--net={}", self.namespace(host)));
        command.args(["sh", "-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]).succeeds()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for keeper in &mut self.keepers {
            let _ = keeper.kill();
            let _ = keeper.wait();
        }
    }
}
