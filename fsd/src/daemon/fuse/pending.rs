//! Requests that may block, whose replies are kept where a second thread can send them.
//!
//! The kernel lets no process die while the daemon has its request, and the thread that serves it may
//! be stuck in a system call on the backing.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::Errno;
use parking_lot::Mutex;
use plaitfs_engine::Result;

use super::readers::Blocking;
use super::replies::{Answer, Refuse};
use crate::fs::{Caller, Fs};

/// How often callers are looked at, and how long a killed one's request may still take to end by itself.
const SWEEP: Duration = Duration::from_millis(250);
/// An exit should wait for the release of its locks. But it may have been killed since, without a trace.
const EXIT_WAIT: Duration = Duration::from_secs(2);

struct Waiting {
    caller: Caller,
    since: Instant,
    reply: Box<dyn Refuse>,
}

/// By request.
#[derive(Default)]
pub struct Pending {
    waiting: Mutex<BTreeMap<u64, Waiting>>,
    /// The threads that were let go lately, and when.
    let_go: Mutex<BTreeMap<u32, Instant>>,
}

impl Pending {
    /// Starts the thread that answers the dying.
    pub fn watched(fs: &Arc<Fs>) -> Result<Arc<Self>> {
        let (pending, fs) = (Arc::new(Self::default()), fs.clone());
        let watched = Arc::downgrade(&pending);
        std::thread::Builder::new().name("dying".into()).spawn(move || {
            while watched.upgrade().map(|pending| pending.sweep(&fs)).is_some() {
                std::thread::sleep(SWEEP);
            }
        })?;
        Ok(pending)
    }

    pub fn enter(&self, caller: Caller, reply: impl Refuse) {
        let waiting = Waiting { caller, since: Instant::now(), reply: Box::new(reply) };
        self.waiting.lock().insert(caller.request, waiting);
    }

    /// Sends an outcome, or takes back what it has made if the request has been answered.
    pub fn finish<R: Answer<T>, T>(
        &self,
        fs: &Fs,
        caller: &Caller,
        outcome: Result<T>,
        blocking: Option<Blocking<'_>>,
    ) {
        if outcome.as_ref().is_err_and(|error| error.errno() == rustix::io::Errno::STALE) {
            fs.names.expect_retry(caller);
        }
        let waiting = self.waiting.lock().remove(&caller.request);
        if let Some(Waiting { reply, .. }) = waiting {
            drop(blocking);
            let reply: Box<dyn Any> = reply;
            return reply.downcast::<R>().expect("it was entered as this").answer(fs, outcome);
        }
        fs.waits.came_back(caller);
        outcome.into_iter().for_each(|value| R::undo(fs, caller, value));
    }

    /// Whether a dying thread has had its wait. It must not have another for each file that it closes.
    pub fn has_let_go(&self, caller: &Caller) -> bool {
        let lately = self.let_go.lock().contains_key(&caller.thread);
        lately && caller.is_exiting()
    }

    fn sweep(&self, fs: &Fs) {
        self.let_go.lock().retain(|_, when| when.elapsed() < EXIT_WAIT);
        let age = |waiting: &Waiting| (waiting.caller, waiting.since.elapsed());
        let callers: Vec<_> = self.waiting.lock().values().map(age).collect();
        for (caller, age) in callers {
            if !(age > SWEEP && caller.is_killed() || age > EXIT_WAIT && caller.is_exiting()) {
                continue;
            }
            let mut all = self.waiting.lock();
            let Some(waiting) = all.remove(&caller.request) else { continue };
            fs.waits.abandon(&caller);
            drop(all);
            self.let_go.lock().insert(caller.thread, Instant::now());
            waiting.reply.refuse(Errno::EINTR);
        }
    }
}
