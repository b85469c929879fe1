//! The aggregator: collects its share of an epoch from the journals, stages it, and writes it when told.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::join_all;
use rustix::io::Errno;

use super::calls::{is_silence, unexpected};
use super::holds::Hold;
use super::message::{BlockPlan, File, Reply, Request, Slice, Ticket};
use super::stage::Zone;
use super::{Core, MAX_BLOCK};
use crate::backing::Op;
use crate::format::frame::{Block, Pin};
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::{Epoch, Error, RankId, Result, StreamId};

/// Blocks written to the main file with one sync.
const BLOCKS_PER_WRITE: usize = 4;

enum Failure {
    Silent(RankId),
    Other(Error),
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
        file: File,
        epoch: Epoch,
        plans: Vec<BlockPlan>,
    ) -> Result<Reply> {
        if self.leaving.get() && !self.desks.borrow().contains_key(&file.key) {
            return Err(Error::new(Errno::AGAIN, "the aggregator is shutting down"));
        }
        let hold = self.hold(file, epoch, epoch);
        let staged = join_all(plans.iter().map(|plan| self.stage_block(&hold, plan))).await;
        match staged.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(blocks) => {
                hold.blocks.replace(blocks.clone());
                Ok(Reply::Staged { ticket: hold.ticket, blocks })
            }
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

    async fn stage_block(self: &Rc<Self>, hold: &Hold, plan: &BlockPlan) -> Result<Block, Failure> {
        let len: u64 = plan.sources.iter().map(|slice| u64::from(slice.len)).sum();
        if len > MAX_BLOCK {
            return Err(malformed().into());
        }
        let _memory = self.buffers.acquire(len).await;
        let started = self.now();
        let fetched = join_all(plan.sources.iter().map(|slice| self.fetch(slice))).await;
        let bytes = interleave(fetched.into_iter().collect::<Result<_, _>>()?, &plan.runs)
            .ok_or_else(malformed)?;
        self.count(started, |counters, ns| {
            counters.exchanged_bytes += len;
            counters.exchange_ns += ns;
        });
        Ok(self.stage_bytes(hold, plan.offset, bytes).await?)
    }

    pub(super) async fn stage_bytes(
        &self,
        hold: &Hold,
        offset: u64,
        bytes: Bytes,
    ) -> Result<Block> {
        let extent =
            self.stage.allocate(Zone::Data, bytes.len()).await.expect("the data zone has no end");
        let block = self.block(offset, &bytes, &extent);
        hold.keep(extent);
        self.write_stage(vec![(block.staged_at, bytes)]).await?;
        Ok(block)
    }

    async fn fetch(
        self: &Rc<Self>,
        &Slice { holder, stream, from, len }: &Slice,
    ) -> Result<Bytes, Failure> {
        match self.call(holder, Request::Fetch { stream, from, len }).await {
            Ok(Reply::Bytes(bytes)) if bytes.len() == len as usize => Ok(bytes),
            Ok(reply) => Err(unexpected(&reply).into()),
            Err(error) if is_silence(&error) => Err(Failure::Silent(holder)),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes a share, once: when the owner has a reply, good or bad, no write of it can follow.
    pub(super) async fn serve_write(&self, ticket: Ticket, pin: Pin) -> Result<()> {
        let spent =
            || Error::new(Errno::AGAIN, "the share is no longer this aggregator's to write");
        let hold = self.holds.get(ticket).ok_or_else(spent)?;
        // A repeated request waits for the first, so that its reply too comes after the last write.
        let _turn = hold.turn.acquire(1).await;
        let blocks = hold.blocks.take();
        if blocks.is_empty() {
            return Err(spent());
        }
        for group in blocks.chunks(BLOCKS_PER_WRITE) {
            let _memory =
                self.buffers.acquire(group.iter().map(|block| u64::from(block.len)).sum()).await;
            let mut extents = Vec::new();
            for block in group {
                extents.push((block.offset, self.own_staged(block).await?));
            }
            let name = Name::item(ticket.file.key, Item::Pin(pin));
            self.write_under(&hold, Op::Write { name, create: false, extents }).await?;
        }
        Ok(())
    }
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
