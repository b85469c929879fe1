use std::time::Duration;

use bytes::Bytes;

use super::{
    Event, MAX_BACKLOG,
    inbox::MAX_HELD,
    outbox::EXPIRY,
    peer::FORGET,
    simulation::{Faults, Network},
};
use crate::{Error, MAX_MESSAGE, PeerId, fuzz_wire, wire::CHUNK};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Runs a test for each of `PLAIT_SIM_SEEDS` seeds, and names the one that fails.
fn for_each_seed(ranks: usize, test: impl Fn(Network)) {
    let seeds = std::env::var("PLAIT_SIM_SEEDS").map_or(200, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let run = std::panic::AssertUnwindSafe(|| test(Network::new(seed, ranks)));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed} failed");
    }
}

fn zeros(length: usize) -> Bytes {
    vec![0; length].into()
}

impl Network {
    #[track_caller]
    fn transfer(&mut self, from: usize, to: usize, length: usize, limit: Duration) {
        let id = self.send(from, to, zeros(length)).unwrap();
        assert!(self.run_until(limit, |network| network.results.contains_key(&id)));
        assert_eq!(self.results[&id], Ok(()));
    }

    fn up_to(&mut self, limit: Duration) -> Duration {
        limit.mul_f64(self.random.f64())
    }

    /// Keeps a trickle of messages going from rank 0 to rank 1.
    fn chat(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.send(0, 1, zeros(10)).unwrap();
            self.run(SECOND.min(end - self.now));
        }
    }

    fn rails_up(&self) -> Vec<bool> {
        self.ranks[0].machine.stats().peers[0].rails_up.clone()
    }
}

#[test]
fn messages_arrive_whole_in_order_and_at_most_once_whatever_happens() {
    for_each_seed(3, |mut network| {
        let (loss, doubling) = (network.random.f64() * 0.3, network.random.f64() * 0.3);
        network.faults = Faults { loss, doubling, delay: network.up_to(SECOND) };
        let mut sent = Vec::new();
        for number in 0..150u8 {
            let (from, to) = (network.random.usize(..3), network.random.usize(..3));
            let awake = network.ranks[from].stopped_until <= network.now;
            match network.random.u8(..40) {
                0..3 => {
                    let cut = network.random.u8(..3) == 0;
                    network.set_cut(from % 2, cut);
                }
                3 => {
                    let longest = [SECOND, 10 * SECOND, 2 * FORGET][to];
                    network.ranks[from].stopped_until = network.now + network.up_to(longest);
                }
                4 if to == 0 => {
                    let pause = network.up_to(2 * FORGET);
                    network.run(pause);
                }
                5 if awake => {
                    network.ranks[from]
                        .machine
                        .handle(network.now, Event::Remove(PeerId(to as u128)));
                }
                6..9 => {
                    if let Some(&(id, from, to, _)) = sent.last() {
                        let from: usize = from;
                        network.ranks[from]
                            .machine
                            .handle(network.now, Event::Cancel(PeerId(to as u128), id));
                    }
                }
                9..14 => {
                    for old in network.random.choose_multiple(network.history.clone(), 20) {
                        network.inject(network.now, old);
                    }
                }
                _ if awake => {
                    let longest = if network.random.u8(..8) == 0 { 4 * CHUNK } else { 100 };
                    let mut bytes = vec![number; network.random.usize(1..longest)];
                    network.random.fill(&mut bytes[1..]);
                    let bytes = Bytes::from(bytes);
                    sent.push((network.send(from, to, bytes.clone()).unwrap(), from, to, bytes));
                }
                _ => {}
            }
            let pause = network.up_to(100 * MILLISECOND);
            network.run(pause);
        }

        network.faults = Faults::default();
        (0..2).for_each(|rail| network.set_cut(rail, false));
        let awake = network.ranks.iter().map(|rank| rank.stopped_until).max().unwrap();
        network.run(awake.saturating_sub(network.now));
        assert!(network.run_until(10 * SECOND, |network| network.results.len() == sent.len()));
        for (from, to) in (0..9).map(|pair| (pair / 3, pair % 3)) {
            let mut received =
                network.ranks[to].received.iter().filter(|one| one.0 == from).peekable();
            for (id, .., bytes) in sent.iter().filter(|one| (one.1, one.2) == (from, to)) {
                let arrived = received.next_if(|one| one.1 == *bytes).is_some();
                assert!(
                    arrived || network.results[id].is_err(),
                    "an acknowledged message is missing"
                );
            }
            assert!(received.next().is_none(), "a message came twice, late or damaged");
            network.transfer(from, to, 10, 10 * SECOND);
        }

        network.run(4 * FORGET);
        for rank in &network.ranks {
            let machine = &rank.machine;
            assert_eq!((machine.peers.len(), machine.poll_timeout()), (0, None));
            assert_eq!((machine.backlog, machine.common.partial, machine.common.unread), (0, 0, 0));
        }
    });
}

