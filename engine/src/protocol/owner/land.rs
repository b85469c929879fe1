//! An ordered round as an epoch. Its parts are staged already, so their ranks are its aggregators.

use futures::future::join_all;

use super::proposal::Proposal;
use super::{Halt, Owner};
use crate::Error;
use crate::format::frame::Work;
use crate::format::index::{Author, BatchBuilder, Entry, Origin};
use crate::protocol::editing::Editing;
use crate::protocol::message::{Answer, Reply, Request};
use crate::protocol::ordered::{Call, Landing, Placing, lost_task};

impl Owner {
    pub(super) async fn land(
        &self,
        editing: &Editing,
        Landing { after, parts }: Landing,
        mut proposal: Proposal,
    ) -> Result<(), Halt> {
        let (core, state, id) = (&self.core, &mut proposal.state, editing.id);
        let give_up = |answer: Result<Answer, Error>| {
            self.refuse(editing, answer);
            Ok(())
        };
        if state.pin.is_none() {
            return give_up(Ok(Answer::Gone));
        }
        let previous = state.edits.last().copied();
        let placing = Placing { file: self.file, epoch: state.epoch, id, previous };
        let time = after.max(self.newest.get()).shifted(core.host.wall_offset).0;
        let mut batch = BatchBuilder::new(state.epoch, state.len);
        let (mut origins, mut authors, mut calls) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, offer, part) in &parts {
            let offset = state.len + batch.summary().len;
            calls.push(
                core.call(*rank, Request::Round(Call::Place { offer: *offer, placing, offset })),
            );
            if part.len > 0 {
                batch.push(authors.len() as u32, time, part.len, part.crc);
                authors.push(Author {
                    origin: origins.len() as u32,
                    writer: part.writer,
                    late: false,
                });
                origins.push(Origin { rank: *rank, host: part.host.clone() });
            }
        }
        let (mut staged, mut failure) = (Vec::new(), None);
        for ((rank, _, part), reply) in parts.iter().zip(join_all(calls).await) {
            match reply {
                Ok(Reply::Staged { ticket, blocks }) => {
                    proposal.shares.push((*rank, ticket));
                    staged.extend(blocks);
                }
                Ok(_) => {}
                Err(error) => failure = Some(lost_task(part.writer.task.unwrap_or(0), &error)),
            }
        }
        if let Some(error) = failure {
            self.withdraw(&proposal.shares);
            return give_up(Err(error));
        }
        if !staged.is_empty() {
            (state.len, state.indexed) = (state.len + batch.summary().len, true);
            proposal.entries.push(Entry::Batch(batch.finish(origins, authors)));
            proposal.work = Work::Append(staged);
            self.newest.update(|newest| newest.max(after));
            for member in &mut state.members {
                member.missed |= core.is_suspected(member.holder);
            }
        }
        state.remember(id);
        let progress = proposal.progress;
        self.decide(proposal).await?;
        self.conclude(progress).await
    }
}
