//! What `/proc` says about a writing thread: whether it is still in the same system call.
//!
//! The kernel splits a long `write` or `writev`, and marks the pieces in no way. But a thread's count of
//! write calls, `syscw`, stands still until the call returns. Asynchronous writes leave it unchanged, and
//! some threads have none to read: those calls end when their thread is seen to do something else.

use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs_engine::journal::{Call, Inquiry, More};
use rustix::io::Errno;

use super::probes::{Activity, Probers, Syscall, activity, syscall};
use super::{Appends, tail};
use crate::fs::Caller;
use crate::fs::names::Node;

const MAX_COUNTERS: usize = 128;

/// Between two pieces a thread only hands over the next. One that has slept or computed for this long,
/// while the daemon ran and had no piece of its, is not in the call.
const QUIET: Duration = Duration::from_secs(1);
/// Of a longer gap between two probes only this much counts, since the daemon may have been suspended.
const LONGEST_GAP: Duration = Duration::from_millis(50);
/// The looks, a millisecond apart, for which a thread that awaits our reply may fail to fall asleep.
const MAX_LOOKS: usize = 30_000;

/// A thread's `/proc/TID/task/TID/io`.
struct Counter(File);

pub struct Calls {
    counters: Mutex<HashMap<u32, Arc<Counter>>>,
    /// The most page fragments in one request, and so the fewest bytes in a piece that is not the last.
    max_pages: AtomicUsize,
    probers: Arc<Probers>,
}

/// The latest call that appended to a file, while more pieces of it may come.
#[derive(Clone)]
pub struct LastCall(Arc<CallState>);

struct CallState {
    thread: u32,
    count: Option<(Arc<Counter>, u64)>,
    /// The latest piece had the greatest length. All of them together had `delivered` bytes.
    full: bool,
    delivered: usize,
    returned: AtomicBool,
    /// The daemon has the thread's next piece, and has yet to put it in the journal.
    in_hand: AtomicBool,
    /// Alive while a probe is blocked, as another would be too.
    blocked: Mutex<Weak<()>>,
    quiet: Mutex<Quiet>,
    probers: Arc<Probers>,
}

/// What the probes since the latest piece have seen of its thread.
struct Quiet {
    probed: Instant,
    slept: Duration,
    /// Its processor time when it was first seen running.
    used: Option<Duration>,
}

impl Counter {
    /// Fails with `ESRCH` once the thread is gone.
    fn read(&self) -> rustix::io::Result<u64> {
        let mut text = [0; 256];
        let len = rustix::io::pread(&self.0, &mut text, 0)?;
        let text = str::from_utf8(&text[..len]).unwrap_or_default();
        let count = text.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse().ok());
        count.ok_or(Errno::NODATA)
    }
}

impl LastCall {
    /// Whether the call is certain to bring more. This is slow, and knows only `write` and `pwrite`.
    pub fn is_unfinished(&self) -> bool {
        let CallState { thread, full, delivered, .. } = *self.0;
        // The arguments show once the thread has gone to sleep for its reply.
        let asleep = |_| match syscall(thread) {
            Syscall::Running => {
                std::thread::sleep(Duration::from_millis(1));
                None
            }
            Syscall::In(libc::SYS_write | libc::SYS_pwrite64, len) => Some(len > delivered),
            Syscall::In(..) | Syscall::Unknown => Some(false),
        };
        full && (0..MAX_LOOKS).find_map(asleep) == Some(true)
    }

    /// See [`Probers`].
    fn probe(&self) {
        let CallState { thread, count, returned, in_hand, quiet, .. } = &*self.0;
        let gap = std::mem::replace(&mut quiet.lock().probed, Instant::now()).elapsed();
        let counted = count.as_ref().is_some_and(|(counter, before)| {
            counter.read().map_or_else(|errno| errno == Errno::SRCH, |now| now != *before)
        });
        let is_elsewhere = || match activity(*thread, count.is_some()) {
            Activity::Elsewhere => true,
            Activity::Writing | Activity::Blocked => false,
            Activity::Running(used) => {
                used.saturating_sub(*quiet.lock().used.get_or_insert(used)) > QUIET
            }
            Activity::Asleep => {
                let mut quiet = quiet.lock();
                quiet.slept += gap.min(LONGEST_GAP);
                quiet.slept > QUIET
            }
        };
        if counted || (!in_hand.load(Relaxed) && is_elsewhere()) {
            returned.store(true, Relaxed);
        }
    }
}

impl Call for LastCall {
    fn has_returned(&self) -> bool {
        self.0.returned.load(Relaxed)
    }

