//! The second half of an epoch: decides it, makes that durable, and sees it written. Only this swaps the head.

use std::rc::Rc;

use rustix::io::Errno;

use super::main_file::MainFile;
use super::phases::{Decided, Durable, Halt, Saved, Staged, Tip};
use super::requests::{Query, Requests};
use crate::env::Env;
use crate::epoch::{Progress, Proposed, Rows, Step, check, recover};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Frame, State, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item, Listing, Phase};
use crate::peers::tree;
use crate::report::Incident;
use crate::runtime::backoff;
use crate::stage::{Filling, Reserved, Zone};
use crate::store::{Op, Swap};
use crate::wire::{Answer, Request};
use crate::{Error, RankId, Result};

/// How far the head's epoch has come.
enum Stage {
    Decided(Decided),
    Durable(Durable),
    Written,
}

pub struct Committer {
    env: Rc<Env>,
    tip: Tip,
    stage: Stage,
    /// Keeps the head's frame, and is the leave to do its work. None unless this task decided it.
    reserved: Option<Reserved>,
    /// Why the file is being taken from its last owner, until it has been.
    takeover: Option<Error>,
    /// Where bytes from outside go. Each epoch may meet some, so they share a file in `lost+found`.
    outside: Option<Saved>,
    /// There may be pins in the state directory that no frame refers to.
    pub untidy: bool,
}

impl Committer {
    pub fn new(env: Rc<Env>, tip: Tip, takeover: Option<Error>) -> Self {
        let stage = match tip.head.phase {
            Phase::Resting => Stage::Written,
            Phase::Done => Stage::Decided(Decided::default()),
            Phase::Writing { .. } => Stage::Decided(Decided {
                calls: Vec::new(),
                unconfirmed: tip.frame.writers.clone(),
            }),
        };
        Self { env, tip, stage, reserved: None, takeover, outside: None, untidy: true }
    }

    pub fn tip(&self) -> &Tip {
        &self.tip
    }

    pub fn reserved(&self) -> Option<&Reserved> {
        self.reserved.as_ref()
    }

    pub fn is_durable(&self) -> bool {
        !matches!(self.stage, Stage::Decided(_))
    }

    pub fn is_finished(&self) -> bool {
        self.is_durable() && self.tip.head.is_finished()
    }

    pub fn propose(&self) -> Proposed {
        let unconfirmed = match &self.stage {
            Stage::Decided(decided) => &decided.unconfirmed,
            Stage::Durable(durable) => durable.unconfirmed(),
            Stage::Written => &[],
        };
        Proposed::after(&self.tip.frame.state, unconfirmed)
    }

    pub fn is_worth_deciding(&self, proposed: &Proposed, requests: &Requests) -> bool {
        let Tip { head, frame, .. } = &self.tip;
        proposed.changes(&frame.state)
            || head.owner().is_some_and(|owner| owner != self.env.me)
            || requests.want_later_than(head.epoch)
    }

    /// See [`MainFile::prepare_move`].
    pub async fn prepare_move(&mut self, state: &mut State) -> Result<Work> {
        self.untidy = true;
        MainFile::new(&self.env, self.tip.file).prepare_move(state).await
    }

