//! `plait` runs the short commands, and hands the others, with the same arguments, to `plaitd` or
//! `plait-mpi`.

use std::process::ExitCode;

use clap::Parser;
use plaitfs_config::Config;

use super::{Cli, Command, ConfigCommand, exit, invalid, print};
use crate::control::{self, Request};
use crate::{doctor, exec, helpers, launch, locate, manual, mount_helper, profile, run, status};

pub fn main() -> ExitCode {
    if let Some(status) = mount_helper::run().or_else(helpers::run) {
        return status;
    }
    let outcome = match Cli::parse().command {
        Command::Doctor { mount } => return exit(doctor::run(&mount), 1),
        Command::Ordered(ordered) => return ordered.run(),
        Command::Take(take) => return exit(take.run(), 2),
        Command::Work(work) => return exit(work.run(), 2),
        Command::Inspect(inspect) => return exit(inspect.run(), 2),
        Command::Run { mount, bypass, command } => {
            return exit(run::run(&mount, bypass, &command), run::FAILED);
        }
        Command::Exec { command } => return exit(exec::exec(&command), run::FAILED),
        Command::Mount { mpi: true, .. } => Err(launch::become_program("plait-mpi")),
        Command::Mount { foreground: false, .. } => launch::detached().map(drop),
        Command::Mount { .. } | Command::Recover { .. } | Command::Gc { .. } => {
            Err(launch::become_program("plaitd"))
        }
        Command::Unmount { mountpoint, wait } => control::unmount(&mountpoint, wait.timeout),
        Command::Sync { path, wait } => locate::on_mount(&path).and_then(|info| {
            let file = (!path.is_dir()).then(|| info.path.clone());
            control::call(&info, &Request::Sync { file, timeout: wait.timeout }).map(drop)
        }),
        Command::Status { path, json, watch } => status::show(&path, json, watch),
        Command::Profile { backing, json } => {
            locate::uncovered(&backing).and_then(|backing| profile::compare(&backing, json))
        }
        Command::Completions { shell } => manual::completions(shell),
        Command::Library { dir } => exec::write_library(&dir),
        Command::ManPages { dir } => manual::man_pages(&dir),
        Command::Config(ConfigCommand::Show { mount }) => {
            mount.config().and_then(|config| print(config.show()))
        }
        Command::Config(ConfigCommand::Check { file }) => Config::check(&file)
            .map_err(invalid)
            .and_then(|()| print(format_args!("{file:?} is valid\n"))),
    };
    exit(outcome.map(|()| ExitCode::SUCCESS), 1)
}
