//! Open files: opening, syncing and closing them.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plaitfs_config::{Pointer, Rule};
use plaitfs_engine::backing::{Anchor, birth_of};
use plaitfs_engine::journal::Source;
use plaitfs_engine::protocol::{Command, Edit};
use plaitfs_engine::{FileKey, Result, Stamp, Watch};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use super::append::Route;
use super::attrs::{View, kind, unless_unmerged};
use super::locks::Closed;
use super::nodes::{Node, open_found, reopen, stat_at};
use super::sharing::Role;
use super::waits::for_a_program;
use super::{Attr, Caller, Fs};

/// The kernel's own flag for an open by `exec`.
const EXEC: u32 = 0x20;

pub struct Handle {
    pub id: u64,
    pub node: Arc<Node>,
    /// Read-only, write-only or both.
    pub access: OFlags,
    pub rule: Rule,
    /// A handle that only appends has none, so that open files do not use up descriptors.
    file: Mutex<Option<Arc<File>>>,
    pub route: Mutex<Route>,
    /// With a shared pointer, a write at or past this offset is an append.
    pub floor: AtomicU64,
    /// Of the records that a sync must report as set aside.
    pub watch: Watch,
    /// The indexed length when the file was opened, and the range below it that was written directly.
    pub indexed: u64,
    pub overwritten: Mutex<Option<Range<u64>>>,
    pub role: Role,
}

pub struct Opened {
    pub handle: u64,
    /// Whether the handle may see the file grow through a merge.
    pub merging: bool,
}

impl Handle {
    pub fn reads(&self) -> bool {
        self.access != OFlags::WRONLY
    }

    fn keep(&self, file: Arc<File>) -> Arc<File> {
        self.node.add_file(&file);
        // Closing the one before may wait for the backing, so it is done with the lock let go.
        let _before = self.file.lock().replace(file.clone());
        file
    }
}

impl Fs {
    pub(super) fn handle(&self, id: u64) -> Result<Arc<Handle>> {
        Ok(self.handles.read().get(&id).cloned().ok_or(Errno::BADF)?)
    }

    /// A handle's main file as it is now, which may be on a fresh inode.
    pub(super) fn current(&self, caller: &Caller, handle: &Handle) -> Result<(Arc<File>, View)> {
        let kept = handle.file.lock().clone();
        if let Some(file) = kept {
            let view = self.fresh_view(&handle.node, &file)?;
            if !view.has_moved() {
                return Ok((file, view));
            }
            self.finish_move(caller, &view.listing)?;
        }
        let file = handle.keep(Arc::new(
            self.open_node(&handle.node, handle.access | self.backing.uncached())?.into(),
        ));
        let view = self.fresh_view(&handle.node, &file)?;
        Ok((file, view))
    }

    /// The protocol's thread may be the last to close its descriptor, which with `O_PATH` cannot wait.
    pub(super) fn anchor(&self, node: &Node, file: &File, view: &View) -> Result<Anchor> {
        Ok(Anchor {
            inode: view.stat.stx_ino,
            birth: birth_of(file.as_fd(), &view.stat),
            path: self.nodes.path(node).into_os_string().into_vec(),
            fd: Some(Arc::new(reopen(file, OFlags::PATH)?)),
        })
    }

    pub fn open(
        &self,
        caller: &Caller,
        id: u64,
        flags: OFlags,
        drop_privileges: bool,
    ) -> Result<Opened> {
        if let Some(original) = self.nodes.mirrors.original(id) {
            return self.open_queue(caller, original, flags);
        }
        let node = self.nodes.get(id)?;
        // A program that may be run need not be readable.
        let fd = if flags.bits() & EXEC != 0 {
            self.open_node(&node, self.access_for(flags))?
        } else {
            self.open_for(caller, &node, self.access_for(flags))?
        };
        if drop_privileges {
            self.drop_privileges(&node)?;
        }
        self.adopt(caller, node, fd, flags)
    }

