//! Records that are written once: under the rule `write_once`, and where the backing clones.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use plaitfs_tests::mounts::Image;
use plaitfs_tests::records::{Writer, assert_complete};
use plaitfs_tests::{Cluster, Rank, Run, programs};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::{backing, short_deadline};

const FILE: &str = "data.bin";
const RULE: &str = "[[files]]\nmatch = '*.bin'\nwrite_once = true";
/// Longer than any file of a journal.
const OLD: usize = 24 << 20;
const RECORD: usize = 300_000;

/// Each rank appends large records, with a small one after each. Gives the file's length.
fn append_mixed(cluster: &Cluster, rounds: u32) -> u64 {
    let mut writers: Vec<_> = cluster
        .ranks
        .iter()
        .zip(0..)
        .map(|(rank, id)| (rank.open_append(FILE), Writer::new(id)))
        .collect();
    for _ in 0..rounds {
        for (file, writer) in &mut writers {
            writer.append(file, 1_000_003);
            writer.append(file, 100);
        }
    }
    writers.iter().for_each(|(file, _)| file.sync_all().unwrap());
    let main = cluster[0].backing.join(FILE);
    assert_complete(&main, &vec![2 * rounds; writers.len()]);
    verify(&cluster[0]);
    fs::metadata(main).unwrap().len()
}

fn verify(rank: &Rank) {
    rank.command(programs::plait()).arg("verify").arg(rank.path(FILE)).succeeds();
}

#[test]
fn large_records_are_not_staged_and_small_ones_between_them_are() {
    for ranks in [1, 3] {
        let cluster = Cluster::of(ranks).config(RULE).start();
        let len = append_mixed(&cluster, 8);
        let staged: u64 = cluster.ranks.iter().map(|it| it.status().counters.staged_bytes).sum();
        assert!((800..len / 100).contains(&staged), "{staged} bytes were staged for {len}");
        cluster.unmount_all();
        backing::assert_tidy(&cluster);
    }
}

#[test]
fn a_backing_that_clones_takes_each_byte_once_with_no_rule() {
    for (reflink, expected) in [(1, 1.0..1.3), (0, 2.0..2.3)] {
        let mut cluster = Cluster::of(2).local_backing().prepare();
        let make = format!("truncate -s 300M image; mkfs.xfs -q -m reflink={reflink} image");
        let disk = Image::mount(&cluster, &make);
        cluster.ranks.iter_mut().for_each(|rank| rank.backing.clone_from(&disk.path));
        cluster.start_all();
        let before = disk.bytes_written();
        let len = append_mixed(&cluster, 12);
        let ratio = (disk.bytes_written() - before) as f64 / len as f64;
        assert!(expected.contains(&ratio), "{ratio} bytes were written for each");
        cluster.unmount_all();
    }
}

fn limit_files(rank: &Rank, current: Option<u64>) {
    let limit = Rlimit { current, maximum: None };
    prlimit(Pid::from_raw(rank.pid() as i32), Resource::Fsize, limit).unwrap();
}

/// Rank 1's record is decided, and neither rank can write it. Gives the inode number.
fn stuck_in_an_epoch() -> (Cluster, u64) {
    let cluster = Cluster::of(2).config(&(short_deadline() + RULE)).start();
    let mut files = [0, 1].map(|rank| cluster[rank].open_append(FILE));
    for _ in 0..OLD >> 19 {
        files[0].write_all(&[b'o'; 1 << 19]).unwrap();
    }
    files[0].sync_all().unwrap();
    cluster.ranks.iter().for_each(|rank| limit_files(rank, Some(OLD as u64)));
    files[1].write_all(&[b'n'; RECORD]).unwrap();
    files[1].sync_all().unwrap_err();
    let unfinished = format!(".{OLD}");
    let state = fs::read_dir(&backing::entries(&cluster, "files")[0]).unwrap();
    assert!(state.flatten().any(|it| it.file_name().to_str().unwrap().ends_with(&unfinished)));
    let inode = fs::metadata(cluster.main_file(FILE)).unwrap().ino();
    (cluster, inode)
}

fn text(parts: &[(&str, usize)]) -> String {
    parts.iter().map(|(part, count)| part.repeat(*count)).collect()
}

#[test]
fn one_death_in_an_epoch_costs_no_copy_even_if_the_journal_is_gone() {
    for (victim, survivor) in [(0, 1), (1, 0)] {
        let (cluster, inode) = stuck_in_an_epoch();
        cluster[victim].kill();
        fs::remove_dir_all(&cluster[victim].journal).unwrap();
        limit_files(&cluster[survivor], None);
        cluster[survivor].append(FILE, "last");
        assert!(cluster[survivor].read(FILE) == text(&[("o", OLD), ("n", RECORD), ("last", 1)]));
        assert_eq!(fs::metadata(cluster.main_file(FILE)).unwrap().ino(), inode);
        verify(&cluster[survivor]);
    }
}

#[test]
fn a_job_that_is_killed_in_an_epoch_costs_a_copy_and_no_record() {
    let (cluster, inode) = stuck_in_an_epoch();
    cluster.ranks.iter().for_each(Rank::kill);
    let mut stale = File::options().append(true).open(cluster.main_file(FILE)).unwrap();
    stale.write_all(b"outside").unwrap();

    cluster[0].start();
    cluster[0].append(FILE, "meanwhile");
    assert!(cluster[0].read(FILE) == text(&[("o", OLD), ("meanwhile", 1)]));
    assert_ne!(fs::metadata(cluster.main_file(FILE)).unwrap().ino(), inode);
    assert!(backing::lost(&cluster).ends_with("outside"));
    stale.write_all(b"a write that was under way").unwrap();

    cluster[1].start();
    assert!(cluster[1].read(FILE) == text(&[("o", OLD), ("meanwhile", 1), ("n", RECORD)]));
    verify(&cluster[1]);
}
