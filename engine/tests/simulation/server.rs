//! The backing as its server has it: inodes, hard links, and inode numbers that are used again.

use std::collections::BTreeMap;

use plaitfs_engine::FileKey;
use plaitfs_engine::backing::{Anchor, Stat};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::{FILES, LOST, Name, PEERS, POINTERS, STAGE, TEMP};
use plaitfs_engine::format::listing::Listing;
use rustix::io::{Errno, Result};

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
    pub entries: BTreeMap<String, Handle>,
    /// The old names of the entries that were renamed within this directory.
    pub renamed: Vec<String>,
}

impl Inode {
    pub fn is_alive(&self) -> bool {
        self.links + self.opens > 0
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if self.bytes.len() < offset + bytes.len() {
            self.bytes.extend_from_slice(&vec![0; offset + bytes.len() - self.bytes.len()]);
        }
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        let rest = self.bytes.get(offset..).unwrap_or_default();
        &rest[..len.min(rest.len())]
    }
}

pub struct Server {
    pub inodes: Vec<Inode>,
    /// Nothing can be made, and no file can grow.
    pub full: bool,
}

impl Server {
    pub fn new() -> Self {
        let root = |number| Inode { number, links: 1, ..Inode::default() };
        let mut server = Self { inodes: vec![root(0), root(1)], full: false };
        for name in [FILES, LOST, PEERS, POINTERS, STAGE, TEMP] {
            server.create((STATE, name)).unwrap();
        }
        server
    }

    pub fn lookup(&self, (dir, name): Place) -> Result<Handle> {
        self.inodes[dir].entries.get(name).copied().ok_or(Errno::NOENT)
    }

    pub fn find(&self, name: &Name) -> Result<Handle> {
        name.as_str().split('/').try_fold(STATE, |dir, name| self.lookup((dir, name)))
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
        let number = used.iter().position(|used| !used).unwrap() as u64;
        self.inodes.push(Inode { number, ..Inode::default() });
        self.enter(self.inodes.len() - 1, place).map(|()| self.inodes.len() - 1)
    }

    pub fn link(&mut self, file: Handle, place: Place) -> Result<()> {
        if self.inodes[file].links == 0 { Err(Errno::NOENT) } else { self.enter(file, place) }
    }

    fn enter(&mut self, file: Handle, place @ (dir, name): Place) -> Result<()> {
        if self.inodes[dir].links == 0 {
            return Err(Errno::NOENT);
        }
        if self.lookup(place).is_ok() {
            return Err(Errno::EXIST);
        }
        self.inodes[dir].entries.insert(name.to_owned(), file);
        self.inodes[file].links += 1;
        Ok(())
    }

    pub fn remove(&mut self, place @ (dir, name): Place) -> Result<()> {
        let file = self.lookup(place)?;
        if !self.inodes[file].entries.is_empty() {
            return Err(Errno::NOTEMPTY);
        }
        self.inodes[dir].entries.remove(name);
        self.inodes[file].links -= 1;
        Ok(())
    }

    pub fn rename(&mut self, from: Place, to: Place) -> Result<()> {
        let file = self.lookup(from)?;
        if self.lookup(to).is_ok() {
            self.remove(to)?;
        }
        self.enter(file, to)?;
        self.inodes[from.0].entries.remove(from.1);
        self.inodes[from.0].renamed.extend((from.0 == to.0).then(|| from.1.to_owned()));
        self.inodes[file].links -= 1;
        Ok(())
    }

    pub fn stat(&self, file: Handle) -> Stat {
        let Inode { number, links, bytes, .. } = &self.inodes[file];
        let birth = Birth::Handle(file as u32);
        Stat { inode: *number, birth, size: bytes.len() as u64, links: *links }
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

    /// The keys of the state directories.
    pub fn keys(&self) -> Vec<FileKey> {
        let names = self.names(self.top(FILES));
        names.iter().map(|name| FileKey(name.parse().unwrap())).collect()
    }
}
