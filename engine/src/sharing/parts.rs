//! The parts of this rank's tasks: staged as they come, and offered to one coordinator after another until
//! their round has been carried out or is sure never to be.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;

use super::offers::{LONGEST_WAIT, group};
use super::outcomes::{cancelled, removed, uncertain};
use super::run::{self, Run};
use crate::command::{Outcome, PartStep};
use crate::env::Env;
use crate::format::Writer;
use crate::format::frame::remembers_all_after;
use crate::member::{Router, tend};
use crate::runtime::{Shared, backoff};
use crate::store::Known;
use crate::wire::rounds::{Call, Carried, Content, Offer, OfferState, Placing, Seat, Verdict};
use crate::wire::{Ask, Reply, Request};
use crate::{Error, File, RankId, Result, Stamp};

/// Parts on one rank at once.
const MAX_PARTS: usize = 4096;
const FIRST_WAIT: Duration = Duration::from_millis(25);
/// Longer timeouts are taken for this.
const MAX_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);
/// How often the outcome of a round is asked for, at least, even if the task's time is up.
const OUTCOME_TRIES: u32 = 8;

pub struct Parts {
    router: Rc<Router>,
    table: Shared<Table>,
}

#[derive(Default)]
struct Table {
    parts: BTreeMap<u64, Shared<Part>>,
    /// By the numbers of the offers that stand.
    offered: BTreeMap<u64, Shared<Part>>,
    /// The rank is stopping, and has dropped what its parts had staged.
    closed: bool,
}

#[derive(Clone, Default)]
struct Part {
    run: Shared<Run>,
    cancelled: bool,
    /// The coordinator and the number of the offer that stands, and what that is bound to.
    offer: Option<(RankId, u64)>,
    bound: Option<Bound>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bound {
    Placed(Placing),
    Promised(u64),
}

impl Parts {
    pub fn new(router: Rc<Router>) -> Self {
        Self { router, table: Shared::default() }
    }

    pub async fn step(&self, id: u64, step: PartStep) -> Result<Outcome> {
        let (env, run) =
            (&*self.router.env, || Ok::<_, Error>(self.part(id)?.with(|it| it.run.clone())));
        let outcome = match step {
            PartStep::Divide(lens) => match run()?.with(|run| run.divide(lens)) {
                Ok(()) => return Ok(Outcome::Done),
                Err(error) => Err(error),
            },
            PartStep::Stage(bytes) => match run::stage(env, &run()?, bytes).await {
                Ok(()) => return Ok(Outcome::Done),
                Err(error) => Err(error),
            },
            PartStep::Write { rest, seat, timeout, key, stream, writer } => {
                let (part, run) = (self.part(id)?, run()?);
                let writer = Writer { task: Some(seat.task), ..writer };
                let writing = async move {
                    let member = self.router.members.get(key, stream).ok_or_else(removed)?;
                    let content =
                        run::finish(env, &run, (rest, writer), (member.file(), seat.tasks)).await?;
                    // The coordinator's barrier would go on without this rank's records, if it missed the cut.
                    tend::sync(&self.router, &member).await?;
                    self.offer(&part, seat, content, timeout).await
                };
                writing.await
            }
            PartStep::Read { seat, timeout, pointer, want, len } => {
                self.offer(&self.part(id)?, seat, Content::Read { pointer, want, len }, timeout)
                    .await
            }
            PartStep::Cancel => {
                self.table.with(|table| table.parts.get(&id).map(|part| self.cancel(part)));
                Ok(Outcome::Done)
            }
        };
        self.table.with(|table| table.parts.remove(&id));
        if !matches!(outcome, Ok(Outcome::Range { .. })) {
            self.router.env.stage.shrink().await;
        }
        outcome
    }

    fn part(&self, id: u64) -> Result<Shared<Part>> {
        self.table.with(|Table { parts, closed, .. }| match parts.len() {
            _ if *closed => Err(Error::new(Errno::SHUTDOWN, "the rank is shutting down")),
            MAX_PARTS.. if !parts.contains_key(&id) => {
                Err(Error::new(Errno::BUSY, format!("{MAX_PARTS} parts are waiting on this rank")))
            }
            _ => Ok(parts.entry(id).or_default().clone()),
        })
    }

