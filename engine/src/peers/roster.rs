//! What is known of each other rank.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::clock::Estimate;
use crate::report::PeerStatus;
use crate::{RankId, Stamp};

/// Past this many peers, those not heard from for an hour are forgotten.
const MAX_PEERS: usize = 1 << 16;
/// How long the error of a relayed clock stands for those that follow, and how long it is shown.
const RELAYED_ERROR_KEPT: Duration = Duration::from_secs(10);
const RELAYED_ERROR_SHOWN: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Roster(BTreeMap<RankId, Peer>);

#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// Counts the messages that show that ours reach it.
    pub responses: u64,
    pub heard: Stamp,
    /// It stayed silent, and is not waited for again until it is heard from.
    pub suspected: bool,
    /// Another rank has gone on without it, and this one has not heard from it since.
    pub doubted: bool,
    /// Its card is gone: it is dead, and has nothing left to merge.
    pub departed: bool,
    /// Its view of the backing has hung or failed, so it gets no work that others can do until then.
    pub sick_until: Option<Stamp>,
    /// How much of the time up to then it has been stalled, with older stalls counting for less.
    stalled: (Duration, Stamp),
    pub probing: bool,
    pub probe_gap: Duration,
    pub clock: Option<Estimate>,
    pub calibrated: Option<Stamp>,
    /// The worst recent error of the clocks that were reached through it, and when that was.
    relayed_error: Option<(Duration, Stamp)>,
}

impl Peer {
    /// It is stalled at a poll, which comes every `gap`. Gives for how long it has lately been so.
    pub fn note_stall(&mut self, gap: Duration, now: Stamp) -> Duration {
        let (sum, passed) = (self.stalled.0, now.since(self.stalled.1));
        self.stalled = (sum.saturating_sub(passed / 3) + passed.min(gap), now);
        self.stalled.0
    }

    pub fn note_relayed_error(&mut self, error: Duration, now: Stamp) {
        let stands =
            |(worst, at): &(_, Stamp)| *worst > error && now.since(*at) < RELAYED_ERROR_KEPT;
        self.relayed_error = self.relayed_error.filter(stands).or(Some((error, now)));
    }
}

impl Roster {
    pub fn get(&self, rank: RankId) -> Peer {
        self.0.get(&rank).copied().unwrap_or_default()
    }

    pub fn entry(&mut self, rank: RankId) -> &mut Peer {
        self.0.entry(rank).or_default()
    }

    pub fn heard(&mut self, rank: RankId, now: Stamp) {
        if self.0.len() >= MAX_PEERS && !self.0.contains_key(&rank) {
            self.0.retain(|_, peer| now.since(peer.heard) < Duration::from_secs(3600));
        }
        let peer = self.entry(rank);
        if std::mem::take(&mut peer.suspected) {
            tracing::info!("rank {rank:?} is within reach again");
        }
        (peer.heard, peer.probe_gap) = (now, Duration::ZERO);
        (peer.departed, peer.doubted) = (false, false);
    }

    /// Clock errors are as of the last event, at `last`.
    pub fn status(&self, me: RankId, last: Stamp, now: Stamp) -> Vec<PeerStatus> {
        let status = |(rank, peer): (&RankId, &Peer)| {
            let relayed =
                peer.relayed_error.filter(|(_, at)| last.since(*at) < RELAYED_ERROR_SHOWN);
            let direct = peer.clock.map(|clock| clock.aged(last).error());
            PeerStatus {
                rank: *rank,
                reachable: !peer.suspected,
                sick: peer.sick_until > Some(now),
                clock_error: direct.max(relayed.map(|(error, _)| error)),
            }
        };
        self.0.iter().filter(|(rank, peer)| !peer.departed && **rank != me).map(status).collect()
    }
}
