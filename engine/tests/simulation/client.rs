//! One node's NFS client. An operation first resolves its names, and lands on the server later.
//!
//! As in `backing/disk.rs`, contents, sizes and listings come from the server, and a name that seems to
//! be missing is looked up again. A name that was found may still lead to its old inode for a while.

use std::collections::BTreeMap;

use bytes::Bytes;
use plaitfs_engine::backing::{Anchor, Op, Output, is_foreign};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::Name;
use rustix::io::{Errno, Result};

use crate::server::{Handle, Inode, Place, STATE, Server, TOP};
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
/// For a listing: the directory, and how many renames it had seen. For an append: the file, and 1 if
/// its place was found occupied.
pub type Resolved = (Handle, Handle);

/// How much of an operation takes effect.
#[derive(Clone, Copy)]
pub struct Effect {
    /// A write puts down only some of its bytes.
    pub torn: bool,
    pub synced: bool,
}

fn leaf(name: &Name) -> &str {
    name.as_str().rsplit('/').next().unwrap()
}

fn parent(server: &Server, name: &Name) -> Result<Handle> {
    let Some((path, _)) = name.as_str().rsplit_once('/') else { return Ok(STATE) };
    path.split('/').try_fold(STATE, |dir, name| server.lookup((dir, name)))
}

fn opened(anchor: &Anchor) -> Handle {
    let Birth::Handle(file) = anchor.birth else { unreachable!("see Server::stat") };
    file as Handle
}

