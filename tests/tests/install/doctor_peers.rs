//! `plait doctor` pings each peer on each rail.

use plaitfs_tests::Run;
use plaitfs_tests::hosts::Hosts;

use crate::doctor::{assert_complaints, complaints, node};

#[test]
fn a_cut_rail_is_a_warning_and_a_peer_out_of_reach_a_failure() {
    let mut cluster = node(2);
    let hosts = Hosts::join(&mut cluster, 2);
    cluster.start_all();
    let check = |arguments: &[&str], expected: &[&str]| {
        let mut found = complaints(cluster[0].plait("doctor").args(arguments));
        // The rank's journal is in the test's own directory, which may be in memory.
        found.retain(|line| !line.starts_with("WARN journal"));
        assert_complaints(&found, expected);
    };

    let output = cluster[0].plait("doctor").succeeds();
    for fact in ["has had no error", "2 of 2 answer on rail0", "2 of 2 answer on rail1"] {
        assert!(output.contains(fact), "{fact:?} is not in:\n{output}");
    }
    assert!(!output.contains("127.0.0.1"), "the mount has no such rail:\n{output}");
    assert!(cluster[1].status().peers.is_empty(), "the doctor was taken for a rank");
    check(
        &["--rail", "rail0", "--provider", "sockets"],
        &["FAIL peers*uses provider \"tcp\"*fix: give every rank the same fabric.provider"],
    );

    let peer = format!("(rank {:.8})", cluster[1].status().rank);
    let silent =
        |rail| format!("WARN peers 1 of 2 answer on rail{rail}*and not*{peer} fix:*firewall");
    hosts.cut(&[1]);
    check(&[], &[&silent(1)]);
    check(&["--rail", "rail1"], &[&silent(1), &format!("FAIL peers no rail reaches*{peer} fix:")]);
}
