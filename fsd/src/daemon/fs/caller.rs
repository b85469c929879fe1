//! The thread behind a request, and what `/proc/TID/status` says of it. Unlike its neighbours, that file
//! never makes a reader wait.

use std::fs::File;
use std::io::Read;

/// Signals whose default action is to do nothing, or to stop the process.
const HARMLESS: [i32; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

/// The process behind a request.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub request: u64,
    /// A thread id, or zero if the process is outside our pid namespace.
    pub thread: u32,
    pub uid: u32,
    pub gid: u32,
}

pub struct Status(String);

impl Status {
    pub fn get(&self, field: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim()))
    }

    /// A set of signals or capabilities.
    pub fn mask(&self, field: &str) -> Option<u64> {
        u64::from_str_radix(self.get(field)?, 16).ok()
    }
}

impl Caller {
    /// The same, for waits that no signal may end. The kernel numbers its requests from 1.
    pub fn steadfast(&self) -> Self {
        Self { request: 0, ..*self }
    }

    pub fn status(&self) -> Option<Status> {
        // The file has no size to go by, and would be read in ever larger pieces.
        let mut status = Vec::with_capacity(4096);
        File::open(format!("/proc/{}/status", self.thread)).ok()?.read_to_end(&mut status).ok()?;
        Some(Status(String::from_utf8_lossy(&status).into()))
    }

    pub fn pid(&self) -> u32 {
        self.status().and_then(|status| status.get("Tgid")?.parse().ok()).unwrap_or(self.thread)
    }

    /// Whether a signal that will end the thread is pending.
    pub fn is_killed(&self) -> bool {
        let fatal = |status: Status| {
            let pending = status.mask("SigPnd")? | status.mask("ShdPnd")?;
            let met = status.mask("SigBlk")? | status.mask("SigIgn")? | status.mask("SigCgt")?;
            Some(HARMLESS.iter().fold(pending & !met, |mask, signal| mask & !(1 << (signal - 1))))
        };
        self.status().and_then(fatal).is_some_and(|signals| signals != 0)
    }

    /// Whether the thread is closing its files for the last time, by when no signal reaches it. It has
    /// given up its memory. A kernel thread has none either, but ignores even `SIGKILL`.
    pub fn is_exiting(&self) -> bool {
        self.status().is_some_and(|status| {
            status.get("VmSize").is_none() && status.mask("SigIgn") != Some(u64::MAX)
        })
    }
}
