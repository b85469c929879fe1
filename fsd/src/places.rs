//! Works out, and checks, the directories of a mount.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use plaitfs_config::Config;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::{Context, Result};

use crate::cli::invalid;

/// The variable that names a Slurm job.
pub const JOB: &str = "SLURM_JOB_ID";

/// Absolute, free of symbolic links, and not inside one another.
#[derive(Clone, Debug)]
pub struct Places {
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    /// Commands see the mount at the backing's own path, and the mountpoint is of our choosing.
    pub in_place: bool,
    journal_dir: Option<PathBuf>,
}

impl Places {
    /// For `plait run`, which needs no mountpoint.
    pub fn for_run(config: &Config) -> Result<Self> {
        let (Some(backing), None) = (&config.backing, &config.mountpoint) else {
            return Self::new(config, None);
        };
        let mountpoint = Some(hidden_mountpoint(backing, config.journal.dir.as_deref())?);
        Ok(Self { in_place: true, ..Self::new(&Config { mountpoint, ..config.clone() }, None)? })
    }

    /// `number` replaces `{rank}` in the mountpoint and the journal directory.
    pub fn new(config: &Config, number: Option<u32>) -> Result<Self> {
        let find = |path: &Option<PathBuf>, what: &str| {
            let missing = || {
                invalid(format!(
                    "no {what} is given; pass BACKING and MOUNTPOINT, or set `{what}` in the configuration"
                ))
            };
            let text = path.as_ref().ok_or_else(missing)?.to_str();
            let text = text.ok_or_else(|| {
                invalid(format!("the {what} {path:?} is not UTF-8; use a link or another name"))
            })?;
            resolve(Path::new(
                &number
                    .map_or(text.to_owned(), |number| text.replace("{rank}", &number.to_string())),
            ))
        };
        let (backing, mountpoint) =
            (find(&config.backing, "backing")?, find(&config.mountpoint, "mountpoint")?);
        let journal_dir = config
            .journal
            .dir
            .is_some()
            .then(|| find(&config.journal.dir, "journal directory"))
            .transpose()?;
        let (in_backing, in_mountpoint) = (("backing", &backing), ("mountpoint", &mountpoint));
        let journal = journal_dir
            .iter()
            .flat_map(|dir| [(("journal", dir), in_backing), (("journal", dir), in_mountpoint)]);
        for ((inner, path), (outer, around)) in
            [(in_mountpoint, in_backing), (in_backing, in_mountpoint)].into_iter().chain(journal)
        {
            if path.starts_with(around) {
                return Err(invalid(format!(
                    "the {inner} {path:?} is inside the {outer} {around:?}; choose a place outside it"
                )));
            }
        }
        Ok(Self { backing, mountpoint, in_place: false, journal_dir })
    }

    /// Where programs find the mount.
    pub fn shown_at(&self) -> &Path {
        if self.in_place { &self.backing } else { &self.mountpoint }
    }

    /// The default is the same at each mount of one backing at one mountpoint.
    pub fn journal_dir(&self, backing: &Backing) -> Result<PathBuf> {
        if let Some(dir) = &self.journal_dir {
            return Ok(dir.clone());
        }
        let own = self.private_file(&format!("{:.16}", backing.id()))?;
        if !backing.is_rebuilt() || JournalDir::exists(&own) {
            return Ok(own);
        }
        // A journal from before the purge is named after the old id.
        let suffix = self.suffix();
        let is_here = |dir: &PathBuf| dir.to_string_lossy().ends_with(&suffix);
        Ok(default_journals(backing)?.into_iter().find(is_here).unwrap_or(own))
    }

    /// A name in the private directory that belongs to this mountpoint.
    pub fn private_file(&self, kind: &str) -> Result<PathBuf> {
        Ok(private_dir()?.join(kind.to_owned() + &self.suffix()))
    }

    fn suffix(&self) -> String {
        format!("-{:08x}", crc32fast::hash(self.mountpoint.as_os_str().as_encoded_bytes()))
    }
}

/// One for each journal that is named, or else for each job, so that no job's end takes another's daemon.
/// The job's id comes last, where the epilog looks for it.
fn hidden_mountpoint(backing: &Path, journal_dir: Option<&Path>) -> Result<PathBuf> {
    // A directory that was made again under its old name must not get the old one's mount.
    let inode =
        fs::metadata(backing).context(|| format!("cannot find the backing {backing:?}"))?.ino();
    let mut hash = crc32fast::Hasher::new();
    hash.update(&inode.to_le_bytes());
    for path in std::iter::once(backing).chain(journal_dir) {
        hash.update(resolve(path)?.as_os_str().as_encoded_bytes());
    }
    let job = std::env::var(JOB).ok().and_then(|id| id.parse::<u64>().ok());
    let users = job.filter(|_| journal_dir.is_none()).map_or("any".into(), |id| format!("job{id}"));
    Ok(hidden_mounts()?.join(format!("{:08x}-{users}", hash.finalize())))
}

/// Holds the mountpoints of the commands that run in place.
pub fn hidden_mounts() -> Result<PathBuf> {
    let dir = private_dir()?.join("mounts");
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.context(|| format!("cannot create {dir:?}")).map(|()| dir)
}

/// This node's journals for a backing that are in their default places, with or without a card.
pub fn default_journals(backing: &Backing) -> Result<Vec<PathBuf>> {
    // No mount can have used a directory that is refused.
    let Ok(dir) = private_dir() else { return Ok(Vec::new()) };
    let paths = fs::read_dir(&dir).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.context(|| format!("cannot list {dir:?}"))?;
    // One that cannot be read may well be another backing's, and must not stop this one.
    paths.retain(|path| JournalDir::belongs_to(path, backing) == Ok(true));
    Ok(paths)
}

/// A node-local directory that only this user can enter.
pub fn private_dir() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    // Not under /tmp, which is often in memory or cleared at boot.
    let dir = PathBuf::from(format!("/var/tmp/plait-{user}"));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir)
        .context(|| format!("cannot create {dir:?}"))?;
    let meta = fs::symlink_metadata(&dir)?;
    if !meta.is_dir() || meta.uid() != user || meta.mode() & 0o077 != 0 {
        return Err(invalid(format!(
            "{dir:?} is not this user's private directory; have it removed. Until then `plait mount` \
            works with --journal-dir"
        )));
    }
    Ok(dir)
}

/// Canonicalises as much of a path as can be entered. The rest may not exist yet, or be a dead mount.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context(|| format!("cannot find {path:?}"))?;
    let resolved = |start: &Path| {
        Some(
            fs::canonicalize(start)
                .ok()?
                .join(path.strip_prefix(start).ok()?)
                .components()
                .collect(),
        )
    };
    Ok(path.ancestors().find_map(resolved).unwrap_or_else(|| path.clone()))
}
