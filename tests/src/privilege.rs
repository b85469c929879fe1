//! Root's powers, for the tests that make namespaces and small disks.

use crate::{Cluster, Run, patience};

/// Runs the body of the calling test as root: for another user, in a user namespace.
pub fn as_root(test: impl FnOnce()) {
    if rustix::process::geteuid().is_root() {
        return test();
    }
    let turn = Cluster::of(0).prepare();
    let mut again = std::process::Command::new("unshare");
    again.args(["--user", "--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let outcome = again.outcome_within(patience() * 5);
    drop(turn);
    let passed = outcome.status.success() && outcome.stdout.contains("1 passed");
    assert!(passed, "{}{}", outcome.stdout, outcome.stderr);
}
