//! Deciding: stages a frame, and renames the head to it. Also puts a file to rest.

use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::backing::Op;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Frame, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item, Listing, Phase};
use crate::protocol::Incident;
use crate::protocol::holds::Hold;
use crate::protocol::message::{Standing, Terms};
use crate::protocol::runtime::backoff;
use crate::protocol::stage::{Filling, Zone};
use crate::store::Swap;
use crate::{Error, Result};

impl Owner {
    /// After this the epoch is the head, though not yet durable or finished.
    pub(super) async fn decide(&self, proposal: Proposal) -> Result<(), Halt> {
        let Proposal { state, work, entries, index, shares, editing, .. } = proposal;
        let (core, old) = (&self.core, self.head.get());
        let mut writers: Vec<_> = shares.iter().map(|(rank, _)| *rank).chain([core.me]).collect();
        writers.sort();
        writers.dedup();
        let mut frame = Frame { state, parent: old.rank, work, index, writers };
        let entries: Bytes = entries.iter().map(Entry::encode).collect::<Vec<_>>().concat().into();
        let index_at = frame.state.index_len;
        frame.state.index_len += entries.len() as u64;

        let own = shares.iter().filter(|(rank, _)| *rank == core.me);
        let deferred = own.filter_map(|(_, ticket)| core.holds.get(*ticket)?.deferred.take());
        let deferred: Vec<_> = deferred.flatten().collect();
        let has_blocks = !deferred.is_empty();
        let mut staged = self.stage_frame(&mut frame, (index_at, &entries), deferred, false).await;
        // The reserve is for frames that lead to free space, not for those that would only fill it.
        if staged.as_ref().is_err_and(Error::is_no_space) && shares.is_empty() {
            staged = self.stage_frame(&mut frame, (index_at, &entries), Vec::new(), true).await;
        }
        let (hold, at) = match staged {
            Ok(staged) => staged,
            Err(error) if has_blocks => return Err(self.abandon(&shares, error)),
            Err(error) => {
                self.withdraw(&shares);
                return Err(error.into());
            }
        };
        if !shares.is_empty() {
            self.halvings.update(|count| count.saturating_sub(1));
        }

        let state = &frame.state;
        let phase = match &frame.work {
            Work::None if frame.index.is_none() => Phase::Done,
            Work::Append(blocks) | Work::AppendRanges { blocks, .. } => {
                Phase::Writing { written: blocks.first().map_or(state.len, |block| block.offset) }
            }
            _ => Phase::Writing { written: state.len },
        };
        editing
            .as_ref()
            .inspect(|editing| editing.proposed(&self.frame().state, core.engage(&hold)));
        self.rename_head(Head { id: state.id, epoch: state.epoch, rank: core.me, at, phase })
            .await?;
        if let Some(cause) = self.takeover.take() {
            let (path, rank) = (String::from_utf8_lossy(&state.path), old.rank);
            core.note(
                Incident::Takeover,
                format_args!("took {path:?} over from rank {rank:?}: {cause}"),
            );
        }
        self.durable.set(false);
        self.editing.set(editing);
        self.unconfirmed.replace(shares.iter().map(|(rank, _)| *rank).collect());
        self.shares.replace(shares);
        self.hold.replace(Some(hold));
        self.frame.replace(Rc::new(frame));
        core.status.borrow_mut().counters.epochs += 1;
        Ok(())
    }

    /// Syncs a frame, its index entries and `extents` to the stage log. Gives the frame's hold and offset.
    async fn stage_frame(
        &self,
        frame: &mut Frame,
        (index_at, entries): (u64, &Bytes),
        mut extents: Vec<Filling>,
        reserve: bool,
    ) -> Result<(Rc<Hold>, u64)> {
        let (core, epoch) = (&self.core, frame.state.epoch);
        let (for_frame, for_entries) =
            (core.hold(self.file, epoch, epoch.next()), core.hold(self.file, epoch, epoch));
        let allocate = async |zone, len| {
            let extent = core.stage.allocate(if reserve { Zone::Reserve } else { zone }, len).await;
            extent.map(Rc::new).ok_or_else(|| {
                Error::new(Errno::NOSPC, "the backing is full, and so is this rank's reserve")
            })
        };
        let staged = async {
            if !entries.is_empty() {
                let extent = allocate(Zone::Data, entries.len()).await?;
                frame.index = Some(core.block(index_at, entries, &extent));
                extents.push((extent.clone(), entries.clone()));
                for_entries.keep(extent);
            }
            let bytes = frame.encode();
            let extent = allocate(Zone::Frames, bytes.len()).await?;
            let at = extent.at();
            extents.push((extent.clone(), bytes.into()));
            for_frame.keep(extent);
            core.write_stage(extents).await.map(|()| at)
        };
        let staged = staged.await.inspect_err(|_| {
            [&for_frame, &for_entries].into_iter().for_each(|hold| core.discard(hold))
        });
        Ok((for_frame, staged?))
    }

