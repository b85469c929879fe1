//! The command line. `plait` runs the short commands, and hands the others, with the same arguments, to
//! `plaitd` or `plait-mpi`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use plaitfs_config::{Config, Flags, parse_duration};
use plaitfs_engine::{Error, Result};
use rustix::io::Errno;

use crate::control::{self, Request};
use crate::inspect::Inspect;
use crate::sharing::{Ordered, Take};
use crate::{doctor, exec, launch, locate, manual, mount_helper, profile, run, show};

/// Append to one file from every node of a cluster
#[derive(Parser)]
#[command(name = "plait", version)]
pub struct Cli {
    /// Report to the program that started this daemon, and wait for its word
    #[arg(long, hide = true)]
    pub handshake: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Mount a shared directory on this node
    Mount {
        #[command(flatten)]
        mount: Mount,
        /// Stay in the foreground, and log to standard error
        #[arg(long)]
        foreground: bool,
        /// Start as one rank of an MPI job: all mount, or none. {rank} in a path is the rank's number
        #[arg(long)]
        mpi: bool,
    },
    /// Merge everything, then unmount
    #[command(alias = "umount")]
    Unmount {
        mountpoint: PathBuf,
        #[command(flatten)]
        wait: Wait,
    },
    /// Mount, run a command, merge and unmount. Commands on one node share one mount
    Run {
        #[command(flatten)]
        mount: Mount,
        /// The command and its arguments, after `--`
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Run a command whose appends go straight into the journal, without the kernel
    Exec {
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Put a file's appends, or all of a mount's, on the backing's stable storage
    Sync {
        /// A file on a mount, or a directory for the whole mount
        path: PathBuf,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show a mount's rank, rails and backlog; or a backing's ranks, dead journals and lost+found
    Status {
        #[arg(value_name = "MOUNTPOINT|BACKING")]
        path: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show it again every second; with --json, one object a line
        #[arg(long)]
        watch: bool,
    },
    /// Append standard input together with the other tasks' parts, in task order; or read in task order
    Ordered(Ordered),
    /// Print a file's next lines, which no other caller in the cluster gets. Exits 1 if none are left
    Take(Take),
    #[command(flatten)]
    Inspect(Inspect),
    /// Compare the profiles that ranks left with `profile = true`
    Profile {
        backing: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Merge dead ranks' journals without mounting: all on this node, or the one that --journal-dir names
    Recover {
        backing: PathBuf,
        #[command(flatten)]
        flags: Flags,
    },
    /// Finish what crashes left, and drop state that nothing refers to
    Gc {
        backing: PathBuf,
        /// Give up on a rank that is dead for good: its id, or `all` for every rank that is not live.
        /// Should its journal turn up, the records go to lost+found
        #[arg(long, value_name = "RANK")]
        forget: Vec<String>,
        #[command(flatten)]
        flags: Flags,
    },
    /// Show or check the configuration
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Check this node, and any backing, mountpoint or configuration; say how to fix what is wrong
    ///
    /// A path on a mount, given alone, is checked with that mount's own backing, journal and rails. The status
    /// is 1 if a check fails; warnings leave it 0.
    Doctor {
        #[command(flatten)]
        mount: Mount,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    ManPages {
        /// Where man1 and man8 go, such as ~/.local/share/man
        dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Print each effective value, and where it came from
    Show {
        #[command(flatten)]
        mount: Box<Mount>,
    },
    /// Validate a file
    Check { file: PathBuf },
}

#[derive(Args, Clone)]
#[group(skip)]
pub struct Mount {
    /// The shared directory [default: `backing` in the configuration]
    backing: Option<PathBuf>,
    /// Where to show it; created if need be [default: `mountpoint` in the configuration]
    mountpoint: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Args)]
pub struct Wait {
    /// Give up after this long. Nothing is lost, and merging goes on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10min")]
    timeout: Duration,
}

impl Mount {
    pub fn config(&self) -> Result<Config> {
        load(&Flags {
            backing: self.backing.clone(),
            mountpoint: self.mountpoint.clone(),
            ..self.flags.clone()
        })
    }
}

pub fn load(flags: &Flags) -> Result<Config> {
    Config::load(flags).map_err(invalid)
}

pub fn invalid(message: impl ToString) -> Error {
    Error::new(Errno::INVAL, message.to_string())
}

/// Prints to standard output. A closed pipe is an error that [`exit`] keeps quiet about.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(write!(std::io::stdout(), "{text}")?)
}

/// One line on standard error, in one write, so that the lines of ranks under one launcher do not mix.
pub fn warn(text: impl std::fmt::Display) {
    let line = format!("plait: {}\n", text.to_string().replace('\n', " "));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Turns an outcome into an exit status, and an error into one line.
pub fn exit(outcome: Result<ExitCode>, failure: u8) -> ExitCode {
    match outcome {
        Ok(status) => status,
        Err(error) if error.errno() == Errno::PIPE => ExitCode::SUCCESS,
        Err(error) => {
            warn(error);
            ExitCode::from(failure)
        }
    }
}

pub fn main() -> ExitCode {
    if let Some(status) = mount_helper::run() {
        return status;
    }
    let outcome = match Cli::parse().command {
        Command::Doctor { mount } => return exit(doctor::run(&mount), 1),
        Command::Ordered(ordered) => return ordered.run(),
        Command::Take(take) => return exit(take.run(), 2),
        Command::Inspect(inspect) => return exit(inspect.run(), 2),
        Command::Run { mount, command } => return exit(run::run(&mount, &command), run::FAILED),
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
        Command::Status { path, json, watch } => show::status(&path, json, watch),
        Command::Profile { backing, json } => profile::compare(&backing, json),
        Command::Completions { shell } => manual::completions(shell),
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
