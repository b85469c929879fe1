//! Outlasts the purges of a scratch filesystem, which remove old files and empty directories one by one.

use std::collections::HashSet;
use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{self, AtFlags};

use super::dirents::names_in;
use super::root::{DESCRIPTION, Description, KEY, write_new};
use super::{Backing, random_bytes};
use crate::format::layout::{DIRS, FILES, Name, POINTERS, READERS, SPILLS};
use crate::format::listing::Item;
use crate::{Context, FileKey, RankId, Result};

/// State that is older than this is touched.
const FRESH_FOR: Duration = Duration::from_secs(3600);
/// How long a mount waits for the losses in a large backing to be counted.
const COUNTING_TIME: Duration = Duration::from_secs(10);

/// What a purge took from `.plait/`.
#[derive(Debug)]
pub struct Purge {
    /// The entries at its top that this process has made again.
    remade: Vec<&'static str>,
    /// How many files' indexes and pointers are gone, if they were counted.
    losses: Option<Result<(usize, usize)>>,
}

impl fmt::Display for Purge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "made again what was purged from .plait: {}", self.remade.join(", "))?;
        match &self.losses {
            None => Ok(()),
            // A purge of empty directories removes the evidence.
            Some(Ok((histories, pointers))) => write!(
                f,
                "; at least {histories} files have lost their history, and {pointers} their shared \
                 pointer; their contents are unaffected"
            ),
            Some(Err(error)) => write!(f, "; files may have lost their history too ({error})"),
        }
    }
}

impl Backing {
    /// The entries that the top of `.plait/` should have, and lacks.
    fn lacking(&self) -> Result<Vec<&'static str>> {
        let names = names_in(&self.state, ".")
            .context(|| format!("cannot list .plait in {:?}", self.path()))?;
        let all = [DESCRIPTION, KEY].into_iter().chain(DIRS);
        Ok(all.filter(|wanted| names.iter().all(|name| name != wanted)).collect())
    }

    /// The entries at the top of `.plait/` that a purge has taken.
    pub fn purged(&self) -> Result<Vec<&'static str>> {
        Ok(self.lacking()?.into_iter().filter(|name| is_always_made(name)).collect())
    }

    /// Makes what the top of `.plait/` lacks: from memory if it was ever read, and otherwise anew.
    pub fn mend(&self) -> Result<Option<Purge>> {
        let mut remade = Vec::new();
        for name in self.lacking()? {
            let made = match name {
                DESCRIPTION => {
                    let known = self.description.get().map(|(_, text)| text.clone());
                    self.place(
                        name,
                        &known.unwrap_or_else(|| Description::fresh(true, None).text()),
                    )?
                }
                KEY => self.place(name, &self.key.get().copied().unwrap_or_else(random_bytes))?,
                // A full backing must still mount. Whatever needs the directory will say so.
                _ => fs::mkdirat(&self.state, name, self.audience.dir_mode()).is_ok(),
            };
            if made {
                fs::fsync(&self.state).context(|| format!("cannot sync {}", Name::top(name)))?;
                remade.extend(is_always_made(name).then_some(name));
            }
        }
        self.read_description()?;
        // Ranks that start together leave the counting to those that won a file.
        let counts = remade.iter().any(|name| !DIRS.contains(name));
        let losses = counts.then(|| self.count_losses());
        Ok((!remade.is_empty()).then_some(Purge { remade, losses }))
    }

    /// Makes a whole file appear, unless another rank is first. Says whether this one was.
    fn place(&self, name: &'static str, bytes: &[u8]) -> Result<bool> {
        let temp = format!(".{name}.{:x}", u64::from_le_bytes(random_bytes()));
        let linked =
            write_new(&self.state, &temp, bytes, self.audience.file_mode()).and_then(|()| {
                Ok(fs::linkat(&self.state, &temp, &self.state, name, AtFlags::empty())?)
            });
        let _ = fs::unlinkat(&self.state, &temp, AtFlags::empty());
        if linked.is_err() && !self.lacking()?.contains(&name) {
            return Ok(false);
        }
        let doing =
            || format!("{} is gone from {:?}; cannot make it", Name::top(name), self.path());
        linked.map(|()| true).context(doing)
    }

    fn count_losses(&self) -> Result<(usize, usize)> {
        let (mut histories, mut pointers) = (0, 0);
        let started = Instant::now();
        let in_time = |_: &FileKey| started.elapsed() < COUNTING_TIME;
        for key in self.keys_in(FILES)?.into_iter().take_while(in_time) {
            let listing = self.listing(key)?;
            histories += usize::from(listing.head().is_none() && listing.alias().is_none());
        }
        for key in self.keys_in(POINTERS)?.into_iter().take_while(in_time) {
            pointers += usize::from(self.list_if_any(&Name::pointer(key))?.is_empty());
        }
        Ok((histories, pointers))
    }
}

