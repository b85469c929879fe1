//! The optional Prometheus endpoint: the figures of `plait status`, over HTTP.

use std::fmt::{Display, Write};
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use plaitfs::report::{RailReport, RankReport};
use plaitfs_config::Config;
use plaitfs_engine::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::mount::Mounted;

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: u64 = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(10);

pub async fn bind(config: &Config) -> Result<Option<TcpListener>> {
    let Some(address) = config.metrics.listen else { return Ok(None) };
    TcpListener::bind(address)
        .await
        .map(Some)
        .context(|| format!("cannot listen on {address}; change metrics.listen"))
}

pub async fn serve(listener: TcpListener, mounted: Rc<Mounted>) {
    let clients = futures::stream::poll_fn(|context| listener.poll_accept(context).map(Some));
    let serve_one = async |client: std::io::Result<_>| match client {
        Ok((stream, _)) => drop(tokio::time::timeout(CLIENT_TIME, answer(stream, &mounted)).await),
        Err(_) => tokio::time::sleep(CLIENT_TIME).await,
    };
    clients.for_each_concurrent(MAX_CLIENTS, serve_one).await;
}

async fn answer(mut stream: TcpStream, mounted: &Mounted) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
        ["GET", "/metrics", ..] => ("200 OK", render(&mounted.report().await)),
        _ => ("404 Not Found", "Try GET /metrics\n".into()),
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}",
        body.len()
    );
    stream
        .write_all(
            format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes(),
        )
        .await
}

fn label(name: &str, value: impl Display) -> String {
    format!(
        "{name}=\"{}\"",
        value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
    )
}

fn render(report: &RankReport) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP plait_{name} {help}\n# TYPE plait_{name} {kind}");
        for (labels, value) in samples {
            let _ = if labels.is_empty() {
                writeln!(text, "plait_{name} {value}")
            } else {
                writeln!(text, "plait_{name}{{{labels}}} {value}")
            };
        }
    };
    let (counters, merge, journal) = (report.counters, report.counters.merge, &report.journal);
    let peers = || report.peers.iter();
    let silent = peers().filter(|peer| !peer.reachable).count() as u64;
    let sick = peers().filter(|peer| peer.sick).count() as u64;
    let clock_error = peers().filter_map(|peer| peer.clock_error_ns).max().unwrap_or(0);
    let info = [
        label("rank", report.rank),
        label("host", &report.host),
        label("backing", report.backing.display()),
        label("mountpoint", report.mountpoint.display()),
    ];
    family("info", "Which rank this is.", vec![(info.join(","), 1.0)]);
    for (name, help, value) in [
        (
            "appended_records_total",
            "Write calls taken into the journal.",
            counters.appended_records,
        ),
        (
            "bypassed_records_total",
            "Those of the write calls that bypassed the kernel.",
            counters.bypassed_records,
        ),
        ("appended_bytes_total", "Bytes taken into the journal.", counters.appended_bytes),
        (
            "bypassed_bytes_total",
            "Those of them that bypassed the kernel.",
            counters.bypassed_bytes,
        ),
        ("journal_seconds_total", "Time that appends spent in the daemon.", counters.journal_ns),
        ("exchanged_bytes_total", "Bytes collected from journals.", merge.exchanged_bytes),
        ("exchange_seconds_total", "Time spent collecting them.", merge.exchange_ns),
        ("staged_bytes_total", "Bytes written to the stage log.", merge.staged_bytes),
        ("stage_seconds_total", "Time spent staging.", merge.stage_ns),
        ("aggregated_bytes_total", "Bytes written to main files.", merge.aggregated_bytes),
        ("write_seconds_total", "Time spent writing main files.", merge.write_ns),
        ("epochs_total", "Epochs decided.", merge.epochs),
        ("lost_bytes_total", "Bytes put in lost+found.", merge.lost_bytes),
        (
            "stripe_read_bytes_total",
            "Bytes of collective reads that came from the backing.",
            merge.stripe_read_bytes,
        ),
        (
            "stripe_received_bytes_total",
            "Bytes of collective reads that came from peers.",
            merge.stripe_received_bytes,
        ),
        (
            "refused_packets_total",
            "Packets dropped as forged, malformed or replayed.",
            report.refused_packets,
        ),
        ("journal_used_bytes", "Journal space in use.", journal.used_bytes),
        ("journal_max_bytes", "Journal space allowed.", journal.max_bytes),
        ("journal_lanes", "Processes that bypass the kernel now.", journal.lanes),
        ("backlog_bytes", "Bytes appended and not yet merged.", report.backlog_bytes),
        ("merge_delay_seconds", "How long records last waited to be merged.", merge.merge_delay_ns),
        ("files", "Files being appended to.", report.files),
        ("silent_peers", "Peers that do not answer.", silent),
        ("sick_peers", "Peers whose view of the backing has lately hung or failed.", sick),
        (
            "sick",
            "Whether this rank's view of the backing hangs or fails.",
            report.sickness.is_some().into(),
        ),
        ("clock_error_seconds", "The greatest clock error towards a peer.", clock_error),
    ] {
        let unit = if name.contains("_seconds") { 1e9 } else { 1.0 };
        family(name, help, vec![(String::new(), value as f64 / unit)]);
    }
    let rails = |value: fn(&RailReport) -> u64| {
        let sample = |rail: &RailReport| {
            let labels = [label("rail", &rail.name), label("address", &rail.address)];
            // An interface has a rail for each provider, and they may have one address.
            let preferred =
                (rail.provider != report.provider).then(|| label("provider", &rail.provider));
            let labels: Vec<_> = labels.into_iter().chain(preferred).collect();
            (labels.join(","), value(rail) as f64)
        };
        report.rails.iter().map(sample).collect()
    };
    let incidents =
        report.incidents.iter().map(|(kind, count)| (label("kind", kind), *count as f64));
    family("incidents_total", "Takeovers, suspicions and the like.", incidents.collect());
    family("rail_up", "Whether the rail is healthy.", rails(|rail| rail.healthy.into()));
    family("rail_sent_bytes_total", "Bytes sent on the rail.", rails(|rail| rail.sent_bytes));
    family(
        "rail_received_bytes_total",
        "Bytes received on the rail.",
        rails(|rail| rail.received_bytes),
    );
    text
}
