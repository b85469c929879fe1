//! Finds a file's index in a copy of a backing, where state is still filed under the original's inode numbers.
//!
//! An index belongs to the file at its recorded path, if their checksums agree. A rename at rest does not reach the
//! index, so one that has no such file belongs to any that has just its length, and agrees in every record tried.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::outline::{Outline, outline};
use super::survey::Survey;
use super::view::{Index, stat};
use super::walk::Walk;
use super::{Contents, Extent, Query, Source, Span};
use crate::backing::group::READ_WRITE;
use crate::backing::{Backing, Standing, birth_of};
use crate::format::frame::{Birth, State};
use crate::format::index::Entry;
use crate::format::layout::{COPIED, FILES, Name};
use crate::format::listing::{Head, Item, Listing, Phase};
use crate::{Error, FileId, FileKey, Result};

/// The records that start in so much of each end of a file are tried.
const SAMPLE: u64 = 64 << 10;

/// A file's state that has yet to be matched with its file.
pub struct Orphan {
    pub dir: Name,
    pub listing: Listing,
    pub head: Head,
    /// The last snapshot, with the length that later entries give the file, and where they end.
    pub state: State,
}

/// A regular file of the backing.
pub struct Candidate {
    pub file: File,
    pub path: Vec<u8>,
    pub inode: u64,
    pub birth: Birth,
    pub len: u64,
}

/// Better ones are greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    flawless: bool,
    same_len: bool,
    sound: u64,
    damaged: u64,
}

pub struct Orphans<'a> {
    backing: &'a Backing,
    pub all: Vec<Orphan>,
    /// Indexes that have been filed anew, and not yet removed.
    pub superseded: Vec<Name>,
    by_path: HashMap<Vec<u8>, Vec<usize>>,
    by_len: HashMap<u64, Vec<usize>>,
}

/// The entries of a directory that are named after inodes.
pub fn keyed(backing: &Backing, dir: &Name) -> Result<Vec<(FileKey, Name)>> {
    let names = backing.list_if_any(dir)?;
    Ok(names
        .iter()
        .filter_map(|name| Some((FileKey(name.parse().ok()?), dir.join(name))))
        .collect())
}

impl Candidate {
    /// None if the path leads to no regular file that this user may read, and any group of the backing may write.
    pub fn at(backing: &Backing, path: &[u8]) -> Result<Option<Self>> {
        let place = Path::new(OsStr::from_bytes(path));
        let Some((dir, name)) = place.parent().zip(place.file_name()) else { return Ok(None) };
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || {
            let file = fs::openat(backing.open_beneath(dir)?, name, flags, Mode::empty())?;
            backing.audience().ensure(READ_WRITE, &file)?;
            Ok(file)
        };
        let absent = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::NXIO, Errno::ACCESS];
        let opened: Result<_> = open();
        match opened {
            Err(error) if absent.contains(&error.errno()) => Ok(None),
            opened => Self::of(opened?.into(), path),
        }
    }

    fn of(file: File, path: &[u8]) -> Result<Option<Self>> {
        let stat = stat(&file)?;
        let (inode, birth, len) = (stat.stx_ino, birth_of(file.as_fd(), &stat), stat.stx_size);
        let regular = fs::FileType::from_raw_mode(stat.stx_mode.into()).is_file();
        Ok(regular.then(|| Self { file, path: path.into(), inode, birth, len }))
    }
}

