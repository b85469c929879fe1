//! Delivery, striping and failover. Performs no I/O and reads no clock.
//!
//! Each direction of a pair of rails is a *link*, whose packets are numbered. Every packet tells
//! what its sender has seen on all links, so acknowledgements survive the loss of any one rail.

mod inbox;
mod link;
mod outbox;
mod peer;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

pub(crate) use self::outbox::Content;
use crate::{
    Address, Error, MAX_MESSAGE, PeerId, PeerStats, RailStats, Stats,
    address::RailAddress,
    wire::{Key, Kind, Packet},
};
use peer::Peer;

/// Time since any fixed moment.
pub(crate) type Time = Duration;

/// Limits on unacknowledged messages: for one peer, and for all.
const MAX_BACKLOG: usize = 256 << 20;
const MAX_TOTAL_BACKLOG: usize = 1 << 30;
/// Peers that do not answer are refused sooner, to leave room for those that do.
const MAX_TOTAL_BACKLOG_IF_SILENT: usize = 256 << 20;
/// Every peer may have this much whatever the total, so that requests and replies still pass.
const RESERVED_BACKLOG: usize = 64 << 10;
const MAX_PEERS: usize = 1 << 16;

/// What a message counts for against the limits, bookkeeping included.
fn weight(length: usize) -> usize {
    length + 256
}

/// The caller's name for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MessageId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId {
    pub peer: PeerId,
    pub index: u8,
    /// The local rail that the link starts from.
    pub rail: usize,
}

pub(crate) enum Event<'a> {
    /// Bytes from anyone arrived on a rail.
    Packet { rail: usize, bytes: &'a [u8] },
    /// The time from [`Machine::poll_timeout`] may have come.
    Tick,
    /// Give up on a message.
    Cancel(PeerId, MessageId),
    /// Give up on all messages to a peer.
    Remove(PeerId),
    /// The application has taken a delivered message of this length.
    Read(usize),
    /// We are about to close, so acknowledgements cannot wait.
    Closing,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Send a packet, or lose it.
    Transmit {
        link: LinkId,
        to: RailAddress,
        packet: Packet,
    },
    /// Use a new connection for this link from now on.
    Redial(LinkId),
    Deliver(PeerId, Vec<u8>),
    Finish(MessageId, Result<(), Error>),
    /// This peer has proved who it is, and has something to say.
    Learn(PeerId, Arc<Address>),
    /// Release what is held for this peer.
    Forget(PeerId),
}

/// What all peers share.
struct Common {
    id: PeerId,
    address: Address,
    last_session: u64,
    rails: Vec<RailStats>,
    actions: VecDeque<Action>,
    /// Weight of the messages delivered and not yet read.
    unread: usize,
    /// Weight in the inboxes of all peers but the one being visited.
    partial: usize,
}

impl Common {
    fn greeting(&self) -> Kind {
        Kind::Greeting(Box::new(self.address.clone()))
    }

    fn new_session(&mut self) -> u64 {
        self.last_session += 1;
        self.last_session
    }

    fn finish(&mut self, message: MessageId, result: Result<(), Error>) {
        self.actions.push_back(Action::Finish(message, result));
    }
}

pub(crate) struct Machine {
    key: Key,
    common: Common,
    now: Time,
    peers: BTreeMap<PeerId, Peer>,
    timers: BTreeSet<(Time, PeerId)>,
    /// Peers to flush once the events at hand are in, so that one answer serves them all.
    touched: BTreeSet<PeerId>,
    backlog: usize,
    refused: u64,
}

impl Machine {
    /// Sessions count up from `last_session`. A random one keeps replays out if an id is reused.
    pub fn new(id: PeerId, key: Key, address: Address, last_session: u64) -> Self {
        let stats = |(provider, rail): (&str, &RailAddress)| RailStats {
            provider: provider.into(),
            address: rail.to_string(),
            ..RailStats::default()
        };
        let rails = address.all_rails().map(stats).collect();
        let actions = VecDeque::new();
        Self {
            key,
            common: Common { id, address, last_session, rails, actions, unread: 0, partial: 0 },
            now: Time::ZERO,
            peers: BTreeMap::new(),
            timers: BTreeSet::new(),
            touched: BTreeSet::new(),
            backlog: 0,
            refused: 0,
        }
    }

    /// Queues a message. If it is accepted, one [`Action::Finish`] will follow.
    pub fn send(
        &mut self,
        now: Time,
        to: PeerId,
        address: &Arc<Address>,
        message: MessageId,
        bytes: impl Into<Content>,
    ) -> Result<(), Error> {
        let bytes = bytes.into();
        if bytes.len() > MAX_MESSAGE {
            return Err(Error::TooLarge(bytes.len()));
        }
        let now = self.advance(now);
        self.age(to);
        self.meet(to, || address.clone())?;
        let total = self.backlog + weight(bytes.len());
        let queued = self.visit(to, |peer, _| {
            let own = peer.outbox.weight + weight(bytes.len());
            let total_limit = if peer.is_reachable(now) {
                MAX_TOTAL_BACKLOG
            } else {
                MAX_TOTAL_BACKLOG_IF_SILENT
            };
            let fits = own <= RESERVED_BACKLOG || (own <= MAX_BACKLOG && total <= total_limit);
            fits.then(|| peer.send(now, message, bytes))
        });
        queued.flatten().ok_or(Error::Backlog(to))
    }

