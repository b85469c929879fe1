//! Ranks on one backing, in a temporary directory, and their clean-up.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Rank, Run, mounts, patience, programs};

/// Tests take turns. A child inherits every open file of this process until it has started, and a
/// new mount namespace every mount, so one test could keep another's mount busy.
static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

/// Marks every process that a cluster starts, so that detached ones can be found.
const MARK: &str = "PLAIT_TEST_CLUSTER";

/// The choices for a [`Cluster`].
pub struct Builder {
    ranks: usize,
    config: String,
    views: Vec<PathBuf>,
    lifetime: Duration,
}

/// Dropping it kills its processes, clears its mounts and removes its files.
pub struct Cluster {
    pub ranks: Vec<Rank>,
    root: PathBuf,
    _watchdog: mpsc::Sender<()>,
    _directories: Vec<TempDir>,
    _turn: ReentrantMutexGuard<'static, ()>,
}

impl Builder {
    /// The TOML that every rank reads.
    pub fn config(self, toml: &str) -> Self {
        Builder { config: toml.into(), ..self }
    }

    /// Ignores `PLAIT_TEST_BACKINGS`.
    pub fn local_backing(self) -> Self {
        Builder { views: Vec::new(), ..self }
    }

    /// After this long the cluster's processes are killed, which frees a test that is stuck on a mount.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        Builder { lifetime, ..self }
    }

    /// Makes the directories, and starts no rank.
    pub fn prepare(mut self) -> Cluster {
        let turn = TURN.lock();
        let mut directories = vec![TempDir::with_prefix("plait-").unwrap()];
        let root = directories[0].path().canonicalize().unwrap();
        fs::write(root.join("plait.toml"), &self.config).unwrap();
        if self.views.is_empty() {
            self.views.push(root.clone());
        }
        let backing = TempDir::with_prefix_in("backing-", &self.views[0]).unwrap();
        let name = backing.path().file_name().unwrap();
        let views = self.views.iter().cycle().take(self.ranks).enumerate();
        let ranks = views.map(|(number, view)| Rank::new(&root, number, view.join(name))).collect();
        directories.push(backing);

        let (watchdog, dropped) = mpsc::channel();
        let watched = root.clone();
        std::thread::spawn(move || {
            if dropped.recv_timeout(self.lifetime) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the cluster is still running after {:?}; killing it", self.lifetime);
                kill_marked(&watched);
            }
        });
        Cluster { ranks, root, _watchdog: watchdog, _directories: directories, _turn: turn }
    }

    /// Starts every rank at once.
    #[track_caller]
    pub fn start(self) -> Cluster {
        let cluster = self.prepare();
        cluster.start_all();
        cluster
    }
}

impl Cluster {
    pub fn of(ranks: usize) -> Builder {
        let views = std::env::var_os("PLAIT_TEST_BACKINGS").filter(|views| !views.is_empty());
        let views = views.map(|views| std::env::split_paths(&views).collect()).unwrap_or_default();
        Builder { ranks, config: String::new(), views, lifetime: patience() * 4 }
    }

    /// A local directory for the test's own files.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A path in the backing, as the first rank's node sees it.
    pub fn main_file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.ranks[0].backing.join(name)
    }

    /// A command that reads the cluster's configuration and ends with the cluster.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        command_in(&self.root, program)
    }

    /// Open MPI's launcher, with many ranks on one small machine, over loopback and shared memory only.
    pub fn mpirun(&self) -> Command {
        let mut mpirun = self.command(programs::open_mpi("mpirun"));
        mpirun.args(programs::MPIRUN_OPTIONS.split(' '));
        mpirun
    }

    /// The same, of MPICH.
    pub fn mpich(&self) -> Command {
        let mut mpirun = self.command("mpirun.mpich");
        mpirun.args(["-hosts", "127.0.0.1", "-iface", "lo"]).env("UCX_TLS", "self,sm");
        mpirun
    }

    #[track_caller]
    pub fn start_all(&self) {
        self.ranks.iter().for_each(Rank::spawn);
        self.ranks.iter().for_each(Rank::wait_ready);
    }

    #[track_caller]
    pub fn unmount_all(&self) {
        self.ranks.iter().for_each(Rank::unmount);
    }

    /// Runs a script on every rank's mount at once, with `$RANK` and `$ROOT` set.
    pub fn on_every_rank(&self, script: &str) {
        std::thread::scope(|scope| {
            for (number, rank) in self.ranks.iter().enumerate() {
                let mut command = rank.bash(script);
                command.env("RANK", number.to_string()).env("ROOT", self.root());
                scope.spawn(move || command.succeeds());
            }
        });
    }

    /// The live processes that descend from the cluster's commands, detached ones too.
    pub fn processes(&self) -> Vec<Pid> {
        marked(&self.root)
    }
}

impl std::ops::Index<usize> for Cluster {
    type Output = Rank;

    fn index(&self, number: usize) -> &Rank {
        &self.ranks[number]
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        kill_marked(&self.root);
        self.ranks.iter().for_each(Rank::reap);
        for mountpoint in mounts::below(&self.root) {
            let _ = Command::new("fusermount3").arg("-uz").arg(mountpoint).status();
        }
        if std::thread::panicking() {
            for rank in &self.ranks {
                let Ok(log) = fs::read(&rank.log) else { continue };
                let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(16_384)..]);
                eprintln!("--- {}\n{tail}", rank.log.display());
            }
        }
    }
}

pub(crate) fn command_in(root: &Path, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // The developer's own settings must not reach the ranks, but for the level of their logs.
    for (name, _) in std::env::vars_os() {
        if name.as_bytes().starts_with(b"PLAIT_") && name != "PLAIT_LOG_LEVEL" {
            command.env_remove(name);
        }
    }
    command.env(MARK, root).env("PLAIT_CONFIG", root.join("plait.toml")).env("LC_ALL", "C");
    command.current_dir(root);
    command
}

fn marked(root: &Path) -> Vec<Pid> {
    let mark = [MARK.as_bytes(), b"=", root.as_os_str().as_bytes()].concat();
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes
        .filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            environment.split(|&byte| byte == 0).any(|variable| variable == mark).then_some(pid)
        })
        .collect()
}

fn kill_marked(root: &Path) {
    let start = Instant::now();
    while start.elapsed() < patience() {
        let processes = marked(root);
        if processes.is_empty() {
            return;
        }
        for pid in processes {
            let _ = kill_process(pid, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
