//! A lane's shared memory: a header page, and a ring of records with one writer and one reader.
//!
//! A *position* is a lap times [`SPAN`], plus an offset in the ring. A lap ends wherever the writer
//! puts a mark, so the daemon can lengthen the ring at any time.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

pub const HEADER_LEN: usize = 4096;
/// The longest ring.
pub const SPAN: u64 = 64 << 20;
/// What each side maps, however short the file is.
pub const MAPPED_LEN: usize = HEADER_LEN + SPAN as usize;
pub const SLOTS: usize = 127;
/// Beside a longer write, a trip through the kernel costs nothing.
pub const MAX_RECORD: usize = 1 << 20;

/// `PLLN`, the version and two bytes of feature bits.
const MAGIC: u64 = u64::from_le_bytes(*b"PLLN\x01\0\0\0");
const PREFIX_LEN: u64 = size_of::<Prefix>() as u64;
/// In place of a length: the next record is at the start of the ring.
const END_OF_LAP: u32 = u32::MAX;

/// Bits of the tail. Setting one makes a record that is being written fail to be published.
const CLOSED: u64 = 1 << 63;
const REVOKED: u64 = 1 << 62;
const POSITION: u64 = REVOKED - 1;

/// Alone in its cache line.
#[repr(C, align(64))]
struct Line(AtomicU64);

#[repr(C)]
struct Header {
    magic: AtomicU64,
    capacity: AtomicU64,
    /// The positions after the last record that was published, and the last that was drained.
    tail: Line,
    head: Line,
    /// Each slot's current token, or zero.
    tokens: [AtomicU32; SLOTS],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Prefix {
    stamp: i64,
    len: u32,
    slot: u32,
}

/// A published record whose bytes lie within the ring.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub stamp: i64,
    pub slot: usize,
    /// The position after it.
    pub end: u64,
    offset: u64,
    len: usize,
}

impl Record {
    pub fn size(&self) -> usize {
        self.len
    }
}

#[derive(Clone, Copy)]
pub struct Ring(NonNull<u8>);

// SAFETY: it is only an address, of memory that is made to be shared.
unsafe impl Send for Ring {}

fn footprint(len: usize) -> u64 {
    PREFIX_LEN + (len as u64).next_multiple_of(8)
}

fn next_lap(position: u64) -> u64 {
    (position / SPAN + 1) * SPAN
}

/// Where a record of `len` bytes goes, if there is room for it and for a mark after it.
pub fn place(head: u64, tail: u64, capacity: u64, len: usize) -> Option<u64> {
    let (needed, same_lap) = (footprint(len) + PREFIX_LEN, head / SPAN == tail / SPAN);
    if tail % SPAN + needed <= if same_lap { capacity.min(SPAN) } else { head % SPAN } {
        return Some(tail);
    }
    (same_lap && needed <= head % SPAN).then(|| next_lap(tail))
}

impl Ring {
    /// # Safety
    /// [`MAPPED_LEN`] bytes at `base`, which is aligned to a page, must stay mapped while this is used.
    pub unsafe fn at(base: NonNull<u8>) -> Self {
        Self(base)
    }

    pub fn base(self) -> NonNull<u8> {
        self.0
    }

    fn header(&self) -> &Header {
        // SAFETY: the page is mapped, and any bytes are valid atomics.
        unsafe { self.0.cast().as_ref() }
    }

    fn address(self, position: u64) -> *mut u8 {
        self.0.as_ptr().wrapping_add(HEADER_LEN + (position % SPAN) as usize)
    }

    pub fn is_closed(self) -> bool {
        self.header().tail.0.load(Relaxed) & CLOSED != 0
    }

    /// Publishes a record of `len` bytes, unless the ring is full or closed or the slot revoked. One
    /// instruction decides, so a writer may be killed or stopped anywhere in here.
    ///
    /// `fill` is given the place for the bytes. Only one thread at a time may call this.
    #[inline]
    pub fn publish(
        self,
        (slot, token): (u8, u32),
        stamp: i64,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        let Header { capacity, tail: Line(tail), head: Line(head), tokens, .. } = self.header();
        let mut before = tail.load(SeqCst);
        if before & REVOKED != 0 {
            before = tail.fetch_and(!REVOKED, SeqCst) & !REVOKED;
        }
        let current = tokens.get(usize::from(slot)).map(|token| token.load(SeqCst));
        if before & CLOSED != 0 || token == 0 || current != Some(token) {
            return false;
        }
        let Some(at) = place(head.load(Acquire), before, capacity.load(Acquire), len) else {
            return false;
        };
        let put = |position, len| {
            let prefix = Prefix { stamp, len, slot: slot.into() };
            // SAFETY: `place` leaves room for a prefix at both positions.
            unsafe { self.address(position).cast::<Prefix>().write_unaligned(prefix) }
        };
        if at != before {
            put(before, END_OF_LAP);
        }
        put(at, len as u32);
        fill(self.address(at + PREFIX_LEN));
        tail.compare_exchange(before, at + footprint(len), SeqCst, Relaxed).is_ok()
    }
}

/// The daemon's side. It believes nothing that it reads here.
impl Ring {
    pub fn set_capacity(self, capacity: u64) {
        self.header().magic.store(MAGIC, Relaxed);
        self.header().capacity.store(capacity, Release);
    }

    pub fn is_intact(self) -> bool {
        self.header().magic.load(SeqCst) == MAGIC
    }

    pub fn tail(self) -> u64 {
        self.header().tail.0.load(SeqCst) & POSITION
    }

    pub fn set_head(self, head: u64) {
        self.header().head.0.store(head, Release);
    }

    pub fn grant(self, slot: usize, token: u32) {
        self.header().tokens[slot].store(token, SeqCst);
    }

    /// Gives a position after which the slot has no record.
    pub fn revoke(self, slot: usize) -> u64 {
        self.grant(slot, 0);
        self.header().tail.0.fetch_or(REVOKED, SeqCst) & POSITION
    }

    /// Gives the position after the last record that the lane will ever have.
    pub fn close(self) -> u64 {
        self.header().tail.0.fetch_or(CLOSED, SeqCst) & POSITION
    }

    /// The record at `position`, if a well-formed one is there and ends by `tail`.
    #[inline]
    pub fn record(self, mut position: u64, tail: u64, capacity: u64) -> Option<Record> {
        let fits = |position: u64, len| position % SPAN + len + PREFIX_LEN <= capacity.min(SPAN);
        let prefix = |position: u64| {
            // SAFETY: it is aligned and within the mapping. It is read once, since it may be changing.
            let read = || unsafe { self.address(position).cast::<Prefix>().read_volatile() };
            (position.is_multiple_of(8) && position < tail && fits(position, 0)).then(read)
        };
        let mut found = prefix(position)?;
        if found.len == END_OF_LAP {
            position = next_lap(position);
            found = prefix(position)?;
        }
        let (len, offset) = (found.len as usize, position % SPAN + PREFIX_LEN);
        let end = position + footprint(len);
        ((1..=MAX_RECORD).contains(&len) && fits(position, footprint(len)) && end <= tail)
            .then_some(Record { stamp: found.stamp, slot: found.slot as usize, end, offset, len })
    }

    /// Copies a record's bytes to the start of `out`, which must be long enough.
    #[inline]
    pub fn copy(self, record: &Record, out: &mut [u8]) {
        let out = &mut out[..record.len];
        // SAFETY: a record lies within the mapping. A writer that changes it now spoils only its bytes.
        unsafe { self.address(record.offset).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) }
    }
}
