//! The files that the kernel knows by number, and how to reach each in the backing.
//!
//! A node holds a name, not a descriptor, so that any number of them fits a small descriptor limit.
//! The kernel looks every name up afresh at each use, which keeps the names current.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use plaitfs_engine::Result;
use plaitfs_engine::backing::{Backing, fd_path};
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::format::listing::{Item, Listing};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::Names;
use crate::fs::Caller;

pub const ROOT: u64 = 1;

/// A mirror's node is that of its original with these bits flipped, which takes it far from real ones.
pub const FLIP: u64 = 0x7a4e << 48;
/// `.plait` itself, which has no original.
pub const STATE: u64 = FLIP;

/// Directories that are kept open. One of them is followed when another rank renames it.
const OPEN_DIRS: usize = 128;
/// No real path is this deep, but renames by other ranks can leave stale names that form a loop.
const MAX_DEPTH: usize = 2048;

/// State that lives as long as a node or a handle, and belongs to a part above the one that made that.
/// Each part keeps its type private, so no other can reach it.
#[derive(Default)]
pub struct Slots([OnceLock<Box<dyn Any + Send + Sync>>; 3]);

impl Slots {
    pub fn get<T: Any + Default + Send + Sync>(&self) -> &T {
        let mut filled = self.0.iter().map(|slot| slot.get_or_init(|| Box::<T>::default()));
        filled.find_map(|state| state.downcast_ref()).expect("there is a slot for each part")
    }
}

#[derive(Default)]
pub struct Node {
    pub id: u64,
    /// The inode number in the backing.
    pub inode: u64,
    /// The file is on another filesystem, mounted inside the backing.
    pub foreign: bool,
    /// The directory's node, and the name in it.
    place: Mutex<(u64, OsString)>,
    /// Descriptors of open handles, which reach the file whatever has become of its name.
    files: Mutex<Vec<Weak<File>>>,
    /// The mode that the kernel was last told.
    pub(super) mode: AtomicU32,
    /// The last listing of the file's state, with the inode number and link count that went with it.
    pub(super) listing: Mutex<Option<((u64, u32), Listing)>>,
    /// The link count and change time with which the file was proved to have no state.
    pub(super) unpinned: Mutex<Option<(u32, i64, u32)>>,
    pub slots: Slots,
}

pub struct Nodes {
    /// With the number of lookups that the kernel has yet to forget.
    table: Mutex<HashMap<u64, (Arc<Node>, u64)>>,
    /// The most recently used comes last.
    dirs: Mutex<Vec<(u64, Arc<OwnedFd>)>>,
    root: Arc<OwnedFd>,
    root_inode: u64,
    devices: Mutex<Vec<(u32, u32)>>,
    /// The mirrors that the kernel knows, with their lookups, which count for the originals too.
    mirrors: Mutex<HashMap<u64, u64>>,
}

impl Nodes {
    pub fn new(backing: &Backing) -> Result<Self> {
        let stat = stat_at(backing.root(), "")?;
        let nodes = Self {
            table: Mutex::default(),
            dirs: Mutex::default(),
            root: Arc::new(backing.root().try_clone_to_owned()?),
            root_inode: stat.stx_ino,
            devices: Mutex::new(vec![(stat.stx_dev_major, stat.stx_dev_minor)]),
            mirrors: Mutex::default(),
        };
        nodes.remember(ROOT, OsStr::new(""), &stat);
        Ok(nodes)
    }

    /// A node's number is its inode number, as far as FUSE's fixed number for the root allows.
    pub fn id_for(&self, inode: u64) -> u64 {
        match inode {
            ROOT => self.root_inode,
            inode if inode == self.root_inode => ROOT,
            inode => inode,
        }
    }

    pub fn id_of(&self, stat: &Statx) -> u64 {
        match self.device_of(stat) {
            0 => self.id_for(stat.stx_ino),
            device => stat.stx_ino ^ device.reverse_bits(),
        }
    }

    pub fn is_foreign(&self, stat: &Statx) -> bool {
        self.device_of(stat) != 0
    }