    /// After this the epoch is the head, though not yet durable or finished.
    pub async fn decide(&mut self, staged: Staged, requests: &mut Requests) -> Result<(), Halt> {
        let (env, parent) = (self.env.clone(), self.tip.head.rank);
        let own = staged.builders.iter().filter(|(rank, _)| *rank == env.me);
        let deferred: Vec<_> =
            own.flat_map(|(_, ticket)| env.stage.take_deferred(*ticket)).collect();
        let has_blocks = !deferred.is_empty();
        let mut framed = self.stage_frame(&staged, deferred, false).await;
        // The reserve is for frames that lead to free space, not for those that would only fill it.
        if framed.as_ref().is_err_and(Error::is_no_space) && staged.builders.is_empty() {
            framed = self.stage_frame(&staged, Vec::new(), true).await;
        }
        let (head, frame, reserved) = match framed {
            Ok(framed) => framed,
            Err(error) => {
                staged.withdraw(&env);
                return Err(if has_blocks { Halt::Retry(error) } else { Halt::Failed(error) });
            }
        };
        self.swap(head, requests).await?;

        let State { path, pin, len, .. } = &frame.state;
        if let Some(cause) = self.takeover.take() {
            let path = String::from_utf8_lossy(path);
            env.report.note(
                Incident::Takeover,
                format!("took {path:?} over from rank {parent:?}: {cause}"),
            );
        }
        let write =
            |(rank, ticket)| Some((rank, Request::Write { ticket, pin: (*pin)?, len: *len }));
        let made = staged.editor.map(|(rank, id)| (rank, Request::Made(self.tip.file, id)));
        let calls: Vec<_> = staged.builders.into_iter().filter_map(write).chain(made).collect();
        let unconfirmed = ranks(calls.iter().map(|(rank, _)| *rank));
        self.stage = Stage::Decided(Decided { calls, unconfirmed });
        (self.tip.frame, self.reserved) = (frame, Some(reserved));
        env.report.with(|status| status.counters.epochs += 1);
        Ok(())
    }

    /// Syncs a frame to the stage log, with the owner's rows and `fillings`. Gives the head that names it.
    async fn stage_frame(
        &self,
        Staged { proposed, builders, editor }: &Staged,
        mut fillings: Vec<Filling>,
        in_reserve: bool,
    ) -> Result<(Head, Frame, Reserved)> {
        let (Env { me, stage, .. }, tip, epoch) = (&*self.env, &self.tip, proposed.state.epoch);
        let for_frame = stage.reserve(tip.file, epoch, epoch.next());
        let for_rows = stage.reserve(tip.file, epoch, epoch);
        let framed = async {
            let mut allocate = async |reserved: &Reserved, zone, bytes| {
                let filling =
                    stage.allocate(if in_reserve { Zone::Reserve } else { zone }, 0, bytes).await?;
                reserved.keep(&filling.extent);
                Ok::<_, Error>(fillings.push_mut(filling).block)
            };
            let mut entries = Vec::new();
            for rows in &proposed.rows {
                entries.push(match rows {
                    Rows::Inline(bytes) => allocate(&for_rows, Zone::Data, bytes.clone()).await?,
                    Rows::Staged(block) => *block,
                });
            }
            let others = builders.iter().map(|(rank, _)| *rank).chain(editor.map(|(rank, _)| rank));
            let (frame, phase) = proposed.frame(entries, tip.head.rank, ranks(others.chain([*me])));
            check(&tip.frame, tip.head.is_finished(), &frame, proposed.truncates).map_err(
                |rule| {
                    debug_assert!(false, "an epoch breaks the rule that {rule}");
                    Error::new(
                        Errno::IO,
                        format!("a bug in plaitfs: an epoch would break the rule that {rule}"),
                    )
                },
            )?;
            let at = allocate(&for_frame, Zone::Frames, frame.encode().into()).await?.staged_at;
            stage.fill(&fillings).await?;
            Ok((Head { id: tip.file.id, epoch, rank: *me, at, phase }, frame))
        };
        let framed: Result<_> = framed.await;
        if framed.is_err() {
            [&for_frame, &for_rows].into_iter().for_each(|reserved| stage.discard(reserved.ticket));
        }
        framed.map(|(head, frame)| (head, frame, for_frame))
    }

