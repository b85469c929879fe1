//! The cut: asks every member what it has up to one moment, and brings the membership up to date.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::Owner;
use super::desk::Job;
use super::proposal::Proposal;
use crate::format::frame::Member;
use crate::protocol::calls::GOOD_CLOCK;
use crate::protocol::clock::Offset;
use crate::protocol::message::{
    Ask, Cut, CutStream, Described, Digest, File, Leg, Purpose, Reply, Request, Standing, Terms,
};
use crate::protocol::plan::Input;
use crate::protocol::tree::Reached;
use crate::{Epoch, RankId, Stamp, StreamId};

/// What one rank is asked.
#[derive(Default)]
struct Question {
    streams: Vec<CutStream>,
    fence: Option<Epoch>,
}

impl Question {
    fn cut(&self, file: File, until: Stamp, terms: Terms) -> Cut {
        Cut { file, until, streams: self.streams.clone(), terms, fence: self.fence }
    }
}

struct Response {
    offset: Offset,
    origins: Vec<(Described, Option<(Digest, Stamp)>)>,
    quiet: bool,
}

/// What the waiting requests want of a cut.
#[derive(Default)]
struct Wishes {
    joins: Vec<(StreamId, RankId)>,
    settle: bool,
    edit: bool,
    dismiss: bool,
}

impl Owner {
    /// Gives an input for each member that answered, in the order of `proposal.state.members`.
    pub(super) async fn cut(&self, proposal: &mut Proposal, mut terms: Terms) -> Vec<Input> {
        let (core, now) = (&self.core, self.core.now());
        self.cuts.update(|count| count + 1);
        self.last_cut.set(now);
        let wishes = self.wishes(now);
        (proposal.progress.cut, proposal.progress.complete_to) = (self.cuts.get(), now);
        terms.seal_held |= wishes.edit;
        terms.hurry |= wishes.edit || wishes.dismiss || proposal.progress.removed;

        let state = &mut proposal.state;
        let known = state.members.len();
        let mut questions: BTreeMap<RankId, Question> = BTreeMap::new();
        let mut resumed = BTreeMap::new();
        let mut holders: BTreeMap<StreamId, RankId> =
            state.members.iter().map(|member| (member.stream, member.holder)).collect();
        for (stream, from) in wishes.joins {
            // A rank joins only if it answers, so a stray copy of an old request changes nothing.
            questions.entry(from).or_default();
            match holders.get(&stream) {
                None if stream.rank == from => {
                    holders.insert(stream, from);
                    state.members.push(Member::new(stream));
                }
                Some(&holder) if holder != from && !proposal.progress.removed => {
                    core.suspect(holder, Some(self.file.key));
                    resumed.insert(stream, from);
                }
                _ => {}
            }
        }
        for &Member { stream, holder, mark, voided, .. } in &state.members {
            questions.entry(holder).or_default().streams.push(CutStream { stream, mark, voided });
        }
        for writer in &state.unconfirmed {
            let fence = &mut questions.entry(writer.rank).or_default().fence;
            *fence = Some(writer.epoch).max(*fence);
        }

        let mut responses = self.question_all(&questions, now, terms).await;
        let absent = questions.keys().filter(|rank| wishes.settle && !responses.contains_key(rank));
        join_all(absent.map(|rank| core.check_card(*rank))).await;

        let quiet = |rank| {
            responses.get(&rank).is_some_and(|response| response.quiet) || core.has_departed(rank)
        };
        state.unconfirmed.retain(|writer| !quiet(writer.rank));
        let (mut inputs, mut count) = (Vec::new(), 0);
        state.members.retain_mut(|member| {
            count += 1;
            // Its new holder describes it from the next epoch on, when the mark can no longer be stale.
            if let Some(holder) =
                resumed.get(&member.stream).filter(|holder| responses.contains_key(holder))
            {
                (member.holder, member.missed, proposal.attended) = (*holder, true, true);
                if_planted!(ForgetMark, member.mark = 0);
                return true;
            }
            let answer = responses.get_mut(&member.holder).and_then(
                |Response { offset, origins, .. }| {
                    Some((
                        *offset,
                        origins.swap_remove(
                            origins
                                .iter()
                                .position(|(origin, _)| origin.stream == member.stream)?,
                        ),
                    ))
                },
            );
            let Some((offset, (described, digest))) = answer else {
                return count <= known && !core.has_departed(member.holder);
            };
            if described.standing == Standing::Closed {
                return false;
            }
            (member.mark, member.voided, proposal.attended) =
                (member.mark.max(described.from), None, true);
            let late_before = match member.missed {
                false => Stamp::MIN,
                // Recovered stamps come by way of the wall clock, which may have stepped.
                true if member.holder != member.stream.rank => Stamp::MAX,
                true => self.newest.get(),
            };
            inputs.push(Input { holder: member.holder, offset, late_before, described, digest });
            true
        });
        inputs
    }

