//! Collective reads: each stripe of a file is read from the backing by one rank, and passed to the others.
//!
//! Readers find each other under `.plait/readers/`. They need not agree on who reads what: a stripe
//! that a peer does not supply is read directly. Stripes are kept by [`Edition`], which every read
//! takes afresh from the backing, so a changed file never matches them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::message::{Reply, Request};
use super::runtime::Signal;
use super::{Core, Outcome};
use crate::backing::{Anchor, Op, Output};
use crate::format::layout::Name;
use crate::{Epoch, Error, RankId, Result, Stamp};

pub const STRIPE: u64 = 1 << 20;

/// Stripes that a rank keeps: those that it read from the backing, and those that it got from peers.
const KEPT_READ: usize = 64;
const KEPT_RECEIVED: usize = 16;
const READ_AHEAD: u64 = 4;
/// Ranks that read one file for the rest. Any number may receive from them.
const MAX_AGGREGATORS: usize = 64;
/// Files that a rank reads collectively at once. Others are read directly.
const MAX_FILES: usize = 128;

/// A second change within one tick of the backing's clock would leave a file's times as they are.
pub const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_millis(1100);
/// The longest pause between looks for other readers. They are more frequent at first.
const LOOK_GAP: Duration = Duration::from_secs(1);

/// Whatever differs once a file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edition {
    pub inode: u64,
    /// As far as a mount shows it.
    pub len: u64,
    /// The time of the inode's last change, in seconds and nanoseconds.
    pub changed: (i64, u32),
    /// The head's epoch and whether that is finished, if the file has state.
    pub epoch: Option<(Epoch, bool)>,
}

/// Asks for one stripe, which is in `bytes` if the outcome is `Done`.
#[derive(Clone, Debug)]
pub struct StripeRead {
    pub anchor: Anchor,
    pub edition: Edition,
    pub number: u64,
    /// The backing's client may show contents that are a second older than the times.
    pub lagging: bool,
    pub bytes: Arc<OnceLock<Bytes>>,
}

#[derive(Default)]
pub struct Stripes {
    files: RefCell<BTreeMap<u64, Rc<Reading>>>,
    read: Shelf<KEPT_READ>,
    received: Shelf<KEPT_RECEIVED>,
}

struct Reading {
    anchor: Anchor,
    /// The latest edition that a reader here has seen, and from when it is safe to keep stripes of it.
    edition: Cell<(Edition, Stamp)>,
    /// None until this rank has first looked for them.
    aggregators: RefCell<Option<Vec<RankId>>>,
    used: Cell<Stamp>,
    changed: Signal,
}

/// A stripe that is there, or on its way.
#[derive(Default)]
struct Slot {
    bytes: RefCell<Option<Result<Bytes>>>,
    filled: Signal,
}

impl Slot {
    async fn get(&self) -> Result<Bytes> {
        loop {
            if let Some(bytes) = self.bytes.borrow().clone() {
                return bytes;
            }
            self.filled.wait().await;
        }
    }
}

type Key = (Edition, u64);

/// The last `N` stripes, oldest first.
#[derive(Default)]
struct Shelf<const N: usize>(RefCell<VecDeque<(Key, Rc<Slot>)>>);

impl<const N: usize> Shelf<N> {
    fn find(&self, key: Key) -> Option<Rc<Slot>> {
        let slots = self.0.borrow();
        let (_, slot) = slots.iter().rfind(|(its, _)| *its == key)?;
        (!matches!(*slot.bytes.borrow(), Some(Err(_)))).then(|| slot.clone())
    }

