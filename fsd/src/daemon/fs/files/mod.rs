//! Open files: opening, syncing and closing them.

mod attrs;
mod collective;
mod contents;
mod loans;
mod offsets;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use plaitfs_config::{FileRules, Pointer};
use plaitfs_engine::protocol::{Command, Edit};
use plaitfs_engine::{Error, FileKey, Result, access};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub use self::attrs::Attr;
use self::attrs::shown;
use self::loans::Recall;
pub use self::offsets::Warnings;
use crate::fs::Caller;
use crate::fs::appends::{Appender, Appends, Cursor, told};
use crate::fs::names::{Names, Node, Slots, View};
use crate::fs::waits::{Waits, unless_unmerged};

/// The kernel's own flag for an open by `exec`.
const EXEC: u32 = 0x20;

pub struct Files {
    names: Arc<Names>,
    appends: Arc<Appends>,
    waits: Arc<Waits>,
    rules: FileRules,
    pub warnings: Warnings,
    handles: RwLock<HashMap<u64, Arc<Handle>>>,
    recall: Recall,
}

pub struct Handle {
    pub id: u64,
    pub node: Arc<Node>,
    /// Read-only, write-only or both.
    pub access: OFlags,
    pub appender: Appender,
    pub slots: Slots,
    /// A handle that only appends has none, so that open files do not use up descriptors.
    file: Mutex<Option<Arc<File>>>,
    /// The indexed length when the file was opened, and the range below it that was written directly.
    indexed: u64,
    overwritten: Mutex<Option<Range<u64>>>,
    /// Where its positional writes have reached, as long as each was at the end of the file.
    frontier: AtomicU64,
    collective: collective::Choice,
}

pub struct Opened {
    pub handle: u64,
    /// Whether the handle may see the file grow through a merge.
    pub merging: bool,
    /// The file's last byte and its offset, if the kernel may not know that the file reaches so far.
    pub last_byte: Option<(u64, u8)>,
}

impl Handle {
    pub fn reads(&self) -> bool {
        self.access != OFlags::WRONLY
    }

    /// Whether closing it may wait for the backing.
    pub fn has_descriptor(&self) -> bool {
        self.file.lock().is_some()
    }

    pub fn read_collectively(&self) {
        self.collective.want();
    }

    fn keep(&self, file: Arc<File>) -> Arc<File> {
        self.node.add_file(&file);
        // Closing the one before may wait for the backing, so it is done with the lock let go.
        let _before = self.file.lock().replace(file.clone());
        file
    }
}

impl Files {
    pub fn new(
        names: Arc<Names>,
        appends: Arc<Appends>,
        waits: Arc<Waits>,
        rules: FileRules,
    ) -> Self {
        Self {
            names,
            appends,
            waits,
            rules,
            warnings: Warnings::default(),
            handles: RwLock::default(),
            recall: Recall::new(),
        }
    }

    pub fn handle(&self, id: u64) -> Result<Arc<Handle>> {
        Ok(self.handles.read().get(&id).cloned().ok_or(Errno::BADF)?)
    }

    /// A handle's main file as it is now, which may be on a fresh inode.
    pub fn current(&self, caller: &Caller, handle: &Handle) -> Result<(Arc<File>, View)> {
        const MOST_MOVES: usize = 8;
        let (mut kept, access) = (handle.file.lock().clone(), handle.access);
        for _ in 0..=MOST_MOVES {
            let open =
                || self.names.open_node(&handle.node, access | self.names.backing().uncached());
            let file = match kept.take() {
                Some(file) => file,
                None => handle.keep(Arc::new(open()?.into())),
            };
            let view = self.names.fresh_view(&handle.node, &file)?;
            if !view.has_moved() {
                return Ok((file, view));
            }
            self.names.finish_move(caller, &view.listing)?;
        }
        Err(Error::new(Errno::STALE, "the file keeps moving to fresh inodes"))
    }