    /// The compare-and-swap. While its outcome is in doubt the same rename is tried again, since it may
    /// yet take effect. Giving up is safe too: holds outlast this task.
    pub(super) async fn rename_head(&self, new: Head) -> Result<(), Halt> {
        let (core, key, old) = (&self.core, self.file.key, self.head.get());
        for failures in 0.. {
            match core.store().swap_head(key, old, new).await {
                Ok(Swap::Won) => break,
                Ok(Swap::Lost) => return Err(Halt::Deposed),
                Err(_) if failures == 0 => {}
                Err(error) => {
                    self.admit();
                    self.fail(&error);
                    if core.leaving.get() || self.is_outdated() {
                        return Err(Halt::Deposed);
                    }
                    core.runtime
                        .wait_until(core.now() + backoff(failures), &self.desk.changed)
                        .await;
                }
            }
        }
        self.head.set(new);
        Ok(())
    }

    pub(super) async fn sync_head(&self) -> Result<()> {
        self.core
            .store()
            .run(Op::SyncName(Name::item(self.file.key, Item::Head(self.head.get()))))
            .await
    }

    /// Gives the file up: its state moves from this rank's stage log to the index, and it loses its pin
    /// unless absent ranks may still need it. State that says nothing any more is removed.
    pub(super) async fn rest(&self, mut proposal: Proposal) -> Result<(), Halt> {
        let (core, progress) = (&self.core, proposal.progress);
        let state = &mut proposal.state;
        let needed = !state.members.is_empty() || !state.unconfirmed.is_empty();
        // A rank that is leaving has made no cut, so others may still have a removed file open.
        let unwanted = progress.removed && (progress.cut > 0 || !needed);
        if unwanted || (!needed && !state.indexed && state.inode == self.file.key.0) {
            return self.remove(false).await;
        }
        state.pin = state.pin.filter(|_| needed);
        if self.head.get().phase == Phase::Resting && !self.is_worth_deciding(&proposal) {
            return self.confirm(progress).await;
        }
        let at = proposal.state.index_len
            + proposal.entries.iter().map(|entry| entry.encode().len() as u64).sum::<u64>();
        let mut snapshot = proposal.state.clone();
        snapshot.index_len = at;
        proposal.entries.push(Entry::Snapshot(snapshot));
        self.deserted.set(true);
        self.decide(proposal).await?;
        self.finish_work().await?;
        self.rename_head(Head { at, phase: Phase::Resting, ..self.head.get() }).await?;
        self.durable.set(false);
        self.untidy.set(true);
        let hold = self.hold.take();
        self.finish().await?;
        hold.inspect(|hold| core.discard(hold));
        self.deserted.set(false);
        self.announce(progress, true).await;
        Ok(())
    }

    /// Unlinks the pins that were made for the head's epoch or an earlier one, and that it does not use.
    pub(super) async fn sweep(&self, listing: &Listing) {
        let state = &self.frame().state;
        let ours = listing.head().is_some_and(|head| head.id == state.id);
        for item in listing.items.iter().filter(|_| ours) {
            let unused = match *item {
                Item::Pin(pin) => pin.epoch <= state.epoch && Some(pin) != state.pin,
                Item::Swap(pin) => pin.epoch <= state.epoch,
                _ => false,
            };
            if unused {
                let _ = self.core.store().run(Op::Unlink(Name::item(self.file.key, *item))).await;
            }
        }
    }

    /// Drops a file that cannot be merged, if it has neither a name nor a handle left. This frees its
    /// space on a full backing.
    pub(super) async fn drop_if_removed(&self) -> bool {
        let mut proposal = self.propose();
        if !self.stat_main(&proposal.state).await.is_ok_and(|stat| stat.links <= 1) {
            return false;
        }
        // This cut only looks, so it must fence nobody.
        proposal.state.unconfirmed.clear();
        let inputs = self.cut(&mut proposal, Terms::default()).await;
        inputs.iter().all(|input| input.described.standing != Standing::Open)
            && matches!(self.remove(true).await, Err(Halt::Deposed))
    }
}
