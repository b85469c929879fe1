//! Gathers what `plait status` and the metrics show of a running rank.

use std::collections::HashMap;
use std::time::Duration;

use plaitfs::report::{self, Counters, JournalReport, PeerReport, RailReport, RankReport};
use plaitfs_engine::RankId;

use crate::network::{Network, RankCard};
use crate::rank::{Rank, aside};

impl Rank {
    pub async fn report(&self) -> RankReport {
        let (status, usage) = (self.engine.status().await, self.journal.usage());
        let stats = self.network.as_ref().map(Network::stats).unwrap_or_default();
        let strangers: Vec<RankId> = status
            .peers
            .iter()
            .map(|peer| peer.rank)
            .filter(|rank| !self.hosts.borrow().contains_key(rank))
            .collect();
        let backing = self.backing.clone();
        let read = move || {
            Ok(strangers
                .into_iter()
                .filter_map(|rank| backing.read_card(rank).ok())
                .collect::<Vec<RankCard>>())
        };
        // The status must come even when the backing hangs.
        let cards = tokio::time::timeout(Duration::from_secs(2), aside(read))
            .await
            .into_iter()
            .flatten()
            .flatten();
        self.hosts.borrow_mut().extend(cards.map(|card| (card.rank, card.host)));

        let rails_up: HashMap<u128, &Vec<bool>> =
            stats.peers.iter().map(|peer| (peer.id.0, &peer.rails_up)).collect();
        let peers = status.peers.iter().map(|peer| PeerReport {
            rank: peer.rank,
            host: self.hosts.borrow().get(&peer.rank).cloned().unwrap_or_default(),
            reachable: peer.reachable,
            sick: peer.sick,
            rails_up: rails_up.get(&peer.rank.0).map_or(Vec::new(), |up| up.to_vec()),
            clock_error_ns: peer.clock_error.map(|error| error.as_nanos() as u64),
        });
        let rails = stats.rails.iter().map(|rail| RailReport {
            name: rail.name.clone(),
            provider: rail.provider.clone(),
            address: rail.address.clone(),
            healthy: rail.healthy,
            sent_bytes: rail.sent_bytes,
            received_bytes: rail.received_bytes,
            resent_bytes: rail.resent_bytes,
        });
        let refusal = || self.network.as_ref().and_then(Network::refusal);
        RankReport {
            version: report::VERSION,
            rank: self.card.rank,
            number: self.card.number,
            host: self.card.host.clone(),
            pid: self.card.pid,
            backing: self.backing.path().to_owned(),
            mountpoint: self.card.mountpoint.clone().unwrap_or_default(),
            uptime_ns: self.started.elapsed().as_nanos() as u64,
            journal: JournalReport {
                dir: self.card.journal_dir.clone(),
                used_bytes: usage.used_bytes,
                max_bytes: usage.max_bytes,
                lanes: usage.lanes as u64,
            },
            backlog_bytes: usage.backlog_bytes,
            files: usage.streams as u64,
            last_error: status
                .last_error
                .map(|error| error.to_string())
                .or_else(|| self.damage.clone())
                .or_else(refusal),
            warnings: Vec::new(),
            sickness: status.sickness.or_else(|| self.heartbeat_trouble()),
            incidents: status
                .incidents
                .iter()
                .map(|(kind, count)| (kind.name().into(), *count))
                .collect(),
            counters: Counters {
                appended_records: usage.appended_records,
                appended_bytes: usage.appended_bytes,
                bypassed_records: usage.bypassed_records,
                bypassed_bytes: usage.bypassed_bytes,
                journal_ns: 0,
                merge: status.counters,
            },
            provider: stats.provider.clone(),
            fallback: stats.fallback.clone(),
            rails: rails.collect(),
            refused_packets: stats.refused,
            peers: peers.collect(),
        }
    }
}
