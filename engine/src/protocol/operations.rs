//! Puts the rank's driver behind a [`Store`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::Core;
use super::runtime::Semaphore;
use crate::backing::{Op, Output};
use crate::format::layout::Name;
use crate::store::{Disk, Names, Store};
use crate::{RankId, Result, pointer};

/// The directories that are being listed for proofs. Some have an entry for each rank or each file, and
/// many of those may go at once, so callers share a listing.
#[derive(Default)]
pub struct Rolls(RefCell<BTreeMap<Name, Weak<Roll>>>);

struct Roll {
    turn: Semaphore,
    /// With a serial number from when the listing began.
    latest: RefCell<Option<(u64, Result<Names>)>>,
}

impl Disk for Core {
    async fn perform(&self, op: Op) -> Result<Output> {
        let (size, started) = (op.size(), self.now());
        self.runtime.perform(op).await.inspect(|_| self.note_speed(size, started))
    }

    async fn roll(&self, dir: &Name) -> Result<Names> {
        let asked = self.runtime.serial();
        let shared = self.rolls.0.borrow().get(dir).and_then(Weak::upgrade);
        let roll = shared.unwrap_or_else(|| {
            Rc::new(Roll { turn: Semaphore::new(1), latest: RefCell::default() })
        });
        self.rolls.0.borrow_mut().insert(dir.clone(), Rc::downgrade(&roll));
        let _turn = roll.turn.acquire(1).await;
        if roll.latest.borrow().as_ref().is_none_or(|(began, _)| *began < asked) {
            let began = self.runtime.serial();
            let listed = self.perform(Op::List(dir.clone())).await;
            roll.latest
                .replace(Some((began, listed.map(|it| Rc::new(it.names().into_iter().collect())))));
        }
        if Rc::strong_count(&roll) == 1 {
            self.rolls.0.borrow_mut().remove(dir);
        }
        roll.latest.borrow().clone().expect("it was just listed").1
    }
}

impl pointer::Driver for Core {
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

impl Core {
    pub(super) fn store(&self) -> Store<'_, Self> {
        Store(self)
    }

    /// A name for something that this rank prepares.
    pub(super) fn temp(&self) -> Name {
        Name::temp(self.me, self.runtime.serial())
    }
}