impl Orphan {
    /// None if the directory has no index with a snapshot.
    fn read(backing: &Backing, (key, dir): (FileKey, Name)) -> Result<Option<Self>> {
        let listing = Listing::parse(key, &backing.list_if_any(&dir)?);
        let Some(head) = listing.head() else { return Ok(None) };
        let Some(index) = open_index(backing, &dir, head)? else { return Ok(None) };
        let mut state = None::<State>;
        for start in [head.at * u64::from(head.phase == Phase::Resting), 0] {
            if state.is_some() {
                break;
            }
            outline(&index.file, start..index.len, u64::MAX, |place, outline| {
                match (outline, &mut state) {
                    (Outline::Batches(run), Some(it)) => {
                        (it.len, it.indexed) = (run.bytes.end, true)
                    }
                    (Outline::Batches(_), None) => {}
                    (Outline::Other(entry), state) => match (*entry, state) {
                        (Entry::Snapshot(snapshot), state) => *state = Some(snapshot),
                        (Entry::Truncate { len }, Some(it)) => it.len = len,
                        _ => {}
                    },
                }
                state.iter_mut().for_each(|it| it.index_len = place.end);
                Ok(())
            })?;
        }
        Ok(state.map(|state| Self { dir, listing, head, state }))
    }

    /// Of its index.
    pub fn name(&self) -> Name {
        self.dir.join(Item::Head(self.head))
    }

    /// Fails with `EAGAIN` if a rank has taken it away.
    pub fn index(&self, backing: &Backing) -> Result<Index> {
        let gone = || Error::new(Errno::AGAIN, "a rank is filing this copy's state; try again");
        open_index(backing, &self.dir, self.head)?.ok_or_else(gone)
    }

    fn fit(&self, backing: &Backing, main: &Candidate) -> Result<Fit> {
        let index = self.index(backing)?;
        let survey = Survey::default().extended(&index.file, index.len)?;
        let mut contents = Contents::new(&main.file, Path::new(OsStr::from_bytes(&main.path)));
        let (len, mut fit) = (self.listing.visible_len(main.len), Fit::default());
        let tail = self.state.len.min(len).saturating_sub(SAMPLE).max(SAMPLE);
        for offsets in [0..SAMPLE, tail..tail.saturating_add(SAMPLE)] {
            let query = &Query { offsets, times: None };
            let walk = Walk { survey: &survey, len, settled: false, lacks_tail: false, query };
            walk.run(&index.file, &mut |span: Span<'_>| {
                if let Source::Appended(record) = span.source
                    && let Extent::Whole { crc } = record.extent
                {
                    let sound = contents.crc(span.bytes())? == crc;
                    *if sound { &mut fit.sound } else { &mut fit.damaged } += 1;
                }
                Ok(())
            })?;
        }
        Ok(Fit { flawless: fit.damaged == 0, same_len: main.len == self.state.len, ..fit })
    }

    /// Whether its file still has the inode that it was filed under.
    fn is_at_home(&self, backing: &Backing) -> Result<bool> {
        let is_it =
            |inode, birth: Birth| inode == self.state.inode && !birth.contradicts(self.state.birth);
        let pinned =
            self.listing.pin().and_then(|pin| backing.stat(&self.dir.join(Item::Pin(pin))).ok());
        Ok(pinned.is_some_and(|it| is_it(it.inode, it.birth))
            || Candidate::at(backing, &self.state.path)?
                .is_some_and(|it| is_it(it.inode, it.birth)))
    }
}

fn open_index(backing: &Backing, dir: &Name, head: Head) -> Result<Option<Index>> {
    let name = dir.join(Item::Head(head));
    let file = backing.unless_absent(&name, || backing.open_file(&name, OFlags::RDONLY))?;
    file.map(|file| Ok(Index { len: stat(&file)?.stx_size, file, head })).transpose()
}

