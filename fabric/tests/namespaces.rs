//! Real rails between two network namespaces, cut with nftables and shaped with tc.

mod common;

use std::{
    env, fs,
    process::Command,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use common::{DEADLINE, eventually, noise, open, transfer};
use plaitfs_fabric::{Error, Fabric, PeerId};
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};

/// Runs the calling test again, in a process with user and network namespaces of its own.
fn isolated(test: impl FnOnce()) {
    const INSIDE: &str = "PLAIT_TEST_IN_NAMESPACE";
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let output = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture", thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}");
}

/// Runs a script in the calling thread's namespace.
fn sh(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Rank 1 here and rank 2 in a new namespace, joined by 10.0.0.0/24 and 10.1.0.0/24.
fn two_hosts(near_rails: &[&str], far_rails: &[&str]) -> (Fabric, Fabric) {
    let near = gettid().as_raw_nonzero();
    let configure = |side: &str, host: u8| {
        sh(&format!(
            "ip link set lo up
             for n in 0 1; do ip addr add 10.$n.0.{host}/24 dev {side}$n; ip link set {side}$n up; done"
        ));
    };
    let await_carrier = || {
        let is_up = |one: &if_addrs::Interface| one.is_loopback() || one.is_oper_up();
        eventually("the links are up", || if_addrs::get_if_addrs().unwrap().iter().all(is_up));
    };
    let (linked, await_links) = mpsc::channel();
    thread::scope(|scope| {
        let far = scope.spawn(move || {
            // SAFETY: only the network namespace changes, not the table of descriptors.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            sh(&format!(
                "for n in 0 1; do ip link add far$n type veth peer name near$n netns {near}; done"
            ));
            configure("far", 2);
            linked.send(()).unwrap();
            await_carrier();
            open(2, far_rails)
        });
        await_links.recv().unwrap();
        configure("near", 1);
        await_carrier();
        let (a, b) = (open(1, near_rails), far.join().unwrap());
        a.insert(PeerId(2), b.address()).unwrap();
        (a, b)
    })
}