    fn cancel(&self, part: &Shared<Part>) {
        part.with(|part| part.cancelled = true);
        if let (Some((coordinator, number)), None) = part.with(|part| (part.offer, part.bound)) {
            self.router.env.peers.tell(coordinator, Request::Round(Call::Leave(number)));
        }
    }

    pub fn close(&self) {
        self.table.with(|table| table.closed = true);
        let parts = self.table.with(|table| std::mem::take(&mut table.parts));
        parts.values().for_each(|part| self.cancel(part));
    }

    /// Fails unless an offer stands. It is bound once: only a repeat of the same request succeeds again.
    fn bind(&self, offer: u64, to: Option<Bound>) -> Result<Shared<Part>> {
        let part = self.table.with(|table| table.offered.get(&offer).cloned());
        let binds = |part: &mut Part| {
            !part.cancelled && to.is_none_or(|to| *part.bound.get_or_insert(to) == to)
        };
        part.filter(|part| part.with(binds))
            .ok_or_else(|| Error::new(Errno::AGAIN, "it has withdrawn its part"))
    }

    /// Fails unless an offer stands. Given a read's `round`, binds it to that.
    pub fn promise(&self, offer: u64, round: Option<u64>) -> Result<()> {
        self.bind(offer, round.map(Bound::Promised)).map(drop)
    }

    /// Binds an offer whose parts are staged, and makes them this rank's shares of the epoch.
    pub fn build(&self, placing: Placing, offsets: &[u64]) -> Result<Reply> {
        self.place(placing)?.with(|run| run.build(&self.router.env, placing, offsets))
    }

    /// Binds an offer whose parts are carried, and gives them.
    pub fn hand_over(&self, placing: Placing) -> Result<Carried> {
        self.place(placing)?.with(|run| run.hand_over(&self.router.env, placing.rounds))
    }

    fn place(&self, placing: Placing) -> Result<Shared<Run>> {
        Ok(self.bind(placing.offer, Some(Bound::Placed(placing)))?.with(|part| part.run.clone()))
    }

    async fn offer(
        &self,
        part: &Shared<Part>,
        seat: Seat,
        content: Content,
        timeout: Duration,
    ) -> Result<Outcome> {
        let Env { runtime, peers, .. } = &*self.router.env;
        let (due, mut offer) =
            (runtime.now() + timeout.min(MAX_TIMEOUT), Offer { number: 0, seat, content });
        for attempt in 0.. {
            let to = self.find_coordinator(&offer.content, attempt == 0).await?;
            offer.number = runtime.serial();
            self.table.with(|table| table.offered.insert(offer.number, part.clone()));
            part.with(|part| (part.offer, part.bound) = (Some((to, offer.number)), None));
            let verdict = self.attend(part, to, &offer, due).await;
            self.table.with(|table| table.offered.remove(&offer.number));
            part.with(|part| part.offer = None);

            let cause = match (verdict, part.with(|part| part.bound)) {
                (Verdict::Done { start, end }, _) => return Ok(Outcome::Range { start, end }),
                (_, Some(Bound::Placed(placing))) if self.has_landed(placing, due).await? => {
                    return Ok(Outcome::Range { start: 0, end: placing.rounds.into() });
                }
                (Verdict::Failed(error), _) => return Err(error),
                (Verdict::Again(cause), _) => cause.to_string(),
                (_, Some(Bound::Promised(_))) => {
                    let doubt = "the pointer may have passed this task's share";
                    return Err(uncertain(format!(
                        "rank {to:?} was lost while it dealt the round; {doubt}"
                    )));
                }
                (Verdict::Pending | Verdict::Lost, _) => {
                    peers.tell(to, Request::Round(Call::Leave(offer.number)));
                    format!("rank {to:?}, where the tasks were to meet, is out of reach")
                }
            };
            if part.with(|part| part.cancelled) {
                break;
            }
            if runtime.now() >= due {
                return Err(Error::new(Errno::TIMEDOUT, format!("the round timed out; {cause}")));
            }
            runtime.jitter((backoff(attempt) - backoff(0)).min(due.since(runtime.now()))).await;
        }
        Err(cancelled())
    }

