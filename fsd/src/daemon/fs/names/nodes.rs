//! The files that the kernel knows by number, and how to reach each in the backing.
//!
//! A node stands for one file for good. It holds a name, not a descriptor, so that any number of them fits a
//! small descriptor limit, and whatever that name leads to is checked against the node's identity.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use plaitfs_engine::Result;
use plaitfs_engine::backing::{Backing, fd_path};
use plaitfs_engine::format::label::Label;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::identity::{Devices, Identity, Seen};
use super::leases::Bustle;
use super::views::Settled;

pub const ROOT: u64 = 1;

/// A mirror's node is that of its original with these bits flipped, which takes it far from real ones.
pub const FLIP: u64 = 0x7a4e << 48;
/// `.plait` itself, which has no original.
pub const STATE: u64 = FLIP;

/// Where the ids begin of nodes whose numbers the kernel still uses for earlier files.
const SPARE_IDS: u64 = 0x3c5a << 48;

/// Directories that are kept open, of each of the two sorts in [`Nodes`].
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

pub struct Node {
    /// What the kernel calls it: its number, unless an earlier file's node still had that.
    pub id: u64,
    pub(super) identity: Identity,
    /// The inode number in the backing.
    pub inode: u64,
    /// The file is on another filesystem, mounted inside the backing.
    pub foreign: bool,
    /// This rank has removed the file, and could not tell it from the next one with its number.
    retired: AtomicBool,
    /// A directory's node, and the path from there: one name, unless a search has found the file.
    place: Mutex<(u64, OsString)>,
    /// Descriptors that others keep open, which reach the file whatever has become of its name.
    files: Mutex<Vec<Weak<File>>>,
    /// The mode that the kernel was last told.
    pub(super) mode: AtomicU32,
    /// The last listing of the file's state.
    pub(super) listing: Mutex<Option<Arc<Settled>>>,
    /// The link count and change time with which the file was proved to have no state.
    pub(super) unpinned: Mutex<Option<(u32, i64, u32)>>,
    /// When a directory that was not found may be searched for again. Held during a search.
    pub(super) next_search: Mutex<Option<Instant>>,
    pub(super) bustle: Bustle,
    /// What this rank last stored in the file's shared pointer.
    pub(super) labelled: Mutex<Option<Box<Label>>>,
    pub slots: Slots,
}

#[derive(Default)]
struct Table {
    /// With the number of lookups that the kernel has yet to forget.
    nodes: HashMap<u64, (Arc<Node>, u64)>,
    ids: HashMap<Identity, u64>,
    spare_ids: u64,
}

/// Keeps descriptors of directories open, by node. The most recently used comes last.
#[derive(Default)]
struct OpenDirs(Mutex<Vec<(u64, Arc<File>)>>);

impl OpenDirs {
    fn keep(&self, node: &Node, dir: OwnedFd) -> Arc<File> {
        let dir = Arc::new(File::from(dir));
        node.add_file(&dir);
        let mut dirs = self.0.lock();
        let same = dirs.iter().rposition(|(id, _)| *id == node.id);
        let _closed = same.or((dirs.len() == OPEN_DIRS).then_some(0)).map(|at| dirs.remove(at));
        dirs.push((node.id, dir.clone()));
        drop(dirs);
        dir
    }

    fn touch(&self, node: u64) {
        let mut dirs = self.0.lock();
        if let Some(at) = dirs.iter().rposition(|(id, _)| *id == node) {
            dirs[at..].rotate_left(1);
        }
    }

    fn close(&self, node: u64) {
        let _closed: Vec<_> = self.0.lock().extract_if(.., |(id, _)| *id == node).collect();
    }
}

pub struct Nodes {
    table: Mutex<Table>,
    devices: Devices,
    root: Arc<File>,
    used: OpenDirs,
    /// Those that processes have changed to, which no walk of the tree pushes out.
    entered: OpenDirs,
    /// The mirrors that the kernel knows, with their lookups, which count for the originals too.
    mirrors: Mutex<HashMap<u64, u64>>,
}

