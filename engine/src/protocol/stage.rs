//! This rank's stage log: one file in the backing, whose extents are lent out and used again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::Core;
use super::runtime::Signal;
use crate::backing::Op;
use crate::format::frame::Block;
use crate::format::layout::Name;
use crate::store::Known;
use crate::{Error, Result};

/// Extents share no page, so writing one cannot tear another.
const PAGE: u64 = 4096;

/// Staged bytes that are also kept in memory, to save reading them back.
const MAX_CACHED: u64 = 64 << 20;

/// The log is sparse, and keeps long-lived frames below short-lived data so that it can shrink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// Written when the rank starts, so that it can still truncate a file on a full backing.
    Reserve,
    Frames,
    Data,
}

impl Zone {
    fn range(self) -> Range<u64> {
        const RESERVE: u64 = 256 << 10;
        match self {
            Self::Reserve => 0..RESERVE,
            Self::Frames => RESERVE..u64::MAX,
            Self::Data => 2 * RESERVE..u64::MAX,
        }
    }
}

#[derive(Default)]
pub struct StageLog {
    /// Runs of extents in use, from start to end. Neighbours are joined, so there are few to search.
    used: RefCell<BTreeMap<u64, u64>>,
    cache: RefCell<BTreeMap<u64, Bytes>>,
    cached: Cell<u64>,
    /// The end of the furthest extent since the file was last shortened.
    reach: Cell<u64>,
    shrinking: Cell<bool>,
    shrunk: Signal,
}

/// Room in the stage log, given back on drop.
pub struct Extent {
    log: Rc<StageLog>,
    range: Range<u64>,
}

/// An extent, and the bytes that are to be written there.
pub type Filling = (Rc<Extent>, Bytes);

impl Extent {
    pub fn at(&self) -> u64 {
        self.range.start
    }

    /// Keeps the extent's bytes in memory too, if there is room.
    pub fn cache(&self, bytes: &Bytes) {
        if self.log.cached.get() + bytes.len() as u64 <= MAX_CACHED {
            self.log.cached.update(|cached| cached + bytes.len() as u64);
            self.log.cache.borrow_mut().insert(self.at(), bytes.clone());
        }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if let Some(bytes) = self.log.cache.borrow_mut().remove(&self.at()) {
            self.log.cached.update(|cached| cached - bytes.len() as u64);
        }
        let mut used = self.log.used.borrow_mut();
        let (&start, &end) = used.range(..=self.at()).next_back().expect("an extent lies in a run");
        used.remove(&start);
        used.extend(
            [(start, self.range.start), (self.range.end, end)]
                .into_iter()
                .filter(|(start, end)| start < end),
        );
    }
}

impl StageLog {
    /// Only the reserve can run out.
    pub async fn allocate(self: &Rc<Self>, zone: Zone, len: usize) -> Option<Extent> {
        while self.shrinking.get() {
            self.shrunk.wait().await;
        }
        let (mut used, len) = (self.used.borrow_mut(), (len.max(1) as u64).next_multiple_of(PAGE));
        let mut at = zone.range().start;
        for (start, end) in used.iter() {
            if *start >= at + len {
                break;
            }
            at = at.max(*end);
        }
        let range = Some(at..at + len).filter(|range| range.end <= zone.range().end)?;
        let start = used
            .range(..at)
            .next_back()
            .filter(|(_, end)| **end == at)
            .map_or(at, |(start, _)| *start);
        let end = used.remove(&range.end).unwrap_or(range.end);
        used.insert(start, end);
        self.reach.update(|reach| reach.max(range.end));
        Some(Extent { log: self.clone(), range })
    }
}

impl Core {
    pub(super) async fn create_stage(&self) -> Result<()> {
        let reserve = vec![0; Zone::Reserve.range().end as usize];
        match self
            .store()
            .run(Op::Write {
                name: Name::stage(self.me),
                create: true,
                extents: vec![(0, reserve.into())],
            })
            .await
        {
            Err(error) if !error.is_no_space() => Err(error),
            Err(_) if self.store().stat(&Name::stage(self.me)).await?.found().is_none() => Ok(()),
            _ => self.store().run(Op::SyncName(Name::stage(self.me))).await,
        }
    }

    /// Keeps the extents until the write returns. Their holds may end meanwhile, and a slow write must not
    /// land on another epoch's bytes.
    pub(super) async fn write_stage(&self, fillings: Vec<Filling>) -> Result<()> {
        let extents: Vec<_> =
            fillings.iter().map(|(extent, bytes)| (extent.at(), bytes.clone())).collect();
        let (started, len) =
            (self.now(), extents.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>());
        let (store, name) = (self.store(), Name::stage(self.me));
        let write = |create| Op::Write { name: name.clone(), create, extents: extents.clone() };
        // A full backing may not have let the log be made, and a purge may have taken it.
        if let Known::No(_) = store.on(&name, write(false)).await? {
            store.run(write(true)).await?;
            store.run(Op::SyncName(name.clone())).await?;
        }
        self.count(started, |counters, ns| {
            counters.staged_bytes += len;
            counters.stage_ns += ns;
        });
        Ok(())
    }

    /// Finds room in the stage log for bytes that are bound for `offset`.
    pub(super) async fn allocate_block(&self, offset: u64, bytes: &Bytes) -> (Block, Rc<Extent>) {
        let extent =
            self.stage.allocate(Zone::Data, bytes.len()).await.expect("the data zone has no end");
        (self.block(offset, bytes, &extent), Rc::new(extent))
    }

    /// Describes `bytes` as staged in `extent`, and bound for `offset`.
    pub(super) fn block(&self, offset: u64, bytes: &Bytes, extent: &Extent) -> Block {
        extent.cache(bytes);
        Block {
            offset,
            len: bytes.len() as u32,
            crc: crc32fast::hash(bytes),
            stager: self.me,
            staged_at: extent.at(),
        }
    }

    /// The bytes of a block whose extent this rank holds, and so cannot have been used again.
    pub(super) async fn own_staged(&self, block: &Block) -> Result<Bytes> {
        let cached = self.stage.cache.borrow().get(&block.staged_at).cloned();
        match cached {
            Some(bytes) => Ok(bytes),
            None => self.staged(block).await,
        }
    }

    /// The bytes of a block in any rank's stage log.
    pub(super) async fn staged(&self, block: &Block) -> Result<Bytes> {
        let cached = self.stage.cache.borrow().get(&block.staged_at).cloned();
        if let Some(bytes) = cached.filter(|bytes| block.stager == self.me && block.matches(bytes))
        {
            return Ok(bytes);
        }
        let name = Name::stage(block.stager);
        let bytes =
            self.store().read(&name, block.staged_at, block.len as usize).await?.required(&name)?;
        if block.matches(&bytes) {
            Ok(bytes)
        } else {
            Err(Error::damaged(format!("{name} fails its checksum")))
        }
    }

    /// Gives the log's unused tail back to the backing.
    pub(super) async fn shrink_stage(&self) {
        let log = &self.stage;
        let len = log
            .used
            .borrow()
            .last_key_value()
            .map_or(0, |(_, end)| *end)
            .max(Zone::Data.range().start);
        if len < log.reach.get() && !log.shrinking.replace(true) {
            if self.store().run(Op::Trim { name: Name::stage(self.me), len }).await.is_ok() {
                log.reach.set(len);
            }
            log.shrinking.set(false);
            log.shrunk.raise();
        }
    }
}
