//! This rank's stage log, and its *reservations*: what it has staged for an epoch, and its leave to write
//! that epoch to the main file.
//!
//! No timeout ends a reservation, since the owner may be suspended just before deciding. Only news that
//! the file has finished a late enough epoch does. Where that news does not come, the rank asks for it.

mod kept;
mod log;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

use self::kept::{Copy, Kept};
pub use self::log::{Extent, Zone};
use self::log::{Log, RESERVE};
use crate::format::frame::{Block, Unstaged};
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::operations::Operations;
use crate::report::Report;
use crate::runtime::{Permit, Runtime, Semaphore, Shared, Signal};
use crate::settings::Settings;
use crate::store::{Disk, Known, Op, Output};
use crate::wire::Ticket;
use crate::{Epoch, Error, File, RankId, Result, Stamp};

/// Memory for blocks on their way to or from the stage log.
const BUFFER_BYTES: u64 = 32 << 20;
/// Blocks' worth of unstaged bytes. Past that, they are staged after all.
const KEPT_BLOCKS: u64 = 16;

/// What the backing may yet copy to a main file. No other bytes can ever go to those extents, and the
/// write stays in flight for good. A backing stops copying at its first failure.
type Forfeited = BTreeMap<Ticket, (Epoch, Vec<Rc<Extent>>)>;

pub struct Stage {
    me: RankId,
    runtime: Runtime,
    disk: Operations,
    report: Report,
    log: Shared<Log>,
    shrunk: Signal,
    /// How often the log has been made, and how many of those times its name is durable for.
    names: Shared<(u64, u64)>,
    reservations: Shared<BTreeMap<Ticket, Reservation>>,
    forfeited: Shared<Forfeited>,
    /// Raised with each new reservation.
    pub reserved: Signal,
    pub buffers: Semaphore,
    pub kept: Kept,
}

/// Bytes that have their room in the stage log, and are yet to be written there.
#[derive(Clone)]
pub struct Filling {
    pub block: Block,
    pub extent: Rc<Extent>,
    bytes: Bytes,
}

#[derive(Default)]
struct Reservation {
    epoch: Epoch,
    /// It ends when this epoch is finished: its own for data, the next for a frame.
    until: Epoch,
    since: Stamp,
    extents: Vec<Rc<Extent>>,
    /// By their offsets in the main file.
    copies: BTreeMap<u64, Rc<Copy>>,
    /// What a builder is to write, and what of that it has left to be staged with the frame.
    share: Vec<Block>,
    deferred: Vec<Filling>,
    turn: Semaphore,
    attended: bool,
    fenced: bool,
    released: bool,
    writing: u32,
}

/// A reservation that a task is attending to, and that nobody need ask after. It outlasts this.
pub struct Reserved {
    pub ticket: Ticket,
    stage: Rc<Stage>,
}

impl Reserved {
    /// As [`Stage::allocate`], of room that is kept until the reservation ends.
    pub async fn allocate(&self, zone: Zone, offset: u64, bytes: Bytes) -> Result<Filling> {
        self.stage.allocate(zone, offset, bytes).await.inspect(|filling| self.keep(&filling.extent))
    }

    pub fn keep(&self, extent: &Rc<Extent>) {
        self.stage.with(self.ticket, |it| it.extents.push(extent.clone()));
    }

    /// Keeps unstaged bytes until the reservation ends. Says whether there was room.
    pub fn keep_copy(&self, at: &Unstaged, bytes: &Bytes) -> bool {
        let Some(copy) = self.stage.kept.add(self.ticket.file.key, at, bytes) else { return false };
        self.stage.with(self.ticket, |it| it.copies.insert(at.offset, copy)).is_some()
    }

    pub fn set_share(&self, share: Vec<Block>, deferred: Vec<Filling>) {
        self.stage.with(self.ticket, |it| (it.share, it.deferred) = (share, deferred));
    }

    pub fn is_fenced(&self) -> bool {
        self.stage.with(self.ticket, |it| it.fenced).unwrap_or(true)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.stage.with(self.ticket, |it| it.attended = false);
    }
}

pub fn taken_over() -> Error {
    Error::new(Errno::AGAIN, "another rank has taken the epoch over")
}

fn tickets(file: File) -> RangeInclusive<Ticket> {
    Ticket { file, serial: 0 }..=Ticket { file, serial: u64::MAX }
}

impl Stage {
    pub fn new(
        (me, settings): (RankId, &Settings),
        runtime: Runtime,
        disk: Operations,
        report: Report,
    ) -> Rc<Self> {
        let (log, shrunk, reservations, reserved, names, forfeited) = Default::default();
        let buffers = Semaphore::new(BUFFER_BYTES);
        Rc::new(Self {
            me,
            runtime,
            disk,
            report,
            log,
            shrunk,
            reservations,
            reserved,
            names,
            forfeited,
            buffers,
            kept: Kept::new(KEPT_BLOCKS * settings.block),
        })
    }

