//! What a seed decides before the run starts: the cluster, the workload, and which faults there are.

use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use plaitfs_config::{Config, Environment, FileRules, Flags};
use plaitfs_engine::journal::Geometry;
use plaitfs_engine::protocol::{Settings, Tree};

use crate::client::Cache;
use crate::world::{MICRO, MILLI, SECOND, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Climate {
    /// No fault: no call may fail, and no record may be late.
    Calm,
    /// One rank is killed, suspended or sick, and the others must hardly notice.
    OneLoss,
    Stormy,
}

/// The chance of each fault, each time that it could happen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub lose: f64,
    pub double: f64,
    pub slow_message: f64,
    pub slow_op: f64,
    pub fail_op: f64,
    pub suspend: f64,
    pub kill: f64,
    /// A node's view of the backing goes wrong for a while.
    pub sicken: f64,
    /// The backing's server crashes.
    pub crash: f64,
    /// Of the kills.
    pub wipe: f64,
    /// These three are for each turn of the weather.
    pub partition: f64,
    pub fill: f64,
    pub kill_all: f64,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub climate: Climate,
    pub rates: Rates,
    pub nodes: usize,
    pub files: usize,
    pub settings: Settings,
    pub geometry: Geometry,
    pub net_latency: Time,
    pub disk_latency: Time,
    /// How long the faults last, and the longest that a user thinks between calls.
    pub duration: Time,
    pub think: Time,
    /// The chances that a user's next job is an edit, an unlink or a rename, that the kernel splits a
    /// write, and that a rank is unmounted.
    pub edit: f64,
    pub unlink: f64,
    pub rename: f64,
    pub split: f64,
    pub unmount: f64,
    /// The chance that a record lasts until a close.
    pub long: f64,
    /// Whether there are ordered rounds and takes too.
    pub sharing: bool,
    /// Whether the backing takes a builder's bytes from its stage log.
    pub copies: bool,
    pub through: Option<Cache>,
    /// A [kind](crate::syncs::kind) of sync that the backing leaves out.
    pub skipped_sync: Option<String>,
    pub trace: bool,
}

/// Most runs lack most kinds of trouble, so that one kind does not hide what another would show.
fn sometimes(rng: &mut Rng, limit: f64) -> f64 {
    if rng.u8(0..5) < 2 { limit * rng.f64() } else { 0.0 }
}

/// The rule `write_once`, for every file.
pub fn write_once() -> FileRules {
    static RULES: LazyLock<FileRules> = LazyLock::new(|| {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/simulation/write-once.toml");
        let flags = Flags { config: Some(path.into()), ..Flags::default() };
        let bare = Environment { variables: Default::default(), system_dir: Default::default() };
        Config::load_in(&flags, &bare).unwrap().files
    });
    RULES.clone()
}

impl Scenario {
    pub fn calm(&mut self) {
        (self.climate, self.rates) = (Climate::Calm, Rates::default());
    }

    pub fn draw(rng: &mut Rng) -> Self {
        let climate = match rng.u8(0..8) {
            0 => Climate::Calm,
            1 | 2 => Climate::OneLoss,
            _ => Climate::Stormy,
        };
        let rates = match climate {
            Climate::Calm => Rates::default(),
            Climate::OneLoss => match rng.u8(0..4) {
                0 => Rates { kill: 0.003, ..Rates::default() },
                1 => Rates { suspend: 0.003, ..Rates::default() },
                _ => Rates { sicken: 0.02, ..Rates::default() },
            },
            Climate::Stormy => Rates {
                lose: sometimes(rng, 0.2),
                double: sometimes(rng, 0.2),
                slow_message: sometimes(rng, 0.1),
                slow_op: sometimes(rng, 0.02),
                fail_op: sometimes(rng, 0.1),
                suspend: sometimes(rng, 0.006),
                kill: sometimes(rng, 0.006),
                sicken: sometimes(rng, 0.02),
                crash: sometimes(rng, 0.004),
                wipe: sometimes(rng, 1.0),
                partition: sometimes(rng, 0.8),
                fill: sometimes(rng, 0.3),
                kill_all: sometimes(rng, 0.1),
            },
        };
        // Half of the runs relay, with a tree so narrow that a few ranks make it deep.
        let (nodes, tree) = match rng.bool() {
            true => {
                (rng.usize(3..=6), Tree { threshold: rng.usize(0..3), fanout: rng.usize(1..=2) })
            }
            false => (rng.usize(2..=4), Tree::default()),
        };
        let stripe = 32 << rng.u32(0..4);
        let settings = Settings {
            interval: Duration::from_millis(rng.u64(10..200)),
            stripe,
            builders: rng.usize(1..=4),
            deadline: Duration::from_secs(2),
            linger: Duration::from_millis(rng.u64(200..5000)),
            epoch_bytes: stripe * rng.u64(2..12),
            epoch_records: rng.u64(3..40),
            block: rng.u64(40..400),
            large: rng.u64(1..100),
            rules: if rng.u8(0..3) == 0 { write_once() } else { FileRules::default() },
            tree,
        };
        let duration = rng.i64(2 * SECOND..12 * SECOND);
        let mut scenario = Self {
            climate,
            rates,
            nodes,
            files: rng.usize(1..=2),
            settings,
            geometry: Geometry {
                segment_len: 1024 << rng.u32(0..2),
                max_segments: rng.usize(3..7),
            },
            net_latency: rng.i64(20 * MICRO..400 * MICRO),
            disk_latency: rng.i64(100 * MICRO..6 * MILLI),
            duration,
            think: duration / rng.i64(1..4),
            edit: sometimes(rng, 0.4) + sometimes(rng, 0.2),
            unlink: sometimes(rng, 0.1),
            rename: sometimes(rng, 0.2),
            split: sometimes(rng, 0.3),
            unmount: sometimes(rng, 0.3),
            long: 0.0,
            sharing: rng.u8(0..3) == 0,
            copies: rng.bool(),
            through: None,
            skipped_sync: None,
            trace: false,
        };
        // An edit or an unmount would end such a record early, at a point that its writer does not learn.
        if scenario.edit + scenario.unlink + scenario.unmount == 0.0 && !scenario.sharing {
            scenario.long = 0.2 * rng.f64();
        }
        scenario
    }
}
