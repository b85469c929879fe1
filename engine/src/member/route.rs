//! Gets a request to a file's owner, and makes this rank the owner when there is none to be had.
//!
//! In a crowd, a request for a merge is a *petition*, which climbs the tree that notices come down. A relay
//! makes one request for all that have reached it since its last. A petition only saves messages: a member
//! that has any doubt of its outcome asks the owner itself.

use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use rustix::io::Errno;

use super::barrier;
use super::table::{Member, Members};
use crate::env::Env;
use crate::owner::{Owners, Query};
use crate::peers::{Wait, unexpected};
use crate::runtime::{Batches, FAULT_RETRIES, backoff};
use crate::store::{Anchor, Known};
use crate::wire::{Answer, Ask, Job, Purpose, Reply, Request};
use crate::{Epoch, Error, File, RankId, Result};

/// Lost races and wrong guesses at the owner, after which a request fails.
const MAX_ATTEMPTS: u32 = 100;
/// How often the rank that the head names may refuse before the file is taken from it.
const MAX_REFUSALS: u32 = 6;
const LARGEST_CROWD: u64 = 1 << 16;
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Router {
    pub env: Rc<Env>,
    pub members: Members,
    owners: Rc<Owners>,
    petitions: Batches<(File, Ask), Option<Epoch>>,
}

impl Router {
    pub fn new(env: Rc<Env>, owners: Rc<Owners>) -> Rc<Self> {
        let members = Members::new(env.clone(), owners.clone());
        Rc::new(Self { env, members, owners, petitions: Batches::new() })
    }

