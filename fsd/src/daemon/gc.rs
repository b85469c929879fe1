//! `plait gc`: a rank with no mount, which clears up after dead ones.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use plaitfs::cli::{invalid, print, warn};
use plaitfs::survey::{self, Health, RankEntry};
use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Dropped, Op};
use plaitfs_engine::format::layout::{
    FILES, Name, POINTERS, READERS, SPILLS, STAGE, TEMP, is_leftover,
};
use plaitfs_engine::format::listing::{Item, Listing};
use plaitfs_engine::protocol::Command;
use plaitfs_engine::{FileKey, RankId, Result};

use crate::rank::{Rank, aside};
use crate::unmounted::{open, ranks, start};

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

pub async fn collect(config: &Config, forget: &[String], drop_history: &[PathBuf]) -> Result<()> {
    let backing = open(config)?;
    if !drop_history.is_empty() {
        let Dropped { dropped, kept } = backing.drop_histories(drop_history)?;
        print(format_args!(
            "dropped {dropped} histories, and kept {kept} of files that are in use or have a pointer\n"
        ))?;
    }
    // Listed before the cards, which a rank writes first, so that a rank that is starting is not missed.
    let mut leftovers = Vec::new();
    for dir in [STAGE, TEMP].map(Name::top) {
        let names = backing.list_if_any(&dir)?;
        leftovers.extend(names.iter().filter_map(|name| {
            Some((name.split('.').next()?.parse::<RankId>().ok()?, dir.join(name)))
        }));
    }
    let spills = backing.list_if_any(&Name::top(SPILLS))?;
    let ranks = ranks(&backing)?;
    let forgotten = chosen(&ranks, forget)?;
    forgotten.iter().try_for_each(|rank| backing.remove_entry(&Name::card(*rank)).map(drop))?;
    let kept: HashMap<RankId, Health> = ranks
        .iter()
        .filter(|entry| !forgotten.contains(&entry.rank))
        .map(|entry| (entry.rank, entry.state))
        .collect();
    leftovers.retain(|(rank, _)| kept.get(rank).is_none_or(|state| *state == Health::Dead));

    let rank = start(config, backing, &ranks, None).await?;
    // A suspended rank may still be reading a file that has no name.
    let idle = kept.values().all(|state| *state == Health::Dead);
    let swept = sweep(&rank, idle).await;
    let states = rank.stop().await.and(swept)?;
    // A live rank puts back a card that was purged, and a listing can miss one that is being replaced.
    let carded: HashSet<RankId> = survey::ranks(&rank.backing)?.into_iter().collect();
    leftovers.retain(|(rank, _)| kept.contains_key(rank) || !carded.contains(rank));
    // Every file has moved on by an epoch, so no frame, decided or not, can still refer to these.
    let mut files = 0;
    for (_, name) in &leftovers {
        files += usize::from(remove_with_entries(&rank.backing, name)?);
    }
    save_spills(&rank.backing, &spills, |rank| kept.contains_key(rank) || carded.contains(rank))?;
    let cards = forgotten.len();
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

/// The spill of a rank whose journal is gone is all that is left of a record.
fn save_spills(
    backing: &Backing,
    names: &[String],
    is_kept: impl Fn(&RankId) -> bool,
) -> Result<()> {
    for name in names {
        if name.split('.').next().and_then(|rank| rank.parse().ok()).is_some_and(|it| !is_kept(&it))
        {
            let (from, to) =
                (Name::top(SPILLS).join(name), Name::lost(b"spill", format_args!("{name}")));
            let moved = backing.ask(async |store| {
                store.on(&from, Op::Rename { from: from.clone(), to: to.clone() }).await
            })?;
            if moved.found().is_some() {
                warn(format_args!("the start of a record that never reached its file is in {to}"));
            }
        }
    }
    Ok(())
}

/// Removes a file, or a directory with what is in it. Says whether it did.
fn remove_with_entries(backing: &Backing, name: &Name) -> Result<bool> {
    Ok(backing.remove_entry(name)? || remove_dir(backing, name, &backing.list_if_any(name)?)?)
}

/// Keeps the directory if it has any but these entries by now.
fn remove_dir(backing: &Backing, dir: &Name, entries: &[String]) -> Result<bool> {
    entries.iter().try_for_each(|entry| backing.remove_entry(&dir.join(entry)).map(drop))?;
    backing.remove_entry(dir)
}

fn listings(backing: &Backing) -> Result<Vec<Listing>> {
    backing.keys_in(FILES)?.into_iter().map(|key| backing.listing(key)).collect()
}

/// What there is to sweep. Heads and pointers are removed by the names that they had before the census,
/// so whatever a rank has used since then stays.
struct Findings {
    /// The states that are not at rest.
    unsettled: Vec<Listing>,
    /// The resting states of files that are proved deleted, and such files' pointers with their entries.
    deleted: Vec<Listing>,
    pointers: Vec<(FileKey, Vec<String>)>,
}

fn find(backing: &Backing, with_pointers: bool) -> Result<Findings> {
    let mut pointers = Vec::new();
    for key in if with_pointers { backing.keys_in(POINTERS)? } else { Vec::new() } {
        pointers.push((key, backing.list_if_any(&Name::pointer(key))?));
    }
    let is_resting = |listing: &Listing| {
        !listing.is_active() && listing.head().is_some_and(|head| head.owner().is_none())
    };
    let (mut deleted, unsettled): (Vec<_>, Vec<_>) =
        listings(backing)?.into_iter().partition(is_resting);
    // A file that moved to a fresh inode meanwhile has an alias that those listings may have missed.
    let mut items = deleted.iter().flat_map(|listing| &listing.items);
    let moved = items.any(|item| matches!(item, Item::Old { .. }));
    let later = if moved { listings(backing)? } else { Vec::new() };

    let keys =
        deleted.iter().map(|listing| listing.key).chain(pointers.iter().map(|(key, _)| *key));
    let mut sought: HashSet<_> = keys.map(|key| (key.0, key)).collect();
    for listing in unsettled.iter().chain(&later) {
        let target = listing.alias().filter(|(key, _)| sought.contains(&(key.0, *key)));
        sought.extend(target.map(|(key, _)| (listing.key.0, key)));
    }
    let gone = backing.prove_deleted(sought).unwrap_or_else(|doubt| {
        warn(format_args!(
            "keeping the state of files that may be deleted, since that cannot be proved: {doubt}; \
             run this again when the backing is readable and quiet"
        ));
        HashSet::new()
    });
    deleted.retain(|listing| gone.contains(&listing.key));
    pointers.retain(|(key, _)| gone.contains(key));
    Ok(Findings { unsettled, deleted, pointers })
}

/// Settles the files that are not at rest, and removes what is kept for deleted ones: if the backing is
/// `idle`, their pointers too. Gives the number of resting states that were removed.
async fn sweep(rank: &Rank, idle: bool) -> Result<usize> {
    let backing = rank.backing.clone();
    let Findings { unsettled, deleted, pointers } = aside(move || find(&backing, idle)).await?;
    for listing in &deleted {
        rank.engine.command(Command::Unlinked(listing.clone())).await?;
    }
    // A directory with no head is cleared by this too, so those come last.
    let (with_head, without): (Vec<_>, Vec<_>) =
        unsettled.iter().partition(|listing| listing.head().is_some());
    for listings in [with_head, without] {
        rank.settle(&listings.iter().map(|listing| listing.key).collect::<Vec<_>>()).await?;
    }
    if idle {
        let backing = rank.backing.clone();
        aside(move || sweep_sharing(&backing, &pointers).and(sweep_leftovers(&backing))).await?;
    }
    Ok(deleted.len())
}

/// Removes the pointers of deleted files, and what dead collective readers left.
fn sweep_sharing(backing: &Backing, pointers: &[(FileKey, Vec<String>)]) -> Result<()> {
    for (key, entries) in pointers {
        // A file that still has its state may have been moving to a fresh inode during the census.
        if backing.listing(*key)?.head().is_none() {
            remove_dir(backing, &Name::pointer(*key), entries)?;
        }
    }
    for FileKey(inode) in backing.keys_in(READERS)? {
        remove_with_entries(backing, &Name::readers(inode))?;
    }
    Ok(())
}

/// Removes the files that clients had hidden when they died. One that is still open there stays.
fn sweep_leftovers(backing: &Backing) -> Result<()> {
    for dir in [STAGE, TEMP].map(Name::top) {
        for name in backing.list_if_any(&dir)?.iter().filter(|name| is_leftover(name.as_bytes())) {
            let _ = backing.remove_entry(&dir.join(name));
        }
    }
    Ok(())
}