    /// Keeps an offer before its coordinator. Gives `Lost` if the part should be offered elsewhere, or no more.
    async fn attend(&self, part: &Shared<Part>, to: RankId, offer: &Offer, due: Stamp) -> Verdict {
        let (Env { runtime, peers, settings, .. }, mut wait) = (&*self.router.env, FIRST_WAIT);
        let is_bound = || part.with(|part| part.bound.is_some());
        while is_bound() || !part.with(|part| part.cancelled) {
            let (state, most) = match due.since(runtime.now()) {
                _ if is_bound() => (OfferState::Bound, wait),
                // The round was complete in time, and is about to land.
                Duration::ZERO if wait > FIRST_WAIT => (OfferState::Last, FIRST_WAIT),
                left if left <= wait => (OfferState::Last, left),
                _ => (OfferState::Waiting, wait),
            };
            let call = Call::Offer { offer: offer.clone(), wait: most, state };
            match peers.call(to, Request::Round(call)).await {
                Ok(Reply::Verdict(Verdict::Pending)) => {}
                Ok(Reply::Verdict(verdict)) => return verdict,
                // A stalled coordinator is on the fabric, and its rank may be needed for the round.
                Err(_) if peers.is_sick(to) => break,
                _ => {
                    peers.suspect(to, Some(group(offer).0));
                    break;
                }
            }
            if state == OfferState::Waiting
                && self.find_coordinator(&offer.content, false).await.is_ok_and(|now| now != to)
                && !is_bound()
            {
                break;
            }
            wait = (wait * 2).min(LONGEST_WAIT).min(FIRST_WAIT + settings.deadline);
        }
        Verdict::Lost
    }

    /// With `guess`, the backing is not asked if this rank thinks that it knows.
    async fn find_coordinator(&self, content: &Content, guess: bool) -> Result<RankId> {
        let Env { peers, disk, .. } = &*self.router.env;
        match *content {
            Content::Read { pointer, .. } => {
                let usable = async |rank| {
                    if peers.clock(rank).is_none() {
                        peers.check_card(rank).await;
                    }
                    peers.is_fit(rank)
                };
                pointer.coordinator(disk, usable).await
            }
            Content::Write { file, .. } => match self.router.likely_owner(file).filter(|_| guess) {
                Some(owner) => Ok(owner),
                None => self.find_owner(file).await,
            },
        }
    }

    /// Takes the file over if it has no owner within reach.
    async fn find_owner(&self, file: File) -> Result<RankId> {
        let Env { peers, disk, .. } = &*self.router.env;
        let head = async || disk.store().head(file).await?.found().ok_or_else(removed);
        let first = head().await?;
        if let Some(owner) = first.owner().filter(|owner| peers.is_fit(*owner)) {
            return Ok(owner);
        }
        self.router.ask(file, Ask::Settle(first.epoch.next())).await?;
        Ok(head().await?.rank)
    }

    /// Once the file is past the epoch, its frame says whether the round was in it.
    async fn has_landed(&self, placing: Placing, due: Stamp) -> Result<bool> {
        let Placing { file, epoch, id, previous, .. } = placing;
        let (runtime, store) = (&self.router.env.runtime, self.router.env.disk.store());
        let edits = async || {
            if !self.router.ask(file, Ask::Settle(epoch)).await? {
                return Ok(None);
            }
            let Known::Yes(head) = store.head(file).await? else { return Ok(None) };
            Ok::<_, Error>(Some(store.read_frame(file.key, head).await?.state.edits))
        };
        let mut tries = 0;
        let edits = loop {
            let error = match edits().await {
                Ok(Some(edits)) => break edits,
                Ok(None) => {
                    return Err(uncertain("the file or its state was removed during the round"));
                }
                Err(error) => format!("the round may yet land, but has not so far: {error}"),
            };
            if tries >= OUTCOME_TRIES && runtime.now() >= due || runtime.is_leaving() {
                return Err(uncertain(error));
            }
            runtime.jitter(backoff(tries)).await;
            tries += 1;
        };
        if !edits.contains(&id) && !remembers_all_after(&edits, previous) {
            return Err(uncertain(
                "this rank was away too long to tell whether the round landed; `plait log` shows",
            ));
        }
        Ok(edits.contains(&id))
    }
}
