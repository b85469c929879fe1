//! An epoch before it is decided: the head's state, and each change that can be made to it.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::summary::{Input, Standing, Summary};
use crate::clock::Estimate;
use crate::error::Hindrance;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Block, Frame, Member, Moment, State, Unconfirmed, Unstaged, Work};
use crate::format::index::Entry;
use crate::format::listing::Phase;
use crate::{Date, RankId, Stamp, StreamId};

pub struct Proposed {
    pub state: State,
    pub work: Work,
    /// What is to be added to the index, in order.
    pub rows: Vec<Rows>,
    /// Set instead of `rows` when an unfinished epoch's are taken over.
    pub index: Option<Block>,
    pub progress: Progress,
    /// Some member answered the cut, and stays.
    pub attended: bool,
    /// A limit left records out.
    pub partial: bool,
    /// The index is told that the file was cut short.
    pub truncates: bool,
    /// The `mtime` that the file gets once it is written. With none it keeps the time of that write.
    pub date: Option<Date>,
    /// Of the shares so far, and the members as they were before those.
    pub(super) unstaged: Vec<Unstaged>,
    pub(super) before: Vec<Member>,
}

/// What a cut, and the epoch that came of it, achieved.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The cut's number.
    pub cut: u64,
    /// Every record that reachable ranks took before this time is in the epoch.
    pub complete_to: Stamp,
    /// The file has no name left.
    pub removed: bool,
    /// A rank that answered, and yet could not offer all of its records.
    pub withheld: Option<(RankId, Hindrance)>,
}

/// Encoded index entries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rows {
    /// For the owner to stage with the frame.
    Inline(Bytes),
    /// The owner chooses the block's offset.
    Staged(Block),
}

/// What a builder has staged for one range of time, or for one part of a round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Share {
    /// For each source: the position and length of what was taken.
    pub spans: Vec<(u64, u64)>,
    /// The time of the newest record in it, and of the oldest that a limit left out.
    pub newest: Option<Stamp>,
    pub left_out: Option<Stamp>,
    pub blocks: Vec<Block>,
    pub unstaged: Vec<Unstaged>,
    pub rows: Option<Rows>,
}

/// A rank's reply to a cut.
pub struct Heard {
    pub clock: Estimate,
    pub until: Stamp,
    pub streams: Vec<Summary>,
    /// It has no write under way for the epochs that it was fenced from.
    pub quiet: bool,
    pub withheld: Option<Hindrance>,
}

impl Proposed {
    /// The next epoch, so far with no change except that it gives up on the last one's `unconfirmed` writers.
    pub fn after(state: &State, unconfirmed: &[RankId]) -> Self {
        let mut next = State { epoch: state.epoch.next(), ..state.clone() };
        next.unconfirmed.retain(|writer| !unconfirmed.contains(&writer.rank));
        next.unconfirmed
            .extend(unconfirmed.iter().map(|&rank| Unconfirmed { rank, epoch: state.epoch }));
        let (rows, index, progress, attended, partial, truncates, date) = Default::default();
        Self {
            state: next,
            work: Work::None,
            rows,
            index,
            progress,
            attended,
            partial,
            truncates,
            date,
            unstaged: Vec::new(),
            before: Vec::new(),
        }
    }

    /// Takes over the unfinished work of the frame that it follows.
    pub fn repeat(&mut self, frame: &Frame) {
        (self.work, self.index) = (frame.work.clone(), frame.index);
    }

    /// Gives the records of the frame that it follows back to their streams. The main file is `size` long,
    /// and must move.
    pub fn undo(&mut self, frame: &Frame, size: u64) {
        let undoable = frame.members_before().zip(frame.work.appended().and_then(<[_]>::first));
        let (members, first) = undoable.expect("only an append has unstaged bytes");
        self.state.members = members;
        self.truncate(first.offset.min(size));
    }

    pub fn changes(&self, current: &State) -> bool {
        !self.rows.is_empty() || *current != State { epoch: current.epoch, ..self.state.clone() }
    }

    pub fn index(&mut self, entry: &Entry) {
        self.add_rows(Rows::Inline(entry.encode().into()));
    }

