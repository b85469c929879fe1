//! Random operations through three ranks agree with a filesystem kept in memory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use plaitfs_tests::Cluster;

const NAMES: [&str; 5] = ["a", "b.log", "c", "d/a", "d/e.log"];
const STEPS: usize = 400;

#[derive(Default)]
struct Model {
    names: BTreeMap<&'static str, usize>,
    inodes: Vec<Vec<u8>>,
    /// The rank that last appended to each inode, if nothing has merged that append for certain.
    unordered: BTreeMap<usize, usize>,
}

impl Model {
    fn create(&mut self, name: &'static str) -> usize {
        *self.names.entry(name).or_insert_with(|| {
            self.inodes.push(Vec::new());
            self.inodes.len() - 1
        })
    }
}

struct Open {
    file: File,
    rank: usize,
    inode: usize,
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 20];
    let len = file.read_at(&mut bytes, 0).unwrap();
    bytes[..len].to_vec()
}

fn run(cluster: &Cluster, seed: u64) {
    let (mut rng, mut model, mut open) =
        (fastrand::Rng::with_seed(seed), Model::default(), Vec::<Open>::new());
    fs::create_dir_all(cluster[0].path(format!("{seed}/d"))).unwrap();
    for step in 0..STEPS {
        let (rank, name, other) = (rng.usize(..3), NAMES[rng.usize(..5)], NAMES[rng.usize(..5)]);
        let path = |name: &str| cluster[rank].path(format!("{seed}/{name}"));
        let line = format!("{step} {}\n", "x".repeat(rng.usize(..600))).into_bytes();
        let (inode, at) = (model.names.get(name).copied(), format!("seed {seed}, step {step}"));
        match rng.usize(..14) {
            0 | 1 => {
                let file =
                    File::options().read(true).append(true).create(true).open(path(name)).unwrap();
                open.push(Open { file, rank, inode: model.create(name) });
            }
            2..=5 if !open.is_empty() => {
                let Open { file, rank, inode } = &open[rng.usize(..open.len())];
                // Appends on two ranks are ordered exactly only by something between them, such as a read.
                if model.unordered.insert(*inode, *rank).is_some_and(|last| last != *rank) {
                    assert!(contents(file) == model.inodes[*inode], "{at}");
                }
                (&*file).write_all(&line).unwrap();
                model.inodes[*inode].extend(line);
            }
            6 if !open.is_empty() => {
                let Open { file, inode, .. } = open.swap_remove(rng.usize(..open.len()));
                assert!(rng.bool() || contents(&file) == model.inodes[inode], "{at}");
            }
            7 => {
                let file = File::options().write(true).open(path(name));
                assert_eq!(file.is_ok(), inode.is_some(), "{at}");
                let Some((file, inode)) = file.ok().zip(inode) else { continue };
                let (bytes, offset) = (&mut model.inodes[inode], rng.usize(..2000));
                if rng.bool() {
                    file.set_len(offset as u64).unwrap();
                    bytes.resize(offset, 0);
                } else {
                    file.write_all_at(&line, offset as u64).unwrap();
                    bytes.resize(bytes.len().max(offset + line.len()), 0);
                    bytes[offset..][..line.len()].copy_from_slice(&line);
                }
            }
            8 => {
                fs::write(path(name), &line).unwrap();
                let inode = model.create(name);
                model.inodes[inode] = line;
            }
            9 => {
                assert_eq!(fs::rename(path(name), path(other)).is_ok(), inode.is_some(), "{at}");
                if let Some(inode) = inode.filter(|inode| model.names.get(other) != Some(inode)) {
                    model.names.remove(name);
                    model.names.insert(other, inode);
                }
            }
            10 => assert_eq!(
                fs::remove_file(path(name)).is_ok(),
                model.names.remove(name).is_some(),
                "{at}"
            ),
            11 => {
                let linked = inode.filter(|_| !model.names.contains_key(other));
                assert_eq!(
                    fs::hard_link(path(name), path(other)).is_ok(),
                    linked.is_some(),
                    "{at}"
                );
                model.names.extend(linked.map(|inode| (other, inode)));
            }
            _ => {
                assert!(
                    fs::read(path(name)).ok().as_ref() == inode.map(|inode| &model.inodes[inode]),
                    "{at}"
                );
                let links =
                    |inode| model.names.values().filter(|other| **other == inode).count() as u64;
                assert_eq!(
                    fs::metadata(path(name)).ok().map(|meta| meta.nlink()),
                    inode.map(links),
                    "{at}"
                );
            }
        }
    }
    drop(open);
    cluster.ranks.iter().for_each(|rank| rank.sync());
    for name in NAMES {
        let stored = fs::read(cluster.main_file(format!("{seed}/{name}"))).ok();
        assert!(
            stored.as_ref() == model.names.get(name).map(|inode| &model.inodes[*inode]),
            "seed {seed}, {name}"
        );
    }
}

#[test]
fn random_operations_through_three_ranks_agree_with_the_model() {
    let cluster = Cluster::of(3).local_backing().start();
    let seeds = std::env::var("PLAIT_MODEL_SEEDS").map_or(6, |count| count.parse().unwrap());
    (0..seeds).for_each(|seed| run(&cluster, seed));
    cluster.unmount_all();
    assert_eq!(fs::read_dir(cluster.main_file(".plait/lost+found")).unwrap().count(), 0);
}
