//! Keeps one of the threads that read the kernel's requests free, and only one while one is enough.
//!
//! The kernel wakes its readers in turn. For requests that come one at a time a lone thread is much quicker: it has
//! a warm cache, and often finds the next without sleeping.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{Pid, gettid};

pub const THREADS: usize = 4;

/// After so many requests of one thread, or appends to one file, with nothing else between, the other threads rest.
const STREAK: u64 = 16;
/// They come back if the last one has begun no request for this long: it is held up, or the streak is over.
const WATCH: Duration = Duration::from_millis(2);
/// How long the lone thread looks for the next request before it sleeps.
const LINGER: Duration = Duration::from_micros(30);
/// Each time that it looks in vain, it looks half as often, up to so many times.
const MAX_MISSES: u32 = 10;

thread_local! {
    static ME: Pid = gettid();
}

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
    /// The caller of the latest request, the node that it appended to, and how many in a row had either.
    thread: AtomicU32,
    node: AtomicU64,
    streak: AtomicU64,
    misses: AtomicU32,
    /// It must not keep the connection open once nobody serves it.
    pub device: OnceLock<Weak<OwnedFd>>,
}

/// A thread's leave to block. It is given up before the reply, whose caller may take the thread's core.
pub struct Blocking<'a>(&'a Readers, Pid);

impl Drop for Blocking<'_> {
    fn drop(&mut self) {
        self.0.away.lock().blocked.retain(|thread| *thread != self.1);
    }
}

/// Whether the kernel has a request that no thread has read. None if that cannot be told.
pub fn has_request(device: &OwnedFd) -> Option<bool> {
    let mut polled = [PollFd::new(device, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).ok()?;
    Some(polled[0].revents().contains(PollFlags::IN))
}

impl Readers {
    /// None if this is the last thread that is free.
    pub fn may_block(&self) -> Option<Blocking<'_>> {
        let (me, mut away) = (ME.with(Pid::clone), self.away.lock());
        away.awaited.retain(|thread| *thread != me);
        (away.blocked.len() + 1 < THREADS).then(|| {
            away.blocked.push(me);
            Blocking(self, me)
        })
    }

    /// Call it before a request is served, with its caller and the node that it writes to. Either may be zero.
    pub fn begin(&self, thread: u32, node: u64) {
        let same_thread = self.thread.swap(thread, Relaxed) == thread && thread != 0;
        // The kernel sends a file's appends one at a time.
        let same_node = self.node.swap(node, Relaxed) == node && node != 0;
        if same_thread || same_node {
            self.streak.fetch_add(1, Relaxed);
        } else if self.streak.swap(0, Relaxed) > STREAK {
            self.call_back(&mut self.away.lock());
        }
    }

    /// Call it last, after the reply.
    pub fn end(&self) {
        let streak = self.streak.load(Relaxed);
        if streak <= STREAK && !self.calling_roll.load(Relaxed) {
            return;
        }
        let (me, mut away) = (ME.with(Pid::clone), self.away.lock());
        away.awaited.retain(|thread| *thread != me);
        let mut seen = self.streak.load(Relaxed);
        if seen <= STREAK {
            return;
        }
        if away.resting + away.blocked.len() + 1 >= THREADS {
            drop(away);
            return self.linger(streak);
        }
        away.resting += 1;
        let (calls, watches) = (away.calls, away.resting == 1);
        while away.calls == calls {
            if !watches {
                self.called.wait(&mut away);
            } else if self.called.wait_for(&mut away, WATCH).timed_out()
                && std::mem::replace(&mut seen, self.streak.load(Relaxed)) >= seen
            {
                self.streak.store(0, Relaxed);
                self.call_back(&mut away);
            }
        }
    }

    /// Waking a thread on an idle core takes longer than most requests do.
    fn linger(&self, streak: u64) {
        let misses = self.misses.load(Relaxed);
        let device = self.device.get().filter(|_| streak.is_multiple_of(1 << misses));
        let Some(device) = device.and_then(Weak::upgrade) else { return };
        let (started, mut looks) = (Instant::now(), 0);
        while has_request(&device) == Some(false) {
            if started.elapsed() > LINGER {
                return self.misses.store(MAX_MISSES.min(misses + 1), Relaxed);
            }
            looks += 1;
        }
        // A request that was there at once, or came while this thread was off its core, shows no gain.
        if looks > 0 && started.elapsed() <= LINGER {
            self.misses.store(misses / 2, Relaxed);
        }
    }

    /// Begins to wait for each of the `threads` to be seen in a handler, or with no request.
    pub fn call_roll(&self, mut threads: Vec<Pid>) {
        self.calling_roll.store(!threads.is_empty(), Relaxed);
        let mut away = self.away.lock();
        threads.retain(|thread| !away.blocked.contains(thread));
        away.awaited = threads;
        self.streak.store(0, Relaxed);
        self.call_back(&mut away);
    }

    pub fn have_answered(&self, is_idle: impl Fn(Pid) -> bool) -> bool {
        let mut idle = self.away.lock().awaited.clone();
        idle.retain(|thread| is_idle(*thread));
        let mut away = self.away.lock();
        away.awaited.retain(|thread| !idle.contains(thread));
        away.awaited.is_empty()
    }

    fn call_back(&self, away: &mut Away) {
        (away.resting, away.calls) = (0, away.calls + 1);
        self.called.notify_all();
    }
}
