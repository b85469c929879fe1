//! The host: gathers the offers of a round, and lands it when every task has one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use rustix::io::Errno;

use super::attempt::LONGEST_WAIT;
use super::part::{Bond, cancelled};
use super::{Call, Content, Landing, Offer, Stance, Verdict, Want, lost_task, removed, uncertain};
use crate::error::Kind;
use crate::format::frame::EditId;
use crate::pointer::Pointer;
use crate::protocol::editing::Editing;
use crate::protocol::message::{Ask, File, Purpose, Reply, Request};
use crate::protocol::owner::Job;
use crate::protocol::runtime::Signal;
use crate::protocol::{Core, Edit};
use crate::{Error, FileId, FileKey, RankId, Result, Stamp};

/// Offers that a host remembers, with or without a verdict.
const MAX_SEATED: usize = 1 << 20;
/// Ranks whose forgotten offers a host keeps count of.
const MAX_FORGOTTEN: usize = 1 << 16;
/// The blocks of a round, which one frame must list: 4 TiB of full ones.
const MAX_BLOCKS: u64 = 1 << 20;
/// How many runs of missing tasks an error names.
const MAX_NAMED: usize = 64;

/// A file, with its id if the round writes to it, and a group.
type Venue = (FileKey, Option<FileId>, String);

/// The offers of one round, by task.
type Gathering = BTreeMap<u32, Rc<Seated>>;

#[derive(Default)]
pub struct Hosting {
    /// The rounds that still lack a task.
    open: RefCell<BTreeMap<Venue, Gathering>>,
    seated: RefCell<BTreeMap<(RankId, u64), Rc<Seated>>>,
    /// For each rank, its latest offer that had a verdict and was then forgotten.
    forgotten: RefCell<BTreeMap<RankId, u64>>,
    tended: Cell<bool>,
}

struct Seated {
    rank: RankId,
    offer: Offer,
    heard: Cell<Stamp>,
    verdict: RefCell<Verdict>,
    decided: Signal,
}

impl Seated {
    fn is_pending(&self) -> bool {
        matches!(*self.verdict.borrow(), Verdict::Pending)
    }

    fn tell(&self, verdict: Verdict) {
        self.verdict.replace(verdict);
        self.decided.raise();
    }
}

impl Offer {
    pub(super) fn venue(&self) -> Venue {
        let (key, id) = match self.content {
            Content::Write(file, _) => (file.key, Some(file.id)),
            Content::Read { pointer, .. } => (pointer.key, None),
        };
        (key, id, self.seat.group.clone())
    }

    /// Why this offer cannot be in one round with `other`.
    fn conflict(&self, other: &Self) -> Option<Error> {
        let splits = |offer: &Self| matches!(offer.content, Content::Read { want: None, .. });
        let (task, theirs) = (self.seat.task, &other.seat);
        let problem = if self.seat.tasks != theirs.tasks {
            let ours = self.seat.tasks;
            format!(
                "task {task} counts {ours} tasks, but task {} is waiting for {}",
                theirs.task, theirs.tasks
            )
        } else if splits(self) != splits(other) {
            format!("of tasks {task} and {}, only one asks for a number of bytes", theirs.task)
        } else if task == theirs.task {
            format!("task {task} is repeated: it is already waiting in this round")
        } else {
            return None;
        };
        Some(Error::new(Errno::EXIST, format!("{problem}; separate jobs need separate groups")))
    }
}

impl Hosting {
    /// The open gathering that an offer is in, taken out.
    fn take_gathering(&self, seated: &Rc<Seated>) -> Option<Gathering> {
        let (mut open, venue) = (self.open.borrow_mut(), seated.offer.venue());
        open.get(&venue)?.get(&seated.offer.seat.task).filter(|found| Rc::ptr_eq(found, seated))?;
        open.remove(&venue)
    }

    fn forget(&self, seated: &Seated) {
        let mut forgotten = self.forgotten.borrow_mut();
        if forgotten.len() >= MAX_FORGOTTEN {
            forgotten.pop_first();
        }
        let latest = forgotten.entry(seated.rank).or_default();
        *latest = seated.offer.number.max(*latest);
    }

    /// A new offer that is taken for an old one is simply made again, under a higher number.
    fn may_have_forgotten(&self, rank: RankId, number: u64) -> bool {
        self.forgotten.borrow().get(&rank).is_some_and(|latest| number <= *latest)
    }

    /// Does nothing once the offer's round is complete.
    fn unseat(&self, seated: &Rc<Seated>) {
        let Some(mut gathering) = self.take_gathering(seated) else { return };
        gathering.remove(&seated.offer.seat.task);
        seated.tell(Verdict::Again(cancelled()));
        if !gathering.is_empty() {
            self.open.borrow_mut().insert(seated.offer.venue(), gathering);
        }
    }
}