    fn inquiry(&self) -> Option<Inquiry> {
        if self.has_returned() || self.0.blocked.lock().strong_count() > 0 {
            return None;
        }
        let call = self.clone();
        Some(Box::new(move || {
            let (probed, token) = (call.clone(), Arc::new(()));
            let running = Arc::downgrade(&token);
            let probe = move || {
                probed.probe();
                drop(token);
            };
            if !call.0.probers.run(probe) {
                *call.0.blocked.lock() = running;
            }
        }))
    }
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            counters: Mutex::default(),
            max_pages: AtomicUsize::new(32),
            probers: Arc::default(),
        }
    }
}

impl Calls {
    /// The length of every piece of a `write` but the last, however its buffer lies across pages.
    fn max_write(&self) -> usize {
        (self.max_pages.load(Relaxed) - 1) * rustix::param::page_size() + 1
    }

    fn count(&self, thread: u32) -> Option<(Arc<Counter>, u64)> {
        let read = |counter: Arc<Counter>| counter.read().ok().map(|count| (counter, count));
        let known = self.counters.lock().get(&thread).cloned();
        known.and_then(read).or_else(|| {
            // An io_uring worker makes no system calls, so its count would join all its writes into one.
            std::fs::read(format!("/proc/{thread}/comm"))
                .ok()
                .filter(|name| !name.starts_with(b"iou-"))?;
            let counter =
                Arc::new(Counter(File::open(format!("/proc/{thread}/task/{thread}/io")).ok()?));
            let mut counters = self.counters.lock();
            if counters.len() >= MAX_COUNTERS {
                counters.clear();
            }
            counters.insert(thread, counter.clone());
            read(counter)
        })
    }

    /// Whether a piece of `len` bytes continues the `last` call, and whether more may follow it.
    pub fn examine(
        &self,
        caller: &Caller,
        last: Option<&LastCall>,
        len: usize,
    ) -> (bool, More, Option<LastCall>) {
        let last =
            last.filter(|last| last.0.thread == caller.thread && !last.0.returned.load(Relaxed));
        let (may_be_split, full) = (len >= self.max_pages.load(Relaxed), len == self.max_write());
        let count = if may_be_split || last.is_some() { self.count(caller.thread) } else { None };
        let continues = last.is_some_and(|last| match (&last.0.count, &count) {
            (Some((_, before)), Some((_, now))) => before == now,
            _ => last.0.full,
        });
        if !(full || (may_be_split && count.is_some())) {
            return (continues, More::No, None);
        }
        let delivered = len + last.filter(|_| continues).map_or(0, |last| last.0.delivered);
        let call = LastCall(Arc::new(CallState {
            thread: caller.thread,
            count,
            full,
            delivered,
            returned: AtomicBool::new(false),
            in_hand: AtomicBool::new(false),
            blocked: Mutex::default(),
            quiet: Mutex::new(Quiet { probed: Instant::now(), slept: Duration::ZERO, used: None }),
            probers: self.probers.clone(),
        }));
        let probe = Box::new(call.clone());
        (continues, if full { More::Likely(probe) } else { More::Possible(probe) }, Some(call))
    }
}

impl Appends {
    /// Takes the most pages in one request, and gives the `max_write` that goes with it.
    pub fn set_max_pages(&self, max_pages: usize) -> usize {
        self.calls.max_pages.store(max_pages, Relaxed);
        self.calls.max_write()
    }

    /// Whether the latest call that appended to a file is certain to bring more.
    pub fn is_in_call(&self, node: &Node) -> bool {
        let last = tail(node).last_call.lock().clone();
        last.is_some_and(|call| call.is_unfinished())
    }

    /// Holds the caller's call open, for however long its next piece waits here.
    pub(super) fn take_in_hand(&self, caller: &Caller, node: &Node) {
        if let Some(call) =
            tail(node).last_call.lock().as_ref().filter(|call| call.0.thread == caller.thread)
        {
            call.0.in_hand.store(true, Relaxed);
        }
    }

    /// For a request that the kernel sends under the file's lock, which a writing call holds throughout.
    pub fn every_call_has_returned(&self, node: &Node) {
        if let Some(call) = tail(node).last_call.lock().take() {
            call.0.returned.store(true, Relaxed);
        }
    }

    /// A thread that makes any other request has returned from its `write`.
    pub fn call_has_returned(&self, caller: &Caller, node: &Node) {
        if let Some(call) =
            tail(node).last_call.lock().take_if(|call| call.0.thread == caller.thread)
        {
            call.0.returned.store(true, Relaxed);
        }
    }
}
