//! What the library knows of each descriptor, in memory that the kernel wipes in a forked child.

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64};

use super::sys::{self, MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE};

/// Higher descriptors go through the kernel.
const MAX_DESCRIPTORS: usize = 65_536;

#[repr(C)]
struct Table {
    /// The process that the table describes. A child of `vfork` shares it, but not the descriptors.
    owner: AtomicI32,
    /// No descriptor from this one on has been attached.
    attached_below: AtomicI32,
    entries: [Entry; MAX_DESCRIPTORS],
}

static TABLE: AtomicPtr<Table> = AtomicPtr::new(null_mut());

pub struct Entry(AtomicU64);

#[derive(Clone, Copy)]
pub enum State {
    /// Its writes go through the kernel, and so many have.
    Plain(u32),
    Attached(Attached),
}

#[derive(Clone, Copy)]
pub struct Attached {
    /// Which of the process's lanes.
    pub lane: u8,
    pub slot: u8,
    pub token: u32,
    /// The kernel's file offset has missed an append.
    pub moved: bool,
}

impl State {
    fn pack(self) -> u64 {
        match self {
            Self::Plain(writes) => writes.into(),
            Self::Attached(Attached { lane, slot, token, moved }) => {
                u64::from_le_bytes([0, 0, 0, 0, lane, slot, moved.into(), 1]) | u64::from(token)
            }
        }
    }
}

impl Entry {
    pub fn get(&self) -> State {
        let word = self.0.load(Relaxed);
        match word.to_le_bytes() {
            [.., 0] => State::Plain(word as u32),
            [.., lane, slot, moved, _] => {
                State::Attached(Attached { lane, slot, token: word as u32, moved: moved != 0 })
            }
        }
    }

    pub fn set_plain(&self, writes: u32) {
        self.0.store(writes.into(), Relaxed);
    }

    /// Does nothing if the descriptor has been forgotten since it was seen as `before`.
    pub fn change(&self, before: State, after: State) {
        let _ = self.0.compare_exchange(before.pack(), after.pack(), Relaxed, Relaxed);
    }
}

fn table() -> Option<&'static Table> {
    // SAFETY: the memory is never unmapped, and zeros are a valid table.
    unsafe { TABLE.load(Acquire).as_ref() }
}

/// If this fails there is no table, and every write goes through the kernel.
pub fn start() {
    let (len, kind) = (size_of::<Table>(), MAP_PRIVATE | MAP_ANONYMOUS);
    // SAFETY: the memory is new. `madvise` refuses the address of a failed mapping.
    unsafe {
        let memory = sys::mmap(null_mut(), len, PROT_READ | PROT_WRITE, kind, -1, 0);
        if sys::madvise(memory, len, sys::MADV_WIPEONFORK) == 0 {
            TABLE.store(memory.cast(), Release);
        }
    }
    claim();
}

pub fn claim() {
    if let Some(table) = table() {
        table.owner.store(sys::getpid(), Relaxed);
    }
}

pub fn entry(fd: c_int) -> Option<&'static Entry> {
    table()?.entries.get(fd as usize)
}

/// Says whether this process may attach the descriptor.
pub fn prepare_to_attach(fd: c_int) -> bool {
    let ours = table().filter(|table| table.owner.load(Relaxed) == sys::getpid());
    ours.map(|table| table.attached_below.fetch_max(fd + 1, Relaxed)).is_some()
}

fn attached_below() -> c_int {
    table().map_or(0, |table| table.attached_below.load(Relaxed))
}

pub fn any_attached() -> bool {
    attached_below() > 0
}

pub fn forget(fd: c_int) {
    if let Some(entry) = entry(fd).filter(|entry| entry.0.load(Relaxed) != 0) {
        entry.set_plain(0);
    }
}

/// Forgets the attached descriptors that are chosen.
pub fn forget_each(chosen: impl Fn(c_int, Attached) -> bool) {
    for fd in 0..attached_below() {
        if let Some(State::Attached(attached)) = entry(fd).map(Entry::get)
            && chosen(fd, attached)
        {
            forget(fd);
        }
    }
}

/// Says whether the kernel's offset has missed an append, which the caller is about to put right.
pub fn take_moved(fd: c_int) -> bool {
    let Some(entry) = entry(fd) else { return false };
    let before @ State::Attached(attached) = entry.get() else { return false };
    entry.change(before, State::Attached(Attached { moved: false, ..attached }));
    attached.moved
}
