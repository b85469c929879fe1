//! The requests that wait for a file's owner, and the answers and notices that it sends.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures::channel::oneshot;

use super::phases::Tip;
use crate::env::Env;
use crate::epoch::Progress;
use crate::format::frame::EditId;
use crate::peers::tree;
use crate::runtime::{Shared, Signal};
use crate::store::Anchor;
use crate::wire::{Answer, Ask, Job, Marked, Notice, Purpose, Request};
use crate::{Epoch, Error, File, FileId, RankId, Result, Stamp, StreamId};

pub struct Query {
    pub from: RankId,
    pub file: File,
    pub job: Job,
    /// The rest is only ever from this rank. An anchor lets a job take up a file that has no pin.
    pub anchor: Option<Anchor>,
    /// The owner that this rank has reason to depose, and why that could not serve.
    pub over: Option<RankId>,
    pub because: Option<Error>,
}

impl Query {
    pub fn asks(&self) -> Option<Ask> {
        if let Job::Ask(ask) = self.job { Some(ask) } else { None }
    }

    fn reads(&self) -> bool {
        matches!(self.asks(), Some(Ask::Watch | Ask::Barrier(Purpose::Read)))
    }

    pub fn edit(&self) -> Option<EditId> {
        if let Job::Edit { id, .. } | Job::Round(id, _) = self.job { Some(id) } else { None }
    }
}

struct Waiter {
    query: Query,
    /// The number and time of the first cut that was made with this request in mind.
    first_cut: Option<(u64, Stamp)>,
    reply: oneshot::Sender<Result<Answer>>,
}

#[derive(Clone, Default)]
pub struct Mailbox {
    queue: Shared<Vec<Waiter>>,
    /// The latest finished epoch that a notice has told of.
    news: Shared<Option<(FileId, Epoch)>>,
    pub changed: Signal,
}

impl Mailbox {
    pub async fn post(&self, query: Query) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        self.queue.with(|queue| queue.push(Waiter { query, first_cut: None, reply }));
        self.changed.raise();
        answer.await.expect("every request is answered")
    }

    pub fn heard_of(&self, id: FileId, epoch: Epoch) {
        if self.news.get().is_none_or(|(known, newest)| known != id || newest < epoch) {
            self.news.with(|news| *news = Some((id, epoch)));
            self.changed.raise();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.with(|queue| queue.is_empty())
    }
}

/// What the waiting requests want of a cut that is made now.
#[derive(Default)]
pub struct Wishes {
    pub cut: u64,
    pub at: Stamp,
    pub joins: Vec<(StreamId, RankId)>,
    pub settle: bool,
    pub edit: bool,
    pub dismiss: bool,
}

pub struct Requests {
    env: Rc<Env>,
    pub mailbox: Mailbox,
    waiters: Vec<Waiter>,
    /// Counts cuts, so that a request is only answered by one that came after it.
    cuts: u64,
    pub last_cut: Stamp,
    watched_until: Stamp,
}

