//! Translates each FUSE request to a call of the filesystem, and does nothing else.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use plaitfs::locate::MOUNT_XATTR;
use plaitfs_client::wire;
use plaitfs_engine::Stamp;
use plaitfs_lanes::grant;
use rustix::fs::{self as sys, AtFlags, Mode, OFlags, Timestamps};

use super::convert::timespec;
use super::features::caching;
use super::replies::{Answer, Buffered, Entry, OpenDir, OpenFile, Xattr};
use super::{Adapter, caller};
use crate::fs::{Changes, Created, Fs, Lock, Piece, Range};

/// A reader that could seek would read ahead, and one that could trust the size would read nothing.
const LIKE_A_PIPE: FopenFlags = FopenFlags::FOPEN_DIRECT_IO
    .union(FopenFlags::FOPEN_NONSEEKABLE)
    .union(FopenFlags::FOPEN_STREAM);

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

impl Adapter {
    fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        what: impl FnOnce(&Fs) -> Created + Send + 'static,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.serve(request, reply, move |fs, caller| {
            let view = fs.names.make(caller, parent.0, &name, &what(fs))?;
            let (loan, lease) = (Duration::ZERO, Duration::ZERO);
            Ok(Entry { attr: fs.files.steady_attr(caller, &view), loan, lease })
        });
    }

    fn remove(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        flags: AtFlags,
        reply: ReplyEmpty,
    ) {
        let name = name.to_owned();
        self.serve(request, reply, move |fs, caller| {
            fs.names.unlink(caller, parent.0, &name, flags)
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.negotiate(config)
    }

    fn interrupt(&self, _: &Request, target: RequestId) -> Result<(), Errno> {
        self.fs.waits.interrupt(target.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve(request, reply, move |fs, caller| {
            let (started, view) = (Stamp::now(), fs.names.lookup(caller, parent.0, &name)?);
            let attr = fs.files.steady_attr(caller, &view);
            let loan = fs.files.lend(&view).inspect_err(|_| fs.names.forget(attr.id, 1))?;
            Ok(Entry { attr, loan, lease: fs.names.leases.grant(&view, started) })
        });
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.fs.names.forget(node.0, count);
    }

    fn getattr(
        &self,
        request: &Request,
        node: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        // A read through the kernel's cache stops at the size, and shows only as this request for it.
        let reading = handle.filter(|_| !self.direct_mmap);
        self.serve(request, reply, move |fs, caller| {
            reading.map_or(Ok(()), |handle| fs.files.merge_for_reader(caller, handle.0))?;
            fs.files.getattr(caller, node.0, handle.map(|handle| handle.0))
        });
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let times = atime.or(mtime).map(|_| Timestamps {
            last_access: timespec(atime),
            last_modification: timespec(mtime),
        });
        let handle = handle.map(|handle| handle.0);
        let changes = Changes { mode, uid, gid, size, times, handle, drop_privileges };
        self.serve(request, reply, move |fs, caller| fs.files.setattr(caller, node.0, &changes));
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        self.serve(request, reply, move |fs, _| fs.names.readlink(node.0));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let special = move |fs: &Fs| Created::Special {
            mode: fs.names.masked(parent.0, mode, umask),
            device: device.into(),
        };
        self.make(request, parent, name, special, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let dir = move |fs: &Fs| {
            Created::Dir(Mode::from_raw_mode(fs.names.masked(parent.0, mode, umask)))
        };
        self.make(request, parent, name, dir, reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.into();
        self.make(request, parent, name, |_| Created::Symlink(target), reply);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, move |_| Created::Link(node.0), reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, AtFlags::empty(), reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, AtFlags::REMOVEDIR, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = ((parent.0, name.to_owned()), (new_parent.0, new_name.to_owned()));
        let flags = sys::RenameFlags::from_bits_retain(flags.bits());
        self.serve(request, reply, move |fs, caller| fs.names.rename(caller, from, to, flags));
    }

    fn open(
        &self,
        request: &Request,
        node: INodeNo,
        flags: OpenFlags,
        drop_privileges: bool,
        reply: ReplyOpen,
    ) {
        let (direct_mmap, notifier) = (self.direct_mmap, self.notifier.clone());
        self.serve(request, reply, move |fs, caller| {
            if fs.names.is_mirror(node.0) {
                let opened = fs.sharing.open_queue(caller, node.0, open_flags(flags.0))?;
                return Ok(OpenFile(opened.handle, LIKE_A_PIPE));
            }
            let opened = fs.files.open(caller, node.0, open_flags(flags.0), drop_privileges)?;
            if let Some(((offset, byte), notifier)) = opened.last_byte.zip(notifier.get()) {
                let stored = notifier.store(node, offset, &[byte]);
                stored.inspect_err(|_| fs.release(caller, opened.handle))?;
            }
            Ok(OpenFile(opened.handle, caching(direct_mmap, opened.merging)))
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _drop_privileges: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (name, direct_mmap) = (name.to_owned(), self.direct_mmap);
        self.serve(request, reply, move |fs, caller| {
            let mode = Mode::from_raw_mode(fs.names.masked(parent.0, mode, umask));
            let (attr, opened) =
                fs.files.create(caller, parent.0, &name, mode, open_flags(flags))?;
            Ok((attr, OpenFile(opened.handle, caching(direct_mmap, opened.merging))))
        });
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        process: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a read that goes straight to its process names it.
        let paged = process.is_none();
        self.serve(request, reply, move |fs, caller| {
            Buffered::fill(size, |buffer| fs.read(caller, handle.0, offset, buffer, paged))
        });
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        write_flags: WriteFlags,
        flags: OpenFlags,
        process: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let piece = Piece {
            handle: handle.0,
            process: process.map_or(0, |owner| owner.0),
            offset,
            bytes,
            flags: open_flags(flags.0),
            mapped: write_flags.contains(WriteFlags::FUSE_WRITE_CACHE),
            drop_privileges: write_flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
        };
        let len = bytes.len();
        self.readers.begin(request.pid(), if flags.0 & libc::O_APPEND == 0 { 0 } else { node.0 });
        if let Some(outcome) = self.fs.try_write(&caller(request), &piece) {
            reply.answer(&self.fs, outcome.map(|()| len));
            return self.readers.end();
        }
        if let Some(blocking) = self.readers.may_block() {
            self.serve_here(request, reply, blocking, |fs, caller| {
                fs.files.write(caller, &piece).map(|()| len)
            });
        } else {
            let piece = piece.to_owned();
            self.serve_aside(request, reply, move |fs, caller| {
                fs.files.write(caller, &piece).map(|()| len)
            });
        }
        self.readers.end();
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let (caller, pending) = (caller(request), self.pending.clone());
        let (flushed, locks) = self.fs.flush(&caller, handle.0, owner.0);
        let Some(locks) = locks else {
            reply.answer(&self.fs, flushed);
            return self.readers.end();
        };
        if pending.has_let_go(&caller) {
            reply.ok();
            return self.close(move |fs| _ = fs.locks.unlock_closed(&caller, locks));
        }
        pending.enter(caller, reply);
        self.close(move |fs| {
            let unlocked = fs.locks.unlock_closed(&caller, locks);
            pending.finish::<ReplyEmpty, ()>(fs, &caller, flushed.and(unlocked), None);
        });
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let caller = caller(request);
        let release = move |fs: &Fs| {
            fs.release(&caller, handle.0);
            reply.ok();
        };
        if self.fs.release_waits(handle.0) {
            return self.close(release);
        }
        release(&self.fs);
        self.readers.end();
    }

    fn fsync(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, reply, move |fs, caller| fs.files.fsync(caller, handle.0, data_only));
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = sys::FallocateFlags::from_bits_retain(mode as u32);
        self.serve(request, reply, move |fs, caller| {
            fs.files.fallocate(caller, handle.0, offset, len, mode)
        });
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        self.serve(request, reply, move |fs, caller| {
            fs.files.seek(caller, handle.0, offset as u64, whence == libc::SEEK_HOLE)
        });
    }

    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        if command == wire::OPCODE {
            let call = input.to_vec();
            return self.serve(request, reply, move |fs, caller| {
                Ok(fs.sharing.call(caller, handle.0, &call))
            });
        }
        let Some(message) = input.try_into().ok().filter(|_| command == grant::IOCTL) else {
            reply.error(Errno::ENOTTY);
            return self.readers.end();
        };
        self.serve(request, reply, move |fs, caller| {
            fs.grant(caller, handle.0, &message).map(Vec::from)
        });
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.serve(request, reply, move |fs, caller| fs.names.opendir(caller, node.0).map(OpenDir));
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let room = reply.remaining_capacity();
        self.serve(request, reply, move |fs, _| fs.names.readdir(node.0, handle.0, offset, room));
    }

    fn fsyncdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, reply, move |fs, caller| fs.fsyncdir(caller, handle.0));
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.close(move |fs| {
            fs.names.releasedir(handle.0);
            reply.ok();
        });
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.serve(request, reply, move |fs, _| fs.names.statfs());
    }

    fn access(&self, request: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let mask = sys::Access::from_bits_retain(mask.bits() as _);
        self.serve(request, reply, move |fs, _| fs.names.access(node.0, mask));
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        // `plait status` must get this even when every other thread is stuck.
        if name == MOUNT_XATTR {
            return reply.answer(
                &self.fs,
                Xattr::fill(size, |value| self.fs.names.mount_xattr(node.0, value)),
            );
        }
        let name = name.to_owned();
        self.serve(request, reply, move |fs, caller| {
            Xattr::fill(size, |value| fs.names.getxattr(caller, node.0, &name, value))
        });
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        self.serve(request, reply, move |fs, caller| {
            Xattr::fill(size, |names| fs.names.listxattr(caller, node.0, names))
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value, flags) =
            (name.to_owned(), value.to_vec(), sys::XattrFlags::from_bits_retain(flags as u32));
        self.serve(request, reply, move |fs, caller| {
            fs.names.setxattr(caller, node.0, &name, &value, flags)
        });
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.serve(request, reply, move |fs, caller| fs.names.removexattr(caller, node.0, &name));
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        last: u64,
        kind: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        let lock = Lock { owner: owner.0, kind, range: Some(Range { start, last }) };
        self.serve(request, reply, move |fs, caller| fs.locks.test_lock(caller, handle.0, lock));
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        last: u64,
        kind: i32,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = Lock { owner: owner.0, kind, range: Some(Range { start, last }) };
        self.serve_aside(request, reply, move |fs, caller| {
            fs.locks.lock(caller, handle.0, lock, wait)
        });
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = Lock { owner: owner.0, kind, range: None };
        self.serve_aside(request, reply, move |fs, caller| {
            fs.locks.lock(caller, handle.0, lock, wait)
        });
    }
}
