//! One lane: its two files in the journal directory, and its slots.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use plaitfs_config::Records;
use plaitfs_lanes::ring::{self, HEADER_LEN, Ring};
use rustix::fs::FallocateFlags;

use super::ledger::{self, Ledger};
use super::mapping::Mapping;
use crate::format::Writer;
use crate::format::envelope::too_new;
use crate::journal::Source;
use crate::journal::files::{allocate, map, private};
use crate::{Context, Result, Stamp, StreamId};

pub const RING: &str = "lane.";
const LEDGER: &str = "ledger.";
pub const FIRST_CAPACITY: u64 = 256 << 10;

/// Leave for one process to append through one open file.
#[derive(Clone, Copy)]
pub struct Slot {
    pub stream: StreamId,
    pub source: Source,
    pub writer: Writer,
    pub records: Records,
    pub token: u32,
    /// No record of the slot is older.
    pub granted: Stamp,
    /// Once it is revoked: the position after its last record.
    pub until: Option<u64>,
    /// What the source holds at that position becomes a record.
    pub seals: bool,
}

pub struct Lane {
    pub number: u32,
    /// None for a dead rank's lane.
    pub process: Option<u64>,
    mapping: Mapping,
    pub ledger: Ledger,
    pub slots: Vec<Option<Slot>>,
    /// Once it is closed: the position after its last record.
    pub end: Option<u64>,
    pub last_used: Stamp,
    paths: [PathBuf; 2],
}

fn paths(dir: &Path, number: u32) -> [PathBuf; 2] {
    [LEDGER, RING].map(|kind| dir.join(format!("{kind}{number}")))
}

/// The ledger goes first: a ring without one is known to hold nothing.
pub fn remove(dir: &Path, number: u32) {
    paths(dir, number).iter().for_each(|path| _ = fs::remove_file(path));
}

impl Lane {
    fn new(
        dir: &Path,
        number: u32,
        process: Option<u64>,
        ring: &File,
        ledger: Ledger,
    ) -> Result<Self> {
        Ok(Self {
            number,
            process,
            mapping: Mapping::new(ring)?,
            ledger,
            slots: Vec::new(),
            end: None,
            last_used: Stamp::now(),
            paths: paths(dir, number),
        })
    }

    /// Also gives the ring's file, for the writer to map.
    pub fn create(dir: &Path, number: u32, process: u64) -> Result<(Self, File)> {
        let create = || -> Result<_> {
            let [ledger, ring] = paths(dir, number);
            let ring = private().create_new(true).open(ring)?;
            let ledger = private().create_new(true).open(ledger)?;
            allocate(&ledger, 0..ledger::LEN as u64)?;
            let ledger = Ledger::create(map(&ledger)?);
            let mut lane = Self::new(dir, number, Some(process), &ring, ledger)?;
            allocate(&ring, 0..HEADER_LEN as u64)?;
            lane.grow(FIRST_CAPACITY)?;
            Ok((lane, ring))
        };
        create()
            .inspect_err(|_| remove(dir, number))
            .context(|| format!("cannot make a lane in {dir:?}"))
    }

    /// Opens a dead rank's lane, and closes it to its writer. None if it was half made or half removed.
    pub fn open(dir: &Path, number: u32) -> Result<Option<Self>> {
        let [ledger, ring] = paths(dir, number);
        let open = || -> Result<_> {
            let memory = map(&private().open(&ledger)?)?;
            if memory.starts_with(&ledger::MAGIC[..4]) && !memory.starts_with(&ledger::MAGIC) {
                return Err(too_new(format_args!("lane {number}")));
            }
            let Some(ledger) = Ledger::open(memory) else { return Ok(None) };
            let mut lane = Self::new(dir, number, None, &private().open(&ring)?, ledger)?;
            lane.close();
            Ok(Some(lane))
        };
        if !ledger.exists() {
            return Ok(None);
        }
        open().context(|| format!("cannot open {ring:?}"))
    }

    pub fn ring(&self) -> &Ring {
        self.mapping.ring()
    }

    pub fn grow(&mut self, capacity: u64) -> Result<()> {
        let [from, to] = [self.ledger.capacity(), capacity].map(|len| HEADER_LEN as u64 + len);
        allocate(&private().open(&self.paths[1])?, from..to)?;
        self.ledger.set_capacity(capacity);
        self.ring().set_capacity(capacity);
        Ok(())
    }

    pub fn tail(&self) -> u64 {
        self.end.unwrap_or_else(|| self.ring().tail())
    }

    pub fn is_drained(&self) -> bool {
        self.tail() == self.ledger.cursor()
    }

    pub fn has_room(&self, len: usize) -> bool {
        ring::place(self.ledger.cursor(), self.tail(), self.ledger.capacity(), len).is_some()
    }

    /// Each slot that is in use, with its number.
    pub fn slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter_map(|(number, slot)| Some((number, slot.as_ref()?)))
    }

    /// Says whether any slot was chosen.
    pub fn revoke(&mut self, seals: bool, chosen: impl Fn(&Slot) -> bool) -> bool {
        let mut any = false;
        for (number, slot) in self.slots.iter_mut().enumerate() {
            let Some(slot) = slot.as_mut().filter(|slot| chosen(slot)) else { continue };
            let tail = self.mapping.ring().revoke(number);
            slot.until.get_or_insert(self.end.unwrap_or(tail));
            slot.seals |= seals;
            any = true;
        }
        any
    }

    pub fn close(&mut self) {
        self.end.get_or_insert(self.mapping.ring().close());
        self.revoke(false, |_| true);
    }

    /// Frees the ring's blocks too, since the writer may keep the file mapped.
    pub fn remove(self) {
        let ring = private().open(&self.paths[1]);
        self.paths.iter().for_each(|path| _ = fs::remove_file(path));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = ring.map(|ring| rustix::fs::fallocate(ring, punch, HEADER_LEN as u64, ring::SPAN));
    }
}
