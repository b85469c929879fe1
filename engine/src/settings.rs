//! How a rank merges. Ranks need not agree on any of it.

use std::time::Duration;

use plaitfs_config::{Config, FileRules};

/// The longest block, and so the most bytes of records in one message.
pub const MAX_BLOCK: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct Settings {
    pub interval: Duration,
    pub stripe: u64,
    /// The most that one epoch has.
    pub builders: usize,
    /// How long a silent rank is waited for.
    pub deadline: Duration,
    /// How long a lone writer's records wait, and how long a rank stays with a file that it has closed.
    pub linger: Duration,
    /// An epoch of few members ends at about either of these.
    pub epoch_bytes: u64,
    pub epoch_records: u64,
    /// At most [`MAX_BLOCK`].
    pub block: u64,
    /// Under `write_once`, a record of this length or more is not staged.
    pub large: u64,
    pub rules: FileRules,
    pub tree: Tree,
}

/// When and how a rank relays its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    /// The most ranks that are called directly, which is quicker. More are a *crowd*.
    pub threshold: usize,
    /// How many ranks each one passes a call on to.
    pub fanout: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self { threshold: 32, fanout: 16 }
    }
}

impl From<&Config> for Settings {
    fn from(Config { merge, files, .. }: &Config) -> Self {
        Self {
            interval: merge.interval,
            stripe: merge.stripe_size,
            builders: merge.aggregators,
            deadline: merge.deadline,
            linger: Duration::from_secs(5),
            epoch_bytes: (merge.stripe_size * merge.aggregators as u64).clamp(32 << 20, 256 << 20),
            epoch_records: 256 << 10,
            block: MAX_BLOCK,
            large: 64 << 10,
            rules: files.clone(),
            tree: Tree::default(),
        }
    }
}
