//! What exact sizes cost the programs that ask for them.

use std::fs;
use std::time::Duration;

use plaitfs_tests::{Cluster, Run};

use crate::measure::{Effort, median, ranks};
use crate::table::Table;

const LAZY: &str = "files = [{ match = 'lazy/*', size = 'lazy' }]";

/// Takes a job and a count, and prints the seconds that each step took.
const JOBS: &str = r#"
import logging.handlers, os, subprocess, sys, time
def bare():
    file = os.open("0.log", os.O_WRONLY | os.O_APPEND)
    os.write(file, b"line\n")
    os.close(file)
def python():
    with open("0.log", "a") as file: file.write("line\n")
def rotating(): log.emit(logging.makeLogRecord({"msg": "line"}))
def listing(): subprocess.run(["ls", "-l"], stdout=subprocess.DEVNULL, check=True)
log = logging.handlers.RotatingFileHandler("0.log", maxBytes=1 << 40, backupCount=1)
step, count, start = globals()[sys.argv[1]], int(sys.argv[2]), time.monotonic()
for _ in range(count): step()
print((time.monotonic() - start) / count)
"#;

/// Each job's name, function and steps.
type Job = (&'static str, &'static str, usize);

const BARE: Job = ("open, append, close", "bare", 1000);
const PYTHON: Job = ("the same with Python's `open(\"a\")`", "python", 300);
const ROTATING: Job = ("a record of `RotatingFileHandler`", "rotating", 300);
const LISTING: Job = ("`ls -l` of them all", "listing", 1);

/// The second rank keeps `files` files open for appending, while the first does the jobs.
fn rows(
    effort: Effort,
    cluster: &Cluster,
    (setting, files): (&str, usize),
    jobs: &[Job],
) -> Vec<String> {
    let sides = ["lazy", "exact"];
    let mut open = Vec::new();
    for side in sides {
        fs::create_dir(cluster[0].path(side)).unwrap();
        open.extend(
            (0..files).map(|number| cluster[1].open_append(format!("{side}/{number}.log"))),
        );
    }
    let row = |(name, job, steps): &Job| {
        let times = effort.interleave(&sides, |side| {
            let script = format!("cd {side}; python3 -c \"$JOBS\" {job} {}", effort.size(*steps));
            let seconds = cluster[0].bash(&script).env("JOBS", JOBS).succeeds();
            Duration::from_secs_f64(seconds.trim().parse().unwrap())
        });
        let [lazy, exact] = [0, 1].map(|side| median(times[side].clone()).as_secs_f64() * 1e6);
        format!("{setting} | {name} | {lazy:.0} | {exact:.0} | {:.2}x", exact / lazy)
    };
    jobs.iter().map(row).collect()
}

pub fn exact_and_lazy(effort: Effort) -> Table {
    let site_wide = format!("allow_other = true\n{LAZY}");
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let settings: [(_, _, &[Job]); 4] = [
        (LAZY, ("this rank alone", 0), &[BARE, PYTHON, ROTATING]),
        (LAZY, ("two ranks", 1), &[BARE, PYTHON, ROTATING]),
        (LAZY, ("1,000 files of another rank", effort.size(1000)), &[LISTING]),
        (&site_wide, ("two ranks, site-wide", 1), &[BARE]),
    ];
    let all = settings.into_iter().flat_map(|(config, setting, jobs)| {
        rows(effort, &ranks(2).config(config).start(), setting, jobs)
    });
    Table::rows(
        "Microseconds for each step, with `size = \"lazy\"` and by default.",
        &["Writers", "Step", "Lazy", "Exact", "Exact / lazy"],
        all,
    )
}
