//! The streams that this rank holds, and what it has heard of their files.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::env::Env;
use crate::format::frame::Moment;
use crate::journal::StreamInfo;
use crate::owner::Owners;
use crate::runtime::{Semaphore, Shared, Signal};
use crate::wire::Notice;
use crate::{Epoch, File, FileId, FileKey, RankId, Stamp, StreamId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Joining,
    /// With the last finished epoch that this rank has heard of.
    Joined(Epoch),
    /// The file no longer has the stream. Its records go to `lost+found`, unless nobody can want them.
    Gone { discard: bool },
}

#[derive(Clone, Copy, Default)]
pub struct State {
    pub status: Status,
    pub owner: Option<RankId>,
    /// See [`Notice::shared`].
    pub shared: bool,
    /// The file was truncated without this rank, which has yet to set its older records aside.
    pub voided: bool,
    /// For that truncation: where the older records end, and up to where they are saved in `lost+found`.
    pub void_to: u64,
    pub saved: Option<(Moment, u64)>,
    /// The rank that relayed the last notice.
    pub relay: Option<RankId>,
    /// Counts the cuts that have reached the member, and whether the last was of a crowd.
    pub cuts: u64,
    pub crowded: bool,
    /// A spill could not be read. Until then the stream is left out of cuts, so that others are merged.
    pub benched_until: Option<Stamp>,
    /// The spills before this position have been found whole, and no read of one has failed since.
    pub checked_to: u64,
}

#[derive(Default)]
pub struct Member {
    pub info: StreamInfo,
    pub(super) state: Shared<State>,
    /// Taken while records are being set aside, or their spills looked for.
    pub(super) saving: Semaphore,
    pub changed: Signal,
}

impl Member {
    pub fn file(&self) -> File {
        File { key: self.info.key, id: self.info.file }
    }

    pub(super) fn status(&self) -> Status {
        self.state.get().status
    }

    pub(super) fn epoch(&self) -> Option<Epoch> {
        if let Status::Joined(epoch) = self.status() { Some(epoch) } else { None }
    }
}

pub struct Members {
    env: Rc<Env>,
    owners: Rc<Owners>,
    table: Shared<BTreeMap<(FileKey, StreamId), Rc<Member>>>,
    /// Raised when one leaves.
    pub vacated: Signal,
}

impl Members {
    pub fn new(env: Rc<Env>, owners: Rc<Owners>) -> Self {
        Self { env, owners, table: Shared::default(), vacated: Signal::default() }
    }

    pub fn enrol(&self, info: StreamInfo) -> Rc<Member> {
        let known = info.file != FileId::default();
        let status = if known { Status::Joining } else { Status::Gone { discard: false } };
        let (key, state) = (info.key, Shared::new(State { status, ..State::default() }));
        let member = Rc::new(Member { info, state, ..Member::default() });
        self.table.with(|table| table.insert((key, member.info.id), member.clone()));
        member
    }

    pub(super) fn withdraw(&self, member: &Member) {
        self.table.with(|table| table.remove(&(member.info.key, member.info.id)));
        self.vacated.raise();
    }

    pub fn get(&self, key: FileKey, stream: StreamId) -> Option<Rc<Member>> {
        self.table.with(|table| table.get(&(key, stream)).cloned())
    }

    pub fn chosen(&self, chosen: impl Fn(&Member) -> bool) -> Vec<Rc<Member>> {
        self.table.with(|table| table.values().filter(|member| chosen(member)).cloned().collect())
    }

    pub fn any(&self, chosen: impl Fn(&Member) -> bool) -> bool {
        self.table.with(|table| table.values().any(|member| chosen(member)))
    }

    pub fn with_key(&self, key: FileKey) -> Vec<Rc<Member>> {
        self.table.with(|table| {
            let members = table.range((key, StreamId::default())..).map(|(_, member)| member);
            members.take_while(|member| member.info.key == key).cloned().collect()
        })
    }

    pub(super) fn of(&self, file: File) -> impl Iterator<Item = Rc<Member>> + use<> {
        self.with_key(file.key).into_iter().filter(move |member| member.file() == file)
    }

    /// A stream that is still part of `file`.
    pub(super) fn live(&self, file: File, stream: StreamId) -> Option<Rc<Member>> {
        let member = self.get(file.key, stream)?;
        (member.file() == file && !matches!(member.status(), Status::Gone { .. })).then_some(member)
    }

    /// The rank that relays this one's petitions, if any does.
    pub fn relay(&self, file: File) -> Option<RankId> {
        self.of(file).find_map(|member| member.state.get().relay)
    }

    /// Petitions go only to lower ids, so stale relays cannot form a circle.
    pub fn set_relay(&self, file: File, relay: Option<RankId>) {
        let relay = relay.filter(|relay| *relay < self.env.me);
        self.of(file).for_each(|member| member.state.with(|state| state.relay = relay));
    }

    pub fn take_notice(&self, notice: &Notice) {
        let &Notice { file, epoch, owner, len, shared, alone, ref streams } = notice;
        self.env.stage.finished(file, epoch);
        self.owners.heard_of(file, epoch);
        for member in self.of(file) {
            match (member.status(), streams.iter().find(|listed| listed.stream == member.info.id)) {
                (Status::Gone { .. }, _) | (Status::Joining, None) => {}
                (Status::Joined(known), _) if epoch < known => {}
                (Status::Joined(_), None) => self.lose(&member, false),
                (_, Some(listed)) => {
                    let (status, voided) = (Status::Joined(epoch), listed.voided.is_some());
                    member.state.with(|it| *it = State { status, owner, shared, voided, ..*it });
                    let current = (!voided).then_some((epoch, alone));
                    self.env.journal.advance(member.info.id, listed.mark, len, current);
                    member.changed.raise();
                }
            }
        }
    }

    /// Only on a proof that the file's state is gone, or on the word of a rank that had one.
    pub fn take_gone(&self, file: File, discard: bool) {
        self.env.stage.finished(file, Epoch(u64::MAX));
        self.owners.heard_of(file, Epoch(u64::MAX));
        for member in self.of(file) {
            // The owner cannot speak for a dead rank, or for a handle that its cut has missed.
            let stream = member.info.id;
            let in_use = || self.env.journal.backlog(stream).is_some_and(|it| it.in_use);
            self.lose(&member, discard && stream.rank == self.env.me && !in_use());
        }
    }

    pub(super) fn lose(&self, member: &Member, discard: bool) {
        if !matches!(member.status(), Status::Gone { .. }) {
            member.state.with(|it| (it.status, it.voided) = (Status::Gone { discard }, false));
            self.env.journal.condemn(member.info.id, self.env.runtime.now());
            member.changed.raise();
        }
    }
}
