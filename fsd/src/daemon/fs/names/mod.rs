//! Names, and how to reach the file behind each. They pass through: pins keep the merge independent of names.

mod contested;
mod dirs;
mod identity;
mod leases;
mod modes;
mod moves;
mod nesting;
mod nodes;
mod opening;
mod pointers;
mod private;
mod ranges;
mod rights;
mod search;
mod views;
mod xattrs;

use std::collections::HashMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plaitfs::locate::MountInfo;
use plaitfs_engine::backing::{Backing, fd_path};
use plaitfs_engine::format::frame::Birth;
use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::{RankId, Result, access};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, StatVfs};
use rustix::io::Errno;

use self::contested::Contested;
pub use self::dirs::Listed;
use self::identity::{MAX_LOOKS, Seen};
use self::leases::Leases;
pub use self::modes::Changes;
use self::nodes::{FLIP, Nodes, STATE, if_there, kind, open_found, stat_at};
pub use self::nodes::{Node, ROOT, Slots, reopen};
pub use self::pointers::{ensure_named, removed, run};
pub use self::ranges::{Range, board, conflict, set_lock};
pub use self::views::View;
use crate::fs::Caller;
use crate::fs::waits::Waits;

pub enum Created {
    Dir(Mode),
    Special { mode: u32, device: u64 },
    Symlink(PathBuf),
    Link(u64),
}

pub struct Names {
    backing: Arc<Backing>,
    waits: Arc<Waits>,
    rank: RankId,
    info: MountInfo,
    /// Root serves other users, and acts on the backing as them.
    site_wide: bool,
    nodes: Nodes,
    contested: Contested,
    pub leases: Leases,
    dirs: Mutex<HashMap<u64, Arc<Mutex<Arc<File>>>>>,
    last_id: AtomicU64,
}

fn is_hidden(parent: u64, name: &OsStr) -> bool {
    parent == ROOT && name == STATE_DIR
}

impl Names {
    pub fn new(
        backing: Arc<Backing>,
        waits: Arc<Waits>,
        rank: RankId,
        info: MountInfo,
        site_wide: bool,
    ) -> Result<Self> {
        let (nodes, dirs, last_id) = (Nodes::new(&backing)?, Mutex::default(), AtomicU64::new(0));
        let (contested, leases) = (Contested::default(), Leases::new(backing.clone())?);
        Ok(Self { backing, waits, rank, info, site_wide, nodes, contested, leases, dirs, last_id })
    }

    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    pub fn rank(&self) -> RankId {
        self.rank
    }

    pub fn is_site_wide(&self) -> bool {
        self.site_wide
    }

    /// For a handle. An `ioctl` does not say whether its handle is a directory's, so none may be both.
    pub fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub fn node(&self, id: u64) -> Result<Arc<Node>> {
        self.nodes.get(id)
    }

    /// The inode number to show for a node or a mirror.
    pub fn number(&self, id: u64) -> u64 {
        self.nodes.get(id).map_or(id, |node| node.identity.number)
    }

    pub fn path(&self, node: &Node) -> PathBuf {
        self.nodes.path(node)
    }

    pub fn is_mirror(&self, id: u64) -> bool {
        self.nodes.original(id).is_some()
    }

    /// The directory in which a name is about to be made, removed or looked up.
    fn dir_for(&self, parent: u64, name: &OsStr, if_hidden: Errno) -> Result<Arc<File>> {
        if is_hidden(parent, name) {
            return Err(if_hidden.into());
        }
        self.nodes.dir(parent)
    }

    /// Looks a name up for the kernel.
    fn enter(&self, caller: &Caller, parent: u64, dir: &File, name: &OsStr) -> Result<View> {
        let contested = self.contested.is_retrying(caller.thread);
        let (seen, fd) = if contested {
            self.seize(dir, name)?
        } else {
            self.nodes.devices().find(dir, name)?
        };
        let node = self.nodes.remember(parent, name, &seen);
        if node.is_dir() {
            self.nodes.keep_used(&node, fd);
        } else if contested {
            self.contested.hold(caller.thread, &node, fd.into());
        }
        self.view(&node, seen.stat, false).inspect_err(|_| self.nodes.forget(node.id, 1))
    }

    /// Finds a name, and opens its file for reading if it can. A server knows nothing of `O_PATH`.
    fn seize(&self, dir: &File, name: &OsStr) -> Result<(Seen, OwnedFd)> {
        let mut looks = 1..MAX_LOOKS;
        loop {
            let (seen, found) = self.nodes.devices().find(dir, name)?;
            if seen.identity.kind != FileType::RegularFile {
                return Ok((seen, found));
            }
            let how = self.access_for(OFlags::RDONLY) | OFlags::NONBLOCK;
            match reopen(&found, how).map_err(|error| error.errno()) {
                Err(Errno::STALE | Errno::NOENT) if looks.next().is_some() => {}
                opened => return Ok((seen, opened.unwrap_or(found))),
            }
        }
    }

