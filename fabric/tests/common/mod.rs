use std::{
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use plaitfs_fabric::{Fabric, Options, PeerId};

pub const DEADLINE: Duration = Duration::from_secs(30);

pub fn options(id: u128, rails: &[&str]) -> Options {
    let rails = rails.iter().map(|rail| rail.to_string()).collect();
    Options { id: PeerId(id), key: [7; 32], provider: "auto".into(), rails, ports: None }
}

pub fn open(id: u128, rails: &[&str]) -> Fabric {
    Fabric::open(options(id, rails)).unwrap()
}

pub fn noise(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

/// Sends one message to peer `id`, and checks that it arrives and is acknowledged.
#[track_caller]
pub fn transfer(from: &Fabric, id: u128, to: &Fabric, message: &Bytes) {
    let sent = from.send(PeerId(id), message);
    assert!(to.receive::<Bytes>().wait(DEADLINE).unwrap().1 == message);
    sent.wait(DEADLINE).unwrap();
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
