//! The requests that wait for a file's owner, and the answers and notices that it sends.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::channel::oneshot;

use super::Owner;
use crate::backing::Anchor;
use crate::format::frame::{Frame, Member};
use crate::protocol::Core;
use crate::protocol::editing::Editing;
use crate::protocol::message::{Answer, Ask, CutStream, File, Leg, Notice, Purpose, Request};
use crate::protocol::runtime::Signal;
use crate::{Epoch, Error, FileId, RankId, Result, Stamp};

#[derive(Clone)]
pub enum Job {
    Ask(Ask),
    /// Only ever from this rank.
    Edit(Rc<Editing>),
}

pub struct Errand {
    pub from: RankId,
    pub file: File,
    pub job: Job,
    pub anchor: Option<Anchor>,
    /// The owner that this rank has reason to depose.
    pub over: Option<RankId>,
    /// Why that owner could not serve, unless it stood back.
    pub because: Option<Error>,
}

pub struct Waiter {
    pub errand: Errand,
    /// The number and time of the first cut that was made with this request in mind.
    pub first_cut: Option<(u64, Stamp)>,
    reply: oneshot::Sender<Result<Answer>>,
}

impl Waiter {
    pub fn answer(self, answer: Result<Answer>) {
        let _ = self.reply.send(answer);
    }
}

/// What a cut, and the epoch that came of it, achieved.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub cut: u64,
    /// Every record that reachable ranks took before this time is in the epoch.
    pub complete_to: Stamp,
    pub removed: bool,
}

#[derive(Default)]
pub struct Desk {
    queue: RefCell<Vec<Waiter>>,
    pub(super) changed: Signal,
    /// The latest finished epoch that a notice has told of.
    pub(super) news: Cell<Option<(FileId, Epoch)>>,
}

impl Desk {
    pub fn wake(&self) {
        self.changed.raise();
    }

    pub fn heard_of(&self, id: FileId, epoch: Epoch) {
        if self.news.get().is_none_or(|(known, newest)| known != id || newest < epoch) {
            self.news.set(Some((id, epoch)));
            self.wake();
        }
    }

    pub(super) fn take(&self) -> Vec<Waiter> {
        self.queue.take()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.borrow().is_empty()
    }

    /// Sends requests on to `editor` until it has decided an epoch, or its time is up.
    pub(super) async fn redirect(&self, core: &Core, editor: RankId, until: Stamp) {
        let before = self.news.get();
        loop {
            self.take()
                .into_iter()
                .for_each(|waiter| waiter.answer(Ok(Answer::NotOwner(Some(editor)))));
            if !core.runtime.wait_until(until, &self.changed).await
                || self.news.get() != before
                || core.leaving.get()
            {
                return;
            }
        }
    }
}

impl Core {
    /// Hands a request to this rank's own owner task, starting one if need be.
    pub(in crate::protocol) async fn submit(self: &Rc<Self>, errand: Errand) -> Result<Answer> {
        let (key, (reply, answer)) = (errand.file.key, oneshot::channel());
        let desk = Rc::clone(self.desks.borrow_mut().entry(key).or_insert_with(|| {
            let desk = Rc::<Desk>::default();
            self.spawn(|core| core.keep_desk(key, desk.clone()));
            desk
        }));
        desk.queue.borrow_mut().push(Waiter { errand, first_cut: None, reply });
        desk.wake();
        answer.await.expect("every waiter is answered")
    }
}

impl Owner {
    /// Takes in new requests, and answers those that need no epoch.
    pub(super) fn admit(&self) {
        let core = &self.core;
        self.waiters.borrow_mut().extend(self.desk.take());
        let reads = |waiter: &Waiter| {
            matches!(waiter.errand.job, Job::Ask(Ask::Watch | Ask::Barrier(Purpose::Read)))
        };
        if self.waiters.borrow().iter().any(reads) {
            let was_watched =
                self.watched_until.replace(core.now() + core.settings.linger) > core.now();
            // A lone writer hears of its reader from the notice that follows an epoch.
            if was_watched && self.is_finished() {
                let watches = |waiter: &Waiter| {
                    waiter.errand.file == self.file
                        && matches!(waiter.errand.job, Job::Ask(Ask::Watch))
                };
                let (frame, notices) = (self.frame(), OnceCell::new());
                for waiter in self.extract(watches) {
                    let notice = notices.get_or_init(|| self.notices(&frame))(waiter.errand.from);
                    waiter.answer(Ok(Answer::Done(notice)));
                }
            }
        }
    }

    pub(super) fn extract(&self, chosen: impl Fn(&Waiter) -> bool) -> Vec<Waiter> {
        self.waiters.borrow_mut().extract_if(.., |waiter| chosen(waiter)).collect()
    }