impl<'a> Orphans<'a> {
    /// Those that a rank has filed anew are among them, since others must not take their files.
    pub fn gather(backing: &'a Backing) -> Result<Self> {
        let (mut by_id, mut superseded) = (BTreeMap::<FileId, Orphan>::new(), Vec::new());
        // `files` comes last: an index is there before it leaves its old place.
        for dir in copied_dirs(backing, FILES)?.into_iter().chain([Name::top(FILES)]) {
            for entry in keyed(backing, &dir)? {
                let Some(mut orphan) = Orphan::read(backing, entry)? else { continue };
                let Some(other) = by_id.get_mut(&orphan.head.id) else {
                    by_id.insert(orphan.head.id, orphan);
                    continue;
                };
                if other.head.epoch < orphan.head.epoch {
                    std::mem::swap(other, &mut orphan);
                }
                superseded.push(orphan.name());
            }
        }
        let (all, by_path, by_len) =
            (by_id.into_values().collect(), HashMap::new(), HashMap::new());
        let mut orphans = Self { backing, all, superseded, by_path, by_len };
        for (number, Orphan { state, .. }) in orphans.all.iter().enumerate() {
            orphans.by_path.entry(state.path.clone()).or_default().push(number);
            orphans.by_len.entry(state.len).or_default().push(number);
        }
        Ok(orphans)
    }

    /// The position of the best of those that were last seen at a file's path. Some damage may be its own.
    pub fn at_path(&self, main: &Candidate) -> Result<Option<usize>> {
        let mut best = None;
        for number in self.by_path.get(&main.path).into_iter().flatten() {
            let fit = self.all[*number].fit(self.backing, main)?;
            let will_do = fit.sound > fit.damaged || fit.flawless && fit.same_len;
            best = best.max(will_do.then_some((fit, *number)));
        }
        Ok(best.map(|(_, number)| number))
    }

    /// The position of the only one that may have been renamed to a file, among those that are `stray`.
    pub fn renamed_to(
        &self,
        main: &Candidate,
        stray: impl Fn(usize) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let mut found = Vec::new();
        for number in self.by_len.get(&main.len).into_iter().flatten() {
            if stray(*number)? {
                let fit = self.all[*number].fit(self.backing, main)?;
                found.extend((fit.flawless && fit.sound > 0).then_some(*number));
            }
        }
        Ok(found.pop().filter(|_| found.is_empty()))
    }

    /// The file that has an orphan's recorded path, if they belong together.
    pub fn file_of(&self, number: usize) -> Result<Option<Candidate>> {
        let Some(main) = Candidate::at(self.backing, &self.all[number].state.path)? else {
            return Ok(None);
        };
        Ok((self.at_path(&main)? == Some(number)).then_some(main))
    }

    pub fn of(&self, main: &Candidate) -> Result<Option<&Orphan>> {
        let found = match self.at_path(main)? {
            None => self.renamed_to(main, |number| Ok(self.file_of(number)?.is_none()))?,
            found => found,
        };
        Ok(found.map(|number| &self.all[number]))
    }
}

/// Each place to which a mount of a copy has moved `files` or `pointers`.
pub fn copied_dirs(backing: &Backing, top: &str) -> Result<Vec<Name>> {
    let names = backing.list(&Name::root())?.into_iter().filter(|name| name.starts_with(COPIED));
    Ok(names.map(|name| Name::root().join(name).join(top)).collect())
}

/// Whether a backing's state is filed under another's inode numbers. Where it does not know its home, no file
/// must be at its number, and one must be found at another.
pub fn is_copy(backing: &Backing) -> Result<bool> {
    match backing.standing()? {
        Standing::AtHome => return Ok(false),
        Standing::Copied => return Ok(true),
        Standing::Unchecked => {}
    }
    let mut copied = false;
    for entry in keyed(backing, &Name::top(FILES))? {
        let Some(orphan) = Orphan::read(backing, entry)? else { continue };
        if orphan.is_at_home(backing)? {
            copied = false;
            break;
        }
        if let Some(main) = Candidate::at(backing, &orphan.state.path)?.filter(|_| !copied) {
            copied = match orphan.fit(backing, &main) {
                Err(error) if error.errno() == Errno::AGAIN => false,
                fit => fit.map(|fit| fit.flawless && fit.sound > 0)?,
            };
        }
    }
    // Looked for last: the states that were read may be those that another rank has filed anew.
    let begun = backing.copied_dir()?;
    Ok(copied || backing.list(&Name::root())?.iter().any(|name| name == begun.split().1))
}
