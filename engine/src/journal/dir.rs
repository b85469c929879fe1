//! The journal's directory: private, locked, and bound to one backing.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::files::{Files, SEGMENT, map, private};
use super::lanes::{self, Lanes};
use super::{Damage, Geometry, Host, Journal, Storage};
use crate::backing::{Backing, TOUCH};
use crate::format::VERSION;
use crate::format::envelope::too_new;
use crate::{BackingId, Context, Error, RankId, Result, Stamp};

const BINDING: &str = "journal.json";
const LOCK: &str = "lock";
const FRESH_FOR: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
struct Binding {
    version: u16,
    backing: BackingId,
    /// The backing may have other paths, so this identifies it only once a purge has taken its id.
    backing_path: String,
    /// The incarnations whose records may be here, and whose cards still stand.
    ranks: Vec<RankId>,
}

impl Binding {
    fn has_path_of(&self, backing: &Backing) -> bool {
        self.backing_path == backing.path().to_string_lossy()
    }

    fn is_to(&self, backing: &Backing) -> bool {
        self.backing == backing.id() || (backing.is_rebuilt() && self.has_path_of(backing))
    }
}

/// What a journal directory on this host says about a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// A daemon has it locked.
    InUse,
    /// The rank is dead, and its journal waits to be recovered.
    Abandoned,
    /// The rank's journal is no longer there.
    Wiped,
}

pub struct JournalDir {
    path: PathBuf,
    binding: Binding,
    _lock: File,
}

impl JournalDir {
    /// Creates the directory if need be, and locks it.
    pub fn lock(path: &Path, backing: &Backing) -> Result<Self> {
        match Self::lock_once(path, backing) {
            // The last daemon removed it meanwhile.
            Err(error) if error.is_missing() => Self::lock_once(path, backing),
            locked => locked,
        }
    }

