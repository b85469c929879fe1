//! `plait gc`: a rank with no mount, which clears up after dead ones.

use std::collections::{HashMap, HashSet};

use plaitfs::cli::{invalid, print};
use plaitfs::survey::{self, Health, RankEntry};
use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Op};
use plaitfs_engine::format::layout::{FILES, Name, POINTERS, READERS, STAGE, TEMP};
use plaitfs_engine::format::listing::Listing;
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{Context, FileKey, RankId, Result};

use crate::rank::{Rank, aside};
use crate::unmounted::{open, start};

/// The ranks that `--forget` names. An id may be shortened.
fn chosen(ranks: &[RankEntry], forget: &[String]) -> Result<HashSet<RankId>> {
    let mut chosen: HashSet<RankId> =
        ranks.iter().filter(|entry| entry.state == Health::Wiped).map(|entry| entry.rank).collect();
    for name in forget {
        if name == "all" {
            chosen.extend(
                ranks.iter().filter(|entry| entry.state != Health::Live).map(|entry| entry.rank),
            );
            continue;
        }
        match ranks
            .iter()
            .filter(|entry| entry.rank.to_string().starts_with(name))
            .collect::<Vec<_>>()[..]
        {
            [entry] if entry.state == Health::Live => {
                return Err(invalid(format!(
                    "rank {name:?} is live on {}; unmount it instead",
                    entry.host
                )));
            }
            [entry] => chosen.insert(entry.rank),
            _ => {
                return Err(invalid(format!(
                    "{name:?} is not the id of one rank; `plait status BACKING` lists them"
                )));
            }
        };
    }
    Ok(chosen)
}

pub async fn collect(config: &Config, forget: &[String]) -> Result<()> {
    let (backing, _) = open(config)?;
    // Listed before the cards, which a rank writes first, so that a rank that is starting is not missed.
    let mut leftovers = Vec::new();
    for dir in [STAGE, TEMP].map(Name::top) {
        let names = backing.list(&dir).context(|| format!("cannot list {dir}"))?;
        leftovers.extend(names.iter().filter_map(|name| {
            Some((name.split('.').next()?.parse::<RankId>().ok()?, dir.join(name)))
        }));
    }
    let ranks = survey::examine(&backing, backing.ranks()?)?;
    let forgotten = chosen(&ranks, forget)?;
    forgotten.iter().try_for_each(|rank| backing.remove_card(*rank))?;
    let kept: HashMap<RankId, Health> = ranks
        .iter()
        .filter(|entry| !forgotten.contains(&entry.rank))
        .map(|entry| (entry.rank, entry.state))
        .collect();
    leftovers.retain(|(rank, _)| kept.get(rank).is_none_or(|state| *state == Health::Dead));

    let rank = start(config, backing, &ranks, None).await?;
    let swept = sweep_states(&rank).await;
    let states = rank.stop().await.and(swept)?;
    // Every file has moved on by an epoch, so no frame, decided or not, can still refer to these.
    for (_, name) in &leftovers {
        for entry in rank.backing.list(name).unwrap_or_default() {
            rank.backing.perform(&Op::Unlink(name.join(entry)))?;
        }
        match rank
            .backing
            .perform(&Op::Unlink(name.clone()))
            .or_else(|_| rank.backing.perform(&Op::RemoveDir(name.clone())))
        {
            Err(error) if !error.is_missing() => return Err(error),
            _ => {}
        }
    }
    if ranks.iter().all(|entry| entry.state != Health::Live) {
        sweep_pointers(&rank.backing)?;
    }
    let (cards, files) = (forgotten.len(), leftovers.len());
    print(format_args!(
        "removed {cards} cards, {files} stage logs and temporaries, and the state of {states} deleted files\n"
    ))?;
    match kept.values().filter(|state| **state != Health::Live).count() {
        0 => Ok(()),
        waiting => print(format_args!(
            "{waiting} dead or silent ranks may still have records; `plait status BACKING` lists them\n"
        )),
    }
}

/// Removes the shared pointers of files that are gone, and what dead collective readers left. A walk
/// can miss a file that is being renamed, so no rank may be live.
fn sweep_pointers(backing: &Backing) -> Result<()> {
    let inodes = |top| {
        backing
            .list(&Name::top(top))
            .unwrap_or_default()
            .into_iter()
            .filter_map(|name| name.parse().ok())
    };
    let mut deleted: HashSet<FileKey> = inodes(POINTERS).map(FileKey).collect();
    if !deleted.is_empty() {
        for file in backing.walk() {
            let Ok((inode, _)) = file else { return Ok(()) };
            deleted.remove(&backing.look(inode)?.key);
        }
    }
    for dir in deleted.into_iter().map(Name::pointer).chain(inodes(READERS).map(Name::readers)) {
        for entry in backing.list(&dir)?.iter().map(|entry| dir.join(entry)) {
            backing
                .perform(&Op::Unlink(entry.clone()))
                .or_else(|_| backing.perform(&Op::RemoveDir(entry)))?;
        }
        backing.perform(&Op::RemoveDir(dir))?;
    }
    Ok(())
}

/// Settles the files that are not at rest, and gives the number of resting ones that no longer exist.
async fn sweep_states(rank: &Rank) -> Result<usize> {
    let backing = rank.backing.clone();
    let (unsettled, deleted) = aside(move || {
        let keys = backing
            .list(&Name::top(FILES))?
            .into_iter()
            .filter_map(|name| name.parse().ok().map(FileKey));
        let listings = keys.map(|key| backing.listing(key)).collect::<Result<Vec<_>>>()?;
        let resting = |listing: &Listing| {
            !listing.is_active() && listing.head().is_some_and(|head| head.owner().is_none())
        };
        let (mut resting, unsettled): (Vec<_>, Vec<_>) = listings.into_iter().partition(resting);
        if !resting.is_empty() {
            let aliases: HashMap<u64, FileKey> = unsettled
                .iter()
                .filter_map(|listing| Some((listing.key.0, listing.alias()?.0)))
                .collect();
            let key = |(inode, _)| aliases.get(&inode).copied().unwrap_or(FileKey(inode));
            match backing.walk().map(|file| file.map(key)).collect::<Result<HashSet<_>>>() {
                Ok(present) => resting.retain(|listing| !present.contains(&listing.key)),
                // Any of the files may be in the part that could not be read.
                Err(error) => {
                    tracing::warn!("keeping the state of deleted files: {error}");
                    resting.clear();
                }
            }
        }
        Ok((unsettled, resting))
    })
    .await?;
    for listing in &deleted {
        rank.engine.command(Command::Unlinked(listing.clone())).await?;
    }
    // A directory with no head is cleared by this too, so those come last.
    let (with_head, without): (Vec<_>, Vec<_>) =
        unsettled.iter().partition(|listing| listing.head().is_some());
    for listings in [with_head, without] {
        rank.settle(&listings.iter().map(|listing| listing.key).collect::<Vec<_>>()).await?;
    }
    Ok(deleted.len())
}
