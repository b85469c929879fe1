//! Translates each FUSE request to a call of the filesystem, and does nothing else.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::Path;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use plaitfs_client::wire;
use plaitfs_preload::grant;
use rustix::fs::{self as sys, AtFlags, Mode, OFlags, Timestamps};

use super::convert::{file_attr, file_type, timespec};
use super::features::caching;
use super::replies::{TTL, errno, send_attr, send_empty, send_entry, send_written, send_xattr};
use super::{Adapter, caller};
use crate::fs::{Caller, Changes, Created, Fs, Listed, Lock, Piece, Range};

/// A reader that could seek would read ahead, and one that could trust the size would read nothing.
const LIKE_A_PIPE: FopenFlags = FopenFlags::FOPEN_DIRECT_IO
    .union(FopenFlags::FOPEN_NONSEEKABLE)
    .union(FopenFlags::FOPEN_STREAM);

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

fn write(fs: &Fs, caller: &Caller, piece: &Piece<impl AsRef<[u8]>>, reply: ReplyWrite) {
    send_written(fs, reply, piece.bytes.as_ref(), fs.write(caller, piece));
}

impl Adapter {
    fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        what: Created,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.serve(request, move |fs, caller| {
            send_entry(fs, reply, fs.make(caller, parent.0, &name, &what))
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
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.unlink(caller, parent.0, &name, flags))
        });
    }

    fn lock(
        &self,
        request: &Request,
        handle: FileHandle,
        lock: Lock,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_aside(request, move |fs, caller| {
            send_empty(fs, reply, fs.lock(caller, handle.0, lock, wait))
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.negotiate(config)
    }

    fn interrupt(&self, _: &Request, target: RequestId) -> Result<(), Errno> {
        self.fs.interrupt(target.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve(request, move |fs, _| send_entry(fs, reply, fs.lookup(parent.0, &name)));
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.fs.forget(node.0, count);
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
        self.serve(request, move |fs, caller| {
            let merged = reading.map_or(Ok(()), |handle| fs.merge_for_reader(caller, handle.0));
            send_attr(fs, reply, merged.and_then(|()| fs.getattr(node.0)));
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
        let changes = Changes {
            mode,
            uid,
            gid,
            size,
            times,
            handle: handle.map(|handle| handle.0),
            drop_privileges,
        };
        self.serve(request, move |fs, caller| {
            send_attr(fs, reply, fs.setattr(caller, node.0, &changes))
        });
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        self.serve(request, move |fs, _| match fs.readlink(node.0) {
            Ok(target) => reply.data(target.as_bytes()),
            Err(error) => reply.error(errno(fs, &error)),
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, Created::Special { mode, device: device.into() }, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, Created::Dir(Mode::from_raw_mode(mode)), reply);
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
        self.make(request, parent, name, Created::Symlink(target.into()), reply);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, Created::Link(node.0), reply);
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
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.rename(caller, from, to, flags))
        });
    }

    fn open(
        &self,
        request: &Request,
        node: INodeNo,
        flags: OpenFlags,
        drop_privileges: bool,
        reply: ReplyOpen,
    ) {
        let direct_mmap = self.direct_mmap;
        self.serve(request, move |fs, caller| {
            match fs.open(caller, node.0, open_flags(flags.0), drop_privileges) {
                Ok(opened) if fs.is_mirror(node.0) => {
                    reply.opened(FileHandle(opened.handle), LIKE_A_PIPE)
                }
                Ok(opened) => {
                    reply.opened(FileHandle(opened.handle), caching(direct_mmap, opened.merging))
                }
                Err(error) => reply.error(errno(fs, &error)),
            }
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _drop_privileges: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (name, mode, direct_mmap) =
            (name.to_owned(), Mode::from_raw_mode(mode), self.direct_mmap);
        self.serve(request, move |fs, caller| {
            match fs.create(caller, parent.0, &name, mode, open_flags(flags)) {
                Ok((attr, opened)) => {
                    let flags = caching(direct_mmap, opened.merging);
                    reply.created(
                        &TTL,
                        &file_attr(&attr),
                        Generation(0),
                        FileHandle(opened.handle),
                        flags,
                    );
                }
                Err(error) => reply.error(errno(fs, &error)),
            }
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
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve(request, move |fs, caller| {
            READ_BUFFER.with_borrow_mut(|buffer| {
                buffer.resize(buffer.len().max(size as usize), 0);
                match fs.read(caller, handle.0, offset, &mut buffer[..size as usize]) {
                    Ok(len) => reply.data(&buffer[..len]),
                    Err(error) => reply.error(errno(fs, &error)),
                }
            });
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
        let caller = caller(request);
        if let Some(outcome) = self.fs.try_append(&caller, &piece) {
            send_written(&self.fs, reply, bytes, outcome);
            self.readers.appended(node.0);
        } else if let Err(reply) =
            self.readers.try_here(reply, |reply| write(&self.fs, &caller, &piece, reply))
        {
            let piece = piece.to_owned();
            self.serve_aside(request, move |fs, caller| write(fs, caller, &piece, reply));
        }
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        match self.fs.flush(&caller(request), handle.0, owner.0) {
            (flushed, false) => send_empty(&self.fs, reply, flushed),
            (flushed, true) => self.serve(request, move |fs, caller| {
                fs.unlock_all(caller, handle.0, owner.0);
                send_empty(fs, reply, flushed);
            }),
        }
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
        let release = move |fs: &Fs, caller: &Caller| {
            fs.release(caller, handle.0);
            reply.ok();
        };
        if self.fs.release_waits(handle.0) {
            self.serve(request, release)
        } else {
            release(&self.fs, &caller(request))
        }
    }

    fn fsync(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.fsync(caller, handle.0, data_only))
        });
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
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.fallocate(caller, handle.0, offset, len, mode))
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
        self.serve(request, move |fs, caller| {
            match fs.seek(caller, handle.0, offset as u64, whence == libc::SEEK_HOLE) {
                Ok(offset) => reply.offset(offset as i64),
                Err(error) => reply.error(errno(fs, &error)),
            }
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
            return self.serve(request, move |fs, caller| {
                reply.ioctl(0, &fs.share(caller, handle.0, &call))
            });
        }
        let Some(message) = input.try_into().ok().filter(|_| command == grant::IOCTL) else {
            return reply.error(Errno::ENOTTY);
        };
        self.serve(request, move |fs, caller| match fs.grant(caller, handle.0, &message) {
            Ok(answer) => reply.ioctl(0, &answer),
            Err(error) => reply.error(errno(fs, &error)),
        });
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.serve(request, move |fs, caller| match fs.opendir(caller, node.0) {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(errno(fs, &error)),
        });
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        self.serve(request, move |fs, _| {
            let add = |entry: Listed<'_>| {
                reply.add(INodeNo(entry.id), entry.next, file_type(entry.kind), entry.name)
            };
            match fs.readdir(node.0, handle.0, offset, add) {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(fs, &error)),
            }
        });
    }

    fn fsyncdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, move |fs, _| send_empty(fs, reply, fs.fsyncdir(handle.0)));
    }

    fn releasedir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.serve(request, move |fs, _| {
            fs.releasedir(handle.0);
            reply.ok();
        });
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.serve(request, move |fs, _| match fs.statfs() {
            Ok(s) => reply.statfs(
                s.f_blocks,
                s.f_bfree,
                s.f_bavail,
                s.f_files,
                s.f_ffree,
                s.f_bsize as u32,
                s.f_namemax as u32,
                s.f_frsize as u32,
            ),
            Err(error) => reply.error(errno(fs, &error)),
        });
    }

    fn access(&self, request: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let mask = sys::Access::from_bits_retain(mask.bits() as _);
        self.serve(request, move |fs, _| send_empty(fs, reply, fs.access(node.0, mask)));
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        let name = name.to_owned();
        self.serve(request, move |fs, caller| {
            send_xattr(fs, reply, size, |value| fs.getxattr(caller, node.0, &name, value))
        });
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        self.serve(request, move |fs, caller| {
            send_xattr(fs, reply, size, |names| fs.listxattr(caller, node.0, names))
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
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.setxattr(caller, node.0, &name, &value, flags))
        });
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.serve(request, move |fs, caller| {
            send_empty(fs, reply, fs.removexattr(caller, node.0, &name))
        });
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
        self.serve(request, move |fs, _| match fs.test_lock(handle.0, lock) {
            // The holder may be on another node, so there is no process to name.
            Ok(Lock { kind, range, .. }) => {
                let Range { start, last } = range.unwrap_or(Range { start, last });
                reply.locked(start, last, kind, 0);
            }
            Err(error) => reply.error(errno(fs, &error)),
        });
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
        self.lock(
            request,
            handle,
            Lock { owner: owner.0, kind, range: Some(Range { start, last }) },
            wait,
            reply,
        );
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
        self.lock(request, handle, Lock { owner: owner.0, kind, range: None }, wait, reply);
    }
}