    fn wishes(&self, now: Stamp) -> Wishes {
        let mut wishes = Wishes::default();
        for waiter in
            self.waiters.borrow_mut().iter_mut().filter(|waiter| waiter.errand.file == self.file)
        {
            waiter.first_cut.get_or_insert((self.cuts.get(), now));
            match waiter.errand.job {
                Job::Ask(Ask::Join(stream)) => wishes.joins.push((stream, waiter.errand.from)),
                Job::Ask(Ask::Settle(_)) => wishes.settle = true,
                Job::Ask(Ask::Barrier(Purpose::Edit)) => wishes.edit = true,
                Job::Ask(Ask::Barrier(Purpose::Dismiss)) => wishes.dismiss = true,
                _ => {}
            }
        }
        wishes
    }

    /// Gives the responses of the ranks that answered.
    async fn question_all(
        &self,
        questions: &BTreeMap<RankId, Question>,
        at: Stamp,
        terms: Terms,
    ) -> BTreeMap<RankId, Response> {
        let is_crowd = || self.core.is_crowd(questions.keys().copied());
        if is_crowd() {
            let responses = Box::pin(self.survey(questions, at, terms)).await;
            // The survey may have come upon a rank that only understands cuts.
            if is_crowd() {
                return responses;
            }
        }
        let asked = questions.iter().map(async |(rank, question)| {
            Some((*rank, self.question(*rank, question, at, terms).await?))
        });
        join_all(asked).await.into_iter().flatten().collect()
    }

    /// Asks through the tree. Each relay moves the cut's time on by its own doubt of the next clock.
    async fn survey(
        &self,
        questions: &BTreeMap<RankId, Question>,
        at: Stamp,
        terms: Terms,
    ) -> BTreeMap<RankId, Response> {
        let (core, mut responses) = (&self.core, BTreeMap::new());
        let mut ranks: Vec<RankId> = questions.keys().copied().collect();
        // A second try is for the ranks whose replies show that a clock on the way has jumped.
        for _ in 0..2 {
            let leg = |to: &RankId| Leg {
                to: *to,
                request: Request::Survey(questions[to].cut(self.file, at, terms)),
            };
            let outcomes = core.call_all(ranks.iter().map(leg).collect(), core.me).await;
            for (rank, outcome) in std::mem::take(&mut ranks).into_iter().zip(outcomes) {
                let Ok(Reached { via, offset, reply: Reply::Surveyed { until, origins, quiet } }) =
                    outcome
                else {
                    continue;
                };
                let (earliest, latest) = offset.to_theirs(at);
                if until < earliest {
                    ranks.push(rank);
                    continue;
                }
                // Records past the cut would overtake those of others, but sealed ones cannot wait.
                let until = if terms.seal_held { until } else { until.min(latest) };
                core.note_relayed_error(via, offset.error().max(until.since(earliest) / 2));
                let digested = |(described, digest)| (described, Some((digest, until)));
                let origins = origins.into_iter().map(digested).collect();
                responses.insert(rank, Response { offset, origins, quiet });
            }
        }
        responses
    }

    async fn question(
        &self,
        rank: RankId,
        question: &Question,
        at: Stamp,
        terms: Terms,
    ) -> Option<Response> {
        let core = &self.core;
        let mut offset = core.calibrate(rank).await?;
        // A second try is for a rank whose reply shows that its clock has jumped, or that the cut was
        // so much too late that its records would overtake those of others.
        for last in [false, true] {
            let (_, until) = offset.to_theirs(at);
            let cut = question.cut(self.file, until, terms);
            let Ok(Reply::Cut { origins, quiet }) = core.call(rank, Request::Cut(cut)).await else {
                return None;
            };
            offset = core.offset(rank)?;
            let (earliest, latest) = offset.to_theirs(at);
            // Held bytes that the first cut has sealed would be left out of an earlier one.
            let overshot =
                !last && !terms.seal_held && until.since(latest) > offset.error().max(GOOD_CLOCK);
            if earliest <= until && !overshot {
                let origins = origins.into_iter().map(|described| (described, None)).collect();
                return Some(Response { offset, origins, quiet });
            }
        }
        None
    }
}