impl Nodes {
    pub fn new(backing: &Backing) -> Result<Self> {
        let nodes = Self {
            table: Mutex::default(),
            devices: Devices::new(backing.root())?,
            root: Arc::new(backing.root().try_clone_to_owned()?.into()),
            used: OpenDirs::default(),
            entered: OpenDirs::default(),
            mirrors: Mutex::default(),
        };
        nodes.remember(ROOT, OsStr::new(""), &nodes.devices.see(backing.root())?);
        Ok(nodes)
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn get(&self, id: u64) -> Result<Arc<Node>> {
        let missing = || if self.original(id).is_some() { Errno::ROFS } else { Errno::STALE };
        Ok(self.table.lock().nodes.get(&id).ok_or_else(missing)?.0.clone())
    }

    /// The node of a file, if the kernel knows it.
    pub fn of(&self, identity: &Identity) -> Option<Arc<Node>> {
        let table = self.table.lock();
        Some(table.nodes.get(table.ids.get(identity)?)?.0.clone())
    }

    /// Counts one lookup by the kernel.
    pub fn remember(&self, parent: u64, name: &OsStr, seen: &Seen) -> Arc<Node> {
        let Table { nodes, ids, spare_ids } = &mut *self.table.lock();
        let id = *ids.entry(seen.identity).or_insert_with(|| {
            let mut id = seen.identity.number;
            while nodes.contains_key(&id) {
                *spare_ids += 1;
                id = SPARE_IDS + *spare_ids;
            }
            id
        });
        let (node, lookups) = nodes.entry(id).or_insert_with(|| (Arc::new(Node::new(id, seen)), 0));
        *lookups += 1;
        node.rename(parent, name);
        node.clone()
    }

    /// From now on no name leads to the node.
    pub fn retire(&self, node: &Node) {
        node.retired.store(true, Relaxed);
        self.table.lock().unlist(node);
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
        let Some((node, lookups)) = table.nodes.get_mut(&id).filter(|_| id != ROOT) else { return };
        *lookups = lookups.saturating_sub(count);
        if *lookups == 0 {
            let node = node.clone();
            table.nodes.remove(&id);
            table.unlist(&node);
            drop(table);
            if node.is_dir() {
                self.used.close(id);
                self.entered.close(id);
            }
        }
    }

    /// Takes an `O_PATH` descriptor of a directory that was looked up.
    pub fn keep_used(&self, node: &Node, dir: OwnedFd) {
        self.used.keep(node, dir);
    }

    /// The same, of one that may be about to become a working directory.
    pub fn keep_entered(&self, node: &Node, dir: OwnedFd) {
        self.entered.keep(node, dir);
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

    /// A descriptor of a directory that is open, or where it was last seen below one that is.
    pub fn dir_in_place(&self, mut id: u64) -> Result<Arc<File>> {
        let mut way = Vec::new();
        let mut dir = loop {
            if id == ROOT {
                break self.root.clone();
            }
            let node = self.get(id)?;
            if let Some(dir) = node.any_file() {
                self.used.touch(id);
                self.entered.touch(id);
                break dir;
            }
            if way.len() == MAX_DEPTH {
                return Err(Errno::STALE.into());
            }
            let (parent, name) = node.place();
            way.push((node, name));
            id = parent;
        };
        for (node, name) in way.into_iter().rev() {
            let opened = self.open_named(&dir, &name, &node, OFlags::PATH | OFlags::DIRECTORY)?;
            dir = self.used.keep(&node, opened);
        }
        Ok(dir)
    }

    /// Fails with `ESTALE`, which makes the kernel look the path up again, if the name is not the node's.
    pub fn open_named(
        &self,
        dir: &File,
        name: &OsStr,
        node: &Node,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        // The name may by now be that of a FIFO, whose open would block.
        let how = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let opened = match fs::openat(dir, name, how, Mode::empty()) {
            // The file has a lease, for whose holder an open must wait.
            Err(Errno::AGAIN) if !flags.contains(OFlags::PATH) => {
                return Ok(open_found(self.open_named(dir, name, node, OFlags::PATH)?, flags)?);
            }
            opened => opened,
        };
        let fd = opened.map_err(|errno| match errno {
            Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::ISDIR | Errno::NXIO => Errno::STALE,
            errno => errno,
        })?;
        self.checked(node, fd)
    }

    /// Fails with `ESTALE` unless a descriptor that has just been opened is of the node's file.
    pub fn checked(&self, node: &Node, fd: OwnedFd) -> Result<OwnedFd> {
        if node.is(&self.devices.identify_opened(&fd)?) { Ok(fd) } else { Err(Errno::STALE.into()) }
    }
}

impl Table {
    fn unlist(&mut self, node: &Node) {
        if self.ids.get(&node.identity) == Some(&node.id) {
            self.ids.remove(&node.identity);
        }
    }
}

impl Node {
    fn new(id: u64, Seen { stat, identity }: &Seen) -> Self {
        Self {
            id,
            identity: *identity,
            inode: stat.stx_ino,
            foreign: identity.foreign,
            retired: AtomicBool::new(false),
            place: Mutex::default(),
            files: Mutex::default(),
            mode: AtomicU32::new(stat.stx_mode.into()),
            listing: Mutex::default(),
            unpinned: Mutex::default(),
            next_search: Mutex::default(),
            bustle: Mutex::default(),
            labelled: Mutex::default(),
            slots: Slots::default(),
        }
    }

    pub(super) fn is(&self, found: &Identity) -> bool {
        self.identity.agrees_with(found) && !self.is_retired()
    }

    /// Whether the kernel's id for it is also the inode number to show.
    pub fn shows_its_id(&self) -> bool {
        self.id == self.identity.number
    }

    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    pub(super) fn is_dir(&self) -> bool {
        self.identity.kind == FileType::Directory
    }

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

    pub(super) fn any_file(&self) -> Option<Arc<File>> {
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
pub fn if_there<T>(
    dir: impl AsFd,
    look: impl Fn() -> rustix::io::Result<T>,
) -> rustix::io::Result<Option<T>> {
    let look = || match look() {
        Err(Errno::NOENT) => Ok(None),
        found => found.map(Some),
    };
    match look()? {
        None => stat_at(&dir, "").and_then(|_| look()),
        found => Ok(found),
    }
}

pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    Ok(fs::open(fd_path(&fd), flags | OFlags::CLOEXEC, Mode::empty())?)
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
