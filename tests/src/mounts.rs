//! The mount table, which answers even when a mount's daemon does not, and disks in memory.

use std::path::{Path, PathBuf};

use rustix::mount::{UnmountFlags, unmount};

use crate::{Cluster, Run};

/// The mountpoints at or below `directory`, latest first.
pub fn below(directory: &Path) -> Vec<PathBuf> {
    let table = std::fs::read("/proc/self/mountinfo").expect("the mount table is readable");
    String::from_utf8_lossy(&table)
        .lines()
        .rev()
        .filter_map(|line| Some(PathBuf::from(line.split(' ').nth(4)?.replace("\\040", " "))))
        .filter(|mountpoint| mountpoint.starts_with(directory))
        .collect()
}

/// Whether something, alive or dead, is mounted on `path`.
pub fn is_mounted(path: &Path) -> bool {
    below(path).iter().any(|mountpoint| mountpoint == path)
}

/// A disk of a chosen size, in memory. Making one takes root.
pub struct Tmpfs {
    pub path: PathBuf,
}

impl Tmpfs {
    #[track_caller]
    pub fn new(cluster: &Cluster, mebibytes: usize) -> Tmpfs {
        let path = cluster.root().join("tmpfs");
        std::fs::create_dir(&path).unwrap();
        let options = format!("size={mebibytes}m,mode=700");
        cluster
            .command("mount")
            .args(["-t", "tmpfs", "-o", &options, "tmpfs"])
            .arg(&path)
            .succeeds();
        Tmpfs { path }
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = unmount(&self.path, UnmountFlags::DETACH);
    }
}
