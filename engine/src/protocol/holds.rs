//! Holds: what this rank has staged for an epoch, and its leave to write that epoch to the main file.
//!
//! No timeout ends a hold, since the owner may be suspended just before deciding. Only news that the
//! file has finished a late enough epoch does. Where that news does not come, the rank asks for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use futures::future::join_all;
use rustix::io::Errno;

use super::Core;
use super::message::{Ask, File, Ticket};
use super::runtime::Semaphore;
use super::stage::{Extent, Filling};
use crate::backing::{Op, Output};
use crate::format::frame::Block;
use crate::store::Disk;
use crate::{Epoch, Error, Result, Stamp};

pub struct Hold {
    pub ticket: Ticket,
    pub epoch: Epoch,
    /// The hold ends when this epoch is finished: its own for data, the next for a frame.
    until: Epoch,
    since: Stamp,
    /// For an aggregator: what it is to write.
    pub blocks: RefCell<Vec<Block>>,
    /// Extents that are to be written to the stage log with the frame, if this rank is the owner too.
    pub deferred: RefCell<Option<Vec<Filling>>>,
    pub turn: Semaphore,
    extents: RefCell<Vec<Rc<Extent>>>,
    fenced: Cell<bool>,
    released: Cell<bool>,
    writing: Cell<u32>,
}

/// While this is kept, the rank does not confirm that it has stopped writing for a hold's epoch.
pub struct Engaged(Rc<Core>, Rc<Hold>);

impl Drop for Engaged {
    fn drop(&mut self) {
        self.1.writing.update(|count| count - 1);
        self.0.holds.release(self.1.ticket.file, |_| false);
    }
}

impl Hold {
    pub fn keep(&self, extent: Rc<Extent>) {
        self.extents.borrow_mut().push(extent);
    }

    pub fn is_fenced(&self) -> bool {
        self.fenced.get()
    }
}

#[derive(Default)]
pub struct Holds {
    table: RefCell<BTreeMap<Ticket, Rc<Hold>>>,
    tended: Cell<bool>,
}

fn tickets(file: File) -> RangeInclusive<Ticket> {
    Ticket { file, serial: 0 }..=Ticket { file, serial: u64::MAX }
}

impl Holds {
    pub fn get(&self, ticket: Ticket) -> Option<Rc<Hold>> {
        self.table.borrow().get(&ticket).cloned()
    }

    /// Ends the chosen holds. One with a write in flight stays until that returns, for `fence` to see.
    pub fn release(&self, file: File, chosen: impl Fn(&Hold) -> bool) {
        let ended = |_: &Ticket, hold: &mut Rc<Hold>| {
            if chosen(hold) {
                hold.fenced.set(true);
                hold.released.set(true);
            }
            hold.released.get() && hold.writing.get() == 0
        };
        self.table.borrow_mut().extract_if(tickets(file), ended).for_each(drop);
    }

    pub fn finished(&self, file: File, epoch: Epoch) {
        self.release(file, |hold| hold.until <= epoch);
    }

    /// A later frame is on stable storage, so nobody needs the earlier ones. Their bytes may still be due.
    pub fn superseded(&self, file: File, epoch: Epoch) {
        self.release(file, |hold| hold.epoch < epoch && hold.until > hold.epoch);
    }

    /// Forbids further writes for `epoch` and those before it, and says whether none is in flight.
    pub fn fence(&self, file: File, epoch: Epoch) -> bool {
        let table = self.table.borrow();
        let old =
            || table.range(tickets(file)).map(|(_, hold)| hold).filter(|hold| hold.epoch <= epoch);
        old().for_each(|hold| hold.fenced.set(true));
        old().all(|hold| hold.writing.get() == 0)
    }

    pub fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    /// For each file, the epoch that would end its holds from before `before` that no task is using.
    fn unattended(&self, before: Stamp) -> BTreeMap<File, Epoch> {
        let mut files = BTreeMap::new();
        for hold in self
            .table
            .borrow()
            .values()
            .filter(|hold| Rc::strong_count(hold) == 1 && hold.since <= before)
        {
            let until = files.entry(hold.ticket.file).or_insert(hold.until);
            *until = hold.until.max(*until);
        }
        files
    }
}

impl Core {
    pub(super) fn hold(self: &Rc<Self>, file: File, epoch: Epoch, until: Epoch) -> Rc<Hold> {
        let ticket = Ticket { file, serial: self.runtime.serial() };
        let hold = Rc::new(Hold {
            ticket,
            epoch,
            until,
            since: self.now(),
            blocks: RefCell::default(),
            deferred: RefCell::default(),
            turn: Semaphore::new(1),
            extents: RefCell::default(),
            fenced: Cell::new(false),
            released: Cell::new(false),
            writing: Cell::new(0),
        });
        self.holds.table.borrow_mut().insert(ticket, hold.clone());
        if !self.holds.tended.replace(true) {
            self.spawn(Self::tend_holds);
        }
        hold
    }

    /// Ends a hold that no decided frame can refer to.
    pub(super) fn discard(&self, hold: &Hold) {
        self.holds.release(hold.ticket.file, |other| other.ticket == hold.ticket);
    }

    pub(super) fn engage(self: &Rc<Self>, hold: &Rc<Hold>) -> Engaged {
        hold.writing.update(|count| count + 1);
        Engaged(self.clone(), hold.clone())
    }

    /// Changes a main file. Every change goes through here, so that a fence is sure to stop it.
    pub(super) async fn write_under(self: &Rc<Self>, hold: &Rc<Hold>, op: Op) -> Result<Output> {
        if hold.is_fenced() {
            return Err(Error::new(Errno::AGAIN, "another rank has taken the epoch over"));
        }
        let (_engaged, started, len) = (self.engage(hold), self.now(), op.size());
        let outcome = self.perform(op).await;
        self.count(started, |counters, ns| {
            counters.aggregated_bytes += if matches!(outcome, Ok(Output::Done)) { len } else { 0 };
            counters.write_ns += ns;
        });
        outcome
    }

    /// Asks for the epochs that end the holds from before `before`.
    pub(super) async fn settle_holds(self: &Rc<Self>, before: Stamp) -> Result<()> {
        let asks = self
            .holds
            .unattended(before)
            .into_iter()
            .map(|(file, until)| self.ask(file, Ask::Settle(until)));
        join_all(asks).await.into_iter().try_for_each(|answer| answer.map(drop))
    }

    async fn tend_holds(self: Rc<Self>) {
        let mut quiet = false;
        while !quiet || !self.holds.is_empty() {
            let (before, staged) = (self.now(), self.status.borrow().counters.staged_bytes);
            self.runtime.sleep(self.settings.linger).await;
            if let Err(error) = self.settle_holds(before).await {
                self.report(&error);
            }
            quiet = self.status.borrow().counters.staged_bytes == staged;
            if quiet {
                self.shrink_stage().await;
                self.journal.trim();
            }
        }
        self.holds.tended.set(false);
    }
}
