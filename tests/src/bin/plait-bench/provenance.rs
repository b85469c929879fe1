//! `plait log`, `verify` and `export` on a file of 10 million records, beside `cp`.
//!
//! The file and its index are made directly: appending that many records would take minutes.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use plaitfs_engine::backing::Backing;
use plaitfs_engine::format::Writer;
use plaitfs_engine::format::envelope::Enveloped;
use plaitfs_engine::format::index::{Author, BatchBuilder, Entry, Origin};
use plaitfs_engine::format::layout::{Name, STATE_DIR};
use plaitfs_engine::format::listing::{Head, Item, Phase};
use plaitfs_engine::{Epoch, FileId, FileKey, RankId};
use plaitfs_tests::{Run, programs};
use tempfile::TempDir;

use crate::measure::{Effort, Side, median};
use crate::table::{Table, Target};

const RECORDS: usize = 10_000_000;
const RECORD_LEN: usize = 100;
const RANKS: usize = 4;
const EPOCHS_A_SECOND: usize = 10;
const START_SECOND: usize = 1_900_000_000;

/// Returns the main file.
fn synthesise(backing: &Path, epochs: usize, per_epoch: usize) -> PathBuf {
    let path = Backing::create(backing).unwrap().path().join("job.log");
    let mut main = BufWriter::new(File::create(&path).unwrap());
    let key = FileKey(fs::metadata(&path).unwrap().ino());
    let (id, epoch) = (FileId(fastrand::u128(..)), Epoch(epochs as u64));
    let head = Head { id, epoch, rank: RankId(0), at: 0, phase: Phase::Done };
    let index = backing.join(STATE_DIR).join(Name::item(key, Item::Head(head)).as_str());
    fs::create_dir(index.parent().unwrap()).unwrap();
    let mut index = BufWriter::new(File::create(index).unwrap());

    let origin = |rank| Origin { rank: RankId(rank as u128), host: format!("node{rank}") };
    let author = |origin| Author {
        origin,
        writer: Writer { pid: 5000, task: Some(origin), job: None },
        late: false,
    };
    let origins: Vec<_> = (0..RANKS).map(origin).collect();
    let authors: Vec<_> = (0..RANKS as u32).map(author).collect();
    let spacing = 1_000_000_000 / (EPOCHS_A_SECOND * per_epoch);
    for epoch in 0..epochs {
        let first = epoch * per_epoch;
        let mut batch = BatchBuilder::new(Epoch(epoch as u64 + 1), (first * RECORD_LEN) as u64);
        for number in first..first + per_epoch {
            let mut record = [b'.'; RECORD_LEN];
            write!(&mut record[..], "record {number}").unwrap();
            record[RECORD_LEN - 1] = b'\n';
            main.write_all(&record).unwrap();
            let time = (START_SECOND * 1_000_000_000 + number * spacing) as i64;
            batch.push((number % RANKS) as u32, time, RECORD_LEN as u64, crc32fast::hash(&record));
        }
        let entry = Entry::Batch(batch.finish(origins.clone(), authors.clone()));
        index.write_all(&entry.encode()).unwrap();
    }
    [main, index].into_iter().for_each(|file| file.into_inner().unwrap().sync_all().unwrap());
    path
}

/// The time that a command takes, and its output.
fn timed(mut command: Command) -> (Duration, String) {
    let start = Instant::now();
    let output = command.outcome_within(Duration::from_secs(600));
    let time = start.elapsed();
    assert!(output.status.success(), "{output:?}");
    (time, output.stdout)
}

/// In MiB. The figure that `wait4` gives would include the memory of this process.
fn peak_memory(mut command: Command) -> f64 {
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0.0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        if let Some(value) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
            peak = value.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success());
    peak
}

pub fn commands(effort: Effort, per_epoch: usize) -> Table {
    let (dir, cache) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let epochs = effort.size(RECORDS / per_epoch).max(2 * EPOCHS_A_SECOND);
    let (records, file) = (epochs * per_epoch, synthesise(dir.path(), epochs, per_epoch));
    let plait = |words: &[&str]| {
        let mut command = Command::new(programs::plait());
        command.current_dir(dir.path()).env("XDG_CACHE_HOME", cache.path());
        command.arg(words[0]).arg(&file).args(&words[1..]);
        command
    };

    let middle = START_SECOND + epochs / EPOCHS_A_SECOND / 2;
    let [since, until] = [middle, middle + 1].map(|second| format!("@{second}"));
    let log = ["log", "--since", &since, "--until", &until];
    let query = |_| {
        let (time, lines) = timed(plait(&log));
        assert_eq!(lines.lines().count(), per_epoch * EPOCHS_A_SECOND);
        time
    };
    let first_query = query(0).as_secs_f64() * 1000.0;
    let later_query = median((0..effort.rounds).map(query).collect()).as_secs_f64() * 1000.0;

    let out = dir.path().join("out.bp");
    let writing = |command| {
        let (time, _) = timed(command);
        assert!(fs::metadata(&out).unwrap().len() >= (records * RECORD_LEN) as u64);
        fs::remove_file(&out).unwrap();
        time
    };
    let (export, steps) = (["export", "out.bp"], ["export", "out.bp", "--steps"]);
    let mut sides = vec![
        Side::new("cp", Target::None, || {
            let mut cp = Command::new("cp");
            cp.arg("--reflink=never").args([&file, &out]);
            writing(cp)
        }),
        Side::new("verify", Target::None, || {
            let (time, report) = timed(plait(&["verify"]));
            assert!(report.contains(&format!(" {records} sound records")), "{report}");
            time
        }),
        Side::new("export", Target::None, || writing(plait(&export))),
    ];
    // With small epochs, BP3's own headers make that export several times the size of the file.
    let with_steps = per_epoch >= 1000;
    if with_steps {
        sides.push(Side::new("export --steps", Target::None, || writing(plait(&steps))));
    }
    let seconds = effort.medians(&sides);

    let speed = |name, side: usize, target| (name, seconds[0] / seconds[side], "x", target);
    let memory = |name, words: &[&str]| {
        let peak = peak_memory(plait(words));
        let _ = fs::remove_file(&out);
        (name, peak, " MiB", Target::AtMost(128.0))
    };
    let mut figures = vec![
        ("`log` of one second, the first time", first_query, " ms", Target::AtMost(100.0)),
        ("`log` of one second, after that", later_query, " ms", Target::AtMost(100.0)),
        ("`cp`", seconds[0], " s", Target::None),
        speed("speed of `verify` / `cp`", 1, Target::AtLeast(0.5)),
        speed("speed of `export` / `cp`", 2, Target::AtLeast(0.5)),
        memory("memory of `log`", &log),
        memory("memory of `verify`", &["verify"]),
        memory("memory of `export`", &export),
    ];
    if with_steps {
        figures.push(speed("speed of `export --steps` / `cp`", 3, Target::AtLeast(0.5)));
        figures.push(memory("memory of `export --steps`", &steps));
    }
    let job = format!("{records} records of {RECORD_LEN} B in {epochs} epochs, in the page cache.");
    Table::figures(&job, &figures)
}