impl Requests {
    /// Starts with what is in the mailbox.
    pub fn new(env: Rc<Env>, mailbox: Mailbox) -> Self {
        let waiters = mailbox.queue.with(std::mem::take);
        mailbox.news.with(Option::take);
        Self { env, mailbox, waiters, cuts: 0, last_cut: Stamp::MIN, watched_until: Stamp::MIN }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Query> {
        self.waiters.iter().map(|waiter| &waiter.query)
    }

    /// Says whether something came before `due`.
    pub async fn wait_until(&self, due: Stamp) -> bool {
        self.env.runtime.wait_until(due, &self.mailbox.changed).await
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn answer(&mut self, chosen: impl Fn(&Query) -> bool, answer: Result<Answer>) {
        for waiter in self.waiters.extract_if(.., |waiter| chosen(&waiter.query)) {
            let _ = waiter.reply.send(answer.clone());
        }
    }

    /// Fails the requests that the failed epoch was for. Later ones get an epoch of their own.
    pub fn fail(&mut self, error: &Error) {
        self.env.report.error(error);
        self.answer(|_| true, Err(error.clone()));
    }

    /// Takes in new requests. Given a `finished` epoch, answers those that need no other.
    pub fn admit(&mut self, finished: Option<&Tip>) {
        self.waiters.extend(self.mailbox.queue.with(std::mem::take));
        if !self.iter().any(Query::reads) {
            return;
        }
        let now = self.env.runtime.now();
        let was_watched =
            std::mem::replace(&mut self.watched_until, now + self.env.settings.linger) > now;
        let watches =
            |tip: &Tip, query: &Query| query.file == tip.file && query.asks() == Some(Ask::Watch);
        // A lone writer hears of its reader from the notice that follows an epoch.
        if let Some(tip) =
            finished.filter(|tip| was_watched && self.iter().any(|it| watches(tip, it)))
        {
            let notice = self.notices(tip);
            for waiter in self.waiters.extract_if(.., |waiter| watches(tip, &waiter.query)) {
                let _ = waiter.reply.send(Ok(Answer::Done(notice(waiter.query.from))));
            }
        }
    }

    /// Whether there is word of a later epoch, or a request for another file with the same key.
    pub fn outdate(&self, &Tip { file, head, .. }: &Tip) -> bool {
        let overtaken =
            self.mailbox.news.get().is_some_and(|(id, epoch)| id == file.id && epoch > head.epoch);
        overtaken || self.iter().any(|query| query.file != file)
    }

    pub fn are_urgent(&self) -> bool {
        self.iter().any(|query| query.asks() != Some(Ask::Merge { urgent: false }))
    }

    pub fn next_edit(&self, file: File) -> Option<&Query> {
        self.iter().find(|query| query.file == file && query.edit().is_some())
    }

    pub fn want_later_than(&self, epoch: Epoch) -> bool {
        self.iter().any(|query| matches!(query.asks(), Some(Ask::Settle(wanted)) if wanted > epoch))
    }

    pub fn begin_cut(&mut self, file: File) -> Wishes {
        (self.cuts, self.last_cut) = (self.cuts + 1, self.env.runtime.now());
        let mut wishes = Wishes { cut: self.cuts, at: self.last_cut, ..Wishes::default() };
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.query.file == file) {
            waiter.first_cut.get_or_insert((wishes.cut, wishes.at));
            match waiter.query.asks() {
                Some(Ask::Join(stream)) => wishes.joins.push((stream, waiter.query.from)),
                Some(Ask::Settle(_)) => wishes.settle = true,
                Some(Ask::Barrier(Purpose::Edit)) => wishes.edit = true,
                Some(Ask::Barrier(Purpose::Dismiss)) => wishes.dismiss = true,
                _ => {}
            }
        }
        wishes
    }

    /// Gives each rank's notice of an epoch.
    pub fn notices(&self, tip: &Tip) -> impl Fn(RankId) -> Notice + use<> {
        let (state, mut held) = (&tip.frame.state, BTreeMap::<RankId, Vec<Marked>>::new());
        for member in &state.members {
            held.entry(member.holder).or_default().push(member.into());
        }
        let shared = state.members.len() > 1 || self.watched_until > self.env.runtime.now();
        let alone = state.members.len() == 1;
        let (file, epoch, owner, len) = (tip.file, state.epoch, tip.head.owner(), state.len);
        let streams = move |to| held.get(&to).cloned().unwrap_or_default();
        move |to| Notice { file, epoch, owner, len, shared, alone, streams: streams(to) }
    }

    /// Answers the requests that a finished epoch satisfies, and, if it is `news`, tells the members.
    pub async fn announce(&mut self, tip: &Tip, progress: Progress, news: bool) {
        let state = &tip.frame.state;
        let is_satisfied = |waiter: &mut Waiter| {
            let first_cut = waiter.first_cut.filter(|(number, _)| *number <= progress.cut);
            match waiter.query.job {
                Job::Edit { id, .. } | Job::Round(id, _) => state.edits.contains(&id),
                Job::Ask(Ask::Join(_) | Ask::Merge { .. } | Ask::Watch) => first_cut.is_some(),
                Job::Ask(Ask::Barrier(_)) => {
                    first_cut.is_some_and(|(_, at)| at <= progress.complete_to)
                }
                Job::Ask(Ask::Settle(epoch)) => first_cut.is_some() && state.epoch >= epoch,
            }
        };
        let satisfied: Vec<_> = self.waiters.extract_if(.., is_satisfied).collect();
        let (notice, queries) =
            (self.notices(tip), || satisfied.iter().map(|waiter| &waiter.query));
        if news || queries().any(Query::reads) {
            let legs = tip.audience(self.env.me, |to| Request::Notice(notice(to)));
            // Once a sync or an edit returns, `stat` on every rank must count its pending bytes afresh.
            if news
                && queries().any(|it| matches!(it.asks(), None | Some(Ask::Barrier(Purpose::Sync))))
            {
                tree::call_all(&self.env.peers, legs, self.env.me).await;
            } else {
                tree::tell_all(&self.env.peers, legs);
            }
        }
        let holders: BTreeMap<_, _> =
            state.members.iter().map(|it| (it.stream, it.holder)).collect();
        for Waiter { query: Query { from, job, .. }, reply, .. } in satisfied {
            let answer = match job {
                Job::Ask(Ask::Join(stream)) => match holders.get(&stream) {
                    Some(holder) if *holder == from => Answer::Done(notice(from)),
                    // The asker did not answer the cut, and may try again.
                    Some(_) if !progress.removed => Answer::NotOwner,
                    None if stream.rank == from => Answer::NotOwner,
                    _ => Answer::Gone,
                },
                Job::Ask(ask)
                    if ask.wants_all()
                        && let Some((rank, why)) = progress.withheld =>
                {
                    Answer::Withheld(rank, why)
                }
                _ => Answer::Done(notice(from)),
            };
            let _ = reply.send(Ok(answer));
        }
    }
}

/// Whoever is left must look for the owner again.
impl Drop for Requests {
    fn drop(&mut self) {
        self.answer(|_| true, Ok(Answer::NotOwner));
    }
}
