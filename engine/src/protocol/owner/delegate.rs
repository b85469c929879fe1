//! The epoch of a file with many members: mergers plan and stage it, a range of time each.

use std::collections::BTreeSet;

use futures::future::join_all;
use rustix::io::Errno;

use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::format::frame::Work;
use crate::protocol::message::{Assignment, Merged, Reply, Request, Source, Standing, Window};
use crate::protocol::plan::{Input, Limits};
use crate::protocol::ranges::{self, Ranges};
use crate::protocol::tree::scatter;
use crate::{Error, RankId, Stamp};

/// Mergers write their index entries in turn, and each may collect from every member.
const MAX_MERGERS: usize = 16;
/// How many times its limits a merger takes, before it ends the epoch.
const LEEWAY: u64 = 2;

/// What has gone wrong with mergers.
#[derive(Default)]
pub struct Setbacks {
    passed_over: BTreeSet<RankId>,
    in_a_row: u32,
}

/// The ranges that were merged, as far as they lie end to end.
struct Outcome {
    taken: Vec<u64>,
    newest: Stamp,
    left_out: Option<Stamp>,
}

impl Owner {
    /// As many mergers as an epoch may have.
    pub(super) fn most_mergers(&self) -> usize {
        self.core.settings.aggregators.min(MAX_MERGERS)
    }

    /// As `gather`, for inputs that have digests.
    pub(super) async fn delegate(
        &self,
        mut proposal: Proposal,
        inputs: &[Input],
        limits: Limits,
    ) -> Result<Proposal, Halt> {
        // Mergers' entries go straight after the index as it is, so others get an epoch to themselves.
        if !proposal.entries.is_empty() {
            proposal.progress.complete_to = Stamp::MIN;
            return Ok(proposal);
        }
        let mergers = self.mergers(inputs);
        let Ranges { ends, horizon } =
            ranges::divide(inputs, mergers.len(), limits, self.core.settings.stripe);
        let afters = std::iter::once(None).chain(ends.iter().copied().map(Some));
        let calls = mergers.iter().zip(afters.zip(&ends)).map(async |(rank, (after, until))| {
            let (chosen, assignment) = self.assign(&proposal, inputs, limits, after, *until);
            (*rank, chosen, self.core.call(*rank, Request::Merge(Box::new(assignment))).await)
        });
        let replies = join_all(calls).await;

        let mut outcome =
            Outcome { taken: vec![0; inputs.len()], newest: Stamp::MIN, left_out: None };
        let (mut failure, mut staged) = (None::<Error>, Vec::new());
        for (rank, chosen, reply) in replies {
            let error = match reply {
                Ok(Reply::Merged(merged)) => {
                    staged.extend(merged.share.as_ref().map(|share| (rank, share.ticket)));
                    let wanted = failure.is_none() && outcome.left_out.is_none();
                    if !wanted || outcome.add(&mut proposal, inputs, rank, &chosen, *merged) {
                        continue;
                    }
                    Error::new(Errno::IO, "a stream changed while it was being merged")
                }
                // The next cut finds out whether the holder is to blame.
                reply => self.staging_error(rank, reply, |holder| self.core.doubt(holder)),
            };
            self.setbacks.borrow_mut().passed_over.insert(rank);
            failure = failure.filter(Error::is_no_space).or(Some(error));
        }
        if let Some(error) = failure {
            self.setbacks.borrow_mut().in_a_row += 1;
            return Err(self.abandon(&staged, error));
        }
        self.setbacks.borrow_mut().in_a_row = 0;
        self.withdraw(&staged[proposal.shares.len()..]);
        let left_out = outcome.left_out.or(horizon);
        if proposal.shares.is_empty() {
            proposal.progress.complete_to =
                left_out.map_or(proposal.progress.complete_to, |_| Stamp::MIN);
        } else {
            proposal.account(inputs, &outcome.taken, left_out);
            self.newest.update(|newest| newest.max(outcome.newest));
        }
        Ok(proposal)
    }

