//! The backing as its server has it: inodes, hard links, inode numbers that are used again, and what
//! of all that a crash would leave.

use std::collections::BTreeMap;

use plaitfs_engine::FileKey;
use plaitfs_engine::backing::{Anchor, Stat};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::{
    FILES, LOST, Name, PEERS, POINTERS, READERS, SPILLS, STAGE, TEMP,
};
use plaitfs_engine::format::listing::Listing;
use rustix::io::{Errno, Result};

use crate::unsynced::{Change, Entry, Unsynced};
use crate::world::Time;

/// Like an NFS file handle, and unlike an inode number, this never comes to mean another file.
pub type Handle = usize;

/// A directory and a name in it.
pub type Place<'a> = (Handle, &'a str);

/// The user's directory, and `.plait/`.
pub const TOP: Handle = 0;
pub const STATE: Handle = 1;

#[derive(Default)]
pub struct Inode {
    pub number: u64,
    pub links: u32,
    pub opens: u32,
    pub bytes: Vec<u8>,
    /// What stable storage has, if that differs. A later sync saves only its own bytes.
    stable: Option<Vec<u8>>,
    /// For a main file, or a copy of one: its place in the ledger.
    pub file: usize,
    pub entries: BTreeMap<String, Handle>,
    /// The old names of the entries that were renamed within this directory.
    pub renamed: Vec<String>,
}

impl Inode {
    pub fn is_alive(&self) -> bool {
        self.links + self.opens > 0
    }

    pub fn write(&mut self, offset: usize, new: &[u8], synced: bool) {
        self.change(synced, |bytes| {
            bytes.resize(bytes.len().max(offset + new.len()), 0);
            bytes[offset..][..new.len()].copy_from_slice(new);
        });
    }

    pub fn resize(&mut self, len: usize, synced: bool) {
        self.change(synced, |bytes| bytes.resize(len, 0));
    }

    fn change(&mut self, synced: bool, change: impl Fn(&mut Vec<u8>)) {
        match &mut self.stable {
            Some(stable) if synced => change(stable),
            None if !synced => self.stable = Some(self.bytes.clone()),
            _ => {}
        }
        change(&mut self.bytes);
    }

    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        let rest = self.bytes.get(offset..).unwrap_or_default();
        &rest[..len.min(rest.len())]
    }
}

#[derive(Default)]
pub struct Server {
    pub inodes: Vec<Inode>,
    /// Nothing can be made, and no file can grow.
    pub full: bool,
    /// The inode number for the next copy of a main file, if a story needs a certain one.
    pub next_number: Option<u64>,
    pub unsynced: Unsynced,
    /// Of the changes that are being made, if a crash may lose them.
    pub author: Option<(usize, Time)>,
}

impl Server {
    pub fn new() -> Self {
        let root = |number| Inode { number, links: 1, ..Inode::default() };
        let mut server = Self { inodes: vec![root(0), root(1)], ..Self::default() };
        for name in [FILES, LOST, PEERS, POINTERS, READERS, SPILLS, STAGE, TEMP] {
            server.create((STATE, name)).unwrap();
        }
        server
    }

    pub fn lookup(&self, (dir, name): Place) -> Result<Handle> {
        self.inodes[dir].entries.get(name).copied().ok_or(Errno::NOENT)
    }

    pub fn find(&self, name: &Name) -> Result<Handle> {
        name.as_str()
            .split('/')
            .filter(|name| *name != ".")
            .try_fold(STATE, |dir, name| self.lookup((dir, name)))
    }

    pub fn top(&self, name: &str) -> Handle {
        self.inodes[STATE].entries[name]
    }

    pub fn names(&self, dir: Handle) -> Vec<String> {
        self.inodes[dir].entries.keys().cloned().collect()
    }

    /// Makes a file or a directory, under the lowest inode number that is free.
    pub fn create(&mut self, place: Place) -> Result<Handle> {
        let mut used = vec![false; self.inodes.len() + 1];
        for inode in self.inodes.iter().filter(|inode| inode.is_alive()) {
            used[inode.number as usize] = true;
        }
        self.unsynced.removed().for_each(|file| used[self.inodes[file].number as usize] = true);
        let number = used.iter().position(|used| !used).unwrap() as u64;
        self.inodes.push(Inode { number, ..Inode::default() });
        self.enter(self.inodes.len() - 1, place).map(|()| self.inodes.len() - 1)
    }

    /// Whatever has the number, which must be no main file, takes the other's.
    pub fn renumber(&mut self, file: Handle, number: u64) {
        let own = self.inodes[file].number;
        self.inodes
            .iter_mut()
            .filter(|inode| inode.number == number)
            .for_each(|inode| inode.number = own);
        self.inodes[file].number = number;
    }