    /// `.plait/take` is a mirror of the mount. Its directories list nothing, so that no walk can find a
    /// queue and empty it.
    pub fn lookup(&self, caller: &Caller, parent: u64, name: &OsStr) -> Result<View> {
        let (view, mirror) = match self.nodes.original(parent) {
            None if is_hidden(parent, name) => (self.stat(ROOT)?, STATE),
            None => return self.lookup_real(caller, parent, name),
            Some(_) if parent == STATE && name != "take" => return Err(Errno::NOENT.into()),
            Some(_) if parent == STATE => (self.stat(ROOT)?, ROOT ^ FLIP),
            Some(dir) => {
                let view = self.lookup_real(caller, dir, name)?;
                let (id, kind) = (view.node.id, kind(&view.stat));
                // A link could lead out to the file itself, of which every node would read all.
                if !matches!(kind, FileType::RegularFile | FileType::Directory) {
                    self.nodes.forget(id, 1);
                    return Err(
                        if kind == FileType::Symlink { Errno::LOOP } else { Errno::NXIO }.into()
                    );
                }
                (view, id ^ FLIP)
            }
        };
        self.nodes.remember_mirror(mirror);
        Ok(view.through(mirror))
    }

    pub fn forget(&self, id: u64, count: u64) {
        self.nodes.forget(id, count);
    }

    fn lookup_real(&self, caller: &Caller, parent: u64, name: &OsStr) -> Result<View> {
        let dir = self.dir_for(parent, name, Errno::NOENT)?;
        if self.backing.caches_names() {
            stat_at(&dir, "")?;
        }
        self.enter(caller, parent, &dir, name)
    }

    /// Call it before a request fails with `ESTALE`, after which the kernel looks the path up once more.
    pub fn expect_retry(&self, caller: &Caller) {
        self.contested.expect_retry(caller.thread);
    }

    pub fn make(&self, caller: &Caller, parent: u64, name: &OsStr, what: &Created) -> Result<View> {
        let dir = self.dir_for(parent, name, Errno::PERM)?;
        match what {
            Created::Dir(mode) => self.as_caller(caller, || fs::mkdirat(&dir, name, *mode))?,
            Created::Special { mode, device } => {
                let (kind, mode) = (FileType::from_raw_mode(*mode), Mode::from_raw_mode(*mode));
                self.as_caller(caller, || fs::mknodat(&dir, name, kind, mode, *device))?;
            }
            Created::Symlink(target) => {
                self.as_caller(caller, || fs::symlinkat(target, &dir, name))?
            }
            Created::Link(id) => {
                let node = self.nodes.get(*id)?;
                self.ensure_same_backing(node.place().0, parent)?;
                let mut file = self.open_node(&node, OFlags::PATH)?;
                if self.finish_move_of(caller, &self.nodes.devices().see(&file)?)? {
                    file = self.open_node(&node, OFlags::PATH)?;
                }
                self.as_caller(caller, || {
                    fs::linkat(fs::CWD, fd_path(&file), &dir, name, AtFlags::SYMLINK_FOLLOW)
                })?;
            }
        }
        self.enter(caller, parent, &dir, name)
    }

    /// Opens a name, which it makes if need be. That counts as a lookup.
    pub fn create(
        &self,
        caller: &Caller,
        parent: u64,
        name: &OsStr,
        mode: Mode,
        flags: OFlags,
    ) -> Result<(Arc<Node>, OwnedFd)> {
        let dir = self.dir_for(parent, name, Errno::PERM)?;
        self.await_name(caller, &dir, name)?;
        let fd = self.open_or_create(caller, &dir, name, mode, flags)?;
        let seen = self.nodes.devices().see(&fd)?;
        if seen.identity.kind != FileType::RegularFile {
            return Err(Errno::STALE.into());
        }
        Ok((self.nodes.remember(parent, name, &seen), fd))
    }

