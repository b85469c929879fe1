//! Whether this rank's own view of the backing is sound, and whether another's is worse.
//!
//! A rank is *sick* while it answers on the fabric, but its operations hang, crawl or fail. A backing
//! that is slow for everyone makes nobody sick: a rank measures its own pace before it passes one over.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::Core;
use super::stage::Zone;
use crate::backing::Op;
use crate::format::layout::Name;
use crate::{Error, Stamp};

/// Another rank's operation is stuck if it has taken this many times as long as one of ours.
const LAG: u32 = 8;
/// How many deadlines a large operation of ours speaks for, and the most that it can excuse.
const BULK_DEADLINES: u32 = 15;
/// Failed work is tried again every 2 s, so a fault that lasts is never older than this.
const FAULT_SHOWN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Health {
    fault: RefCell<Option<(Error, Stamp)>>,
    /// How long a small synced write takes here, and when that was found.
    pace: Cell<Option<(Duration, Stamp)>>,
    measuring_since: Cell<Option<Stamp>>,
    /// How long this rank's last large operation took, and when. A small one shows nothing of bandwidth.
    bulk: Cell<Option<(Duration, Stamp)>>,
}

impl Core {
    /// For how long this rank's slowest operation is overdue, if that is worth telling a caller.
    pub(super) fn stall(&self) -> Option<Duration> {
        Some(self.runtime.overdue(self.now()))
            .filter(|overdue| *overdue > self.settings.deadline / 32)
    }

    /// An operation on so many bytes has just succeeded.
    pub(super) fn note_speed(&self, size: u64, started: Stamp) {
        if size >= self.settings.block / 4 {
            self.health.bulk.set(Some((self.now().since(started), self.now())));
        }
    }

    pub(super) fn note_fault(&self, error: &Error) {
        self.health.fault.replace(Some((error.clone(), self.now())));
    }

    pub(super) fn sickness(&self, now: Stamp) -> Option<String> {
        let overdue = self.runtime.overdue(now);
        if overdue > self.settings.deadline {
            return Some(format!("the backing has not answered for {} s", overdue.as_secs()));
        }
        let fault = self.health.fault.borrow();
        fault
            .as_ref()
            .filter(|(_, at)| now.since(*at) < FAULT_SHOWN)
            .map(|(error, _)| error.to_string())
    }

    /// Whether this rank would do better than one with an operation that is so far `overdue`.
    pub(super) fn outpaces(&self, overdue: Duration) -> bool {
        let (now, health) = (self.now(), &self.health);
        let running = health.measuring_since.get().map_or(Duration::ZERO, |since| now.since(since));
        let most = self.settings.deadline * BULK_DEADLINES;
        let bulk = health.bulk.get().filter(|(_, at)| now.since(*at) < most);
        self.recent_pace().is_some_and(|pace| overdue > pace.max(running) * LAG)
            && bulk.is_none_or(|(took, _)| overdue > most.min(took * 4))
    }

    fn recent_pace(&self) -> Option<Duration> {
        let recent = |(_, at): &(_, Stamp)| self.now().since(*at) < self.settings.deadline * 2;
        self.health.pace.get().filter(recent).map(|(pace, _)| pace)
    }

    pub(super) fn measure_pace(self: &Rc<Self>) {
        let (started, health) = (self.now(), &self.health);
        let fresh = |(_, at): (_, Stamp)| started.since(at) < self.settings.deadline / 4;
        if health.measuring_since.get().is_some() || health.pace.get().is_some_and(fresh) {
            return;
        }
        health.measuring_since.set(Some(started));
        let earlier = self.recent_pace().unwrap_or_default();
        self.spawn(async move |core| {
            if let Some(extent) = core.stage.allocate(Zone::Reserve, 1).await {
                let extents = vec![(extent.at(), vec![0].into())];
                // A rank that fails quickly may as well take over, and have an error of its own.
                let _ = core
                    .store()
                    .run(Op::Write { name: Name::stage(core.me), create: false, extents })
                    .await;
            }
            // One lucky write does not make up for a slow backing.
            core.health.pace.set(Some((core.now().since(started).max(earlier / 2), core.now())));
            core.health.measuring_since.set(None);
        });
    }
}
