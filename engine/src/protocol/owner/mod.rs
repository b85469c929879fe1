//! The owner: the rank that runs a file's epochs for now.
//!
//! Ownership is not a lock. Any rank may load the head and try to rename it; the others send their
//! requests to the last one that did, because that is faster.

mod cut;
mod decide;
mod delegate;
mod desk;
mod edit;
mod finish;
mod gather;
mod land;
mod moving;
mod proposal;
mod restore;
mod round;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use self::desk::Waiter;
pub use self::desk::{Desk, Errand, Job};
use super::Core;
use super::calls::is_silence;
use super::editing::Editing;
use super::holds::Hold;
use super::message::{Answer, Ask, File, Leg, Request, Ticket};
use super::runtime::backoff;
use crate::format::frame::{Frame, State, Work};
use crate::format::listing::Head;
use crate::{Error, FileKey, RankId, Result, Stamp};

/// Damage must be seen this many times, over this many pauses, before a file's state is given up.
const DAMAGE_TRIES: u32 = 5;
const DAMAGE_PAUSE: Duration = Duration::from_millis(300);
/// Failures to stage an epoch that are retried in another way before they are reported.
const QUIET_RETRIES: u32 = 6;
/// The least time between epochs that nobody waits for, over all of a rank's files.
const BACKGROUND_GAP: Duration = Duration::from_millis(4);
/// Of the wait before an epoch is taken from a stalled rank once more.
const MAX_DOUBLINGS: u32 = 8;
/// How long a rank that has yielded sends others on to the editor.
const YIELD_TIME: Duration = Duration::from_millis(500);

/// Why a round ended early.
#[derive(Debug)]
enum Halt {
    /// The head is no longer the one that this rank knew.
    Deposed,
    /// Nothing was decided, and another attempt may fare better.
    Retry(Error),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Owner {
    core: Rc<Core>,
    desk: Rc<Desk>,
    file: File,
    head: Cell<Head>,
    frame: RefCell<Rc<Frame>>,
    /// Whether the head's rename is known to be on stable storage.
    durable: Cell<bool>,
    /// Keeps the head's frame, and is the leave to do its work. None unless this task decided it.
    hold: RefCell<Option<Rc<Hold>>>,
    /// The aggregators that have yet to be told to write.
    shares: RefCell<Vec<(RankId, Ticket)>>,
    /// The frame's writers that may still be writing, or yet start to.
    unconfirmed: RefCell<Vec<RankId>>,
    waiters: RefCell<Vec<Waiter>>,
    /// Counts cuts, so that a waiter is only answered by one that came after it.
    cuts: Cell<u64>,
    last_cut: Cell<Stamp>,
    /// No record that is merged so far is newer than this.
    newest: Cell<Stamp>,
    watched_until: Cell<Stamp>,
    /// Epochs are halved each time that the backing has no room to stage one.
    halvings: Cell<u32>,
    /// After an aggregator has failed, the owner is the next epoch's only one.
    alone: Cell<bool>,
    setbacks: RefCell<delegate::Setbacks>,
    /// Nothing keeps the file active any more: the next round should put it to rest.
    deserted: Cell<bool>,
    /// Why the file is being taken from its last owner, until it has been.
    takeover: Cell<Option<Error>>,
    /// The edit that the head makes, until that is durable.
    editing: Cell<Option<Rc<Editing>>>,
    /// Where bytes from outside go. Each epoch may meet some, so they share a file in `lost+found`.
    outside: Cell<Option<finish::Saved>>,
    /// There may be pins in the state directory that no frame refers to.
    untidy: Cell<bool>,
}

impl Core {
    /// Serves a file's requests until there are none, and this rank is not its owner.
    async fn keep_desk(self: Rc<Self>, key: FileKey, desk: Rc<Desk>) {
        loop {
            let waiters = desk.take();
            if waiters.is_empty() {
                break;
            }
            let (waiters, outcome) = match Box::pin(Owner::load(&self, key, &desk, &waiters)).await
            {
                Ok(Some(owner)) => {
                    let (own, others): (_, Vec<_>) =
                        waiters.into_iter().partition(|waiter| waiter.errand.file == owner.file);
                    others.into_iter().for_each(|waiter| waiter.answer(Ok(Answer::NotOwner(None))));
                    owner.waiters.replace(own);
                    let editor = owner.serve().await;
                    let waiters = owner.waiters.take();
                    drop(owner);
                    (waiters, Ok(editor))
                }
                other => (waiters, other.map(|_| None)),
            };
            waiters
                .into_iter()
                .for_each(|waiter| waiter.answer(outcome.clone().map(Answer::NotOwner)));
            if let Ok(Some(editor)) = outcome {
                desk.redirect(&self, editor, self.now() + YIELD_TIME).await;
            }
        }
        self.desks.borrow_mut().remove(&key);
        self.vacated.raise();
    }

