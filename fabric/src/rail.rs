//! The endpoints of one rail, and the packets waiting to get into them.
//!
//! Only a new endpoint gets a new connection out of a provider. So the *listener*, whose address
//! peers know, stays, and a link that has gone silent moves to a send-only *dialer*. Peers need
//! not be told, and links that work are left alone.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
    time::Duration,
};

use crate::{
    Error, PeerId,
    address::{EndpointName, RailAddress},
    interfaces::Interface,
    machine::{LinkId, Time},
    ofi::{Destination, Endpoint, Provider},
    wire::{Key, Packet},
};

/// Endpoints are numbered in the order of their opening.
const LISTENER: u64 = 0;
pub(crate) const MAX_DIALERS: usize = 4;
/// Past this the oldest waiting packet is lost, which the machine repairs.
const MAX_WAITING: usize = 128;
/// Each try at a dead peer is a connection attempt, so tries are spaced out.
const FIRST_RETRY: Duration = Duration::from_micros(500);
const LAST_RETRY: Duration = Duration::from_millis(100);
/// A connection that is cut in the middle of a packet holds a receive buffer for ever. After this
/// many redials and this much quiet, all may be held, and the listener is reopened on its port.
const DEAF_REDIALS: usize = 32;
const DEAF_AFTER: Duration = Duration::from_secs(5);

/// How one link leaves this rail.
struct Route {
    to: RailAddress,
    endpoint: u64,
    destination: Option<Destination>,
    waiting: VecDeque<Packet>,
    retry_at: Time,
    pause: Duration,
}

impl Route {
    fn new(to: RailAddress, endpoint: u64) -> Self {
        let waiting = VecDeque::new();
        Self { to, endpoint, destination: None, waiting, retry_at: Time::ZERO, pause: FIRST_RETRY }
    }

    fn move_to(&mut self, endpoint: u64) {
        *self = Self::new(self.to.clone(), endpoint);
    }

    /// Returns whether every packet went.
    fn flush(&mut self, endpoint: &mut Endpoint, key: &Key) -> bool {
        self.destination = self.destination.or_else(|| endpoint.insert(&self.to));
        let Some(destination) = self.destination else { return false };
        while let Some(packet) = self.waiting.front() {
            if !endpoint.send(destination, |buffer| key.seal(packet, buffer)) {
                return false;
            }
            self.waiting.pop_front();
            self.pause = FIRST_RETRY;
        }
        true
    }
}

pub(crate) struct Rail {
    pub place: Interface,
    pub address: RailAddress,
    pub provider: Provider,
    endpoints: BTreeMap<u64, Endpoint>,
    newest: u64,
    routes: BTreeMap<LinkId, Route>,
    /// The routes that have packets waiting.
    busy: BTreeSet<LinkId>,
    /// The last packet and the number of redials, since the listener was opened.
    heard_at: Option<Time>,
    redials: usize,
}

impl Rail {
    pub fn open(
        provider: Provider,
        place: &Interface,
        ports: Option<&RangeInclusive<u16>>,
    ) -> Result<Self, Error> {
        let failed = |cause| match cause {
            Error::NoFreePort { .. } => cause,
            _ => {
                let action = format!("open rail {place} with fabric.provider {:?}", provider.name);
                Error::system(action, cause)
            }
        };
        let listener = match ports.filter(|_| provider.has_ports()) {
            Some(ports) => listen_within(&provider, place, ports),
            None => Endpoint::open(&provider, true),
        };
        let listener = listener.map_err(failed)?;
        Ok(Self {
            place: place.clone(),
            address: RailAddress { ip: place.ip, endpoint: listener.name().map_err(failed)? },
            provider,
            endpoints: BTreeMap::from([(LISTENER, listener)]),
            newest: LISTENER,
            routes: BTreeMap::new(),
            busy: BTreeSet::new(),
            heard_at: None,
            redials: 0,
        })
    }

    pub fn endpoints(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.values_mut()
    }

    /// Returns the number of completions read.
    pub fn progress(&mut self, now: Time, mut receive: impl FnMut(&[u8])) -> usize {
        let mut heard = |packet: &[u8]| {
            self.heard_at = Some(now);
            receive(packet);
        };
        self.endpoints.values_mut().map(|endpoint| endpoint.progress(&mut heard)).sum()
    }