    pub fn handle(&mut self, now: Time, event: Event<'_>) {
        let now = self.advance(now);
        match event {
            Event::Packet { rail, bytes } => {
                self.refused += u64::from(self.receive(rail, bytes) != Some(true));
            }
            Event::Tick => {
                let due = self.timers.iter().take_while(|timer| timer.0 <= now);
                self.touched.extend(due.map(|timer| timer.1));
            }
            Event::Cancel(id, message) => {
                self.visit(id, |peer, common| {
                    if let Some(message) = peer.outbox.cancel(message) {
                        common.finish(message, Err(Error::Cancelled));
                    }
                });
            }
            // The rest of the state stays until the peer is silent: it knows what was delivered.
            Event::Remove(id) => {
                self.visit(id, |peer, common| {
                    peer.announced = false;
                    while let Some(message) = peer.outbox.pop_below(u64::MAX) {
                        common.finish(message, Err(Error::UnknownPeer(id)));
                    }
                });
            }
            Event::Read(length) => self.common.unread -= weight(length),
            Event::Closing => {
                self.peers.values_mut().for_each(|peer| peer.hasten_acknowledgement(now));
                self.touched.extend(self.peers.keys());
            }
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        while self.common.actions.is_empty() {
            let (id, now) = (*self.touched.first()?, self.now);
            self.age(id);
            let timers = self.visit(id, |peer, common| {
                peer.flush(now, common);
                let next = peer.deadline(now);
                (std::mem::replace(&mut peer.timer, next), next)
            });
            if let Some((old, next)) = timers {
                self.timers.remove(&(old, id));
                self.timers.insert((next, id));
            }
            self.touched.remove(&id);
        }
        self.common.actions.pop_front()
    }

    /// When to send [`Event::Tick`]. Valid once [`Self::poll_action`] has returned `None`.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.first().map(|timer| timer.0)
    }

    /// Whether a message is waiting for a peer that is not known to be silent.
    pub fn is_delivering(&self) -> bool {
        self.peers.values().any(|peer| {
            !peer.outbox.is_empty() && peer.links.iter().any(|link| link.redial_at.is_none())
        })
    }

    pub fn stats(&self) -> Stats {
        let mut rails = self.common.rails.clone();
        let mut suspect = vec![false; rails.len()];
        let mut peers = Vec::new();
        for (&id, peer) in &self.peers {
            let mut rails_up = vec![false; rails.len()];
            let alive = peer.links.iter().any(link::Link::has_answered);
            for link in &peer.links {
                rails_up[link.rail] |= link.has_answered();
                suspect[link.rail] |= alive && link.redial_at.is_some();
            }
            peers.push(PeerStats { id, rails_up });
        }
        for (index, rail) in rails.iter_mut().enumerate() {
            rail.healthy = !suspect[index] || peers.iter().any(|peer| peer.rails_up[index]);
        }
        Stats {
            provider: self.common.address.provider.clone(),
            rails,
            peers,
            refused: self.refused,
            fallback: None,
        }
    }

    fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now);
        self.now
    }

    fn receive(&mut self, rail: usize, bytes: &[u8]) -> Option<bool> {
        let (header, payload) = self.key.open(bytes).filter(|open| open.0.to == self.common.id)?;
        self.age(header.from);
        if let Kind::Greeting(address) = &header.kind {
            let preferred = (!payload.is_empty()).then(|| postcard::from_bytes(payload));
            let preferred = preferred.transpose().ok()?;
            self.meet(header.from, || Arc::new(Address { preferred, ..Address::clone(address) }))
                .ok()?;
        }
        let now = self.now;
        self.visit(header.from, |peer, common| peer.receive(now, rail, &header, payload, common))
    }

    /// Makes state for a peer that has none.
    fn meet(&mut self, id: PeerId, address: impl FnOnce() -> Arc<Address>) -> Result<(), Error> {
        let full = self.peers.len() >= MAX_PEERS;
        if let Entry::Vacant(entry) = self.peers.entry(id) {
            if full {
                return Err(Error::Backlog(id));
            }
            entry.insert(Peer::new(self.now, id, address(), &mut self.common)?);
        }
        Ok(())
    }

    /// Drops what is too old. It comes before all else, since we may have been stopped for hours.
    fn age(&mut self, id: PeerId) {
        let now = self.now;
        let forgotten = self.visit(id, |peer, common| {
            peer.expire(now, common);
            let silent = peer.forget_at <= now;
            if silent {
                peer.renew(now, common);
            }
            silent && peer.outbox.is_empty()
        });
        if forgotten == Some(true)
            && let Some(peer) = self.peers.remove(&id)
        {
            self.timers.remove(&(peer.timer, id));
            self.common.actions.push_back(Action::Forget(id));
        }
    }

    /// Every change to a peer passes through here, which keeps the totals right.
    fn visit<R>(
        &mut self,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Common) -> R,
    ) -> Option<R> {
        let peer = self.peers.get_mut(&id)?;
        self.backlog -= peer.outbox.weight;
        self.common.partial -= peer.inbox.weight;
        let result = change(peer, &mut self.common);
        self.backlog += peer.outbox.weight;
        self.common.partial += peer.inbox.weight;
        self.touched.insert(id);
        Some(result)
    }
}
