//! Makes a copy of a backing into a backing of its own, by filing its state under its own inode numbers.
//!
//! Ranks that start together all do it, and one may die or be suspended at any point. So each step is a rename that
//! only one can make, or the removal of a name that is never used again. No main file is changed.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rustix::io::Errno;
use walkdir::WalkDir;

use super::copies::{Candidate, Orphan, Orphans, copied_dirs, keyed};
use crate::backing::{Backing, Op, random_bytes};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Birth, State};
use crate::format::index::Entry;
use crate::format::label::Label;
use crate::format::layout::{FILES, LOST, Name, PEERS, POINTERS, STAGE, STATE_DIR};
use crate::format::listing::{Head, Item};
use crate::format::position::Position;
use crate::{BackingId, Context, Error, FileKey, RankId, Result};

/// An entry that keeps a directory from being empty, so that no other is renamed over it.
const STOPPER: &str = "copied";
/// How often a rank starts again because another has filed what it was looking at, and how long it waits first.
const MAX_TRIES: u32 = 3600;
const PAUSE: Duration = Duration::from_millis(250);

/// What this rank did for a copy.
#[derive(Debug, Default)]
pub struct Adoption {
    histories: usize,
    pointers: usize,
    /// Of the files that were being appended to.
    active: usize,
    lost_histories: usize,
    lost_pointers: usize,
}

impl fmt::Display for Adoption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { histories, pointers, active, lost_histories, lost_pointers } = *self;
        write!(
            f,
            "this is a copy of a backing; it keeps {histories} histories and {pointers} pointers"
        )?;
        let troubles = [
            (active, "files were active when copied, and may lack records or end in NULs"),
            (lost_histories, "indexes fit no file, and are in lost+found"),
            (lost_pointers, "pointers fit no file, so any such queue starts again"),
        ];
        let mut troubles = troubles.iter().filter(|(count, _)| *count > 0);
        troubles.try_for_each(|(count, what)| write!(f, "; {count} {what}"))
    }
}

struct Adopter<'a> {
    backing: &'a Backing,
    done: Adoption,
}

/// Afterwards the backing must be opened again, for its new id.
pub fn adopt(backing: &Backing) -> Result<Adoption> {
    let mut adopter = Adopter { backing, done: Adoption::default() };
    let doing = || format!("cannot take over the state of {:?}, which is a copy", backing.path());
    adopter.run().context(doing).map(|()| adopter.done)
}

