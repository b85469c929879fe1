//! The aggregator: collects its share of an epoch from the journals, stages it, and writes it when told.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use rustix::io::Errno;

use super::calls::{is_silence, unexpected};
use super::holds::Hold;
use super::message::{BlockPlan, File, Leg, Reply, Request, Slice, Ticket};
use super::stage::Filling;
use super::{Core, MAX_BLOCK};
use crate::backing::{Op, Output};
use crate::format::frame::{Block, Pin};
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::{Epoch, Error, RankId, Result, StreamId};

/// Whole blocks' worth of bytes that are written to the main file with one sync.
const BLOCKS_PER_WRITE: u64 = 4;

/// An owner's own share of up to this much is staged with the frame, which saves a sync.
const MAX_DEFERRED: u64 = 256 << 10;

pub enum Failure {
    Silent(RankId),
    Other(Error),
}

impl Failure {
    /// For any outcome of a call to `holder` but the expected one.
    pub fn of(holder: RankId, outcome: Result<Reply>) -> Self {
        match outcome {
            Ok(reply) => Self::Other(unexpected(&reply)),
            Err(error) if is_silence(&error) => Self::Silent(holder),
            Err(error) => Self::Other(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn malformed() -> Error {
    Error::new(Errno::PROTO, "a rank sent a malformed plan")
}

impl Core {
    pub(super) fn serve_fetch(&self, stream: StreamId, from: u64, len: u32) -> Result<Reply> {
        if u64::from(len) > MAX_BLOCK {
            return Err(malformed());
        }
        Ok(Reply::Bytes(self.journal.read(stream, from, len as usize)?.into()))
    }

    pub(super) async fn serve_stage(
        self: &Rc<Self>,
        owner: RankId,
        file: File,
        epoch: Epoch,
        plans: Vec<BlockPlan>,
    ) -> Result<Reply> {
        let stage = async |hold: &Hold| {
            let small = plans.iter().map(BlockPlan::len).sum::<u64>() <= MAX_DEFERRED;
            hold.deferred.replace((owner == self.me && small).then(Vec::new));
            let blocks = self.stage_blocks(hold, &plans, None).await?;
            Ok(Reply::Staged { ticket: hold.ticket, blocks })
        };
        self.staging(file, epoch, stage).await
    }

    /// Gives `stage` a hold, and frees what that keeps if it fails.
    pub(super) async fn staging(
        self: &Rc<Self>,
        file: File,
        epoch: Epoch,
        stage: impl AsyncFnOnce(&Hold) -> Result<Reply, Failure>,
    ) -> Result<Reply> {
        if self.leaving.get() && !self.desks.borrow().contains_key(&file.key) {
            return Err(Error::new(Errno::AGAIN, "the aggregator is shutting down"));
        }
        let hold = self.hold(file, epoch, epoch);
        match stage(&hold).await {
            Ok(reply) => Ok(reply),
            Err(failure) => {
                self.discard(&hold);
                drop(hold);
                self.shrink_stage().await;
                match failure {
                    Failure::Silent(rank) => Ok(Reply::Unfetched(rank)),
                    Failure::Other(error) => Err(error),
                }
            }
        }
    }

    /// With `relayed_for`, the bytes may come through a tree, which leaves that owner out.
    pub(super) async fn stage_blocks(
        self: &Rc<Self>,
        hold: &Hold,
        plans: &[BlockPlan],
        relayed_for: Option<RankId>,
    ) -> Result<Vec<Block>, Failure> {
        let stage = async |(group, len): (&[BlockPlan], u64)| {
            if len > MAX_BLOCK {
                return Err(malformed().into());
            }
            let _memory = self.buffers.acquire(len).await;
            let gathered = join_all(group.iter().map(|plan| self.gather(plan, relayed_for))).await;
            let (mut blocks, mut extents) = (Vec::new(), Vec::new());
            for (plan, bytes) in
                group.iter().zip(gathered.into_iter().collect::<Result<Vec<_>, _>>()?)
            {
                let (block, filling) = self.reserve(hold, plan.offset, bytes).await;
                extents.push(filling);
                blocks.push(block);
            }
            if let Some(deferred) = &mut *hold.deferred.borrow_mut() {
                deferred.append(&mut extents);
            }
            if !extents.is_empty() {
                self.write_stage(extents).await?;
            }
            Ok(blocks)
        };
        let limit = self.settings.block;
        let staged = join_all(groups(plans, BlockPlan::len, limit).map(stage)).await;
        let blocks = staged.into_iter().collect::<Result<Vec<_>, Failure>>()?.concat();
        hold.blocks.replace(blocks.clone());
        Ok(blocks)
    }

    async fn gather(
        self: &Rc<Self>,
        plan: &BlockPlan,
        relayed_for: Option<RankId>,
    ) -> Result<Bytes, Failure> {
        let started = self.now();
        let fetched = self.fetch(&plan.sources, relayed_for).await?;
        let bytes = interleave(fetched, &plan.runs).ok_or_else(malformed)?;
        self.count(started, |counters, ns| {
            counters.exchanged_bytes += bytes.len() as u64;
            counters.exchange_ns += ns;
        });
        Ok(bytes)
    }

    async fn reserve(&self, hold: &Hold, offset: u64, bytes: Bytes) -> (Block, Filling) {
        let (block, extent) = self.allocate_block(offset, &bytes).await;
        hold.keep(extent.clone());
        (block, (extent, bytes))
    }

    pub(super) async fn stage_bytes(
        &self,
        hold: &Hold,
        offset: u64,
        bytes: Bytes,
    ) -> Result<Block> {
        let (block, filling) = self.reserve(hold, offset, bytes).await;
        self.write_stage(vec![filling]).await?;
        Ok(block)
    }

    async fn fetch(
        self: &Rc<Self>,
        slices: &[Slice],
        relayed_for: Option<RankId>,
    ) -> Result<Vec<Bytes>, Failure> {
        let legs = slices.iter().map(|&Slice { holder, stream, from, len }| Leg {
            to: holder,
            request: Request::Fetch { stream, from, len },
        });
        let replies = match relayed_for {
            None => join_all(legs.map(|leg| self.call(leg.to, leg.request))).await,
            Some(owner) => {
                let outcomes = self.call_all(legs.collect(), owner).await;
                outcomes.into_iter().map(|outcome| outcome.map(|reached| reached.reply)).collect()
            }
        };
        let fetched = slices.iter().zip(replies).map(|(slice, reply)| match reply {
            Ok(Reply::Bytes(bytes)) if bytes.len() == slice.len as usize => Ok(bytes),
            other => Err(Failure::of(slice.holder, other)),
        });
        fetched.collect()
    }

    /// Writes a share, once: when the owner has a reply, good or bad, no write of it can follow.
    pub(super) async fn serve_write(self: &Rc<Self>, ticket: Ticket, pin: Pin) -> Result<()> {
        let spent =
            || Error::new(Errno::AGAIN, "the share is no longer this aggregator's to write");
        let hold = self.holds.get(ticket).ok_or_else(spent)?;
        // A repeated request waits for the first, so that its reply too comes after the last write.
        let _turn = hold.turn.acquire(1).await;
        let blocks = hold.blocks.take();
        if blocks.is_empty() {
            return Err(spent());
        }
        let limit = BLOCKS_PER_WRITE * self.settings.block;
        for (group, len) in groups(&blocks, |block| block.len.into(), limit) {
            let _memory = self.buffers.acquire(len).await;
            let mut extents = Vec::new();
            for block in group {
                extents.push((block.offset, self.own_staged(block).await?));
            }
            let name = Name::item(ticket.file.key, Item::Pin(pin));
            if let Output::Occupied = self.write_under(&hold, Op::Append { name, extents }).await? {
                return Err(Error::new(
                    Errno::AGAIN,
                    "bytes from outside are in the share's place",
                ));
            }
        }
        Ok(())
    }
}

/// Splits `items` into runs of at most `limit` bytes, or of one item, and gives each with its bytes.
fn groups<T>(mut items: &[T], len: fn(&T) -> u64, limit: u64) -> impl Iterator<Item = (&[T], u64)> {
    std::iter::from_fn(move || {
        let (mut count, mut sum) = (1, len(items.first()?));
        while let Some(more) = items.get(count).map(len).filter(|more| sum + more <= limit) {
            (count, sum) = (count + 1, sum + more);
        }
        Some((items.split_off(..count)?, sum))
    })
}

/// Deals the sources' bytes out in the order of `runs`. None unless the runs use them up exactly.
fn interleave(mut sources: Vec<Bytes>, runs: &[(u32, u32)]) -> Option<Bytes> {
    if let ([only], [(0, len)]) = (&mut sources[..], runs) {
        return (only.len() == *len as usize).then(|| std::mem::take(only));
    }
    let mut rests: Vec<&[u8]> = sources.iter().map(|bytes| &bytes[..]).collect();
    let mut block = Vec::with_capacity(rests.iter().map(|rest| rest.len()).sum());
    for (source, len) in runs {
        block.extend_from_slice(rests.get_mut(*source as usize)?.split_off(..*len as usize)?);
    }
    rests.iter().all(|rest| rest.is_empty()).then(|| block.into())
}