impl Core {
    pub(in crate::protocol) async fn serve_round(
        self: &Rc<Self>,
        from: RankId,
        call: Call,
    ) -> Result<Reply> {
        match call {
            Call::Offer { offer, wait, stance } => {
                return self.take_offer(from, offer, wait, stance).await.map(Reply::Verdict);
            }
            Call::Leave(number) => {
                let seated = self.hosting.seated.borrow().get(&(from, number)).cloned();
                seated.inspect(|seated| self.hosting.unseat(seated));
            }
            Call::Stands(offer) => drop(self.standing(offer)?),
            Call::Place { offer, placing, offset } => return self.place(offer, placing, offset),
            Call::Promise { offer, round } => drop(self.bind(offer, Bond::Promised(round))?),
        }
        Ok(Reply::Done)
    }

    async fn take_offer(
        self: &Rc<Self>,
        from: RankId,
        offer: Offer,
        wait: Duration,
        stance: Stance,
    ) -> Result<Verdict> {
        let seated = loop {
            if let Some(seated) = self.hosting.seated.borrow().get(&(from, offer.number)) {
                break seated.clone();
            }
            // A rank that was suspended sends again what it sent before it was bound.
            if stance == Stance::Bound || self.hosting.may_have_forgotten(from, offer.number) {
                return Ok(Verdict::Lost);
            }
            if self.leaving.get() {
                return Err(Error::new(Errno::SHUTDOWN, "the host is shutting down"));
            }
            if self.hosting.seated.borrow().len() >= MAX_SEATED {
                return Ok(Verdict::Again(Error::new(Errno::BUSY, "the host has too many offers")));
            }
            let Some((rival, refusal)) = self.rival(&offer) else { break self.seat(from, offer) };
            // A task that was killed and started again must not be refused for its own ghost.
            if self
                .call(rival.rank, Request::Round(Call::Stands(rival.offer.number)))
                .await
                .is_err()
            {
                self.hosting.unseat(&rival);
            } else if self.rival(&offer).is_some_and(|(still, _)| Rc::ptr_eq(&still, &rival)) {
                return Ok(Verdict::Failed(refusal));
            }
        };
        seated.heard.set(self.now());
        if seated.is_pending() {
            self.runtime.wait_until(self.now() + wait.min(LONGEST_WAIT), &seated.decided).await;
        }
        // All fail together, or the next call of one task would join the parts of this round.
        if stance == Stance::Last
            && let Some(gathering) = self.hosting.take_gathering(&seated)
        {
            let missing = name_missing(gathering.keys().copied(), seated.offer.seat.tasks);
            let error =
                Error::new(Errno::TIMEDOUT, format!("the round timed out; missing {missing}"));
            gathering.values().for_each(|seated| seated.tell(Verdict::Failed(error.clone())));
        }
        Ok(seated.verdict.borrow().clone())
    }

    fn rival(&self, offer: &Offer) -> Option<(Rc<Seated>, Error)> {
        let open = self.hosting.open.borrow();
        let gathering = open.get(&offer.venue())?;
        let other = gathering.get(&offer.seat.task).or(gathering.values().next())?;
        Some((other.clone(), offer.conflict(&other.offer)?))
    }

    fn seat(self: &Rc<Self>, rank: RankId, offer: Offer) -> Rc<Seated> {
        let (hosting, venue) = (&self.hosting, offer.venue());
        let seated = Rc::new(Seated {
            rank,
            offer,
            heard: Cell::new(self.now()),
            verdict: RefCell::new(Verdict::Pending),
            decided: Signal::default(),
        });
        hosting.seated.borrow_mut().insert((rank, seated.offer.number), seated.clone());
        let mut gathering = hosting.open.borrow_mut().remove(&venue).unwrap_or_default();
        gathering.insert(seated.offer.seat.task, seated.clone());
        if gathering.len() < seated.offer.seat.tasks as usize {
            hosting.open.borrow_mut().insert(venue, gathering);
        } else {
            self.spawn(|core| core.conclude_round(gathering.into_values().collect()));
        }
        if !hosting.tended.replace(true) {
            self.spawn(Self::tend_seats);
        }
        seated
    }

    /// Forgets the offers that their ranks no longer repeat.
    async fn tend_seats(self: Rc<Self>) {
        let (hosting, patience) = (&self.hosting, LONGEST_WAIT + self.settings.deadline * 2);
        while !hosting.seated.borrow().is_empty() {
            let before = self.now();
            self.runtime.sleep(patience).await;
            hosting.seated.borrow_mut().retain(|_, seated| {
                if seated.heard.get() > before {
                    return true;
                }
                if !seated.is_pending() {
                    hosting.forget(seated);
                }
                hosting.unseat(seated);
                seated.is_pending()
            });
        }
        hosting.tended.set(false);
    }

