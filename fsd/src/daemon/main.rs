//! `plaitd`: the commands that run a rank. `plait` starts it, with its own arguments.

mod control;
mod doctor;
mod driver;
mod fs;
mod fuse;
mod gc;
mod metrics;
mod mount;
mod network;
mod orphans;
mod process;
mod rank;
mod recover;
mod report;
mod unmounted;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use plaitfs::cli::{self, Cli, Command, invalid};
use plaitfs::locate;
use plaitfs_config::{Config, Flags};
use plaitfs_engine::Result;

use crate::mount::Manner;

/// Operations on the backing at once, each of which holds a descriptor or two.
const BACKING_THREADS: usize = 48;

fn main() -> ExitCode {
    process::prepare();
    cli::exit(run(Cli::parse()).map(|()| ExitCode::SUCCESS), 1)
}

fn unmounted_config(backing: PathBuf, flags: Flags) -> Result<Config> {
    cli::load(&Flags { backing: Some(locate::uncovered(&backing)?), ..flags })
}

fn run(Cli { handshake, command }: Cli) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder
        .enable_all()
        .max_blocking_threads(BACKING_THREADS)
        .thread_name("backing")
        .build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        match command {
            Command::Mount { mount, foreground, .. } => {
                mount::run(&mount, Manner { handshake, foreground, leased: false }).await
            }
            Command::Run { mount, .. } => {
                mount::run(&mount, Manner { handshake, foreground: false, leased: true }).await
            }
            Command::Recover { backing, flags } => {
                let mut outcome = Ok(());
                for backing in
                    backing.map_or_else(|| recover::backings(&flags), |it| Ok(vec![it]))?
                {
                    let config = unmounted_config(backing, flags.clone())?;
                    outcome = outcome.and(recover::recover(&config).await);
                }
                outcome
            }
            Command::Gc { backing, forget, drop_history, flags } => {
                gc::collect(&unmounted_config(backing, flags)?, &forget, &drop_history).await
            }
            Command::Doctor { mount } => doctor::report(&mount),
            _ => Err(invalid("plaitd is started by plait, and is not for running by hand")),
        }
    });
    // A thread may be stuck on a dead backing.
    runtime.shutdown_background();
    outcome
}