#[test]
fn every_message_gets_through_a_network_that_only_loses_and_reorders() {
    for_each_seed(2, |mut network| {
        network.faults =
            Faults { loss: 0.2, doubling: 0.2, delay: network.up_to(50 * MILLISECOND) };
        for number in 0..100 {
            network
                .send(
                    number % 2,
                    1 - number % 2,
                    zeros(if number < 4 { 3 * CHUNK } else { number }),
                )
                .unwrap();
        }
        assert!(network.run_until(30 * SECOND, |network| network.results.len() == 100));
        assert!(network.results.values().all(Result::is_ok));
    });
}

#[test]
fn traffic_leaves_a_cut_rail_within_1_s_and_returns_within_3_s() {
    for_each_seed(2, |mut network| {
        let (rail, before, cut_for) =
            (network.random.usize(..2), network.up_to(SECOND), network.up_to(90 * SECOND));
        network.chat(SECOND + before);
        network.set_cut(rail, true);
        network.transfer(0, 1, 4 * CHUNK, SECOND);
        network.chat(2 * SECOND + cut_for);
        assert!(!network.ranks[0].machine.stats().rails[rail].healthy);
        network.set_cut(rail, false);
        network.chat(3 * SECOND);
        let carried =
            |network: &Network| network.ranks[1].machine.stats().rails[rail].received_bytes;
        let before = carried(&network);
        network.transfer(0, 1, 4 * CHUNK, 20 * MILLISECOND);
        assert!(carried(&network) > before);
    });
}

#[test]
fn peers_reconnect_within_3_s_after_every_rail_was_cut() {
    for_each_seed(2, |mut network| {
        let (before, cut_for) = (network.up_to(3 * SECOND), network.up_to(200 * SECOND));
        network.chat(before);
        (0..2).for_each(|rail| network.set_cut(rail, true));
        network.chat(cut_for);
        (0..2).for_each(|rail| network.set_cut(rail, false));
        let (start, id) = (network.now, network.send(0, 1, zeros(10)).unwrap());
        network.run_until(30 * SECOND, |network| network.results.contains_key(&id));
        assert_eq!(network.results.get(&id), Some(&Ok(())));
        let took = network.now - start;
        assert!(took <= 3 * SECOND, "{took:?} after a cut of {cut_for:?} at {before:?}");
    });
}

#[test]
fn striping_follows_the_speed_of_each_rail() {
    for (speeds, share) in [([50e6, 50e6], 0.9), ([50e6, 12e6], 0.85), ([5e6, 50e6], 0.85)] {
        let mut network = Network::new(0, 2);
        network.bytes_per_second = speeds;
        (0..32).for_each(|_| network.transfer(0, 1, 1 << 20, SECOND));
        let speed = f64::from(32 << 20) / network.now.as_secs_f64();
        assert!(speed >= share * (speeds[0] + speeds[1]), "{speed} over {speeds:?}");
    }
}

#[test]
fn heartbeats_stop_soon_after_the_last_message() {
    let mut network = Network::new(0, 2);
    network.transfer(0, 1, 10, MILLISECOND * 2);
    network.run(6 * SECOND);
    let packets = network.history.len();
    network.run(FORGET / 2);
    assert_eq!((network.history.len(), network.rails_up()), (packets, vec![true; 2]));
}

#[test]
fn replays_deliver_nothing_even_after_the_peer_was_forgotten() {
    let mut network = Network::new(0, 2);
    network.transfer(0, 1, 10, SECOND);
    let recording: Vec<_> = network.history.iter().filter(|old| old.to == 1).cloned().collect();
    for pause in [SECOND, 2 * FORGET] {
        network.run(pause);
        let refused = network.ranks[1].machine.refused;
        recording.iter().for_each(|old| network.inject(network.now, old.clone()));
        network.run(10 * SECOND);
        assert!(network.ranks[1].machine.refused > refused);
        assert_eq!((network.ranks[1].received.len(), network.ranks[1].learnt), (1, 1));
    }
}

