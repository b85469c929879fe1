//! One node's own view of the backing, which can hang or fail while other nodes' views do not.
//!
//! It is a `bindfs` that caches nothing, so each call on the view becomes system calls of that process.
//! Locks taken through a view hold only within it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Cluster, mounts, wait_until};

/// The system calls by which a view changes the backing, as `strace` names them.
pub const CHANGES: &str =
    "pwrite64,ftruncate,truncate,fallocate,/^(rename|link|unlink|mkdir|rmdir)";

/// All those by which it uses the backing.
pub const EVERYTHING: &str =
    "%file,pread64,pwrite64,getdents64,fsync,fdatasync,ftruncate,fallocate";

pub struct View {
    pub path: PathBuf,
    /// The backing itself, which no fault of the view touches.
    pub backing: PathBuf,
    client: Child,
}

/// What an injection does to a system call.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The call is not made, and fails with this, such as `"ESTALE"`.
    Errno(&'static str),
    Delay(std::time::Duration),
}

/// The view answers nothing until this is dropped.
#[must_use]
pub struct Hang<'a>(&'a View);

/// The fault lasts until this is dropped.
#[must_use]
pub struct Injection {
    tracer: Child,
    trace: PathBuf,
}

fn signal(process: &Child, signal: Signal) {
    let _ = kill_process(Pid::from_child(process), signal);
}

impl View {
    /// Puts a rank that is not running behind a view of its own.
    #[track_caller]
    pub fn of(cluster: &mut Cluster, rank: usize) -> View {
        Self::with(cluster, rank, None)
    }

    /// The same, with a library from the cluster's root that changes what the view's calls do.
    #[track_caller]
    pub fn preloaded(cluster: &mut Cluster, rank: usize, library: &str) -> View {
        Self::with(cluster, rank, Some(cluster.root().join(library)))
    }

    #[track_caller]
    fn with(cluster: &mut Cluster, rank: usize, library: Option<PathBuf>) -> View {
        let path = cluster.root().join(format!("view{rank}"));
        fs::create_dir(&path).unwrap();
        let backing = std::mem::replace(&mut cluster.ranks[rank].backing, path.clone());
        let mut bindfs = cluster.command("bindfs");
        bindfs.envs(library.map(|library| ("LD_PRELOAD", library)));
        bindfs.args(["-f", "-o", "attr_timeout=0,entry_timeout=0,negative_timeout=0"]);
        bindfs.args((!rustix::process::geteuid().is_root()).then_some("--no-allow-other"));
        let client = bindfs.arg(&backing).arg(&path).stdin(Stdio::null()).spawn();
        let client = client.expect("bindfs is installed; see scripts/install-deps.sh");
        wait_until("the view is mounted", || mounts::is_mounted(&path));
        View { path, backing, client }
    }

    #[track_caller]
    pub fn hang(&self) -> Hang<'_> {
        signal(&self.client, Signal::STOP);
        let status = format!("/proc/{}/status", self.client.id());
        wait_until("the view hangs", || fs::read_to_string(&status).unwrap().contains("State:\tT"));
        Hang(self)
    }

    /// Ends the view in the middle of whatever it is doing.
    pub fn kill(&self) {
        signal(&self.client, Signal::KILL);
    }

    /// Spoils each of the `calls`, a set in the syntax of `strace`. Tracing takes [`crate::as_root`].
    #[track_caller]
    pub fn inject(&self, calls: &str, fault: Fault) -> Injection {
        self.trace(calls, fault, "1+")
    }

    /// Spoils only the `nth` use of each of the `calls`, counting from 1.
    #[track_caller]
    pub fn inject_once(&self, calls: &str, fault: Fault, nth: usize) -> Injection {
        self.trace(calls, fault, &nth.to_string())
    }

    #[track_caller]
    fn trace(&self, calls: &str, fault: Fault, when: &str) -> Injection {
        let effect = match fault {
            Fault::Errno(errno) => format!("error={errno}"),
            Fault::Delay(delay) => format!("delay_enter={}", delay.as_micros()),
        };
        let trace = self.path.with_extension("trace");
        let mut strace = std::process::Command::new("strace");
        strace.args(["-f", "-e", &format!("trace={calls}")]);
        strace.args(["-e", &format!("inject={calls}:{effect}:when={when}")]);
        strace.args(["-p", &self.client.id().to_string()]).env("LC_ALL", "C");
        let tracer = strace.stdin(Stdio::null()).stderr(File::create(&trace).unwrap()).spawn();
        let mut injection = Injection { tracer: tracer.unwrap(), trace };
        wait_until("strace has attached", || {
            assert!(injection.tracer.try_wait().unwrap().is_none(), "{}", injection.calls());
            injection.calls().contains(" attached")
        });
        injection
    }
}

impl Injection {
    /// The chosen calls so far, as `strace` prints them.
    pub fn calls(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.trace).unwrap()).into()
    }

    /// How many of them were spoiled.
    pub fn count(&self) -> usize {
        let spoiled = |line: &&str| line.ends_with("(INJECTED)") || line.ends_with("(DELAYED)");
        self.calls().lines().filter(spoiled).count()
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        if matches!(self.tracer.try_wait(), Ok(None)) {
            signal(&self.tracer, Signal::TERM);
            let _ = self.tracer.wait();
        }
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        signal(&self.0.client, Signal::CONT);
    }
}

/// The cluster clears the mount.
impl Drop for View {
    fn drop(&mut self) {
        let _ = self.client.kill();
        let _ = self.client.wait();
    }
}
