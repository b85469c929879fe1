//! The filesystem in memory. A change says whether POSIX allows it, and is told when the real one began.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::ops::{Index, IndexMut, RangeInclusive};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

pub const TOP: usize = 0;

/// The kernel's clock for files lags by up to a tick of 10 ms, and ranks agree to within a few more.
const CLOCK_ERROR: Duration = Duration::from_millis(20);

/// A directory, and a name in it.
pub type Place = (usize, &'static str);

pub struct Inode {
    is_dir: bool,
    pub bytes: Vec<u8>,
    pub entries: BTreeMap<&'static str, usize>,
    /// The rank that last appended to it.
    pub appender: Option<usize>,
    /// From the start to the end of the call that last changed it.
    modified: RangeInclusive<SystemTime>,
}

/// An inode's position is never used again.
pub struct Tree(Vec<Inode>);

impl Inode {
    fn new(is_dir: bool, began: SystemTime) -> Self {
        let (bytes, entries, appender) = Default::default();
        Self { is_dir, bytes, entries, appender, modified: began..=SystemTime::now() }
    }
}

impl Tree {
    pub fn new(began: SystemTime) -> Self {
        Self(vec![Inode::new(true, began)])
    }

    pub fn find(&self, (dir, name): Place) -> Option<usize> {
        self[dir].entries.get(name).copied()
    }

    pub fn names(&self, dir: usize) -> Vec<&'static str> {
        self[dir].entries.keys().copied().collect()
    }

    fn places(&self, inode: usize) -> impl Iterator<Item = Place> {
        self.0.iter().enumerate().flat_map(move |(dir, Inode { entries, .. })| {
            entries.iter().filter(move |(_, it)| **it == inode).map(move |(name, _)| (dir, *name))
        })
    }

    /// None for a directory that was removed.
    pub fn path(&self, dir: usize) -> Option<PathBuf> {
        if dir == TOP {
            return Some(PathBuf::new());
        }
        let (parent, name) = self.places(dir).next()?;
        Some(self.path(parent)?.join(name))
    }

    /// Those that have not been removed.
    pub fn dirs(&self) -> Vec<usize> {
        (0..self.0.len()).filter(|dir| self[*dir].is_dir && self.path(*dir).is_some()).collect()
    }

    /// Gives the contents to change.
    pub fn change(&mut self, inode: usize, began: SystemTime) -> &mut Vec<u8> {
        self[inode].modified = began..=SystemTime::now();
        &mut self[inode].bytes
    }

    pub fn link(&mut self, place @ (dir, name): Place, inode: usize, began: SystemTime) -> bool {
        let free = self.path(dir).is_some() && self.find(place).is_none();
        if free {
            self[dir].entries.insert(name, inode);
            self.change(dir, began);
        }
        free
    }

    pub fn make(&mut self, place: Place, is_dir: bool, began: SystemTime) -> Option<usize> {
        let inode = self.0.len();
        self.link(place, inode, began).then(|| self.0.push(Inode::new(is_dir, began)))?;
        Some(inode)
    }

    pub fn remove(&mut self, place @ (dir, name): Place, began: SystemTime) -> bool {
        let removable = self.find(place).is_some_and(|inode| self[inode].entries.is_empty());
        if removable {
            self[dir].entries.remove(name);
            self.change(dir, began);
        }
        removable
    }

    /// Both names must be for the same kind of file, and `to` not below `from`.
    pub fn rename(&mut self, from: Place, to: Place, began: SystemTime) -> bool {
        let Some(inode) = self.find(from) else { return false };
        if self.find(to) == Some(inode) {
            return true;
        }
        self.remove(to, began);
        let moved = self.link(to, inode, began);
        if moved {
            self[from.0].entries.remove(from.1);
            self.change(from.0, began);
        }
        moved
    }

    #[track_caller]
    pub fn check(&self, inode: usize, shown: &Metadata, at: &str) {
        let Inode { is_dir, bytes, modified, .. } = &self[inode];
        assert_eq!(shown.is_dir(), *is_dir, "{at}");
        if *is_dir {
            assert_eq!(shown.nlink() > 0, self.path(inode).is_some(), "{at}: whether it is there");
        } else {
            assert_eq!(shown.nlink(), self.places(inode).count() as u64, "{at}: links");
            assert_eq!(shown.len(), bytes.len() as u64, "{at}: size");
        }
        let time = shown.modified().unwrap();
        let allowed = *modified.start() - CLOCK_ERROR..=*modified.end() + CLOCK_ERROR;
        assert!(allowed.contains(&time), "{at}: mtime is {time:?}, not in {modified:?}");
    }
}

impl Index<usize> for Tree {
    type Output = Inode;

    fn index(&self, inode: usize) -> &Inode {
        &self.0[inode]
    }
}

impl IndexMut<usize> for Tree {
    fn index_mut(&mut self, inode: usize) -> &mut Inode {
        &mut self.0[inode]
    }
}
