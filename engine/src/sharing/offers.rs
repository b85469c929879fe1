//! The offers that a coordinator has, and the rounds that they are waiting in.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::io::Errno;

use super::outcomes::{cancelled, name_missing};
use crate::runtime::Signal;
use crate::wire::rounds::{Content, Offer, Verdict};
use crate::{Error, FileId, FileKey, RankId, Stamp};

/// Between waits a rank checks that it has the right coordinator.
pub const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Offers that are remembered, with or without a verdict.
const MAX_OFFERS: usize = 1 << 20;
/// Ranks whose forgotten offers are kept count of.
const MAX_FORGOTTEN: usize = 1 << 16;

/// A rank, and its number for an offer.
pub type OfferId = (RankId, u64);
/// A file, with its id if the round writes to it, and a group's name.
type Group = (FileKey, Option<FileId>, String);

#[derive(Default)]
pub struct Offers {
    all: BTreeMap<OfferId, Entry>,
    /// The rounds that still lack a task.
    open: BTreeMap<Group, BTreeMap<u32, OfferId>>,
    /// For each rank, its latest offer that had a verdict and was then forgotten.
    forgotten: BTreeMap<RankId, u64>,
}

pub struct Entry {
    offer: Offer,
    pub heard: Stamp,
    pub verdict: Verdict,
    pub decided: Signal,
}

pub fn group(offer: &Offer) -> Group {
    match offer.content {
        Content::Write { file, .. } => (file.key, Some(file.id), offer.seat.group.clone()),
        Content::Read { pointer, .. } => (pointer.key, None, offer.seat.group.clone()),
    }
}

/// Why two offers cannot be in one round.
fn conflict(offer: &Offer, other: &Offer) -> Option<Error> {
    let splits = |offer: &Offer| matches!(offer.content, Content::Read { want: None, .. });
    let ((task, tasks), theirs) = ((offer.seat.task, offer.seat.tasks), &other.seat);
    let problem = if tasks != theirs.tasks {
        format!(
            "task {task} counts {tasks} tasks, but task {} is waiting for {}",
            theirs.task, theirs.tasks
        )
    } else if splits(offer) != splits(other) {
        format!("of tasks {task} and {}, only one asks for a number of bytes", theirs.task)
    } else if task == theirs.task {
        format!("task {task} is repeated: it is already waiting in this round")
    } else {
        return None;
    };
    Some(Error::new(Errno::EXIST, format!("{problem}; separate jobs need separate groups")))
}

impl Offers {
    pub fn get(&mut self, id: OfferId) -> Option<&mut Entry> {
        self.all.get_mut(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.all.len() >= MAX_OFFERS
    }

    /// A new offer that is taken for an old one is simply made again, under a higher number.
    pub fn may_have_forgotten(&self, (rank, number): OfferId) -> bool {
        self.forgotten.get(&rank).is_some_and(|latest| number <= *latest)
    }

    /// A waiting offer that keeps this one out of its round, and why.
    pub fn rival(&self, offer: &Offer) -> Option<(OfferId, Error)> {
        let round = self.open.get(&group(offer))?;
        let other = round.get(&offer.seat.task).or(round.values().next())?;
        Some((*other, conflict(offer, &self.all[other].offer)?))
    }

    /// Gives the offer's round, in task order, if that is now complete.
    pub fn add(
        &mut self,
        id: OfferId,
        offer: Offer,
        now: Stamp,
    ) -> Option<Vec<(OfferId, Content)>> {
        let (group, tasks) = (group(&offer), offer.seat.tasks as usize);
        let round = self.open.entry(group.clone()).or_default();
        round.insert(offer.seat.task, id);
        self.all.insert(
            id,
            Entry { offer, heard: now, verdict: Verdict::Pending, decided: Signal::default() },
        );
        let complete = (round.len() >= tasks).then(|| self.open.remove(&group))??;
        Some(complete.into_values().map(|id| (id, self.all[&id].offer.content.clone())).collect())
    }

    pub fn decide(&mut self, id: OfferId, verdict: Verdict) {
        if let Some(entry) = self.get(id) {
            entry.verdict = verdict;
            entry.decided.raise();
        }
    }

    /// The round that an offer is waiting in, taken out. None once that is complete.
    fn take_round(&mut self, id: OfferId) -> Option<(Group, BTreeMap<u32, OfferId>)> {
        let offer = &self.all.get(&id)?.offer;
        self.open.get(&group(offer))?.get(&offer.seat.task).filter(|found| **found == id)?;
        self.open.remove_entry(&group(offer))
    }

    pub fn withdraw(&mut self, id: OfferId) {
        let Some((group, mut round)) = self.take_round(id) else { return };
        round.remove(&self.all[&id].offer.seat.task);
        self.decide(id, Verdict::Again(cancelled()));
        self.open.extend((!round.is_empty()).then_some((group, round)));
    }

    /// All fail together, or the next call of one task would join the parts of this round.
    pub fn time_out(&mut self, id: OfferId) {
        let Some((_, round)) = self.take_round(id) else { return };
        let missing = name_missing(round.keys().copied(), self.all[&id].offer.seat.tasks);
        let error = Error::new(Errno::TIMEDOUT, format!("the round timed out; missing {missing}"));
        round.into_values().for_each(|id| self.decide(id, Verdict::Failed(error.clone())));
    }

    /// Forgets the offers that were not repeated after `before`, unless their rounds are under way.
    pub fn expire(&mut self, before: Stamp) {
        let is_pending = |entry: &Entry| matches!(entry.verdict, Verdict::Pending);
        let old = self.all.iter().filter(|(_, entry)| entry.heard <= before);
        for (id @ (rank, number), pending) in
            old.map(|(id, it)| (*id, is_pending(it))).collect::<Vec<_>>()
        {
            if !pending {
                if self.forgotten.len() >= MAX_FORGOTTEN {
                    self.forgotten.pop_first();
                }
                let latest = self.forgotten.entry(rank).or_default();
                *latest = number.max(*latest);
            }
            self.withdraw(id);
            if !is_pending(&self.all[&id]) {
                self.all.remove(&id);
            }
        }
    }
}
