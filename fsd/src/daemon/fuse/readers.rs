//! Keeps one of the threads that read the kernel's requests free, and only one while one is enough.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::thread::{Pid, gettid};

pub const THREADS: usize = 4;

/// After so many appends to one file, with nothing else between, the other threads rest.
const STREAK: u32 = 32;
/// The longest that they can be missed, if the last one is held up or the mount ends.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Away {
    /// In a request that may block.
    blocked: Vec<Pid>,
    /// Have yet to show that they are past the request that they had when the roll was called.
    awaited: Vec<Pid>,
    resting: usize,
    /// Counts the times that the resting threads were called back.
    calls: u64,
}

#[derive(Default)]
pub struct Readers {
    away: Mutex<Away>,
    called: Condvar,
    calling_roll: AtomicBool,
    /// The node of the latest append, and how many in a row it has had.
    node: AtomicU64,
    streak: AtomicU32,
}

impl Away {
    fn can_spare_one(&self) -> bool {
        self.blocked.len() + self.resting + 1 < THREADS
    }
}

impl Readers {
    /// Runs `here` if this thread may block. Otherwise gives `state` back.
    pub fn try_here<S>(&self, state: S, here: impl FnOnce(S)) -> Result<(), S> {
        self.end_streak();
        let me = gettid();
        {
            let mut away = self.away.lock();
            away.awaited.retain(|thread| *thread != me);
            if !away.can_spare_one() {
                return Err(state);
            }
            away.blocked.push(me);
        }
        here(state);
        self.away.lock().blocked.retain(|thread| *thread != me);
        Ok(())
    }

    /// Call it after the reply. The kernel sends a file's appends one at a time, and wakes a waiting
    /// thread for each. A lone thread has a warm cache, and often finds the next without sleeping.
    pub fn appended(&self, node: u64) {
        if self.calling_roll.load(Relaxed) {
            let me = gettid();
            self.away.lock().awaited.retain(|thread| *thread != me);
        }
        if self.node.swap(node, Relaxed) != node {
            return self.end_streak();
        }
        if self.streak.fetch_add(1, Relaxed) < STREAK {
            return;
        }
        let mut away = self.away.lock();
        if away.can_spare_one() {
            away.resting += 1;
            let calls = away.calls;
            self.called.wait_for(&mut away, REST);
            away.resting -= usize::from(away.calls == calls);
        }
    }

    /// Begins to wait for each of the `threads` to be seen in a handler, or with no request.
    pub fn call_roll(&self, mut threads: Vec<Pid>) {
        self.calling_roll.store(!threads.is_empty(), Relaxed);
        let mut away = self.away.lock();
        threads.retain(|thread| !away.blocked.contains(thread));
        away.awaited = threads;
        drop(away);
        self.end_streak();
    }

    pub fn have_answered(&self, is_idle: impl Fn(Pid) -> bool) -> bool {
        let mut idle = self.away.lock().awaited.clone();
        idle.retain(|thread| is_idle(*thread));
        let mut away = self.away.lock();
        away.awaited.retain(|thread| !idle.contains(thread));
        away.awaited.is_empty()
    }

    fn end_streak(&self) {
        if self.streak.swap(0, Relaxed) > STREAK {
            let mut away = self.away.lock();
            (away.resting, away.calls) = (0, away.calls + 1);
            self.called.notify_all();
        }
    }
}
