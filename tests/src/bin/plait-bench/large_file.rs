//! Reads and positional writes, which plaitfs passes through, beside bindfs, which does only that.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use plaitfs_tests::Run;
use plaitfs_tests::records::{Writer, assert_complete};

use crate::measure::{Effort, Side, fresh_name, ranks};
use crate::table::{Table, Target};

const MIB: usize = 1 << 20;

/// Does a job with the given contents on a file's path through a mount, and its path beneath.
type Job = fn(&[u8], &Path, &Path) -> Duration;

pub fn write(effort: Effort) -> Table {
    compare(effort, "Positional writes, until synced,", |contents, path, beneath| {
        let start = Instant::now();
        let file = File::create(path).unwrap();
        for (number, block) in contents.chunks(MIB).enumerate() {
            file.write_all_at(block, (number * MIB) as u64).unwrap();
        }
        file.sync_all().unwrap();
        let time = start.elapsed();
        assert_complete(beneath, &[(contents.len() / MIB) as u32]);
        time
    })
}

pub fn read(effort: Effort) -> Table {
    compare(
        effort,
        "Sequential reads, cached beneath the mount only,",
        |contents, path, beneath| {
            fs::write(beneath, contents).unwrap();
            File::open(beneath).unwrap().sync_all().unwrap();
            // Not zeros, so that the pages are touched before the clock starts.
            let mut copy = vec![1; contents.len()];
            let start = Instant::now();
            let mut file = File::open(path).unwrap();
            copy.chunks_mut(MIB).for_each(|block| file.read_exact(block).unwrap());
            let time = start.elapsed();
            assert!(copy == contents, "{} read wrongly", path.display());
            time
        },
    )
}

fn compare(effort: Effort, what: &str, job: Job) -> Table {
    let (blocks, mut writer) = (effort.size(256), Writer::new(0));
    let contents = (0..blocks).map(|_| writer.record(MIB)).collect::<Vec<_>>().concat();
    let cluster = ranks(1).start();
    let [plain, bound] = ["plain", "bound"].map(|name| cluster.root().join(name));
    [&plain, &bound].into_iter().for_each(|directory| fs::create_dir(directory).unwrap());
    cluster.command("bindfs").arg("--no-allow-other").args([&plain, &bound]).succeeds();
    let run = |mount: &Path, beneath: &Path| {
        let name = fresh_name();
        let time = job(&contents, &mount.join(&name), &beneath.join(&name));
        fs::remove_file(mount.join(name)).unwrap();
        time
    };
    let sides = [
        Side::new("plaitfs", Target::None, || run(&cluster[0].mountpoint, &cluster[0].backing)),
        Side::new("bindfs", Target::AtLeast(0.9), || run(&bound, &plain)),
        Side::new("the local filesystem", Target::None, || run(&plain, &plain)),
    ];
    effort.compare(
        &format!("{what} of a {blocks} MiB file, 1 MiB at a time."),
        blocks,
        "MiB",
        &sides,
    )
}
