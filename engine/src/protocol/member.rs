//! A member: sees to it that one of this rank's streams gets merged, and leaves the file when it is done.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;

use super::message::{Ask, File, Notice, Purpose};
use super::petition::Branch;
use super::runtime::{Semaphore, Signal, backoff};
use super::{Action, Core, Incident};
use crate::format::frame::Moment;
use crate::journal::StreamInfo;
use crate::store::Proof;
use crate::{Epoch, Error, FileId, FileKey, RankId, Result, Stamp, StreamId};

/// How often to look whether a `write` that the kernel split has returned.
const CALL_POLL: Duration = Duration::from_millis(5);

/// Epochs in a row that may leave a stream out before a sync gives up.
const MAX_FRUITLESS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Joining,
    /// With the last finished epoch that this rank has heard of.
    Joined(Epoch),
    /// The file no longer has the stream. Its records go to `lost+found`, unless nobody can want them.
    Gone {
        discard: bool,
    },
}

pub struct Membership {
    pub info: StreamInfo,
    pub status: Cell<Status>,
    pub owner: Cell<Option<RankId>>,
    shared: Cell<bool>,
    /// The file was truncated without this rank, which has yet to set its older records aside.
    pub voided: Cell<bool>,
    /// For that truncation: the position up to which records are saved in `lost+found`.
    pub saved: Cell<Option<(Moment, u64)>>,
    pub saving: Semaphore,
    pub changed: Signal,
    pub branch: Branch,
}

impl Membership {
    pub fn file(&self) -> File {
        File { key: self.info.key, id: self.info.file }
    }
}

impl Core {
    pub(super) fn enrol(&self, info: StreamInfo) -> Rc<Membership> {
        let status = if info.file == FileId::default() {
            Status::Gone { discard: false }
        } else {
            Status::Joining
        };
        let member = Rc::new(Membership {
            info,
            status: Cell::new(status),
            owner: Cell::new(None),
            shared: Cell::new(false),
            voided: Cell::new(false),
            saved: Cell::new(None),
            saving: Semaphore::new(1),
            changed: Signal::default(),
            branch: Branch::default(),
        });
        self.members.borrow_mut().insert((member.info.key, member.info.id), member.clone());
        self.runtime.act(Action::Membership { key: member.info.key, joined: true });
        member
    }

    pub(super) fn withdraw(&self, member: &Membership) {
        let key = member.info.key;
        self.members.borrow_mut().remove(&(key, member.info.id));
        if self.members_of(key).is_empty() {
            self.runtime.act(Action::Membership { key, joined: false });
        }
        self.vacated.raise();
    }

    pub(super) fn members_of(&self, key: FileKey) -> Vec<Rc<Membership>> {
        let members = self.members.borrow();
        let of_file =
            members.range((key, StreamId::default())..).take_while(|((other, _), _)| *other == key);
        of_file.map(|(_, member)| member.clone()).collect()
    }

    pub(super) fn wake_members(&self) {
        for woken in self.journal.take_woken() {
            if let Some(member) = self.members.borrow().get(&woken) {
                member.changed.raise();
            }
        }
    }

    pub(super) fn take_notice(&self, notice: &Notice) {
        self.holds.finished(notice.file, notice.epoch);
        if let Some(desk) = self.desks.borrow().get(&notice.file.key) {
            desk.heard_of(notice.file.id, notice.epoch);
        }
        for member in
            self.members_of(notice.file.key).iter().filter(|member| member.file() == notice.file)
        {
            let listed = notice.streams.iter().find(|listed| listed.stream == member.info.id);
            match (member.status.get(), listed) {
                (Status::Gone { .. }, _) | (Status::Joining, None) => continue,
                (Status::Joined(known), _) if notice.epoch < known => continue,
                (Status::Joined(_), None) => self.lose(member, false),
                (_, Some(listed)) => {
                    member.status.set(Status::Joined(notice.epoch));
                    member.owner.set(notice.owner);
                    member.shared.set(notice.shared);
                    member.voided.set(listed.voided.is_some());
                    let current = listed.voided.is_none().then_some(notice.epoch);
                    self.journal.advance(member.info.id, listed.mark, notice.len, current);
                    member.changed.raise();
                }
            }
        }
    }

    pub(super) fn found_gone(&self, file: File, discard: bool, _: Proof) {
        self.take_gone(file, discard);
    }

    /// On the word of a rank that had the proof.
    pub(super) fn take_gone(&self, file: File, discard: bool) {
        self.holds.release(file, |_| true);
        if let Some(desk) = self.desks.borrow().get(&file.key) {
            desk.heard_of(file.id, Epoch(u64::MAX));
        }
        for member in self.members_of(file.key).iter().filter(|member| member.file() == file) {
            self.lose(member, discard);
        }
    }

    fn lose(&self, member: &Membership, discard: bool) {
        if !matches!(member.status.get(), Status::Gone { .. }) {
            member.status.set(Status::Gone { discard });
            member.voided.set(false);
            self.journal.condemn(member.info.id, self.now());
            member.changed.raise();
        }
    }