    /// Gives false if the file's state is gone, or has no place for the request. Boxed, so that the idle
    /// task of each of many files does not carry room for it.
    pub fn ask(&self, file: File, ask: Ask) -> LocalBoxFuture<'_, Result<bool>> {
        match ask.wants_all() {
            true => Box::pin(barrier::merge_all(self, file, ask)),
            false => Box::pin(self.request(file, ask)),
        }
    }

    pub(super) async fn request(&self, file: File, ask: Ask) -> Result<bool> {
        Ok(self.petition(file, ask).await || self.route(file, Job::Ask(ask), None).await?)
    }

    /// `anchor` lets a job take up a file that is at rest with no pin.
    pub async fn route(&self, file: File, job: Job, anchor: Option<&Anchor>) -> Result<bool> {
        for retries in 0..FAULT_RETRIES {
            match self.deliver(file, &job, anchor).await {
                Err(error) if error.may_pass() => self.env.runtime.sleep(backoff(retries)).await,
                outcome => return outcome,
            }
        }
        self.deliver(file, &job, anchor).await
    }

    /// Where an owner has an error, this rank tries for itself.
    async fn deliver(&self, file: File, job: &Job, anchor: Option<&Anchor>) -> Result<bool> {
        let Env { me, runtime, peers, disk, settings, .. } = &*self.env;
        let mut guess = self.likely_owner(file);
        let (mut last_head, mut waited_at, mut refusals) = (None, None, 0);
        for attempt in 0..MAX_ATTEMPTS {
            let owner = match guess.take() {
                Some(rank) => Some(rank),
                None => match disk.store().head(file).await? {
                    Known::Yes(head) => {
                        refusals =
                            if last_head.replace(head) == Some(head) { refusals + 1 } else { 0 };
                        head.owner()
                    }
                    Known::No(_proof) => {
                        self.members.take_gone(file, false);
                        return Ok(false);
                    }
                },
            };
            let remote = owner.filter(|rank| rank != me && refusals < MAX_REFUSALS);
            let vacant = remote.is_none() && owner != Some(*me);
            if vacant
                && std::mem::replace(&mut waited_at, last_head) != last_head
                && self.stand_back(file).await
            {
                continue;
            }
            let reply = match remote {
                Some(rank) => Some(peers.call(rank, Request::Job(file, job.clone())).await),
                None => None,
            };
            let started = runtime.now();
            let answer = match reply {
                Some(Ok(Reply::Answer(answer))) => answer,
                unanswered => {
                    let because = unanswered
                        .map(|reply| reply.map_or_else(|error| error, |it| unexpected(&it)));
                    let (job, anchor) = (job.clone(), anchor.cloned());
                    let query = Query { from: *me, file, job, anchor, over: owner, because };
                    self.owners.submit(query).await?
                }
            };
            match answer {
                Answer::Done(notice) => {
                    self.members.take_notice(&notice);
                    return Ok(true);
                }
                Answer::Gone => return Ok(false),
                Answer::Refused(error) => return Err(error),
                Answer::Withheld(rank, hindrance) => {
                    return Err(barrier::withheld(rank, hindrance));
                }
                Answer::NotOwner => {}
            }
            // Rivals that cannot hear each other must each be left time for a whole epoch.
            // A wait for a silent rank is no measure of that, since it is not made twice.
            let spent = runtime.now().since(started);
            let spent = spent.checked_sub(settings.deadline).unwrap_or(spent);
            let epoch = if attempt > 2 { spent * 4 } else { Duration::ZERO };
            let pause = Duration::from_millis((1 << attempt.min(9)) - 1) + epoch;
            runtime.jitter(pause.min(MAX_PAUSE)).await;
        }
        Err(Error::new(Errno::BUSY, "other ranks keep taking the file over"))
    }

    /// Keeps a crowd from taking a file over all at once, each with a cut of all the rest. Short waits
    /// are exponentially rare, so that the first to end has few rivals in a crowd of any size.
    async fn stand_back(&self, file: File) -> bool {
        let crowded = self.members.of(file).any(|member| member.state.get().crowded);
        if crowded {
            let lot = 1 + self.env.runtime.random() % LARGEST_CROWD;
            let share = (lot as f64).log(LARGEST_CROWD as f64);
            self.env.runtime.sleep(self.env.settings.deadline.mul_f64(share / 4.0)).await;
        }
        crowded
    }

    pub fn likely_owner(&self, file: File) -> Option<RankId> {
        let heard_of = || self.members.of(file).find_map(|member| member.state.get().owner);
        self.owners.is_serving(file.key).then_some(self.env.me).or_else(heard_of)
    }

    fn joined(&self, file: File) -> Option<Rc<Member>> {
        self.members.of(file).find(|member| member.epoch().is_some())
    }

    /// Says whether a relay had the request met, just as if this rank had asked the owner.
    async fn petition(&self, file: File, ask: Ask) -> bool {
        let Some(member) = self.joined(file).filter(|_| !self.owners.is_serving(file.key)) else {
            return false;
        };
        let (Some(relay), cuts) = member.state.with(|state| (state.relay, state.cuts)) else {
            return false;
        };
        match ask {
            Ask::Merge { .. } | Ask::Barrier(Purpose::Sync | Purpose::Read) => {}
            // A file with many members is merged every interval as it is.
            Ask::Watch => return true,
            _ => return false,
        }
        let petition = self.env.peers.call_with(relay, Request::Petition(file, ask), Wait::Brief);
        let met = match petition.await {
            // With no cut, the owner has given this rank up, and must hear from it.
            Ok(Reply::Granted(Some(epoch))) if member.state.get().cuts > cuts => {
                self.hears_of(&member, epoch).await
            }
            _ => false,
        };
        if !met {
            self.members.set_relay(file, None);
        }
        met
    }

    /// Waits a little for a notice, which the answer to a petition may have overtaken.
    async fn hears_of(&self, member: &Member, epoch: Epoch) -> bool {
        let Env { runtime, journal, settings, .. } = &*self.env;
        let due = runtime.now() + settings.deadline / 2;
        while member.epoch().is_some_and(|known| known < epoch)
            && journal.backlog(member.info.id).is_some()
            && runtime.wait_until(due, &member.changed).await
        {}
        member.epoch() >= Some(epoch)
    }

    /// A petition is answered only by a request that was made after it came.
    pub async fn grant(self: &Rc<Self>, file: File, ask: Ask) -> Option<Epoch> {
        let router = self.clone();
        let forward = async move || {
            let member = router.joined(file)?;
            let met = Box::pin(router.request(file, ask)).await == Ok(true);
            member.epoch().filter(|_| met)
        };
        self.petitions.join(&self.env.runtime, (file, ask), forward).await
    }
}
