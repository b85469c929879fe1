//! Sends the outcome of a call as its request's reply.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::CString;
use std::time::Duration;

use fuser::{
    FileHandle, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite,
    ReplyXattr,
};
use plaitfs_engine::Result;
use rustix::fs::StatVfs;

use super::convert::{file_attr, file_type};
use crate::fs::{Attr, Caller, Fs, Listed, Range};

/// Another rank may change a name or an attribute at any time, so only a lookup lets the kernel keep one.
const TTL: Duration = Duration::ZERO;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub trait Refuse: Any + Send {
    fn refuse(self: Box<Self>, errno: fuser::Errno);
}

/// A reply that can carry a `T`.
pub trait Answer<T>: Refuse + Sized {
    fn send(self, value: T);

    /// The value as the kernel is to see it in this kind of reply.
    fn adapt(_: &Fs, value: T) -> T {
        value
    }

    /// Takes back what the kernel would have come to hold, had it got the value.
    fn undo(_: &Fs, _: &Caller, _: T) {}

    fn answer(self, fs: &Fs, outcome: Result<T>) {
        match outcome {
            Ok(value) => self.send(Self::adapt(fs, value)),
            Err(error) => {
                Box::new(self).refuse(fuser::Errno::from_i32(error.errno().raw_os_error()));
            }
        }
    }
}

macro_rules! refusable {
    ($($reply:ty),*) => {$(
        impl Refuse for $reply {
            fn refuse(self: Box<Self>, errno: fuser::Errno) {
                self.error(errno);
            }
        }
    )*};
}

refusable!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl);
refusable!(ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

pub struct Entry {
    pub attr: Attr,
    /// How long the kernel may keep the attributes, and the name.
    pub loan: Duration,
    pub lease: Duration,
}

pub struct OpenFile(pub u64, pub FopenFlags);
pub struct OpenDir(pub u64);

/// So many bytes of this thread's buffer.
pub struct Buffered(usize);

impl Buffered {
    pub fn fill(size: u32, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Self> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(size as usize), 0);
            fill(&mut buffer[..size as usize]).map(Self)
        })
    }
}

/// An attribute's value, or a list of names. A request for none of it asks how long it is.
pub struct Xattr(Vec<u8>, usize);

impl Xattr {
    pub fn fill(size: u32, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Self> {
        let mut value = vec![0; size as usize];
        let len = fill(&mut value)?;
        Ok(Self(value, len))
    }
}

impl Answer<()> for ReplyEmpty {
    fn send(self, (): ()) {
        self.ok();
    }
}

impl Answer<usize> for ReplyWrite {
    fn send(self, len: usize) {
        self.written(len as u32);
    }
}

impl Answer<Entry> for ReplyEntry {
    fn send(self, Entry { attr, loan, lease }: Entry) {
        self.entry_with_ttls(&loan, &lease, &file_attr(&attr), Generation(0));
    }

    fn undo(fs: &Fs, _: &Caller, Entry { attr, .. }: Entry) {
        fs.names.forget(attr.id, 1);
    }
}

impl Answer<Attr> for ReplyAttr {
    fn send(self, attr: Attr) {
        self.attr(&TTL, &file_attr(&attr));
    }

    /// In an entry, fuser sends the node's id as the inode number too. Where they differ, no
    /// attributes are lent, so every `stat` is answered from here.
    fn adapt(fs: &Fs, attr: Attr) -> Attr {
        Attr { id: fs.names.number(attr.id), ..attr }
    }
}

impl Answer<OpenFile> for ReplyOpen {
    fn send(self, OpenFile(handle, flags): OpenFile) {
        self.opened(FileHandle(handle), flags);
    }

    fn undo(fs: &Fs, caller: &Caller, OpenFile(handle, _): OpenFile) {
        fs.release(caller, handle);
    }
}

impl Answer<OpenDir> for ReplyOpen {
    fn send(self, OpenDir(handle): OpenDir) {
        self.opened(FileHandle(handle), FopenFlags::empty());
    }

    fn undo(fs: &Fs, _: &Caller, OpenDir(handle): OpenDir) {
        fs.names.releasedir(handle);
    }
}

impl Answer<(Attr, OpenFile)> for ReplyCreate {
    fn send(self, (attr, OpenFile(handle, flags)): (Attr, OpenFile)) {
        self.created(&TTL, &file_attr(&attr), Generation(0), FileHandle(handle), flags);
    }

    fn undo(fs: &Fs, caller: &Caller, (attr, file): (Attr, OpenFile)) {
        ReplyOpen::undo(fs, caller, file);
        fs.names.forget(attr.id, 1);
    }
}

impl Answer<Buffered> for ReplyData {
    fn send(self, Buffered(len): Buffered) {
        READ_BUFFER.with_borrow(|buffer| self.data(&buffer[..len]));
    }
}

impl Answer<CString> for ReplyData {
    fn send(self, target: CString) {
        self.data(target.as_bytes());
    }
}

impl Answer<Xattr> for ReplyXattr {
    fn send(self, Xattr(value, len): Xattr) {
        if value.is_empty() { self.size(len as u32) } else { self.data(&value[..len]) }
    }
}

impl Answer<Vec<Listed>> for ReplyDirectory {
    fn send(mut self, entries: Vec<Listed>) {
        for Listed { id, next, kind, name } in entries {
            if self.add(INodeNo(id), next, file_type(kind), name) {
                break;
            }
        }
        self.ok();
    }
}

impl Answer<u64> for ReplyLseek {
    fn send(self, offset: u64) {
        self.offset(offset as i64);
    }
}

impl Answer<Vec<u8>> for ReplyIoctl {
    fn send(self, answer: Vec<u8>) {
        self.ioctl(0, &answer);
    }
}

impl Answer<(i32, Range)> for ReplyLock {
    /// The holder may be on another node, so there is no process to name.
    fn send(self, (kind, Range { start, last }): (i32, Range)) {
        self.locked(start, last, kind, 0);
    }
}

impl Answer<StatVfs> for ReplyStatfs {
    fn send(self, s: StatVfs) {
        let (block, name, fragment) = (s.f_bsize as u32, s.f_namemax as u32, s.f_frsize as u32);
        self.statfs(s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree, block, name, fragment);
    }
}
