//! What the callers' threads and the driver's thread have in common.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::OwnedFd,
    sync::Arc,
    task::Waker,
};

use parking_lot::{Mutex, MutexGuard};
use rustix::{
    event::{EventfdFlags, eventfd},
    time::{ClockId, clock_gettime},
};

use crate::{
    Address, Error, PeerId,
    machine::{Machine, MessageId, Time},
};

/// Counts through a suspension of the node, as the peers' clocks do.
pub(crate) fn now() -> Time {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// An entry of the address vector.
pub(crate) struct Known {
    pub address: Arc<Address>,
    /// Inserted entries stay until they are removed; learnt ones go when the peer is forgotten.
    pub inserted: bool,
}

/// The state of a request that somebody still holds.
#[derive(Default)]
pub(crate) struct Ticket {
    pub result: Option<Result<(), Error>>,
    pub waker: Option<Waker>,
}

pub(crate) struct State {
    pub machine: Machine,
    pub vector: HashMap<PeerId, Known>,
    pub unread: VecDeque<(PeerId, Vec<u8>)>,
    pub tickets: HashMap<MessageId, Ticket>,
    /// Receive requests to wake when a message comes.
    pub receivers: HashMap<MessageId, Waker>,
    last_ticket: u64,
    /// The driver will not look at the machine again unless the bell rings.
    pub needs_bell: bool,
    pub closing: bool,
    pub closed: bool,
}

impl State {
    pub fn new_ticket(&mut self) -> MessageId {
        self.last_ticket += 1;
        self.tickets.insert(MessageId(self.last_ticket), Ticket::default());
        MessageId(self.last_ticket)
    }

    /// Records a request's result, and returns whom to wake once the lock is released.
    pub fn finish(&mut self, id: MessageId, result: Result<(), Error>) -> Option<Waker> {
        let ticket = self.tickets.get_mut(&id)?;
        ticket.result.get_or_insert(result);
        ticket.waker.take().or_else(|| self.receivers.remove(&id))
    }
}

pub(crate) struct Shared {
    pub state: Mutex<State>,
    /// Wakes the driver.
    pub bell: OwnedFd,
}

impl Shared {
    pub fn new(machine: Machine) -> Result<Self, Error> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::system("create an eventfd", cause))?;
        let state = State {
            machine,
            vector: HashMap::new(),
            unread: VecDeque::new(),
            tickets: HashMap::new(),
            receivers: HashMap::new(),
            last_ticket: 0,
            needs_bell: false,
            closing: false,
            closed: false,
        };
        Ok(Self { state: Mutex::new(state), bell })
    }

    /// Releases the lock, and makes sure that the driver sees what was changed under it.
    pub fn notify(&self, mut state: MutexGuard<'_, State>) {
        let ring = std::mem::take(&mut state.needs_bell);
        drop(state);
        if ring {
            // This fails only if the counter is full, and then the bell is ringing already.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}