/// A backing that was full at its first mount may never have had the others.
fn is_always_made(name: &str) -> bool {
    ![POINTERS, READERS, SPILLS].contains(&name)
}

/// Keeps the state that one live rank depends on from looking unused.
///
/// The time of `backing.json` sets the pace, so that most calls cost two `statx`. The first rank to find
/// it old touches it, and all that is shared. Every rank that then sees it changed touches its own.
pub struct Freshener {
    rank: RankId,
    /// That time, as last seen, and the joined files that have been looked at since it changed.
    pace: Option<SystemTime>,
    done: HashSet<FileKey>,
    /// This rank has touched `backing.json`, and not yet all the rest.
    owes_shared: bool,
}

impl Freshener {
    pub fn new(rank: RankId) -> Self {
        Self { rank, pace: None, done: HashSet::new(), owes_shared: false }
    }

    /// `now` is on the backing's clock, and `joined` are the files that the rank has joined.
    pub fn freshen(
        &mut self,
        backing: &Backing,
        now: SystemTime,
        joined: HashSet<FileKey>,
    ) -> Result<()> {
        let is_old = |time: SystemTime| time + FRESH_FOR < now;
        let freshen = |name: Name| {
            let touch = || match backing.modified(&name)? {
                time if is_old(time) => backing.touch(&name),
                time => Ok(time),
            };
            backing.unless_absent(&name, touch).map(drop)
        };
        freshen(Name::stage(self.rank))?;
        let mut pace = backing.modified(&Name::top(DESCRIPTION))?;
        if is_old(pace) {
            self.owes_shared = true;
            pace = backing.touch(&Name::top(DESCRIPTION))?;
        }
        if self.pace.replace(pace) != Some(pace) {
            self.done.clear();
        }
        let freshen_state = |key| {
            let listing = backing.listing(key)?;
            // The other entries are links to the user's file, and have its times.
            let is_own = |item: &&Item| matches!(item, Item::Head(_) | Item::Alias { .. });
            let own = listing.items.iter().filter(is_own).map(|item| Name::item(key, *item));
            // Proving that a state is gone would list all the others.
            let dir = (!listing.is_empty()).then(|| Name::state(key));
            own.chain(dir).try_for_each(freshen).map(|()| listing.pin())
        };
        self.done.retain(|key| joined.contains(key));
        for key in &joined - &self.done {
            if let Some(moved) = freshen_state(key)?.filter(|pin| pin.inode != key.0) {
                freshen_state(FileKey(moved.inode))?;
            }
            self.done.insert(key);
        }
        if self.owes_shared {
            [".", KEY].into_iter().chain(DIRS).map(Name::top).try_for_each(freshen)?;
            for dir in backing.keys_in(POINTERS)?.into_iter().map(Name::pointer) {
                backing.list_if_any(&dir)?.iter().try_for_each(|name| freshen(dir.join(name)))?;
                freshen(dir)?;
            }
        }
        self.owes_shared = false;
        Ok(())
    }
}