    /// Takes a file as it is, since its state cannot be read. Unmerged records go to `lost+found`.
    async fn give_up_state(&self, key: FileKey, head: Head, cause: &Error) -> Result<()> {
        if self.store().remove_state(key, head, true).await?.is_some() {
            let message = format!(
                "the state of inode {} is damaged ({cause}); its index is in lost+found",
                key.0
            );
            self.report(&Error::damaged(message));
        }
        Ok(())
    }
}

impl Owner {
    /// Gives None if the file has an owner that none of `waiters` has reason to depose.
    async fn load(
        core: &Rc<Core>,
        key: FileKey,
        desk: &Rc<Desk>,
        waiters: &[Waiter],
    ) -> Result<Option<Self>> {
        let (mut last, mut tries) = (None, 0);
        let (head, frame) = loop {
            let Some(head) = core.store().listing(key).await?.head() else { return Ok(None) };
            let entitled = |Waiter { errand, .. }: &Waiter| {
                let free = errand.from == core.me
                    && (head.owner().is_none() || head.owner() == errand.over);
                errand.file.id == head.id && (free || head.owner() == Some(core.me))
            };
            if !waiters.iter().any(entitled) || last.replace(head).is_some_and(|last| last != head)
            {
                return Ok(None);
            }
            tries += 1;
            match core.store().read_frame(key, head).await {
                Ok(frame) => break (head, frame),
                Err(error) if !error.is_damage() => return Err(error),
                Err(error) if tries > DAMAGE_TRIES => {
                    return core.give_up_state(key, head, &error).await.map(|()| None);
                }
                // Most likely the head has moved on, and the frame's extent was used again.
                Err(_) => core.runtime.sleep(DAMAGE_PAUSE * (tries - 1).min(1)).await,
            }
        };
        desk.news.set(None);
        let deposes = |waiter: &&Waiter| waiter.errand.over == head.owner();
        let takeover =
            waiters.iter().filter(deposes).find_map(|waiter| waiter.errand.because.clone());
        // If one rank after another stalls on an epoch, it is the epoch that is slow. Each gets longer.
        if !head.is_finished()
            && core.is_sick(head.rank)
            && takeover.as_ref().is_some_and(is_silence)
        {
            let stalled = |back: &u64| {
                frame.state.unconfirmed.iter().any(|writer| writer.epoch.0 + back == head.epoch.0)
            };
            let in_a_row = (1..=MAX_DOUBLINGS.into()).take_while(stalled).count();
            let due = core.now() + core.settings.deadline * ((1 << in_a_row) - 1);
            while desk.news.get().is_none() && core.runtime.wait_until(due, &desk.changed).await {}
            if in_a_row > 0 && core.store().listing(key).await?.head() != Some(head) {
                return Ok(None);
            }
        }
        // Otherwise each owner in turn would wait a whole deadline for the same dead rank.
        let State { members, unconfirmed, .. } = &frame.state;
        let absent = members.iter().filter(|member| member.missed || member.voided.is_some());
        let silent = unconfirmed.iter().map(|writer| writer.rank);
        absent.map(|member| member.holder).chain(silent).for_each(|rank| core.doubt(rank));
        Ok(Some(Self {
            core: core.clone(),
            desk: desk.clone(),
            file: File { key, id: head.id },
            head: Cell::new(head),
            durable: Cell::new(head.owner().is_none()),
            hold: RefCell::default(),
            shares: RefCell::default(),
            unconfirmed: RefCell::new(if head.is_finished() {
                Vec::new()
            } else {
                frame.writers.clone()
            }),
            frame: RefCell::new(Rc::new(frame)),
            waiters: RefCell::default(),
            cuts: Cell::new(0),
            last_cut: Cell::new(Stamp::MIN),
            newest: Cell::new(core.now()),
            watched_until: Cell::new(Stamp::MIN),
            halvings: Cell::new(0),
            alone: Cell::new(false),
            setbacks: RefCell::default(),
            deserted: Cell::new(false),
            takeover: Cell::new(takeover),
            editing: Cell::new(None),
            outside: Cell::new(None),
            untidy: Cell::new(true),
        }))
    }

    fn frame(&self) -> Rc<Frame> {
        self.frame.borrow().clone()
    }

    fn is_finished(&self) -> bool {
        self.durable.get() && self.head.get().is_finished()
    }

    fn is_owner(&self) -> bool {
        self.head.get().owner() == Some(self.core.me)
    }

