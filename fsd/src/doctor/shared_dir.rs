//! Checks of the backing: that it behaves as docs/internals/formats.md assumes, and that no records are stranded.
//!
//! They run on one node, so they cannot prove that a filesystem keeps its rules between nodes.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Barrier;

use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, check_links, check_renames, random_bytes};
use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::{Context, Result};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;

use super::Finding;
use crate::cli::invalid;
use crate::locate::{self, Filesystem, LockKind, Reach};
use crate::places::resolve;
use crate::survey::{self, Health};

const BACKING: &str = "backing";
const RACERS: usize = 4;
const RACES: usize = 8;

pub fn backing(config: &Config) -> Vec<Finding> {
    let Some(path) = &config.backing else { return Vec::new() };
    examine(path).unwrap_or_else(|error| {
        let fix = match error.errno() {
            Errno::NOTCONN => {
                "its daemon is dead; mount again, or run `plait recover` on its backing"
            }
            Errno::NOSPC | Errno::DQUOT => "free some space there",
            _ => "name a directory that exists, and that you can write to",
        };
        vec![Finding::refusal(BACKING, error, fix)]
    })
}

fn examine(path: &Path) -> Result<Vec<Finding>> {
    let path = resolve(path)?;
    let filesystem = locate::filesystem_of(&path)?;
    let used = path.join(STATE_DIR).try_exists().context(|| format!("cannot look in {path:?}"))?;
    let used = used.then(|| Backing::open(&path)).transpose()?;
    let unique = u64::from_le_bytes(random_bytes());
    let scratch = path.join(format!("{STATE_DIR}.doctor-{unique:x}"));
    fs::create_dir(&scratch).context(|| format!("cannot write in {path:?}"))?;

    let Filesystem { kind, .. } = &filesystem;
    let local = filesystem.is_node_local();
    let reach = if local { ", so only ranks on this node can share it" } else { "" };
    let required = |outcome: Result<()>, sound| match outcome {
        Ok(()) => Finding::ok(BACKING, sound),
        Err(error) => Finding::fail(BACKING, error, "choose a directory on another filesystem"),
    };
    let mut findings = vec![
        Finding::ok(BACKING, format!("{path:?} is on {kind}{reach}")),
        required(renames(&scratch).context(|| "renames are not sound"), "renames are atomic"),
        required(check_links(&scratch).context(|| "hard links do not work"), "hard links work"),
        locks(&scratch, &filesystem),
    ];
    fs::remove_dir_all(&scratch).context(|| format!("cannot remove {scratch:?}"))?;
    if let Err(error) = Backing::check_nesting(&path) {
        findings.push(Finding::refusal(BACKING, error, "choose another directory"));
    }
    if let Some(backing) = used {
        findings.extend(leftovers(&backing)?);
    }
    Ok(findings)
}

/// Deciding an epoch is a race to rename one name, which exactly one rank must win.
fn renames(dir: &Path) -> Result<()> {
    let head = dir.join("head");
    for race in 0..RACES {
        fs::write(&head, "")?;
        let start = Barrier::new(RACERS);
        let rename = |racer| {
            start.wait();
            fs::rename(&head, dir.join(format!("head.{race}.{racer}")))
        };
        let outcomes = std::thread::scope(|scope| {
            let racers: [_; RACERS] =
                std::array::from_fn(|racer| scope.spawn(move || rename(racer)));
            racers.map(|racer| racer.join().expect("a rename does not panic"))
        });
        let mut winners = 0;
        for outcome in outcomes {
            match outcome.map_err(plaitfs_engine::Error::from) {
                Ok(()) => winners += 1,
                Err(error) if error.is_missing() => {}
                Err(error) => return Err(error),
            }
        }
        if winners != 1 {
            return Err(invalid(format!("{winners} of {RACERS} renames of one file succeeded")));
        }
    }
    check_renames(dir)
}

/// The merge takes no locks. Programs that take them on a mount get the backing's.
fn locks(dir: &Path, filesystem: &Filesystem) -> Finding {
    let exclude = || {
        let (first, second) = (File::create(dir.join("lock"))?, File::create(dir.join("lock"))?);
        let exclusive = FlockOperation::NonBlockingLockExclusive;
        flock(&first, exclusive).context(|| "flock fails")?;
        if flock(&second, exclusive).is_ok() {
            return Err(invalid("flock gave one exclusive lock to two holders"));
        }
        fcntl_lock(File::create(dir.join("range"))?, exclusive).context(|| "fcntl locks fail")
    };
    let fix = "appends need no locks; if your programs do, have the filesystem mounted with them \
        (NFS: `local_lock=none`, Lustre: `flock`, BeeGFS: `tuneUseGlobalFileLocks = true`)";
    match (exclude(), [LockKind::Flock, LockKind::Fcntl].map(|kind| filesystem.reach(kind))) {
        (Err(error), _) => Finding::warn(BACKING, error, fix),
        (_, [Reach::OneNode(setting), _] | [_, Reach::OneNode(setting)]) => {
            Finding::warn(BACKING, format!("with `{setting}`, locks hold on one node only"), fix)
        }
        (_, [Reach::EveryRank, Reach::EveryRank]) => {
            Finding::ok(BACKING, "flock and fcntl locks work, for every rank")
        }
        _ => {
            let kind = &filesystem.kind;
            let doubt = format!("locks work here, but on {kind} they may hold on one node only");
            Finding::warn(BACKING, doubt, "if your programs need them, try `flock -n` on two nodes")
        }
    }
}

fn leftovers(backing: &Backing) -> Result<Vec<Finding>> {
    let (survey, path) = (survey::survey(backing)?, backing.path());
    let count = |state| survey.ranks.iter().filter(|rank| rank.state == state).count();
    let listed = format!("`plait status {path:?}` lists them");
    let warnings = [
        (
            count(Health::Dead),
            "dead ranks' journals on this node",
            format!("run `plait recover {path:?}`"),
        ),
        (
            count(Health::Wiped),
            "dead ranks whose journals are gone",
            format!("run `plait gc {path:?}`"),
        ),
        (
            count(Health::Silent),
            "ranks on other nodes that are dead or suspended",
            format!("run `plait recover {path:?}` on their nodes; {listed}"),
        ),
        (
            survey.lost_and_found.len(),
            "files in lost+found",
            format!("take what you want from them, and delete them; {listed}"),
        ),
        (
            survey.purged.len(),
            "entries of .plait that were purged",
            "mount the backing, which makes them again, and says what is lost".into(),
        ),
    ];
    Ok(warnings
        .into_iter()
        .filter(|(count, ..)| *count > 0)
        .map(|(count, what, fix)| Finding::warn(BACKING, format!("{what}: {count}"), fix))
        .collect())
}