    async fn conclude_round(self: Rc<Self>, round: Vec<Rc<Seated>>) {
        let ranges = match round[0].offer.content {
            Content::Write(file, _) => {
                self.land(file, &round).await.map(|()| vec![(0, 0); round.len()])
            }
            Content::Read { pointer, .. } => self.deal(pointer, &round).await,
        };
        // A host that has no task of its own is not needed for the round.
        let dispensable = round.iter().all(|seated| seated.rank != self.me);
        for (task, seated) in round.iter().enumerate() {
            seated.tell(match &ranges {
                Ok(ranges) => Verdict::Done { start: ranges[task].0, end: ranges[task].1 },
                Err(error) if dispensable && error.kind() == Kind::Fault => {
                    self.confess(seated.rank, 0, error);
                    Verdict::Again(error.clone())
                }
                Err(error) if error.errno() == Errno::AGAIN => Verdict::Again(error.clone()),
                Err(error) => Verdict::Failed(error.clone()),
            });
        }
    }

    async fn land(self: &Rc<Self>, file: File, round: &[Rc<Seated>]) -> Result<()> {
        let written = |seated: &Rc<Seated>| match &seated.offer.content {
            Content::Write(_, written) => (seated.rank, seated.offer.number, written.clone()),
            Content::Read { .. } => unreachable!("a venue is for one kind of round"),
        };
        let landing = Landing { after: self.now(), parts: round.iter().map(written).collect() };
        if landing.parts.iter().map(|(.., part)| u64::from(part.blocks)).sum::<u64>() > MAX_BLOCKS {
            return Err(Error::new(Errno::FBIG, "a round may have at most 4 TiB"));
        }
        let job = Job::Edit(Editing::new(EditId(self.runtime.random()), Edit::Land(landing)));
        if self.ask(file, Ask::Barrier(Purpose::Sync)).await? && self.route(file, job, None).await?
        {
            return Ok(());
        }
        Err(removed())
    }

    /// Gives each task's range.
    async fn deal(
        self: &Rc<Self>,
        pointer: Pointer,
        round: &[Rc<Seated>],
    ) -> Result<Vec<(u64, u64)>> {
        // Until the offers are bound, another host can do what a sick one cannot.
        if round.iter().all(|seated| seated.rank != self.me) {
            pointer.era(&**self).await?;
        }
        let id = self.runtime.random();
        let promises = round.iter().map(|seated| {
            self.call(
                seated.rank,
                Request::Round(Call::Promise { offer: seated.offer.number, round: id }),
            )
        });
        for (task, promised) in (0..).zip(join_all(promises).await) {
            promised.map_err(|error| lost_task(task, &error))?;
        }
        let wishes = round.iter().map(|seated| match seated.offer.content {
            Content::Read { want, len, .. } => (want, len),
            Content::Write(..) => unreachable!("a venue is for one kind of round"),
        });
        let len = wishes.clone().map(|(_, len)| len).max().unwrap_or(0);
        let Some(wants) = wishes.map(|(want, _)| want).collect::<Option<Vec<Want>>>() else {
            return Ok(vec![(0, len); round.len()]);
        };
        let total = wants.iter().fold(0, |total: u64, want| total.saturating_add(want.bytes));
        let end = async |start: u64, era| {
            if wants.iter().any(|want| want.era != era) {
                return Err(Error::new(
                    Errno::STALE,
                    "the file was truncated or removed while the round waited",
                ));
            }
            Ok(start.saturating_add(total).min(len).max(start))
        };
        let moved = async { pointer.claim(&**self, end).await?.confirm(&**self).await };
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

/// `present` is in order.
fn name_missing(present: impl Iterator<Item = u32>, tasks: u32) -> String {
    let (mut names, mut next, mut count) = (Vec::new(), 0, 0);
    for task in present.chain([tasks]) {
        match task.saturating_sub(next) {
            0 => {}
            few @ 1..=8 => names.extend((next..next + few).map(|task| task.to_string())),
            _ => names.push(format!("{next}-{}", task - 1)),
        }
        count += task.saturating_sub(next);
        next = task.saturating_add(1);
    }
    if names.len() > MAX_NAMED {
        names.truncate(MAX_NAMED);
        names.push(format!("... ({count} in all)"));
    }
    format!("{} {}", if count == 1 { "task" } else { "tasks" }, names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_tasks_are_named_briefly() {
        assert_eq!(name_missing([0, 2].into_iter(), 3), "task 1");
        assert_eq!(name_missing([2, 4].into_iter(), 500), "tasks 0, 1, 3, 5-499");
        let odd = name_missing((0..10_000).step_by(2), 10_000);
        assert!(
            odd.starts_with("tasks 1, 3, ") && odd.ends_with("127, ... (5000 in all)"),
            "{odd}"
        );
    }
}
