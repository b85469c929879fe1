//! Truncations and positional writes, as epochs of their own.

use std::rc::Rc;

use super::desk::Job;
use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::Result;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Moment, Work};
use crate::format::index::Entry;
use crate::protocol::Edit;
use crate::protocol::editing::Editing;
use crate::protocol::message::Terms;
use crate::protocol::plan::Input;

/// Half of a stage log's reserve.
const MAX_CARRIED: u64 = 128 << 10;

impl Owner {
    pub(super) fn next_edit(&self) -> Option<Rc<Editing>> {
        self.waiters.borrow().iter().find_map(|waiter| match &waiter.errand.job {
            Job::Edit(editing) if waiter.errand.file == self.file => Some(editing.clone()),
            _ => None,
        })
    }

    /// Whether a waiting truncation makes the head's unfinished append pointless. On a full backing
    /// that is the only way forward.
    pub(super) fn can_truncate_instead(&self) -> bool {
        match (self.next_edit(), self.frame().work.appended()) {
            (Some(editing), Some(blocks)) if let Edit::Truncate(len) = editing.edit => {
                self.durable.get()
                    && !editing.is_in(&self.frame().state)
                    && blocks.first().is_some_and(|block| len <= block.offset)
            }
            _ => false,
        }
    }

    pub(super) async fn edit(&self, editing: Rc<Editing>) -> Result<(), Halt> {
        let (mut proposal, edit) = (self.propose(), editing.edit.clone());
        if editing.is_in(&proposal.state) {
            editing.decided();
            return self.confirm(proposal.progress).await;
        }
        if let Err(error) = editing.start_over(&proposal.state, self.core.me) {
            self.core.report(&error);
            self.refuse(&editing, Err(error));
            return Ok(());
        }
        self.inspect(&mut proposal).await?;
        if let Edit::Land(landing) = edit {
            return self.land(&editing, landing, proposal).await;
        }
        if proposal.state.pin.is_none() {
            // The edit was refused, since its anchor cannot pin the file.
            return Ok(());
        }
        self.carry_index(&mut proposal).await?;
        let drops_pending = matches!(edit, Edit::Truncate(len) if len <= proposal.state.len);
        let terms = Terms {
            limit: (!drops_pending).then_some((0, 0)),
            seal_held: drops_pending,
            hurry: false,
        };
        let inputs = self.cut(&mut proposal, terms).await;
        // Records that the cut neither merges nor drops are still due to those who wait.
        let progress = if drops_pending { proposal.progress } else { Default::default() };
        if_planted!(TruncateUnderWriter, proposal.state.unconfirmed.clear());
        let unsafe_in_place = !proposal.state.unconfirmed.is_empty();
        let (core, state) = (&self.core, &mut proposal.state);
        if unsafe_in_place
            && !proposal.progress.removed
            && !matches!(edit, Edit::Overwritten { .. })
            && let Err(error) = self.update_path(&editing, state).await
        {
            self.refuse(&editing, Err(error));
            return Ok(());
        }
        let mut staged = None;
        match edit {
            Edit::Extend(len) if len <= state.len => {}
            Edit::Truncate(len) | Edit::Extend(len) => {
                (state.len, state.indexed) = (len, state.indexed && len > 0);
                proposal.work =
                    if unsafe_in_place { self.prepare_move(state).await? } else { Work::Truncate };
                if drops_pending {
                    proposal.entries.push(Entry::Truncate { len });
                    self.void_absent(&mut proposal, &inputs);
                }
            }
            Edit::Overwrite { .. } if unsafe_in_place => {
                proposal.work = self.prepare_move(state).await?;
                self.decide(proposal).await?;
                return self.conclude(progress).await;
            }
            Edit::Overwrite { offset, bytes } => {
                let (hold, len) =
                    (core.hold(self.file, state.epoch, state.epoch), bytes.len() as u64);
                let block = core
                    .stage_bytes(&hold, offset, bytes)
                    .await
                    .inspect_err(|_| core.discard(&hold))?;
                state.len = state.len.max(offset + len);
                proposal.work = Work::Overwrite(block);
                proposal.entries.push(Entry::Overwrite { offset, len });
                staged = Some(hold);
            }
            Edit::Land(_) => unreachable!("it has an epoch of its own kind"),
            Edit::Overwritten { offset, len } => {
                proposal.entries.push(Entry::Overwrite { offset, len })
            }
        }
        proposal.state.remember(editing.id);
        proposal.editing = Some(editing.clone());
        self.deserted.set(!proposal.attended);
        self.decide(proposal).await?;
        drop(staged);
        self.conclude(progress).await
    }

    /// Takes over the index entries of an unfinished append that a truncation overtakes. They keep
    /// their place, since the append's writer may yet write them. Too many for the reserve leave a gap.
    async fn carry_index(&self, proposal: &mut Proposal) -> Result<()> {
        let blocks: Vec<_> = self.frame().entries().collect();
        let len: u64 = blocks.iter().map(|block| u64::from(block.len)).sum();
        if blocks.is_empty() || self.head.get().is_finished() || len > MAX_CARRIED {
            return Ok(());
        }
        let mut carried = Vec::new();
        for block in &blocks {
            match self.core.staged(block).await {
                // See `write_index`.
                Err(error) if error.is_damage() => return Ok(()),
                bytes => carried.extend_from_slice(&bytes?),
            }
        }
        let mut rest = &carried[..];
        while !rest.is_empty() {
            proposal.entries.push(Entry::decode(rest)?);
            rest = &rest[Entry::encoded_len(rest)?..];
        }
        proposal.state.index_len = blocks[0].offset;
        Ok(())
    }

    /// Leaves word for the members that missed a truncation, on their own clocks where possible.
    fn void_absent(&self, proposal: &mut Proposal, inputs: &[Input]) {
        if_planted!(ForgetTruncation, return);
        let at = proposal.progress.complete_to;
        let mut answered = inputs.iter().peekable();
        for member in &mut proposal.state.members {
            if answered.next_if(|input| input.described.stream == member.stream).is_none() {
                member.voided = Some(match self.core.offset(member.holder) {
                    Some(offset) => Moment { clock: member.holder, stamp: offset.to_theirs(at).1 },
                    None => Moment { clock: self.core.me, stamp: at },
                });
            }
        }
    }
}
