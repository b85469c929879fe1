//! Profiles: each rank's last report, left in the backing at unmount, and `plait profile`.

use std::fs;
use std::path::{Path, PathBuf};

use plaitfs_engine::backing::{Backing, Op};
use plaitfs_engine::format::layout::{Name, STATE_DIR};
use plaitfs_engine::{Context, Error, Result};

use crate::cli::{invalid, print};
use crate::locate;
use crate::report::RankReport;
use crate::text::{size, time, titled, to_json};

/// A phase is marked when it takes this many times the median rank's time for each byte.
const STRAGGLER: f64 = 2.0;
const PROFILES: &str = "profiles";

fn dir(backing: &Backing) -> PathBuf {
    backing.path().join(STATE_DIR).join(PROFILES)
}

pub fn save(backing: &Backing, report: &RankReport) -> Result<()> {
    let (dir, text) = (Name::top(PROFILES), to_json(report)?);
    // It is usually there already.
    let _ = backing.perform(&Op::MakeDir(dir.clone()));
    backing.perform(&Op::create(dir.join(format_args!("{}.json", report.rank)), 0, text)).map(drop)
}

pub fn compare(path: &Path, json: bool) -> Result<()> {
    let backing = locate::main_file(path)?.backing;
    let (dir, mut reports) = (dir(&backing), Vec::<RankReport>::new());
    let names = backing.list_if_any(&Name::top(PROFILES))?;
    for name in names.iter().filter(|name| !name.starts_with('.')) {
        let file = dir.join(name);
        let text = fs::read(&file).context(|| format!("cannot read {file:?}"))?;
        reports.push(
            serde_json::from_slice(&text)
                .map_err(|error| Error::damaged(format!("{file:?} is damaged: {error}")))?,
        );
    }
    if reports.is_empty() {
        return Err(invalid(format!(
            "there is no profile in {dir:?}; mount with `profile = true`, then unmount"
        )));
    }
    reports.sort_by(|a, b| (a.number, &a.host, a.rank).cmp(&(b.number, &b.host, b.rank)));
    print(if json { to_json(&reports)? } else { side_by_side(&reports) })
}

/// The bytes and nanoseconds of the journal, the exchange, the stage and the write.
fn phases(RankReport { counters, .. }: &RankReport) -> [(u64, u64); 4] {
    let merge = counters.merge;
    [
        (counters.appended_bytes, counters.journal_ns),
        (merge.exchanged_bytes, merge.exchange_ns),
        (merge.staged_bytes, merge.stage_ns),
        (merge.aggregated_bytes, merge.write_ns),
    ]
}

fn side_by_side(reports: &[RankReport]) -> String {
    let cost = |(bytes, ns): (u64, u64)| (bytes > 0).then(|| ns as f64 / bytes as f64);
    let medians: [Option<f64>; 4] = std::array::from_fn(|phase| {
        let mut costs: Vec<f64> =
            reports.iter().filter_map(|report| cost(phases(report)[phase])).collect();
        costs.sort_by(f64::total_cmp);
        costs.get(costs.len().saturating_sub(1) / 2).copied()
    });
    let rows = reports.iter().map(|report| {
        let cell = |(phase, median): ((u64, u64), Option<f64>)| {
            let ratio = cost(phase).zip(median).map(|(cost, median)| cost / median);
            let slow = ratio.filter(|it| *it >= STRAGGLER).map(|it| format!(" ({it:.1}x slower)"));
            format!("{} in {}{}", size(phase.0), time(phase.1), slow.unwrap_or_default())
        };
        let rails: Vec<String> = report
            .rails
            .iter()
            .map(|rail| format!("{} {}", rail.name, size(rail.sent_bytes)))
            .collect();
        let rank = report.number.map_or(format!("{:.8}", report.rank), |number| number.to_string());
        [rank, report.host.clone()]
            .into_iter()
            .chain(phases(report).into_iter().zip(medians).map(cell))
            .chain([rails.join(", ")])
            .collect()
    });
    titled(&["RANK", "HOST", "JOURNAL", "EXCHANGE", "STAGE", "WRITE", "SENT"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_straggler_is_marked() {
        let report = |host: &str, write_ns| {
            let mut report = RankReport { host: host.into(), ..RankReport::default() };
            (report.counters.merge.aggregated_bytes, report.counters.merge.write_ns) =
                (1000, write_ns);
            report
        };
        let text = side_by_side(&[report("a", 100), report("slow", 550), report("c", 110)]);
        let marked: Vec<&str> = text.lines().filter(|line| line.contains("slower")).collect();
        assert!(
            matches!(marked[..], [line] if line.contains(" slow ") && line.contains("(5.0x slower)")),
            "{text}"
        );
    }
}