    fn lock_once(path: &Path, backing: &Backing) -> Result<Self> {
        let doing = || format!("cannot use the journal directory {path:?}");
        DirBuilder::new().recursive(true).mode(0o700).create(path).context(doing)?;
        let path = fs::canonicalize(path).context(doing)?;
        let (owner, user) =
            (fs::metadata(&path).context(doing)?.uid(), rustix::process::geteuid().as_raw());
        if owner != user {
            let message = format!(
                "journal {path:?} belongs to user id {owner}, not {user}; pass another --journal-dir"
            );
            return Err(Error::new(Errno::ACCESS, message));
        }
        if !path.join(LOCK).exists() && fs::read_dir(&path).context(doing)?.next().is_some() {
            let message =
                format!("{path:?} is not empty and is not a journal; pass another --journal-dir");
            return Err(Error::new(Errno::NOTEMPTY, message));
        }
        let mut lock = private().create(true).open(path.join(LOCK)).context(doing)?;
        if lock.try_lock().is_err() {
            let pid = fs::read_to_string(path.join(LOCK)).unwrap_or_default();
            let message = format!(
                "journal {path:?} is in use by process {}; pass another --journal-dir",
                pid.trim()
            );
            return Err(Error::new(Errno::BUSY, message));
        }
        if lock.metadata().context(doing)?.nlink() == 0 {
            return Err(Error::new(Errno::NOENT, format!("journal {path:?} was removed")));
        }
        lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id())).context(doing)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).context(doing)?;

        let backing_path = backing.path().to_string_lossy().into_owned();
        let binding = match read_binding(&path)? {
            Some(binding) if !binding.is_to(backing) => {
                let message = format!(
                    "journal {path:?} belongs to another backing, last seen at {:?}; pass another --journal-dir",
                    binding.backing_path
                );
                return Err(Error::new(Errno::INVAL, message));
            }
            Some(binding) => Binding { backing: backing.id(), backing_path, ..binding },
            None => {
                Binding { version: VERSION, backing: backing.id(), backing_path, ranks: Vec::new() }
            }
        };
        Ok(Self { path, binding, _lock: lock })
    }

    /// Whether `path` holds a journal at all.
    pub fn exists(path: &Path) -> bool {
        path.join(BINDING).exists()
    }

    /// Whether `path` holds a journal that was last used with this backing, where it is now.
    pub fn belongs_to(path: &Path, backing: &Backing) -> Result<bool> {
        Ok(read_binding(path)?.is_some_and(|it| it.is_to(backing) && it.has_path_of(backing)))
    }

    /// The backing's path at the journal's last use, and the ranks whose records may be in it.
    pub fn last_use(path: &Path) -> Option<(PathBuf, Vec<RankId>)> {
        read_binding(path).ok()?.map(|binding| (binding.backing_path.into(), binding.ranks))
    }

    /// Whether a daemon has the directory.
    pub fn is_locked(path: &Path) -> Result<bool> {
        let lock = File::open(path.join(LOCK));
        Ok(lock.context(|| format!("cannot open the lock of {path:?}"))?.try_lock_shared().is_err())
    }

    pub fn occupancy(path: &Path, rank: RankId) -> Result<Occupancy> {
        if read_binding(path)?.is_none_or(|binding| !binding.ranks.contains(&rank)) {
            return Ok(Occupancy::Wiped);
        }
        Ok(if Self::is_locked(path)? { Occupancy::InUse } else { Occupancy::Abandoned })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ranks(&self) -> &[RankId] {
        &self.binding.ranks
    }

    pub fn set_ranks(&mut self, ranks: Vec<RankId>) -> Result<()> {
        self.binding.ranks = ranks;
        let (temp, file) = (self.path.join("journal.new"), self.path.join(BINDING));
        let written = (|| {
            let mut new = private().create(true).truncate(true).open(&temp)?;
            new.write_all(&serde_json::to_vec(&self.binding)?)?;
            new.sync_data()?;
            fs::rename(&temp, &file)
        })();
        written.context(|| format!("cannot write {file:?}"))
    }

    /// Maps the journal for `rank`. A damaged segment is also copied aside, for inspection.
    pub fn open(&self, max_size: u64, rank: RankId, host: Host) -> Result<(Journal, Vec<Damage>)> {
        let storage = Files(self.path.clone());
        let mut segments = Vec::new();
        for number in self.numbers(SEGMENT)? {
            let path = storage.path(number);
            let memory = private()
                .open(&path)
                .and_then(|file| map(&file))
                .context(|| format!("cannot map {path:?}"))?;
            segments.push((number, memory));
        }
        let geometry = Geometry::for_size(max_size);
        let (journal, damage) = Journal::open_with_lanes(
            Lanes::open(&self.path, self.numbers(lanes::RING)?)?,
            Box::new(storage.clone()),
            geometry,
            segments,
            (rank, host, Stamp::now()),
        )?;
        for found in damage.chunk_by(|a, b| a.segment == b.segment) {
            let copy = self.path.join(format!("damaged.{rank}.{}", found[0].segment));
            fs::copy(storage.path(found[0].segment), &copy)
                .context(|| format!("cannot save {copy:?}"))?;
        }
        journal.trim();
        Ok((journal, damage))
    }

    /// Removes a journal that is wholly merged, which leaves the directory free for any backing.
    pub fn clear(&self) -> Result<()> {
        self.numbers(lanes::RING)?.into_iter().for_each(|number| lanes::remove(&self.path, number));
        for number in self.numbers(SEGMENT)? {
            Files(self.path.clone()).remove(number);
        }
        fs::remove_file(self.path.join(BINDING))
            .context(|| format!("cannot clear the journal {:?}", self.path))
    }

    /// Removes a directory that was cleared, with the daemon's own `files`, unless it is in use again.
    /// Anything else in it keeps it.
    pub fn remove(path: &Path, files: &[&str]) -> Result<()> {
        let lock = File::open(path.join(LOCK))?;
        if lock.try_lock().is_err() || Self::exists(path) {
            return Ok(());
        }
        let entries = fs::read_dir(path)?.collect::<std::io::Result<Vec<_>>>()?;
        let entries: Vec<_> = entries.iter().filter(|entry| entry.file_name() != LOCK).collect();
        if !entries.iter().all(|entry| files.iter().any(|name| entry.file_name() == *name)) {
            return Ok(());
        }
        for entry in entries {
            match entry.file_type()?.is_dir() {
                true => fs::remove_dir_all(entry.path())?,
                false => fs::remove_file(entry.path())?,
            }
        }
        // Last, since a directory with files and no lock is refused as somebody else's.
        fs::remove_file(path.join(LOCK))?;
        Ok(fs::remove_dir(path)?)
    }

    /// Keeps the files from looking unused to whatever cleans `/var/tmp` by age.
    pub fn freshen(path: &Path) -> Result<()> {
        let doing = || format!("cannot touch the journal {path:?}");
        let touched = fs::metadata(path.join(LOCK)).and_then(|meta| meta.modified());
        if touched.context(doing)?.elapsed().is_ok_and(|age| age < FRESH_FOR) {
            return Ok(());
        }
        for entry in fs::read_dir(path).context(doing)? {
            match rustix::fs::utimensat(CWD, entry?.path(), &TOUCH, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => {}
                touched => touched.context(doing)?,
            }
        }
        Ok(())
    }

    /// The numbers of the files of one kind.
    fn numbers(&self, kind: &str) -> Result<Vec<u32>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.path)
            .context(|| format!("cannot list the journal {:?}", self.path))?
        {
            let name = entry?.file_name();
            numbers.extend(
                name.to_str().and_then(|name| name.strip_prefix(kind)?.parse::<u32>().ok()),
            );
        }
        Ok(numbers)
    }
}

fn read_binding(dir: &Path) -> Result<Option<Binding>> {
    let file = dir.join(BINDING);
    let text = match fs::read(&file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        text => text.context(|| format!("cannot read {file:?}"))?,
    };
    let binding: Binding = serde_json::from_slice(&text)
        .map_err(|error| Error::damaged(format!("{file:?} is damaged: {error}")))?;
    if binding.version > VERSION {
        return Err(too_new(format_args!("journal {dir:?} (format version {})", binding.version)));
    }
    Ok(Some(binding))
}
