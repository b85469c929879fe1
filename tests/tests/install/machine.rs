//! A throwaway machine, the packages to install on it, and the job that an installation must run.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use plaitfs_tests::{Cluster, Run, patience, programs};

/// Shell functions for the scripts. `main_job` uses whichever `plait` is on the `PATH`.
const PRELUDE: &str = include_str!("prelude.sh");

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("PLAIT_TEST_PACKAGES").map(PathBuf::from).unwrap_or_else(|| {
        let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
        let _ = fs::remove_dir_all(&out);
        let mut build = Command::new(checkout().join("packaging/build.sh"));
        build.arg(programs::plait().parent().unwrap()).arg(&out).succeeds();
        out
    })
});

/// The package whose name ends so.
pub fn package(ending: &str) -> PathBuf {
    let mut all = fs::read_dir(&*PACKAGES).unwrap().map(|entry| entry.unwrap().path());
    all.find(|path| path.to_string_lossy().ends_with(ending)).expect("the package was built")
}

/// Runs a script as root on a copy of this machine, in a new directory, with `file` in `$FILE`.
/// Requires success, and gives its output.
#[track_caller]
pub fn on_a_new_machine(file: &Path, script: &str) -> String {
    assert!(rustix::process::geteuid().is_root(), "installing needs root");
    let cluster = Cluster::of(0).prepare();
    fs::set_permissions(cluster.root(), Permissions::from_mode(0o755)).unwrap();
    let mut command = cluster.command(checkout().join("scripts/with-overlay.sh"));
    command.args(["bash", "-c", &format!("{PRELUDE}\n{script}")]);
    let outcome =
        command.env("FILE", file).env_remove("PLAIT_CONFIG").outcome_within(patience() * 4);
    assert!(outcome.status.success(), "{}\n{}", outcome.stdout, outcome.stderr);
    outcome.stdout
}
