//! Keeps one of the threads that read the kernel's requests free, and only one while one is enough.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub const THREADS: usize = 4;

/// After so many appends to one file, with nothing else between, the other threads rest.
const STREAK: u32 = 32;
/// The longest that they can be missed, if the last one is held up or the mount ends.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Away {
    /// In a request that may block.
    blocked: usize,
    resting: usize,
    /// Counts the times that the resting threads were called back.
    calls: u64,
}

#[derive(Default)]
pub struct Readers {
    away: Mutex<Away>,
    called: Condvar,
    /// The node of the latest append, and how many in a row it has had.
    node: AtomicU64,
    streak: AtomicU32,
}

impl Away {
    fn can_spare_one(&self) -> bool {
        self.blocked + self.resting + 1 < THREADS
    }
}

impl Readers {
    /// Runs `here` if this thread may block. Otherwise gives `state` back.
    pub fn try_here<S>(&self, state: S, here: impl FnOnce(S)) -> Result<(), S> {
        self.end_streak();
        {
            let mut away = self.away.lock();
            if !away.can_spare_one() {
                return Err(state);
            }
            away.blocked += 1;
        }
        here(state);
        self.away.lock().blocked -= 1;
        Ok(())
    }

    /// Call it after the reply. The kernel sends a file's appends one at a time, and wakes a waiting
    /// thread for each. A lone thread has a warm cache, and often finds the next without sleeping.
    pub fn appended(&self, node: u64) {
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

    fn end_streak(&self) {
        if self.streak.swap(0, Relaxed) > STREAK {
            let mut away = self.away.lock();
            (away.resting, away.calls) = (0, away.calls + 1);
            self.called.notify_all();
        }
    }
}
