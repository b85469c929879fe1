//! Collective reads.

use std::fs;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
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
    evict(cluster, name);
    bytes
}

/// A file that a node has in memory is read directly. So these tests need a backing on a disk.
fn evict(cluster: &Cluster, name: &str) {
    for rank in &cluster.ranks {
        let file = fs::File::open(rank.backing.join(name)).unwrap();
        file.sync_all().unwrap();
        fadvise(file, 0, None, Advice::DontNeed).unwrap();
    }
}

#[test]
fn a_file_that_the_node_has_in_memory_is_read_directly() {
    let cluster = Cluster::of(2).local_backing().config(RULE).start();
    let bytes = random_file(&cluster, "a.in", 3 * MIB + 5);
    fs::read(cluster.main_file("a.in")).unwrap();
    assert!(cluster.ranks.iter().all(|rank| fs::read(rank.path("a.in")).unwrap() == bytes));
    assert_eq!(totals(&cluster.ranks), (0, 0));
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
    type Reader = Box<dyn FnMut(usize) -> Vec<u8> + Send>;
    let by_rule: fn(PathBuf) -> Reader = |path| {
        let mut file = fs::File::open(path).unwrap();
        Box::new(move |len| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| (&file).take(len as u64).read_to_end(&mut bytes)).unwrap();
            bytes
        })
    };
    let by_call: fn(PathBuf) -> Reader = |path| {
        let file = File::open(path, Mode::Read).unwrap();
        Box::new(move |len| file.start_read_at_all(vec![0; len], 0).unwrap().wait().unwrap())
    };
    for (name, open) in [("a.in", by_rule), ("b", by_call)] {
        let (bytes, before) = (random_file(&cluster, name, len), totals(&cluster.ranks));
        let mut readers: Vec<_> = cluster.ranks.iter().map(|rank| open(rank.path(name))).collect();
        // These ranks share one page cache, so each makes its choice before another has read it all.
        readers.iter_mut().for_each(|read| _ = read(1));
        thread::scope(|scope| {
            for mut read in readers {
                let bytes = &bytes;
                scope.spawn(move || assert!(read(len + 1) == *bytes, "{name} was misread"));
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
    for reader in &readers {
        evict(&cluster, "a.in");
        reader.read_exact_at(&mut [0], 0).unwrap();
    }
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
