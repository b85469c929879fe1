//! Collective reads.

use std::fs;
use std::os::unix::fs::FileExt;
use std::thread;

use plaitfs_client::{File, Mode};
use plaitfs_tests::{Cluster, Rank, wait_until};
use rustix::fs::{Advice, fadvise};

const MIB: usize = 1 << 20;
const RULE: &str = "[[files]]\nmatch = '*.in'\ncollective_read = true";

fn random_file(cluster: &Cluster, name: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    fs::write(cluster.main_file(name), &bytes).unwrap();
    bytes
}

/// The bytes that the ranks have read from the backing, and from each other.
fn totals(ranks: &[Rank]) -> (usize, usize) {
    let counters = ranks.iter().map(|rank| rank.status().counters);
    counters.fold((0, 0), |(read, received), counters| {
        (
            read + counters.stripe_read_bytes as usize,
            received + counters.stripe_received_bytes as usize,
        )
    })
}

#[test]
fn ranks_that_read_one_file_share_its_stripes() {
    let cluster = Cluster::of(4).config(RULE).start();
    let len = 20 * MIB + 17;
    let by_rule = |rank: &Rank| fs::read(rank.path("a.in")).unwrap();
    let by_call = |rank: &Rank| {
        let file = File::open(rank.path("b"), Mode::Read).unwrap();
        file.start_read_at_all(vec![0; len + 1], 0).unwrap().wait().unwrap()
    };
    for (name, read) in [("a.in", &by_rule as &(dyn Fn(&Rank) -> Vec<u8> + Sync)), ("b", &by_call)]
    {
        let (bytes, before) = (random_file(&cluster, name, len), totals(&cluster.ranks));
        thread::scope(|scope| {
            for rank in &cluster.ranks {
                scope.spawn(|| assert!(read(rank) == bytes, "{name} was misread"));
            }
        });
        let (from_backing, from_peers) = totals(&cluster.ranks);
        let (from_backing, from_peers) = (from_backing - before.0, from_peers - before.1);
        // Ranks that start late, and so are not known to the first, cost some more.
        assert!((len..3 * len).contains(&from_backing), "{name}: {from_backing} bytes were read");
        assert!(from_backing + from_peers >= 4 * len);
    }
    cluster.unmount_all();
    assert_eq!(fs::read_dir(cluster.main_file(".plait/readers")).unwrap().count(), 0);
}

#[test]
fn a_changed_file_is_never_served_stale() {
    let cluster = Cluster::of(3).config(RULE).start();
    let mut bytes = random_file(&cluster, "a.in", 3 * MIB);
    let open = |path| fs::File::options().read(true).write(true).open(path).unwrap();
    let readers: Vec<_> = cluster.ranks.iter().map(|rank| open(rank.path("a.in"))).collect();
    let check = |bytes: &[u8], what: &str| {
        for reader in &readers {
            let mut found = vec![0; bytes.len()];
            reader.read_exact_at(&mut found, 0).unwrap();
            assert!(found == bytes, "stale after {what}");
        }
    };
    let mut before = 0;
    for round in 0..8 {
        wait_until("stripes are being kept", || {
            // Before Linux 6.6 the kernel would answer from its own cache.
            readers.iter().for_each(|reader| fadvise(reader, 0, None, Advice::DontNeed).unwrap());
            check(&bytes, "no change");
            totals(&cluster.ranks).0 >= before + bytes.len()
        });
        // Counted from before the change, since a slow first read of it may keep stripes already.
        before = totals(&cluster.ranks).0;
        let at = round * 300_000;
        bytes[at] ^= 1;
        // The first append makes the file active, after which changes are epochs.
        match round {
            0 => open(cluster.main_file("a.in")).write_all_at(&bytes[at..=at], at as u64).unwrap(),
            1 | 4 | 7 => readers[1].write_all_at(&bytes[at..=at], at as u64).unwrap(),
            2 | 5 => fs::write(cluster[2].path("a.in"), &bytes).unwrap(),
            _ => {
                bytes[at] ^= 1;
                bytes.push(b'+');
                cluster[0].append("a.in", "+");
            }
        }
        check(&bytes, &format!("change {round}"));
    }
}

#[test]
fn the_stripes_of_a_dead_peer_are_read_directly() {
    let cluster = Cluster::of(3).config(&format!("merge.deadline = '500ms'\n{RULE}")).start();
    let bytes = random_file(&cluster, "a.in", 40 * MIB);
    for (rank, len) in cluster.ranks.iter().zip([1, 1, 20 * MIB]) {
        fs::File::open(rank.path("a.in")).unwrap().read_exact_at(&mut vec![0; len], 0).unwrap();
    }
    assert!(totals(&cluster.ranks[2..]).1 > 0, "the last reader does not use the others");
    cluster[0].kill();
    cluster[1].suspend();
    assert!(fs::read(cluster[2].path("a.in")).unwrap() == bytes);
}
