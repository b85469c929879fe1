//! `plait mount --mpi`: numbers the ranks, exchanges their cards, and agrees that all have mounted.
//!
//! MPI ends before the mounts are used, so one daemon's death cannot abort the others.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use mpi::datatype::PartitionMut;
use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use plaitfs::cli::{self, Cli, Command, invalid};
use plaitfs::control::from_line;
use plaitfs::launch::{Daemon, Greeting};
use plaitfs::signals::forwarding_signals;
use plaitfs::survey::this_host;
use plaitfs::text::to_json;
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;
use serde_json::Value;

/// For every rank to start and mount.
const DEADLINE: Duration = Duration::from_secs(120);

/// A rank's host, and its card or its error.
type Verdict = (String, Result<Value>);

fn main() -> ExitCode {
    let foreground = matches!(Cli::parse().command, Command::Mount { foreground: true, .. });
    cli::exit(mount(foreground), 1)
}

fn mount(foreground: bool) -> Result<ExitCode> {
    let (started, host) = (Instant::now(), this_host().name);
    let late = Error::new(
        Errno::TIMEDOUT,
        format!("on {host}: not every rank mounted within {DEADLINE:?}; none is mounted"),
    );
    // Starting MPI, and this rank's own mount, can block too. A daemon unmounts when its launcher ends.
    let (finished, finishing) = std::sync::mpsc::channel::<()>();
    let overdue = late.clone();
    std::thread::spawn(move || {
        if finishing.recv_timeout(DEADLINE + Duration::from_secs(10))
            == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
        {
            give_up(overdue);
        }
    });

    let universe = mpi::initialize().ok_or_else(|| invalid("MPI is already initialised"))?;
    let world = universe.world();
    if let Some(size) =
        plaitfs_client::launcher::step_size().filter(|size| *size > 1 && world.size() == 1)
    {
        let library = mpi::environment::library_version().unwrap_or_default();
        let library = library.lines().next().unwrap_or_default().trim_end_matches('\0');
        return Err(invalid(format!(
            "{size} ranks were launched, but cannot find each other; use the launcher of {library}"
        )));
    }

    let mut daemon = Daemon::spawn(Greeting { number: Some(world.rank() as u32) });
    let card = daemon.as_mut().map_err(|error| error.clone()).and_then(Daemon::card);
    let verdicts = exchange(&world, &(host, card), || {
        if started.elapsed() > DEADLINE {
            give_up(late.clone())
        }
    })?;
    let failures = verdicts.iter().filter(|(_, card)| card.is_err()).count();
    if let Some((number, (host, Err(error)))) =
        verdicts.iter().enumerate().find(|(_, (_, card))| card.is_err())
    {
        daemon.into_iter().for_each(Daemon::dismiss);
        let others =
            if failures > 1 { format!(" (and {} more)", failures - 1) } else { String::new() };
        if world.rank() == 0 {
            cli::exit(
                Err(invalid(format!(
                    "none is mounted, because rank {number} on {host} failed{others}: {error}"
                ))),
                1,
            );
        }
        // The launcher kills the job at the first failing status, so all must have unmounted by then.
        finish(world.immediate_barrier(), || ());
        return Ok(ExitCode::FAILURE);
    }
    let cards: Vec<Value> = verdicts.into_iter().filter_map(|(_, card)| card.ok()).collect();
    let child = daemon?.confirm(&cards)?;
    drop((universe, finished));
    if foreground && !forwarding_signals(|| Ok(child))?.success() {
        // A failing status would make the launcher kill the other ranks.
        cli::exit(Err(invalid("this rank's daemon failed; its journal is kept")), 1);
    }
    Ok(ExitCode::SUCCESS)
}

/// A pending collective cannot be cancelled, nor MPI finalised with one.
fn give_up(error: Error) {
    cli::exit(Err(error), 1);
    std::process::exit(1);
}

/// Polls, since a blocking call would spin a core and could not keep a deadline.
fn finish<'a, D: ?Sized>(mut request: Request<'a, D, impl Scope<'a>>, check: impl Fn()) {
    while let Err(pending) = request.test() {
        request = pending;
        check();
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Gives every rank every rank's verdict.
fn exchange(world: &SimpleCommunicator, own: &Verdict, check: impl Fn()) -> Result<Vec<Verdict>> {
    let line = to_json(own)?.into_bytes();
    let (len, mut lens) = (line.len() as i32, vec![0; world.size() as usize]);
    mpi::request::scope(|scope| {
        finish(world.immediate_all_gather_into(scope, &len, &mut lens[..]), &check)
    });
    let starts: Vec<i32> =
        lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    let mut lines = vec![0; lens.iter().map(|len| *len as usize).sum()];
    let mut parts = PartitionMut::new(&mut lines[..], &lens[..], &starts[..]);
    mpi::request::scope(|scope| {
        finish(world.immediate_all_gather_varcount_into(scope, &line[..], &mut parts), &check)
    });
    lines.split_inclusive(|byte: &u8| *byte == b'\n').map(from_line).collect()
}
