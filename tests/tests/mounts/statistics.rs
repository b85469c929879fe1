//! `plait status`, the Prometheus endpoint, and profiles.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use plaitfs_tests::{Cluster, Run, programs};
use serde_json::Value;

#[test]
fn status_shows_rails_and_peers_and_watch_follows_the_counters() {
    let cluster = Cluster::of(2).start();
    let _open = [0, 1].map(|rank| cluster[rank].open_append("a.log"));
    cluster[0].append("a.log", "12345\n");
    cluster[0].sync();
    let text = cluster[0].plait("status").succeeds();
    for word in [
        "6 B in 1 writes",
        "merge delay",
        "last error",
        "127.0.0.2",
        "reachable",
        &cluster[1].status().rank[..8],
    ] {
        assert!(text.contains(word), "{text} lacks {word}");
    }
    let mut watch = cluster[0]
        .plait("status")
        .args(["--watch", "--json"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut appended = lines.map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["counters"]["appended_bytes"].clone()
    });
    assert_eq!(appended.next().unwrap(), 6);
    cluster[0].append("a.log", "7\n");
    assert!(appended.take(30).any(|bytes| bytes == 8));
    assert!(watch.wait().unwrap().success(), "a closed pipe ends it quietly");
}

#[test]
fn the_metrics_endpoint_serves_the_counters_with_paths_escaped() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut cluster = Cluster::of(1).config(&format!("metrics.listen = {port}")).prepare();
    cluster.ranks[0].mountpoint = cluster.root().join("odd\"name");
    cluster[0].start();
    cluster[0].append("a.log", "12345\n");
    let (mut stream, mut response) =
        (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    for part in [
        "HTTP/1.1 200 OK",
        "\nplait_appended_bytes_total 6\n",
        "\nplait_journal_lanes 0\n",
        "odd\\\"name\"} 1\n",
        "plait_rail_up{rail=\"lo\",address=\"127.0.0.2:",
    ] {
        assert!(response.contains(part), "{response} lacks {part}");
    }
    let mut status = cluster[0].plait("status");
    let status: Value = serde_json::from_str(&status.arg("--json").succeeds()).unwrap();
    for counter in status["counters"].as_object().unwrap().keys() {
        let name = format!("\nplait_{}", counter.replace("_ns", "_seconds"));
        assert!(response.contains(&name), "{response} lacks {name}");
    }
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err(), "a bare port is on 127.0.0.1 only");
}

#[test]
fn each_rank_leaves_a_profile() {
    let cluster = Cluster::of(2).config("profile = true").start();
    cluster[0].append("data", vec![0; 3000]);
    cluster[1].append("data", vec![1; 5000]);
    cluster.unmount_all();
    let profile = |options: &[&str]| {
        cluster
            .command(programs::plait())
            .arg("profile")
            .arg(&cluster[0].backing)
            .args(options)
            .succeeds()
    };
    let profiles: Vec<Value> = serde_json::from_str(&profile(&["--json"])).unwrap();
    let total = |name: &str| {
        profiles.iter().map(|profile| profile["counters"][name].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(
        [total("appended_bytes"), total("exchanged_bytes"), total("aggregated_bytes")],
        [8000; 3]
    );
    assert!(["journal_ns", "stage_ns", "write_ns"].into_iter().all(|name| total(name) > 0));
    let table = profile(&[]);
    assert!(
        table.lines().count() == 3 && table.contains("2.9 KiB in") && table.contains("4.9 KiB in"),
        "{table}"
    );
}
