//! Ranks on a simulated network, in virtual time, from a seed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{Action, Event, LinkId, Machine, MessageId, Time};
use crate::{
    Address, Error, PeerId,
    address::tests::address,
    wire::{Key, MAX_PACKET},
};

const LATENCY: Duration = Duration::from_micros(50);

pub struct Rank {
    pub machine: Machine,
    address: Arc<Address>,
    /// A stopped rank runs nothing, and its packets wait for it.
    pub stopped_until: Time,
    pub reads: bool,
    pub received: Vec<(usize, Vec<u8>)>,
    pub learnt: usize,
    /// When each rail has sent all that it was given.
    free_at: [Time; 2],
}

#[derive(Default)]
pub struct Faults {
    pub loss: f64,
    pub doubling: f64,
    pub delay: Duration,
}

#[derive(Clone)]
pub struct Datagram {
    pub to: usize,
    rail: usize,
    bytes: Bytes,
}

pub struct Network {
    pub now: Time,
    pub random: fastrand::Rng,
    pub ranks: Vec<Rank>,
    pub faults: Faults,
    pub bytes_per_second: [f64; 2],
    pub results: BTreeMap<MessageId, Result<(), Error>>,
    /// Every packet that was sent, for replaying.
    pub history: Vec<Datagram>,
    cut: [bool; 2],
    /// Like TCP, a connection that has met a cut stays silent, and a new one is tried again only
    /// after 1 s and 3 s.
    connections: BTreeMap<(usize, LinkId), Connection>,
    healed_at: [Time; 2],
    in_flight: BTreeMap<(Time, u64), Datagram>,
    counter: u64,
    key: Key,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Connection {
    Dialled(Time),
    Open,
    Stuck,
}

impl Network {
    /// Ranks with two rails each.
    pub fn new(seed: u64, ranks: usize) -> Self {
        let key = Key::new(&[7; 32]);
        let rank = |id: usize| {
            let ips = [format!("10.0.0.{id}/24"), format!("10.1.0.{id}/24")];
            let address = address(&id.to_string(), &[&ips[0], &ips[1]]);
            Rank {
                machine: Machine::new(PeerId(id as u128), key.clone(), address.clone(), 0),
                address: Arc::new(address),
                stopped_until: Time::ZERO,
                reads: true,
                received: Vec::new(),
                learnt: 0,
                free_at: [Time::ZERO; 2],
            }
        };
        Self {
            now: Time::ZERO,
            random: fastrand::Rng::with_seed(seed),
            ranks: (0..ranks).map(rank).collect(),
            faults: Faults::default(),
            bytes_per_second: [50e6; 2],
            results: BTreeMap::new(),
            history: Vec::new(),
            cut: [false; 2],
            connections: BTreeMap::new(),
            healed_at: [Time::ZERO; 2],
            in_flight: BTreeMap::new(),
            counter: 0,
            key,
            buffer: vec![0; MAX_PACKET],
        }
    }

    pub fn set_cut(&mut self, rail: usize, cut: bool) {
        if self.cut[rail] && !cut {
            self.healed_at[rail] = self.now;
        }
        self.cut[rail] = cut;
    }

    pub fn send(&mut self, from: usize, to: usize, bytes: Bytes) -> Result<MessageId, Error> {
        self.counter += 1;
        let (id, address) = (MessageId(self.counter), self.ranks[to].address.clone());
        self.ranks[from]
            .machine
            .send(self.now, PeerId(to as u128), &address, id, bytes)
            .map(|()| id)
    }

    pub fn inject(&mut self, at: Time, datagram: Datagram) {
        self.counter += 1;
        self.in_flight.insert((at, self.counter), datagram);
    }

    pub fn run(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Returns whether the condition came true within `limit`.
    pub fn run_until(&mut self, limit: Duration, condition: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        loop {
            self.step();
            if condition(self) || self.now >= end {
                return condition(self);
            }
            let timers = self.ranks.iter().filter_map(|rank| {
                if rank.stopped_until > self.now {
                    Some(rank.stopped_until)
                } else {
                    rank.machine.poll_timeout()
                }
            });
            let next =
                timers.chain(self.in_flight.keys().next().map(|key| key.0)).fold(end, Time::min);
            assert!(next > self.now, "the driver would spin");
            self.now = next;
        }
    }

    fn step(&mut self) {
        let now = self.now;
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= now) {
            let datagram = entry.remove();
            let rank = &mut self.ranks[datagram.to];
            if rank.stopped_until > now {
                let at = rank.stopped_until;
                self.inject(at, datagram);
            } else {
                rank.machine
                    .handle(now, Event::Packet { rail: datagram.rail, bytes: &datagram.bytes });
            }
        }
        for id in 0..self.ranks.len() {
            if self.ranks[id].stopped_until <= now {
                self.ranks[id].machine.handle(now, Event::Tick);
                while let Some(action) = self.ranks[id].machine.poll_action() {
                    self.act(id, action);
                }
            }
        }
    }

    fn act(&mut self, id: usize, action: Action) {
        let rank = &mut self.ranks[id];
        match action {
            Action::Transmit { link, packet, .. } => {
                let length = self.key.seal(&packet, &mut self.buffer);
                self.transmit(id, link, Bytes::copy_from_slice(&self.buffer[..length]));
            }
            Action::Redial(link) => {
                self.connections.insert((id, link), Connection::Dialled(self.now));
            }
            Action::Deliver(from, bytes) => {
                if rank.reads {
                    rank.machine.handle(self.now, Event::Read(bytes.len()));
                }
                rank.received.push((from.0 as usize, bytes));
            }
            Action::Finish(message, result) => {
                assert_eq!(self.results.insert(message, result), None)
            }
            Action::Learn(..) => rank.learnt += 1,
            Action::Forget(peer) => {
                self.connections.retain(|key, _| (key.0, key.1.peer) != (id, peer))
            }
        }
    }

    fn transmit(&mut self, from: usize, link: LinkId, bytes: Bytes) {
        let rail = link.rail;
        let connection =
            self.connections.entry((from, link)).or_insert(Connection::Dialled(self.now));
        *connection = match *connection {
            Connection::Open if self.cut[rail] => Connection::Stuck,
            Connection::Dialled(at) if !self.cut[rail] => {
                let tries = [0, 1, 3].map(|seconds| at + Duration::from_secs(seconds));
                let through = tries.iter().any(|at| (self.healed_at[rail]..=self.now).contains(at));
                if through { Connection::Open } else { *connection }
            }
            other => other,
        };
        if !matches!(connection, Connection::Open) {
            return;
        }
        let free_at = &mut self.ranks[from].free_at[rail];
        *free_at = self.now.max(*free_at)
            + Duration::from_secs_f64(bytes.len() as f64 / self.bytes_per_second[rail]);
        let arrival = *free_at + LATENCY;
        let datagram = Datagram { to: link.peer.0 as usize, rail, bytes };
        let doubled = self.random.f64() < self.faults.doubling;
        for _ in 0..=u8::from(doubled) {
            if self.random.f64() >= self.faults.loss {
                let delay = self.faults.delay.mul_f64(self.random.f64().powi(4));
                self.inject(arrival + delay, datagram.clone());
            }
        }
        self.history.push(datagram);
    }
}