    fn device_of(&self, stat: &Statx) -> u64 {
        let (mut devices, device) = (self.devices.lock(), (stat.stx_dev_major, stat.stx_dev_minor));
        devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            devices.push(device);
            devices.len() - 1
        }) as u64
    }

    pub fn get(&self, id: u64) -> Result<Arc<Node>> {
        let missing = || if self.original(id).is_some() { Errno::ROFS } else { Errno::STALE };
        Ok(self.table.lock().get(&id).ok_or_else(missing)?.0.clone())
    }

    /// Counts one lookup by the kernel.
    pub fn remember(&self, parent: u64, name: &OsStr, stat: &Statx) -> Arc<Node> {
        let (id, foreign) = (self.id_of(stat), self.is_foreign(stat));
        let mut table = self.table.lock();
        let (node, lookups) = table.entry(id).or_insert_with(|| {
            let node = Node { id, inode: stat.stx_ino, foreign, ..Node::default() };
            node.mode.store(stat.stx_mode.into(), Relaxed);
            (Arc::new(node), 0)
        });
        *lookups += 1;
        node.rename(parent, name);
        node.clone()
    }

    /// The node whose attributes a mirror shows. None if this is no mirror.
    pub fn original(&self, id: u64) -> Option<u64> {
        self.mirrors.lock().contains_key(&id).then_some(if id == STATE { ROOT } else { id ^ FLIP })
    }

    pub fn remember_mirror(&self, id: u64) {
        *self.mirrors.lock().entry(id).or_default() += 1;
    }

    pub fn forget(&self, known: u64, count: u64) {
        let id = self.original(known).unwrap_or(known);
        if let Entry::Occupied(mut lookups) = self.mirrors.lock().entry(known) {
            match lookups.get().saturating_sub(count) {
                0 => lookups.remove(),
                left => lookups.insert(left),
            };
        }
        let mut table = self.table.lock();
        let Some((_, lookups)) = table.get_mut(&id).filter(|_| id != ROOT) else { return };
        *lookups = lookups.saturating_sub(count);
        if *lookups == 0 {
            table.remove(&id);
            drop(table);
            self.close_dir(id);
        }
    }

    pub fn close_dir(&self, id: u64) {
        self.dirs.lock().retain(|(open, _)| *open != id);
    }

    pub fn close_dirs(&self) {
        self.dirs.lock().clear();
    }

    /// A directory and those above it, short of the top of the backing.
    pub fn ancestry(&self, dir: u64) -> Vec<Arc<Node>> {
        let below_top = |id| self.get(id).ok().filter(|_| id != ROOT);
        std::iter::successors(below_top(dir), |dir| below_top(dir.place().0))
            .take(MAX_DEPTH)
            .collect()
    }

    /// From the top of the backing.
    pub fn path(&self, node: &Node) -> PathBuf {
        let (parent, name) = node.place();
        self.ancestry(parent).iter().rev().map(|dir| dir.place().1).chain([name]).collect()
    }

    fn open_dir(&self, id: u64) -> Option<Arc<OwnedFd>> {
        if id == ROOT {
            return Some(self.root.clone());
        }
        let mut dirs = self.dirs.lock();
        let at = dirs.iter().rposition(|(open, _)| *open == id)?;
        dirs[at..].rotate_left(1);
        dirs.last().map(|(_, dir)| dir.clone())
    }

    pub fn dir(&self, mut id: u64) -> Result<Arc<OwnedFd>> {
        let mut way = Vec::new();
        let mut dir = loop {
            if let Some(dir) = self.open_dir(id) {
                break dir;
            }
            if way.len() == MAX_DEPTH {
                return Err(Errno::STALE.into());
            }
            let (parent, name) = self.get(id)?.place();
            way.push((id, name));
            id = parent;
        };
        for (id, name) in way.into_iter().rev() {
            dir = Arc::new(self.open_named(&dir, &name, id, OFlags::PATH | OFlags::DIRECTORY)?);
            let mut dirs = self.dirs.lock();
            if dirs.len() == OPEN_DIRS {
                dirs.remove(0);
            }
            dirs.push((id, dir.clone()));
        }
        Ok(dir)
    }

    /// Fails with `ESTALE`, which makes the kernel look the path up again, if the name is not the node's.
    fn open_named(&self, dir: &OwnedFd, name: &OsStr, id: u64, flags: OFlags) -> Result<OwnedFd> {
        // The name may by now be that of a FIFO, whose open would block.
        let how = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let opened = match fs::openat(dir, name, how, Mode::empty()) {
            // The file has a lease, for whose holder an open must wait.
            Err(Errno::AGAIN) if !flags.contains(OFlags::PATH) => {
                return Ok(open_found(self.open_named(dir, name, id, OFlags::PATH)?, flags)?);
            }
            opened => opened,
        };
        let fd = opened.map_err(|errno| match errno {
            Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::ISDIR | Errno::NXIO => Errno::STALE,
            errno => errno,
        })?;
        let stat = fs::statx(&fd, c"", AtFlags::EMPTY_PATH, StatxFlags::INO)?;
        if self.id_of(&stat) == id { Ok(fd) } else { Err(Errno::STALE.into()) }
    }
}

