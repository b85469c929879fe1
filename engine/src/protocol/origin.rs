//! Answers an owner's cut, and sets aside the records that can no longer join their file.

use std::rc::Rc;

use super::member::{Membership, Status};
use super::message::{Cut, CutStream, Described, Notice, Standing};
use super::{Core, Incident, MAX_BLOCK};
use crate::backing::Op;
use crate::format::frame::Moment;
use crate::format::layout::Name;
use crate::{Error, Result, Stamp};

impl Core {
    /// A stream that cannot be described now is left out, like that of a rank that did not answer.
    /// Also gives the answer to the fence.
    pub(super) async fn answer_cut(self: &Rc<Self>, cut: Cut) -> (Vec<Described>, bool) {
        let quiet = cut.fence.is_none_or(|epoch| self.holds.fence(cut.file, epoch));
        let mut origins = Vec::new();
        for stream in &cut.streams {
            match self.describe(&cut, stream).await {
                Ok(described) => origins.extend(described),
                Err(error) => self.report(&error),
            }
        }
        (origins, quiet)
    }

    async fn describe(
        self: &Rc<Self>,
        cut: &Cut,
        &CutStream { stream, mark, voided }: &CutStream,
    ) -> Result<Option<Described>> {
        let mut described = Described {
            stream,
            host: String::new(),
            standing: Standing::Closed,
            from: mark,
            records: Vec::new(),
            more: None,
        };
        let member = self.members.borrow().get(&(cut.file.key, stream)).cloned();
        let live = |member: &Rc<Membership>| {
            member.file() == cut.file && !matches!(member.status.get(), Status::Gone { .. })
        };
        let Some(member) = member.filter(live) else { return Ok(Some(described)) };
        member.branch.cuts.update(|count| count + 1);
        member.branch.crowded.set(false);
        if cut.terms.hurry && self.journal.retire(stream) {
            member.changed.raise();
            return Ok(Some(described));
        }
        if let Some(moment) = voided {
            // Only one cut waits for that, since this rank's view of the backing may hang.
            if member.saving.is_taken() {
                return Ok(None);
            }
            described.from = self.void(&member, mark, moment).await?;
        }
        // Held bytes are stamped with this, and later records can have no earlier stamp.
        let until = if cut.terms.seal_held { cut.until.min(self.now()) } else { cut.until };
        let Some(to) = self.journal.cut(stream, mark, until, cut.terms.seal_held) else {
            return Ok(Some(described));
        };
        let in_use = self.journal.backlog(stream).is_some_and(|backlog| backlog.in_use);
        described.standing = if in_use { Standing::Open } else { Standing::Idle };
        match cut.terms.limit {
            None => described.from = described.from.max(to),
            Some((records, bytes)) => {
                let run =
                    self.journal.describe(stream, described.from, to, records as usize, bytes);
                (described.from, described.records, described.more) =
                    (run.from, run.records, run.more);
            }
        }
        if !described.records.is_empty() {
            described.host.clone_from(&member.info.host.name);
        }
        Ok(Some(described))
    }

    /// Saves the records from before a truncation that this rank missed, and gives the position after them.
    async fn void(self: &Rc<Self>, member: &Membership, mark: u64, moment: Moment) -> Result<u64> {
        let _alone = member.saving.acquire(1).await;
        let stream = member.info.id;
        if let Some((_, saved)) = member.saved.get().filter(|(of, _)| *of == moment) {
            return Ok(saved.max(mark));
        }
        // If the moment cannot be placed on this clock, any record so far may be older than it.
        let heard = self.now();
        let until = if stream.rank != self.me {
            Stamp::MAX
        } else {
            self.calibrate(moment.clock).await.map_or(heard, |offset| offset.to_ours(moment.stamp))
        };
        let to = self.journal.cut(stream, mark, until, false).unwrap_or(mark).max(mark);
        self.save(member, mark, to, "was truncated").await?;
        member.saved.set(Some((moment, to)));
        Ok(to)
    }

    pub(super) fn take_unwritten(&self, notice: &Notice) {
        for &CutStream { stream, mark, .. } in
            notice.streams.iter().filter(|it| it.stream.rank == self.me)
        {
            let len = self
                .journal
                .backlog(stream)
                .map_or(0, |backlog| mark.saturating_sub(backlog.merged));
            if len > 0 {
                let name = self.name_of(notice.file.key);
                let message = format!(
                    "{name} was truncated from outside during a merge; {len} bytes are in .plait/lost+found"
                );
                self.journal.losses.note(notice.file.key, len, message);
            }
        }
    }

    /// Empties a stream that its file no longer has.
    pub(super) async fn set_aside(&self, member: &Membership, discard: bool) -> Result<()> {
        let _alone = member.saving.acquire(1).await;
        if !discard {
            self.save(member, 0, u64::MAX, "was removed, or its state or journal is damaged,")
                .await?;
        }
        self.journal.release(member.info.id, u64::MAX);
        Ok(())
    }

    /// Copies records to `lost+found`. Doing it again writes the same bytes to the same names.
    async fn save(
        &self,
        member: &Membership,
        from: u64,
        to: u64,
        what_happened: &str,
    ) -> Result<()> {
        let stream = member.info.id;
        for span in self.journal.spans(stream, from, to) {
            let detail = format_args!("{:.16}.{}.{}", stream.rank, stream.serial, span.start);
            let name = Name::lost(&member.info.path, detail);
            for at in span.clone().step_by(MAX_BLOCK as usize) {
                let len = MAX_BLOCK.min(span.end - at);
                let _memory = self.buffers.acquire(len).await;
                let extents =
                    vec![(at - span.start, self.journal.read(stream, at, len as usize)?.into())];
                self.store().run(Op::Write { name: name.clone(), create: true, extents }).await?;
            }
            let len = span.end - span.start;
            let message = self.found_lost(&member.info.path, what_happened, &name, len).await?;
            if stream.rank == self.me {
                self.journal.losses.note(member.info.key, len, message);
            }
        }
        Ok(())
    }

    /// Makes a new file in `lost+found` durable, and reports it. Gives the report.
    pub(super) async fn found_lost(
        &self,
        path: &[u8],
        what_happened: &str,
        name: &Name,
        len: u64,
    ) -> Result<String> {
        self.store().run(Op::SyncName(name.clone())).await?;
        let path = String::from_utf8_lossy(path);
        let message = format!("{path:?} {what_happened} before a merge; {len} bytes are in {name}");
        self.note(Incident::SetAside, format_args!("{message}"));
        let mut status = self.status.borrow_mut();
        status.counters.lost_bytes += len;
        status.last_error = Some(Error::damaged(&message));
        Ok(message)
    }
}
