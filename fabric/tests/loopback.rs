//! Real libfabric over two loopback rails.

mod common;

use std::{
    io::Write,
    net::TcpStream,
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use common::{DEADLINE, eventually, noise, open, options, transfer};
use plaitfs_fabric::{Error, Fabric, MAX_MESSAGE, Options, PeerId};

const RAILS: [&str; 2] = ["127.0.0.1", "127.0.0.2"];

/// Ranks 1 and 2, of which only the first knows the other.
fn pair() -> (Fabric, Fabric) {
    let (a, b) = (open(1, &RAILS), open(2, &RAILS));
    a.insert(PeerId(2), b.address()).unwrap();
    (a, b)
}

#[test]
fn messages_of_every_size_arrive_in_order_over_both_rails() {
    let (a, b) = pair();
    let sizes = [0, 1, 65_532, 65_533, 65_534, 4 << 20, 100, MAX_MESSAGE - 4, 7];
    let messages = sizes.map(noise);
    let sent: Vec<_> = messages.iter().map(|message| a.send(PeerId(2), message)).collect();
    for (message, sent) in messages.into_iter().zip(sent) {
        assert!(b.receive().wait(DEADLINE).unwrap() == (PeerId(1), message));
        sent.wait(DEADLINE).unwrap();
    }
    assert!(b.stats().rails.iter().all(|rail| rail.received_bytes > 0), "{:?}", b.stats());
    let too_large = a.send(PeerId(2), &Bytes::from(vec![0; MAX_MESSAGE]));
    assert_eq!(too_large.test(), Some(Err(Error::TooLarge(MAX_MESSAGE + 4))));
}

#[test]
fn a_peer_that_sends_first_is_known_until_it_is_removed() {
    let (a, b) = pair();
    assert_eq!(b.send(PeerId(1), "early").test(), Some(Err(Error::UnknownPeer(PeerId(1)))));
    for _ in 0..2 {
        assert_eq!(b.lookup(PeerId(1)), None);
        transfer(&a, 2, &b, &noise(10));
        assert_eq!(b.peers(), [(PeerId(1), a.address())]);
        transfer(&b, 1, &a, &noise(20));
        b.remove(PeerId(1));
    }
}

#[test]
fn peers_with_different_rails_all_talk_at_once() {
    let rails: [&[&str]; 4] =
        [&RAILS, &["lo"], &["127.0.0.3", RAILS[1], RAILS[0]], &["127.0.0.0/8"]];
    let ranks: Vec<_> = (0..).zip(rails).map(|(id, rails)| (PeerId(id), open(id, rails))).collect();
    thread::scope(|scope| {
        for (_, rank) in &ranks {
            scope.spawn(|| {
                for (id, other) in &ranks {
                    rank.insert(*id, other.address()).unwrap();
                    (0..500u32).for_each(|number| drop(rank.send(*id, &number)));
                }
                let mut next = [0; 4];
                while next != [500; 4] {
                    let (from, number) = rank.receive::<u32>().wait(DEADLINE).unwrap();
                    assert_eq!(number, next[from.0 as usize]);
                    next[from.0 as usize] += 1;
                }
            });
        }
    });
}

#[test]
fn an_awaited_receive_is_woken_and_an_abandoned_one_loses_nothing() {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (a, b) = pair();
    let (signal, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(signal)));
    let mut context = Context::from_waker(&waker);
    let [mut awaited, mut dropped, cancelled] = [(); 3].map(|()| b.receive::<String>());
    assert!(Pin::new(&mut awaited).poll(&mut context).is_pending());
    assert!(Pin::new(&mut dropped).poll(&mut context).is_pending());
    assert_eq!(cancelled.wait(Duration::ZERO), Err(Error::TimedOut));

    a.send(PeerId(2), "hello").wait(DEADLINE).unwrap();
    (0..2).for_each(|_| woken.recv_timeout(DEADLINE).unwrap());
    drop(dropped);
    cancelled.cancel();
    assert_eq!(cancelled.test(), Some(Err(Error::Cancelled)));
    let hello = (PeerId(1), "hello".to_owned());
    assert_eq!(Pin::new(&mut awaited).poll(&mut context), Poll::Ready(Ok(hello)));
    assert_eq!(awaited.test(), Some(Err(Error::Finished)));
}

