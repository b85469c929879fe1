//! Collective reads: each stripe of a file is read from the backing by one rank, and passed to the others.
//!
//! Readers find each other under `.plait/readers/`. They need not agree on who reads what: a stripe
//! that a peer does not supply is read directly. Stripes are kept by [`Edition`], which every read
//! takes afresh from the backing, so a changed file never matches them.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{self, LocalBoxFuture};
use rustix::io::Errno;

use crate::command::{Outcome, StripeRead};
use crate::env::Env;
use crate::format::layout::Name;
use crate::runtime::{Shared, Signal};
use crate::store::{Anchor, Op, Output};
use crate::wire::{Edition, Reply, Request};
use crate::{Error, RankId, Result, Stamp};

pub const STRIPE: u64 = 1 << 20;

/// Stripes that a rank keeps: those that it read from the backing, and those that it got from peers.
const KEPT_READ: usize = 64;
const KEPT_RECEIVED: usize = 16;
const READ_AHEAD: u64 = 4;
/// Ranks that read one file for the rest. Any number may receive from them.
const MAX_READERS: usize = 64;
/// Files that a rank reads collectively at once. Others are read directly.
const MAX_FILES: usize = 128;

/// A second change within one tick of the backing's clock would leave a file's times as they are.
pub const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_millis(1100);
/// The longest pause between looks for other readers. They are more frequent at first.
const LOOK_GAP: Duration = Duration::from_secs(1);

pub struct Stripes {
    env: Rc<Env>,
    files: Shared<BTreeMap<u64, Reading>>,
    /// Raised when a file's readers are known, and when it is let go.
    changed: Signal,
    leaving: Signal,
    read: Cache<KEPT_READ>,
    received: Cache<KEPT_RECEIVED>,
}

#[derive(Clone)]
struct Reading {
    anchor: Anchor,
    /// The latest edition that a reader here has seen, and from when it is safe to keep stripes of it.
    edition: (Edition, Stamp),
    /// None until this rank has first looked for them.
    readers: Option<Rc<[RankId]>>,
    used: Stamp,
}

type Key = (Edition, u64);
/// A stripe that is there, or on its way.
type Stripe = future::Shared<LocalBoxFuture<'static, Result<Bytes>>>;

/// The last `N` stripes, oldest first.
#[derive(Default)]
struct Cache<const N: usize>(Shared<VecDeque<(Key, Stripe)>>);

impl<const N: usize> Cache<N> {
    fn find(&self, key: Key) -> Option<Stripe> {
        let (_, stripe) =
            self.0.with(|stripes| stripes.iter().rfind(|(its, _)| *its == key).cloned())?;
        (!matches!(stripe.peek(), Some(Err(_)))).then_some(stripe)
    }

    fn find_or_fill(
        &self,
        env: &Env,
        key: Key,
        fill: impl Future<Output = Result<Bytes>> + 'static,
    ) -> Stripe {
        self.find(key).unwrap_or_else(|| {
            let stripe = fill.boxed_local().shared();
            env.runtime.spawn(stripe.clone().map(drop));
            self.0.with(|stripes| {
                stripes.drain(..stripes.len().saturating_sub(N - 1));
                stripes.push_back((key, stripe.clone()));
            });
            stripe
        })
    }

    fn clear(&self, inode: u64) {
        self.0.with(|stripes| stripes.retain(|((edition, _), _)| edition.inode != inode));
    }
}

fn stripe_len((edition, number): Key) -> usize {
    edition.len.saturating_sub(number.saturating_mul(STRIPE)).min(STRIPE) as usize
}

impl Stripes {
    pub fn new(env: Rc<Env>) -> Rc<Self> {
        let (files, changed, leaving, read, received) = Default::default();
        Rc::new(Self { env, files, changed, leaving, read, received })
    }

    fn reading<T>(&self, inode: u64, step: impl FnOnce(&mut Reading) -> T) -> Option<T> {
        self.files.with(|files| files.get_mut(&inode).map(step))
    }

    /// Gives `Unmanaged` if the caller should read directly.
    pub async fn read(self: &Rc<Self>, wanted: StripeRead) -> Result<Outcome> {
        let (StripeRead { anchor, edition, number, lagging, bytes }, runtime) =
            (wanted, &self.env.runtime);
        let (inode, tick) =
            (edition.inode, if lagging || edition.changed.1 == 0 { COARSE_TICK } else { TICK });
        let is_new = self.reading(inode, |reading| reading.used = runtime.now()).is_none();
        if is_new && self.files.with(|files| files.len()) < MAX_FILES && !runtime.is_leaving() {
            let (edition, used) = ((edition, runtime.now() + tick), runtime.now());
            self.files.with(|files| {
                files.insert(inode, Reading { anchor, edition, readers: None, used })
            });
            runtime.spawn(self.clone().tend(inode, edition.1));
        }
        self.changed.until(|| self.reading(inode, |it| it.readers.is_none()) != Some(true)).await;
        let steady = self.reading(inode, |reading| {
            if reading.edition.0 != edition {
                reading.edition = (edition, runtime.now() + tick);
            }
            (runtime.now() >= reading.edition.1).then(|| reading.clone())
        });
        let Some(reading) = steady.flatten() else { return Ok(Outcome::Unmanaged) };
        let stripe = self.stripe(&reading, (edition, number));
        let kept = |key| self.read.find(key).or(self.received.find(key));
        if number == 0 || kept((edition, number - 1)).is_some() {
            let ahead =
                (number + 1..=number + READ_AHEAD).filter(|n| stripe_len((edition, *n)) > 0);
            ahead.for_each(|next| drop(self.stripe(&reading, (edition, next))));
        }
        let _ = bytes.set(stripe.await?);
        Ok(Outcome::Done)
    }

