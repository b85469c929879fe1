//! The coordinator: takes the offers of a round, and carries it out when every task has one.

use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use rustix::io::Errno;

use super::offers::{LONGEST_WAIT, OfferId, Offers};
use super::outcomes::{removed, uncertain};
use crate::env::Env;
use crate::error::Kind;
use crate::format::frame::EditId;
use crate::member::Router;
use crate::pointer::Pointer;
use crate::runtime::{Shared, Signal};
use crate::wire::rounds::{Call, Content, Offer, OfferState, Part, Verdict, Want, lost_task};
use crate::wire::{Ask, Job, Purpose, Reply, Request};
use crate::{Error, File, RankId, Result};

/// The blocks of a round, which one frame must list: 4 TiB of full ones.
const MAX_BLOCKS: u64 = 1 << 20;

type Round = [(OfferId, Content)];

pub struct Coordinator {
    router: Rc<Router>,
    offers: Shared<Offers>,
    offered: Signal,
}

impl Coordinator {
    pub fn new(router: Rc<Router>) -> Rc<Self> {
        let coordinator =
            Rc::new(Self { router, offers: Shared::default(), offered: Signal::default() });
        coordinator.router.env.runtime.spawn(coordinator.clone().expire());
        coordinator
    }

    /// Forgets the offers that their ranks no longer repeat.
    async fn expire(self: Rc<Self>) {
        let Env { runtime, settings, .. } = &*self.router.env;
        loop {
            self.offered.until(|| !self.offers.with(|offers| offers.is_empty())).await;
            let before = runtime.now();
            runtime.sleep(LONGEST_WAIT + settings.deadline * 2).await;
            self.offers.with(|offers| offers.expire(before));
        }
    }

    pub fn withdraw(&self, id: OfferId) {
        self.offers.with(|offers| offers.withdraw(id));
    }

    pub async fn take(
        self: &Rc<Self>,
        from: RankId,
        offer: Offer,
        wait: Duration,
        state: OfferState,
    ) -> Result<Verdict> {
        let (Env { runtime, .. }, id) = (&*self.router.env, (from, offer.number));
        while self.offers.with(|offers| offers.get(id).is_none()) {
            // A rank that was suspended sends again what it sent before it was bound.
            if state == OfferState::Bound
                || self.offers.with(|offers| offers.may_have_forgotten(id))
            {
                return Ok(Verdict::Lost);
            }
            if runtime.is_leaving() {
                return Err(Error::new(Errno::SHUTDOWN, "the coordinator is shutting down"));
            }
            if self.offers.with(|offers| offers.is_full()) {
                let busy = Error::new(Errno::BUSY, "the coordinator has too many offers");
                return Ok(Verdict::Again(busy));
            }
            let find_rival = || self.offers.with(|offers| offers.rival(&offer));
            let Some((rival, refusal)) = find_rival() else {
                if let Some(round) = self.offers.with(|offers| offers.add(id, offer, runtime.now()))
                {
                    runtime.spawn(self.clone().conclude(round));
                }
                self.offered.raise();
                break;
            };
            // A task that was killed and started again must not be refused for its own ghost.
            if self.stands(rival, None).await.is_err() {
                self.withdraw(rival);
            } else if find_rival().is_some_and(|(still, _)| still == rival) {
                return Ok(Verdict::Failed(refusal));
            }
        }
        let undecided = self.offers.with(|offers| {
            let entry = offers.get(id)?;
            entry.heard = runtime.now();
            matches!(entry.verdict, Verdict::Pending).then(|| entry.decided.clone())
        });
        if let Some(decided) = undecided {
            runtime.wait_until(runtime.now() + wait.min(LONGEST_WAIT), &decided).await;
        }
        Ok(self.offers.with(|offers| {
            if state == OfferState::Last {
                offers.time_out(id);
            }
            offers.get(id).map_or(Verdict::Lost, |entry| entry.verdict.clone())
        }))
    }

    async fn stands(&self, (rank, offer): OfferId, round: Option<u64>) -> Result<Reply> {
        self.router.env.peers.call(rank, Request::Round(Call::Stands { offer, round })).await
    }

    /// A coordinator that has no task of its own is not needed for the round.
    fn is_dispensable(&self, round: &Round) -> bool {
        round.iter().all(|((rank, _), _)| *rank != self.router.env.me)
    }

