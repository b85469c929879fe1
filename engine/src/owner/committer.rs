//! The second half of an epoch: decides it, makes that durable, and sees it written. Only this swaps the head.

use std::rc::Rc;

use rustix::io::Errno;

use super::main_file::MainFile;
use super::phases::{Decided, Durable, Halt, Staged, Tip, Written};
use super::requests::{Query, Requests};
use super::saving::{Saved, save_undone};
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
use crate::{Date, Error, RankId, Result};

/// How far the head's epoch has come.
enum Reached {
    Decided(Decided),
    Durable(Durable),
    Written,
}

pub struct Committer {
    env: Rc<Env>,
    /// They are answered as epochs finish.
    pub requests: Requests,
    pub tip: Tip,
    reached: Reached,
    /// Keeps the head's frame, and is the leave to do its work. None unless this task decided it.
    pub reserved: Option<Reserved>,
    /// Why the file is being taken from its last owner, until it has been.
    takeover: Option<Error>,
    /// Where bytes from outside go. Each epoch may meet some, so they share a file in `lost+found`.
    outside: Option<Saved>,
    /// The `mtime` that the head's epoch has yet to give the file.
    date: Option<Date>,
    /// There may be pins in the state directory that no frame refers to.
    pub untidy: bool,
}

impl Committer {
    pub fn new(env: Rc<Env>, requests: Requests, (tip, takeover): (Tip, Option<Error>)) -> Self {
        let unconfirmed =
            if tip.head.is_finished() { Vec::new() } else { tip.frame.writers.clone() };
        let decided = Reached::Decided(Decided { calls: Vec::new(), unconfirmed });
        let reached = if tip.head.phase == Phase::Resting { Reached::Written } else { decided };
        let (reserved, outside, date) = Default::default();
        Self { env, requests, tip, reached, reserved, takeover, outside, date, untidy: true }
    }

    pub fn is_durable(&self) -> bool {
        !matches!(self.reached, Reached::Decided(_))
    }

    pub fn is_finished(&self) -> bool {
        self.is_durable() && self.tip.head.is_finished()
    }

    pub fn admit(&mut self) {
        let finished = self.is_finished();
        self.requests.admit(finished.then_some(&self.tip));
    }

    pub fn propose(&self) -> Proposed {
        let unconfirmed = match &self.reached {
            Reached::Decided(decided) => &decided.unconfirmed,
            Reached::Durable(durable) => durable.unconfirmed(),
            Reached::Written => &[],
        };
        Proposed::after(&self.tip.frame.state, unconfirmed)
    }

    pub fn is_worth_deciding(&self, proposed: &Proposed) -> bool {
        let Tip { head, frame, .. } = &self.tip;
        proposed.changes(&frame.state)
            || head.owner().is_some_and(|owner| owner != self.env.me)
            || self.requests.want_later_than(head.epoch)
    }

    /// See [`MainFile::prepare_move`].
    pub async fn prepare_move(&mut self, state: &mut State) -> Result<Work> {
        self.untidy = true;
        MainFile::new(&self.env, self.tip.file).prepare_move(state).await
    }

