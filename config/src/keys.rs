//! The table of keys. Everything that reads or prints a setting goes through its row.

use std::path::PathBuf;
use std::time::Duration;

use crate::value::Value;
use crate::{Config, Flags, MAX_RAILS, SMALLEST_JOURNAL, format_size};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;
const HOUR: Duration = Duration::from_secs(3600);

pub(crate) struct Key {
    /// The dotted TOML name.
    pub name: &'static str,
    /// The key's name on the command line, and its value there.
    pub flag: (&'static str, fn(&Flags) -> Option<Value>),
    /// Whether `~` and `$VARIABLES` are expanded before `set`.
    pub is_path: bool,
    pub set: fn(&mut Config, &Value) -> Result<(), String>,
    /// `None` for a key that is not set.
    pub get: fn(&Config) -> Option<toml::Value>,
}

impl Key {
    /// `merge.stripe_size` is `PLAIT_MERGE_STRIPE_SIZE`.
    pub fn variable(&self) -> String {
        format!("PLAIT_{}", self.name.replace('.', "_").to_uppercase())
    }
}

/// Top-level keys come first and each table's keys are adjacent, as `show` prints them in order.
pub(crate) const KEYS: &[Key] = &[
    Key {
        name: "backing",
        flag: ("BACKING", |f| Value::of(&f.backing)),
        is_path: true,
        set: |c, v| v.path().map(|path| c.backing = Some(path)),
        get: |c| path(&c.backing),
    },
    Key {
        name: "mountpoint",
        flag: ("MOUNTPOINT", |f| Value::of(&f.mountpoint)),
        is_path: true,
        set: |c, v| v.path().map(|path| c.mountpoint = Some(path)),
        get: |c| path(&c.mountpoint),
    },
    Key {
        name: "allow_other",
        flag: ("--allow-other", |f| Value::of(&f.allow_other.then_some("true"))),
        is_path: false,
        set: |c, v| v.switch().map(|on| c.allow_other = on),
        get: |c| Some(c.allow_other.into()),
    },
    Key {
        name: "local_locks",
        flag: ("--local-locks", |f| Value::of(&f.local_locks.then_some("true"))),
        is_path: false,
        set: |c, v| v.switch().map(|on| c.local_locks = on),
        get: |c| Some(c.local_locks.into()),
    },
    Key {
        name: "log_level",
        flag: ("--log-level", |f| Value::of(&f.log_level)),
        is_path: false,
        set: |c, v| {
            let levels = ["error", "warn", "info", "debug", "trace"];
            v.one_of(&levels, |level| level).map(|level| c.log_level = level.into())
        },
        get: |c| Some(c.log_level.as_str().into()),
    },
    Key {
        name: "profile",
        flag: ("--profile", |f| Value::of(&f.profile.then_some("true"))),
        is_path: false,
        set: |c, v| v.switch().map(|on| c.profile = on),
        get: |c| Some(c.profile.into()),
    },
    Key {
        name: "journal.dir",
        flag: ("--journal-dir", |f| Value::of(&f.journal_dir)),
        is_path: true,
        set: |c, v| v.path().map(|path| c.journal.dir = Some(path)),
        get: |c| path(&c.journal.dir),
    },
    Key {
        name: "journal.max_size",
        flag: ("--journal-max-size", |f| Value::of(&f.journal_max_size)),
        is_path: false,
        set: |c, v| v.size(SMALLEST_JOURNAL..=64 * TIB).map(|size| c.journal.max_size = size),
        get: |c| Some(format_size(c.journal.max_size).into()),
    },
    Key {
        name: "merge.interval",
        flag: ("--interval", |f| Value::of(&f.interval)),
        is_path: false,
        set: |c, v| v.duration(Duration::from_millis(1)..=HOUR).map(|t| c.merge.interval = t),
        get: |c| duration(c.merge.interval),
    },
    Key {
        name: "merge.stripe_size",
        flag: ("--stripe-size", |f| Value::of(&f.stripe_size)),
        is_path: false,
        set: |c, v| match v.size(4 * KIB..=64 * MIB)? {
            size if size % (4 * KIB) == 0 => {
                c.merge.stripe_size = size;
                Ok(())
            }
            size => Err(format!("{size} bytes is not a multiple of 4KiB; try 1MiB")),
        },
        get: |c| Some(format_size(c.merge.stripe_size).into()),
    },
    Key {
        name: "merge.aggregators",
        flag: ("--aggregators", |f| Value::of(&f.aggregators)),
        is_path: false,
        set: |c, v| v.count(1..=64).map(|n| c.merge.aggregators = n),
        get: |c| Some((c.merge.aggregators as i64).into()),
    },
    Key {
        name: "merge.deadline",
        flag: ("--deadline", |f| Value::of(&f.deadline)),
        is_path: false,
        set: |c, v| v.duration(Duration::from_millis(10)..=HOUR).map(|t| c.merge.deadline = t),
        get: |c| duration(c.merge.deadline),
    },
    Key {
        name: "fabric.provider",
        flag: ("--provider", |f| Value::of(&f.provider)),
        is_path: false,
        set: |c, v| v.text().map(|name| c.fabric.provider = name.to_lowercase()),
        get: |c| Some(c.fabric.provider.as_str().into()),
    },
    Key {
        name: "fabric.rails",
        flag: ("--rail", |f| (!f.rails.is_empty()).then(|| Value::List(f.rails.clone()))),
        is_path: false,
        set: |c, v| v.names(MAX_RAILS).map(|rails| c.fabric.rails = rails),
        get: |c| Some(c.fabric.rails.clone().into()),
    },
    Key {
        name: "fabric.ports",
        flag: ("--ports", |f| Value::of(&f.ports)),
        is_path: false,
        set: |c, v| v.ports().map(|ports| c.fabric.ports = Some(ports)),
        get: |c| c.fabric.ports.as_ref().map(|it| format!("{}-{}", it.start(), it.end()).into()),
    },
    Key {
        name: "metrics.listen",
        flag: ("--metrics", |f| Value::of(&f.metrics)),
        is_path: false,
        set: |c, v| v.socket().map(|address| c.metrics.listen = Some(address)),
        get: |c| Some(c.metrics.listen?.to_string().into()),
    },
];

/// Prints a path so that reading it back gives the same path.
fn path(path: &Option<PathBuf>) -> Option<toml::Value> {
    Some(path.as_ref()?.to_string_lossy().replace('$', "$$").into())
}

fn duration(duration: Duration) -> Option<toml::Value> {
    Some(humantime::format_duration(duration).to_string().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_in_the_manual_and_the_example() {
        let read = |path| std::fs::read_to_string(path).unwrap();
        let (manual, example) = (read("../docs/configuration.md"), read("../packaging/plait.toml"));
        for key in KEYS {
            let row = format!("| `{}` | `{}` |", key.name, key.variable());
            assert!(manual.contains(&row), "the manual lacks {row}");
            let leaf = key.name.rsplit('.').next().unwrap();
            assert!(example.contains(&format!("{leaf} = ")), "the example lacks {}", key.name);
        }
    }
}