impl Node {
    pub(super) fn place(&self) -> (u64, OsString) {
        self.place.lock().clone()
    }

    pub fn rename(&self, parent: u64, name: &OsStr) {
        let mut place = self.place.lock();
        if place.0 != parent || place.1 != name {
            *place = (parent, name.to_owned());
        }
    }

    pub fn add_file(&self, file: &Arc<File>) {
        let mut files = self.files.lock();
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(file));
    }

    fn any_file(&self) -> Option<Arc<File>> {
        self.files.lock().iter().rev().find_map(Weak::upgrade)
    }
}

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// Asks the server, where there is one. An empty name means `dir` itself.
pub fn stat_at(dir: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
    fs::statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

/// A backing in trouble denies every name, so a denial counts only on both sides of a good answer.
pub fn stat_if_there(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<Option<Statx>> {
    let stat = || match stat_at(&dir, name) {
        Err(Errno::NOENT) => Ok(None),
        found => found.map(Some),
    };
    match stat()? {
        None => stat_at(&dir, "").and_then(|_| stat()),
        found => Ok(found),
    }
}

pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    Ok(fs::open(fd_path(fd), flags | OFlags::CLOEXEC, Mode::empty())?)
}

/// Opens what an `O_PATH` descriptor has found, unless that is something whose open may never return.
pub fn open_found(found: OwnedFd, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    match FileType::from_raw_mode(fs::fstat(&found)?.st_mode) {
        FileType::RegularFile | FileType::Directory => {
            fs::open(fd_path(&found), flags | OFlags::CLOEXEC, Mode::empty())
        }
        _ => Err(Errno::STALE),
    }
}

impl Names {
    /// Opens a node so that the backing checks the caller too. One whose groups are unknown has only the
    /// kernel's check, since the backing would refuse it what they allow.
    pub fn open_for(&self, caller: &Caller, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        let Some(rights) = self.outranks(caller).then(|| caller.rights()).flatten() else {
            return self.open_node(node, flags);
        };
        let found = self.open_node(node, OFlags::PATH)?;
        caller.acting(Some(rights), || open_found(found, flags))
    }

    /// Opens a node: by its name, or else through an open handle, its pin, or the inode it has moved to.
    pub fn open_node(&self, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        if let Some(dir) = self.nodes.open_dir(node.id) {
            return reopen(&dir, flags);
        }
        let (parent, name) = node.place();
        let dir = self.nodes.dir(parent);
        let stale =
            match dir.clone().and_then(|dir| self.nodes.open_named(&dir, &name, node.id, flags)) {
                Err(error) if error.errno() == Errno::STALE => error,
                opened => return opened,
            };
        let listing =
            if node.foreign { Default::default() } else { self.backing.look(node.inode)? };
        let moved = listing.has_moved_from(node.inode);
        if let Some(file) = node.any_file().filter(|_| !moved) {
            return reopen(&file, flags);
        }
        if let Some(pin) = listing.pin().filter(|_| listing.is_active()) {
            let name = Name::item(listing.key, Item::Pin(pin));
            return self
                .backing
                .open_entry(&name, flags)
                .map_err(|errno| if errno == Errno::NOENT { stale } else { errno.into() });
        }
        let dir = dir?;
        let successor = stat_at(&dir, &name).ok().filter(|stat| {
            moved && self.backing.look(stat.stx_ino).is_ok_and(|other| other.key == listing.key)
        });
        self.nodes.open_named(&dir, &name, self.nodes.id_of(&successor.ok_or(stale)?), flags)
    }
}