/// Silently drops all that crosses these interfaces, and heals the others.
fn cut(interfaces: &[&str]) {
    sh("nft 'flush ruleset; add table inet cut
        add chain inet cut in { type filter hook input priority 0; }
        add chain inet cut out { type filter hook postrouting priority 0; }'");
    for name in interfaces {
        sh(&format!(
            "nft 'add rule inet cut in iifname {name} drop; add rule inet cut out oifname {name} drop'"
        ));
    }
}

/// Keeps bulk traffic going until rank 1 sees its rails so, and the ones that are up carry some.
#[track_caller]
fn transfer_until(a: &Fabric, b: &Fabric, rails_up: [bool; 2]) {
    let (message, before) = (noise(1 << 20), a.stats());
    eventually(&format!("the rails are {rails_up:?}"), || {
        transfer(a, 2, b, &message);
        let now = a.stats();
        let carried = |rail: usize| now.rails[rail].sent_bytes > before.rails[rail].sent_bytes;
        now.peers[0].rails_up == rails_up
            && (0..2).all(|rail| now.rails[rail].healthy == rails_up[rail])
            && (0..2).all(|rail| !rails_up[rail] || carried(rail))
    });
}

#[test]
fn traffic_leaves_a_cut_rail_and_returns_on_a_new_connection() {
    isolated(|| {
        let (a, b) = two_hosts(&["near0", "near1"], &["10.1.0.0/16", "10.0.0.2"]);
        transfer_until(&a, &b, [true, true]);
        // The old connections stay cut for good, as if TCP had backed off for ever.
        sh(
            r#"nft 'add table inet old; add chain inet old in { type filter hook input priority 0; }'
              ss -Htn state established dst 10.0.0.2 | tr : ' ' | while read -r _ _ _ ours _ theirs; do
                  nft add rule inet old in tcp sport "$theirs" tcp dport "$ours" drop
              done"#,
        );
        transfer_until(&a, &b, [false, true]);
        transfer_until(&a, &b, [true, true]);

        sh("ip link set near1 down");
        transfer_until(&a, &b, [true, false]);
        sh("ip link set near1 up");
        transfer_until(&a, &b, [true, true]);
    });
}

#[test]
fn peers_reconnect_after_every_rail_was_cut() {
    isolated(|| {
        let (a, b) = two_hosts(&["near0", "near1"], &["far0", "far1"]);
        transfer_until(&a, &b, [true, true]);
        cut(&["near0", "near1"]);
        let message = noise(3 << 20);
        let sent = a.send(PeerId(2), &message);
        eventually("both rails are down", || a.stats().peers[0].rails_up == [false; 2]);
        assert_eq!(sent.wait(Duration::from_secs(2)), Err(Error::TimedOut));
        cut(&[]);
        assert!(b.receive::<Bytes>().wait(DEADLINE).unwrap().1 == message);
        sent.wait(DEADLINE).unwrap();
        transfer_until(&a, &b, [true, true]);
    });
}

#[test]
fn default_rails_are_the_interfaces_and_loopback_stays_on_its_host() {
    isolated(|| {
        let (a, b) = two_hosts(&[], &[]);
        let neighbour = open(3, &[]);
        a.insert(PeerId(3), neighbour.address()).unwrap();
        let names: Vec<_> = a.stats().rails.into_iter().map(|rail| rail.name).collect();
        assert_eq!(names, ["near0", "near1", "lo"]);
        transfer(&a, 2, &b, &noise(1 << 20));
        transfer(&a, 3, &neighbour, &noise(1 << 20));
        eventually("each peer has its rails", || {
            let up: Vec<_> = a.stats().peers.into_iter().map(|peer| peer.rails_up).collect();
            up == [[true, true, false], [false, false, true]]
        });
        let refusal = b.insert(PeerId(4), open(4, &["lo"]).address());
        assert!(matches!(refusal, Err(Error::NoCommonRail { .. })), "{refusal:?}");
    });
}

#[test]
fn an_idle_fabric_does_not_run_at_all() {
    isolated(|| {
        let (a, b) = two_hosts(&["near0", "near1"], &["far0", "far1"]);
        transfer_until(&a, &b, [true, true]);
        let switches = || -> Vec<String> {
            let threads = fs::read_dir("/proc/self/task").unwrap();
            (threads.filter_map(|one| fs::read_to_string(one.ok()?.path().join("status")).ok()))
                .filter(|status| status.starts_with("Name:\tfabric") && status.contains("sleeping"))
                .map(|status| {
                    status.lines().filter(|line| line.contains("ctxt_switches")).collect()
                })
                .collect()
        };
        eventually("both threads stay asleep", || {
            let before = switches();
            thread::sleep(Duration::from_millis(500));
            before.len() == 2 && switches() == before
        });
    });
}

#[test]
#[ignore = "a measurement, not a test"]
fn measure_shaped_rails_and_a_long_cut() {
    isolated(|| {
        let (a, b) = two_hosts(&["near0", "near1"], &["far0", "far1"]);
        let single = open(3, &["near0"]);
        single.insert(PeerId(2), b.address()).unwrap();
        let megabits = |from: &Fabric, size: usize| {
            let (message, rounds) = (noise(size), (64 << 20) / size);
            transfer(from, 2, &b, &message);
            let start = Instant::now();
            (0..rounds).for_each(|_| transfer(from, 2, &b, &message));
            (rounds * size * 8) as f64 / 1e6 / start.elapsed().as_secs_f64()
        };
        let small = noise(100);
        let shape = |rail: u8, rate: u32| {
            sh(&format!(
                "tc qdisc replace dev near{rail} root tbf rate {rate}mbit burst 256kb latency 20ms"
            ));
        };
        shape(0, 400);
        for size in [1 << 20, 4 << 20] {
            let one = megabits(&single, size);
            for second in [400, 100, 40] {
                shape(1, second);
                let ratio = megabits(&a, size) / one;
                let of_sum = ratio * 400.0 / f64::from(400 + second);
                eprintln!(
                    "{size} B, 400+{second}: {ratio:.2}x one rail ({one:.0} Mbit/s), {of_sum:.2}x the sum"
                );
            }
        }
        shape(1, 400);
        for (interfaces, rails_up) in [(&["near0"][..], [false, true]), (&[], [true, true])] {
            cut(interfaces);
            let start = Instant::now();
            transfer_until(&a, &b, rails_up);
            eprintln!("rails {rails_up:?} after {:?}", start.elapsed());
            while !interfaces.is_empty() && start.elapsed() < Duration::from_secs(30) {
                transfer(&a, 2, &b, &small);
                thread::sleep(Duration::from_millis(100));
            }
        }
    });
}
