//! Measures plaitfs beside its peers, and prints Markdown tables.
//!
//! To add a case, write a function that makes a table and list it in `CASES`.

mod appends;
mod delays;
mod footprint;
mod growth;
mod job;
mod large_file;
mod measure;
mod mpi;
mod null_fs;
mod plot;
mod provenance;
mod rails;
mod sharing;
mod sizes;
mod table;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use measure::Effort;
use table::Table;

type Case = fn(Effort) -> Table;

const CASES: &[(&str, Case)] = &[
    ("append-100B", |effort| appends::rate(effort, "100 B", 100, 1_000_000)),
    ("append-4KiB", |effort| appends::rate(effort, "4 KiB", 4 << 10, 65_536)),
    ("append-1MiB", |effort| appends::rate(effort, "1 MiB", 1 << 20, 256)),
    ("slow-backing", delays::slow_backing),
    ("read-after-append", delays::read_after_append),
    ("index", growth::index),
    ("tenfold-records", |effort| growth::tenfold(effort, 100, 500_000)),
    ("tenfold-file", |effort| growth::tenfold(effort, 1 << 20, 128)),
    ("preloading", delays::preloading),
    ("reopen", appends::reopen),
    ("sizes", sizes::exact_and_lazy),
    ("large-file-write", large_file::write),
    ("large-file-read", large_file::read),
    ("ordered-1MiB", |effort| sharing::ordered(effort, 1 << 20, 128)),
    ("ordered-100B", |effort| sharing::ordered(effort, 100, 500)),
    ("read-shared-batched", |effort| sharing::shared_reads(effort, 100, 200_000)),
    ("read-shared-unbatched", |effort| sharing::shared_reads(effort, 1, 5000)),
    ("collective-read", sharing::collective),
    ("shaped-rails", rails::shaped),
    ("idle", footprint::idle),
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
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Divide the size of every job by this, for a quick look
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    shrink: u16,
    /// Where to draw the append rates [default: bench.svg beside this program]
    #[arg(long)]
    plot: Option<PathBuf>,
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
        arguments => return measure(arguments),
    }
    ExitCode::SUCCESS
}

fn measure(Arguments { filters, rounds, shrink, plot, .. }: Arguments) -> ExitCode {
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
        let started = std::time::Instant::now();
        println!(
            "\n### {name}\n\n{}",
            case(Effort { rounds: rounds.into(), shrink: shrink.into() })
        );
        eprintln!("plait-bench: {name} took {:.0?}", started.elapsed());
    }
    if let Some(svg) = plot::svg() {
        let path =
            plot.unwrap_or_else(|| std::env::current_exe().unwrap().with_file_name("bench.svg"));
        std::fs::write(&path, svg).unwrap();
        eprintln!("plait-bench: the plot is in {}", path.display());
    }
    ExitCode::SUCCESS
}