    pub fn enqueue(&mut self, link: LinkId, to: RailAddress, packet: Packet) {
        let route = self.routes.entry(link).or_insert_with(|| Route::new(to, LISTENER));
        if route.waiting.len() >= MAX_WAITING {
            route.waiting.pop_front();
        }
        route.waiting.push_back(packet);
        self.busy.insert(link);
    }

    /// Hands waiting packets to the provider. Returns when to try again with those it refused.
    pub fn flush(&mut self, now: Time, key: &Key) -> Option<Time> {
        self.busy.retain(|link| {
            let Some(route) = self.routes.get_mut(link) else { return false };
            if route.retry_at > now {
                return true;
            }
            let endpoint = self.endpoints.get_mut(&route.endpoint);
            let done = endpoint.is_some_and(|endpoint| route.flush(endpoint, key));
            if !done {
                route.retry_at = now + route.pause;
                route.pause = LAST_RETRY.min(route.pause * 2);
            }
            !done
        });
        self.busy.iter().map(|link| self.routes[link].retry_at).min()
    }

    /// Moves a link to an endpoint that it has not used yet.
    pub fn redial(&mut self, now: Time, link: LinkId) {
        // A domain has no connections to renew, and its endpoints are scarce.
        if self.place.is_domain() {
            return;
        }
        let keeps_endpoints = self.keeps_endpoints();
        if !keeps_endpoints {
            self.revive_listener(now);
        }
        let Some(route) = self.routes.get_mut(&link) else { return };
        if keeps_endpoints && self.endpoints.len() > MAX_DIALERS {
            let next = (route.endpoint + 1) % (self.newest + 1);
            release(route, &mut self.endpoints);
            return route.move_to(next);
        }
        if route.endpoint == self.newest || !self.endpoints.contains_key(&self.newest) {
            match Endpoint::open(&self.provider, false) {
                Ok(dialer) => {
                    self.newest += 1;
                    self.endpoints.insert(self.newest, dialer);
                }
                Err(error) => return tracing::debug!(rail = %self.address, %error, "cannot redial"),
            }
        }
        release(route, &mut self.endpoints);
        route.move_to(self.newest);
        self.close_spare_dialers();
    }

    pub fn forget(&mut self, peer: PeerId) {
        for (_, route) in self.routes.extract_if(.., |link, _| link.peer == peer) {
            release(&route, &mut self.endpoints);
        }
        self.close_spare_dialers();
    }

    /// libfabric 1.17 can crash in closing a `verbs` endpoint whose connection has failed. So those stay
    /// open, and once there are as many as there may be, a silent link tries them in turn.
    fn keeps_endpoints(&self) -> bool {
        self.provider.name.starts_with("verbs")
    }

    fn close_spare_dialers(&mut self) {
        if self.keeps_endpoints() {
            return;
        }
        let used: BTreeSet<_> = self.routes.values().map(|route| route.endpoint).collect();
        self.endpoints.retain(|number, _| *number == LISTENER || used.contains(number));
        let mut dialers = self.endpoints.keys().filter(|&&number| number != LISTENER);
        if dialers.clone().count() > MAX_DIALERS
            && let Some(&oldest) = dialers.next()
        {
            self.close(oldest, self.newest);
        }
    }

    fn close(&mut self, endpoint: u64, successor: u64) {
        self.endpoints.remove(&endpoint);
        for route in self.routes.values_mut().filter(|route| route.endpoint == endpoint) {
            route.move_to(successor);
        }
    }

    fn revive_listener(&mut self, now: Time) {
        let EndpointName::Port(port) = self.address.endpoint else { return };
        self.redials += 1;
        if self.redials >= DEAF_REDIALS && self.heard_at.is_some_and(|at| now >= at + DEAF_AFTER) {
            self.close(LISTENER, LISTENER);
            (self.redials, self.heard_at) = (0, None);
        }
        if !self.endpoints.contains_key(&LISTENER) {
            match listen_on(&self.provider, &self.place, port) {
                Ok(listener) => drop(self.endpoints.insert(LISTENER, listener)),
                Err(error) => {
                    tracing::warn!(rail = %self.address, %error, "cannot listen again yet")
                }
            }
        }
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        if self.keeps_endpoints() && self.newest != LISTENER {
            std::mem::forget(std::mem::take(&mut self.endpoints));
        }
    }
}

