//! Opening a file for appending: finds this rank's stream for it, or starts one and joins.

use std::rc::Rc;

use super::member::{Membership, Status};
use super::message::{Ask, CutStream, File, Notice};
use super::owner::Job;
use super::{Core, Outcome};
use crate::backing::{Anchor, Op};
use crate::format::envelope::Enveloped;
use crate::format::frame::{Member, Pin, State};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item, Phase};
use crate::journal::StreamInfo;
use crate::store::Known;
use crate::{Epoch, Error, FileId, FileKey, Result, StreamId};

impl Core {
    pub(super) async fn open(self: &Rc<Self>, anchor: &Anchor) -> Result<Outcome> {
        let attempt = async || match self.store().locate_to_place(anchor.inode).await? {
            // Handles on a moved file's old and new inodes must end up with one stream.
            found @ Some((key, _)) if key.0 != anchor.inode => {
                self.in_turn(key.0, self.try_open(anchor, found)).await
            }
            found => self.try_open(anchor, found).await,
        };
        self.in_turn(anchor.inode, self.restarting(attempt)).await
    }

    async fn in_turn<T>(&self, inode: u64, joining: impl Future<Output = T>) -> T {
        while !self.joining.borrow_mut().insert(inode) {
            self.vacated.wait().await;
        }
        let outcome = joining.await;
        self.joining.borrow_mut().remove(&inode);
        self.vacated.raise();
        outcome
    }

    async fn try_open(
        self: &Rc<Self>,
        anchor: &Anchor,
        found: Option<(FileKey, Head)>,
    ) -> Result<Option<Outcome>> {
        let file = match found {
            Some((key, head)) => File { key, id: head.id },
            None => {
                let random =
                    u128::from(self.runtime.random()) << 64 | u128::from(self.runtime.random());
                File { key: FileKey(anchor.inode), id: FileId(self.me.0 ^ random) }
            }
        };
        let opened = |stream| Outcome::Opened { key: file.key, stream };
        if let Some((_, head)) = found
            && let Some(stream) = self.journal.rejoin(file.key, file.id)
        {
            let caught_up = self.catch_up(file, head, stream).await;
            if caught_up != Ok(true) {
                self.journal.close(stream, u64::MAX, self.now());
            }
            return Ok(caught_up?.then(|| opened(stream)));
        }
        // What an earlier incarnation appended comes first.
        let mut earlier = self.members_of(file.key);
        earlier.retain(|member| member.file() == file);
        self.sync(earlier).await?;

        let member =
            self.enrol(self.journal.start_stream(self.me, file.key, file.id, &anchor.path));
        let stream = member.info.id;
        let joined = match found {
            Some(_) => self.route(file, Job::Ask(Ask::Join(stream)), Some(anchor)).await.map(drop),
            None => self.create(file, anchor, &member).await,
        };
        if joined.is_err() || !matches!(member.status.get(), Status::Joined(_)) {
            self.journal.condemn(stream, self.now());
            self.journal.retire(stream);
            self.withdraw(&member);
            return joined.map(|()| None);
        }
        self.journal.publish(file.key, stream);
        self.spawn(|core| core.tend_stream(member));
        Ok(Some(opened(stream)))
    }

    async fn create(&self, file: File, anchor: &Anchor, member: &Membership) -> Result<()> {
        if let Some(len) = self.create_state(anchor, &member.info).await? {
            let streams = vec![CutStream { stream: member.info.id, mark: 0, voided: None }];
            self.take_notice(&Notice {
                file,
                epoch: Epoch::default(),
                owner: None,
                len,
                shared: false,
                streams,
            });
        }
        Ok(())
    }

    /// Gives a file its first state: at rest, with `stream` as its one member. Gives the file's length,
    /// or None if another rank was first.
    async fn create_state(&self, anchor: &Anchor, stream: &StreamInfo) -> Result<Option<u64>> {
        let (store, epoch) = (self.store(), Epoch::default());
        let pin = Pin { inode: anchor.inode, epoch, nonce: self.runtime.random() };
        let head = Item::Head(Head {
            id: stream.file,
            epoch,
            rank: self.me,
            at: 0,
            phase: Phase::Resting,
        });
        let mut len = 0;
        let fill = async |dir: &Name| {
            len = match store.pin(anchor, &dir.join(Item::Pin(pin))).await? {
                Known::Yes(stat) => stat.size,
                Known::No(proof) => return Err(Error::nameless(proof)),
            };
            let snapshot = Entry::Snapshot(State {
                id: stream.file,
                epoch,
                inode: anchor.inode,
                birth: anchor.birth,
                path: anchor.path.clone(),
                pin: Some(pin),
                len,
                index_len: 0,
                indexed: false,
                members: vec![Member::new(stream.id)],
                unconfirmed: Vec::new(),
                edits: Vec::new(),
            });
            let extents = vec![(0, snapshot.encode().into())];
            store.run(Op::Write { name: dir.join(head), create: true, extents }).await
        };
        let placed =
            store.place_state((stream.key, self.temp()), &[head, Item::Pin(pin)], fill).await?;
        Ok(placed.then_some(len))
    }

    /// Learns of any truncation that this rank has missed, so that new records are not taken for older.
    async fn catch_up(self: &Rc<Self>, file: File, head: Head, stream: StreamId) -> Result<bool> {
        let Some(member) = self.members.borrow().get(&(file.key, stream)).cloned() else {
            return Ok(false);
        };
        let current = || {
            matches!(member.status.get(), Status::Joined(known) if known >= head.epoch)
                && !member.voided.get()
        };
        if !current() {
            drop(member.saving.acquire(1).await);
            self.ask(file, Ask::Merge { urgent: true }).await?;
        }
        Ok(current())
    }
}