    pub fn create(
        &self,
        caller: &Caller,
        parent: u64,
        name: &OsStr,
        mode: Mode,
        flags: OFlags,
    ) -> Result<(Attr, Opened)> {
        let dir = self.dir_for(parent, name, Errno::PERM)?;
        self.await_name(caller, &dir, name)?;
        let fd = self.open_or_create(caller, &dir, name, mode, flags)?;
        let stat = stat_at(&fd, "")?;
        if kind(&stat) != FileType::RegularFile {
            return Err(Errno::STALE.into());
        }
        let node = self.nodes.remember(parent, name, &stat);
        let id = node.id;
        let created = self.adopt(caller, node, fd, flags).and_then(|opened| {
            let attr = self.getattr(id).inspect_err(|_| self.release(caller, opened.handle))?;
            Ok((attr, opened))
        });
        created.inspect_err(|_| self.nodes.forget(id, 1))
    }

    /// Another rank may have made the name since the kernel looked, even as a FIFO or a symlink, and then
    /// nobody has checked the caller. `ESTALE` makes the kernel look again.
    fn open_or_create(
        &self,
        caller: &Caller,
        dir: &OwnedFd,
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
    fn access_for(&self, flags: OFlags) -> OFlags {
        let reads_and_truncates = flags & (OFlags::RWMODE | OFlags::TRUNC) == OFlags::TRUNC;
        self.backing.uncached()
            | if reads_and_truncates { OFlags::RDWR } else { flags & OFlags::RWMODE }
    }

    fn adopt(
        &self,
        caller: &Caller,
        node: Arc<Node>,
        fd: OwnedFd,
        flags: OFlags,
    ) -> Result<Opened> {
        let (file, access) = (Arc::new(File::from(fd)), flags & OFlags::RWMODE);
        let writes = access != OFlags::RDONLY;
        let view = self.fresh_view(&node, &file)?;
        let truncates = flags.contains(OFlags::TRUNC);
        let known_size = node.size.load(Relaxed);
        let len = if truncates { 0 } else { self.attr(&node, &view).stat.stx_size };
        let path = self.nodes.path(&node);
        let handle = Handle {
            id: self.next_handle.fetch_add(1, Relaxed),
            access,
            rule: self.rules.rule(&path),
            node,
            file: Mutex::default(),
            route: Mutex::default(),
            floor: AtomicU64::new(len),
            watch: self.journal.losses.watch(),
            indexed: if view.listing.head().is_some() { len } else { 0 },
            overwritten: Mutex::default(),
            role: Role::default(),
        };
        handle.role.collective.store(self.rules.collective_read(&path), Relaxed);
        let appends =
            writes && (flags.contains(OFlags::APPEND) || handle.rule.pointer == Pointer::Shared);
        if appends {
            self.join(caller, &handle, &file, &view)?;
        }
        if truncates {
            // Having joined, the file has state, and the truncation is ordered with other ranks' appends.
            self.truncate(caller, &handle.node, &file, 0)?;
        } else if flags.bits() & EXEC != 0 {
            // `exec` maps the file without asking for its size. This makes the kernel look it up again.
            if self.merge(caller, &view.listing, true)?
                && self.fresh_view(&handle.node, &file)?.len() != known_size
            {
                return Err(Errno::STALE.into());
            }
        } else if handle.reads() {
            // What is written stays readable. The error comes again at its end.
            unless_unmerged(self.merge_to_read(caller, &handle.node, &view))?;
        }
        if handle.reads()
            || !flags.contains(OFlags::APPEND)
            || matches!(*handle.route.lock(), Route::Direct)
        {
            handle.keep(file);
        }
        handle.node.readers.fetch_add(handle.reads().into(), Relaxed);
        let id = handle.id;
        self.handles.write().insert(id, Arc::new(handle));
        Ok(Opened { handle: id, merging: appends || view.listing.is_active() })
    }

    /// A process closes a descriptor. Gives the error of a record that had to be dropped, and the
    /// locks that the process had.
    pub fn flush(
        &self,
        caller: &Caller,
        handle: u64,
        process: u64,
    ) -> (Result<()>, Option<Closed>) {
        let Ok(handle) = self.handle(handle) else { return (Ok(()), None) };
        self.call_has_returned(caller, &handle.node);
        let source = Source { handle: handle.id, process };
        let flushed = handle
            .stream()
            .map_or(Ok(()), |(_, stream)| self.journal.flush(stream, source, Stamp::now()));
        (flushed.map_err(for_a_program), handle.node.close_locks(process))
    }

    pub fn fsync(&self, caller: &Caller, handle: u64, data_only: bool) -> Result<()> {
        let handle = self.handle(handle)?;
        self.before_answer(caller, || self.every_call_has_returned(&handle.node))?;
        self.sync(caller, &handle, data_only)
    }

    pub(super) fn sync(&self, caller: &Caller, handle: &Handle, data_only: bool) -> Result<()> {
        let kept = handle.file.lock().is_some();
        let mut key = self.seal(handle);
        let mut known = key.unwrap_or(FileKey(handle.node.inode));
        if kept {
            let (file, view) = self.current(caller, handle)?;
            if data_only { file.sync_data() } else { file.sync_all() }?;
            key = key.or(view.listing.is_active().then_some(view.listing.key));
            known = key.unwrap_or(view.listing.key);
        }
        key.map_or(Ok(()), |key| self.command(caller, Command::Sync(Some(key))).map(drop))?;
        self.journal.losses.check(Some(known), &handle.watch)
    }

    /// Whether [`Fs::release`] may have to wait.
    pub fn release_waits(&self, handle: u64) -> bool {
        self.handle(handle)
            .is_ok_and(|handle| handle.node.begin_release() || handle.file.lock().is_some())
    }

    pub fn release(&self, caller: &Caller, handle: u64) {
        let Some(handle) = self.handles.write().remove(&handle) else { return };
        handle.node.readers.fetch_sub(handle.reads().into(), Relaxed);
        *handle.route.lock() = Route::Unknown;
        let overwritten = handle.overwritten.lock().take();
        if let Err(error) =
            overwritten.map_or(Ok(()), |range| self.index_overwritten(caller, &handle, range))
        {
            let path = self.nodes.path(&handle.node);
            tracing::warn!("`plait verify` will take an overwrite of {path:?} for damage: {error}");
        }
        self.unlock_handle(caller, &handle);
    }

    fn index_overwritten(&self, caller: &Caller, handle: &Handle, range: Range<u64>) -> Result<()> {
        let (file, view) = self.current(caller, handle)?;
        let edit = Edit::Overwritten { offset: range.start, len: range.end - range.start };
        self.command(caller, Command::Edit(self.anchor(&handle.node, &file, &view)?, edit))
            .map(drop)
    }

    pub fn has_readers(&self) -> bool {
        self.handles.read().values().any(|handle| handle.reads())
    }

    /// Finds the files with readers here that have become active, or still are. Cached attributes will
    /// do: a reader that asks for the size, or reads at the end, finds out at once.
    pub fn watch_readers(&self) {
        let readers: Vec<_> =
            self.handles.read().values().filter(|handle| handle.reads()).cloned().collect();
        for handle in readers {
            let Some(file) = handle.file.lock().clone() else { continue };
            let stat = fs::statx(
                &file,
                c"",
                AtFlags::EMPTY_PATH,
                StatxFlags::TYPE | StatxFlags::INO | StatxFlags::NLINK,
            );
            let view = stat
                .ok()
                .filter(|stat| stat.stx_nlink > 1)
                .and_then(|stat| self.view(&handle.node, stat, false).ok());
            if let Some(view) = view.filter(|view| view.listing.is_active()) {
                self.watch(&handle.node, &view.listing);
            }
        }
    }
}