impl Adopter<'_> {
    fn run(&mut self) -> Result<()> {
        let backing = self.backing;
        let mut strangers = Vec::new();
        for dir in [PEERS, STAGE].map(Name::top) {
            strangers.extend(backing.list_if_any(&dir)?.iter().map(|name| dir.join(name)));
        }
        // No rank of the copy starts before it has its id, so if it has none yet, those are the original's.
        if !backing.is_as_described()? {
            return Ok(());
        }
        strangers.iter().try_for_each(|name| backing.remove_entry(name).map(drop))?;
        [FILES, POINTERS].into_iter().try_for_each(|top| self.move_aside(top))?;
        self.adopt_labelled()?;
        let mut tries = 1..MAX_TRIES;
        while let Err(error) = self.adopt_states() {
            if error.errno() != Errno::AGAIN || tries.next().is_none() {
                return Err(error);
            }
            // Another rank is ahead.
            std::thread::sleep(PAUSE);
            if !backing.is_as_described()? {
                return Ok(());
            }
        }
        self.clear_rest()?;
        backing.part_from_original(self.agreed_id()?)
    }

    /// The first rank's choice is the name of the one entry in a directory.
    fn agreed_id(&self) -> Result<BackingId> {
        let id = u128::from_le_bytes(random_bytes());
        let (temp, dir) = (Name::temp(RankId(id), 0), self.backing.copied_dir()?.join("id"));
        self.perform(Op::MakeDir(temp.clone()))?;
        self.perform(Op::empty(temp.join(BackingId(id))))?;
        if !self.rename(&temp, &dir)? {
            self.backing.remove_entry(&temp.join(BackingId(id)))?;
            self.backing.remove_entry(&temp)?;
        }
        let agreed = self.backing.list(&dir)?.iter().find_map(|name| name.parse().ok());
        agreed.ok_or_else(|| Error::damaged(format!("{dir} has no id")))
    }

    fn perform(&self, op: Op) -> Result<()> {
        self.backing.perform(&op).map(drop)
    }

    fn make_dir(&self, dir: Name) -> Result<()> {
        self.perform(Op::MakeDir(dir.clone()))
            .or_else(|error| self.perform(Op::Lookup(dir)).map_err(|_| error))
    }

    /// Says whether it did. It does not if `from` is gone, or `to` is a directory with entries.
    fn rename(&self, from: &Name, to: &Name) -> Result<bool> {
        let rename = Op::Rename { from: from.clone(), to: to.clone() };
        match self.backing.ask(async |store| store.on(from, rename).await) {
            Err(error) if matches!(error.errno(), Errno::EXIST | Errno::NOTEMPTY) => Ok(false),
            renamed => Ok(renamed?.found().is_some()),
        }
    }

    /// An old number may be another file's new one, so all that is old goes out of the way first.
    fn move_aside(&self, top: &'static str) -> Result<()> {
        let (aside, dir) = (self.backing.copied_dir()?, Name::top(top));
        self.make_dir(aside.clone())?;
        let stopped = self.perform(Op::empty(dir.join(STOPPER)));
        if self.backing.list_if_any(&aside.join(top))?.is_empty() {
            stopped?;
            self.rename(&dir, &aside.join(top))?;
        }
        self.perform(Op::SyncName(aside.join(top)))?;
        self.make_dir(dir.clone())?;
        // It is this rank's, if another had moved the old directory already.
        self.backing.remove_entry(&dir.join(STOPPER))?;
        self.perform(Op::SyncName(dir))
    }

    fn adopt_states(&mut self) -> Result<()> {
        let orphans = Orphans::gather(self.backing)?;
        // Nothing is filed until all are matched, since an index that has gone loses every contest.
        let mut paths = HashMap::new();
        for number in 0..orphans.all.len() {
            paths.extend(orphans.file_of(number)?.map(|main| (number, main.path)));
        }
        let strays = (0..orphans.all.len()).filter(|number| !paths.contains_key(number));
        let lens: HashSet<_> = strays.map(|it| orphans.all[it].state.len).collect();
        let taken: HashSet<_> = paths.values().cloned().collect();
        let depth = if lens.is_empty() { 0 } else { usize::MAX };
        let tree = WalkDir::new(self.backing.path()).same_file_system(true).max_depth(depth);
        let mut renamed = HashMap::new();
        // An index whose file the walk misses goes to `lost+found`.
        for entry in tree.into_iter().filter_entry(|it| it.file_name() != STATE_DIR).flatten() {
            let path =
                entry.path().strip_prefix(self.backing.path()).expect("the walk stays inside");
            let path = path.as_os_str().as_bytes();
            let may_fit = entry.metadata().is_ok_and(|it| it.is_file() && lens.contains(&it.len()));
            if may_fit
                && !taken.contains(path)
                && let Some(main) = Candidate::at(self.backing, path)?
            {
                let found = orphans.renamed_to(&main, |number| Ok(!paths.contains_key(&number)))?;
                renamed.extend(found.map(|number| (number, main.path)));
            }
        }
        for (number, path) in paths.into_iter().chain(renamed) {
            let orphan = &orphans.all[number];
            if orphan.dir != Name::state(orphan.listing.key)
                && let Some(main) = Candidate::at(self.backing, &path)?
            {
                self.adopt_state(orphan, &main)?;
            }
        }
        if !orphans.superseded.is_empty() {
            self.perform(Op::SyncDir(Name::top(FILES)))?;
        }
        orphans.superseded.iter().try_for_each(|name| self.backing.remove_entry(name).map(drop))
    }

    /// The index is copied, since it may be a hard link to the original's.
    fn adopt_state(&mut self, orphan: &Orphan, main: &Candidate) -> Result<()> {
        let Orphan { dir, listing, head: old, state } = orphan;
        let (from, key) = (orphan.name(), FileKey(main.inode));
        let pointer = dir.split().0.split().0.join(POINTERS).join(listing.key.0);
        // A file that has moved to a fresh inode keeps a pointer with its first birth.
        let birth = if listing.key.0 == state.inode { state.birth } else { Birth::Unknown };
        if let Some(position) = self.position(&pointer)?.filter(|it| !it.birth.contradicts(birth)) {
            self.adopt_pointer(&pointer, &position, main)?;
        }
        let (rank, at) = (RankId(u128::from_le_bytes(random_bytes())), state.index_len);
        let (id, epoch) = (old.id, old.epoch.next());
        let snapshot = Entry::Snapshot(State {
            id,
            epoch,
            inode: main.inode,
            birth: main.birth,
            path: main.path.clone(),
            pin: None,
            members: Vec::new(),
            unconfirmed: Vec::new(),
            ..state.clone()
        });
        let head = Item::Head(Head { at, ..Head::first(id, epoch, rank) });
        let fill = async |temp: &Name| {
            self.perform(Op::Copy { from: from.clone(), to: temp.join(head), range: 0..at })?;
            Ok(Some(Op::write(temp.join(head), at, snapshot.encode())))
        };
        let place = (key, Name::temp(rank, 0));
        let placed = self.backing.ask(async |store| store.place_state(place, &[head], fill).await);
        let placed = placed.or_else(|error| orphan.index(self.backing).and(Err(error)))?;
        self.done.histories += usize::from(placed);
        self.done.active += usize::from(placed && listing.is_active());
        // Otherwise another index has the file, as through a second hard link.
        if self.backing.listing(key)?.head().is_some_and(|head| head.id == id) {
            self.perform(Op::SyncName(Name::state(key)))?;
            self.backing.remove_entry(&from)?;
        }
        Ok(())
    }

    fn position(&self, dir: &Name) -> Result<Option<Position>> {
        let names = self.backing.list_if_any(dir)?;
        let positions = names.iter().filter_map(|name| Position::parse(name).ok());
        Ok(positions.max_by_key(|position| position.serial))
    }

    /// A birth that is unknown fits the new file as well as the old, and the next move notes the new one.
    fn adopt_pointer(&mut self, dir: &Name, old: &Position, main: &Candidate) -> Result<()> {
        let (new, to) =
            (Position { birth: Birth::Unknown, ..old.clone() }, Name::pointer(FileKey(main.inode)));
        self.rename(&dir.join(old), &dir.join(new))?;
        if self.rename(dir, &to)? {
            self.done.pointers += 1;
            self.perform(Op::SyncDir(to.clone()))?;
            self.perform(Op::SyncName(to))?;
        }
        Ok(())
    }

    /// The pointers of files that have no state. They come first, since an index may fit such a file by chance.
    fn adopt_labelled(&mut self) -> Result<()> {
        let backing = self.backing;
        for top in copied_dirs(backing, POINTERS)? {
            for (_, dir) in keyed(backing, &top)? {
                let Some(position) = self.position(&dir)? else { continue };
                let name = dir.join(&position);
                let stored =
                    backing.unless_absent(&name, || backing.read(&name, 0, Label::MAX_LEN))?;
                if let Some(label) = stored.and_then(|bytes| Label::decode(&bytes).ok())
                    && let Some(main) = Candidate::at(backing, &label.path)?
                    && Label::of(main.path.clone(), &main.file)? == label
                {
                    self.adopt_pointer(&dir, &position, &main)?;
                }
            }
        }
        Ok(())
    }

    fn clear_rest(&mut self) -> Result<()> {
        for top in
            [copied_dirs(self.backing, FILES)?, copied_dirs(self.backing, POINTERS)?].concat()
        {
            for (_, dir) in keyed(self.backing, &top)? {
                for name in self.backing.list_if_any(&dir)? {
                    if let Some(Item::Head(head)) = Item::parse(&name) {
                        let to = Name::top(LOST).join(format_args!("index.{}", head.id));
                        self.done.lost_histories +=
                            usize::from(self.rename(&dir.join(&name), &to)?);
                    }
                    let removed = self.backing.remove_entry(&dir.join(&name))?;
                    self.done.lost_pointers +=
                        usize::from(removed && Position::parse(&name).is_ok());
                }
                self.backing.remove_entry(&dir)?;
            }
        }
        Ok(())
    }
}
