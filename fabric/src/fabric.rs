//! The handle through which a rank talks to its peers.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Address, Error, PeerId, Request, Stats,
    address::Preferred,
    choice::{self, Choice},
    driver::Driver,
    interfaces,
    machine::{Content, Event, Machine},
    rail::Rail,
    request::Operation,
    shared::{Known, Shared, now},
    wire::Key,
};

/// What [`Fabric::open`] needs.
#[derive(Clone)]
pub struct Options {
    pub id: PeerId,
    /// The secret that all peers share.
    pub key: [u8; 32],
    /// `auto`, or libfabric providers with commas between them. The last is always opened, and so is
    /// the first other that can be, which is preferred.
    pub provider: String,
    /// Interfaces, subnets, addresses or domains. Empty means every usable interface, and loopback.
    pub rails: Vec<String>,
    /// Where rails listen. None leaves that to the system.
    pub ports: Option<RangeInclusive<u16>>,
}

/// One rank's end of the fabric. Its thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Fabric(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    address: Address,
    rail_names: Vec<String>,
    fallback: Option<String>,
    driver: Option<JoinHandle<()>>,
}

impl Fabric {
    /// Opens an endpoint on each rail.
    pub fn open(options: Options) -> Result<Fabric, Error> {
        let Choice { common, preferred, fallback } = choice::open(&options)?;
        let addresses = |rails: &[Rail]| rails.iter().map(|rail| rail.address.clone()).collect();
        let address = Address {
            provider: common[0].provider.name.clone(),
            host: interfaces::host_identity()?,
            rails: addresses(&common),
            preferred: preferred.first().map(|rail| Preferred {
                provider: rail.provider.name.clone(),
                rails: addresses(&preferred),
            }),
        };
        let rails: Vec<_> = common.into_iter().chain(preferred).collect();
        let rail_names = rails.iter().map(|rail| rail.place.name.clone()).collect();

        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())
            .map_err(|cause| Error::system("get random bytes", cause))?;
        let (key, last_session) = (Key::new(&options.key), u64::from_le_bytes(random) >> 1);
        let machine = Machine::new(options.id, key.clone(), address.clone(), last_session);
        let shared = Arc::new(Shared::new(machine)?);
        let driver = Driver::new(shared.clone(), key, rails);
        let driver = (thread::Builder::new().name("fabric".into()).spawn(|| driver.run()))
            .map_err(|cause| Error::system("start the fabric's thread", cause))?;
        Ok(Self(Arc::new(Inner { shared, address, rail_names, fallback, driver: Some(driver) })))
    }

    /// What peers need in order to reach this rank.
    pub fn address(&self) -> Address {
        self.0.address.clone()
    }

    /// Adds a peer to the address vector, until it is removed. Nothing is sent.
    pub fn insert(&self, peer: PeerId, address: Address) -> Result<(), Error> {
        self.0.address.pair(peer, &address)?;
        let known = Known { address: Arc::new(address), inserted: true };
        self.0.shared.state.lock().vector.insert(peer, known);
        Ok(())
    }

    /// The address of a peer that was inserted, or that has sent to us in the last two minutes.
    pub fn lookup(&self, peer: PeerId) -> Option<Address> {
        self.0.shared.state.lock().vector.get(&peer).map(|known| Address::clone(&known.address))
    }

    /// The whole address vector, in order of id.
    pub fn peers(&self) -> Vec<(PeerId, Address)> {
        let state = self.0.shared.state.lock();
        let mut peers: Vec<_> =
            state.vector.iter().map(|(&id, known)| (id, Address::clone(&known.address))).collect();
        peers.sort_by_key(|peer| peer.0);
        peers
    }

    /// Takes a peer out of the address vector, and fails the messages that wait for it.
    pub fn remove(&self, peer: PeerId) {
        let mut state = self.0.shared.state.lock();
        state.vector.remove(&peer);
        state.machine.handle(now(), Event::Remove(peer));
        self.0.shared.notify(state);
    }

    /// Sends a message without blocking. The request completes when the peer has acknowledged it;
    /// a refusal is there at once.
    pub fn send<T: Serialize + ?Sized>(&self, peer: PeerId, message: &T) -> Request<()> {
        self.send_with(peer, message, Bytes::new())
    }

    /// The same, with bytes after the message that are not copied on their way to the rails.
    pub fn send_with<T: Serialize + ?Sized>(
        &self,
        peer: PeerId,
        message: &T,
        bulk: Bytes,
    ) -> Request<()> {
        let encoded =
            postcard::to_stdvec(message).map_err(|cause| Error::Encode(cause.to_string()));
        let shared = self.0.shared.clone();
        let mut state = shared.state.lock();
        let id = state.new_ticket();
        let queued = encoded.and_then(|bytes| {
            let address = state.vector.get(&peer).ok_or(Error::UnknownPeer(peer))?.address.clone();
            state.machine.send(now(), peer, &address, id, Content(bytes.into(), bulk))
        });
        if queued.is_err() {
            state.finish(id, queued);
        }
        shared.notify(state);
        Request { shared, id, operation: Operation::Send { to: peer, done: || () } }
    }

    /// Receives the next message from any peer.
    pub fn receive<T: DeserializeOwned>(&self) -> Request<(PeerId, T)> {
        self.receive_by(|peer, bytes| decode(peer, bytes).map(|(_, message, _)| (peer, message)))
    }

    /// The same, with the bytes that came after it.
    pub fn receive_with<T: DeserializeOwned>(&self) -> Request<(PeerId, T, Bytes)> {
        self.receive_by(decode)
    }

    fn receive_by<T>(&self, decode: fn(PeerId, Bytes) -> Result<T, Error>) -> Request<T> {
        let id = self.0.shared.state.lock().new_ticket();
        Request { shared: self.0.shared.clone(), id, operation: Operation::Receive { decode } }
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.0.shared.state.lock().machine.stats();
        for (rail, name) in stats.rails.iter_mut().zip(&self.0.rail_names) {
            rail.name.clone_from(name);
        }
        Stats { fallback: self.0.fallback.clone(), ..stats }
    }
}

fn decode<T: DeserializeOwned>(peer: PeerId, bytes: Bytes) -> Result<(PeerId, T, Bytes), Error> {
    match postcard::take_from_bytes(&bytes) {
        Ok((message, rest)) => Ok((peer, message, bytes.slice_ref(rest))),
        Err(cause) => Err(Error::Decode { peer, cause: cause.to_string() }),
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closing = true;
        self.shared.notify(state);
        // The driver itself drops the last clone if a task that it wakes owned it.
        if let Some(driver) = self.driver.take()
            && driver.thread().id() != thread::current().id()
        {
            // A panic there has been reported already, and has failed every request.
            let _ = driver.join();
        }
    }
}
