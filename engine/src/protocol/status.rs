//! What a rank can say about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Core;
use crate::{Error, RankId, Stamp};

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub counters: Counters,
    pub peers: Vec<PeerStatus>,
    pub last_error: Option<Error>,
}

/// Totals since the rank started. Times add up work that ran side by side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// Epochs that this rank decided.
    pub epochs: u64,
    /// Bytes that it collected from journals as an aggregator, its own journal included.
    pub exchanged_bytes: u64,
    pub exchange_ns: u64,
    /// Bytes that it wrote to its stage log.
    pub staged_bytes: u64,
    pub stage_ns: u64,
    /// Bytes that it wrote to main files.
    pub aggregated_bytes: u64,
    pub write_ns: u64,
    /// Bytes that it put in `lost+found`.
    pub lost_bytes: u64,
    /// How long its records last waited to be merged. Not a total.
    pub merge_delay_ns: u64,
    /// Bytes of collective reads that it read from the backing, and that it got from other ranks.
    pub stripe_read_bytes: u64,
    pub stripe_received_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerStatus {
    pub rank: RankId,
    pub reachable: bool,
    /// How far the conversion of its stamps, or of any that it relays, may be out, if that was measured.
    pub clock_error: Option<Duration>,
}

impl Core {
    /// Updates the counters, given the nanoseconds that have passed since `started`.
    pub(super) fn count(&self, started: Stamp, update: impl FnOnce(&mut Counters, u64)) {
        update(&mut self.status.borrow_mut().counters, self.now().since(started).as_nanos() as u64);
    }

    /// Logs an error, unless it only repeats the last one.
    pub(super) fn report(&self, error: &Error) {
        if self.status.borrow_mut().last_error.replace(error.clone()).as_ref() != Some(error) {
            tracing::warn!("{error}");
        }
    }
}
