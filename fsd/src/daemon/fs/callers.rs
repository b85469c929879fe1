//! What `/proc` says about a writing thread: whether it is still in the same system call.
//!
//! The kernel splits a long `write` or `writev`, and marks the pieces in no way. But a thread's count of
//! write calls, `syscw`, stands still until the call returns.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs_engine::Result;
use plaitfs_engine::journal::{Call, Sequel};

use super::nodes::Node;
use super::{Caller, Fs};

const MAX_COUNTERS: usize = 128;

/// Asynchronous writes leave the count unchanged, and some threads have none to read. A call is then
/// taken to have returned once no piece has come for this long.
const QUIET_CALL: Duration = Duration::from_secs(1);
const QUIET_FULL_CALL: Duration = Duration::from_secs(10);
const PROBE_WAIT: Duration = Duration::from_millis(200);

/// A thread's `/proc/TID/task/TID/io`.
struct Counter(File);

type Probe = (Arc<Counter>, SyncSender<Option<u64>>);

pub struct Callers {
    counters: Mutex<HashMap<u32, Arc<Counter>>>,
    /// The most page fragments in one request, and so the fewest bytes in a piece that is not the last.
    max_pages: AtomicUsize,
    prober: SyncSender<Probe>,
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
    at: Instant,
    returned: AtomicBool,
    prober: SyncSender<Probe>,
}

impl Counter {
    /// None once the thread is gone.
    fn read(&self) -> Option<u64> {
        let mut text = [0; 256];
        let len = self.0.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len])
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("syscw: "))?
            .parse()
            .ok()
    }
}

impl LastCall {
    /// Whether the call is certain to bring more. This is slow, and knows only `write` and `pwrite`.
    pub fn is_unfinished(&self) -> bool {
        let CallState { thread, full, delivered, .. } = *self.0;
        // The arguments show once the thread has gone to sleep for its reply.
        let read =
            || std::fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
        let asleep = |_| {
            Some(read()).filter(|call| !call.starts_with("running")).or_else(|| {
                std::thread::sleep(Duration::from_millis(1));
                None
            })
        };
        let requested = |call: String| {
            let mut words = call.split(' ');
            words
                .next()?
                .parse()
                .ok()
                .filter(|number| [libc::SYS_write, libc::SYS_pwrite64].contains(number))?;
            usize::from_str_radix(words.nth(2)?.strip_prefix("0x")?, 16).ok()
        };
        full && (0..1000).find_map(asleep).and_then(requested).is_some_and(|len| len > delivered)
    }

    fn has_gone_quiet(&self) -> bool {
        self.0.at.elapsed()
            > if self.0.full && self.0.count.is_some() { QUIET_FULL_CALL } else { QUIET_CALL }
    }

    /// Reading the count blocks while its process execs, and an exec waits for this mount to close its
    /// files. So a thread that holds no lock reads it, and is not waited for long.
    fn is_known_to_have_returned(&self) -> Option<bool> {
        let CallState { count, returned, prober, .. } = &*self.0;
        if returned.load(Relaxed) || self.has_gone_quiet() {
            return Some(true);
        }
        let (counter, count) = count.as_ref()?;
        let (reply, now) = sync_channel(1);
        prober.try_send((counter.clone(), reply)).ok()?;
        Some(now.recv_timeout(PROBE_WAIT).ok()? != Some(*count))
    }
}

impl Call for LastCall {
    fn has_returned(&self) -> bool {
        self.is_known_to_have_returned() == Some(true)
    }

    fn is_under_way(&self) -> bool {
        self.is_known_to_have_returned().map_or(self.0.full, |returned| !returned)
    }
}

impl Callers {
    pub fn new() -> Result<Self> {
        let (prober, probes) = sync_channel::<Probe>(16);
        let probe =
            move || probes.into_iter().for_each(|(counter, reply)| _ = reply.send(counter.read()));
        std::thread::Builder::new().name("prober".into()).spawn(probe)?;
        Ok(Self { counters: Mutex::default(), max_pages: AtomicUsize::new(32), prober })
    }

    /// The length of every piece of a `write` but the last, however its buffer lies across pages.
    fn max_write(&self) -> usize {
        (self.max_pages.load(Relaxed) - 1) * rustix::param::page_size() + 1
    }

    fn count(&self, thread: u32) -> Option<(Arc<Counter>, u64)> {
        let read = |counter: Arc<Counter>| counter.read().map(|count| (counter, count));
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
    ) -> (bool, Sequel, Option<LastCall>) {
        let last =
            last.filter(|last| last.0.thread == caller.thread && !last.0.returned.load(Relaxed));
        let (may_be_split, full) = (len >= self.max_pages.load(Relaxed), len == self.max_write());
        let count = if may_be_split || last.is_some() { self.count(caller.thread) } else { None };
        let continues = last.is_some_and(|last| match (&last.0.count, &count) {
            (Some((_, before)), Some((_, now))) => before == now,
            _ => last.0.full,
        });
        if !(full || (may_be_split && count.is_some())) {
            return (continues, Sequel::None, None);
        }
        let delivered = len + last.filter(|_| continues).map_or(0, |last| last.0.delivered);
        let (thread, returned, prober) =
            (caller.thread, AtomicBool::new(false), self.prober.clone());
        let call = LastCall(Arc::new(CallState {
            thread,
            count,
            full,
            delivered,
            at: Instant::now(),
            returned,
            prober,
        }));
        let probe = Box::new(call.clone());
        (continues, if full { Sequel::Likely(probe) } else { Sequel::Possible(probe) }, Some(call))
    }
}

impl Fs {
    /// Takes the most pages in one request, and gives the `max_write` that goes with it.
    pub fn set_max_pages(&self, max_pages: usize) -> usize {
        self.callers.max_pages.store(max_pages, Relaxed);
        self.callers.max_write()
    }

    /// A thread that makes any other request has returned from its `write`.
    pub(super) fn call_has_returned(&self, caller: &Caller, node: &Node) {
        if let Some(call) = node.last_call.lock().take_if(|call| call.0.thread == caller.thread) {
            call.0.returned.store(true, Relaxed);
        }
    }
}
