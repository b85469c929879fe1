//! Works out, and checks, the directories of a mount.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use plaitfs_config::Config;
use plaitfs_engine::backing::Backing;
use plaitfs_engine::journal::JournalDir;
use plaitfs_engine::{Context, Result};

use crate::cli::invalid;

/// Absolute, free of symbolic links, and not inside one another.
#[derive(Clone, Debug)]
pub struct Places {
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    journal_dir: Option<PathBuf>,
}

impl Places {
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
        Ok(Self { backing, mountpoint, journal_dir })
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
