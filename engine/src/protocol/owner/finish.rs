//! Finishing: does a decided epoch's work on the main file and the index, whoever decided it.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::{join, join_all};

use super::{Halt, Owner};
use crate::Result;
use crate::backing::Op;
use crate::format::frame::{Block, Frame, Work};
use crate::format::layout::Name;
use crate::format::listing::{Head, Phase};
use crate::protocol::calls::is_silence;
use crate::protocol::holds::Hold;
use crate::protocol::message::Request;
use crate::protocol::operations::missing_is_damage;

impl Owner {
    pub(super) async fn finish(&self) -> Result<(), Halt> {
        self.finish_work().await?;
        let head = self.head.get();
        if !head.is_finished() {
            // Not synced: if it is lost, the next owner finds the work done.
            self.rename_head(Head { phase: Phase::Done, ..head }).await?;
        }
        if self.untidy.take()
            && let Ok(listing) = self.core.listing(self.file.key).await
        {
            self.sweep(&listing).await;
        }
        Ok(())
    }

    pub(super) async fn finish_work(&self) -> Result<(), Halt> {
        self.make_durable().await?;
        if self.head.get().is_finished() {
            return Ok(());
        }
        if !self.shares.borrow().is_empty() {
            let (written, indexed) = join(self.write_shares(), self.write_index(true)).await;
            if written {
                return Ok(indexed?);
            }
        }
        let hold = self.sole_hold().await?;
        let frame = self.frame();
        let main = || self.main_file(&frame.state);
        match &frame.work {
            Work::None => {}
            Work::Append(blocks) | Work::AppendRanges { blocks, .. } => {
                self.write_again(&hold, &frame, blocks, true).await?
            }
            Work::Overwrite(block) => self.write_again(&hold, &frame, &[*block], false).await?,
            Work::Truncate => {
                self.core
                    .write_under(&hold, Op::SetLen { name: main()?, len: frame.state.len })
                    .await?
            }
            Work::Move { old } => self.finish_move(&frame.state, *old).await?,
        }
        Ok(self.write_index(false).await?)
    }

    /// No byte of an epoch may reach the main file while a crash could still undo the decision.
    async fn make_durable(&self) -> Result<()> {
        if !self.durable.get() {
            self.sync_head().await?;
            self.durable.set(true);
        }
        Ok(())
    }

    /// Says whether every aggregator wrote its share.
    async fn write_shares(&self) -> bool {
        let (core, shares) = (&self.core, self.shares.take());
        let Some(pin) = self.frame().state.pin else { return false };
        let calls =
            shares.iter().map(|(rank, ticket)| core.call(*rank, Request::Write(*ticket, pin)));
        let replies = join_all(calls).await;
        let silent =
            shares.iter().zip(&replies).filter(|(_, reply)| reply.as_ref().is_err_and(is_silence));
        self.unconfirmed.replace(silent.map(|((rank, _), _)| *rank).collect());
        if_planted!(TrustAggregators, return true);
        replies.iter().all(Result::is_ok)
    }

    /// The leave to do all of the head's work alone. If other ranks may still be at it, or the frame is
    /// another's, a new frame must first say so, and name this rank as the writer.
    async fn sole_hold(&self) -> Result<Rc<Hold>, Halt> {
        let own = || self.hold.borrow().clone().filter(|hold| !hold.is_fenced());
        if own().is_none() || !self.unconfirmed.borrow().is_empty() {
            let (frame, mut proposal) = (self.frame(), self.propose());
            proposal.index = frame.index;
            proposal.work = match &frame.work {
                // A late truncation would cut off whatever had been appended since.
                Work::Truncate => self.prepare_move(&mut proposal.state).await?,
                work => work.clone(),
            };
            self.decide(proposal).await?;
            self.make_durable().await?;
        }
        own().ok_or(Halt::Deposed)
    }

    /// Writes staged blocks to the main file. Bytes that someone else has put where an append belongs
    /// are saved first.
    async fn write_again(
        &self,
        hold: &Hold,
        frame: &Frame,
        blocks: &[Block],
        appending: bool,
    ) -> Result<()> {
        let (core, state) = (&self.core, &frame.state);
        let name = self.main_file(state)?;
        let size = self.stat_main(state).await?.size;
        let cut_short = appending && blocks.first().is_some_and(|block| size < block.offset);
        for block in blocks {
            let _memory = core.buffers.acquire(2 * u64::from(block.len)).await;
            let found = core
                .read(name.clone(), block.offset, block.len as usize)
                .await
                .map_err(missing_is_damage)?;
            // Matching bytes are written all the same: after a failed sync they may be in a cache only.
            let bytes =
                if block.matches(&found) { found.clone() } else { core.staged(block).await? };
            if cut_short {
                self.save(frame, "unwritten", block, bytes, "was truncated from outside").await?;
                continue;
            }
            if appending
                && found.iter().zip(&bytes).any(|(found, ours)| found != ours && *found != 0)
            {
                self.save(frame, "outside", block, found, "was written to from outside").await?;
            }
            core.write_under(
                hold,
                Op::Write {
                    name: name.clone(),
                    create: false,
                    extents: vec![(block.offset, bytes)],
                },
            )
            .await?;
        }
        Ok(())
    }

    async fn save(
        &self,
        Frame { state, .. }: &Frame,
        kind: &str,
        block: &Block,
        bytes: Bytes,
        what_happened: &str,
    ) -> Result<()> {
        let detail = format_args!(
            "{:.16}.{kind}.{}.{:08x}",
            state.id,
            block.offset,
            crc32fast::hash(&bytes)
        );
        let (name, len) = (Name::lost(&state.path, detail), bytes.len() as u64);
        self.core
            .run(Op::Write { name: name.clone(), create: true, extents: vec![(0, bytes)] })
            .await?;
        self.core.found_lost(&state.path, what_happened, &name, len).await
    }

    /// Entries are written in turn, so that a reader of the index sees no gap. With `by_mergers`, the
    /// rank that staged each is asked first.
    async fn write_index(&self, by_mergers: bool) -> Result<()> {
        let (core, frame, head) = (&self.core, self.frame(), self.head.get());
        for entry in frame.entries() {
            if by_mergers && entry.stager != core.me {
                let request = Request::WriteEntry(self.file, head, entry);
                if core.call(entry.stager, request).await.is_ok() {
                    continue;
                }
            }
            match core.write_entry(self.file, head, entry).await {
                // Its extent is used again only once the entry is written. At worst the index has a gap.
                Err(error) if error.is_damage() => {}
                written => written?,
            }
        }
        Ok(())
    }
}
