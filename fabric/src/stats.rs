use serde::{Deserialize, Serialize};

use crate::PeerId;

/// The fabric's state and counters at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// The one that every rank needs. Some rails may have a faster one.
    pub provider: String,
    /// Why a faster provider is not used, though this node has it or the settings name it.
    pub fallback: Option<String>,
    pub rails: Vec<RailStats>,
    /// The peers with which there was traffic in the last minutes.
    pub peers: Vec<PeerStats>,
    /// Packets dropped as forged, malformed, misaddressed or replayed.
    pub refused: u64,
}

/// One local rail. Byte counts are of message contents, without headers or heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailStats {
    pub name: String,
    pub provider: String,
    pub address: String,
    /// False when no peer answers on this rail, though one of them answers on another.
    pub healthy: bool,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The part of `sent_bytes` that had been sent before, on any rail.
    pub resent_bytes: u64,
}

/// One peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStats {
    pub id: PeerId,
    /// For each local rail, whether the peer answered on it when last asked.
    pub rails_up: Vec<bool>,
}
