//! What `plait status --json` prints. Declared apart from the product's types, so that a change of
//! format fails the tests.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Status {
    pub version: u32,
    pub rank: String,
    pub host: String,
    pub pid: u32,
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    pub journal: Journal,
    pub backlog_bytes: u64,
    pub warnings: Vec<String>,
    pub last_error: Option<String>,
    pub sickness: Option<String>,
    pub incidents: BTreeMap<String, u64>,
    pub counters: Counters,
    pub fallback: Option<String>,
    pub rails: Vec<Rail>,
    pub peers: Vec<Peer>,
}

#[derive(Debug, Deserialize)]
pub struct Journal {
    pub dir: PathBuf,
    pub used_bytes: u64,
    pub max_bytes: u64,
    pub lanes: u64,
}

#[derive(Debug, Deserialize)]
pub struct Counters {
    pub epochs: u64,
    pub appended_records: u64,
    pub appended_bytes: u64,
    pub bypassed_records: u64,
    pub bypassed_bytes: u64,
    pub staged_bytes: u64,
    /// What this rank wrote to main files.
    pub aggregated_bytes: u64,
    pub stripe_read_bytes: u64,
    pub stripe_received_bytes: u64,
}

#[derive(Debug, Deserialize)]
pub struct Rail {
    pub name: String,
    pub provider: String,
    pub address: String,
    pub healthy: bool,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Debug, Deserialize)]
pub struct Peer {
    pub rank: String,
    pub host: String,
    pub reachable: bool,
    pub sick: bool,
    pub clock_error_ns: Option<u64>,
}
