//! Waits until every release that the kernel has queued has reached its handler.
//!
//! One may be held back behind other background requests, be unread in the queue, or be in the hands of a thread
//! that has read it and not run since. A request of the daemon's own would follow it through all three, but a
//! daemon that waits for its own mount cannot be killed.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::thread::Pid;

use super::readers::{Readers, THREADS, has_request};

/// The kernel holds releases back while so many background requests are unanswered. It is fuser's default.
const MAX_BACKGROUND: u64 = 16;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const MAX_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Backlog {
    /// Count the closes that may wait.
    begun: AtomicU64,
    ended: AtomicU64,
    /// The threads that read requests, once they are known.
    threads: Mutex<Vec<Pid>>,
}

/// A close, until it has been answered.
pub struct Close(Arc<Backlog>);

impl Drop for Close {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}

fn about(thread: Pid, what: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/self/task/{}/{what}", thread.as_raw_nonzero())).ok()
}

/// Whether a thread is asleep in `read`. Where the call is not shown, any sleep has to do.
fn awaits_request(thread: Pid) -> bool {
    match about(thread, "syscall") {
        Some(call) => call.split(' ').next().and_then(|it| it.parse().ok()) == Some(libc::SYS_read),
        None => about(thread, "stat").is_none_or(|stat| stat.contains(") S ")),
    }
}

impl Backlog {
    pub fn begin_close(self: &Arc<Self>) -> Close {
        self.begun.fetch_add(1, SeqCst);
        Close(self.clone())
    }

    fn threads(&self) -> Vec<Pid> {
        let mut known = self.threads.lock();
        // A new thread has its parent's name for a moment.
        if known.len() != THREADS {
            let all = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            let all = all.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
            let reads = |it: &Pid| about(*it, "comm").is_some_and(|it| it.starts_with("fuser-"));
            *known = all.filter(reads).collect();
        }
        known.clone()
    }

    /// Returns early once that is `enough`. Only one thread may call it.
    pub fn catch_up(&self, device: &OwnedFd, readers: &Readers, enough: &dyn Fn() -> bool) {
        let mut pause = FIRST_PAUSE;
        let mut go_on = || {
            std::thread::sleep(pause);
            pause = MAX_PAUSE.min(pause * 2);
            !enough()
        };
        if enough() {
            return;
        }
        loop {
            let ended = self.ended.load(SeqCst);
            if has_request(device) == Some(false) {
                readers.call_roll(self.threads());
                while !readers.have_answered(awaits_request) && go_on() {}
                // Each thread may also have had a release that was answered on the spot.
                if self.begun.load(SeqCst) - ended + (THREADS as u64) < MAX_BACKGROUND {
                    break;
                }
            }
            if !go_on() {
                break;
            }
        }
        readers.call_roll(Vec::new());
    }
}
