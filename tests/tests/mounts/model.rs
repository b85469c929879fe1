//! Random operations through three ranks agree with a filesystem kept in memory.

mod tree;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use plaitfs_tests::Cluster;
use rustix::fs::OFlags;

use self::tree::{Place, TOP, Tree};

const FILES: [&str; 3] = ["a", "b.log", "c"];
const DIRS: [&str; 2] = ["d", "e"];
const STEPS: usize = 600;

struct Open {
    file: File,
    rank: usize,
    inode: usize,
}

/// One random history, in a directory of its own.
struct History<'a> {
    cluster: &'a Cluster,
    seed: u64,
    rng: fastrand::Rng,
    tree: Tree,
    files: Vec<Open>,
    dirs: Vec<Open>,
    /// The rank that takes this step, when it began, and what a failure says of it.
    rank: usize,
    began: SystemTime,
    at: String,
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 20];
    let len = file.read_at(&mut bytes, 0).unwrap();
    bytes[..len].to_vec()
}

fn through(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn names_in(dir: PathBuf) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| name(entry).unwrap()).collect();
    names.sort();
    names
}

impl History<'_> {
    /// From the top of a mount, or of the backing. None for a directory that was removed.
    fn path(&self, dir: usize) -> Option<PathBuf> {
        Some(PathBuf::from(self.seed.to_string()).join(self.tree.path(dir)?))
    }

    /// A directory, and this rank's way to it: its path, or a descriptor from earlier.
    fn pick_dir(&mut self) -> (usize, PathBuf) {
        let held: Vec<_> = self.dirs.iter().filter(|held| held.rank == self.rank).collect();
        if let Some(held) = self.rng.choice(held).filter(|_| self.rng.usize(..3) == 0) {
            return (held.inode, through(&held.file));
        }
        let dir = self.rng.choice(self.tree.dirs()).filter(|_| self.rng.bool()).unwrap_or(TOP);
        (dir, self.cluster[self.rank].path(self.path(dir).unwrap()))
    }

    fn pick(&mut self, names: &[&'static str]) -> (Place, PathBuf) {
        let ((dir, path), name) = (self.pick_dir(), names[self.rng.usize(..names.len())]);
        ((dir, name), path.join(name))
    }

    #[track_caller]
    fn agree<T>(&self, outcome: std::io::Result<T>, succeeds: bool) -> Option<T> {
        assert_eq!(outcome.is_ok(), succeeds, "{}: {:?}", self.at, outcome.as_ref().err());
        outcome.ok()
    }

    fn use_descriptor(&mut self, line: Vec<u8>) {
        let (at, chosen) = (&self.at, self.rng.usize(..self.files.len()));
        let Open { file, rank, inode } = &self.files[chosen];
        match self.rng.usize(..6) {
            0 => self.tree.check(*inode, &file.metadata().unwrap(), at),
            1 => {
                assert!(self.rng.bool() || contents(file) == self.tree[*inode].bytes, "{at}");
                self.files.swap_remove(chosen);
            }
            _ => {
                // Appends on two ranks are ordered exactly only by something between them, such as a read.
                if self.tree[*inode].appender.replace(*rank).is_some_and(|last| last != *rank) {
                    assert!(contents(file) == self.tree[*inode].bytes, "{at}");
                }
                let began = SystemTime::now();
                (&*file).write_all(&line).unwrap();
                self.tree.change(*inode, began).extend(line);
            }
        }
    }

    fn edit(&mut self, line: Vec<u8>) {
        let (place, path) = self.pick(&FILES);
        let (inode, offset) = (self.tree.find(place), self.rng.usize(..2000));
        let file = self.agree(File::options().write(true).open(path), inode.is_some());
        let Some((file, inode)) = file.zip(inode) else { return };
        if self.rng.bool() {
            file.set_len(offset as u64).unwrap();
            self.tree.change(inode, self.began).resize(offset, 0);
        } else {
            file.write_all_at(&line, offset as u64).unwrap();
            let bytes = self.tree.change(inode, self.began);
            bytes.resize(bytes.len().max(offset + line.len()), 0);
            bytes[offset..][..line.len()].copy_from_slice(&line);
        }
    }

    fn use_file(&mut self, line: Vec<u8>) {
        let ((place, path), (other, other_path)) = (self.pick(&FILES), self.pick(&FILES));
        let (inode, began) = (self.tree.find(place), self.began);
        match self.rng.usize(..10) {
            0..=2 => {
                let file = File::options().read(true).append(true).create(true).open(path);
                let inode = inode.or_else(|| self.tree.make(place, false, began));
                let opened = self.agree(file, inode.is_some()).zip(inode);
                let rank = self.rank;
                self.files.extend(opened.map(|(file, inode)| Open { file, rank, inode }));
            }
            3 => {
                let written = fs::write(path, &line);
                let inode = inode.or_else(|| self.tree.make(place, false, began));
                if let Some(((), inode)) = self.agree(written, inode.is_some()).zip(inode) {
                    *self.tree.change(inode, began) = line;
                }
            }
            4 => {
                let renamed = (fs::rename(path, other_path), self.tree.rename(place, other, began));
                self.agree(renamed.0, renamed.1);
            }
            5 => {
                let removed = (fs::remove_file(path), self.tree.remove(place, began));
                self.agree(removed.0, removed.1);
            }
            6 => {
                let linked = fs::hard_link(path, other_path);
                let allowed = inode.is_some_and(|inode| self.tree.link(other, inode, began));
                self.agree(linked, allowed);
            }
            7 => {
                let read = self.agree(fs::read(path), inode.is_some());
                assert!(read.as_ref() == inode.map(|it| &self.tree[it].bytes), "{}", self.at);
            }
            _ => {
                let found = self.agree(fs::metadata(path), inode.is_some()).zip(inode);
                found.inspect(|(meta, inode)| self.tree.check(*inode, meta, &self.at));
            }
        }
    }

    fn rename_dir(&mut self) {
        let ((from, path), (to, to_path)) = (self.pick(&DIRS), self.pick(&DIRS));
        // A directory moves only into an older one. The kernel cannot follow two that change places.
        if self.tree.find(from).is_none_or(|moved| moved <= to.0) {
            return;
        }
        // As `mv` does. In the middle of a rename, the kernel cannot take note of another rank's.
        for (dir, name) in [from, to] {
            self.path(dir).inspect(|dir| _ = self.cluster[self.rank].path(dir.join(name)).exists());
        }
        let renamed = (fs::rename(path, to_path), self.tree.rename(from, to, self.began));
        self.agree(renamed.0, renamed.1);
    }

    fn use_dir(&mut self) {
        let ((place, path), (dir, dir_path)) = (self.pick(&DIRS), self.pick_dir());
        match self.rng.usize(..11) {
            0 | 1 => {
                let made = (fs::create_dir(path), self.tree.make(place, true, self.began));
                self.agree(made.0, made.1.is_some());
            }
            2 | 3 => {
                let removed = (fs::remove_dir(path), self.tree.remove(place, self.began));
                self.agree(removed.0, removed.1);
            }
            4..=6 => self.rename_dir(),
            7 | 8 => {
                let how = if self.rng.bool() { OFlags::PATH } else { OFlags::DIRECTORY };
                let file = File::options().read(true).custom_flags(how.bits() as i32).open(path);
                let (inode, rank) = (self.tree.find(place), self.rank);
                let held = self.agree(file, inode.is_some()).zip(inode);
                self.dirs.extend(held.map(|(file, inode)| Open { file, rank, inode }));
                self.dirs.drain(..self.dirs.len().saturating_sub(6));
            }
            _ => {
                self.tree.check(dir, &fs::metadata(&dir_path).unwrap(), &self.at);
                assert_eq!(names_in(dir_path), self.tree.names(dir), "{}", self.at);
            }
        }
    }

    fn step(&mut self, step: usize) {
        let line = format!("{step} {}\n", "x".repeat(self.rng.usize(..600))).into_bytes();
        (self.rank, self.began) = (self.rng.usize(..3), SystemTime::now());
        self.at = format!("seed {}, step {step}", self.seed);
        match self.rng.usize(..16) {
            0..=4 if !self.files.is_empty() => self.use_descriptor(line),
            5 => self.edit(line),
            6..=9 => self.use_dir(),
            _ => self.use_file(line),
        }
    }

    /// Compares every name with the backing, and with what each rank shows of it.
    fn check_stored(&self) {
        for (dir, path) in self.tree.dirs().into_iter().map(|dir| (dir, self.path(dir).unwrap())) {
            assert_eq!(names_in(self.cluster.main_file(&path)), self.tree.names(dir), "{path:?}");
            for (name, inode) in &self.tree[dir].entries {
                let (path, at) = (path.join(name), format!("{name} in {path:?}"));
                let main = self.cluster.main_file(&path);
                assert!(
                    main.is_dir() || fs::read(&main).unwrap() == self.tree[*inode].bytes,
                    "{at}"
                );
                for rank in &self.cluster.ranks {
                    let shown = fs::metadata(rank.path(&path)).unwrap();
                    assert_eq!(shown.ino(), fs::metadata(&main).unwrap().ino(), "{at}");
                    self.tree.check(*inode, &shown, &at);
                }
            }
        }
    }
}

fn run(cluster: &Cluster, seed: u64) {
    let began = SystemTime::now();
    fs::create_dir(cluster[0].path(seed.to_string())).unwrap();
    let (rng, tree) = (fastrand::Rng::with_seed(seed), Tree::new(began));
    let (files, dirs, at) = Default::default();
    let mut history = History { cluster, seed, rng, tree, files, dirs, rank: 0, began, at };
    (0..STEPS).for_each(|step| history.step(step));
    history.files.clear();
    cluster.ranks.iter().for_each(|rank| rank.sync());
    history.check_stored();
}

#[test]
fn random_operations_through_three_ranks_agree_with_the_model() {
    let cluster = Cluster::of(3).local_backing().start();
    let seeds = std::env::var("PLAIT_MODEL_SEEDS").map_or(6, |count| count.parse().unwrap());
    (0..seeds).for_each(|seed| run(&cluster, seed));
    cluster.unmount_all();
    assert_eq!(fs::read_dir(cluster.main_file(".plait/lost+found")).unwrap().count(), 0);
}