    /// Another rank may have made the name since the kernel looked, even as a FIFO or a symlink, and then
    /// nobody has checked the caller. `ESTALE` makes the kernel look again.
    fn open_or_create(
        &self,
        caller: &Caller,
        dir: &File,
        name: &OsStr,
        mode: Mode,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        let (access, by_name) = (self.access_for(flags), OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let mut how = access | by_name | flags & OFlags::EXCL | OFlags::CREATE | OFlags::NONBLOCK;
        let rights = self.site_wide.then(|| caller.rights()).flatten();
        // A file may deny a group what it allows to all others.
        if self.outranks(caller) && rights.is_none() {
            how |= OFlags::EXCL;
        }
        let open = || match fs::openat(dir, name, how, mode) {
            // The file has a lease, for whose holder an open must wait.
            Err(Errno::AGAIN) => {
                open_found(fs::openat(dir, name, by_name | OFlags::PATH, Mode::empty())?, access)
            }
            Err(Errno::LOOP | Errno::NXIO) => Err(Errno::STALE),
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(Errno::STALE),
            opened => opened,
        };
        if self.site_wide { caller.acting(rights, open) } else { Ok(open()?) }
    }

    /// How to open a main file. `O_TRUNC` takes the right to write, even on a descriptor that only reads.
    pub fn access_for(&self, flags: OFlags) -> OFlags {
        let reads_and_truncates = flags & (OFlags::RWMODE | OFlags::TRUNC) == OFlags::TRUNC;
        self.backing.uncached()
            | if reads_and_truncates { OFlags::RDWR } else { flags & OFlags::RWMODE }
    }

    pub fn statfs(&self) -> Result<StatVfs> {
        Ok(fs::fstatvfs(self.backing.root())?)
    }

    pub fn readlink(&self, id: u64) -> Result<CString> {
        Ok(fs::readlinkat(self.open_node(&*self.nodes.get(id)?, OFlags::PATH)?, c"", Vec::new())?)
    }

    pub fn unlink(&self, caller: &Caller, parent: u64, name: &OsStr, flags: AtFlags) -> Result<()> {
        let dir = self.dir_for(parent, name, Errno::PERM)?;
        let victim = self.settled(caller, &dir, name)?;
        self.nodes.of(&victim.identity).inspect(|node| self.contested.let_go(node.id));
        self.removing(caller, Some(victim), || fs::unlinkat(&dir, name, flags))?;
        self.leases.outwait([&victim]);
        Ok(())
    }

    pub fn rename(
        &self,
        caller: &Caller,
        from: (u64, OsString),
        to: (u64, OsString),
        flags: RenameFlags,
    ) -> Result<()> {
        let from_dir = self.dir_for(from.0, &from.1, Errno::PERM)?;
        let to_dir = self.dir_for(to.0, &to.1, Errno::PERM)?;
        self.ensure_same_backing(from.0, to.0)?;
        let mut moved = vec![(self.settled(caller, &from_dir, &from.1)?, &to)];
        let find_target = || if_there(&to_dir, || self.seen_at(&to_dir, &to.1));
        let mut target = find_target()?;
        if target.map_or(Ok(false), |seen| self.finish_move_of(caller, &seen))? {
            target = find_target()?;
        }
        moved.extend(
            target.take_if(|_| flags.contains(RenameFlags::EXCHANGE)).map(|seen| (seen, &from)),
        );
        self.removing(caller, target, || {
            fs::renameat_with(&from_dir, &from.1, &to_dir, &to.1, flags)
        })?;
        for (seen, (parent, name)) in &moved {
            self.nodes.of(&seen.identity).inspect(|node| node.rename(*parent, name));
        }
        self.leases.outwait(moved.iter().map(|(seen, _)| seen).chain(&target));
        // A move that began meanwhile looks for the name, and must find it before it changes again.
        for (seen, _) in &moved {
            self.finish_move_of(caller, seen)?;
        }
        Ok(())
    }

    /// Takes a name from `victim`. If that was its last, its state goes too.
    fn removing(
        &self,
        caller: &Caller,
        victim: Option<Seen>,
        remove: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
        let node = victim.and_then(|seen| Some((self.nodes.of(&seen.identity)?, seen.stat)));
        let Some((node, stat)) = node else {
            self.waits.ensure_awaited(caller)?;
            return self.as_caller(caller, remove);
        };
        // Read first: once the file is gone, its number may be another's.
        let view = self.view(&node, stat, true)?;
        let last = view.links() <= 1 && kind(&stat) == FileType::RegularFile;
        let pointer = if last { self.doomed_pointer(&view)? } else { None };
        self.waits.ensure_awaited(caller)?;
        self.as_caller(caller, remove)?;
        pointer
            .into_iter()
            .for_each(|pointer| self.remove_pointer(&caller.steadfast(), pointer, &view));
        let gone = node.is_dir() || view.links() <= 1 && !view.listing.is_active();
        if gone && node.identity.birth == Birth::Unknown {
            self.nodes.retire(&node);
        }
        if let Some(removal) = access::after_unlink(&view.listing).filter(|_| view.links() <= 1) {
            if view.listing.is_active() {
                // The kernel has the directory locked, and a silent rank must not keep it so.
                self.waits.engine().submit(removal, drop);
            } else {
                // What this leaves behind, `plait gc` clears.
                let _ = self.waits.command(caller, removal);
            }
        }
        Ok(())
    }
}