    pub fn link(&mut self, file: Handle, place: Place) -> Result<()> {
        if self.inodes[file].links == 0 { Err(Errno::NOENT) } else { self.enter(file, place) }
    }

    fn enter(&mut self, file: Handle, place @ (dir, _): Place) -> Result<()> {
        if self.inodes[dir].links == 0 {
            return Err(Errno::NOENT);
        }
        if self.lookup(place).is_ok() {
            return Err(Errno::EXIST);
        }
        self.change(&[(place, Some(file))]);
        Ok(())
    }

    pub fn remove(&mut self, place: Place) -> Result<()> {
        let file = self.lookup(place)?;
        self.ensure_empty(file)?;
        self.change(&[(place, None)]);
        Ok(())
    }

    pub fn rename(&mut self, from: Place, to: Place) -> Result<()> {
        let file = self.lookup(from)?;
        self.lookup(to).map_or(Ok(()), |old| self.ensure_empty(old))?;
        if self.inodes[to.0].links == 0 {
            return Err(Errno::NOENT);
        }
        self.change(&[(to, Some(file)), (from, None)]);
        self.inodes[from.0].renamed.extend((from.0 == to.0).then(|| from.1.to_owned()));
        Ok(())
    }

    fn ensure_empty(&self, dir: Handle) -> Result<()> {
        if self.inodes[dir].entries.is_empty() { Ok(()) } else { Err(Errno::NOTEMPTY) }
    }

    fn change(&mut self, names: &[(Place, Option<Handle>)]) {
        let entry = |&(place @ (dir, name), after): &(Place, _)| Entry {
            dir,
            name: name.to_owned(),
            before: self.set(place, after),
            after,
        };
        let entries = names.iter().map(entry).collect();
        self.unsynced.push(Change { author: self.author, entries });
    }

    /// Gives what the name led to before.
    fn set(&mut self, (dir, name): Place, file: Option<Handle>) -> Option<Handle> {
        let entries = &mut self.inodes[dir].entries;
        let before = match file {
            Some(file) => entries.insert(name.to_owned(), file),
            None => entries.remove(name),
        };
        file.inspect(|file| self.inodes[*file].links += 1);
        before.inspect(|file| self.inodes[*file].links -= 1)
    }

    /// Loses what was not synced, as far as `loses` says each time. Gives the lost changes of names.
    pub fn crash(&mut self, mut loses: impl FnMut() -> bool) -> Vec<Change> {
        for inode in &mut self.inodes {
            if let Some(stable) = inode.stable.take().filter(|_| loses()) {
                inode.bytes = stable;
            }
        }
        let lost = self.unsynced.lose(|_| loses());
        for Entry { dir, name, before, .. } in lost.iter().flat_map(|change| &change.entries).rev()
        {
            self.set((*dir, name), *before);
        }
        lost
    }

    pub fn stat(&self, file: Handle) -> Stat {
        let Inode { number, links, bytes, .. } = &self.inodes[file];
        let birth = Birth::Handle(file as u32);
        Stat { inode: *number, birth, size: bytes.len() as u64, links: *links }
    }

    /// The user's name for an inode number.
    pub fn path_of(&self, inode: u64) -> Option<&str> {
        let mut entries = self.inodes[TOP].entries.iter();
        entries.find(|(_, file)| self.inodes[**file].number == inode).map(|(name, _)| &name[..])
    }

    pub fn anchor(&self, file: Handle, path: &str) -> Anchor {
        let Stat { inode, birth, .. } = self.stat(file);
        Anchor { inode, birth, path: path.into(), fd: None }
    }

    pub fn listing(&self, key: FileKey) -> Listing {
        let names = self.find(&Name::state(key)).map(|dir| self.names(dir));
        Listing::parse(key, &names.unwrap_or_default())
    }

    /// As `Backing::look`.
    pub fn look(&self, file: Handle) -> Listing {
        let listing = self.listing(FileKey(self.inodes[file].number));
        let Some((key, id)) = listing.alias() else { return listing };
        let target = self.listing(key);
        if target.head().is_some_and(|head| head.id == id) { target } else { listing }
    }

    /// What a mount would show of a file at this instant.
    pub fn visible(&self, file: Handle) -> &[u8] {
        let bytes = &self.inodes[file].bytes;
        &bytes[..self.look(file).visible_len(bytes.len() as u64) as usize]
    }

    /// What `tmp` and its directories have links to.
    pub fn strays(&self) -> impl Iterator<Item = Handle> {
        let entries = self.inodes[self.top(TEMP)].entries.values();
        entries.flat_map(|entry| self.inodes[*entry].entries.values().chain([entry])).copied()
    }

    /// The keys of the state directories.
    pub fn keys(&self) -> Vec<FileKey> {
        let names = self.names(self.top(FILES));
        names.iter().map(|name| FileKey(name.parse().unwrap())).collect()
    }
}
