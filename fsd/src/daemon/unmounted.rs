//! Starts a rank that has no mount, for `plait recover` and `plait gc`.

use std::path::Path;
use std::rc::Rc;

use plaitfs::cli;
use plaitfs::survey::{self, Health, RankEntry};
use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Standing};
use plaitfs_engine::{Result, history};

use crate::process;
use crate::rank::{Rank, Setup};

/// The backing, with what a purge took made again.
pub fn open(config: &Config) -> Result<Backing> {
    let backing = Backing::open(config.backing.as_deref().unwrap_or(Path::new("")))?;
    backing.mend()?.iter().for_each(cli::warn);
    at_home(backing)
}

/// Checks the filesystem of a backing that is new there, and gives a copy its own state and id.
pub fn at_home(backing: Backing) -> Result<Backing> {
    if backing.standing()? == Standing::AtHome {
        return Ok(backing);
    }
    if history::is_copy(&backing)? {
        backing.check_filesystem()?;
        cli::warn(history::adopt(&backing)?);
        return Backing::open(backing.path());
    }
    match backing.check_filesystem().and_then(|()| backing.make_home()) {
        // A full backing must still mount, to be emptied.
        Err(error) if error.is_no_space() => Ok(backing),
        checked => checked.and_then(|()| Backing::open(backing.path())),
    }
}

/// The ranks that have cards. Fails without the backing's clock, since another could make live ones silent.
pub fn ranks(backing: &Backing) -> Result<Vec<RankEntry>> {
    survey::examine(backing, survey::ranks(backing)?, backing.clock()?)
}

/// Uses the network only if some rank may be there to answer.
pub async fn start(
    config: &Config,
    backing: Backing,
    others: &[RankEntry],
    journal_dir: Option<&Path>,
) -> Result<Rc<Rank>> {
    let alone = others.iter().all(|entry| entry.state != Health::Live);
    let alone_among = alone.then(|| others.iter().map(|entry| entry.rank).collect());
    let rank = Rank::start(Setup {
        config,
        backing,
        journal_dir,
        mountpoint: None,
        number: None,
        alone_among,
    })
    .await?;
    process::start_logging(if config.log_level == "info" { "warn" } else { &config.log_level });
    Ok(rank)
}