#[test]
fn a_packet_for_one_rank_is_refused_by_another() {
    let mut network = Network::new(0, 3);
    network.transfer(0, 1, 10, SECOND);
    let recording = network.history.clone();
    for mut old in recording.iter().cloned() {
        old.to = 2;
        network.inject(network.now, old);
    }
    network.run(SECOND);
    let stats = network.ranks[2].machine.stats();
    assert_eq!((stats.refused, stats.peers.len()), (recording.len() as u64, 0));
}

#[test]
fn messages_to_a_stopped_peer_are_bounded_and_expire_and_it_works_on_waking() {
    for first in 0..2 {
        let mut network = Network::new(0, 3);
        network.transfer(0, 1, 10, SECOND);
        let wakes = network.now + 3 * 3600 * SECOND;
        network.ranks[1].stopped_until = wakes;
        let large = zeros(MAX_MESSAGE - 1024);
        let queued: Vec<_> =
            std::iter::from_fn(|| network.send(0, 1, large.clone()).ok()).collect();
        assert_eq!(queued.len(), MAX_BACKLOG / MAX_MESSAGE);
        network.transfer(0, 2, 10, 20 * MILLISECOND);
        network.run(EXPIRY);
        assert!(queued.iter().all(|id| network.results[id] == Err(Error::Expired(PeerId(1)))));

        network.run(wakes - network.now - MILLISECOND);
        assert!(network.ranks[0].machine.peers.is_empty());
        network.run(MILLISECOND);
        network.transfer(first, 1 - first, 10, 5 * MILLISECOND);
        network.transfer(1 - first, first, 10, 5 * MILLISECOND);
    }
}

#[test]
fn a_cancelled_message_is_skipped_and_blocks_nothing() {
    let mut network = Network::new(0, 2);
    let large = network.send(0, 1, zeros(MAX_MESSAGE)).unwrap();
    network.run(10 * MILLISECOND);
    network.ranks[0].machine.handle(network.now, Event::Cancel(PeerId(1), large));
    network.transfer(0, 1, 10, 50 * MILLISECOND);
    assert_eq!(network.results[&large], Err(Error::Cancelled));
    assert_eq!(network.ranks[1].received, [(0, vec![0; 10])]);
    assert_eq!(network.ranks[1].machine.common.partial, 0);
}

#[test]
fn a_rank_that_does_not_read_holds_a_bounded_amount_and_loses_nothing() {
    let mut network = Network::new(0, 2);
    network.ranks[1].reads = false;
    let room = 2 * CHUNK + 1024;
    network.ranks[1].machine.common.unread = MAX_HELD - room;
    (0..3).for_each(|_| drop(network.send(0, 1, zeros(CHUNK))));
    network.run(10 * SECOND);
    assert_eq!((network.ranks[1].received.len(), network.results.len()), (2, 2));
    network.ranks[1].machine.handle(network.now, Event::Read(CHUNK));
    assert!(network.run_until(SECOND, |network| network.results.len() == 3));
    assert_eq!(network.ranks[1].received.len(), 3);
}

#[test]
fn signed_nonsense_breaks_no_invariant() {
    for_each_seed(0, |mut network| {
        let random = &mut network.random;
        let mut input = Vec::new();
        for _ in 0..40 {
            // Version, ids and sessions are right, so that the rest reaches the machine.
            let mut packet = vec![1, 1, 0, random.u8(1..3), random.u8(..3)];
            let (links, kind) = (random.u8(..3), random.u8(1..4));
            packet.extend([
                random.u8(..3),
                random.u8(..100),
                random.u8(..3),
                random.u8(..4),
                random.u8(..2),
                links,
            ]);
            packet.extend((0..2 * links).map(|_| random.u8(..8)));
            packet.push(kind);
            if kind == 3 {
                let length = random.u8(..3);
                packet.extend([random.u8(..5), length, 0]);
                packet.extend((0..length).map(|_| random.u8(..)));
            }
            input.push(packet.len() as u8);
            input.extend(packet);
        }
        fuzz_wire(&input);
    });
}