    pub async fn create(&self) -> Result<()> {
        let (name, store) = (Name::stage(self.me), self.disk.store());
        self.names.with(|(made, _)| *made += 1);
        match store.run(Op::create(name.clone(), 0, vec![0; RESERVE as usize])).await {
            Err(error) if !error.is_no_space() => Err(error),
            Err(_) if store.stat(&name).await?.found().is_none() => Ok(()),
            _ => self.sync_name().await,
        }
    }

    /// The write that made the log may have failed before it got to this, or may still be under way.
    async fn sync_name(&self) -> Result<()> {
        let (made, synced) = self.names.get();
        if synced < made {
            self.disk.run(Op::SyncName(Name::stage(self.me))).await?;
            self.names.with(|(_, synced)| *synced = made.max(*synced));
        }
        Ok(())
    }

    /// Finds room for bytes that are bound for `offset`.
    pub async fn allocate(&self, zone: Zone, offset: u64, bytes: Bytes) -> Result<Filling> {
        self.shrunk.until(|| !self.log.with(|log| log.shrinking)).await;
        let full =
            || Error::new(Errno::NOSPC, "the backing is full, and so is this rank's reserve");
        let extent = Extent::new(&self.log, zone, offset, &bytes).ok_or_else(full)?;
        Ok(Filling { block: Block::new(offset, &bytes, self.me, extent.at()), extent, bytes })
    }

    /// Keeps the extents until the write returns. Their reservations may end meanwhile, and a slow write
    /// must not land on another epoch's bytes.
    pub async fn fill(&self, fillings: &[Filling]) -> Result<()> {
        if fillings.is_empty() {
            return Ok(());
        }
        let (store, name, started) = (self.disk.store(), Name::stage(self.me), self.runtime.now());
        let extents = || fillings.iter().map(|it| (it.extent.at(), it.bytes.clone())).collect();
        let write = |create| Op::Write { name: name.clone(), create, extents: extents() };
        // A full backing may not have let the log be made, and a purge may have taken it.
        if let Known::No(_) = store.on(&name, write(false)).await? {
            self.names.with(|(made, _)| *made += 1);
            store.run(write(true)).await?;
        }
        self.sync_name().await?;
        self.report.count(started, |counters, ns| {
            counters.staged_bytes += fillings.iter().map(|it| it.bytes.len() as u64).sum::<u64>();
            counters.stage_ns += ns;
        });
        Ok(())
    }

    /// A small synced write, whose time shows this rank's pace whether or not it succeeds.
    pub async fn probe(&self) {
        if let Ok(room) = self.allocate(Zone::Reserve, 0, Bytes::new()).await {
            let _ = self.disk.run(Op::write(Name::stage(self.me), room.extent.at(), vec![0])).await;
        }
    }

    /// The bytes of a block of this rank's share. Only [`Stage::write`] can tell that they still were.
    pub async fn read_own(&self, ticket: Ticket, block: &Block) -> Result<Bytes> {
        if block.staged_at == Block::NOWHERE {
            let copy = self.with(ticket, |it| Some(it.copies.get(&block.offset)?.bytes.clone()));
            return copy.flatten().ok_or_else(taken_over);
        }
        match self.log.with(|log| log.cached(block.staged_at)) {
            Some(bytes) => Ok(bytes),
            None => self.read(block).await,
        }
    }

    /// The bytes of a block in any rank's stage log.
    pub async fn read(&self, block: &Block) -> Result<Bytes> {
        let cached = self.log.with(|log| log.cached(block.staged_at));
        if let Some(bytes) = cached.filter(|bytes| block.stager == self.me && block.matches(bytes))
        {
            return Ok(bytes);
        }
        let name = Name::stage(block.stager);
        let bytes = self.disk.store().read(&name, block.staged_at, block.len as usize).await?;
        let bytes = Some(bytes.required(&name)?).filter(|bytes| block.matches(bytes));
        bytes.ok_or_else(|| Error::damaged(format!("{name} fails its checksum")))
    }

    /// Writes an index entry. Its offset is decided with it, so writing it twice, or late, does no harm.
    pub async fn index(&self, file: File, head: Head, entry: Block) -> Result<()> {
        let name = Name::item(file.key, Item::Head(head));
        self.disk.run(Op::write(name, entry.offset, self.read(&entry).await?)).await
    }

    /// Gives the log's unused tail back to the backing.
    pub async fn shrink(&self) {
        let start = |log: &mut Log| {
            (log.needed() < log.reach && !std::mem::replace(&mut log.shrinking, true))
                .then(|| log.needed())
        };
        let Some(len) = self.log.with(start) else { return };
        let trimmed = self.disk.run(Op::Trim { name: Name::stage(self.me), len }).await.is_ok();
        self.log.with(|log| {
            (log.reach, log.shrinking) = (if trimmed { len } else { log.reach }, false)
        });
        self.shrunk.raise();
    }