    /// The compare-and-swap. While its outcome is in doubt the same rename is tried again, since it may
    /// yet take effect. Giving up is safe too: reservations outlast this task.
    async fn swap(&mut self, new: Head, requests: &mut Requests) -> Result<(), Halt> {
        let Env { disk, runtime, .. } = &*self.env;
        for failures in 0.. {
            match disk.store().swap_head(self.tip.file.key, self.tip.head, new).await {
                Ok(Swap::Won) => break,
                Ok(Swap::Lost) => return Err(Halt::Deposed),
                Err(_) if failures == 0 => {}
                Err(error) => {
                    requests.admit(None);
                    requests.fail(&error);
                    if runtime.is_leaving() || requests.outdate(&self.tip) {
                        return Err(Halt::Deposed);
                    }
                    runtime
                        .wait_until(runtime.now() + backoff(failures), &requests.mailbox.changed)
                        .await;
                }
            }
        }
        self.tip.head = new;
        Ok(())
    }

    /// Follows the recovery table until the head's work is on stable storage.
    async fn write(&mut self, requests: &mut Requests) -> Result<(), Halt> {
        let (env, mut repeated) = (self.env.clone(), false);
        loop {
            let durable = match &mut self.stage {
                Stage::Decided(decided) => {
                    self.stage = Stage::Durable(decided.sync(&env, &self.tip).await?);
                    continue;
                }
                Stage::Durable(durable) => durable,
                Stage::Written => return Ok(()),
            };
            let (tip, reserved) = (&self.tip, self.reserved.as_ref().filter(|it| !it.is_fenced()));
            let written =
                match recover(tip.head.phase, durable.writers(reserved.is_some()), &tip.frame.work)
                {
                    Step::Nothing => true,
                    Step::Delegate => durable.delegate(&env, tip).await?,
                    Step::Acknowledge => {
                        durable.tell(&env).await;
                        false
                    }
                    Step::Write => {
                        let ticket = reserved.ok_or(Halt::Deposed)?.ticket;
                        self.untidy |= matches!(tip.frame.work, Work::Move { .. });
                        if durable.write(&env, tip, ticket, &mut self.outside).await? {
                            // The members must hear of it before they free those records.
                            let notice = requests.notices(tip);
                            let legs = requests.audience(tip, |to| Request::Unwritten(notice(to)));
                            tree::call_all(&env.peers, legs, env.me).await;
                        }
                        true
                    }
                    Step::Repeat | Step::Move if repeated => return Err(Halt::Deposed),
                    step @ (Step::Repeat | Step::Move) => {
                        let (path, writers) =
                            (String::from_utf8_lossy(&tip.frame.state.path), durable.unconfirmed());
                        let message = format!(
                            "finishing an epoch of {path:?} that the ranks {writers:?} have not"
                        );
                        let mut proposed = self.propose();
                        (proposed.index, proposed.work) =
                            (self.tip.frame.index, self.tip.frame.work.clone());
                        if step == Step::Move {
                            proposed.work = self.prepare_move(&mut proposed.state).await?;
                        }
                        self.decide(proposed.into(), requests).await?;
                        env.report.note(Incident::Rewrite, message);
                        repeated = true;
                        false
                    }
                };
            if written {
                self.stage = Stage::Written;
            }
        }
    }

    async fn finish(&mut self, requests: &mut Requests) -> Result<(), Halt> {
        self.write(requests).await?;
        if !self.tip.head.is_finished() {
            // Not synced: if it is lost, the next owner finds the work done.
            self.swap(Head { phase: Phase::Done, ..self.tip.head }, requests).await?;
        }
        if std::mem::take(&mut self.untidy)
            && let Ok(listing) = self.env.disk.store().glance(self.tip.file.key).await
        {
            self.sweep(&listing).await;
        }
        Ok(())
    }

    /// Finishes the head's epoch, and answers those who waited for it.
    pub async fn conclude(
        &mut self,
        progress: Progress,
        requests: &mut Requests,
    ) -> Result<(), Halt> {
        self.finish(requests).await?;
        requests.announce(&self.tip, progress, true).await;
        Ok(())
    }

    /// Only the backing can say that this rank has missed no epoch.
    pub async fn verify(&self) -> Result<Listing, Halt> {
        let listing = self.env.disk.store().listing(self.tip.file.key).await?;
        (listing.head() == Some(self.tip.head)).then_some(listing).ok_or(Halt::Deposed)
    }

