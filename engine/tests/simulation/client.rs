//! One node's NFS client. An operation first resolves its names, and lands on the server later.
//!
//! As in `backing/disk.rs`, contents, sizes and listings come from the server, and a name that seems to
//! be missing is looked up again. A name that was found may still lead to its old inode for a while.

use std::collections::BTreeMap;

use plaitfs_engine::backing::{Op, Output};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::Name;
use rustix::io::{Errno, Result};

use crate::server::{Handle, Place, STATE, Server, TOP};
use crate::world::{SECOND, Time};

const CACHE_TIME: Time = 3 * SECOND;
const PAGE: usize = 128;

/// A cache that `backing/disk.rs` goes round, and that a test may let operations through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    Pages,
    Sizes,
}

#[derive(Default)]
pub struct Client {
    through: Option<Cache>,
    lookups: BTreeMap<Name, (Handle, Time)>,
    sizes: BTreeMap<Handle, (u64, Time)>,
    pages: BTreeMap<(Handle, usize), Vec<u8>>,
}

/// What an operation's two names led to: the files that it opens, or the directories that it changes.
/// For a listing: the directory, and how many renames it had seen.
pub type Resolved = (Handle, Handle);

fn leaf(name: &Name) -> &str {
    name.as_str().rsplit('/').next().unwrap()
}

fn parent(server: &Server, name: &Name) -> Result<Handle> {
    let Some((path, _)) = name.as_str().rsplit_once('/') else { return Ok(STATE) };
    path.split('/').try_fold(STATE, |dir, name| server.lookup((dir, name)))
}

fn create(server: &mut Server, place: Place) -> Result<Handle> {
    if server.full { Err(Errno::NOSPC) } else { server.create(place) }
}

impl Client {
    pub fn new(through: Option<Cache>) -> Self {
        Self { through, ..Self::default() }
    }

    fn lookup(&mut self, server: &Server, name: &Name, now: Time) -> Result<Handle> {
        match self.lookups.get(name) {
            Some(&(file, until)) if now < until && server.inodes[file].links > 0 => Ok(file),
            _ => server.find(name).inspect(|file| {
                self.lookups.insert(name.clone(), (*file, now + CACHE_TIME));
            }),
        }
    }

    pub fn resolve(&mut self, server: &mut Server, op: &Op, now: Time) -> Result<Resolved> {
        Ok(match op {
            Op::Write { name, create: true, .. } if server.find(name).is_err() => {
                (create(server, (parent(server, name)?, leaf(name)))?, TOP)
            }
            Op::List(name) => {
                let dir = self.lookup(server, name, now)?;
                (dir, server.inodes[dir].renamed.len())
            }
            Op::Stat(name) | Op::SyncDir(name) => (self.lookup(server, name, now)?, TOP),
            Op::Read { name, .. } | Op::Write { name, .. } | Op::SetLen { name, .. } => {
                (self.lookup(server, name, now)?, TOP)
            }
            Op::MakeDir(name) | Op::Unlink(name) | Op::RemoveDir(name) => {
                self.lookups.remove(name);
                (parent(server, name)?, TOP)
            }
            Op::Rename { from, to } => {
                self.lookups.remove(from);
                (parent(server, from)?, parent(server, to)?)
            }
            Op::Link { from, to } | Op::Copy { from, to, .. } => {
                (self.lookup(server, from, now)?, parent(server, to)?)
            }
            Op::Pin { anchor, to } => {
                let Birth::Handle(file) = anchor.birth else { unreachable!("see Server::stat") };
                (file as Handle, parent(server, to)?)
            }
            Op::ReadOpen { .. } => unreachable!("collective reads are not simulated"),
            Op::Replace { swap, old, .. } => {
                self.lookup(server, swap, now)?;
                (self.lookup(server, old, now)?, parent(server, swap)?)
            }
        })
    }