    fn find_or_fill<F: Future<Output = Result<Bytes>> + 'static>(
        &self,
        core: &Rc<Core>,
        key: Key,
        fill: impl FnOnce(Rc<Core>) -> F,
    ) -> Rc<Slot> {
        self.find(key).unwrap_or_else(|| {
            let (slot, mut slots) = (Rc::<Slot>::default(), self.0.borrow_mut());
            if slots.len() == N {
                slots.pop_front();
            }
            slots.push_back((key, slot.clone()));
            let (filling, bytes) = (slot.clone(), fill(core.clone()));
            core.runtime.spawn(async move {
                let bytes = bytes.await;
                filling.bytes.replace(Some(bytes));
                filling.filled.raise();
            });
            slot
        })
    }

    fn clear(&self, inode: u64) {
        self.0.borrow_mut().retain(|((edition, _), _)| edition.inode != inode);
    }
}

impl Edition {
    fn stripe_len(&self, number: u64) -> usize {
        self.len.saturating_sub(number.saturating_mul(STRIPE)).min(STRIPE) as usize
    }
}

impl Core {
    /// Gives `Unmanaged` if the caller should read directly.
    pub(super) async fn read_stripe(self: &Rc<Self>, wanted: StripeRead) -> Result<Outcome> {
        let StripeRead { anchor, edition, number, lagging, bytes } = wanted;
        let tick = if lagging || edition.changed.1 == 0 { COARSE_TICK } else { TICK };
        let Some(reading) = self.reading(anchor, edition, tick) else {
            return Ok(Outcome::Unmanaged);
        };
        while reading.aggregators.borrow().is_none() {
            reading.changed.wait().await;
        }
        let (known, steady) = reading.edition.get();
        if known != edition {
            reading.edition.set((edition, self.now() + tick));
        }
        if known != edition || self.now() < steady {
            return Ok(Outcome::Unmanaged);
        }
        let slot = self.stripe(&reading, (edition, number));
        let kept = |key| self.stripes.read.find(key).or(self.stripes.received.find(key));
        if number == 0 || kept((edition, number - 1)).is_some() {
            let ahead =
                (number + 1..=number + READ_AHEAD).filter(|next| edition.stripe_len(*next) > 0);
            ahead.for_each(|next| drop(self.stripe(&reading, (edition, next))));
        }
        let _ = bytes.set(slot.get().await?);
        Ok(Outcome::Done)
    }

    fn reading(
        self: &Rc<Self>,
        anchor: Anchor,
        edition: Edition,
        tick: Duration,
    ) -> Option<Rc<Reading>> {
        let mut files = self.stripes.files.borrow_mut();
        if !files.contains_key(&edition.inode) && files.len() < MAX_FILES && !self.leaving.get() {
            let reading = Rc::new(Reading {
                anchor,
                edition: Cell::new((edition, self.now() + tick)),
                aggregators: RefCell::default(),
                used: Cell::new(self.now()),
                changed: Signal::default(),
            });
            files.insert(edition.inode, reading.clone());
            self.spawn(|core| core.tend_reading(reading));
        }
        files.get(&edition.inode).cloned().inspect(|reading| reading.used.set(self.now()))
    }

    fn stripe(self: &Rc<Self>, reading: &Rc<Reading>, key @ (edition, number): Key) -> Rc<Slot> {
        if let Some(slot) = self.stripes.read.find(key) {
            return slot;
        }
        // The highest score wins, so a rank that comes or goes changes only its own share.
        let score = |rank: &&RankId| fastrand::Rng::with_seed(rank.0 as u64 ^ number).u64(..);
        let aggregators = reading.aggregators.borrow();
        let reachable = aggregators.iter().flatten().filter(|rank| self.is_fit(**rank));
        let Some(peer) = reachable.max_by_key(score).copied().filter(|rank| *rank != self.me)
        else {
            return self
                .stripes
                .received
                .find(key)
                .unwrap_or_else(|| self.own_stripe(reading, key));
        };
        let reading = reading.clone();
        self.stripes.received.find_or_fill(self, key, async move |core| {
            match core.call(peer, Request::Stripe { edition, number }).await {
                Ok(Reply::Bytes(bytes)) if bytes.len() == edition.stripe_len(number) => {
                    core.status.borrow_mut().counters.stripe_received_bytes += bytes.len() as u64;
                    Ok(bytes)
                }
                _ => core.own_stripe(&reading, key).get().await,
            }
        })
    }

