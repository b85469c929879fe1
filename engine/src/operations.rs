//! Puts the rank's driver behind a [`Store`].

use std::rc::Rc;
use std::time::Duration;

use crate::format::layout::Name;
use crate::runtime::{Batches, Runtime, Shared};
use crate::store::{Disk, Names, Op, Output, Store};
use crate::{RankId, Result, Stamp, pointer};

#[derive(Clone)]
pub struct Operations {
    me: RankId,
    runtime: Runtime,
    /// Some directories have an entry for each rank or each file, and many of those may go at once.
    listings: Rc<Batches<Name, Result<Names>>>,
    /// A smaller operation than this shows nothing of bandwidth.
    large: u64,
    last_large: Shared<Option<(Duration, Stamp)>>,
}

impl Operations {
    pub fn new(me: RankId, runtime: Runtime, large: u64) -> Self {
        Self {
            me,
            runtime,
            listings: Rc::new(Batches::new()),
            large,
            last_large: Shared::default(),
        }
    }

    pub fn store(&self) -> Store<'_, Self> {
        Store(self)
    }

    pub async fn run(&self, op: Op) -> Result<()> {
        self.store().run(op).await
    }

    /// A name for something that this rank prepares.
    pub fn temp(&self) -> Name {
        Name::temp(self.me, self.runtime.serial())
    }

    /// How long the last large operation took, and when it ended.
    pub fn last_large(&self) -> Option<(Duration, Stamp)> {
        self.last_large.get()
    }
}

impl Disk for Operations {
    async fn perform(&self, op: Op) -> Result<Output> {
        let (size, started) = (op.size(), self.runtime.now());
        let output = self.runtime.perform(op).await?;
        if size >= self.large {
            let now = self.runtime.now();
            self.last_large.with(|last| *last = Some((now.since(started), now)));
        }
        Ok(output)
    }

    async fn roll(&self, dir: &Name) -> Result<Names> {
        let (runtime, op) = (self.runtime.clone(), Op::List(dir.clone()));
        let list = async move || {
            Ok(Rc::new(runtime.perform(op.clone()).await?.names().into_iter().collect()))
        };
        self.listings.join(&self.runtime, dir.clone(), list).await
    }
}

impl pointer::Driver for Operations {
    fn resend_clock(&self) -> Option<Stamp> {
        Some(self.runtime.now())
    }

    async fn jitter(&self, limit: Duration) -> Result<()> {
        self.runtime.jitter(limit).await;
        Ok(())
    }

    fn random(&self) -> u64 {
        self.runtime.random()
    }

    fn rank(&self) -> RankId {
        self.me
    }
}