#[test]
fn a_dead_peer_holds_up_nobody_and_its_messages_can_be_given_up() {
    let (a, b) = pair();
    let dead = open(3, &RAILS);
    a.insert(PeerId(3), dead.address()).unwrap();
    transfer(&a, 3, &dead, &noise(10));
    let orphan = dead.receive::<u8>();
    drop(dead);
    assert_eq!(orphan.test(), Some(Err(Error::Closed)));

    let [cancelled, removed] = [(); 2].map(|()| a.send(PeerId(3), &noise(8 << 20)));
    transfer(&a, 2, &b, &noise(8 << 20));
    eventually("the dead peer's rails are down", || a.stats().peers[1].rails_up == [false; 2]);
    cancelled.cancel();
    a.remove(PeerId(3));
    assert_eq!(cancelled.wait(DEADLINE), Err(Error::Cancelled));
    assert_eq!(removed.wait(DEADLINE), Err(Error::UnknownPeer(PeerId(3))));
}

#[test]
fn a_peer_with_another_key_is_refused() {
    let b = open(2, &RAILS);
    let stranger = Fabric::open(Options { key: [8; 32], ..options(1, &RAILS) }).unwrap();
    stranger.insert(PeerId(2), b.address()).unwrap();
    let sent = stranger.send(PeerId(2), "hello");
    eventually("its greetings are refused", || b.stats().refused >= 2);
    assert_eq!(
        (sent.test(), b.receive::<String>().test(), b.lookup(PeerId(1))),
        (None, None, None)
    );
}

#[test]
fn garbage_on_a_rail_disturbs_nothing() {
    let (a, b) = pair();
    transfer(&a, 2, &b, &noise(10));
    for (rail, length) in b.stats().rails.iter().cycle().zip([0, 1, 15, 100, 5000, 1 << 20]) {
        let mut stream = TcpStream::connect(&rail.address).unwrap();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        // The provider may hang up before it has read it all.
        let _ = stream.write_all(&noise(length));
        transfer(&a, 2, &b, &noise(1 << 20));
    }
    assert_eq!(b.receive::<Bytes>().test(), None);
}

#[test]
fn bad_options_get_one_line_that_names_the_choices() {
    let refusal = |options| Fabric::open(options).err().unwrap().to_string();
    let rail = refusal(options(1, &["ib\n9"]));
    assert!(rail.contains("lo (127.0.0.1/8)") && !rail.contains('\n'), "{rail}");
    let provider = refusal(Options { provider: "pigeon".into(), ..options(1, &RAILS) });
    assert!(provider.contains("fabric.provider") && provider.contains("tcp"), "{provider}");
}

#[test]
fn other_providers_work_but_not_with_the_default_one() {
    for provider in ["tcp;ofi_rxm", "udp;ofi_rxd", "sockets", "shm"] {
        let [a, b] = [1, 2].map(|id| {
            Fabric::open(Options { provider: provider.into(), ..options(id, &RAILS[..1]) }).unwrap()
        });
        a.insert(PeerId(2), b.address()).unwrap();
        transfer(&a, 2, &b, &noise(1 << 20));
        transfer(&b, 1, &a, &noise(10));
        let refusal = open(3, &RAILS).insert(PeerId(2), b.address()).unwrap_err().to_string();
        assert!(refusal.contains("fabric.provider"), "{refusal}");
    }
}

/// The bytes that a rank has sent through a provider.
fn sent_by(fabric: &Fabric, provider: &str) -> u64 {
    let rails = fabric.stats().rails.into_iter().filter(|rail| rail.provider == provider);
    rails.map(|rail| rail.sent_bytes).sum()
}

fn open_with(id: u128, provider: &str, rails: &[&str]) -> Fabric {
    Fabric::open(Options { provider: provider.into(), ..options(id, rails) }).unwrap()
}

