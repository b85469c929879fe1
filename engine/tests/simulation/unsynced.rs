//! The changes of names that the server has made, but could still lose in a crash.
//!
//! Only a sync orders them. Any may be lost while a later one is kept, unless the later one needs it.

use crate::server::Handle;
use crate::world::Time;

/// A name that came to lead elsewhere.
#[derive(Debug)]
pub struct Entry {
    pub dir: Handle,
    pub name: String,
    pub before: Option<Handle>,
    pub after: Option<Handle>,
}

/// One atomic change, with the daemon that made it. A change with no author is durable at once.
#[derive(Debug)]
pub struct Change {
    pub author: Option<(usize, Time)>,
    pub entries: Vec<Entry>,
}

impl Change {
    fn removes(&self, dir: Handle) -> bool {
        self.entries.iter().any(|entry| entry.before == Some(dir))
            && !self.entries.iter().any(|entry| entry.after == Some(dir))
    }

    /// It changes the same name, is in a directory that `earlier` named, or removes one that that emptied.
    fn needs(&self, earlier: &Self) -> bool {
        earlier.entries.iter().any(|old| {
            let builds_on = |new: &Entry| {
                (new.dir == old.dir && new.name == old.name) || Some(new.dir) == old.after
            };
            self.entries.iter().any(builds_on) || self.removes(old.dir)
        })
    }

    pub fn is_in(&self, dir: Handle) -> bool {
        self.entries.iter().any(|entry| entry.dir == dir)
    }
}

/// Oldest first.
#[derive(Default)]
pub struct Unsynced(Vec<Change>);

impl Unsynced {
    pub fn push(&mut self, change: Change) {
        let durable = change.author.is_none();
        self.0.push(change);
        if durable {
            self.sync(|change| change.author.is_none());
        }
    }

    /// Makes the chosen changes durable, with all that they need.
    pub fn sync(&mut self, chosen: impl Fn(&Change) -> bool) {
        let mut durable: Vec<Change> = Vec::new();
        for number in (0..self.0.len()).rev() {
            let change = &self.0[number];
            if chosen(change) || durable.iter().any(|later| later.needs(change)) {
                durable.push(self.0.remove(number));
            }
        }
    }

    /// Gives the chosen changes, with all that need them. The rest become durable.
    pub fn lose(&mut self, mut chosen: impl FnMut(&Change) -> bool) -> Vec<Change> {
        let mut lost: Vec<Change> = Vec::new();
        for change in std::mem::take(&mut self.0) {
            if chosen(&change) || lost.iter().any(|earlier| change.needs(earlier)) {
                lost.push(change);
            }
        }
        lost
    }

    /// The inodes that a crash could give a name back to.
    pub fn removed(&self) -> impl Iterator<Item = Handle> {
        self.0.iter().flat_map(|change| &change.entries).filter_map(|entry| entry.before)
    }
}
