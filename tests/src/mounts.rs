//! The mount table, which answers even when a mount's daemon does not.

use std::path::{Path, PathBuf};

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