    pub fn open(&self, caller: &Caller, id: u64, flags: OFlags, disarm: bool) -> Result<Opened> {
        let node = self.names.node(id)?;
        // A program that may be run need not be readable.
        let fd = if flags.bits() & EXEC != 0 {
            self.names.open_node(&node, self.names.access_for(flags))?
        } else {
            self.names.open_for(caller, &node, self.names.access_for(flags))?
        };
        if disarm {
            self.names.drop_privileges(&node)?;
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
        let (node, fd) = self.names.create(caller, parent, name, mode, flags)?;
        let id = node.id;
        let created = self.adopt(caller, node, fd, flags).and_then(|opened| {
            let view =
                self.names.stat(id).inspect_err(|_| _ = self.release(caller, opened.handle))?;
            Ok((self.steady_attr(caller, &view), opened))
        });
        created.inspect_err(|_| self.names.forget(id, 1))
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
        let truncates = flags.contains(OFlags::TRUNC);
        let view = match writes || truncates {
            true => self.names.fresh_view(&node, &file)?,
            false => self.names.quick_view(&node, &file)?,
        };
        let len = if truncates { 0 } else { view.len() };
        let path = self.names.path(&node);
        let (id, rule) = (self.names.new_id(), self.rules.rule(&path));
        let guesses = rule.pointer == Pointer::Auto;
        let disguises = match rule.pointer {
            Pointer::Private => false,
            Pointer::Shared => writes,
            Pointer::Auto => {
                let plain = !flags.intersects(OFlags::APPEND | OFlags::TRUNC | OFlags::EXCL);
                writes && plain && !node.foreign && self.may_be_a_log(&file, &view)
            }
        };
        let cursor = disguises.then(|| Cursor::new(caller.pid(), guesses));
        let handle = Handle {
            id,
            access,
            appender: self.appends.appender(id, node.clone(), rule.records, cursor),
            node,
            slots: Slots::default(),
            file: Mutex::default(),
            indexed: access::indexed_len(&view.listing, len),
            overwritten: Mutex::default(),
            frontier: len.into(),
            collective: collective::Choice::new(self.rules.collective_read(&path)),
        };
        let appends = disguises || (writes && flags.contains(OFlags::APPEND));
        if appends {
            let joined = self.appends.join(caller, &handle.appender, &file, &view);
            match (joined, handle.appender.cursor.as_ref().filter(|_| guesses)) {
                // A program that may only mean to read, or to make room, must get its descriptor.
                (Err(error), Some(cursor)) if error.errno() != Errno::INTR => {
                    tracing::warn!("writes to {path:?} stay positional: {error}");
                    cursor.turn_positional();
                }
                (Err(error), None)
                    if self.names.ensure_shared(&handle.node, &file) == Err(error.clone()) =>
                {
                    self.warnings.add(error.to_string());
                    return Err(error);
                }
                (joined, _) => joined?,
            }
        }
        if truncates {
            // Having joined, the file has state, and the truncation is ordered with other ranks' appends.
            self.truncate(caller, &handle.node, &file, 0)?;
            told(&handle.node).store(0, Relaxed);
        } else if flags.bits() & EXEC != 0 {
            self.merge_to_read(caller, &view)?;
        } else if handle.reads() {
            // What is written stays readable. The error comes again at its end.
            unless_unmerged(self.merge_to_read(caller, &view))?;
        }
        let reads = handle.reads() && !truncates;
        let last_byte = if reads { self.last_byte(&file, &view)? } else { None };
        if let Some(cursor) = handle.appender.cursor.as_ref().filter(|_| !truncates) {
            let size = || self.getattr(caller, handle.node.id, None).map(|it| it.stat.stx_size);
            cursor.restart(if flags.contains(OFlags::APPEND) { len } else { size()? });
        }
        if handle.reads() || !flags.contains(OFlags::APPEND) || handle.appender.is_direct() {
            handle.keep(file);
        }
        self.suspend_loans(&handle.node)?;
        shown(&handle.node).count(access, 1);
        self.handles.write().insert(id, Arc::new(handle));
        Ok(Opened { handle: id, merging: appends || view.listing.is_active(), last_byte })
    }

    pub fn fsync(&self, caller: &Caller, handle: u64, data_only: bool) -> Result<()> {
        let handle = self.handle(handle)?;
        self.waits.before_answer(caller, || self.appends.every_call_has_returned(&handle.node))?;
        self.sync(caller, &handle, data_only)?;
        self.ensure_not_passed(caller, &handle)
    }

    fn sync(&self, caller: &Caller, handle: &Handle, data_only: bool) -> Result<()> {
        let mut key = self.appends.seal(caller, &handle.appender);
        let mut known = key.unwrap_or(FileKey(handle.node.inode));
        if handle.has_descriptor() {
            let (file, view) = self.current(caller, handle)?;
            if data_only { file.sync_data() } else { file.sync_all() }?;
            key = key.or(view.listing.is_active().then_some(view.listing.key));
            known = key.unwrap_or(view.listing.key);
        }
        key.map_or(Ok(()), |key| self.waits.command(caller, Command::Sync(Some(key))).map(drop))?;
        self.appends.check_losses(&handle.appender, known)
    }

    pub fn release(&self, caller: &Caller, handle: u64) -> Option<Arc<Handle>> {
        let handle = self.handles.write().remove(&handle)?;
        shown(&handle.node).count(handle.access, -1);
        self.resume_loans(&handle.node);
        handle.appender.close();
        let overwritten = handle.overwritten.lock().take();
        if let Err(error) =
            overwritten.map_or(Ok(()), |range| self.index_overwritten(caller, &handle, range))
        {
            let path = self.names.path(&handle.node);
            tracing::warn!("`plait verify` will take an overwrite of {path:?} for damage: {error}");
        }
        Some(handle)
    }

    fn index_overwritten(&self, caller: &Caller, handle: &Handle, range: Range<u64>) -> Result<()> {
        let (file, view) = self.current(caller, handle)?;
        let edit = Edit::Overwritten { offset: range.start, len: range.end - range.start };
        self.waits.command(caller, Command::Edit(self.names.anchor(&file, &view)?, edit)).map(drop)
    }
}
