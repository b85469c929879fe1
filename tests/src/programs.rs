//! Finding programs, and running them with a deadline.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::patience;

/// Lets Open MPI run many ranks on one small machine, over loopback and shared memory only.
pub const MPIRUN_OPTIONS: &str = "--allow-run-as-root --oversubscribe --bind-to none \
    --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";

/// The `plait` command under test.
pub fn plait() -> PathBuf {
    let directory =
        std::env::var_os("PLAIT_TEST_BIN_DIR").map(PathBuf::from).unwrap_or_else(|| {
            let mut path = std::env::current_exe().unwrap();
            path.pop();
            if path.ends_with("deps") {
                path.pop();
            }
            // A documentation test is built in a temporary directory.
            if path.join("plait").exists() {
                path
            } else {
                Path::new(env!("OUT_DIR")).ancestors().nth(3).unwrap().into()
            }
        });
    let plait = std::path::absolute(directory.join("plait")).unwrap();
    assert!(plait.exists(), "{} is missing; run `cargo build --workspace`", plait.display());
    plait
}

/// Open MPI's `mpirun` or `mpicc`, even where MPICH owns the plain name.
pub fn open_mpi(program: &str) -> PathBuf {
    let debian = Path::new("/usr/bin").join(format!("{program}.openmpi"));
    if debian.exists() { debian } else { program.into() }
}

/// What a finished program did.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end. One that outlasts its deadline is killed, and fails the test.
pub trait Run {
    #[track_caller]
    fn outcome_within(&mut self, limit: Duration) -> Outcome;

    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        self.outcome_within(patience() * 2)
    }

    /// Requires success, and returns the standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let outcome = self.outcome();
        assert!(
            outcome.status.success(),
            "{}\n{}{}",
            outcome.status,
            outcome.stdout,
            outcome.stderr
        );
        outcome.stdout
    }

    /// Requires a non-zero status and one line of error from `plait`, and returns that line.
    #[track_caller]
    fn is_refused(&mut self) -> String {
        let outcome = self.outcome();
        assert!(outcome.status.code().is_some_and(|code| code != 0), "not refused: {outcome:?}");
        let one_line = outcome.stderr.starts_with("plait: ") && outcome.stderr.lines().count() == 1;
        assert!(one_line, "not one line of error: {outcome:?}");
        outcome.stderr
    }
}

impl Run for Command {
    fn outcome_within(&mut self, limit: Duration) -> Outcome {
        // Files, unlike pipes, neither fill up nor keep us waiting for a detached descendant.
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        self.stdin(Stdio::null());
        self.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let mut child = self.spawn().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"));
        let start = Instant::now();
        loop {
            if let Some(status) = child.try_wait().unwrap() {
                return Outcome { status, stdout: text(stdout), stderr: text(stderr) };
            }
            if start.elapsed() > limit {
                let _ = child.kill();
                panic!("{self:?} did not end in {limit:?}: {}", text(stderr));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn text(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into()
}