    /// The same ranks each time, so that they keep their connections. After two failures running, the
    /// owner alone: it has just reached every member.
    fn mergers(&self, inputs: &[Input]) -> Vec<RankId> {
        let (me, mut setbacks) = (self.core.me, self.setbacks.borrow_mut());
        // A rank that has closed the file may be about to leave.
        let staying = |input: &&Input| {
            input.described.standing == Standing::Open || input.described_len() > 0
        };
        let ranks = inputs
            .iter()
            .filter(staying)
            .map(|input| input.holder)
            .filter(|rank| !self.core.is_sick(*rank));
        let mut ranks: Vec<RankId> =
            ranks.filter(|rank| *rank != me && !setbacks.passed_over.contains(rank)).collect();
        if ranks.is_empty() {
            setbacks.passed_over.clear();
        }
        if ranks.is_empty() || setbacks.in_a_row >= 2 {
            return vec![me];
        }
        ranks.sort_by_cached_key(|rank| (scatter(*rank, !(self.file.key.0 as u32)), *rank));
        ranks.dedup();
        ranks.truncate(self.most_mergers());
        ranks
    }

    /// A range's assignment, and the position in `inputs` of each of its sources.
    fn assign(
        &self,
        Proposal { state, .. }: &Proposal,
        inputs: &[Input],
        limits: Limits,
        after: Option<Stamp>,
        until: Stamp,
    ) -> (Vec<usize>, Assignment) {
        let mut assignment = Assignment {
            file: self.file,
            epoch: state.epoch,
            offset: state.len,
            wall_offset: self.core.host.wall_offset,
            max_bytes: limits.bytes * LEEWAY,
            max_records: limits.records as u64 * LEEWAY,
            sources: Vec::new(),
        };
        let mut chosen = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            let Some((digest, cut)) = input.digest else { continue };
            let ahead = input.offset.ahead();
            let theirs = |time: Stamp| time.shifted(ahead).min(cut);
            let (after, until) = (after.map(theirs), theirs(until));
            if after >= Some(digest.last) {
                assignment.offset += digest.bytes;
            } else if digest.records > 0 && digest.first <= until {
                let (stream, from) = (input.described.stream, input.described.from);
                let window = Window { stream, from, to: from + digest.bytes, after, until };
                let (holder, late_before) = (input.holder, input.late_before);
                assignment.sources.push(Source { holder, window, ahead, late_before });
                chosen.push(number);
            }
        }
        (chosen, assignment)
    }
}

impl Outcome {
    /// Adds the next range to the proposal. Says whether it starts where the last one ended, in the
    /// file and in every stream.
    fn add(
        &mut self,
        proposal: &mut Proposal,
        inputs: &[Input],
        merger: RankId,
        chosen: &[usize],
        Merged { spans, newest, left_out, share }: Merged,
    ) -> bool {
        let mut fits = spans.len() == chosen.len();
        for (&number, (from, len)) in chosen.iter().zip(spans) {
            fits &= from == inputs[number].described.from + self.taken[number];
            self.taken[number] += len;
        }
        self.newest = self.newest.max(newest);
        self.left_out = left_out;
        let Some(mut share) = share else { return fits };
        let state = &mut proposal.state;
        for block in &share.blocks {
            fits &= block.offset == state.len;
            state.len += u64::from(block.len);
        }
        share.entry.offset = state.index_len;
        state.index_len += u64::from(share.entry.len);
        state.indexed = true;
        proposal.shares.push((merger, share.ticket));
        if let Work::AppendRanges { blocks, entries } = &mut proposal.work {
            blocks.extend(share.blocks);
            entries.push(share.entry);
        } else {
            proposal.work = Work::AppendRanges { blocks: share.blocks, entries: vec![share.entry] };
        }
        fits
    }
}
