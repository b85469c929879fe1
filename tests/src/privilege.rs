//! Root's powers, for the tests that make namespaces and small disks, and scripts that do without them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use crate::{Cluster, Run, patience, programs};

/// Runs the body of the calling test as root: for another user, in a user namespace.
pub fn as_root(test: impl FnOnce()) {
    if rustix::process::geteuid().is_root() {
        return test();
    }
    let turn = Cluster::of(0).prepare();
    let mut again = Command::new("unshare");
    again.args(["--user", "--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let outcome = again.outcome_within(patience() * 5);
    drop(turn);
    let passed = outcome.status.success() && outcome.stdout.contains("1 passed");
    assert!(passed, "{}{}", outcome.stdout, outcome.stderr);
}

/// Who runs a script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Account {
    Root,
    /// Under root, user and group 1, with group 2 besides. Not `nobody`, whom NFS makes of root.
    User,
}

/// `/dev/fuse` may be for root only, and the build directory private. In a mount namespace of its own,
/// a script gets a device node, a view of the programs and an empty `/var/tmp`. Its mounts propagate, as
/// they do under systemd.
const NEW_NODE: &str = r#"
mount -t tmpfs tmpfs dev
mknod -m 666 dev/fuse c 10 229
mount --bind dev/fuse /dev/fuse
mount --bind "$PROGRAMS" programs
mount -t tmpfs tmpfs /var/tmp
mount --make-rshared /
PATH=$PWD/programs:$PATH
cd home
exec "$@"
"#;

impl Account {
    /// Runs a script under `bash -eu`, in a home of its own below the cluster's root, with `plait` on its path.
    pub fn bash(self, cluster: &Cluster, script: &str) -> Command {
        let (root, plait) = (cluster.root(), programs::plait());
        let programs = plait.parent().unwrap();
        for name in ["dev", "programs", "home"] {
            fs::create_dir_all(root.join(name)).unwrap();
        }
        fs::set_permissions(root, Permissions::from_mode(0o755)).unwrap();
        let mut command = cluster.command("env");
        command.env("HOME", root.join("home")).env("PROGRAMS", programs);
        command.env_remove("XDG_RUNTIME_DIR").env_remove("XDG_STATE_HOME");
        if rustix::process::geteuid().is_root() {
            command.args(["unshare", "--mount", "bash", "-euc", NEW_NODE, "node"]);
            if self == Self::User {
                chown(root.join("home"), Some(1), Some(1)).unwrap();
                command.args(["setpriv", "--reuid", "1", "--regid", "1", "--groups", "2"]);
            }
        } else {
            assert_eq!(self, Self::User, "this test needs root");
            let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
            command.env("PATH", path).current_dir(root.join("home"));
        }
        command.args(["bash", "-euc", script]);
        command
    }
}
