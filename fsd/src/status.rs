//! `plait status`, for people and as JSON.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use plaitfs_engine::Result;

use crate::cli::print;
use crate::control;
use crate::knock;
use crate::locate;
use crate::report::{Counters, RankReport};
use crate::survey::{self, Health, RankEntry, Survey};
use crate::text::{size, table, time, titled, to_json};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub fn show(path: &Path, json: bool, watch: bool) -> Result<()> {
    loop {
        let text = match locate::mount_info(path)? {
            Some(info) => {
                let report = control::status(&info)?;
                if json { to_json(&report)? } else { describe_rank(&report) }
            }
            None => {
                let backing = locate::backing_of(path)?.backing;
                let mut survey = survey::survey(&backing)?;
                knock::mark_the_silent(&backing, &mut survey.ranks);
                if json { to_json(&survey)? } else { describe_backing(&survey) }
            }
        };
        let redraws = watch && !json && std::io::stdout().is_terminal();
        print(format_args!("{}{text}", if redraws { CLEAR_SCREEN } else { "" }))?;
        if !watch {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn describe_rank(report: &RankReport) -> String {
    let RankReport { journal, counters, .. } = report;
    let Counters { appended_records: writes, bypassed_records: bypassed, merge, .. } = counters;
    let (used, room) = (size(journal.used_bytes), size(journal.max_bytes));
    let (appended, written) = (size(counters.appended_bytes), size(merge.aggregated_bytes));
    let share = (bypassed * 100).checked_div(*writes).unwrap_or(0);
    let sick = report.sickness.as_ref().map(|symptom| format!("SICK: {symptom}"));
    let incidents: Vec<_> =
        report.incidents.iter().map(|(kind, count)| format!("{kind} {count}")).collect();
    let facts = [
        ("rank", format!("{} on {}, process {}", report.rank, report.host, report.pid)),
        ("mount", format!("{} at {}", report.backing.display(), report.mountpoint.display())),
        ("journal", format!("{used} of {room} in {}", journal.dir.display())),
        ("appended", format!("{appended} in {writes} writes")),
        (
            "bypassed",
            format!(
                "{} in {bypassed} writes, {share}% of the writes",
                size(counters.bypassed_bytes)
            ),
        ),
        ("backlog", format!("{} in {} files", size(report.backlog_bytes), report.files)),
        ("merge delay", time(merge.merge_delay_ns)),
        ("aggregated", format!("{written}; {} epochs decided", merge.epochs)),
        ("backing", sick.unwrap_or_else(|| "sound".into())),
        ("incidents", if incidents.is_empty() { "none".into() } else { incidents.join(", ") }),
        ("last error", report.last_error.clone().unwrap_or_else(|| "none".into())),
    ];
    let warnings = report.warnings.iter().map(|warning| ("WARNING", warning.clone()));
    let fallback = report.fallback.iter().map(|reason| ("fallback", reason.clone()));
    let facts = facts.into_iter().chain(fallback).chain(warnings);
    let mut text = table(facts.map(|(name, value)| vec![name.to_owned(), value])) + "\n";
    let rails = report.rails.iter().map(|rail| {
        let health = if rail.healthy { "up" } else { "DOWN" };
        let (sent, received) = (size(rail.sent_bytes), size(rail.received_bytes));
        vec![
            rail.name.clone(),
            rail.provider.clone(),
            rail.address.clone(),
            health.into(),
            sent,
            received,
        ]
    });
    text += &titled(&["RAIL", "PROVIDER", "ADDRESS", "HEALTH", "SENT", "RECEIVED"], rails);
    let peers = report.peers.iter().map(|peer| {
        let health = match (peer.reachable, peer.sick) {
            (false, _) => "SILENT",
            (true, true) => "SICK",
            (true, false) => "reachable",
        };
        let rails =
            format!("{}/{}", peer.rails_up.iter().filter(|up| **up).count(), report.rails.len());
        let error = peer.clock_error_ns.map_or("-".into(), time);
        vec![format!("{:.8}", peer.rank), peer.host.clone(), health.into(), rails, error]
    });
    if !report.peers.is_empty() {
        text += "\n";
        text += &titled(&["PEER", "HOST", "HEALTH", "RAILS", "CLOCK ERROR"], peers);
    }
    text
}

fn describe_backing(survey: &Survey) -> String {
    let ranks = survey.ranks.iter().map(|rank| {
        let silence = humantime::format_duration(Duration::from_secs(rank.silent_seconds));
        let state = match rank.state {
            Health::Live => "live".into(),
            Health::Silent => format!("silent for {silence}"),
            Health::Dead => "dead".into(),
            Health::Wiped => "dead, journal wiped".into(),
        };
        let journal = rank.journal_dir.display().to_string();
        vec![rank.host.clone(), rank.rank.to_string(), state, journal]
    });
    let mut text = match survey.ranks.len() {
        0 => "No rank has the backing mounted, and no journal waits to be merged.\n".to_owned(),
        _ => titled(&["HOST", "RANK", "STATE", "JOURNAL"], ranks),
    };
    let in_doubt = |rank: &&RankEntry| matches!(rank.state, Health::Dead | Health::Silent);
    let hosts: BTreeSet<_> = survey.ranks.iter().filter(in_doubt).map(|rank| &rank.host).collect();
    let backing = quoted(&survey.backing.to_string_lossy());
    if !hosts.is_empty() {
        text += "\nUnless their jobs are only suspended, merge those journals:\n";
    }
    for host in hosts {
        text += &format!("  on {}: plait recover {backing}\n", host.escape_debug());
    }
    if survey.ranks.iter().any(|rank| rank.state != Health::Live) {
        text += &format!("If a journal is gone for good: plait gc {backing} --forget RANK\n");
    }
    if !survey.purged.is_empty() {
        let names = survey.purged.join(", ");
        text +=
            &format!("\nA purge has taken {names} from .plait; the next mount makes them again.\n");
    }
    if survey.lost_and_found.is_empty() {
        return text + "\nlost+found is empty.\n";
    }
    let lost = survey
        .lost_and_found
        .iter()
        .map(|file| vec![size(file.bytes), file.path.display().to_string()]);
    text + "\n" + &titled(&["SIZE", "IN LOST+FOUND"], lost)
}

/// As one word for a shell, with nothing in it that a terminal obeys.
fn quoted(word: &str) -> String {
    if word.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter)) {
        return word.into();
    }
    format!("$'{}'", word.as_bytes().escape_ascii())
}

#[test]
fn a_path_in_advice_is_one_word_to_a_shell() {
    assert_eq!(quoted("/scratch/run-4.2"), "/scratch/run-4.2");
    assert_eq!(quoted("/a b/it's;$x\n\x1b"), r"$'/a b/it\'s;$x\n\x1b'");
}