    async fn conclude(self: Rc<Self>, round: Vec<(OfferId, Content)>) {
        let (env, dispensable) = (&self.router.env, self.is_dispensable(&round));
        let ranges = match round[0].1 {
            Content::Write { file, .. } => {
                self.write(file, &round).await.map(|rounds| vec![(0, rounds); round.len()])
            }
            Content::Read { pointer, .. } => self.deal(pointer, &round).await,
        };
        for (task, (id, _)) in round.into_iter().enumerate() {
            let verdict = match &ranges {
                Ok(ranges) => Verdict::Done { start: ranges[task].0, end: ranges[task].1 },
                Err(error) if dispensable && error.kind() == Kind::Fault => {
                    env.peers.confess(id.0, 0, error);
                    Verdict::Again(error.clone())
                }
                Err(error) if error.errno() == Errno::AGAIN => Verdict::Again(error.clone()),
                Err(error) => Verdict::Failed(error.clone()),
            };
            self.offers.with(|offers| offers.decide(id, verdict));
        }
    }

    /// Writes as many rounds as every task has a part for, and gives that number.
    async fn write(&self, file: File, round: &Round) -> Result<u64> {
        let part = |((rank, offer), content): &(OfferId, _)| match content {
            Content::Write { lens, blocks, .. } => (
                Part { rank: *rank, offer: *offer, lens: lens.clone(), carried: blocks.is_none() },
                u64::from(blocks.unwrap_or(1)),
            ),
            Content::Read { .. } => unreachable!("a group is for one kind of round"),
        };
        let (mut parts, blocks): (Vec<_>, Vec<_>) = round.iter().map(part).unzip();
        let rounds = parts.iter().map(|part| part.lens.len()).min().unwrap_or(0);
        parts.iter_mut().for_each(|part| part.lens.truncate(rounds));
        if blocks.iter().sum::<u64>() > MAX_BLOCKS {
            return Err(Error::new(Errno::FBIG, "a round may have at most 4 TiB"));
        }
        let (router, job) =
            (&self.router, Job::Round(EditId(self.router.env.runtime.random()), parts));
        let written = router.ask(file, Ask::Barrier(Purpose::Sync)).await?
            && router.route(file, job, None).await?;
        written.then_some(rounds as u64).ok_or_else(removed)
    }

    /// Gives each task's range.
    async fn deal(&self, pointer: Pointer, round: &Round) -> Result<Vec<(u64, u64)>> {
        let Env { disk, runtime, .. } = &*self.router.env;
        // Until the offers are bound, another coordinator can do what a sick one cannot.
        if self.is_dispensable(round) {
            pointer.era(disk).await?;
        }
        let id = Some(runtime.random());
        let promises = join_all(round.iter().map(|(offer, _)| self.stands(*offer, id))).await;
        for (task, promised) in promises.into_iter().enumerate() {
            promised.map_err(|cause| lost_task(task, &cause))?;
        }
        let wishes = round.iter().map(|(_, content)| match *content {
            Content::Read { want, len, .. } => (want, len),
            Content::Write { .. } => unreachable!("a group is for one kind of round"),
        });
        let len = wishes.clone().map(|(_, len)| len).max().unwrap_or(0);
        let Some(wants) = wishes.map(|(want, _)| want).collect::<Option<Vec<Want>>>() else {
            return Ok(vec![(0, len); round.len()]);
        };
        let total = wants.iter().fold(0, |total: u64, want| total.saturating_add(want.bytes));
        let end = async |start: u64, era| {
            if wants.iter().any(|want| want.era != era) {
                let message = "the file was truncated or removed while the round waited";
                return Err(Error::new(Errno::STALE, message));
            }
            Ok(start.saturating_add(total).min(len).max(start))
        };
        let moved = async { pointer.claim(disk, end).await?.confirm(disk).await };
        let range = moved.await.map_err(|error| match (error.kind(), error.errno()) {
            (Kind::Other, Errno::STALE) => error,
            _ => uncertain(format!("the pointer may have passed the round's shares: {error}")),
        })?;
        let mut next = range.start;
        let share = |want: &Want| {
            let start = next;
            next = start.saturating_add(want.bytes).min(range.end);
            (start, next)
        };
        Ok(wants.iter().map(share).collect())
    }
}
