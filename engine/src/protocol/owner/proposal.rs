//! An epoch before it is decided, starting from the head and from the main file as it is found.

use std::rc::Rc;

use rustix::io::Errno;

use super::desk::{Job, Progress};
use super::{Halt, Owner};
use crate::backing::{Anchor, Stat};
use crate::format::frame::{Block, Pin, State, Unconfirmed, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::protocol::editing::Editing;
use crate::protocol::message::{Ask, Ticket};
use crate::protocol::plan::Input;
use crate::store::Known;
use crate::{Error, RankId, Result, Stamp};

/// An epoch that is not decided yet.
pub struct Proposal {
    pub state: State,
    pub work: Work,
    pub entries: Vec<Entry>,
    /// Set instead of `entries` when an unfinished epoch's are taken over.
    pub index: Option<Block>,
    pub shares: Vec<(RankId, Ticket)>,
    pub progress: Progress,
    /// Some member answered the cut, and stays.
    pub attended: bool,
    /// A limit left records out.
    pub partial: bool,
    /// The edit that it makes, which must learn that it may have been decided.
    pub editing: Option<Rc<Editing>>,
}

impl Proposal {
    /// Moves the marks on by what was `taken` of each input.
    pub fn account(&mut self, inputs: &[Input], taken: &[u64], left_out: Option<Stamp>) {
        if let Some(left_out) = left_out {
            let error = inputs.iter().map(|input| input.offset.error()).max().unwrap_or_default();
            let complete_to = &mut self.progress.complete_to;
            *complete_to = left_out.shifted(-1 - error.as_nanos() as i64).min(*complete_to);
            self.partial = true;
        }
        let mut answered = inputs.iter().zip(taken).peekable();
        for member in &mut self.state.members {
            match answered.next_if(|(input, _)| input.described.stream == member.stream) {
                Some((input, taken)) => {
                    member.mark += taken;
                    member.missed &=
                        *taken < input.described_len() || input.described.more.is_some();
                }
                None => member.missed = true,
            }
        }
    }
}

impl Owner {
    /// The next epoch, so far with no change except that it gives up on the head's unconfirmed writers.
    pub(super) fn propose(&self) -> Proposal {
        let mut state = self.frame().state.clone();
        let epoch = state.epoch;
        for &rank in self.unconfirmed.borrow().iter() {
            state.unconfirmed.retain(|writer| writer.rank != rank);
            state.unconfirmed.push(Unconfirmed { rank, epoch });
        }
        state.epoch = epoch.next();
        let (entries, shares, progress) = (Vec::new(), Vec::new(), Progress::default());
        Proposal {
            state,
            work: Work::None,
            entries,
            index: None,
            shares,
            progress,
            attended: false,
            partial: false,
            editing: None,
        }
    }

    /// The next epoch, supposing that the head's writers all confirm.
    pub(super) fn propose_after_finish(&self, Progress { removed, .. }: Progress) -> Proposal {
        let mut proposal = self.propose();
        proposal.state.unconfirmed.clone_from(&self.frame().state.unconfirmed);
        proposal.progress.removed = removed;
        proposal
    }

    pub(super) fn is_worth_deciding(&self, Proposal { state, entries, .. }: &Proposal) -> bool {
        let current = &self.frame().state;
        let settles =
            |job: &Job| matches!(job, Job::Ask(Ask::Settle(epoch)) if *epoch > current.epoch);
        !entries.is_empty()
            || self.head.get().owner().is_some_and(|owner| owner != self.core.me)
            || self.waiters.borrow().iter().any(|waiter| settles(&waiter.errand.job))
            || *current != State { epoch: current.epoch, ..state.clone() }
    }

    pub(super) fn main_file(&self, state: &State) -> Result<Name> {
        let pin = state.required_pin()?;
        Ok(Name::item(self.file.key, Item::Pin(pin)))
    }

    pub(super) async fn stat_main(&self, state: &State) -> Result<Stat> {
        let name = self.main_file(state)?;
        let stat = self.core.store().stat(&name).await?.required(&name)?;
        if stat.inode != state.inode {
            return Err(Error::damaged("the pin is a copy of the file, not a link to it"));
        }
        Ok(stat)
    }

    /// Pins the main file if a request needs it, and takes in what was done to it from outside.
    pub(super) async fn inspect(&self, proposal: &mut Proposal) -> Result<(), Halt> {
        let state = &mut proposal.state;
        if state.pin.is_none() {
            let moved = |anchor: &Anchor| anchor.inode != state.inode;
            for waiter in self.extract(|waiter| waiter.errand.anchor.as_ref().is_some_and(moved)) {
                waiter.answer(Err(Error::new(Errno::STALE, "the file has moved to a fresh inode")));
            }
        }
        let anchor = self.waiters.borrow().iter().find_map(|waiter| waiter.errand.anchor.clone());
        let stat = match (state.pin, anchor) {
            (Some(_), anchor) => {
                if let Some(anchor) = anchor.filter(|anchor| anchor.inode == state.inode) {
                    state.path = anchor.path;
                }
                self.stat_main(state).await?
            }
            (None, None) => return Ok(()),
            (None, Some(anchor)) if anchor.birth.contradicts(state.birth) => {
                return self.remove(false).await;
            }
            (None, Some(anchor)) => {
                let pin = Pin {
                    inode: anchor.inode,
                    epoch: state.epoch,
                    nonce: self.core.runtime.random(),
                };
                self.untidy.set(true);
                let name = Name::item(self.file.key, Item::Pin(pin));
                let stat = match self.core.store().pin(&anchor, &name).await? {
                    Known::Yes(stat) => stat,
                    // The file has no name left. That fails only the requests that need a pin.
                    Known::No(proof) => {
                        for waiter in self.extract(|waiter| {
                            waiter.errand.file == self.file && waiter.errand.anchor.is_some()
                        }) {
                            waiter.answer(Err(Error::nameless(proof)));
                        }
                        proposal.progress.removed = true;
                        return Ok(());
                    }
                };
                (state.pin, state.path) = (Some(pin), anchor.path);
                stat
            }
        };
        proposal.progress.removed = stat.links <= 1;
        // An unfinished epoch has left the size anywhere.
        if self.head.get().is_finished() {
            let shrunk = std::mem::replace(&mut state.len, stat.size) > stat.size;
            if shrunk {
                proposal.entries.push(Entry::Truncate { len: stat.size });
                state.indexed &= stat.size > 0;
            }
            // The offsets that were cut off are about to be given to other bytes.
            if shrunk && !state.unconfirmed.is_empty() {
                proposal.work = self.prepare_move(state).await?;
                self.decide(std::mem::replace(proposal, self.propose())).await?;
                self.conclude(Progress::default()).await?;
                return Err(Halt::Retry(Error::new(
                    Errno::AGAIN,
                    "the file keeps being truncated from outside",
                )));
            }
        }
        Ok(())
    }
}
