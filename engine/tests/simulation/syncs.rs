//! Leaves out each kind of sync in turn, and requires that a crash then breaks a promise.
//!
//! The kinds are gathered from the runs themselves, so a new sync is tested as soon as it is written.

use std::collections::BTreeMap;

use plaitfs_engine::backing::Op;
use plaitfs_engine::format::layout::Name;

use crate::run::run;
use crate::scenario::{Climate, Rates, Scenario};
use crate::{DEFAULT_SEEDS, attempt};

/// Seeds from which the kinds are gathered.
const SURVEYED: u64 = 100;

/// What an operation makes durable, with no ids or numbers. None if it syncs nothing.
pub fn kind(op: &Op) -> Option<String> {
    let (what, name) = match op {
        Op::Write { name, extents, .. } if !extents.is_empty() => ("bytes of", name),
        Op::Append { name, .. } => ("appended bytes of", name),
        Op::SetLen { name, .. } => ("length of", name),
        Op::Copy { to, .. } => ("copy in", to),
        Op::SyncDir(name) => ("entries of", name),
        Op::SyncName(name) => ("name of", name),
        _ => return None,
    };
    Some(format!("{what} {}", shape(name)))
}

fn shape(name: &Name) -> String {
    let parts: Vec<&str> = name.as_str().split('/').collect();
    let item = match parts.get(2).and_then(|item| item.split_once('.')) {
        Some(("head", rest)) if rest.ends_with("rest") => "/head at rest",
        Some(("head", rest)) if rest.ends_with("done") => "/finished head",
        Some(("head", _)) => "/unfinished head",
        Some((kind @ ("pin" | "swap" | "old" | "alias"), _)) => &format!("/{kind}"),
        _ => "",
    };
    format!("{}{}{item}", parts[0], if parts.len() > 1 { "/*" } else { "" })
}

/// Many edits, or else spills, under lost ranks, since those lead to the rarest syncs.
fn crashing(scenario: &mut Scenario) {
    scenario.climate = Climate::Stormy;
    scenario.rates = Rates { crash: 0.0005, kill: 0.003, suspend: 0.003, ..Rates::default() };
    (scenario.unlink, scenario.nodes) = (0.0, 3);
    if scenario.long == 0.0 {
        scenario.edit = 0.3;
    }
}

#[test]
fn leaving_out_any_kind_of_sync_is_caught() {
    let mut first_seen = BTreeMap::new();
    for seed in (0..SURVEYED).rev() {
        first_seen.extend(run(seed, crashing).syncs.into_iter().map(|kind| (kind, seed)));
    }
    let is_caught = |kind: &String, first: u64| {
        let skipping = |scenario: &mut Scenario| {
            crashing(scenario);
            scenario.skipped_sync = Some(kind.clone());
        };
        let broken =
            (first..DEFAULT_SEEDS).find_map(|seed| Some((seed, attempt(seed, skipping).err()?)));
        broken
            .inspect(|(seed, promise)| eprintln!("without the {kind}, seed {seed}: {promise:.90}"))
            .is_some()
    };
    assert!(first_seen.len() > 10, "{first_seen:?}");
    first_seen.retain(|kind, first| !is_caught(kind, *first));
    assert!(first_seen.is_empty(), "nothing needs {:?}", first_seen.keys());
}
