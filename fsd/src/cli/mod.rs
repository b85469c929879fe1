//! The definition of the command line, from which the help, man pages and completions are made.

mod dispatch;
mod output;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use plaitfs_config::{Config, Flags, parse_duration};
use plaitfs_engine::Result;

pub use self::dispatch::main;
pub(crate) use self::output::cannot_run;
pub use self::output::{exit, invalid, print, warn};
use crate::inspect::Inspect;
use crate::sharing::{Ordered, Take};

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