    /// With `tear`, a write puts down only some of its bytes.
    pub fn land(
        &mut self,
        server: &mut Server,
        (op, (first, second)): (&Op, Resolved),
        now: Time,
        (rng, tear): (&mut fastrand::Rng, bool),
    ) -> Result<Output> {
        if !server.inodes[first].is_alive() && !matches!(op, Op::Pin { .. }) {
            return Err(Errno::STALE);
        }
        match op {
            Op::List(_) => {
                let mut names = server.names(first);
                // A listing that a rename overlaps may show both names, or neither.
                match (server.inodes[first].renamed.get(second), rng.u8(0..8)) {
                    (Some(_), 0) => names.retain(|name| !name.starts_with("head.")),
                    (Some(old), 1) => names.push(old.clone()),
                    _ => {}
                }
                return Ok(Output::Names(names));
            }
            Op::Stat(_) => {
                let mut stat = server.stat(first);
                if self.through == Some(Cache::Sizes) {
                    self.sizes.retain(|_, (_, until)| now < *until);
                    stat.size = self.sizes.entry(first).or_insert((stat.size, now + CACHE_TIME)).0;
                }
                return Ok(Output::Stat(stat));
            }
            Op::Read { offset, len, .. } => {
                let bytes = server.inodes[first].read(*offset as usize, *len);
                return Ok(Output::Bytes(bytes.to_vec().into()));
            }
            Op::Write { name, extents, .. } => {
                for (offset, bytes) in extents {
                    let (offset, size) = (*offset as usize, server.inodes[first].bytes.len());
                    let room = if server.full { size.saturating_sub(offset) } else { usize::MAX };
                    let len = if tear { rng.usize(..=bytes.len()) } else { bytes.len() };
                    if len.min(room) > 0 {
                        let cached = leaf(name).starts_with("pin.");
                        self.write(server, first, offset, &bytes[..len.min(room)], cached);
                    }
                    if room < len {
                        return Err(Errno::NOSPC);
                    }
                }
                if let Some((size, _)) = self.sizes.get_mut(&first) {
                    *size = server.stat(first).size;
                }
            }
            Op::SetLen { len, .. } => server.inodes[first].bytes.resize(*len as usize, 0),
            Op::MakeDir(name) => drop(create(server, (first, leaf(name)))?),
            Op::SyncDir(_) | Op::ReadOpen { .. } => {}
            Op::Rename { from, to } => server.rename((first, leaf(from)), (second, leaf(to)))?,
            Op::Link { to, .. } | Op::Pin { to, .. } => server.link(first, (second, leaf(to)))?,
            Op::Unlink(name) | Op::RemoveDir(name) => server.remove((first, leaf(name)))?,
            Op::Copy { to, len, .. } => {
                let copy = create(server, (second, leaf(to)))?;
                server.inodes[copy].bytes = server.inodes[first].bytes.clone();
                server.inodes[copy].bytes.resize(*len as usize, 0);
            }
            Op::Replace { swap, .. } => {
                let names = server.names(TOP);
                match names.iter().find(|name| server.lookup((TOP, name)) == Ok(first)) {
                    Some(name) => server.rename((second, leaf(swap)), (TOP, name))?,
                    None => server.remove((second, leaf(swap)))?,
                }
            }
        }
        Ok(Output::Done)
    }

    /// Through the page cache, a write is widened to the start of the page as this client last saw it.
    fn write(&mut self, server: &mut Server, file: Handle, at: usize, bytes: &[u8], main: bool) {
        let inode = &mut server.inodes[file];
        if !main || self.through != Some(Cache::Pages) {
            return inode.write(at, bytes);
        }
        let start = at / PAGE * PAGE;
        if let Some(page) = self.pages.get(&(file, start)) {
            inode.write(start, &page[..at - start]);
        }
        inode.write(at, bytes);
        for start in (start..at + bytes.len()).step_by(PAGE) {
            let mut page = inode.read(start, PAGE).to_vec();
            page.resize(PAGE, 0);
            self.pages.insert((file, start), page);
        }
    }
}