    /// Neighbours that the owner stages become one block, and so one write to the index.
    pub fn add_rows(&mut self, rows: Rows) {
        match (self.rows.last_mut(), rows) {
            (Some(Rows::Inline(last)), Rows::Inline(more)) => {
                let mut both = Vec::from(std::mem::take(last));
                both.extend_from_slice(&more);
                *last = both.into();
            }
            (_, rows) => self.rows.push(rows),
        }
    }

    /// Where the next entry would go in the index.
    pub fn index_end(&self) -> u64 {
        let len = |rows: &Rows| match rows {
            Rows::Inline(bytes) => bytes.len() as u64,
            Rows::Staged(block) => block.len.into(),
        };
        self.state.index_len + self.rows.iter().map(len).sum::<u64>()
    }

    /// The file is, or is to be, cut to `len` bytes.
    pub fn truncate(&mut self, len: u64) {
        (self.state.len, self.truncates) = (len, true);
        self.state.indexed &= len > 0;
        self.index(&Entry::Truncate { len });
    }

    /// Adds the streams that are new. Gives those that a rank other than their holder has recovered.
    pub fn join(&mut self, joins: &[(StreamId, RankId)]) -> BTreeMap<StreamId, RankId> {
        let (members, mut resumed) = (&mut self.state.members, BTreeMap::new());
        let mut holders: BTreeMap<_, _> = members.iter().map(|it| (it.stream, it.holder)).collect();
        for &(stream, from) in joins {
            match holders.get(&stream) {
                None if stream.rank == from => {
                    holders.insert(stream, from);
                    members.push(Member::new(stream));
                }
                Some(&holder) if holder != from && !self.progress.removed => {
                    _ = resumed.insert(stream, from)
                }
                _ => {}
            }
        }
        resumed
    }

    /// Brings the members up to date with a cut, and gives an input for each that answered and stays.
    /// Those past the first `known` have just joined. No record that is merged so far is after `newest`.
    pub fn hear(
        &mut self,
        mut heard: BTreeMap<RankId, Heard>,
        (known, resumed): (usize, &BTreeMap<StreamId, RankId>),
        has_departed: impl Fn(RankId) -> bool,
        newest: Stamp,
    ) -> Vec<Input> {
        let quiet = |rank| heard.get(&rank).is_some_and(|it| it.quiet) || has_departed(rank);
        self.state.unconfirmed.retain(|writer| !quiet(writer.rank));
        let hindered = heard.iter().filter_map(|(rank, it)| Some((*rank, it.withheld?)));
        self.progress.withheld = hindered.max_by_key(|(_, hindrance)| *hindrance);
        self.attended |= self.progress.withheld.is_some();
        let (mut inputs, members) = (Vec::new(), std::mem::take(&mut self.state.members));
        for (count, mut member) in members.into_iter().enumerate() {
            let Member { stream, holder, .. } = member;
            let resumer = resumed.get(&stream).filter(|rank| heard.contains_key(rank));
            let answer = heard.get_mut(&holder).and_then(|heard| {
                let place = heard.streams.iter().position(|summary| summary.stream == stream)?;
                Some((heard.clock, heard.until, heard.streams.swap_remove(place)))
            });
            match (resumer, answer) {
                // Its new holder answers for it from the next epoch on, when the mark can no longer be stale.
                (Some(rank), _) => {
                    (member.holder, member.missed, self.attended) = (*rank, true, true)
                }
                // A rank joins only if it answers, so a stray copy of an old request changes nothing.
                (None, None) if count >= known || has_departed(holder) => continue,
                (None, None) => {}
                (None, Some((.., summary))) if summary.standing == Standing::Closed => continue,
                (None, Some((clock, until, summary))) => {
                    (member.mark, member.voided) = (member.mark.max(summary.from), None);
                    self.attended = true;
                    let late_before = match member.missed {
                        false => Stamp::MIN,
                        // Recovered stamps come by way of the wall clock, which may have stepped.
                        true if holder != stream.rank => Stamp::MAX,
                        true => newest,
                    };
                    let member = self.state.members.len();
                    inputs.push(Input { member, holder, clock, until, late_before, summary });
                }
            }
            self.state.members.push(member);
        }
        inputs
    }

