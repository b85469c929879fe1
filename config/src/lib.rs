//! The settings of a rank: flags over `PLAIT_*` variables over a TOML file over defaults.
//!
//! To add a key, give it a field and a default here, and a row in `keys.rs`. The row supplies its
//! TOML key, its variable, its error messages and its line in `plait config show`.
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

mod error;
mod file;
mod flags;
mod keys;
mod load;
mod paths;
mod rules;
mod units;
mod value;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use error::Error;
pub use flags::Flags;
pub use load::{Source, Sources};
pub use paths::Environment;
pub use rules::{FileRules, Pointer, Records, Rule, Size, shared_rule};
pub use units::{format_size, parse_duration, parse_size};

/// The most rails that a rank may name.
pub const MAX_RAILS: usize = 8;

/// The least that `journal.max_size` may be.
pub const SMALLEST_JOURNAL: u64 = 8 << 20;

/// Every setting, validated.
#[derive(Clone, Debug)]
pub struct Config {
    /// The shared directory.
    pub backing: Option<PathBuf>,
    /// Where this rank shows the backing.
    pub mountpoint: Option<PathBuf>,
    /// Whether other users may use the mount.
    pub allow_other: bool,
    /// Whether to grant locks that other nodes may not see.
    pub local_locks: bool,
    /// One of `error`, `warn`, `info`, `debug` and `trace`.
    pub log_level: String,
    /// Whether to leave a profile in the backing at unmount.
    pub profile: bool,
    pub journal: Journal,
    pub merge: Merge,
    pub fabric: Fabric,
    pub metrics: Metrics,
    pub files: FileRules,
    /// Where each value came from.
    pub sources: Sources,
}

/// The `[journal]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Journal {
    /// `None` leaves the choice to the daemon.
    pub dir: Option<PathBuf>,
    /// In bytes.
    pub max_size: u64,
}

/// The `[metrics]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metrics {
    /// Where to serve Prometheus. `None` serves nothing.
    pub listen: Option<SocketAddr>,
}

/// The `[merge]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Merge {
    /// How often a file with readers or several writers is merged.
    pub interval: Duration,
    /// In bytes; a multiple of 4 KiB.
    pub stripe_size: u64,
    /// The most ranks that write one epoch.
    pub aggregators: usize,
    /// How long a silent rank is waited for.
    pub deadline: Duration,
}

/// The `[fabric]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fabric {
    /// libfabric providers with commas between them, or `auto`.
    pub provider: String,
    /// Interfaces, subnets, addresses or domains. Empty means the node's usable interfaces.
    pub rails: Vec<String>,
    /// Where rails listen. `None` means anywhere.
    pub ports: Option<std::ops::RangeInclusive<u16>>,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            backing: None,
            mountpoint: None,
            allow_other: false,
            local_locks: false,
            log_level: "info".into(),
            profile: false,
            journal: Journal { dir: None, max_size: 1 << 30 },
            merge: Merge {
                interval: Duration::from_millis(100),
                stripe_size: 1 << 20,
                aggregators: 4,
                deadline: Duration::from_secs(2),
            },
            fabric: Fabric { provider: "auto".into(), rails: Vec::new(), ports: None },
            metrics: Metrics::default(),
            files: FileRules::default(),
            sources: Sources::default(),
        }
    }
}