    fn with<T>(&self, ticket: Ticket, step: impl FnOnce(&mut Reservation) -> T) -> Option<T> {
        self.reservations.with(|table| table.get_mut(&ticket).map(step))
    }

    pub fn reserve(self: &Rc<Self>, file: File, epoch: Epoch, until: Epoch) -> Reserved {
        let ticket = Ticket { file, serial: self.runtime.serial() };
        let (since, attended) = (self.runtime.now(), true);
        let reservation = Reservation { epoch, until, since, attended, ..Default::default() };
        self.reservations.with(|table| table.insert(ticket, reservation));
        self.reserved.raise();
        Reserved { ticket, stage: self.clone() }
    }

    pub fn take_deferred(&self, ticket: Ticket) -> Vec<Filling> {
        self.with(ticket, |it| std::mem::take(&mut it.deferred)).unwrap_or_default()
    }

    /// Gives a share out once. A second taker waits until the first drops its permit, and gets None.
    pub async fn take_share(&self, ticket: Ticket) -> Option<(Vec<Block>, Permit)> {
        let turn = self.with(ticket, |it| it.turn.clone())?.acquire(1).await;
        let share = self.with(ticket, |it| std::mem::take(&mut it.share))?;
        (!share.is_empty()).then_some((share, turn))
    }

    /// Changes a main file. Every change goes through here, so that a fence is sure to stop it.
    pub async fn write(&self, ticket: Ticket, op: Op) -> Result<Output> {
        let begun = self.with(ticket, |it| (!it.fenced).then(|| it.writing += 1)).flatten();
        begun.ok_or_else(taken_over)?;
        let (started, len) = (self.runtime.now(), op.size());
        let outcome = self.disk.perform(op).await;
        let astray = self.with(ticket, |it| {
            it.writing -= 1;
            matches!(outcome, Ok(Output::Astray)).then(|| (ticket, (it.epoch, it.extents.clone())))
        });
        self.forfeited.with(|all| all.extend(astray.flatten()));
        self.release(ticket.file, |_, _| false);
        self.report.count(started, |counters, ns| {
            counters.aggregated_bytes += if matches!(outcome, Ok(Output::Done)) { len } else { 0 };
            counters.write_ns += ns;
        });
        outcome
    }

    /// Ends the chosen reservations. One with a write in flight stays until that returns, for `fence` to see.
    fn release(&self, file: File, chosen: impl Fn(Ticket, &Reservation) -> bool) {
        let ended = |ticket: &Ticket, it: &mut Reservation| {
            it.released |= chosen(*ticket, it);
            it.fenced |= it.released;
            it.released && it.writing == 0
        };
        self.reservations.with(|table| table.extract_if(tickets(file), ended).for_each(drop));
    }

    /// Ends one that no decided frame can refer to.
    pub fn discard(&self, ticket: Ticket) {
        self.release(ticket.file, |its, _| its == ticket);
    }

    pub fn finished(&self, file: File, epoch: Epoch) {
        self.release(file, |_, it| it.until <= epoch);
    }

    /// A later frame is on stable storage, so nobody needs the earlier ones. Their bytes may still be due.
    pub fn superseded(&self, file: File, epoch: Epoch) {
        self.release(file, |_, it| it.epoch < epoch && it.until > it.epoch);
    }

    /// Forbids further writes for `epoch` and those before it, and says whether none is in flight.
    pub fn fence(&self, file: File, epoch: Epoch) -> bool {
        let is_astray = |all: &mut BTreeMap<_, (Epoch, _)>| {
            all.range(tickets(file)).any(|(_, (of, _))| *of <= epoch)
        };
        let stopped = self.reservations.with(|table| {
            let old = table.range_mut(tickets(file)).filter(|(_, it)| it.epoch <= epoch);
            let fence = |(_, it): (_, &mut Reservation)| {
                it.fenced = true;
                it.writing
            };
            old.map(fence).sum::<u32>() == 0
        });
        stopped && !self.forfeited.with(is_astray)
    }

    /// Whether a copy has failed that may yet land.
    pub fn is_astray(&self, ticket: Ticket) -> bool {
        self.forfeited.with(|all| all.contains_key(&ticket))
    }

    pub fn is_empty(&self) -> bool {
        self.reservations.with(|table| table.is_empty())
    }

    /// For each file, the epoch that would end its reservations from before `before` that no task is using.
    pub fn unattended(&self, before: Stamp) -> BTreeMap<File, Epoch> {
        let mut files = BTreeMap::new();
        let idle = |it: &Reservation| !it.attended && !it.turn.is_taken() && it.since <= before;
        self.reservations.with(|table| {
            for (ticket, it) in table.iter().filter(|(_, it)| idle(it)) {
                let until = files.entry(ticket.file).or_insert(it.until);
                *until = it.until.max(*until);
            }
        });
        files
    }
}
