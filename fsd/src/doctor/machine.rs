//! Checks of what any mount needs of a node: FUSE, and programs that load.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use plaitfs_config::Config;
use plaitfs_engine::{Context, Result};
use rustix::fs::{Mode, StatVfsMountFlags};

use super::Finding;
use crate::cli::invalid;
use crate::launch::sibling;
use crate::{locate, run};

const FUSE: &str = "fuse";

pub fn fuse(config: &Config) -> Vec<Finding> {
    // In a user namespace `fusermount3` is nobody's, but it has done its work.
    if config
        .mountpoint
        .as_deref()
        .is_some_and(|path| locate::uncovered(path).is_ok_and(|at| at != path))
    {
        return vec![Finding::ok(FUSE, "this command runs in a mount of `plait run`")];
    }
    let root = rustix::process::geteuid().is_root();
    let mut findings = vec![device(), fusermount(root)];
    let allowed = |text: String| text.lines().any(|line| line.trim() == "user_allow_other");
    if config.allow_other && !root && !fs::read_to_string("/etc/fuse.conf").is_ok_and(allowed) {
        findings.push(Finding::fail(
            FUSE,
            "only root may set allow_other on this node",
            "unset it, or have an administrator add user_allow_other to /etc/fuse.conf",
        ));
    }
    findings
}

fn device() -> Finding {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else {
        return Finding::ok(FUSE, "/dev/fuse can be opened");
    };
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => {
            "have an administrator run `chmod 666 /dev/fuse`, and allow the device to jobs"
        }
        _ => "have an administrator run `modprobe fuse`, or give the container the device",
    };
    Finding::fail(FUSE, format!("cannot open /dev/fuse: {error}"), fix)
}

/// Root mounts without it.
fn fusermount(root: bool) -> Finding {
    let lacking = |problem: String, fix: &str| match root {
        true => Finding::warn(FUSE, format!("{problem}, so only root can mount"), fix),
        false => Finding::fail(FUSE, problem, fix),
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).map(|dir| dir.join("fusermount3"));
    let Some(program) = candidates.find(|program| program.is_file()) else {
        return lacking("fusermount3 is not on the PATH".into(), "install the package fuse3");
    };
    if !is_setuid_root(&program) {
        let fix = "use the system's own copy, or have an administrator run `chmod u+s` on it";
        return lacking(format!("{program:?} is not setuid root"), fix);
    }
    if !root && rustix::thread::no_new_privs().unwrap_or(false) {
        let problem = format!("this process may not gain privileges, which {program:?} needs");
        return lacking(problem, "mount outside this container or sandbox");
    }
    Finding::ok(FUSE, format!("{program:?} is setuid root"))
}

fn is_setuid_root(program: &Path) -> bool {
    let marked = fs::metadata(program)
        .is_ok_and(|meta| meta.uid() == 0 && meta.mode() & Mode::SUID.bits() != 0);
    let honoured = rustix::fs::statvfs(program)
        .is_ok_and(|filesystem| !filesystem.f_flag.contains(StatVfsMountFlags::NOSUID));
    marked && honoured
}

/// Only `plait run` with no mountpoint needs one.
pub fn namespace(config: &Config) -> Vec<Finding> {
    if config.mountpoint.is_some() {
        return Vec::new();
    }
    vec![match run::check_namespaces() {
        Ok(()) => Finding::ok("namespace", "`plait run` can do without a mountpoint"),
        Err(error) => Finding::warn(
            "namespace",
            error,
            "give `plait run` a mountpoint, or have an administrator allow user namespaces",
        ),
    }]
}

pub fn mpi(_: &Config) -> Vec<Finding> {
    if sibling("plait-mpi").is_err() {
        return vec![Finding::ok("mpi", "not built in; only `plait mount --mpi` needs it")];
    }
    let fix = "to use `plait mount --mpi`, install or load the MPI that plaitfs was built with";
    vec![match output_of("plait-mpi", |program| _ = program.arg("--version")) {
        Ok(_) => Finding::ok("mpi", "plait-mpi finds its MPI library"),
        Err(error) => Finding::warn("mpi", error, fix),
    }]
}

/// Runs a sibling program. If it fails, the error has its last words, or the loader's.
pub fn output_of(name: &str, prepare: impl FnOnce(&mut Command)) -> Result<Vec<u8>> {
    let path = sibling(name)?;
    let mut program = Command::new(&path);
    prepare(&mut program);
    let output = program.output().context(|| format!("cannot run {path:?}"))?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let cause = errors.lines().last().map_or(output.status.to_string(), str::to_owned);
        return Err(invalid(format!("{name} does not run: {cause}")));
    }
    Ok(output.stdout)
}