#[test]
fn a_preferred_provider_carries_everything_between_the_ranks_that_have_it() {
    for (provider, rails) in [("sockets", &RAILS[..1]), ("shm", &["shm", RAILS[0]][..])] {
        let [a, b] = [1, 2].map(|id| open_with(id, &format!("{provider},tcp"), rails));
        let without = open(3, &RAILS);
        a.insert(PeerId(2), b.address()).unwrap();
        transfer(&a, 2, &b, &noise(10));
        for (from, id, to) in [(&a, 2, &b), (&b, 1, &a)] {
            eventually("the preferred rail carries a message alone", || {
                let before = sent_by(from, "tcp");
                transfer(from, id, to, &noise(1 << 20));
                sent_by(from, "tcp") == before
            });
            assert!(sent_by(from, provider) >= 1 << 20 && from.stats().fallback.is_none());
        }
        let before = sent_by(&a, provider);
        without.insert(PeerId(1), a.address()).unwrap();
        transfer(&without, 1, &a, &noise(10));
        transfer(&a, 3, &without, &noise(1 << 20));
        assert_eq!(sent_by(&a, provider), before);
    }
}

#[test]
fn a_rail_can_be_a_domain_with_an_address_of_its_own_kind() {
    let [a, b] = [1, 2].map(|id| open_with(id, "shm", &["shm"]));
    let card = serde_json::to_string(&b.address()).unwrap();
    assert!(card.contains("opaque") && !card.contains("127.0"), "{card}");
    a.insert(PeerId(2), serde_json::from_str(&card).unwrap()).unwrap();
    transfer(&a, 2, &b, &noise(1 << 20));
    transfer(&b, 1, &a, &noise(10));
    let mistaken = Options { provider: "shm".into(), ..options(3, &["shm9"]) };
    let refusal = Fabric::open(mistaken).err().unwrap().to_string();
    assert!(refusal.contains("\"shm9\"") && refusal.ends_with(", shm"), "{refusal}");
}

#[test]
fn a_preferred_provider_that_is_missing_is_reported() {
    let stats = open_with(1, "pigeon,tcp", &RAILS).stats();
    assert_eq!((stats.provider.as_str(), stats.rails.len()), ("tcp", 2));
    assert!(stats.fallback.unwrap().contains("\"pigeon\" serves none"));
    assert_eq!(open(1, &RAILS).stats().fallback, None);
}

#[test]
fn rails_listen_within_the_range_of_ports_until_it_is_used_up() {
    // An address that no other test uses, and ports below those that the system gives out.
    let rail = format!("127.77.{}.{}", std::process::id() >> 8 & 255, std::process::id() & 255);
    let within =
        |id| Fabric::open(Options { ports: Some(21_000..=21_002), ..options(id, &[&rail]) });
    let ranks = [1, 2, 3].map(|id| within(id).unwrap());
    let mut addresses = ranks.each_ref().map(|rank| rank.stats().rails.remove(0).address);
    addresses.sort();
    assert_eq!(addresses, [21_000, 21_001, 21_002].map(|port| format!("{rail}:{port}")));
    ranks[0].insert(PeerId(2), ranks[1].address()).unwrap();
    transfer(&ranks[0], 2, &ranks[1], &noise(100_000));
    let refusal = within(4).err().unwrap().to_string();
    assert!(refusal.contains("21000 to 21002") && refusal.contains("fabric.ports"), "{refusal}");
}

#[test]
#[ignore = "a measurement, not a test"]
fn measure_latency_and_speed() {
    let (a, b) = pair();
    let small = noise(100);
    let mut times: Vec<_> = (0..2000)
        .map(|_| {
            let start = Instant::now();
            a.send(PeerId(2), &small);
            b.send(PeerId(1), &b.receive::<Bytes>().wait(DEADLINE).unwrap().1);
            a.receive::<Bytes>().wait(DEADLINE).unwrap();
            start.elapsed()
        })
        .collect();
    times.sort();
    eprintln!("request and reply: median {:?}, 99% {:?}", times[1000], times[1980]);
    let (large, start) = (noise(4 << 20), Instant::now());
    (0..100).for_each(|_| transfer(&a, 2, &b, &large));
    eprintln!("4 MiB messages: {:.0} MiB/s", 400.0 / start.elapsed().as_secs_f64());
}
