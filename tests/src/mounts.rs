//! The mount table, which answers even when a mount's daemon does not, and disks of a test's own.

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

/// A mounted disk image. Its loop device goes with the mount.
pub struct Image {
    pub path: PathBuf,
}

impl Image {
    /// `make` is a script that leaves the file `image` in the cluster's root.
    #[track_caller]
    pub fn mount(cluster: &Cluster, make: &str) -> Self {
        assert!(rustix::process::geteuid().is_root(), "only root can mount a disk image");
        let script = format!("{make}; mkdir disk; mount -o loop image disk");
        cluster.command("sh").args(["-ec", &script]).succeeds();
        Self { path: cluster.root().join("disk") }
    }

    pub fn bytes_written(&self) -> u64 {
        let device = rustix::fs::stat(&self.path).unwrap().st_dev;
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let counts = std::fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat"));
        counts.unwrap().split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = unmount(&self.path, UnmountFlags::DETACH);
    }
}