fn listen_on(provider: &Provider, place: &Interface, port: u16) -> Result<Endpoint, Error> {
    let found = Provider::find(&provider.name, place, port);
    Endpoint::open(&found.ok_or_else(|| Provider::refusal(&provider.name, place))?, true)
}

/// Each process starts at another port, so that a node's ranks seldom try the same ones.
fn listen_within(
    provider: &Provider,
    place: &Interface,
    ports: &RangeInclusive<u16>,
) -> Result<Endpoint, Error> {
    let start = std::process::id() as usize % ports.len().max(1);
    let all = ports.clone().cycle().skip(start).take(ports.len());
    let mut tries = all.map(|port| listen_on(provider, place, port));
    tries.find(|outcome| !matches!(outcome, Err(Error::PortInUse))).unwrap_or_else(|| {
        Err(Error::NoFreePort {
            first: *ports.start(),
            last: *ports.end(),
            rail: place.to_string(),
        })
    })
}

fn release(route: &Route, endpoints: &mut BTreeMap<u64, Endpoint>) {
    if let (Some(endpoint), Some(destination)) =
        (endpoints.get_mut(&route.endpoint), route.destination)
    {
        endpoint.remove(destination);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::{
        interfaces::resolve,
        shared::now,
        wire::{Kind, tests::packet},
    };

    fn open() -> Rail {
        let place = resolve(&["127.0.0.1".into()]).unwrap().0.remove(0);
        Rail::open(Provider::find("tcp", &place, 0).unwrap(), &place, None).unwrap()
    }

    fn link(peer: u128) -> LinkId {
        LinkId { peer: PeerId(peer), index: 0, rail: 0 }
    }

    /// Repeats a packet, as the machine would, until it arrives.
    #[track_caller]
    fn reach(from: &mut Rail, link: LinkId, to: &mut Rail) {
        let (key, start, mut arrived) = (Key::new(&[0; 32]), Instant::now(), false);
        let mut packet = packet(Kind::Heartbeat, b"");
        packet.header.number = now().as_nanos() as u64;
        while !arrived {
            assert!(start.elapsed() < Duration::from_secs(30));
            from.enqueue(link, to.address.clone(), packet.clone());
            from.flush(now(), &key);
            from.progress(now(), |_| {});
            to.progress(now(), |bytes| {
                arrived |= key.open(bytes).is_some_and(|open| open.0 == packet.header);
            });
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn dialers_are_bounded_and_go_when_their_peers_are_forgotten() {
        let (mut a, mut b) = (open(), open());
        for peer in 0..2 * MAX_DIALERS as u128 {
            reach(&mut a, link(peer), &mut b);
            (0..2).for_each(|_| a.redial(now(), link(peer)));
            reach(&mut a, link(peer), &mut b);
        }
        assert_eq!(a.endpoints.len(), 1 + MAX_DIALERS);
        for peer in 0..2 * MAX_DIALERS as u128 {
            reach(&mut a, link(peer), &mut b);
            a.forget(PeerId(peer));
        }
        assert_eq!((a.endpoints.len(), a.routes.len()), (1, 0));
        reach(&mut a, link(0), &mut b);
    }

    #[test]
    fn peers_that_forgot_each_other_meet_again() {
        let (mut a, mut b) = (open(), open());
        for round in 0..4 {
            reach(&mut a, link(0), &mut b);
            reach(&mut b, link(0), &mut a);
            a.forget(PeerId(0));
            if round % 2 == 0 {
                b.forget(PeerId(0));
            }
        }
    }

    #[test]
    fn a_listener_that_may_be_deaf_is_reopened_at_the_same_address() {
        let (mut a, mut b) = (open(), open());
        reach(&mut a, link(0), &mut b);
        (0..DEAF_REDIALS).for_each(|_| b.redial(now() + DEAF_AFTER, link(0)));
        assert_eq!(b.heard_at, None);
        reach(&mut a, link(0), &mut b);
    }
}
