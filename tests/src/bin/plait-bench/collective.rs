//! Eight ranks read one file, collectively and directly.

use std::fs;
use std::io::Read;
use std::path::Path;

use plaitfs_tests::Cluster;

use crate::delays::behind_bindfs;
use crate::measure::{Effort, Side, fresh_name, ranks};
use crate::sharing::on_each;
use crate::table::{Table, Target};

const RANKS: usize = 8;
const RULE: &str = "[[files]]\nmatch = '*.bin'\ncollective_read = true";
const CAP: usize = 100_000_000;

/// `beneath` is where the files really are.
fn compare(
    effort: Effort,
    cluster: &Cluster,
    beneath: &Path,
    (backing, target): (&str, f64),
) -> Table {
    let mut bytes = vec![0; effort.size(256 << 20)];
    fastrand::fill(&mut bytes);
    let read = |name: &str| {
        fs::write(beneath.join(name), &bytes).unwrap();
        fs::File::open(beneath.join(name)).unwrap().sync_all().unwrap();
        let (time, _) = on_each(&cluster.ranks, |_, rank| {
            let (mut file, mut buffer) =
                (fs::File::open(rank.path(name)).unwrap(), vec![0; 1 << 20]);
            for expected in bytes.chunks(buffer.len()) {
                file.read_exact(&mut buffer[..expected.len()]).unwrap();
                assert!(buffer.starts_with(expected));
            }
        });
        fs::remove_file(cluster[0].path(name)).unwrap();
        time
    };
    let sides = [
        Side::new("with `collective_read`", Target::None, || read(&fresh_name())),
        Side::new("without", Target::AtLeast(target), || read("direct")),
    ];
    let mebibytes = bytes.len() >> 20;
    let job = format!("{RANKS} ranks each read one file of {mebibytes} MiB, {backing}.");
    effort.compare(&job, mebibytes * RANKS, "MiB", &sides)
}

pub fn cached(effort: Effort) -> Table {
    let cluster = ranks(RANKS).config(RULE).start();
    compare(effort, &cluster, &cluster[0].backing, ("which is in the page cache", 0.67))
}

pub fn capped(effort: Effort) -> Table {
    let mut cluster = ranks(RANKS).config(RULE).prepare();
    let beneath = behind_bindfs(&mut cluster, |bindfs| bindfs.arg(format!("--read-rate={CAP}")));
    cluster.start_all();
    // A direct run takes over 20 s, and hardly varies.
    let effort = Effort { rounds: effort.rounds.min(3), ..effort };
    let backing = format!("from a backing that gives 100 MB/s; medians of {}", effort.rounds);
    compare(effort, &cluster, &beneath, (&backing, 4.0))
}
