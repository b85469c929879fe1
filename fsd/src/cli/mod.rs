//! The definition of the command line, from which the help, man pages and completions are made.

mod dispatch;
mod output;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, Args, Parser, Subcommand};
use plaitfs_config::{Config, Flags, parse_duration};
use plaitfs_engine::Result;

pub use self::dispatch::main;
pub(crate) use self::output::cannot_run;
pub use self::output::{exit, invalid, print, warn};
use crate::inspect::Inspect;
use crate::sharing::{Ordered, Take};
use crate::work::Work;

const EXAMPLES: &str = "\
On every node:
  plait mount /scratch/run42 /tmp/run42
  echo hello >> /tmp/run42/all.log
  plait unmount /tmp/run42

Or in a Slurm job, where PROGRAM then finds the mount at /scratch/run42 itself:
  srun plait run /scratch/run42 -- PROGRAM

Settings come from flags, then PLAIT_* variables, then ~/.config/plait/plait.toml or
/etc/plait/plait.toml; `plait config show` lists them. `plait doctor` says what a node lacks.";

/// Append to one file from every node of a cluster
///
/// Each node mounts one shared directory, the backing. Appends through a mount go into a journal on
/// the node, and the nodes merge their journals into plain files in the backing.
#[derive(Parser)]
#[command(name = "plait", version, after_long_help = EXAMPLES)]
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
        /// The top of a mount on this node
        mountpoint: PathBuf,
        #[command(flatten)]
        wait: Wait,
    },
    /// Mount, run a command, merge and unmount. Commands on one node share one mount
    ///
    /// With no MOUNTPOINT given or configured, the command finds the mount at BACKING itself, and nobody
    /// else sees a change. That takes a mount namespace, and for a user a user namespace. Put `plait run`
    /// after `srun` or `mpirun`, since tasks that start elsewhere are outside it.
    ///
    /// The mount goes when its last command ends. Signals are passed on to the command, and the status
    /// is the command's: 125 if mounting or merging failed, 126 or 127 if the command could not be run.
    Run {
        #[command(flatten)]
        mount: Mount,
        /// Send the command's appends straight into the journal, as `plait exec` does
        #[arg(long)]
        bypass: bool,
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
        /// A path on a mount, or a shared directory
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
    /// Run a command for each line of a file, on any number of nodes, until every line is done
    ///
    /// A line is done when its command has succeeded and its appends are durable. The lines of a worker
    /// that dies are run again, by another or in a later job. The status is 0 when all lines are done, 1 if
    /// some were given up, 2 on an error, and 126 or 127 if the command could not be run.
    Work(Work),
    #[command(flatten)]
    Inspect(Inspect),
    /// Compare the profiles that ranks left with `profile = true`
    Profile {
        /// The shared directory
        backing: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Merge dead ranks' journals without mounting: all on this node, or the one that --journal-dir names
    #[command(mut_args(hide_if_for_mounts))]
    Recover {
        /// The shared directory [default: each one that has a dead journal in /var/tmp/plait-UID]
        backing: Option<PathBuf>,
        #[command(flatten)]
        flags: Flags,
    },
    /// Finish what crashes left, and drop state that nothing refers to
    #[command(mut_args(hide_if_for_mounts))]
    Gc {
        /// The shared directory
        backing: PathBuf,
        /// Give up on a rank that is dead for good: its id, or `all` for every rank that is not live.
        /// Should its journal turn up, the records go to lost+found
        #[arg(long, value_name = "RANK")]
        forget: Vec<String>,
        /// Free two inodes for each file at or below this path, from the top of the backing, by forgetting
        /// who wrote it. `.` is all. Files that are in use, or have a shared pointer, are passed over
        #[arg(long, value_name = "PATH")]
        drop_history: Vec<PathBuf>,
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
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write libplait.so, which gives a program that is linked with it all that `plait exec` does
    Library {
        /// Where it goes, such as ~/.local/lib
        dir: PathBuf,
    },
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
    Check {
        /// A TOML file, which is read without variables or flags over it
        file: PathBuf,
    },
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

/// Commands that mount nothing accept these flags, so that one set of options serves every command.
fn hide_if_for_mounts(arg: Arg) -> Arg {
    let for_mounts =
        matches!(arg.get_long(), Some("allow-other" | "local-locks" | "profile" | "metrics"));
    arg.hide(for_mounts)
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

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_and_argument_has_help() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            assert!(command.get_about().is_some(), "{command}");
            for arg in command.get_arguments() {
                assert!(arg.get_help().is_some(), "{} of {command}", arg.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }

    #[test]
    fn commands_that_mount_nothing_take_a_mounts_flags_without_offering_them() {
        for name in ["recover", "gc"] {
            let help = Cli::command().find_subcommand_mut(name).unwrap().render_help().to_string();
            assert!(help.contains("--rail") && !help.contains("--metrics"), "{help}");
            assert!(Cli::try_parse_from(["plait", name, "shared", "--metrics", "9477"]).is_ok());
        }
    }
}
