//! The first half of an epoch: cuts, plans, and has aggregators stage the members' records.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures::future::join_all;
use rustix::io::Errno;

use super::desk::{Job, Waiter};
use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::format::frame::{Block, Work};
use crate::format::index::Entry;
use crate::protocol::calls::{is_silence, unexpected};
use crate::protocol::message::{Answer, Ask, BlockPlan, Reply, Request, Standing, Terms, Ticket};
use crate::protocol::plan::{self, Input, Limits, Plan};
use crate::protocol::shares;
use crate::{Error, RankId, Result};

/// Each of a file's streams may describe at least this many records, however many streams there are.
const MIN_DESCRIBED: usize = 64;
const MAX_HALVINGS: u32 = 12;

impl Owner {
    /// Adds the members' records to a proposal, staged and ready to be decided.
    pub(super) async fn gather(&self, mut proposal: Proposal) -> Result<Proposal, Halt> {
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
            let joins = |Waiter { errand, .. }: &Waiter| matches!(errand.job, Job::Ask(Ask::Join(stream)) if stream.rank == errand.from);
            self.extract(joins)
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
            let staying = *taken > 0 || input.described.standing == Standing::Open;
            if staying && !self.core.is_sick(input.holder) {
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
                reply => self
                    .staging_error(rank, reply, |holder| core.suspect(holder, Some(self.file.key))),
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
