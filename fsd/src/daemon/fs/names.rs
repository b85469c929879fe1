//! Directories and the names in them. These pass through: pins keep the merge independent of names.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use plaitfs_engine::Result;
use plaitfs_engine::backing::fd_path;
use plaitfs_engine::format::layout::STATE_DIR;
use plaitfs_engine::protocol::Command;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Statx};
use rustix::io::Errno;

use super::attrs::kind;
use super::nodes::{ROOT, stat_at, stat_if_there};
use super::{Attr, Caller, Fs};

pub enum Created {
    Dir(Mode),
    Special { mode: u32, device: u64 },
    Symlink(PathBuf),
    Link(u64),
}

pub fn is_hidden(parent: u64, name: &OsStr) -> bool {
    parent == ROOT && name == STATE_DIR
}

impl Fs {
    /// The directory in which a name is about to be made, removed or looked up.
    pub(super) fn dir_for(
        &self,
        parent: u64,
        name: &OsStr,
        if_hidden: Errno,
    ) -> Result<Arc<OwnedFd>> {
        if is_hidden(parent, name) {
            return Err(if_hidden.into());
        }
        self.nodes.dir(parent)
    }

    pub(super) fn enter(&self, parent: u64, name: &OsStr, stat: Statx) -> Result<Attr> {
        let node = self.nodes.remember(parent, name, &stat);
        let view = self.view(&node, stat, false).inspect_err(|_| self.nodes.forget(node.id, 1))?;
        Ok(self.attr(&node, &view))
    }

    pub fn lookup(&self, parent: u64, name: &OsStr) -> Result<Attr> {
        self.lookup_mirror(parent, name).unwrap_or_else(|| self.lookup_real(parent, name))
    }

    pub(super) fn lookup_real(&self, parent: u64, name: &OsStr) -> Result<Attr> {
        let dir = self.dir_for(parent, name, Errno::NOENT)?;
        if self.backing.caches_names() {
            stat_at(&dir, "")?;
        }
        self.enter(parent, name, stat_at(&dir, name)?)
    }

    pub fn forget(&self, id: u64, count: u64) {
        self.nodes.forget(self.nodes.mirrors.forget(id, count), count);
    }

    /// A directory that is kept open may have been removed by another rank, and its number used again.
    pub fn note_stale(&self) {
        self.nodes.close_dirs();
    }

    pub fn make(&self, caller: &Caller, parent: u64, name: &OsStr, what: &Created) -> Result<Attr> {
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
                if self.finish_move_of(caller, &stat_at(&file, "")?)? {
                    file = self.open_node(&node, OFlags::PATH)?;
                }
                self.as_caller(caller, || {
                    fs::linkat(fs::CWD, fd_path(&file), &dir, name, AtFlags::SYMLINK_FOLLOW)
                })?;
            }
        }
        self.enter(parent, name, stat_at(&dir, name)?)
    }

    pub fn readlink(&self, id: u64) -> Result<CString> {
        Ok(fs::readlinkat(self.open_node(&*self.nodes.get(id)?, OFlags::PATH)?, c"", Vec::new())?)
    }

    pub fn unlink(&self, caller: &Caller, parent: u64, name: &OsStr, flags: AtFlags) -> Result<()> {
        let dir = self.dir_for(parent, name, Errno::PERM)?;
        let victim = self.settled(caller, &dir, name)?;
        self.removing(caller, Some(victim), || fs::unlinkat(&dir, name, flags))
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
        let mut target = stat_if_there(&to_dir, &to.1)?;
        if target.map_or(Ok(false), |stat| self.finish_move_of(caller, &stat))? {
            target = stat_if_there(&to_dir, &to.1)?;
        }
        moved.extend(
            target.take_if(|_| flags.contains(RenameFlags::EXCHANGE)).map(|stat| (stat, &from)),
        );
        self.removing(caller, target, || {
            fs::renameat_with(&from_dir, &from.1, &to_dir, &to.1, flags)
        })?;
        for (stat, (parent, name)) in &moved {
            self.nodes
                .get(self.nodes.id_of(stat))
                .iter()
                .for_each(|node| node.rename(*parent, name));
        }
        // A move that began meanwhile looks for the name, and must find it before it changes again.
        for (stat, _) in &moved {
            self.finish_move_of(caller, stat)?;
        }
        Ok(())
    }

    /// Takes a name from `victim`. If that was its last, its state goes too.
    fn removing(
        &self,
        caller: &Caller,
        victim: Option<Statx>,
        remove: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
        let node =
            victim.and_then(|stat| Some((self.nodes.get(self.nodes.id_of(&stat)).ok()?, stat)));
        let Some((node, stat)) = node else {
            self.ensure_awaited(caller)?;
            return self.as_caller(caller, remove);
        };
        // Read first: once the file is gone, its number may be another's.
        let view = self.view(&node, stat, true)?;
        let last = view.links() <= 1 && kind(&stat) == FileType::RegularFile;
        let pointer = if last { self.doomed_pointer(&node, &view)? } else { None };
        self.ensure_awaited(caller)?;
        self.as_caller(caller, remove)?;
        pointer
            .into_iter()
            .for_each(|pointer| self.remove_pointer(&caller.steadfast(), pointer, &view));
        if kind(&stat) == FileType::Directory {
            self.nodes.close_dir(node.id);
        } else if view.links() <= 1 && view.listing.is_active() {
            // The kernel has the directory locked, and a silent rank must not keep it so.
            self.engine.submit(Command::Unlinked(view.listing), drop);
        } else if view.links() <= 1 && view.listing.head().is_some() {
            // What this leaves behind, `plait gc` clears.
            let _ = self.command(caller, Command::Unlinked(view.listing));
        }
        Ok(())
    }
}
