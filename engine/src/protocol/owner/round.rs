//! One round: cut, plan, exchange and stage; then decide and finish, while the next epoch is staged.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures::future::{join, join_all};
use rustix::io::Errno;

use super::desk::{Job, Progress};
use super::{Halt, Owner};
use crate::backing::{Anchor, Stat};
use crate::format::frame::{Block, Pin, State, Unconfirmed, Work};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::Item;
use crate::protocol::calls::{is_silence, unexpected};
use crate::protocol::message::{Answer, Ask, BlockPlan, Reply, Request, Standing, Terms, Ticket};
use crate::protocol::plan::{self, Input, Limits, Plan};
use crate::protocol::shares;
use crate::protocol::states::missing_is_damage;
use crate::{Error, RankId, Result, Stamp};

/// Each of a file's streams may describe at least this many records, however many streams there are.
const MIN_DESCRIBED: usize = 64;
const MAX_HALVINGS: u32 = 12;
/// Epochs in one round, after which other files and other kinds of request get their turn.
const MAX_PIPELINED: u32 = 16;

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
        }
    }

    pub(super) async fn round(&self) -> Result<(), Halt> {
        if !self.is_finished() {
            match self.finish().await {
                Err(Halt::Failed(error)) if !error.is_damage() && self.can_truncate_instead() => {}
                finished => {
                    finished?;
                    self.announce(Progress::default(), true).await;
                    // The requests that were waiting for only this are answered.
                    return Ok(());
                }
            }
        }
        if let Some((id, edit)) = self.next_edit() {
            return self.edit(id, edit).await;
        }
        let mut proposal = self.propose();
        self.inspect(&mut proposal).await?;
        if self.core.leaving.get() && self.waiters.borrow().is_empty() {
            return self.rest(proposal).await;
        }
        let mut proposal = self.gather(proposal).await?;
        if matches!(proposal.work, Work::None) {
            if !proposal.attended {
                return self.rest(proposal).await;
            }
            if !self.is_worth_deciding(&proposal) {
                return self.confirm(proposal.progress).await;
            }
        }
        for count in 1.. {
            let (progress, partial) = (proposal.progress, proposal.partial);
            self.deserted.set(!proposal.attended);
            self.decide(proposal).await?;
            let next = async {
                self.admit();
                let busy = partial
                    && count < MAX_PIPELINED
                    && self.next_edit().is_none()
                    && self.yielding_to().is_none();
                if busy {
                    self.gather(self.propose_after_finish(progress)).await.ok()
                } else {
                    None
                }
            };
            let (finished, next) = join(self.conclude(progress), next).await;
            let Some(next) = next else { return finished };
            if finished.is_err() || !self.still_fits(&next).await {
                self.withdraw(&next.shares);
                return finished;
            }
            proposal = next;
        }
        Ok(())
    }

    /// Finishes the epoch just decided, and answers those who waited for it.
    pub(super) async fn conclude(&self, progress: Progress) -> Result<(), Halt> {
        self.finish().await?;
        self.announce(progress, true).await;
        Ok(())
    }

    /// The next epoch, supposing that the head's writers all confirm.
    fn propose_after_finish(&self, Progress { removed, .. }: Progress) -> Proposal {
        let mut proposal = self.propose();
        proposal.state.unconfirmed.clone_from(&self.frame().state.unconfirmed);
        proposal.progress.removed = removed;
        proposal
    }

    /// Whether an epoch that was staged early can follow the head as it now is.
    async fn still_fits(&self, next: &Proposal) -> bool {
        let state = &self.frame().state;
        let follows = next.state.epoch == state.epoch.next() && next.work.appended().is_some();
        follows && self.stat_main(state).await.is_ok_and(|stat| stat.size == state.len)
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

    /// Answers without an epoch. Only the backing can say that this rank has missed none.
    pub(super) async fn confirm(&self, progress: Progress) -> Result<(), Halt> {
        let listing = self.core.listing(self.file.key).await?;
        if listing.head() != Some(self.head.get()) {
            return Err(Halt::Deposed);
        }
        self.sweep(&listing).await;
        self.announce(progress, false).await;
        Ok(())
    }

    pub(super) fn main_file(&self, state: &State) -> Result<Name> {
        let pin = state.required_pin()?;
        Ok(Name::item(self.file.key, Item::Pin(pin)))
    }

    pub(super) async fn stat_main(&self, state: &State) -> Result<Stat> {
        let stat = self.core.stat(self.main_file(state)?).await.map_err(missing_is_damage)?;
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
                let stat = match self.core.pin(&anchor, name).await {
                    // The file has no name left. That fails only the requests that need a pin.
                    Err(error)
                        if error.errno() == Errno::NXIO && self.head_is_unchanged().await =>
                    {
                        for waiter in self.extract(|waiter| {
                            waiter.errand.file == self.file && waiter.errand.anchor.is_some()
                        }) {
                            waiter.answer(Err(error.clone()));
                        }
                        proposal.progress.removed = true;
                        return Ok(());
                    }
                    stat => stat?,
                };
                (state.pin, state.path) = (Some(pin), anchor.path);
                stat
            }
        };
        proposal.progress.removed = stat.links <= 1;
        // An unfinished epoch has left the size anywhere.
        if self.head.get().is_finished() {
            if stat.size < state.len {
                proposal.entries.push(Entry::Truncate { len: stat.size });
                state.indexed &= stat.size > 0;
            }
            state.len = stat.size;
        }
        Ok(())
    }

    /// Adds the members' records to a proposal, staged and ready to be decided.
    async fn gather(&self, mut proposal: Proposal) -> Result<Proposal, Halt> {
        let (core, settings) = (&self.core, &self.core.settings);
        let limits = Limits {
            bytes: (settings.epoch_bytes >> self.halvings.get()).max(1),
            records: settings.epoch_records,
        };
        let members = &proposal.state.members;
        let crowd = core.is_crowd(members.iter().map(|member| member.holder));
        let planners = if crowd { self.most_mergers() } else { 1 };
        let each = (limits.records * planners / members.len().max(1)).max(MIN_DESCRIBED) as u32;
        let terms = Terms { limit: Some((each, limits.bytes)), ..Terms::default() };
        // With no pin there can be no member. A rank that wants to join will pin the file itself.
        if proposal.state.pin.is_none() {
            self.extract(|waiter| matches!(waiter.errand.job, Job::Ask(Ask::Join(stream)) if stream.rank == waiter.errand.from))
                .into_iter()
                .for_each(|waiter| waiter.answer(Ok(Answer::NotOwner(None))));
        }
        let inputs = self.cut(&mut proposal, terms).await;
        if inputs.iter().any(|input| input.digest.is_some()) {
            return Box::pin(self.delegate(proposal, &inputs, limits)).await;
        }
        let state = &proposal.state;
        let plan = plan::merge(&inputs, limits, state.epoch, state.len, core.host.wall_offset);
        if plan.batch.summary.len == 0 {
            return Ok(proposal);
        }
        proposal.account(&inputs, &plan.taken, plan.left_out);

        let aggregators = self.aggregators(&inputs, &plan);
        let shares = shares::divide(&plan, &inputs, &aggregators, core.grid());
        let blocks = self.stage_shares(shares.into_iter(), &mut proposal).await?;
        self.newest.update(|newest| newest.max(plan.newest));
        proposal.state.len += plan.batch.summary.len;
        proposal.state.indexed = true;
        proposal.entries.push(Entry::Batch(plan.batch));
        proposal.work = Work::Append(blocks);
        Ok(proposal)
    }

    /// The owner writes a small epoch itself. A large one goes first to the ranks that have its bytes.
    fn aggregators(&self, inputs: &[Input], plan: &Plan) -> Vec<RankId> {
        let (me, settings) = (self.core.me, &self.core.settings);
        if self.alone.take() || plan.batch.summary.len <= settings.stripe {
            return vec![me];
        }
        let mut bytes = BTreeMap::from([(me, 0)]);
        for (input, taken) in inputs.iter().zip(&plan.taken) {
            // A rank that has closed the file may be about to leave.
            if *taken > 0 || input.described.standing == Standing::Open {
                *bytes.entry(input.holder).or_default() += taken;
            }
        }
        let mut ranks: Vec<RankId> = bytes.keys().copied().collect();
        ranks.sort_by_key(|rank| (Reverse(bytes[rank]), *rank != me));
        ranks.truncate(settings.aggregators);
        ranks
    }

    async fn stage_shares(
        &self,
        shares: impl Iterator<Item = (RankId, Vec<BlockPlan>)>,
        proposal: &mut Proposal,
    ) -> Result<Vec<Block>, Halt> {
        let (core, epoch) = (&self.core, proposal.state.epoch);
        let calls = shares.map(async |(rank, blocks)| {
            (rank, core.call(rank, Request::Stage { file: self.file, epoch, blocks }).await)
        });
        let (mut staged, mut failure) = (Vec::new(), None);
        for (rank, reply) in join_all(calls).await {
            let error = match reply {
                Ok(Reply::Staged { ticket, blocks }) => {
                    proposal.shares.push((rank, ticket));
                    staged.extend(blocks);
                    continue;
                }
                reply => self.staging_error(rank, reply, |holder| core.suspect(holder)),
            };
            failure = failure.filter(Error::is_no_space).or(Some(error));
        }
        let Some(error) = failure else {
            staged.sort_by_key(|block| block.offset);
            return Ok(staged);
        };
        self.alone.set(true);
        Err(self.abandon(&proposal.shares, error))
    }

    /// Why `rank` has staged nothing. `blame` is given a holder that it could not reach.
    pub(super) fn staging_error(
        &self,
        rank: RankId,
        reply: Result<Reply>,
        blame: impl FnOnce(RankId),
    ) -> Error {
        match reply {
            Ok(Reply::Unfetched(holder)) => {
                blame(holder);
                Error::new(Errno::IO, format!("rank {rank:?} cannot reach rank {holder:?}"))
            }
            Ok(reply) => unexpected(&reply),
            Err(error) if is_silence(&error) => Error::new(Errno::IO, error.to_string()),
            Err(error) => error,
        }
    }

    /// Gives up an epoch of which only `shares` could be staged.
    pub(super) fn abandon(&self, shares: &[(RankId, Ticket)], error: Error) -> Halt {
        self.withdraw(shares);
        if error.is_no_space() {
            self.halvings.update(|count| (count + 3).min(MAX_HALVINGS));
        }
        Halt::Retry(error)
    }

    /// Tells aggregators that their shares will never be decided.
    pub(super) fn withdraw(&self, shares: &[(RankId, Ticket)]) {
        for (rank, ticket) in shares {
            self.core.tell(*rank, Request::Discard(*ticket));
        }
    }
}
