//! What a rank can say about itself.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Core;
use crate::error::Kind;
use crate::{Error, FileKey, RankId, Stamp};

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub counters: Counters,
    pub peers: Vec<PeerStatus>,
    pub last_error: Option<Error>,
    /// What is wrong with this rank's view of the backing, while something is.
    pub sickness: Option<String>,
    /// How often each has happened since the rank started.
    pub incidents: BTreeMap<Incident, u64>,
}

/// What a rank does only when something has gone wrong. Each is logged, with its file and its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    /// Another rank is silent.
    Suspicion,
    /// Another rank's view of the backing hangs or fails.
    Sickness,
    /// A file is taken from an owner that cannot serve it.
    Takeover,
    /// An epoch that other ranks left unfinished is written again.
    Rewrite,
    /// A dead rank's stream joins its file again.
    Recovery,
    /// Bytes go to `lost+found`.
    SetAside,
    /// A file moves to a fresh inode.
    Move,
}

impl Incident {
    pub const ALL: [Self; 7] = [
        Self::Suspicion,
        Self::Sickness,
        Self::Takeover,
        Self::Rewrite,
        Self::Recovery,
        Self::SetAside,
        Self::Move,
    ];

    /// As `plait status` shows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Suspicion => "suspicion",
            Self::Sickness => "sickness",
            Self::Takeover => "takeover",
            Self::Rewrite => "rewrite",
            Self::Recovery => "recovery",
            Self::SetAside => "set_aside",
            Self::Move => "move",
        }
    }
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
    /// Its view of the backing has lately hung or failed.
    pub sick: bool,
    /// How far the conversion of its stamps, or of any that it relays, may be out, if that was measured.
    pub clock_error: Option<Duration>,
}

impl Core {
    /// Updates the counters, given the nanoseconds that have passed since `started`.
    pub(super) fn count(&self, started: Stamp, update: impl FnOnce(&mut Counters, u64)) {
        update(&mut self.status.borrow_mut().counters, self.now().since(started).as_nanos() as u64);
    }

    pub(super) fn note(&self, incident: Incident, message: fmt::Arguments<'_>) {
        *self.status.borrow_mut().incidents.entry(incident).or_default() += 1;
        match incident {
            // A rank that has unmounted is silent too.
            Incident::Suspicion | Incident::Recovery => tracing::info!("{message}"),
            _ => tracing::warn!("{message}"),
        }
    }

    /// What to call a file in a log.
    pub(super) fn name_of(&self, key: FileKey) -> String {
        match self.members_of(key).last() {
            Some(member) => format!("{:?}", String::from_utf8_lossy(&member.info.path)),
            None => format!("inode {}", key.0),
        }
    }

    /// Logs an error, unless it only repeats the last one.
    pub(super) fn report(&self, error: &Error) {
        if error.kind() == Kind::Fault {
            self.note_fault(error);
        }
        if self.status.borrow_mut().last_error.replace(error.clone()).as_ref() != Some(error) {
            tracing::warn!("{error}");
        }
    }
}
