//! Offers a part to one host after another, until its round has landed or is sure never to.

use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;

use super::part::{Bond, Part, cancelled};
use super::{Call, Content, Offer, Placing, Seat, Stance, Verdict, removed, uncertain};
use crate::protocol::message::{Ask, File, Reply, Request};
use crate::protocol::runtime::backoff;
use crate::protocol::{Core, Outcome};
use crate::store::Known;
use crate::{Error, RankId, Result, Stamp};

/// Between waits a rank checks that it has the right host, soon at first.
const FIRST_WAIT: Duration = Duration::from_millis(25);
pub const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Longer timeouts are taken for this.
const MAX_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);
/// How often the outcome of a round is asked for, at least, even if the task's time is up.
const OUTCOME_TRIES: u32 = 8;

impl Core {
    pub(super) async fn contribute(
        self: &Rc<Self>,
        part: &Rc<Part>,
        seat: Seat,
        content: Content,
        timeout: Duration,
    ) -> Result<Outcome> {
        let due = self.now() + timeout.min(MAX_TIMEOUT);
        let mut offer = Offer { number: 0, seat, content };
        for attempt in 0.. {
            let host = self.find_host(&offer.content, attempt == 0).await?;
            offer.number = self.runtime.serial();
            self.parts.offered.borrow_mut().insert(offer.number, part.clone());
            part.offer.set(Some((host, offer.number)));
            part.bond.set(None);
            let verdict = self.attend(part, host, &offer, due).await;
            self.parts.offered.borrow_mut().remove(&offer.number);
            part.offer.set(None);

            let cause = match (verdict, part.bond.get()) {
                (Verdict::Done { start, end }, _) => return Ok(Outcome::Range { start, end }),
                (_, Some(Bond::Placed(placing))) if self.has_landed(placing, due).await? => {
                    return Ok(Outcome::Range { start: 0, end: 0 });
                }
                (Verdict::Failed(error), _) => return Err(error),
                (Verdict::Again(cause), _) => cause.to_string(),
                (_, Some(Bond::Promised(_))) => {
                    return Err(uncertain(format!(
                        "rank {host:?} was lost while it dealt the round; the pointer may have passed this task's share"
                    )));
                }
                (Verdict::Pending | Verdict::Lost, _) => {
                    self.tell(host, Request::Round(Call::Leave(offer.number)));
                    format!("rank {host:?}, where the tasks were to meet, is out of reach")
                }
            };
            if part.cancelled.get() {
                break;
            }
            if self.now() >= due {
                return Err(Error::new(Errno::TIMEDOUT, format!("the round timed out; {cause}")));
            }
            self.runtime.jitter((backoff(attempt) - backoff(0)).min(due.since(self.now()))).await;
        }
        Err(cancelled())
    }

    /// Keeps an offer before its host. Gives `Lost` if the part should be offered elsewhere, or no more.
    async fn attend(
        self: &Rc<Self>,
        part: &Part,
        host: RankId,
        offer: &Offer,
        due: Stamp,
    ) -> Verdict {
        let mut wait = FIRST_WAIT;
        while part.bond.get().is_some() || !part.cancelled.get() {
            let left = due.since(self.now());
            let (stance, most) = match part.bond.get() {
                Some(_) => (Stance::Bound, wait),
                // The round was complete in time, and is about to land.
                None if left.is_zero() && wait > FIRST_WAIT => (Stance::Last, FIRST_WAIT),
                None if left <= wait => (Stance::Last, left),
                None => (Stance::Waiting, wait),
            };
            let call = Call::Offer { offer: offer.clone(), wait: most, stance };
            match self.call(host, Request::Round(call)).await {
                Ok(Reply::Verdict(Verdict::Pending)) => {}
                Ok(Reply::Verdict(verdict)) => return verdict,
                // A stalled host is on the fabric, and its rank may be needed for the round.
                Err(_) if self.is_sick(host) => break,
                _ => {
                    self.suspect(host, Some(offer.venue().0));
                    break;
                }
            }
            if stance == Stance::Waiting
                && self.find_host(&offer.content, false).await.is_ok_and(|now| now != host)
                && part.bond.get().is_none()
            {
                break;
            }
            wait = (wait * 2).min(LONGEST_WAIT).min(FIRST_WAIT + self.settings.deadline);
        }
        Verdict::Lost
    }

    /// With `guess`, the backing is not asked if this rank thinks that it knows.
    async fn find_host(self: &Rc<Self>, content: &Content, guess: bool) -> Result<RankId> {
        match content {
            Content::Read { pointer, .. } => {
                let usable = async |rank| {
                    if self.offset(rank).is_none() {
                        self.check_card(rank).await;
                    }
                    self.is_fit(rank)
                };
                pointer.host(&**self, usable).await
            }
            Content::Write(file, _) => match self.likely_owner(*file).filter(|_| guess) {
                Some(owner) => Ok(owner),
                None => self.find_owner(*file).await,
            },
        }
    }

    /// Takes the file over if it has no owner within reach.
    async fn find_owner(self: &Rc<Self>, file: File) -> Result<RankId> {
        let head = async || self.store().head(file.key, file.id).await?.found().ok_or_else(removed);
        let first = head().await?;
        if let Some(owner) = first.owner().filter(|owner| self.is_fit(*owner)) {
            return Ok(owner);
        }
        self.ask(file, Ask::Settle(first.epoch.next())).await?;
        Ok(head().await?.rank)
    }

    /// Once the file is past the epoch, its frame says whether the round was in it.
    async fn has_landed(self: &Rc<Self>, placing: Placing, due: Stamp) -> Result<bool> {
        let Placing { file, epoch, id, previous } = placing;
        if_planted!(AssumeRoundFailed, return Ok(false));
        let state = async || {
            if !self.ask(file, Ask::Settle(epoch)).await? {
                return Ok(None);
            }
            match self.store().head(file.key, file.id).await? {
                Known::Yes(head) => Ok(Some(self.store().read_frame(file.key, head).await?.state)),
                Known::No(_) => Ok::<_, Error>(None),
            }
        };
        let mut tries = 0;
        let state = loop {
            match state().await {
                Ok(state) => break state.ok_or_else(removed)?,
                Err(error) if tries >= OUTCOME_TRIES && self.now() >= due || self.leaving.get() => {
                    return Err(uncertain(format!(
                        "the round may yet land, but has not so far: {error}"
                    )));
                }
                Err(_) => self.runtime.jitter(backoff(tries)).await,
            }
            tries += 1;
        };
        let landed = state.edits.contains(&id);
        if !landed && !state.remembers_all_after(previous) {
            return Err(uncertain(
                "this rank was away too long to tell whether the round landed; `plait log` shows"
                    .into(),
            ));
        }
        Ok(landed)
    }
}