    /// After this the epoch is the head, though not yet durable or finished.
    pub async fn decide(&mut self, staged: Staged) -> Result<(), Halt> {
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
        self.swap(head).await?;

        self.date = staged.proposed.date;
        let State { path, pin, len, .. } = &frame.state;
        if let Some(cause) = self.takeover.take() {
            let path = String::from_utf8_lossy(path);
            let message = format!("took {path:?} over from rank {parent:?}: {cause}");
            env.report.note(Incident::Takeover, message);
        }
        let write = |(rank, ticket)| Some((rank, Request::Write(ticket, (*pin)?, *len)));
        let made = staged.editor.map(|(rank, id)| (rank, Request::Made(self.tip.file, id)));
        let calls: Vec<_> = staged.builders.into_iter().filter_map(write).chain(made).collect();
        let unconfirmed = ranks(calls.iter().map(|(rank, _)| *rank));
        self.reached = Reached::Decided(Decided { calls, unconfirmed });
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
                let zone = if in_reserve { Zone::Reserve } else { zone };
                reserved.allocate(zone, 0, bytes).await.map(|it| fillings.push_mut(it).block)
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
            if let Err(rule) = check(&tip.frame, tip.head.is_finished(), &frame, proposed.truncates)
            {
                let message =
                    format!("a bug in plaitfs: an epoch would break the rule that {rule}");
                debug_assert!(false, "{message}");
                return Err(Error::new(Errno::IO, message));
            }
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
    async fn swap(&mut self, new: Head) -> Result<(), Halt> {
        let Env { disk, runtime, .. } = &*self.env;
        for failures in 0.. {
            match disk.store().swap_head(self.tip.file.key, self.tip.head, new).await {
                Ok(Swap::Won) => break,
                Ok(Swap::Lost) => return Err(Halt::Deposed),
                Err(_) if failures == 0 => {}
                Err(error) => {
                    self.requests.admit(None);
                    self.requests.fail(&error);
                    if runtime.is_leaving() || self.requests.outdate(&self.tip) {
                        return Err(Halt::Deposed);
                    }
                    self.requests.wait_until(runtime.now() + backoff(failures)).await;
                }
            }
        }
        self.tip.head = new;
        Ok(())
    }

    /// Follows the recovery table until the head's work is on stable storage. Says whether it was undone.
    async fn write(&mut self) -> Result<bool, Halt> {
        let (env, mut repeated, mut undone) = (self.env.clone(), false, false);
        loop {
            let durable = match &mut self.reached {
                Reached::Decided(decided) => {
                    self.reached = Reached::Durable(decided.sync(&env, &self.tip).await?);
                    continue;
                }
                Reached::Durable(durable) => durable,
                Reached::Written => return Ok(false),
            };
            let (tip, reserved) = (&self.tip, self.reserved.as_ref().filter(|it| !it.is_fenced()));
            let writers = durable.writers(reserved.is_some());
            match recover(tip.head.phase, writers, &tip.frame.work) {
                Step::Nothing => break,
                Step::Delegate if durable.delegate(&env, tip).await? => break,
                Step::Delegate => {}
                Step::Acknowledge => _ = durable.tell(&env).await,
                Step::Write => {
                    let ticket = reserved.ok_or(Halt::Deposed)?.ticket;
                    self.untidy |= matches!(tip.frame.work, Work::Move { .. });
                    let written = durable.write(&env, tip, ticket, &mut self.outside).await?;
                    if written == Written::Lacking {
                        Box::pin(self.undo()).await?;
                        undone = true;
                        continue;
                    }
                    if written == Written::Aside {
                        // The members must hear of it before they free those records.
                        let notice = self.requests.notices(tip);
                        let legs = tip.audience(env.me, |to| Request::Unwritten(notice(to)));
                        tree::call_all(&env.peers, legs, env.me).await;
                    }
                    break;
                }
                // It was fenced from the frame that it has only just decided.
                _ if std::mem::replace(&mut repeated, true) => return Err(Halt::Deposed),
                step @ (Step::Repeat | Step::Move) => {
                    let (path, ranks) =
                        (String::from_utf8_lossy(&tip.frame.state.path), durable.unconfirmed());
                    let message =
                        format!("finishing an epoch of {path:?} that the ranks {ranks:?} have not");
                    let mut next = self.propose();
                    next.repeat(&self.tip.frame);
                    next.date = self.date;
                    if step == Step::Move {
                        next.work = self.prepare_move(&mut next.state).await?;
                    }
                    self.decide(next.into()).await?;
                    env.report.note(Incident::Rewrite, message);
                }
            }
        }
        self.reached = Reached::Written;
        if let Some(date) = self.date.take() {
            // Failing that, the file keeps the time of the merge.
            let _ = MainFile::new(&env, self.tip.file).set_date(&self.tip.frame.state, date).await;
        }
        Ok(undone)
    }

    /// Decides an epoch that gives the head's records back to their streams. Its writers may yet wake, so
    /// their range stays theirs, in the old inode. This rank decided the head, so nobody has finished it.
    async fn undo(&mut self) -> Result<(), Halt> {
        let (env, mut next) = (self.env.clone(), self.propose());
        self.verify().await?;
        let size = MainFile::new(&env, self.tip.file).stat(&next.state).await?.size;
        next.undo(&self.tip.frame, size);
        next.work = self.prepare_move(&mut next.state).await?;
        save_undone(&env, &self.tip, next.state.len).await?;
        self.decide(next.into()).await
    }

    /// Says whether the head's epoch was undone instead.
    async fn finish(&mut self) -> Result<bool, Halt> {
        let undone = self.write().await?;
        if !self.tip.head.is_finished() {
            // Not synced: if it is lost, the next owner finds the work done.
            self.swap(Head { phase: Phase::Done, ..self.tip.head }).await?;
        }
        if std::mem::take(&mut self.untidy)
            && let Ok(listing) = self.env.disk.store().glance(self.tip.file.key).await
        {
            self.sweep(&listing).await;
        }
        Ok(undone)
    }

    /// Finishes the head's epoch, and answers those who waited for it.
    pub async fn conclude(&mut self, progress: Progress) -> Result<(), Halt> {
        let progress = if self.finish().await? { Progress::default() } else { progress };
        self.requests.announce(&self.tip, progress, true).await;
        Ok(())
    }

    /// Only the backing can say that this rank has missed no epoch.
    pub async fn verify(&self) -> Result<Listing, Halt> {
        let listing = self.env.disk.store().listing(self.tip.file.key).await?;
        (listing.head() == Some(self.tip.head)).then_some(listing).ok_or(Halt::Deposed)
    }

    /// Fails some requests. The cause is not believed if another owner may have moved or removed the file.
    pub async fn refuse(
        &mut self,
        chosen: impl Fn(&Query) -> bool,
        cause: Error,
    ) -> Result<(), Halt> {
        if self.requests.iter().any(&chosen) {
            self.verify().await?;
            self.requests.answer(chosen, Err(cause));
        }
        Ok(())
    }

    /// Answers without an epoch.
    pub async fn confirm(&mut self, progress: Progress) -> Result<(), Halt> {
        self.sweep(&self.verify().await?).await;
        self.requests.announce(&self.tip, progress, false).await;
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
    pub async fn rest(&mut self, mut proposed: Proposed) -> Result<(), Halt> {
        let (progress, at, state) = (proposed.progress, proposed.index_end(), &mut proposed.state);
        let needed = !state.members.is_empty() || !state.unconfirmed.is_empty();
        // A rank that is leaving has made no cut, so others may still have a removed file open.
        let unwanted = progress.removed && (progress.cut > 0 || !needed);
        if unwanted || (!needed && !state.indexed && state.inode == self.tip.file.key.0) {
            return Err(self.remove(false).await);
        }
        state.pin = state.pin.filter(|_| needed);
        if self.tip.head.phase == Phase::Resting && !self.is_worth_deciding(&proposed) {
            return self.confirm(progress).await;
        }
        proposed.index(&Entry::Snapshot(State { index_len: at, ..proposed.state.clone() }));
        self.decide(proposed.into()).await?;
        self.write().await?;
        self.swap(Head { at, phase: Phase::Resting, ..self.tip.head }).await?;
        (self.reached, self.untidy) = (Reached::Decided(Decided::default()), true);
        let reserved = self.reserved.take();
        self.finish().await?;
        reserved.inspect(|reserved| self.env.stage.discard(reserved.ticket));
        self.requests.announce(&self.tip, progress, true).await;
        Ok(())
    }

    /// Removes the file's state, which tells every member that it has ended. That deposes any owner.
    pub async fn remove(&mut self, discard: bool) -> Halt {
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
                let mut legs = tip.audience(env.me, |_| Request::Gone { file, discard });
                legs.retain(|leg| leg.to != env.me);
                tree::tell_all(&env.peers, legs);
                let _ = env.peers.call(env.me, Request::Gone { file, discard }).await;
                // That spares each of them a proof of its own.
                self.requests.answer(|query| query.file == file, Ok(Answer::Gone));
            }
        }
        Halt::Deposed
    }
}

fn ranks(ranks: impl Iterator<Item = RankId>) -> Vec<RankId> {
    ranks.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
