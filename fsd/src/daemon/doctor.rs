//! The part of `plait doctor` that needs libfabric: providers, rails, and a ping of each peer on each rail.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use plaitfs::cli::{self, invalid, print};
use plaitfs::doctor::{Finding, rail_entry, subject};
use plaitfs::survey::{self, Health};
use plaitfs::text::to_json;
use plaitfs_config::{Config, Fabric as Settings};
use plaitfs_engine::Result;
use plaitfs_engine::backing::{Backing, random_bytes};
use plaitfs_fabric::{Address, Error, Fabric, Options, PeerId, RailStats};

use crate::network::RankCard;

const FABRIC: &str = "fabric";
const PEERS: &str = "peers";
/// As long as the fabric itself gives a new connection.
const PING_TIME: Duration = Duration::from_secs(5);
/// Each takes a connection on each rail. The doctor says so if there are more.
const MAX_PINGED: usize = 1024;
const MAX_NAMED: usize = 8;

struct Rail {
    name: String,
    /// The settings that open this rail alone.
    alone: Settings,
    /// Peers need not have its provider.
    is_preferred: bool,
}

struct Peer {
    id: PeerId,
    name: String,
    address: Address,
}

pub fn report(mount: &cli::Mount) -> Result<()> {
    print(to_json(&examine(&subject(mount)?))?)
}

fn open(settings: Settings, key: [u8; 32]) -> Result<Fabric, Error> {
    let (id, Settings { provider, rails, ports }) =
        (PeerId(u128::from_le_bytes(random_bytes())), settings);
    Fabric::open(Options { id, key, provider, rails, ports })
}

fn examine(config: &Config) -> Vec<Finding> {
    let stats = match open(config.fabric.clone(), random_bytes()) {
        Ok(fabric) => fabric.stats(),
        Err(error) => {
            let fix = "try another fabric.provider or fabric.rails; FI_LOG_LEVEL=warn shows more";
            return vec![Finding::refusal(FABRIC, error, fix)];
        }
    };
    let rail = |rail: RailStats| Rail {
        is_preferred: rail.provider != stats.provider,
        alone: Settings {
            provider: rail.provider,
            rails: vec![rail_entry(&rail.name, &rail.address)],
            ports: config.fabric.ports.clone(),
        },
        name: rail.name,
    };
    let rails: Vec<_> = stats.rails.into_iter().map(rail).collect();
    let mut findings = vec![Finding::ok(FABRIC, format!("the provider is {}", stats.provider))];
    let fix = "to do without the faster provider, name only the other in fabric.provider";
    findings.extend(stats.fallback.map(|reason| Finding::warn(FABRIC, reason, fix)));
    findings.extend(rails.iter().map(|rail| match rail.is_preferred {
        true => Finding::ok("rail", format!("{rail} is preferred")),
        false => Finding::ok("rail", format!("{rail} can use: {}", rail.providers())),
    }));
    if config.fabric.rails.is_empty() && rails.iter().all(Rail::is_loopback) {
        findings.push(Finding::warn(
            FABRIC,
            "the only rail is loopback, which reaches no other node",
            "bring up a network interface, and give it an IP address",
        ));
    }
    // A backing that is new has no peers, and one that is broken has been reported already.
    if let Some(Ok(backing)) = config.backing.as_deref().map(Backing::open) {
        let pinged = ping_all(&backing, &rails);
        let fix = "give every rank the same [fabric] settings";
        findings.extend(pinged.unwrap_or_else(|error| vec![Finding::refusal(PEERS, error, fix)]));
    }
    findings
}

