//! The merger: plans, stages and indexes one range of an epoch's time, so that the owner of a file with
//! many members never sees a record. Also a member's side of that.

use std::rc::Rc;

use futures::future::join;
use rustix::io::Errno;

use super::Core;
use super::aggregator::Failure;
use super::clock::Offset;
use super::holds::Hold;
use super::message::{
    Assignment, Cut, Described, Digest, File, Leg, Merged, Reply, Request, Share, Standing, Window,
};
use super::plan::{self, Input, Limits};
use super::shares;
use crate::backing::Op;
use crate::format::envelope::Enveloped;
use crate::format::frame::Block;
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::{Error, FileKey, RankId, Result};

impl Core {
    /// Answers a cut with a digest in place of each stream's records.
    pub(super) async fn serve_survey(self: &Rc<Self>, cut: Cut) -> Reply {
        let (until, key) = (cut.until, cut.file.key);
        let (origins, quiet) = self.answer_cut(cut).await;
        self.members_of(key).iter().for_each(|member| member.branch.crowded.set(true));
        let digested = |mut described: Described| {
            let records = std::mem::take(&mut described.records);
            let digest = Digest {
                records: records.len() as u64,
                bytes: records.iter().map(|record| record.len).sum(),
                first: records.first().map_or(until, |record| record.stamp),
                last: records.last().map_or(until, |record| record.stamp),
            };
            (Described { host: String::new(), ..described }, digest)
        };
        Reply::Surveyed { until, origins: origins.into_iter().map(digested).collect(), quiet }
    }

    pub(super) fn serve_describe(&self, key: FileKey, window: Window) -> Result<Reply> {
        let gone = || Error::new(Errno::AGAIN, "the records were merged meanwhile");
        let Window { stream, from, to, after, until } = window;
        let member = self.members.borrow().get(&(key, stream)).cloned().ok_or_else(gone)?;
        let position = |time| Some(self.journal.cut(stream, from, time, false)?.min(to).max(from));
        let start = after.map_or(Some(from), position).ok_or_else(gone)?;
        let end = position(until).ok_or_else(gone)?.max(start);
        let run = self.journal.describe(stream, start, end, usize::MAX, u64::MAX);
        if run.records.iter().map(|record| record.len).sum::<u64>() != end - start {
            return Err(gone());
        }
        Ok(Reply::Described(Described {
            stream,
            host: member.info.host.name.clone(),
            standing: Standing::Open,
            from: start,
            records: run.records,
            more: None,
        }))
    }

    pub(super) async fn serve_merge(
        self: &Rc<Self>,
        owner: RankId,
        assignment: Assignment,
    ) -> Result<Reply> {
        let merge = async |hold: &Hold| self.merge_range(owner, &assignment, hold).await;
        self.staging(assignment.file, assignment.epoch, merge).await
    }

    async fn merge_range(
        self: &Rc<Self>,
        owner: RankId,
        assignment: &Assignment,
        hold: &Hold,
    ) -> Result<Reply, Failure> {
        let inputs = self.collect(owner, assignment).await?;
        // The range starts after all that its sources have before it.
        let sources = inputs.iter().zip(&assignment.sources);
        let before = sources.map(|(input, source)| input.described.from - source.window.from);
        let offset = assignment.offset + before.sum::<u64>();
        let limits =
            Limits { bytes: assignment.max_bytes, records: assignment.max_records as usize };
        let plan = plan::merge(&inputs, limits, assignment.epoch, offset, assignment.wall_offset);
        let spans = inputs.iter().zip(&plan.taken).map(|(input, len)| (input.described.from, *len));
        let (spans, newest, left_out) = (spans.collect(), plan.newest, plan.left_out);
        if plan.runs.is_empty() {
            self.discard(hold);
            return Ok(Reply::Merged(Box::new(Merged { spans, newest, left_out, share: None })));
        }
        let (_, plans) = shares::divide(&plan, &inputs, &[self.me], self.grid()).remove(0);
        drop(inputs);
        let (blocks, entry) = join(
            self.stage_blocks(hold, &plans, Some(owner)),
            self.stage_bytes(hold, 0, Entry::Batch(plan.batch).encode().into()),
        )
        .await;
        let share = Some(Share { ticket: hold.ticket, blocks: blocks?, entry: entry? });
        Ok(Reply::Merged(Box::new(Merged { spans, newest, left_out, share })))
    }

    async fn collect(
        self: &Rc<Self>,
        owner: RankId,
        Assignment { file, sources, .. }: &Assignment,
    ) -> Result<Vec<Input>, Failure> {
        let legs = sources.iter().map(|source| Leg {
            to: source.holder,
            request: Request::Describe(file.key, source.window),
        });
        let replies = self.call_all(legs.collect(), owner).await;
        let inputs = sources.iter().zip(replies).map(|(source, reached)| {
            match reached.map(|reached| reached.reply) {
                Ok(Reply::Described(described)) if described.from >= source.window.from => {
                    Ok(Input {
                        holder: source.holder,
                        offset: Offset::exactly(source.ahead),
                        late_before: source.late_before,
                        described,
                        digest: None,
                    })
                }
                other => Err(Failure::of(source.holder, other)),
            }
        });
        inputs.collect()
    }

    /// An entry's offset is decided with it, so writing it twice, or late, does no harm.
    pub(super) async fn write_entry(&self, file: File, head: Head, entry: Block) -> Result<()> {
        let extents = vec![(entry.offset, self.staged(&entry).await?)];
        let name = Name::item(file.key, Item::Head(head));
        self.store().run(Op::Write { name, create: false, extents }).await
    }
}
