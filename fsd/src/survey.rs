//! What a backing says of its ranks, and of what they have lost. It needs no daemon and no network.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use plaitfs_engine::backing::{Backing, Card, TOUCH};
use plaitfs_engine::format::layout::{LOST, Name, STATE_DIR, TEMP};
use plaitfs_engine::journal::{Host, JournalDir, Occupancy};
use plaitfs_engine::{Context, RankId, Result, Stamp};
use rustix::fs::AtFlags;
use serde::Serialize;
use serde::de::IgnoredAny;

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

/// Sets a time to that of the backing's server, and gives it.
pub fn touch(backing: &Backing, name: &Name) -> Result<SystemTime> {
    rustix::fs::utimensat(backing.root(), name.to_string(), &TOUCH, AtFlags::SYMLINK_NOFOLLOW)?;
    modified(backing, name)
}

fn modified(backing: &Backing, name: &Name) -> Result<SystemTime> {
    Ok(fs::metadata(backing.path().join(name.to_string()))?.modified()?)
}

/// Looks at the chosen ranks. One that leaves meanwhile is left out.
pub fn examine(
    backing: &Backing,
    ranks: impl IntoIterator<Item = RankId>,
) -> Result<Vec<RankEntry>> {
    // Nodes' clocks may be wrong, so ages are measured on the backing's.
    let (now, here) =
        (touch(backing, &Name::top(TEMP)).unwrap_or_else(|_| SystemTime::now()), this_host());
    let mut entries = Vec::new();
    for rank in ranks {
        let (card, touched) = match backing
            .read_card(rank)
            .and_then(|card| Ok((card, modified(backing, &Name::card(rank))?)))
        {
            Err(error) if error.is_missing() => continue,
            found => found?,
        };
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
    if card.host != here.name {
        return by_card;
    }
    // A job may have a /tmp of its own, so a journal that is out of sight proves nothing by itself.
    let zombie = |stat: Vec<u8>| {
        stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" Z"))
    };
    let running = card.boot == here.boot
        && fs::read(format!("/proc/{}/stat", card.pid)).is_ok_and(|stat| !zombie(stat));
    match JournalDir::occupancy(&card.journal_dir, card.rank) {
        Ok(Occupancy::InUse) if running => Health::Live,
        Ok(Occupancy::Abandoned) => Health::Dead,
        Ok(Occupancy::Wiped) if !running => Health::Wiped,
        _ => by_card,
    }
}

pub fn survey(backing: &Backing) -> Result<Survey> {
    let dir = backing.path().join(STATE_DIR).join(LOST);
    let mut lost_and_found = Vec::new();
    for entry in fs::read_dir(&dir).context(|| format!("cannot list {dir:?}"))? {
        let entry = entry?;
        let path = entry.path().to_string_lossy().into_owned().into();
        lost_and_found
            .extend(entry.metadata().ok().map(|meta| LostFile { path, bytes: meta.len() }));
    }
    lost_and_found.sort_by(|a, b| a.path.cmp(&b.path));
    let ranks = examine(backing, backing.ranks()?)?;
    Ok(Survey {
        version: crate::report::VERSION,
        backing: backing.path().to_owned(),
        ranks,
        lost_and_found,
    })
}