impl Rail {
    fn is_loopback(&self) -> bool {
        self.alone.rails[0].parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// The fabric lists the providers that would serve a rail when it refuses one that does not.
    fn providers(&self) -> String {
        match open(Settings { provider: "none".into(), ..self.alone.clone() }, [0; 32]) {
            Err(Error::UnusableProvider { known, .. }) => known,
            _ => self.alone.provider.clone(),
        }
    }

    /// Gives the peers that this rail should reach, and those of them that answered.
    ///
    /// The rail has a fabric to itself, which would otherwise choose among the rails for each peer.
    fn ping(&self, key: [u8; 32], peers: &[Peer]) -> Result<[HashSet<PeerId>; 2]> {
        let fabric = open(self.alone.clone(), key).map_err(invalid)?;
        let (mut asked, mut answered) = (HashSet::new(), HashSet::new());
        for peer in peers {
            match fabric.insert(peer.id, peer.address.clone()) {
                Ok(()) => asked.insert(peer.id),
                Err(Error::NoCommonRail { .. }) => continue,
                Err(Error::OtherProvider { .. }) if self.is_preferred => continue,
                Err(error) => return Err(invalid(format!("on {}, {error}", peer.name))),
            };
            // The greetings that precede a message are the ping. They go on when it is withdrawn, so the
            // peer's protocol never takes the doctor for a rank.
            fabric.send(peer.id, &()).cancel();
        }
        let started = Instant::now();
        while answered.len() < asked.len() && started.elapsed() < PING_TIME {
            std::thread::sleep(Duration::from_millis(10));
            let up = fabric.stats().peers.into_iter().filter(|peer| peer.rails_up.contains(&true));
            answered.extend(up.map(|peer| peer.id));
        }
        Ok([asked, answered])
    }
}

impl std::fmt::Display for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.name, self.alone.rails[0])?;
        if self.is_preferred { write!(f, " by {}", self.alone.provider) } else { Ok(()) }
    }
}

fn live_peers(backing: &Backing) -> Result<Vec<Peer>> {
    let mut peers = Vec::new();
    for entry in survey::examine_all(backing)?.iter().filter(|entry| entry.state == Health::Live) {
        if let Some((RankCard { address: Some(address), .. }, _)) =
            survey::card(backing, entry.rank)?
        {
            let name = format!("{} (rank {:.8})", entry.host, entry.rank);
            peers.push(Peer { id: PeerId(entry.rank.0), name, address });
        }
    }
    Ok(peers)
}

fn ping_all(backing: &Backing, rails: &[Rail]) -> Result<Vec<Finding>> {
    let all = live_peers(backing)?;
    // An idle backing may have lost its key to a purge.
    let key = if all.is_empty() { random_bytes() } else { backing.key()? };
    let peers = &all[..all.len().min(MAX_PINGED)];
    let limit = if all.len() > MAX_PINGED {
        format!(", of which {MAX_PINGED} are pinged")
    } else {
        "".into()
    };
    let mut findings = vec![Finding::ok(PEERS, format!("live ranks: {}{limit}", all.len()))];
    let outcomes = std::thread::scope(|scope| {
        let pings: Vec<_> =
            rails.iter().map(|rail| scope.spawn(move || rail.ping(key, peers))).collect();
        let outcomes = pings.into_iter().map(|ping| ping.join().expect("a panic ends the process"));
        outcomes.collect::<Result<Vec<_>>>()
    })?;

    let names = |chosen: &dyn Fn(&PeerId) -> bool| {
        let names: Vec<_> = peers.iter().filter(|p| chosen(&p.id)).map(|p| &p.name[..]).collect();
        match names.len() {
            0 => None,
            1..=MAX_NAMED => Some(names.join(", ")),
            count => {
                Some(format!("{} and {} more", names[..MAX_NAMED].join(", "), count - MAX_NAMED))
            }
        }
    };
    let reached = |peer: &PeerId| outcomes.iter().any(|[_, answered]| answered.contains(peer));
    for (rail, [asked, answered]) in
        rails.iter().zip(&outcomes).filter(|(_, [asked, _])| !asked.is_empty())
    {
        let score = format!("{} of {} answer on {rail}", answered.len(), asked.len());
        findings.push(match names(&|peer| asked.contains(peer) && !answered.contains(peer)) {
            None => Finding::ok(PEERS, score),
            Some(silent) => Finding::warn(
                PEERS,
                format!("{score}, and not {silent}"),
                "check that network and its firewall, or leave it out of fabric.rails",
            ),
        });
    }
    findings.extend(names(&|peer| !reached(peer)).map(|unreached| {
        Finding::fail(
            PEERS,
            format!("no rail reaches {unreached}"),
            "unless it is suspended, name a network that the nodes share in fabric.rails, and open the \
            ports of fabric.ports between them, or all if that is not set",
        )
    }));
    Ok(findings)
}