    /// Adds the next share, whose spans are of these members. Says whether it starts where the last one
    /// ended, in the file and in every stream.
    pub fn append(&mut self, members: &[usize], share: Share) -> bool {
        let Share { spans, blocks, unstaged, rows, .. } = share;
        if self.work == Work::None {
            self.before.clone_from(&self.state.members);
        }
        self.unstaged.extend(unstaged);
        let (state, mut fits) = (&mut self.state, spans.len() == members.len());
        for (&member, (from, len)) in members.iter().zip(spans) {
            fits &= from == state.members[member].mark;
            state.members[member].mark += len;
        }
        for block in &blocks {
            fits &= block.offset == state.len;
            state.len += u64::from(block.len);
        }
        let Some(rows) = rows else { return fits };
        state.indexed = true;
        self.add_rows(rows);
        match &mut self.work {
            Work::AppendRanges { blocks: earlier, .. } => earlier.extend(blocks),
            work => *work = Work::AppendRanges { blocks, entries: Vec::new() },
        }
        fits
    }

    /// Notes who is behind, now that the shares are in. Records from `left_out` on are in none of them.
    pub fn account(&mut self, inputs: &[Input], left_out: Option<Stamp>) {
        if let Some(left_out) = left_out {
            let error = inputs.iter().map(|input| input.clock.error()).max().unwrap_or_default();
            let complete_to = &mut self.progress.complete_to;
            *complete_to = left_out.shifted(-1 - error.as_nanos() as i64).min(*complete_to);
            self.partial = true;
        }
        if self.work == Work::None {
            return;
        }
        // Late records are news to whoever has looked at the file since they were appended.
        let dates = inputs.iter().filter(|input| input.bytes() > 0);
        let dates = dates.map(|it| it.summary.date.filter(|_| it.late_before == Stamp::MIN));
        self.date = dates.reduce(|a, b| a.zip(b).map(|(a, b)| a.max(b))).flatten();
        let mut answered = inputs.iter().peekable();
        for (number, member) in self.state.members.iter_mut().enumerate() {
            let behind = |input: &Input| {
                member.mark < input.summary.from + input.bytes() || input.summary.more.is_some()
            };
            let input = answered.next_if(|input| input.member == number);
            member.missed = input.is_none_or(|input| member.missed && behind(input));
        }
    }

    /// Leaves word for the members that missed a truncation, at the moment that `when` gives for each.
    pub fn void_absent(&mut self, inputs: &[Input], when: impl Fn(RankId) -> Moment) {
        let mut answered = inputs.iter().peekable();
        for (number, member) in self.state.members.iter_mut().enumerate() {
            if answered.next_if(|input| input.member == number).is_none() {
                member.voided = Some(when(member.holder));
            }
        }
    }

    /// The frame, given the staged block of each of `rows`, and the phase of a head that names it.
    pub fn frame(
        &self,
        mut entries: Vec<Block>,
        parent: RankId,
        writers: Vec<RankId>,
    ) -> (Frame, Phase) {
        let (mut state, mut work) = (self.state.clone(), self.work.clone());
        for entry in &mut entries {
            entry.offset = state.index_len;
            state.index_len += u64::from(entry.len);
        }
        let index = entries.pop().or(self.index);
        if let Work::AppendRanges { blocks, entries: earlier } = &mut work {
            earlier.extend(entries);
            if !self.unstaged.is_empty() {
                let both = self.before.iter().zip(&state.members);
                let raised = both.filter(|(old, new)| old.mark < new.mark);
                work = Work::AppendOnce {
                    blocks: std::mem::take(blocks),
                    entries: std::mem::take(earlier),
                    unstaged: self.unstaged.clone(),
                    before: raised.map(|(old, _)| old.clone()).collect(),
                };
            }
        }
        let phase = match work.appended() {
            Some([first, ..]) => Phase::Writing { written: first.offset },
            None if work == Work::None && index.is_none() => Phase::Done,
            _ => Phase::Writing { written: state.len },
        };
        (Frame { state, parent, work, index, writers }, phase)
    }
}
