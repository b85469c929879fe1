//! The command-line options that override settings.

use std::path::PathBuf;

// Values stay text here, so that a flag is validated by the same code as its key.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Flags {
    /// Configuration file [default: ~/.config/plait/plait.toml, then /etc/plait/plait.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Node-local directory for this rank's journal [default: one in /var/tmp/plait-UID]
    #[arg(long, value_name = "DIR")]
    pub journal_dir: Option<PathBuf>,
    /// Space that the journal may take [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub journal_max_size: Option<String>,
    /// Interface, subnet or address to merge over; repeat for more [default: every usable interface]
    #[arg(long = "rail", value_name = "RAIL")]
    pub rails: Vec<String>,
    /// libfabric provider; or one to prefer and one to fall back on, as in opx,tcp [default: auto]
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
    /// The ports that rails may listen on, such as 7000-7099 [default: any]
    #[arg(long, value_name = "FIRST-LAST")]
    pub ports: Option<String>,
    /// How often a file with readers or several writers is merged [default: 100ms]
    #[arg(long, value_name = "DURATION")]
    pub interval: Option<String>,
    /// An epoch gets another builder for each stripe of this size [default: 1MiB]
    #[arg(long, value_name = "SIZE")]
    pub stripe_size: Option<String>,
    /// The most ranks that write one epoch [default: 4]
    #[arg(long, value_name = "N")]
    pub aggregators: Option<String>,
    /// How long a silent rank is waited for [default: 2s]
    #[arg(long, value_name = "DURATION")]
    pub deadline: Option<String>,
    /// Let other users use the mount
    #[arg(long)]
    pub allow_other: bool,
    /// Grant locks even if the backing keeps them from other nodes
    #[arg(long)]
    pub local_locks: bool,
    /// Leave a profile in the backing at unmount
    #[arg(long)]
    pub profile: bool,
    /// Serve Prometheus metrics on a loopback port, or on ADDRESS:PORT
    #[arg(long, value_name = "PORT")]
    pub metrics: Option<String>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<String>,
    /// Set by the command from its positional argument.
    #[arg(skip)]
    pub backing: Option<PathBuf>,
    /// Set by the command from its positional argument.
    #[arg(skip)]
    pub mountpoint: Option<PathBuf>,
}
