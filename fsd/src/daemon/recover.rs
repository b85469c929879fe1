//! `plait recover`: a rank with no mount, which merges the journals of dead ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use plaitfs::cli::{invalid, print};
use plaitfs::places::{default_journals, private_dir, resolve};
use plaitfs::survey::Health;
use plaitfs_config::{Config, Flags, Source};
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::{Context, Error, Result};

use crate::unmounted::{open, ranks, start};

/// The backings of the journal that the flag names, or else of the dead ones in the default place.
pub fn backings(flags: &Flags) -> Result<Vec<PathBuf>> {
    if let Some(dir) = &flags.journal_dir {
        let missing = || invalid(format!("there is no journal to recover in {dir:?}"));
        return Ok(vec![JournalDir::last_use(dir).ok_or_else(missing)?.0]);
    }
    let dirs = std::fs::read_dir(private_dir()?)?.flatten().map(|entry| entry.path());
    let dead = dirs.filter(|dir| JournalDir::is_locked(dir) == Ok(false));
    let backings: BTreeSet<_> =
        dead.filter_map(|dir| Some(JournalDir::last_use(&dir)?.0)).collect();
    if backings.is_empty() {
        print("no dead rank has a journal in the default place on this node\n")?;
    }
    Ok(backings.into_iter().collect())
}

/// Merges the journal that the flag names, or else every dead one on this host. Tries them all, and gives
/// the first error.
pub async fn recover(config: &Config) -> Result<()> {
    let configured = config.journal.dir.as_deref();
    if let (Some(dir), Source::Flag(_)) = (configured, config.sources.of("journal.dir")) {
        return recover_journal(config, dir).await;
    }
    let backing = open(config)?;
    let ranks = ranks(&backing)?;
    let dirs_of = |state| {
        ranks
            .iter()
            .filter(move |entry| entry.state == state)
            .map(|entry| entry.journal_dir.clone())
    };
    let mut dirs: BTreeSet<_> = dirs_of(Health::Dead).collect();
    // Its rank may have no card here, if the host was renamed or the rank forgotten.
    if let Some(dir) = configured.filter(|dir| JournalDir::exists(dir)).map(resolve).transpose()?
        && dirs_of(Health::Live).all(|live| live != dir)
    {
        dirs.insert(dir);
    }
    // A purge takes the cards of dead ranks.
    for dir in default_journals(&backing)? {
        if !JournalDir::is_locked(&dir)? {
            dirs.insert(resolve(&dir)?);
        }
    }
    if dirs.is_empty() {
        return print("no dead rank has a journal on this node\n");
    }
    let mut outcome = Ok(());
    for dir in &dirs {
        outcome = outcome.and(recover_journal(config, dir).await);
    }
    outcome
}

async fn recover_journal(config: &Config, dir: &Path) -> Result<()> {
    let backing = open(config)?;
    let ranks = ranks(&backing)?;
    if !JournalDir::exists(dir) {
        return Err(invalid(format!(
            "there is no journal to recover in {dir:?}; `plait status BACKING` lists the dead journals"
        )));
    }
    let rank = start(config, backing, &ranks, Some(dir)).await?;
    rank.stop().await.context(|| format!("cannot merge {dir:?}, which is kept"))?;
    let lost = rank.engine.status().await.counters.lost_bytes;
    match (rank.found.used_bytes, lost) {
        (0, _) => print(format_args!("{dir:?} had nothing left to merge\n"))?,
        (_, 0) => print(format_args!("merged {dir:?}\n"))?,
        _ => print(format_args!("merged {dir:?}; {lost} bytes went to lost+found\n"))?,
    }
    rank.damage.clone().map_or(Ok(()), |damage| Err(Error::damaged(damage)))
}