    /// Answers without an epoch.
    pub async fn confirm(&self, progress: Progress, requests: &mut Requests) -> Result<(), Halt> {
        self.sweep(&self.verify().await?).await;
        requests.announce(&self.tip, progress, false).await;
        Ok(())
    }

    /// Unlinks the pins that were made for the head's epoch or an earlier one, and that it does not use.
    async fn sweep(&self, listing: &Listing) {
        let state = &self.tip.frame.state;
        let ours = listing.head().is_some_and(|head| head.id == state.id);
        let is_unused = |item: &&Item| match **item {
            Item::Pin(pin) => pin.epoch <= state.epoch && Some(pin) != state.pin,
            Item::Swap(pin) => pin.epoch <= state.epoch,
            _ => false,
        };
        for item in listing.items.iter().filter(|item| ours && is_unused(item)) {
            let _ = self.env.disk.run(Op::Unlink(Name::item(listing.key, *item))).await;
        }
    }

    /// Gives the file up: its state moves from this rank's stage log to the index, and it loses its pin
    /// unless absent ranks may still need it. State that says nothing any more is removed.
    pub async fn rest(
        &mut self,
        mut proposed: Proposed,
        requests: &mut Requests,
    ) -> Result<(), Halt> {
        let (progress, at, state) = (proposed.progress, proposed.index_end(), &mut proposed.state);
        let needed = !state.members.is_empty() || !state.unconfirmed.is_empty();
        // A rank that is leaving has made no cut, so others may still have a removed file open.
        let unwanted = progress.removed && (progress.cut > 0 || !needed);
        if unwanted || (!needed && !state.indexed && state.inode == self.tip.file.key.0) {
            return Err(self.remove(false, requests).await);
        }
        state.pin = state.pin.filter(|_| needed);
        if self.tip.head.phase == Phase::Resting && !self.is_worth_deciding(&proposed, requests) {
            return self.confirm(progress, requests).await;
        }
        proposed.index(&Entry::Snapshot(State { index_len: at, ..proposed.state.clone() }));
        self.decide(proposed.into(), requests).await?;
        self.write(requests).await?;
        self.swap(Head { at, phase: Phase::Resting, ..self.tip.head }, requests).await?;
        (self.stage, self.untidy) = (Stage::Decided(Decided::default()), true);
        let reserved = self.reserved.take();
        self.finish(requests).await?;
        reserved.inspect(|reserved| self.env.stage.discard(reserved.ticket));
        requests.announce(&self.tip, progress, true).await;
        Ok(())
    }

    /// Removes the file's state, which tells every member that it has ended. That deposes any owner.
    pub async fn remove(&self, discard: bool, requests: &mut Requests) -> Halt {
        let (env, tip, file) = (&self.env, &self.tip, self.tip.file);
        let removed = async {
            // Once the state is gone the file is written directly, so no crash may bring an edit back unfinished.
            if matches!(tip.frame.work, Work::Truncate | Work::Overwrite(_)) {
                tip.sync(env).await?;
            }
            env.disk.store().remove_state(file.key, tip.head, false).await
        };
        match removed.await {
            Err(error) => return Halt::Failed(error),
            Ok(None) => {}
            Ok(Some(_proof)) => {
                let mut legs = requests.audience(tip, |_| Request::Gone { file, discard });
                legs.retain(|leg| leg.to != env.me);
                tree::tell_all(&env.peers, legs);
                let _ = env.peers.call(env.me, Request::Gone { file, discard }).await;
                // That spares each of them a proof of its own.
                requests.answer(|query: &Query| query.file == file, Ok(Answer::Gone));
            }
        }
        Halt::Deposed
    }
}

fn ranks(ranks: impl Iterator<Item = RankId>) -> Vec<RankId> {
    ranks.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
