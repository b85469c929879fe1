//! Gets a request to a file's owner, and becomes the owner when there is none to be had.

use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;

use super::Core;
use super::calls::unexpected;
use super::message::{Answer, Ask, File, Reply, Request};
use super::owner::{Errand, Job};
use super::runtime::{FAULT_RETRIES, backoff};
use crate::backing::Anchor;
use crate::store::Known;
use crate::{Error, RankId, Result};

/// Lost races and wrong guesses at the owner, after which a request fails.
const MAX_ATTEMPTS: u32 = 100;
/// How often the rank that the head names may refuse before the file is taken from it.
const MAX_REFUSALS: u32 = 6;
const LARGEST_CROWD: u64 = 1 << 16;
const MAX_PAUSE: Duration = Duration::from_secs(10);

impl Core {
    /// Gives false if the file's state is gone, or has no place for the request.
    pub(super) async fn ask(self: &Rc<Self>, file: File, ask: Ask) -> Result<bool> {
        // Boxed, so that the idle task of each of many files does not carry room for it.
        let asking = async {
            Ok(self.petition(file, ask).await || self.route(file, Job::Ask(ask), None).await?)
        };
        Box::pin(asking).await
    }

    /// `anchor` lets a job take up a file that is at rest with no pin.
    pub(super) async fn route(
        self: &Rc<Self>,
        file: File,
        job: Job,
        anchor: Option<&Anchor>,
    ) -> Result<bool> {
        for retries in 0..FAULT_RETRIES {
            match self.deliver(file, &job, anchor).await {
                Err(error) if error.may_pass() => self.runtime.sleep(backoff(retries)).await,
                outcome => return outcome,
            }
        }
        self.deliver(file, &job, anchor).await
    }

    /// Any error is this rank's own: where an owner has one, this rank tries for itself.
    async fn deliver(
        self: &Rc<Self>,
        file: File,
        job: &Job,
        anchor: Option<&Anchor>,
    ) -> Result<bool> {
        let mut guess = self.likely_owner(file);
        let (mut last_head, mut waited_at, mut refusals) = (None, None, 0);
        for attempt in 0..MAX_ATTEMPTS {
            let owner = match guess.take() {
                Some(rank) => Some(rank),
                None => {
                    let head = match self.store().head(file.key, file.id).await? {
                        Known::Yes(head) => head,
                        Known::No(proof) => {
                            self.found_gone(file, false, proof);
                            return Ok(false);
                        }
                    };
                    refusals = if last_head.replace(head) == Some(head) { refusals + 1 } else { 0 };
                    head.owner()
                }
            };
            let remote = owner.filter(|rank| *rank != self.me && refusals < MAX_REFUSALS);
            let vacant = remote.is_none() && owner != Some(self.me);
            if vacant
                && std::mem::replace(&mut waited_at, last_head) != last_head
                && self.stand_back(file).await
            {
                continue;
            }
            let answer = match remote {
                Some(rank) => self.ask_rank(rank, file, job).await,
                None => Ok(None),
            };
            let started = self.now();
            let answer = match answer {
                Ok(Some(answer)) => answer,
                unanswered => {
                    let errand = Errand {
                        from: self.me,
                        file,
                        job: job.clone(),
                        anchor: anchor.cloned(),
                        over: owner,
                        because: unanswered.err(),
                    };
                    self.submit(errand).await?
                }
            };
            match answer {
                Answer::Done(notice) => {
                    self.take_notice(&notice);
                    return Ok(true);
                }
                Answer::Gone => return Ok(false),
                Answer::NotOwner(next) => guess = next.filter(|_| attempt % 4 != 3),
            }
            // Rivals that cannot hear each other must each be left time for a whole epoch.
            // A wait for a silent rank is no measure of that, since it is not made twice.
            let spent = self.now().since(started);
            let spent = spent.checked_sub(self.settings.deadline).unwrap_or(spent);
            let epoch = if attempt > 2 { spent * 4 } else { Duration::ZERO };
            let pause = Duration::from_millis((1 << attempt.min(9)) - 1) + epoch;
            self.runtime.jitter(pause.min(MAX_PAUSE)).await;
        }
        Err(Error::new(Errno::BUSY, "other ranks keep taking the file over"))
    }

    /// Keeps a crowd from taking a file over all at once, each with a cut of all the rest. Short waits
    /// are exponentially rare, so that the first to end has few rivals in a crowd of any size.
    async fn stand_back(&self, file: File) -> bool {
        let crowded = self.members_of(file.key).iter().any(|member| member.branch.crowded.get());
        if crowded {
            let lot = 1 + self.runtime.random() % LARGEST_CROWD;
            let share = (lot as f64).log(LARGEST_CROWD as f64);
            self.runtime.sleep(self.settings.deadline.mul_f64(share / 4.0)).await;
        }
        crowded
    }

    pub(super) fn likely_owner(&self, file: File) -> Option<RankId> {
        if self.desks.borrow().contains_key(&file.key) {
            return Some(self.me);
        }
        self.members_of(file.key)
            .iter()
            .filter(|member| member.file() == file)
            .find_map(|member| member.owner.get())
    }

    /// Fails if `rank` cannot serve. Gives None if it stands back for an edit, which this rank always
    /// makes itself, so that no late copy of a request can edit the file again.
    async fn ask_rank(
        self: &Rc<Self>,
        rank: RankId,
        file: File,
        job: &Job,
    ) -> Result<Option<Answer>> {
        let ask = if let Job::Ask(ask) = job { *ask } else { Ask::Yield };
        match self.call(rank, Request::Ask(file, ask)).await {
            Ok(Reply::Answer(Answer::NotOwner(Some(next))))
                if next == self.me && ask == Ask::Yield =>
            {
                Ok(None)
            }
            Ok(Reply::Answer(answer)) => Ok(Some(answer)),
            Ok(reply) => Err(unexpected(&reply)),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn serve_ask(
        self: &Rc<Self>,
        from: RankId,
        file: File,
        ask: Ask,
    ) -> Result<Answer> {
        if self.leaving.get() {
            return Ok(Answer::NotOwner(None));
        }
        self.submit(Errand {
            from,
            file,
            job: Job::Ask(ask),
            anchor: None,
            over: None,
            because: None,
        })
        .await
    }
}
