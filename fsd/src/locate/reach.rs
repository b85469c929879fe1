//! How far a filesystem's locks reach. One node cannot try that out, so the client's settings must tell.

use std::fs;

use super::Filesystem;

/// Only the node that mounts one of these can use it, so that node's locks are all that there are.
const NODE_LOCAL: [&str; 6] = ["btrfs", "ext4", "overlay", "tmpfs", "xfs", "zfs"];
/// These pass locks to their servers, unless an option says otherwise.
const CLUSTER_WIDE: [&str; 4] = ["ceph", "gpfs", "nfs", "nfs4"];
/// The options of NFS, Lustre, GFS2 and OCFS2 that keep both kinds of lock from other nodes.
const LOCAL_OPTIONS: [&str; 4] = ["nolock", "local_lock=all", "localflock", "localflocks"];

const BEEGFS_SETTING: &str = "tuneUseGlobalFileLocks";
const BEEGFS_CONFIG: &str = "/etc/beegfs/beegfs-client.conf";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    Flock,
    Fcntl,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    EveryRank,
    /// With the setting that makes it so.
    OneNode(String),
    /// As on FUSE, where only the filesystem's own daemon knows.
    Unknown,
}

impl Filesystem {
    pub fn is_node_local(&self) -> bool {
        NODE_LOCAL.contains(&self.kind.as_str())
    }

    pub fn reach(&self, kind: LockKind) -> Reach {
        let own = if kind == LockKind::Flock { "local_lock=flock" } else { "local_lock=posix" };
        let options = || self.options.split(',');
        if self.kind == "beegfs" {
            let named = options().find_map(|option| option.strip_prefix("cfgFile="));
            let config = fs::read_to_string(named.unwrap_or(BEEGFS_CONFIG));
            return config.map_or(Reach::Unknown, |config| beegfs_reach(&config));
        }
        match options().find(|option| *option == own || LOCAL_OPTIONS.contains(option)) {
            _ if self.is_node_local() => Reach::EveryRank,
            Some(option) => Reach::OneNode(option.into()),
            None if CLUSTER_WIDE.contains(&self.kind.as_str()) => Reach::EveryRank,
            None if self.kind == "lustre" && options().any(|it| it == "flock") => Reach::EveryRank,
            None => Reach::Unknown,
        }
    }
}

/// The setting is off unless the client's configuration has it.
fn beegfs_reach(config: &str) -> Reach {
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    match settings.rfind(|(key, _)| key.trim() == BEEGFS_SETTING).map(|(_, value)| value.trim()) {
        Some("true" | "1" | "y" | "yes" | "on") => Reach::EveryRank,
        _ => Reach::OneNode(format!("{BEEGFS_SETTING} = false")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of `flock`, and of `fcntl` locks.
    fn reach(kind: &str, options: &str) -> [Reach; 2] {
        let filesystem = Filesystem { kind: kind.into(), options: options.into() };
        [LockKind::Flock, LockKind::Fcntl].map(|kind| filesystem.reach(kind))
    }

    #[test]
    fn mount_options_tell_how_far_each_kind_of_lock_reaches() {
        let local = |option: &str| Reach::OneNode(option.into());
        for (kind, options, flock, fcntl) in [
            ("ext4", "rw", Reach::EveryRank, Reach::EveryRank),
            ("nfs4", "rw,local_lock=none", Reach::EveryRank, Reach::EveryRank),
            ("nfs", "rw,nolock,local_lock=all", local("nolock"), local("nolock")),
            ("nfs", "local_lock=flock", local("local_lock=flock"), Reach::EveryRank),
            ("nfs", "local_lock=posix", Reach::EveryRank, local("local_lock=posix")),
            ("lustre", "rw,flock", Reach::EveryRank, Reach::EveryRank),
            ("lustre", "rw,localflock", local("localflock"), local("localflock")),
            ("lustre", "rw,noflock", Reach::Unknown, Reach::Unknown),
            ("fuse.glusterfs", "rw", Reach::Unknown, Reach::Unknown),
            ("beegfs", "cfgFile=/nowhere", Reach::Unknown, Reach::Unknown),
        ] {
            assert_eq!(reach(kind, options), [flock, fcntl], "{kind} {options}");
        }
    }

    #[test]
    fn beegfs_locks_hold_on_one_node_unless_its_configuration_says_otherwise() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (config, wide) in [
            ("", false),
            ("tuneUseGlobalFileLocks = false\n# tuneUseGlobalFileLocks = true", false),
            ("tuneUseGlobalAppendLocks = true", false),
            ("a = b\ntuneUseGlobalFileLocks        = true\n", true),
        ] {
            fs::write(&file, config).unwrap();
            for found in reach("beegfs", &format!("rw,cfgFile={}", file.path().display())) {
                assert_eq!(matches!(found, Reach::OneNode(_)), !wide, "{config}");
            }
        }
    }
}
