//! Opening a file for appending: finds this rank's stream for it, or starts one and joins.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures::future::join;

use super::route::Router;
use super::tend::{sync_all, tend};
use crate::command::Outcome;
use crate::env::Env;
use crate::format::envelope::Enveloped;
use crate::format::frame::{Member, Pin, State};
use crate::format::index::Entry;
use crate::format::layout::Name;
use crate::format::listing::{Head, Item};
use crate::runtime::{Shared, Signal};
use crate::store::{Anchor, Known, Op};
use crate::wire::{Ask, Job, Notice};
use crate::{Epoch, File, FileId, FileKey, Result, StreamId};

pub struct Opener {
    router: Rc<Router>,
    /// The inodes that are being joined, which one handle does at a time.
    joining: Shared<BTreeSet<u64>>,
    joined: Signal,
}

impl Opener {
    pub fn new(router: Rc<Router>) -> Self {
        Self { router, joining: Shared::default(), joined: Signal::default() }
    }

    pub async fn open(&self, anchor: &Anchor) -> Result<Outcome> {
        let env = &self.router.env;
        let attempt = async || match env.disk.store().locate_to_place(anchor.inode).await? {
            // Handles on a moved file's old and new inodes must end up with one stream.
            found @ Some((File { key, .. }, _)) if key.0 != anchor.inode => {
                self.in_turn(key.0, self.try_open(anchor, found)).await
            }
            found => self.try_open(anchor, found).await,
        };
        self.in_turn(anchor.inode, env.runtime.restarting(attempt)).await
    }

    async fn in_turn<T>(&self, inode: u64, joining: impl Future<Output = T>) -> T {
        self.joined.until(|| self.joining.with(|joining| joining.insert(inode))).await;
        let outcome = joining.await;
        self.joining.with(|joining| joining.remove(&inode));
        self.joined.raise();
        outcome
    }

    async fn try_open(
        &self,
        anchor: &Anchor,
        found: Option<(File, Head)>,
    ) -> Result<Option<Outcome>> {
        let (router, Env { me, journal, runtime, .. }) = (&self.router, &*self.router.env);
        let file = found.map(|(file, _)| file).unwrap_or_else(|| {
            let random = u128::from(runtime.random()) << 64 | u128::from(runtime.random());
            File { key: FileKey(anchor.inode), id: FileId(me.0 ^ random) }
        });
        let opened = |stream| Outcome::Opened { key: file.key, stream };
        if let Some((_, head)) = found
            && let Some(stream) = journal.rejoin(file.key, file.id)
        {
            let caught_up = self.catch_up(file, head, stream).await;
            if caught_up != Ok(true) {
                journal.close(stream, u64::MAX, runtime.now());
            }
            return Ok(caught_up?.then(|| opened(stream)));
        }
        // What an earlier incarnation appended comes first.
        sync_all(router, router.members.of(file).collect()).await?;

        let member =
            router.members.enrol(journal.start_stream(*me, file.key, file.id, &anchor.path));
        let stream = member.info.id;
        let joined = match found {
            Some(_) => {
                router.route(file, Job::Ask(Ask::Join(stream)), Some(anchor)).await.map(drop)
            }
            None => self.create(file, anchor, Member::new(stream)).await,
        };
        if joined.is_err() || member.epoch().is_none() {
            journal.condemn(stream, runtime.now());
            journal.retire(stream);
            router.members.withdraw(&member);
            return joined.map(|()| None);
        }
        journal.publish(file.key, stream);
        runtime.spawn(tend(router.clone(), member));
        Ok(Some(opened(stream)))
    }

    /// Gives a file its first state, unless another rank is first: at rest, with one member.
    async fn create(&self, file: File, anchor: &Anchor, member: Member) -> Result<()> {
        let (env, epoch, mut len) = (&self.router.env, Epoch::default(), 0);
        let (store, streams) = (env.disk.store(), vec![(&member).into()]);
        let pin = Pin { inode: anchor.inode, epoch, nonce: env.runtime.random() };
        let head = Item::Head(Head::first(file.id, epoch, env.me));
        let fill = async |dir: &Name| {
            let pin_name = dir.join(Item::Pin(pin));
            let (pinned, made) =
                join(store.pin(anchor, &pin_name), store.run(Op::empty(dir.join(head)))).await;
            len = match pinned? {
                Known::Yes(stat) => stat.size,
                Known::No(proof) => return Err(proof.nameless()),
            };
            let snapshot = Entry::Snapshot(State {
                id: file.id,
                epoch,
                inode: anchor.inode,
                birth: anchor.birth,
                path: anchor.path.clone(),
                pin: Some(pin),
                len,
                index_len: 0,
                indexed: false,
                members: vec![member],
                unconfirmed: Vec::new(),
                edits: Vec::new(),
            });
            made.map(|()| Some(Op::write(dir.join(head), 0, snapshot.encode())))
        };
        if store.place_state((file.key, env.disk.temp()), &[head, Item::Pin(pin)], fill).await? {
            let notice =
                Notice { file, epoch, owner: None, len, shared: false, alone: true, streams };
            self.router.members.take_notice(&notice);
        }
        Ok(())
    }

    /// Learns of any truncation that this rank has missed, so that new records are not taken for older.
    async fn catch_up(&self, file: File, head: Head, stream: StreamId) -> Result<bool> {
        let Some(member) = self.router.members.get(file.key, stream) else { return Ok(false) };
        let is_current = || member.epoch() >= Some(head.epoch) && !member.state.get().voided;
        if !is_current() {
            drop(member.saving.acquire(1).await);
            self.router.ask(file, Ask::Merge { urgent: true }).await?;
        }
        Ok(is_current())
    }
}
