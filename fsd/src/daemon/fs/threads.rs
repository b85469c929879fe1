//! What `/proc/TID/status` says of a caller. Unlike its neighbours, that file never makes a reader wait.

use super::Caller;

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
    pub(super) fn status(&self) -> Option<Status> {
        let status = std::fs::read(format!("/proc/{}/status", self.thread)).ok()?;
        Some(Status(String::from_utf8_lossy(&status).into()))
    }
}