    /// Takes the next step towards merging a stream, and tells writers to a full journal how it went.
    async fn step(self: &Rc<Self>, member: &Membership, ask: Ask) -> Result<()> {
        let outcome = match member.status.get() {
            Status::Joining => {
                self.ask(member.file(), Ask::Join(member.info.id)).await.map(|joined| {
                    if !joined {
                        self.lose(member, false);
                    } else if member.info.id.rank != self.me {
                        let (name, rank) = (self.name_of(member.info.key), member.info.id.rank);
                        self.note(
                            Incident::Recovery,
                            format_args!("merging what the dead rank {rank:?} left for {name}"),
                        );
                    }
                })
            }
            Status::Joined(_) => self.ask(member.file(), ask).await.map(drop),
            Status::Gone { discard } => Box::pin(self.set_aside(member, discard)).await,
        };
        if let Err(error) = &outcome {
            self.report(error);
        }
        self.journal.set_error(member.info.id, outcome.clone().err());
        outcome
    }

    /// Returns when the records that a stream has now are on the backing's stable storage.
    pub(super) async fn sync_stream(self: &Rc<Self>, member: &Membership) -> Result<()> {
        let stream = member.info.id;
        // A recovered stream learns where it ends by joining.
        if member.status.get() == Status::Joining && stream.rank != self.me {
            self.step(member, Ask::Join(stream)).await?;
        }
        let Some(target) = self.journal.backlog(stream).map(|backlog| backlog.end) else {
            return Ok(());
        };
        for attempt in 0..MAX_FRUITLESS {
            // Cuts leave the stream out while its older records are being set aside.
            drop(member.saving.acquire(1).await);
            if self
                .journal
                .backlog(stream)
                .is_none_or(|backlog| backlog.sealed == 0 || backlog.merged >= target)
            {
                return Ok(());
            }
            if attempt > 1 {
                self.runtime.sleep(backoff(attempt - 2)).await;
            }
            self.step(member, Ask::Barrier(Purpose::Sync)).await?;
        }
        Err(Error::new(Errno::IO, "the file's owner keeps leaving this rank's records out"))
    }

    /// Runs for as long as the stream does.
    pub(super) async fn tend_stream(self: Rc<Self>, member: Rc<Membership>) {
        let (stream, settings) = (member.info.id, &self.settings);
        let recovered = stream.rank != self.me;
        let mut failures = 0;
        // When the oldest pending record was first seen, with the mark at that time.
        let mut waiting: Option<(Stamp, u64)> = None;
        // When the stream was first seen to have no handle, with the number of opens by that time.
        let mut closed: Option<(Stamp, u64)> = None;
        while let Some(backlog) = self.journal.backlog(stream) {
            let (now, status) = (self.now(), member.status.get());
            if let Some((since, _)) =
                waiting.take_if(|(_, merged)| *merged != backlog.merged || backlog.sealed == 0)
            {
                self.count(since, |counters, ns| counters.merge_delay_ns = ns);
            }
            let hasty = recovered || backlog.pressed || !matches!(status, Status::Joined(_));
            let due = if backlog.sealed > 0 || member.voided.get() || status == Status::Joining {
                let (since, _) = *waiting.get_or_insert((now, backlog.merged));
                let due =
                    since + if member.shared.get() { settings.interval } else { settings.linger };
                let urgent = hasty || member.voided.get() || backlog.sealed >= settings.stripe;
                if urgent || now >= due {
                    let failed = self.step(&member, Ask::Merge { urgent }).await.is_err();
                    let stuck = self
                        .journal
                        .backlog(stream)
                        .is_some_and(|after| after.merged == backlog.merged);
                    failures = if failed || stuck { failures + 1 } else { 0 };
                    if failed || failures > 2 {
                        self.runtime.sleep(backoff(failures)).await;
                    }
                    continue;
                }
                self.journal.watch(stream, settings.stripe.max(backlog.pending + 1), false);
                due
            } else if backlog.pending > 0 {
                now + CALL_POLL
            } else if backlog.in_use {
                self.journal.watch(stream, 1, true);
                member.changed.wait().await;
                continue;
            } else {
                let (since, _) = *closed.insert(
                    closed
                        .filter(|(_, opens)| *opens == backlog.opens)
                        .unwrap_or((now, backlog.opens)),
                );
                if (hasty || now >= since + settings.linger) && self.journal.retire(stream) {
                    // The next cut finds the stream closed. If this one fails, a later one will.
                    if !matches!(status, Status::Gone { .. }) {
                        // No notice would tell this rank how a petition went.
                        member.branch.relay.set(None);
                        let _ = self.ask(member.file(), Ask::Merge { urgent: hasty }).await;
                    }
                    break;
                }
                self.journal.watch(stream, 1, false);
                (since + settings.linger).max(now + CALL_POLL)
            };
            self.runtime.wait_until(due, &member.changed).await;
        }
        self.withdraw(&member);
    }
}
