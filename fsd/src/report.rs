//! What a rank reports of itself. `plait status --json` prints this, so fields are only ever added.

use std::collections::BTreeMap;
use std::path::PathBuf;

use plaitfs_engine::{RankId, protocol};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RankReport {
    pub version: u32,
    pub rank: RankId,
    /// The rank's number under `--mpi`.
    pub number: Option<u32>,
    pub host: String,
    pub pid: u32,
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    pub uptime_ns: u64,
    pub journal: JournalReport,
    /// Appended on this rank, and not yet merged.
    pub backlog_bytes: u64,
    /// The files that this rank appends to, or has just closed.
    pub files: u64,
    pub last_error: Option<String>,
    /// The latest 16 things that programs here did, which their users must know of.
    pub warnings: Vec<String>,
    /// What is wrong with this rank's view of the backing, while something is.
    pub sickness: Option<String>,
    /// How often each has happened. One that has not is left out.
    pub incidents: BTreeMap<String, u64>,
    pub counters: Counters,
    /// The one that every rank needs. Some rails may have a faster one.
    pub provider: String,
    /// Why a faster provider is not used, though this node has it or the settings name it.
    pub fallback: Option<String>,
    pub rails: Vec<RailReport>,
    /// Packets dropped as forged, malformed or replayed.
    pub refused_packets: u64,
    pub peers: Vec<PeerReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JournalReport {
    pub dir: PathBuf,
    pub used_bytes: u64,
    pub max_bytes: u64,
    /// Processes under `plait exec` that append without the kernel now.
    pub lanes: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub appended_records: u64,
    pub appended_bytes: u64,
    /// Those of the appended records and bytes that bypassed the kernel.
    pub bypassed_records: u64,
    pub bypassed_bytes: u64,
    /// Time that appends spent in the daemon, waits for room included.
    pub journal_ns: u64,
    #[serde(flatten)]
    pub merge: protocol::Counters,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RailReport {
    pub name: String,
    pub provider: String,
    pub address: String,
    pub healthy: bool,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub resent_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerReport {
    pub rank: RankId,
    pub host: String,
    pub reachable: bool,
    /// Its view of the backing has lately hung or failed.
    pub sick: bool,
    /// For each of this rank's rails, whether the peer answered on it when last asked.
    pub rails_up: Vec<bool>,
    /// The most by which its records and this rank's can be out of order, once that has been measured.
    pub clock_error_ns: Option<u64>,
}
