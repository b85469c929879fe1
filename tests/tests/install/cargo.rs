//! `cargo install`, from the checkout's last commit. Each is a release build, so `make soak` runs them.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use plaitfs_tests::Run;

use crate::machine::{checkout, on_a_new_machine};

/// Installs, runs the main job as an ordinary user and then `last`, and gives the output.
fn install(options: &[&str], last: &str) -> String {
    let root = tempfile::tempdir().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["install", "--locked", "--git", &format!("file://{}", checkout().display())]);
    cargo.arg("plaitfs").args(options).arg("--root").arg(root.path()).current_dir(root.path());
    // Both builds share their dependencies.
    cargo.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cargo-install"));
    let outcome = cargo.outcome_within(Duration::from_secs(3600));
    assert!(outcome.status.success(), "{}", outcome.stderr);
    let script = r#"cp -r "$FILE" /installed; chmod -R a+rX /installed; ls /installed
        as_researcher "PATH=/installed:\$PATH; main_job; "#;
    on_a_new_machine(&root.path().join("bin"), &format!("{script}{last}\""))
}

#[test]
#[ignore = "a release build"]
fn cargo_installs_all_three_programs() {
    let mpi =
        "launch_two plait mount --mpi shared node{rank} --rail 127.0.0.1; wc -l < node1/all.log";
    let expected = "plait\nplait-mpi\nplaitd\n/installed/plait merged 3000 lines\n3000\n";
    assert_eq!(install(&[], mpi), expected);
}

#[test]
#[ignore = "a release build"]
fn cargo_installs_without_mpi() {
    let output = install(&["--no-default-features"], "! plait mount --mpi shared node0 2>&1");
    assert!(output.starts_with("plait\nplaitd\n/installed/plait merged 3000 lines\n"), "{output}");
    assert!(output.contains("built without the `mpi` feature"), "{output}");
}
