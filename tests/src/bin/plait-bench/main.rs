//! Measures plaitfs beside its peers, and prints Markdown tables.
//!
//! To add a case, write a function that makes a table and list it in `CASES`.

mod appends;
mod footprint;
mod large_file;
mod measure;
mod null_fs;
mod open_mpi;
mod provenance;
mod rails;
mod sharing;
mod table;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use measure::Effort;
use table::Table;

type Case = fn(Effort) -> Table;

const CASES: &[(&str, Case)] = &[
    ("append-100B", |effort| appends::rate(effort, 100, 400_000)),
    ("append-4KiB", |effort| appends::rate(effort, 4 << 10, 100_000)),
    ("append-1MiB", |effort| appends::rate(effort, 1 << 20, 512)),
    ("mpi-100B", |effort| open_mpi::rate(effort, 100, 100_000)),
    ("mpi-4KiB", |effort| open_mpi::rate(effort, 4 << 10, 20_000)),
    ("mpi-1MiB", |effort| open_mpi::rate(effort, 1 << 20, 512)),
    ("scaling", appends::scaling),
    ("reopen", appends::reopen),
    ("large-file-write", large_file::write),
    ("large-file-read", large_file::read),
    ("ordered-1MiB", |effort| sharing::ordered(effort, 1 << 20, 128)),
    ("ordered-100B", |effort| sharing::ordered(effort, 100, 500)),
    ("read-shared-batched", |effort| sharing::shared_reads(effort, 100, 200_000)),
    ("read-shared-unbatched", |effort| sharing::shared_reads(effort, 1, 5000)),
    ("collective-read", sharing::collective),
    ("shaped-rails", rails::shaped),
    ("idle", footprint::idle),
    ("busy", footprint::busy),
    ("many-files", footprint::many_files),
    ("start-up", footprint::start_up),
    ("provenance-large-epochs", |effort| provenance::commands(effort, 1000)),
    ("provenance-small-epochs", |effort| provenance::commands(effort, 10)),
];

/// Measures plaitfs beside its peers. `make bench` supplies the GlusterFS mounts.
#[derive(Parser)]
struct Arguments {
    /// Run only the cases whose names contain one of these
    filters: Vec<String>,
    /// How many times each side runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Divide the size of every job by this, for a quick look
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    shrink: u16,
    /// Serve the filesystem that does nothing
    #[arg(long, hide = true)]
    null_fs: Option<PathBuf>,
}

fn main() -> ExitCode {
    let Arguments { filters, rounds, shrink, null_fs } = Arguments::parse();
    if let Some(mountpoint) = null_fs {
        null_fs::serve(&mountpoint);
        return ExitCode::SUCCESS;
    }
    let wanted = |name: &str| filters.is_empty() || filters.iter().any(|word| name.contains(word));
    let cases: Vec<_> = CASES.iter().filter(|(name, _)| wanted(name)).collect();
    if cases.is_empty() {
        let names: Vec<_> = CASES.iter().map(|(name, _)| *name).collect();
        eprintln!("plait-bench: no case matches; the cases are {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let cores = std::thread::available_parallelism().unwrap();
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    println!("Linux {kernel}, {cores} cores. Medians of {rounds}, with the sides interleaved.");
    if shrink > 1 {
        println!("Jobs are {shrink} times smaller than the targets assume.");
    }
    for (name, case) in cases {
        println!(
            "\n### {name}\n\n{}",
            case(Effort { rounds: rounds.into(), shrink: shrink.into() })
        );
    }
    ExitCode::SUCCESS
}
