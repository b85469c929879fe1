//! Finishing: does a decided epoch's work on the main file and the index, whoever decided it.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::{join, join_all};

use super::{Halt, Owner};
use crate::Result;
use crate::backing::{Op, Output, is_foreign};
use crate::format::frame::{Block, Frame, State, Work};
use crate::format::layout::Name;
use crate::format::listing::{Head, Phase};
use crate::protocol::Incident;
use crate::protocol::calls::is_silence;
use crate::protocol::holds::Hold;
use crate::protocol::message::Request;

/// A file in `lost+found`, with the offset and checksum of what was last added to it.
pub struct Saved {
    name: Name,
    len: u64,
    last: (u64, u32),
}

impl Owner {
    pub(super) async fn finish(&self) -> Result<(), Halt> {
        self.finish_work().await?;
        let head = self.head.get();
        if !head.is_finished() {
            // Not synced: if it is lost, the next owner finds the work done.
            self.rename_head(Head { phase: Phase::Done, ..head }).await?;
        }
        if self.untidy.take()
            && let Ok(listing) = self.core.store().glance(self.file.key).await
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
                    .await?;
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
            self.editing.take().inspect(|editing| editing.decided());
            self.core.holds.superseded(self.file, self.head.get().epoch);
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
            let (path, writers) =
                (String::from_utf8_lossy(&frame.state.path), self.unconfirmed.borrow().clone());
            self.decide(proposal).await?;
            self.core.note(
                Incident::Rewrite,
                format_args!("finishing an epoch of {path:?} that the ranks {writers:?} have not"),
            );
            self.make_durable().await?;
        }
        own().ok_or(Halt::Deposed)
    }

    /// Writes staged blocks to the main file. Bytes that someone else has put where an append belongs
    /// are saved first.
    async fn write_again(
        &self,
        hold: &Rc<Hold>,
        frame: &Frame,
        blocks: &[Block],
        appending: bool,
    ) -> Result<()> {
        let (core, state) = (&self.core, &frame.state);
        let name = self.main_file(state)?;
        let size = self.stat_main(state).await?.size;
        let cut_short = appending && blocks.first().is_some_and(|block| size < block.offset);
        let mut unwritten = None;
        for block in blocks {
            let _memory = core.buffers.acquire(2 * u64::from(block.len)).await;
            let read = async || {
                core.store().read(&name, block.offset, block.len as usize).await?.required(&name)
            };
            let mut found = read().await?;
            // Matching bytes are written all the same: after a failed sync they may be in a cache only.
            let bytes =
                if block.matches(&found) { found.clone() } else { core.staged(block).await? };
            if cut_short {
                let kind = ("unwritten", "was truncated from outside");
                unwritten = Some(self.save((state, block), kind, bytes, unwritten).await?);
                continue;
            }
            let extents = vec![(block.offset, bytes.clone())];
            // While the file ends before the block does, more may come from outside.
            if appending && found.len() < bytes.len() {
                let append = Op::Append { name: name.clone(), extents: extents.clone() };
                if let Output::Done = core.write_under(hold, append).await? {
                    continue;
                }
                found = read().await?;
            }
            if appending && is_foreign(&found, &bytes) {
                let outside = without_room(found, &bytes);
                let kind = ("outside", "was written to from outside");
                self.outside.set(Some(
                    self.save((state, block), kind, outside, self.outside.take()).await?,
                ));
            }
            core.write_under(hold, Op::Write { name: name.clone(), create: false, extents })
                .await?;
        }
        if cut_short {
            self.announce_unwritten(frame).await;
        }
        Ok(())
    }

    /// Adds bytes that were in a block's place, or bound for it, to `earlier` or else to a new file.
    async fn save(
        &self,
        (state, block): (&State, &Block),
        (kind, what_happened): (&str, &str),
        bytes: Bytes,
        earlier: Option<Saved>,
    ) -> Result<Saved> {
        let (core, last) = (&self.core, (block.offset, crc32fast::hash(&bytes)));
        let (name, at) = match earlier {
            Some(saved) if saved.last == last => return Ok(saved),
            Some(Saved { name, len, .. }) => (name, len),
            None => {
                let detail = format_args!(
                    "{:.16}.{kind}.{}.{:08x}.{:.8}",
                    state.id, last.0, last.1, core.me
                );
                (Name::lost(&state.path, detail), 0)
            }
        };
        let len = bytes.len() as u64;
        core.store()
            .run(Op::Write { name: name.clone(), create: true, extents: vec![(at, bytes)] })
            .await?;
        core.found_lost(&state.path, what_happened, &name, len).await?;
        Ok(Saved { name, len: at + len, last })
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

/// What was found in a block's place, less the room that was made for it: zeros, and perhaps its last byte.
fn without_room(found: Bytes, ours: &[u8]) -> Bytes {
    let marked = found.len() == ours.len() && found.ends_with(&[0, ours[ours.len() - 1]]);
    let rest = &found[..found.len() - usize::from(marked)];
    found.slice(..rest.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1))
}
