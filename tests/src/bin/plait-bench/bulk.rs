//! Records of 1 MiB, written twice and once, on the local disk and on a backing of capped bandwidth.

use std::fs;
use std::path::Path;

use plaitfs_tests::mounts::Tmpfs;
use plaitfs_tests::{Cluster, Rank};

use crate::delays::behind_bindfs;
use crate::job::{Job, Manner, WRITERS};
use crate::measure::{Effort, Side, median_of, ranks};
use crate::table::{Table, Target};

const MIB: usize = 1 << 20;
const CAP_MIB: usize = 40;
const RULE: &str = "files = [{ match = 'once/*', write_once = true }]";
const DIRS: [&str; 2] = ["once", "twice"];

/// Runs the job in a directory of the mounts, and checks it in that directory of `beneath`.
fn append(cluster: &Cluster, job: &Job, beneath: &Path, dir: &str) -> std::time::Duration {
    fs::create_dir_all(cluster[0].path(dir)).unwrap();
    let mounts: Vec<_> = cluster.ranks.iter().map(|rank| rank.path(dir)).collect();
    job.run(cluster, Manner::Bypass, &mounts, &beneath.join(dir)).total
}

/// `direct` is a directory on the ranks' backing, which shows what is `beneath`.
fn compare(
    effort: Effort,
    (cluster, job): (&Cluster, &Job),
    (direct, beneath): (&Path, &Path),
    (title, target): (&str, Target),
) -> Table {
    let sides = [
        Side::new("plaitfs, `write_once = true`", Target::None, || {
            append(cluster, job, beneath, DIRS[0])
        }),
        Side::new("plaitfs, by default", Target::None, || append(cluster, job, beneath, DIRS[1])),
        Side::new("`O_APPEND` on the backing (one node only)", target, || {
            job.run(cluster, Manner::Plain, &[direct.into()], beneath).total
        }),
    ];
    let mebibytes = job.records();
    let title = format!("{WRITERS} processes append {mebibytes} records of 1 MiB, {title}.");
    effort.compare(&title, mebibytes, "MiB", &sides)
}

pub fn write_once(effort: Effort) -> Table {
    let cluster = ranks(WRITERS).config(RULE).start();
    let (job, backing) = (Job::new(&cluster, MIB, effort.size(256)), &*cluster[0].backing);
    let title = ("with the local disk as the backing", Target::AtLeast(0.9));
    compare(effort, (&cluster, &job), (backing, backing), title).and(written(effort, &job.part(2)))
}

/// By the kernel's count of what the daemons send to a disk, which leaves out journals in memory.
fn written(effort: Effort, job: &Job) -> Table {
    let mut cluster = ranks(WRITERS).config(RULE).prepare();
    let memory = Tmpfs::new(&cluster, 8192);
    for (number, rank) in cluster.ranks.iter_mut().enumerate() {
        rank.journal = memory.path.join(number.to_string());
    }
    cluster.start_all();
    let of = |rank: &Rank| -> f64 {
        let io = fs::read_to_string(format!("/proc/{}/io", rank.pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
    };
    let so_far = || cluster.ranks.iter().map(of).sum::<f64>();
    let runs = effort.interleave(&DIRS, |dir| {
        let before = so_far();
        append(&cluster, job, &cluster[0].backing, dir);
        (so_far() - before) / (job.records() * MIB) as f64
    });
    let [once, twice] = [0, 1].map(|side| median_of(runs[side].clone()));
    assert!(once >= 1.0, "the kernel counted only {once} bytes for each; is TMPDIR on a disk?");
    Table::figures(
        "Bytes written to the backing for each byte appended.",
        &[
            ("`write_once = true`", once, "", Target::AtMost(1.1)),
            ("by default", twice, "", Target::None),
        ],
    )
}

pub fn capped(effort: Effort) -> Table {
    let mut cluster = ranks(WRITERS).config(RULE).prepare();
    let caps = ["read", "write"].map(|way| format!("--{way}-rate={}", CAP_MIB * MIB));
    let beneath = behind_bindfs(&mut cluster, |bindfs| bindfs.args(caps));
    cluster.start_all();
    let job = Job::new(&cluster, MIB, effort.size(48));
    let title = format!("on a backing that takes {CAP_MIB} MiB/s");
    compare(effort, (&cluster, &job), (&cluster[0].backing, &beneath), (&title, Target::None))
}