    fn own_stripe(self: &Rc<Self>, reading: &Reading, key @ (edition, number): Key) -> Rc<Slot> {
        let (offset, len) = (number.saturating_mul(STRIPE), edition.stripe_len(number));
        let op = Op::ReadOpen { anchor: reading.anchor.clone(), offset, len };
        self.stripes.read.find_or_fill(self, key, async move |core| {
            let _memory = core.buffers.acquire(STRIPE).await;
            let bytes = core.runtime.perform(op).await?.bytes();
            core.status.borrow_mut().counters.stripe_read_bytes += bytes.len() as u64;
            Ok(bytes)
        })
    }

    /// The asker has seen the edition for a whole tick, so whatever is read from now on will do for it.
    pub(super) async fn serve_stripe(
        self: &Rc<Self>,
        edition: Edition,
        number: u64,
    ) -> Result<Reply> {
        let reading = self.stripes.files.borrow().get(&edition.inode).cloned();
        let reading =
            reading.ok_or_else(|| Error::new(Errno::AGAIN, "the rank has closed the file"))?;
        reading.used.set(self.now());
        self.own_stripe(&reading, (edition, number)).get().await.map(Reply::Bytes)
    }

    /// Keeps this rank among a file's aggregators, and knowing the others, for as long as it is in use.
    async fn tend_reading(self: Rc<Self>, reading: Rc<Reading>) {
        let (inode, started) = (reading.anchor.inode, self.now());
        let (dir, mut listed) = (Name::readers(inode), false);
        while !self.leaving.get() && self.now().since(reading.used.get()) < self.settings.linger {
            let mut ranks = self.aggregators_in(&dir).await;
            if !ranks.contains(&self.me) && ranks.len() < MAX_AGGREGATORS {
                listed = true;
                let _ = self.store().run(Op::MakeDir(dir.clone())).await;
                let _ = self.store().run(Op::MakeDir(dir.join(self.me))).await;
            }
            if reading.aggregators.borrow().is_none() {
                // Ranks that start together find each other in this time too.
                self.runtime.sleep_until(reading.edition.get().1).await;
                ranks = self.aggregators_in(&dir).await;
            }
            ranks.truncate(MAX_AGGREGATORS);
            reading.aggregators.replace(Some(ranks));
            reading.changed.raise();
            let gap = (self.now().since(started) / 4).clamp(TICK, LOOK_GAP);
            self.runtime.wait_until(self.now() + gap, &reading.changed).await;
        }
        reading.aggregators.replace(Some(Vec::new()));
        reading.changed.raise();
        if listed {
            let _ = self.store().run(Op::RemoveDir(dir.join(self.me))).await;
            let _ = self.store().run(Op::RemoveDir(dir)).await;
        }
        self.stripes.files.borrow_mut().remove(&inode);
        self.stripes.read.clear(inode);
        self.stripes.received.clear(inode);
        self.vacated.raise();
    }

    /// In order. Clears the names of ranks that have departed.
    async fn aggregators_in(&self, dir: &Name) -> Vec<RankId> {
        let Ok(Output::Names(names)) = self.runtime.perform(Op::List(dir.clone())).await else {
            return Vec::new();
        };
        let mut ranks: Vec<RankId> = names.iter().filter_map(|name| name.parse().ok()).collect();
        for rank in ranks.extract_if(.., |rank| self.has_departed(*rank)).collect::<Vec<_>>() {
            let _ = self.store().run(Op::RemoveDir(dir.join(rank))).await;
        }
        ranks.sort();
        ranks
    }

    /// For a rank that is leaving.
    pub(super) async fn stop_reading(&self) {
        self.stripes.files.borrow().values().for_each(|reading| reading.changed.raise());
        while !self.stripes.files.borrow().is_empty() {
            self.vacated.wait().await;
        }
    }
}