    fn stripe(self: &Rc<Self>, reading: &Reading, key @ (edition, number): Key) -> Stripe {
        // The highest score wins, so a rank that comes or goes changes only its own share.
        let score = |rank: &&RankId| fastrand::Rng::with_seed(rank.0 as u64 ^ number).u64(..);
        let readers = reading.readers.as_deref().unwrap_or_default().iter();
        let reachable = readers.filter(|rank| self.env.peers.is_fit(**rank));
        let peer = reachable.max_by_key(score).copied().filter(|rank| *rank != self.env.me);
        let (stripes, anchor) = (self.clone(), reading.anchor.clone());
        match (self.read.find(key).or(self.received.find(key)), peer) {
            (Some(stripe), _) => stripe,
            (None, None) => self.own_stripe(anchor, key),
            (None, Some(peer)) => self.received.find_or_fill(&self.env, key, async move {
                match stripes.env.peers.call(peer, Request::Stripe(edition, number)).await {
                    Ok(Reply::Bytes(bytes)) if bytes.len() == stripe_len(key) => {
                        let (report, len) = (&stripes.env.report, bytes.len() as u64);
                        report.with(|status| status.counters.stripe_received_bytes += len);
                        Ok(bytes)
                    }
                    _ => stripes.own_stripe(anchor, key).await,
                }
            }),
        }
    }

    fn own_stripe(&self, anchor: Anchor, key @ (_, number): Key) -> Stripe {
        let op =
            Op::ReadOpen { anchor, offset: number.saturating_mul(STRIPE), len: stripe_len(key) };
        let env = self.env.clone();
        self.read.find_or_fill(&self.env, key, async move {
            let _memory = env.stage.buffers.acquire(STRIPE).await;
            let bytes = env.runtime.perform(op).await?.bytes();
            env.report.with(|status| status.counters.stripe_read_bytes += bytes.len() as u64);
            Ok(bytes)
        })
    }

    /// The asker has seen the edition for a whole tick, so whatever is read from now on will do for it.
    pub async fn serve(&self, edition: Edition, number: u64) -> Result<Bytes> {
        let anchor = self.reading(edition.inode, |reading| {
            reading.used = self.env.runtime.now();
            reading.anchor.clone()
        });
        let anchor =
            anchor.ok_or_else(|| Error::new(Errno::AGAIN, "the rank has closed the file"))?;
        self.own_stripe(anchor, (edition, number)).await
    }

    /// Keeps this rank among a file's readers, and knowing the others, for as long as it is in use.
    async fn tend(self: Rc<Self>, inode: u64, steady: Stamp) {
        let Env { me, runtime, disk, settings, .. } = &*self.env;
        let (dir, started, mut listed, mut steady) =
            (Name::readers(inode), runtime.now(), false, Some(steady));
        let publish = |ranks: &[RankId]| {
            self.reading(inode, |reading| {
                reading.readers = Some(ranks[..ranks.len().min(MAX_READERS)].into())
            });
            self.changed.raise();
        };
        let is_used = |reading: &mut Reading| runtime.now().since(reading.used) < settings.linger;
        while !runtime.is_leaving() && self.reading(inode, is_used) == Some(true) {
            let mut ranks = self.readers_in(&dir).await;
            if !ranks.contains(me) && ranks.len() < MAX_READERS {
                listed = true;
                let _ = disk.run(Op::MakeDir(dir.clone())).await;
                let _ = disk.run(Op::MakeDir(dir.join(me))).await;
            }
            if let Some(steady) = steady.take() {
                // Ranks that start together find each other in this time too.
                runtime.sleep_until(steady).await;
                ranks = self.readers_in(&dir).await;
            }
            publish(&ranks);
            let gap = (runtime.now().since(started) / 4).clamp(TICK, LOOK_GAP);
            runtime.wait_until(runtime.now() + gap, &self.leaving).await;
        }
        publish(&[]);
        if listed {
            let _ = disk.run(Op::RemoveDir(dir.join(me))).await;
            let _ = disk.run(Op::RemoveDir(dir)).await;
        }
        self.files.with(|files| files.remove(&inode));
        self.read.clear(inode);
        self.received.clear(inode);
        self.changed.raise();
    }

    /// In order. Clears the names of ranks that have departed.
    async fn readers_in(&self, dir: &Name) -> Vec<RankId> {
        let Env { runtime, peers, disk, .. } = &*self.env;
        let Ok(Output::Names(names)) = runtime.perform(Op::List(dir.clone())).await else {
            return Vec::new();
        };
        let mut ranks: Vec<RankId> = names.iter().filter_map(|name| name.parse().ok()).collect();
        for rank in ranks.extract_if(.., |rank| peers.has_departed(*rank)).collect::<Vec<_>>() {
            let _ = disk.run(Op::RemoveDir(dir.join(rank))).await;
        }
        ranks.sort();
        ranks
    }

    /// For a rank that is leaving.
    pub async fn stop(&self) {
        self.leaving.raise();
        self.changed.until(|| self.files.with(|files| files.is_empty())).await;
    }
}
