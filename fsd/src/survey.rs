//! What a backing says of its ranks, and of what they have lost. It needs no daemon and no network.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use plaitfs_engine::backing::{Backing, Card};
use plaitfs_engine::format::layout::{LOST, Name, PEERS};
use plaitfs_engine::journal::{Host, JournalDir, Occupancy};
use plaitfs_engine::{Context, RankId, Result, Stamp};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// How often a rank touches its card, and how long without that makes it silent.
pub const HEARTBEAT: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(90);

/// `plait status --json` prints this for a backing, so fields are only ever added.
#[derive(Debug, Serialize)]
pub struct Survey {
    pub version: u32,
    pub backing: PathBuf,
    /// By host.
    pub ranks: Vec<RankEntry>,
    pub lost_and_found: Vec<LostFile>,
    /// The entries of `.plait/` that a purge has taken, and the next mount will make again.
    pub purged: Vec<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct RankEntry {
    pub rank: RankId,
    pub number: Option<u32>,
    pub host: String,
    pub pid: u32,
    pub state: Health,
    pub journal_dir: PathBuf,
    pub mountpoint: Option<PathBuf>,
    /// Since it last touched its card.
    pub silent_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Live,
    /// On another host, and dead or suspended: from here the two look alike.
    Silent,
    /// On this host, with a journal that waits to be recovered.
    Dead,
    /// On this host, with no journal left.
    Wiped,
}

#[derive(Debug, Serialize)]
pub struct LostFile {
    pub path: PathBuf,
    pub bytes: u64,
}

pub fn this_host() -> Host {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
    Host { name, boot, wall_offset: Stamp::wall_offset() }
}

/// The ranks that have cards.
pub fn ranks(backing: &Backing) -> Result<Vec<RankId>> {
    let names = backing.list_if_any(&Name::top(PEERS))?;
    Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
}

/// A rank's card, and when it was touched. None if the rank has left.
pub fn card<A: DeserializeOwned>(
    backing: &Backing,
    rank: RankId,
) -> Result<Option<(Card<A>, SystemTime)>> {
    let name = Name::card(rank);
    let read = || Ok((backing.read_card(rank)?, backing.modified(&name)?));
    backing.unless_absent(&name, read).context(|| format!("cannot read the card of rank {rank}"))
}

/// Looks at every rank, for a report. If the backing is read-only, ages go by this node's clock.
pub fn examine_all(backing: &Backing) -> Result<Vec<RankEntry>> {
    examine(backing, ranks(backing)?, backing.clock().unwrap_or_else(|_| SystemTime::now()))
}

/// Looks at the chosen ranks, as of `now` on the backing's clock. One that leaves meanwhile is left out.
pub fn examine(
    backing: &Backing,
    ranks: impl IntoIterator<Item = RankId>,
    now: SystemTime,
) -> Result<Vec<RankEntry>> {
    let (here, mut entries) = (this_host(), Vec::new());
    for rank in ranks {
        let Some((card, touched)) = card(backing, rank)? else { continue };
        let silent = now.duration_since(touched).unwrap_or_default();
        let state = health(&card, &here, silent);
        let Card { number, host, pid, journal_dir, mountpoint, .. } = card;
        entries.push(RankEntry {
            rank,
            number,
            host,
            pid,
            state,
            journal_dir,
            mountpoint,
            silent_seconds: silent.as_secs(),
        });
    }
    entries.sort_by(|a, b| (&a.host, a.number, a.rank).cmp(&(&b.host, b.number, b.rank)));
    Ok(entries)
}

fn health(card: &Card<IgnoredAny>, here: &Host, silent: Duration) -> Health {
    let by_card = if silent < SILENCE { Health::Live } else { Health::Silent };
    if card.host != here.name || card.foreign {
        return by_card;
    }
    // A job may have a /tmp of its own, so a journal that is out of sight proves nothing by itself.
    let zombie = |stat: Vec<u8>| {
        stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" Z"))
    };
    let rebooted = card.boot != here.boot && !card.boot.is_empty() && !here.boot.is_empty();
    let running = !rebooted
        && fs::read(format!("/proc/{}/stat", card.pid))
            .map_or_else(|error| error.kind() != ErrorKind::NotFound, |stat| !zombie(stat));
    match JournalDir::occupancy(&card.journal_dir, card.rank) {
        Ok(Occupancy::InUse) if running => Health::Live,
        Ok(Occupancy::Abandoned) => Health::Dead,
        Ok(Occupancy::Wiped) if !running => Health::Wiped,
        _ => by_card,
    }
}

pub fn survey(backing: &Backing) -> Result<Survey> {
    let (dir, mut lost_and_found) = (Name::top(LOST), Vec::new());
    for name in backing.list_if_any(&dir)?.iter().map(|entry| dir.join(entry)) {
        let path: PathBuf = backing.path().join(name.to_string()).to_string_lossy().as_ref().into();
        let size = || Ok(fs::symlink_metadata(backing.path().join(name.to_string()))?.len());
        let size =
            backing.unless_absent(&name, size).context(|| format!("cannot stat {path:?}"))?;
        lost_and_found.extend(size.map(|bytes| LostFile { path, bytes }));
    }
    lost_and_found.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Survey {
        version: crate::report::VERSION,
        backing: backing.path().to_owned(),
        ranks: examine_all(backing)?,
        lost_and_found,
        purged: backing.purged()?,
    })
}
