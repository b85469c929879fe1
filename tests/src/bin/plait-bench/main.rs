//! Measures plaitfs beside its peers, and prints Markdown tables.
//!
//! To add a case, write a function that makes a table and list it in `CASES`. Name it in a block
//! of `docs/internals/benchmarks.md` too.

mod appends;
mod bulk;
mod collective;
mod delays;
mod footprint;
mod growth;
mod job;
mod large_file;
mod lines;
mod measure;
mod memory;
mod mpi;
mod mpi_io;
mod null_fs;
mod page;
mod plot;
mod provenance;
mod rails;
mod sharing;
mod sizes;
mod table;
mod working_dir;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use clap::Parser;

use measure::Effort;
use table::Table;

type Case = (&'static str, fn(Effort) -> Table);

/// Cases, by the script that they run inside, if any, and its options.
const CASES: &[(&[&str], &[Case])] = &[
    (
        &["with-gluster.sh", "--strict"],
        &[
            ("append-100B", |effort| appends::rate(effort, "100 B", 100, 1_000_000)),
            ("append-4KiB", |effort| appends::rate(effort, "4 KiB", 4 << 10, 65_536)),
            ("append-1MiB", |effort| appends::rate(effort, "1 MiB", 1 << 20, 256)),
            ("reopen", appends::reopen),
        ],
    ),
    (
        &[],
        &[
            ("stdio", lines::stdio),
            ("write-once", bulk::write_once),
            ("capped-backing", bulk::capped),
            ("working-dir", working_dir::jobs),
            ("many-files", footprint::many_files),
            ("tenfold-records", |effort| growth::tenfold(effort, 100, 500_000)),
            ("tenfold-file", |effort| growth::tenfold(effort, 1 << 20, 128)),
            ("slow-backing", delays::slow_backing),
            ("read-after-append", delays::read_after_append),
            ("index", growth::index),
            ("preloading", delays::preloading),
            ("sizes", sizes::exact_and_lazy),
            ("large-file-write", large_file::write),
            ("large-file-read", large_file::read),
            ("ordered-1MiB", |effort| sharing::ordered(effort, 1 << 20, 48)),
            ("ordered-100B", |effort| sharing::ordered(effort, 100, 200)),
            ("read-shared-batched", |effort| sharing::shared_reads(effort, 4, 100, 100_000)),
            ("read-shared-unbatched", |effort| sharing::shared_reads(effort, 4, 1, 5000)),
            ("read-shared-64", |effort| sharing::shared_reads(effort, 64, 1, 50_000)),
            ("collective-cached", collective::cached),
            ("collective-capped", collective::capped),
            ("mpi-io-shared", |effort| mpi_io::writes(effort, "shared", 100_000, 10.0)),
            ("mpi-io-ordered", |effort| mpi_io::writes(effort, "ordered", 10_000, 1.0)),
            ("shaped-rails", rails::shaped),
            ("idle", footprint::idle),
            ("start-up", footprint::start_up),
            ("provenance-large-epochs", |effort| provenance::commands(effort, 1000)),
            ("provenance-small-epochs", |effort| provenance::commands(effort, 10)),
            ("peers-local", |effort| lines::peers(effort, &lines::LOCAL)),
        ],
    ),
    (&["with-ceph.sh"], &[("peers-ceph", |effort| lines::peers(effort, &lines::CEPH))]),
    (&["with-nfs.sh"], &[("peers-nfs", |effort| lines::peers(effort, &lines::NFS))]),
];

/// Words in the names of the cases that fill much of the page cache.
const BULKY: [&str; 7] =
    ["append-1", "append-4", "ordered-1M", "write-once", "tenfold", "large-file", "provenance"];

/// Measures plaitfs beside its peers, as root. The report is also kept beside this program, in
/// bench.md and bench.svg.
#[derive(Parser)]
struct Arguments {
    /// Run only the cases whose names contain one of these
    filters: Vec<String>,
    /// How many times each side runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Divide the size of every job by this, for a quick look
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    shrink: u16,
    /// Where to draw the append rates [default: bench.svg beside this program]
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Measure nothing, but carry the last report into this page, and its plot beside it
    #[arg(long, value_name = "PAGE")]
    carry: Option<PathBuf>,
    /// Run exactly the named cases, whose rig is there
    #[arg(long, hide = true)]
    inside: bool,
    /// Serve the filesystem that does nothing
    #[arg(long, hide = true, num_args = 2)]
    null_fs: Vec<String>,
    /// Be one of a job's writers
    #[arg(long, hide = true, num_args = 5)]
    writer: Vec<String>,
}

fn main() -> ExitCode {
    match Arguments::parse() {
        Arguments { null_fs, .. } if !null_fs.is_empty() => null_fs::serve(&null_fs),
        Arguments { writer, .. } if !writer.is_empty() => job::be_writer(&writer),
        Arguments { carry: Some(page), .. } => carry(&page),
        arguments if arguments.inside => return run_cases(&arguments),
        arguments => return run_rigs(&arguments),
    }
    ExitCode::SUCCESS
}

fn beside_program(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

fn all_cases() -> impl Iterator<Item = &'static Case> {
    CASES.iter().flat_map(|(_, cases)| *cases)
}

/// Starts this program again inside each rig that a chosen case needs, and gathers the report.
fn run_rigs(Arguments { filters, rounds, shrink, plot, .. }: &Arguments) -> ExitCode {
    let wanted = |name: &&str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let names: Vec<_> = all_cases().map(|case| case.0).collect();
    if !names.iter().any(wanted) {
        eprintln!("plait-bench: no case matches; the cases are {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let plot = plot.clone().unwrap_or_else(|| beside_program("bench.svg"));
    let _ = fs::remove_file(beside_program("bench.svg"));
    let (started, mut report) = (Instant::now(), page::section("run", &describe(*rounds, *shrink)));
    print!("{report}");
    let mut status = ExitCode::SUCCESS;
    for (rig, cases) in CASES {
        let chosen: Vec<_> = cases.iter().map(|case| case.0).filter(wanted).collect();
        if chosen.is_empty() {
            continue;
        }
        let mut command = Command::new("env");
        if let [script, options @ ..] = rig {
            let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("scripts");
            command.arg(scripts.join(script)).args(options);
        }
        command.arg(std::env::current_exe().unwrap()).arg("--inside").arg("--plot").arg(&plot);
        command.args([format!("--rounds={rounds}"), format!("--shrink={shrink}")]).args(&chosen);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
            println!("{line}");
            // The emulated machine has one channel for output and errors.
            if !line.starts_with("plait-bench: ") {
                report += &(line + "\n");
            }
        }
        fs::write(beside_program("bench.md"), &report).unwrap();
        if !child.wait().unwrap().success() {
            eprintln!("plait-bench: FAILED among {}", chosen.join(", "));
            status = ExitCode::FAILURE;
        }
    }
    let (time, missed) = (started.elapsed(), report.matches("**missed**").count());
    eprintln!("plait-bench: {time:.0?} in all, {missed} targets missed; see `make bench-docs`");
    status
}

fn describe(rounds: u16, shrink: u16) -> String {
    let cores = std::thread::available_parallelism().unwrap();
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let kernel = kernel.split('-').next().unwrap_or_default();
    let shrunk = format!(" Jobs are {shrink} times smaller than the targets assume.");
    let note = if shrink > 1 { &shrunk } else { "" };
    format!("The figures are medians of {rounds}, from Linux {kernel} on {cores} cores.{note}")
}

/// A case that fails is left out of the report, and the others still run.
fn run_cases(Arguments { filters, rounds, shrink, plot, .. }: &Arguments) -> ExitCode {
    let effort = Effort { rounds: (*rounds).into(), shrink: (*shrink).into() };
    let mut status = ExitCode::SUCCESS;
    for (name, case) in all_cases().filter(|case| filters.iter().any(|name| name == case.0)) {
        let started = Instant::now();
        let run = || std::panic::catch_unwind(|| case(effort));
        let is_bulky = BULKY.iter().any(|word| name.contains(word));
        match if is_bulky { memory::retain_during(run) } else { run() } {
            Ok(table) => print!("{}", page::section(name, &table.to_string())),
            Err(_) => {
                print!("{}", page::section(&format!("{name} FAILED"), ""));
                status = ExitCode::FAILURE;
            }
        }
        eprintln!("plait-bench: {name} took {:.0?}", started.elapsed());
    }
    if let Some((path, svg)) = plot.as_ref().zip(plot::svg()) {
        fs::write(path, svg).unwrap();
    }
    status
}

fn carry(path: &Path) {
    let report = fs::read_to_string(beside_program("bench.md")).expect("`make bench` has run");
    let old = fs::read_to_string(path).expect("the page can be read");
    let (new, left) = page::renew(&old, &report);
    fs::write(path, new).unwrap();
    if !left.iter().any(|names| names.contains("append-")) {
        fs::copy(beside_program("bench.svg"), path.with_file_name("bench.svg")).unwrap();
    }
    left.iter().for_each(|names| eprintln!("plait-bench: the report lacks some of {names}"));
}
