//! One round: gathers an epoch, and then decides and finishes it while the next is gathered.

use futures::future::join;

use super::desk::Progress;
use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::Result;
use crate::format::frame::Work;

/// Epochs in one round, after which other files and other kinds of request get their turn.
const MAX_PIPELINED: u32 = 16;

impl Owner {
    pub(super) async fn round(&self) -> Result<(), Halt> {
        if !self.is_finished() {
            match self.finish().await {
                Err(Halt::Failed(error)) if !error.is_damage() && self.can_truncate_instead() => {}
                finished => {
                    finished?;
                    self.announce(Progress::default(), true).await;
                    // The requests that were waiting for only this are answered.
                    return Ok(());
                }
            }
        }
        if let Some(editing) = self.next_edit() {
            return self.edit(editing).await;
        }
        let mut proposal = self.propose();
        self.inspect(&mut proposal).await?;
        if self.core.leaving.get() && self.waiters.borrow().is_empty() {
            return self.rest(proposal).await;
        }
        let mut proposal = self.gather(proposal).await?;
        if matches!(proposal.work, Work::None) {
            if !proposal.attended {
                return self.rest(proposal).await;
            }
            if !self.is_worth_deciding(&proposal) {
                return self.confirm(proposal.progress).await;
            }
        }
        for count in 1.. {
            let (progress, partial) = (proposal.progress, proposal.partial);
            self.deserted.set(!proposal.attended);
            self.decide(proposal).await?;
            let next = async {
                self.admit();
                let busy = partial
                    && count < MAX_PIPELINED
                    && self.next_edit().is_none()
                    && self.yielding_to().is_none();
                if busy {
                    self.gather(self.propose_after_finish(progress)).await.ok()
                } else {
                    None
                }
            };
            let (finished, next) = join(self.conclude(progress), next).await;
            let Some(next) = next else { return finished };
            if finished.is_err() || !self.still_fits(&next).await {
                self.withdraw(&next.shares);
                return finished;
            }
            proposal = next;
        }
        Ok(())
    }

    /// Finishes the epoch just decided, and answers those who waited for it.
    pub(super) async fn conclude(&self, progress: Progress) -> Result<(), Halt> {
        self.finish().await?;
        self.announce(progress, true).await;
        Ok(())
    }

    /// Whether an epoch that was staged early can follow the head as it now is.
    async fn still_fits(&self, next: &Proposal) -> bool {
        let state = &self.frame().state;
        let follows = next.state.epoch == state.epoch.next() && next.work.appended().is_some();
        follows && self.stat_main(state).await.is_ok_and(|stat| stat.size == state.len)
    }

    /// Answers without an epoch. Only the backing can say that this rank has missed none.
    pub(super) async fn confirm(&self, progress: Progress) -> Result<(), Halt> {
        let listing = self.core.store().listing(self.file.key).await?;
        if listing.head() != Some(self.head.get()) {
            return Err(Halt::Deposed);
        }
        self.sweep(&listing).await;
        self.announce(progress, false).await;
        Ok(())
    }
}