    /// This rank's own edits come before those of others.
    pub(super) fn yielding_to(&self) -> Option<RankId> {
        let waiters = self.waiters.borrow();
        let asker =
            waiters.iter().find(|waiter| matches!(waiter.errand.job, Job::Ask(Ask::Yield)))?;
        (!waiters.iter().any(|waiter| matches!(waiter.errand.job, Job::Edit(..))))
            .then_some(asker.errand.from)
    }

    /// Fails the requests that the failed round was for. Later ones get a round of their own.
    pub(super) fn fail(&self, error: &Error) {
        self.core.report(error);
        for waiter in self.extract(|waiter| !matches!(waiter.errand.job, Job::Ask(Ask::Yield))) {
            waiter.answer(Err(error.clone()));
        }
    }

    /// Answers the request for one edit.
    pub(super) fn refuse(&self, editing: &Editing, answer: Result<Answer>) {
        let its = |waiter: &Waiter| matches!(&waiter.errand.job, Job::Edit(other) if other.id == editing.id);
        self.extract(its).into_iter().for_each(|waiter| waiter.answer(answer.clone()));
    }

    /// The ranks that should hear how an epoch ended.
    pub(super) fn audience(&self, frame: &Frame) -> BTreeSet<RankId> {
        let members = frame.state.members.iter().map(|member| member.holder);
        members.chain(frame.writers.iter().copied()).chain([frame.parent, self.core.me]).collect()
    }

    /// Gives each rank's notice of the frame.
    fn notices(&self, Frame { state, .. }: &Frame) -> impl Fn(RankId) -> Notice {
        let mut held = BTreeMap::<RankId, Vec<CutStream>>::new();
        for &Member { stream, holder, mark, voided, .. } in &state.members {
            held.entry(holder).or_default().push(CutStream { stream, mark, voided });
        }
        move |to| Notice {
            file: self.file,
            epoch: state.epoch,
            owner: self.head.get().owner(),
            len: state.len,
            shared: state.members.len() > 1 || self.watched_until.get() > self.core.now(),
            streams: held.get(&to).cloned().unwrap_or_default(),
        }
    }

    /// Tells the members, before they free them, that the frame's records are in `lost+found`.
    pub(super) async fn announce_unwritten(&self, frame: &Frame) {
        let notice = self.notices(frame);
        let leg = |to| Leg { to, request: Request::Unwritten(notice(to)) };
        self.core.call_all(self.audience(frame).into_iter().map(leg).collect(), self.core.me).await;
    }

    /// Answers the requests that the head's finished epoch satisfies, and, if `news`, tells the members.
    pub(super) async fn announce(&self, progress: Progress, news: bool) {
        let (core, frame) = (&self.core, self.frame());
        let state = &frame.state;
        let satisfied = self.extract(|waiter| {
            let first_cut = waiter.first_cut.filter(|(number, _)| *number <= progress.cut);
            match waiter.errand.job {
                Job::Edit(ref editing) => editing.is_in(state),
                Job::Ask(Ask::Join(_) | Ask::Merge { .. } | Ask::Watch) => first_cut.is_some(),
                Job::Ask(Ask::Barrier(_)) => {
                    first_cut.is_some_and(|(_, at)| at <= progress.complete_to)
                }
                Job::Ask(Ask::Settle(epoch)) => first_cut.is_some() && state.epoch >= epoch,
                Job::Ask(Ask::Yield) => false,
            }
        });
        let watched = satisfied.iter().any(|waiter| {
            matches!(waiter.errand.job, Job::Ask(Ask::Watch | Ask::Barrier(Purpose::Read)))
        });
        let notice = self.notices(&frame);
        if news || watched {
            let leg = |to| Leg { to, request: Request::Notice(notice(to)) };
            let legs = self.audience(&frame).into_iter().map(leg).collect();
            // Once a sync or an edit returns, `stat` on every rank must count its pending bytes afresh.
            let awaited = |waiter: &Waiter| {
                matches!(waiter.errand.job, Job::Edit(..) | Job::Ask(Ask::Barrier(Purpose::Sync)))
            };
            if news && satisfied.iter().any(awaited) {
                core.call_all(legs, core.me).await;
            } else {
                core.tell_all(legs);
            }
        }
        let holders: BTreeMap<_, _> =
            state.members.iter().map(|member| (member.stream, member.holder)).collect();
        for waiter in satisfied {
            let from = waiter.errand.from;
            let answer = match waiter.errand.job {
                Job::Ask(Ask::Join(stream)) => {
                    match holders.get(&stream) {
                        Some(holder) if *holder == from => Answer::Done(notice(from)),
                        // The asker did not answer the cut, and may try again.
                        Some(_) if !progress.removed => Answer::NotOwner(None),
                        None if stream.rank == from => Answer::NotOwner(None),
                        _ => Answer::Gone,
                    }
                }
                _ => Answer::Done(notice(from)),
            };
            waiter.answer(Ok(answer));
        }
    }
}
