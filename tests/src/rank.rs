//! One rank of a test cluster.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::command_in;
use crate::status::Status;
use crate::{Run, mounts, programs, wait_until};

/// The fields may be changed while the rank is stopped.
#[derive(Debug)]
pub struct Rank {
    /// This rank's view of the backing.
    pub backing: PathBuf,
    pub mountpoint: PathBuf,
    pub journal: PathBuf,
    pub rails: Vec<String>,
    /// Put before `plait mount`, such as `nsenter --net=...`. It must `exec` the rest.
    pub prefix: Vec<OsString>,
    /// The daemon's standard error, over all its starts.
    pub log: PathBuf,
    root: PathBuf,
    daemon: Mutex<Option<Child>>,
}

impl Rank {
    pub(crate) fn new(root: &Path, number: usize, backing: PathBuf) -> Rank {
        let mountpoint = root.join(format!("mount{number}"));
        fs::create_dir(&mountpoint).unwrap();
        Rank {
            backing,
            mountpoint,
            journal: root.join(format!("journal{number}")),
            rails: vec!["127.0.0.1".into(), "127.0.0.2".into()],
            prefix: Vec::new(),
            log: root.join(format!("rank{number}.log")),
            root: root.into(),
            daemon: Mutex::new(None),
        }
    }

    /// A path on this rank's mount.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.mountpoint.join(name)
    }

    /// Opens a file on the mount for appending, and creates it if need be.
    #[track_caller]
    pub fn open_append(&self, name: impl AsRef<Path>) -> File {
        File::options().append(true).create(true).open(self.path(name)).unwrap()
    }

    /// Opens, appends and closes, as `>>` does.
    #[track_caller]
    pub fn append(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        std::io::Write::write_all(&mut self.open_append(name), bytes.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The `plait mount` command of this rank, which detaches unless told otherwise.
    pub fn mount_command(&self) -> Command {
        let mut words = self.prefix.iter().cloned().chain([programs::plait().into()]);
        let mut command = command_in(&self.root, words.next().unwrap());
        command.args(words).arg("mount").arg(&self.backing).arg(&self.mountpoint);
        command.arg("--journal-dir").arg(&self.journal);
        command.args(self.rails.iter().flat_map(|rail| ["--rail", rail]));
        command
    }

    /// A command on this rank's node: in the daemon's mount and network namespaces.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let pid = self.daemon.lock().as_ref().map(Child::id);
        let namespaces: Vec<_> = [("mnt", "mount"), ("net", "net")]
            .into_iter()
            .filter_map(|(file, option)| {
                let theirs = format!("/proc/{}/ns/{file}", pid?);
                let ours = fs::read_link(format!("/proc/self/ns/{file}")).ok()?;
                (fs::read_link(&theirs).ok()? != ours).then(|| format!("--{option}={theirs}"))
            })
            .collect();
        if namespaces.is_empty() {
            return command_in(&self.root, program);
        }
        let mut command = command_in(&self.root, "nsenter");
        command.args(namespaces).arg(program);
        command
    }

    /// `plait SUBCOMMAND MOUNTPOINT`, on this rank's node.
    pub fn plait(&self, subcommand: &str) -> Command {
        let mut command = self.command(programs::plait());
        command.arg(subcommand).arg(&self.mountpoint);
        command
    }

    /// Bash, running `script` in the mount and stopping at its first error.
    pub fn bash(&self, script: &str) -> Command {
        let mut command = self.command("bash");
        command.args(["-euo", "pipefail", "-c", &format!("cd \"$0\"\n{script}")]);
        command.arg(&self.mountpoint);
        command
    }

    /// Starts the daemon in the foreground, and returns when the mount serves requests.
    #[track_caller]
    pub fn start(&self) {
        self.spawn();
        self.wait_ready();
    }

    pub(crate) fn spawn(&self) {
        let mut daemon = self.daemon.lock();
        assert!(daemon.is_none(), "the rank is running already");
        let log = File::options().append(true).create(true).open(&self.log).unwrap();
        let mut command = self.mount_command();
        command.arg("--foreground").stdin(Stdio::null());
        *daemon = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    #[track_caller]
    pub(crate) fn wait_ready(&self) {
        wait_until("the rank is mounted", || {
            assert_eq!(self.exit_status(), None, "the rank ended before it mounted");
            // `plait status` of a directory that is not yet a mount may take it for a backing.
            let visible = !self.prefix.is_empty() || mounts::is_mounted(&self.mountpoint);
            visible && {
                let outcome = self.plait("status").arg("--json").outcome();
                outcome.status.success() && outcome.stdout.contains("\"mountpoint\"")
            }
        });
    }

    /// The process that [`Rank::start`] started.
    pub fn pid(&self) -> u32 {
        self.daemon.lock().as_ref().expect("the rank is running").id()
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        let json = self.plait("status").arg("--json").succeeds();
        serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error} in {json}"))
    }

    #[track_caller]
    pub fn sync(&self) {
        self.plait("sync").succeeds();
    }

    /// Runs `plait unmount`, and requires a clean end.
    #[track_caller]
    pub fn unmount(&self) {
        self.plait("unmount").succeeds();
        assert!(!mounts::is_mounted(&self.mountpoint), "still mounted after `plait unmount`");
        if self.daemon.lock().is_some() {
            let status = self.wait_exit();
            assert!(status.success(), "the daemon ended with {status}");
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    /// SIGKILL. The dead mount stays, as it would for a user.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait_exit();
    }

    /// Returns once the daemon has stopped.
    #[track_caller]
    pub fn suspend(&self) {
        self.signal(Signal::STOP);
        wait_until("the rank is suspended", || {
            fs::read_to_string(format!("/proc/{}/status", self.pid()))
                .unwrap()
                .contains("State:\tT")
        });
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Kills the rank if it is running, and starts it on the same journal.
    #[track_caller]
    pub fn restart(&self) {
        if self.daemon.lock().is_some() {
            self.kill();
        }
        self.start();
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        wait_until("the daemon has ended", || self.exit_status().is_some());
        self.daemon.lock().take().unwrap().wait().unwrap()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.daemon.lock().as_mut().expect("the rank was started").try_wait().unwrap()
    }

    pub(crate) fn reap(&self) {
        if let Some(mut daemon) = self.daemon.lock().take() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}