    /// Runs rounds while they are wanted. Gives the rank that the file was yielded to, if any.
    async fn serve(&self) -> Option<RankId> {
        let core = &self.core;
        let (mut failures, mut damage) = (0, 0);
        loop {
            self.admit();
            if self.is_outdated() {
                return None;
            }
            if let Some(editor) = self.yielding_to() {
                return Some(editor);
            }
            let idle = self.waiters.borrow().is_empty();
            if idle && !self.is_owner() {
                return None;
            }
            let chores = !self.is_finished() || self.deserted.get() || core.leaving.get();
            if idle && !chores {
                self.desk.changed.wait().await;
                continue;
            }
            if !chores && !self.is_wanted_now() && self.pace().await {
                continue;
            }

            let outcome = {
                let _turn = core.rounds.acquire(1).await;
                // Large futures are boxed: most files' owners are only waiting.
                Box::pin(self.round()).await
            };
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            damage = if matches!(&outcome, Err(Halt::Failed(error)) if error.is_damage()) {
                damage + 1
            } else {
                0
            };
            let outcome = match outcome {
                Err(Halt::Retry(_) | Halt::Failed(_)) if !self.head_is_unchanged().await => {
                    Err(Halt::Deposed)
                }
                outcome => outcome,
            };
            match outcome {
                Ok(()) => {}
                Err(Halt::Deposed) => {
                    Box::pin(self.restore_if_headless()).await;
                    return None;
                }
                Err(Halt::Retry(_)) if failures <= QUIET_RETRIES => {
                    core.runtime.sleep(backoff(failures) / 4).await
                }
                Err(Halt::Failed(error)) if damage > DAMAGE_TRIES => {
                    if let Err(error) =
                        Box::pin(core.give_up_state(self.file.key, self.head.get(), &error)).await
                    {
                        self.fail(&error);
                    }
                    return None;
                }
                Err(_) if damage > 0 => core.runtime.sleep(DAMAGE_PAUSE).await,
                Err(Halt::Failed(error) | Halt::Retry(error)) => {
                    if Box::pin(self.drop_if_removed()).await {
                        return None;
                    }
                    self.fail(&error);
                    if core.leaving.get() {
                        return None;
                    }
                    if self.desk.is_empty() {
                        core.runtime
                            .wait_until(core.now() + backoff(failures), &self.desk.changed)
                            .await;
                    }
                }
            }
        }
    }

    /// Whether there is word of a later epoch, or a request for another file with the same key.
    fn is_outdated(&self) -> bool {
        let overtaken = self
            .desk
            .news
            .get()
            .is_some_and(|(id, epoch)| id == self.file.id && epoch > self.head.get().epoch);
        overtaken || self.waiters.borrow().iter().any(|waiter| waiter.errand.file != self.file)
    }

    /// Errors count as no change.
    async fn head_is_unchanged(&self) -> bool {
        self.core
            .store()
            .listing(self.file.key)
            .await
            .ok()
            .is_none_or(|listing| listing.head() == Some(self.head.get()))
    }

    /// Holds back a round that nobody is waiting for. Says whether something new cut that short.
    async fn pace(&self) -> bool {
        let core = &self.core;
        let slot = core.next_background.get().max(core.now());
        core.next_background.set(slot + BACKGROUND_GAP);
        let due = slot.max(self.last_cut.get() + core.settings.interval / 2);
        while core.runtime.wait_until(due, &self.desk.changed).await {
            self.admit();
            if self.is_wanted_now() || core.leaving.get() {
                return true;
            }
        }
        false
    }

    fn is_wanted_now(&self) -> bool {
        self.waiters
            .borrow()
            .iter()
            .any(|waiter| !matches!(waiter.errand.job, Job::Ask(Ask::Merge { urgent: false })))
    }

    /// Removes the file's state, which tells every member that it has ended.
    async fn remove(&self, discard: bool) -> Result<(), Halt> {
        let core = &self.core;
        let (store, frame, head) = (core.store(), self.frame(), self.head.get());
        // Once the state is gone the file is written directly, so no crash may bring an edit back unfinished.
        if matches!(frame.work, Work::Truncate | Work::Overwrite(_)) {
            self.sync_head().await?;
        }
        if let Some(proof) = store.remove_state(self.file.key, head, false).await? {
            let mut ranks = self.audience(&frame);
            ranks.remove(&core.me);
            let leg = |to| Leg { to, request: Request::Gone { file: self.file, discard } };
            core.tell_all(ranks.into_iter().map(leg).collect());
            core.found_gone(self.file, discard, proof);
            // That spares each of them a proof of its own.
            let asks = |waiter: &Waiter| {
                waiter.errand.file == self.file && matches!(waiter.errand.job, Job::Ask(_))
            };
            self.extract(asks).into_iter().for_each(|waiter| waiter.answer(Ok(Answer::Gone)));
        }
        Err(Halt::Deposed)
    }
}