/// The first half of an append, after which it may be stopped. Says whether its place is occupied.
fn make_room(server: &mut Server, file: Handle, extents: &[(u64, Bytes)]) -> Result<bool> {
    let (inode, end) =
        (&mut server.inodes[file], |(at, bytes): &(u64, Bytes)| *at as usize + bytes.len());
    let (size, wanted) = (inode.bytes.len(), extents.last().map_or(0, end));
    if size < wanted {
        if server.full {
            return Err(Errno::NOSPC);
        }
        inode.resize(wanted, false);
    }
    Ok(extents.iter().any(|extent @ (at, bytes)| {
        (*at as usize + 1..end(extent)).contains(&size)
            || is_foreign(inode.read(*at as usize, bytes.len()), bytes)
    }))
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
            Op::Lookup(name)
            | Op::Touch(name)
            | Op::Date(name, _)
            | Op::Stat(name)
            | Op::SyncDir(name) => (self.lookup(server, name, now)?, TOP),
            Op::SyncName(name) => {
                self.lookup(server, name, now).and(parent(server, name)).map(|dir| (dir, TOP))?
            }
            Op::Append { name, extents, .. } => {
                let file = self.lookup(server, name, now)?;
                (file, make_room(server, file, extents)?.into())
            }
            Op::StatOpen(anchor) | Op::ReadOpen { anchor, .. } => (opened(anchor), TOP),
            Op::Find { .. } | Op::Unmark { .. } | Op::Reclaim { .. } => (TOP, TOP),
            Op::Read { name, .. }
            | Op::Write { name, .. }
            | Op::SetLen { name, .. }
            | Op::Trim { name, .. } => (self.lookup(server, name, now)?, TOP),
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
            Op::Pin { anchor, to } => (opened(anchor), parent(server, to)?),
            // The name is checked now, and whatever has it then is replaced.
            Op::Replace { swap, inode, path } => {
                self.lookup(server, swap, now)?;
                server
                    .path_of(*inode)
                    .filter(|name| name.as_bytes() == path)
                    .ok_or(Errno::STALE)?;
                (TOP, parent(server, swap)?)
            }
        })
    }

    pub fn forget_names(&mut self) {
        self.lookups.clear();
    }

    pub fn land(
        &mut self,
        server: &mut Server,
        (op, (first, second)): (&Op, Resolved),
        now: Time,
        (rng, Effect { torn, synced }): (&mut fastrand::Rng, Effect),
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
            Op::Find { inode, .. } => {
                return Ok(Output::Path(server.path_of(*inode).map(Into::into)));
            }
            Op::Append { .. } if second == 1 => return Ok(Output::Occupied),
            Op::Stat(_) | Op::StatOpen(_) => {
                let mut stat = server.stat(first);
                if self.through == Some(Cache::Sizes) {
                    self.sizes.retain(|_, (_, until)| now < *until);
                    stat.size = self.sizes.entry(first).or_insert((stat.size, now + CACHE_TIME)).0;
                }
                return Ok(Output::Stat(stat));
            }
            Op::Read { offset, len, .. } | Op::ReadOpen { offset, len, .. } => {
                let bytes = server.inodes[first].read(*offset as usize, *len);
                return Ok(Output::Bytes(bytes.to_vec().into()));
            }
            Op::Write { name, extents, .. } | Op::Append { name, extents, .. } => {
                for (offset, bytes) in extents {
                    let (offset, size) = (*offset as usize, server.inodes[first].bytes.len());
                    let room = if server.full { size.saturating_sub(offset) } else { usize::MAX };
                    let len = if torn { rng.usize(..=bytes.len()) } else { bytes.len() };
                    if len.min(room) > 0 {
                        let (inode, bytes) = (&mut server.inodes[first], &bytes[..len.min(room)]);
                        if leaf(name).starts_with("pin.") && self.through == Some(Cache::Pages) {
                            self.write_pages(inode, first, offset, bytes);
                        } else {
                            inode.write(offset, bytes, synced && len <= room);
                        }
                    }
                    if room < len {
                        return Err(Errno::NOSPC);
                    }
                }
                if let Some((size, _)) = self.sizes.get_mut(&first) {
                    *size = server.stat(first).size;
                }
            }
            Op::SetLen { len, .. } => server.inodes[first].resize(*len as usize, synced),
            Op::Trim { len, .. } => server.inodes[first].resize(*len as usize, false),
            Op::MakeDir(name) => drop(create(server, (first, leaf(name)))?),
            Op::SyncName(_) | Op::SyncDir(_) if synced => {
                server.unsynced.sync(|change| change.is_in(first))
            }
            Op::SyncName(_) | Op::SyncDir(_) => {}
            Op::Reclaim { .. } => return Ok(Output::Occupied),
            Op::Lookup(_) | Op::Touch(_) | Op::Date(..) | Op::Unmark { .. } => {}
            Op::Rename { from, to } => server.rename((first, leaf(from)), (second, leaf(to)))?,
            Op::Link { to, .. } | Op::Pin { to, .. } => server.link(first, (second, leaf(to)))?,
            Op::Unlink(name) | Op::RemoveDir(name) => server.remove((first, leaf(name)))?,
            Op::Copy { to, range, .. } => {
                let place = (second, leaf(to));
                let copy =
                    if range.start == 0 { create(server, place) } else { server.lookup(place) }?;
                let (start, len) = (range.start as usize, (range.end - range.start) as usize);
                let mut bytes = server.inodes[first].read(start, len).to_vec();
                bytes.resize(len, 0);
                server.inodes[copy].write(start, &bytes, synced);
                server.next_number.take().inspect(|number| server.renumber(copy, *number));
                server.inodes[copy].file = server.inodes[first].file;
            }
            Op::Replace { swap, path, .. } => {
                server.rename((second, leaf(swap)), (TOP, str::from_utf8(path).unwrap()))?
            }
        }
        Ok(Output::Done)
    }

    /// Through the page cache, a write is widened to the start of the page as this client last saw it.
    fn write_pages(&mut self, inode: &mut Inode, file: Handle, at: usize, bytes: &[u8]) {
        let start = at / PAGE * PAGE;
        if let Some(page) = self.pages.get(&(file, start)) {
            inode.write(start, &page[..at - start], true);
        }
        inode.write(at, bytes, true);
        for start in (start..at + bytes.len()).step_by(PAGE) {
            let mut page = inode.read(start, PAGE).to_vec();
            page.resize(PAGE, 0);
            self.pages.insert((file, start), page);
        }
    }
}
