//! `plait doctor`: checks that a node, and a set-up on it, can work, and says how to mend what cannot.
//!
//! The checks of the fabric run in `plaitd`. The others run here, so they work when that cannot load.

mod finding;
mod machine;
mod node_dirs;
mod shared_dir;

use std::net::SocketAddr;
use std::process::{Command, ExitCode};
use std::time::Duration;

use plaitfs_config::{Config, Source};
use plaitfs_engine::Result;

pub use self::finding::Finding;
use crate::cli::{Mount, print};
use crate::control::{self, from_line};
use crate::locate;
use crate::places::Places;
use crate::report::RailReport;

/// For each group of checks. A dead server makes calls on its filesystem wait for ever.
const PATIENCE: Duration = Duration::from_secs(60);

type Check = fn(&Config) -> Vec<Finding>;

const CHECKS: [(&str, Check); 8] = [
    ("config", settings),
    ("fuse", machine::fuse),
    ("namespace", machine::namespace),
    ("mpi", machine::mpi),
    ("backing", shared_dir::backing),
    ("mountpoint", node_dirs::mountpoint),
    ("journal", node_dirs::journal),
    ("fabric", fabric),
];

pub fn run(mount: &Mount) -> Result<ExitCode> {
    let mut failed = false;
    let mut show = |findings: &[Finding]| {
        failed |= findings.iter().any(Finding::is_failure);
        findings.iter().try_for_each(print)
    };
    let config = match subject(mount) {
        Ok(config) => config,
        Err(error) => {
            let finding =
                Finding::refusal("config", error, "correct that, and run the doctor again");
            return show(&[finding]).map(|()| ExitCode::FAILURE);
        }
    };
    for (topic, check) in CHECKS {
        let (config, (sender, findings)) = (config.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || sender.send(check(&config)));
        let Ok(findings) = findings.recv_timeout(PATIENCE) else {
            let problem = format!("the check did not end in {PATIENCE:?}");
            show(&[Finding::fail(topic, problem, "look for a hung filesystem or network driver")])?;
            break;
        };
        show(&findings)?;
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The settings to check. A path on a mount, given alone, stands for that mount's.
pub fn subject(mount: &Mount) -> Result<Config> {
    let mut config = mount.config()?;
    let alone = !matches!(config.sources.of("mountpoint"), Source::Flag(_));
    let typed = matches!(config.sources.of("backing"), Source::Flag(_));
    let path = config.backing.as_deref().filter(|_| typed && alone);
    let info = match path.map(locate::mount_info) {
        Some(Err(error)) if error.errno() == rustix::io::Errno::TIMEDOUT => return Err(error),
        found => found.and_then(Result::ok).flatten(),
    };
    let Some(info) = info else { return Ok(config) };
    if let Ok(report) = control::status(&info) {
        config.journal.max_size = report.journal.max_bytes;
        if config.fabric.rails.is_empty() {
            let entry = |rail: &RailReport| rail_entry(&rail.name, &rail.address);
            config.fabric.rails = report.rails.iter().map(entry).collect();
            // Preferred rails come last. An older daemon names no rail's provider.
            let last = report.rails.last().map(|rail| rail.provider.as_str());
            config.fabric.provider = match last.filter(|it| !["", &report.provider].contains(it)) {
                Some(preferred) => format!("{preferred},{}", report.provider),
                None => report.provider,
            };
        }
    }
    let backing = locate::uncovered(&info.backing)?;
    config.mountpoint =
        Some(if backing == info.mountpoint { info.backing } else { info.mountpoint });
    config.backing = Some(backing);
    config.journal.dir = Some(info.journal_dir);
    Ok(config)
}

/// What names a rail in `fabric.rails`. Its address is `IP:PORT`, or `IP/NAME` with a provider that has
/// no ports, or neither for a domain.
pub fn rail_entry(name: &str, address: &str) -> String {
    match address.parse::<SocketAddr>() {
        Ok(socket) => socket.ip().to_string(),
        Err(_) => address.split_once('/').map_or(name, |(ip, _)| ip).to_owned(),
    }
}

fn settings(config: &Config) -> Vec<Finding> {
    let both = config.backing.is_some() && config.mountpoint.is_some();
    vec![match (both.then(|| Places::new(config, None)), &config.sources.file) {
        (Some(Err(error)), _) => Finding::refusal("config", error, "choose other directories"),
        (_, Some(file)) => Finding::ok("config", format!("{file:?} is valid")),
        (_, None) => Finding::ok("config", "there is no file, and none is needed"),
    }]
}

/// `plaitd` gets the same arguments, and prints its findings as one line of JSON.
fn fabric(_: &Config) -> Vec<Finding> {
    let needs = "install libfabric 1.17 or later (Debian: libfabric1), or load its module";
    let run = |program: &mut Command| {
        program.args(std::env::args_os().skip(1));
    };
    machine::output_of("plaitd", run)
        .and_then(|output| from_line(&output))
        .unwrap_or_else(|error| vec![Finding::refusal("fabric", error, needs)])
}
