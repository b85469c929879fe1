//! What a rank can say about itself.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Kind;
use crate::journal::Journal;
use crate::runtime::{Runtime, Shared};
use crate::{Error, FileKey, RankId, Stamp};

/// Failed work is tried again every 2 s, so a fault that lasts is never older than this.
const FAULT_SHOWN: Duration = Duration::from_secs(5);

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
    /// Bytes that it collected from journals as a builder, its own journal included.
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

#[derive(Clone)]
pub struct Report {
    runtime: Runtime,
    journal: Arc<Journal>,
    /// With the backing's last fault, and when that was.
    state: Shared<(Status, Option<(String, Stamp)>)>,
}

impl Report {
    pub fn new(runtime: Runtime, journal: Arc<Journal>) -> Self {
        Self { runtime, journal, state: Shared::default() }
    }

    /// All but the peers.
    pub fn status(&self, now: Stamp, deadline: Duration) -> Status {
        let ((status, fault), overdue) = (self.state.get(), self.runtime.overdue(now));
        let hang = (overdue > deadline)
            .then(|| format!("the backing has not answered for {} s", overdue.as_secs()));
        let fault = fault.filter(|(_, at)| now.since(*at) < FAULT_SHOWN);
        Status { sickness: hang.or(fault.map(|(message, _)| message)), ..status }
    }

    pub fn with<T>(&self, step: impl FnOnce(&mut Status) -> T) -> T {
        self.state.with(|(status, _)| step(status))
    }

    /// Updates the counters, given the nanoseconds that have passed since `started`.
    pub fn count(&self, started: Stamp, update: impl FnOnce(&mut Counters, u64)) {
        let passed = self.runtime.now().since(started).as_nanos() as u64;
        self.with(|status| update(&mut status.counters, passed));
    }

    pub fn note(&self, incident: Incident, message: impl Display) {
        self.with(|status| *status.incidents.entry(incident).or_default() += 1);
        match incident {
            // A rank that has unmounted is silent too.
            Incident::Suspicion | Incident::Recovery => tracing::info!("{message}"),
            _ => tracing::warn!("{message}"),
        }
    }

    /// Bytes of the file at `path` are durable in `lost+found`, as `name`. Gives the sentence that says so.
    pub fn set_aside(
        &self,
        path: &[u8],
        what_happened: &str,
        name: impl Display,
        len: u64,
    ) -> String {
        let path = String::from_utf8_lossy(path);
        let message = format!("{path:?} {what_happened} before a merge; {len} bytes are in {name}");
        self.note(Incident::SetAside, &message);
        self.with(|status| {
            status.counters.lost_bytes += len;
            status.last_error = Some(Error::damaged(&message));
        });
        message
    }

    /// What to call a file in a log.
    pub fn name_of(&self, key: FileKey) -> String {
        match self.journal.path_of(key) {
            Some(path) => format!("{:?}", String::from_utf8_lossy(&path)),
            None => format!("inode {}", key.0),
        }
    }

    /// Logs an error, unless it only repeats the last one.
    pub fn error(&self, error: &Error) {
        if error.kind() == Kind::Fault {
            self.state.with(|(_, fault)| *fault = Some((error.to_string(), self.runtime.now())));
        }
        if self.with(|status| status.last_error.replace(error.clone())).as_ref() != Some(error) {
            tracing::warn!("{error}");
        }
    }
}
