//! Holds files open from their lookup to the request that follows it, for a thread that has lost that race before.
//!
//! If the file has been replaced in between, the request fails with `ESTALE` and the kernel starts again, but only once.
//! Holding every file instead would cost each lookup an open, and delay the freeing of removed files.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::nodes::Node;

/// How long a second try may last, and a file is held.
const HOLD: Duration = Duration::from_secs(2);
const MAX_RETRIES: usize = 1024;
/// The lookups of one second try that hold their files. Those of directories do not count.
const HOLDS_PER_RETRY: u32 = 16;
const MAX_HELD: usize = 64;

struct Retry {
    thread: u32,
    since: Instant,
    holds_left: u32,
}

struct Held {
    node: Weak<Node>,
    since: Instant,
    /// The node reaches it as it does any open file.
    _file: Arc<File>,
}

#[derive(Default)]
struct Holds {
    /// The oldest comes first.
    files: Vec<Held>,
    /// A thread is there to close them in time.
    tended: bool,
}

#[derive(Default)]
pub struct Contested {
    /// The oldest comes first.
    retries: Mutex<VecDeque<Retry>>,
    holds: Arc<Mutex<Holds>>,
}

/// Closing may wait for the backing, so it is done with the lock let go.
fn close(holds: &Mutex<Holds>, chosen: impl Fn(&Held) -> bool) {
    let _closed: Vec<_> = holds.lock().files.extract_if(.., |held| chosen(held)).collect();
}

fn tend(holds: &Mutex<Holds>) {
    loop {
        std::thread::sleep(HOLD / 8);
        close(holds, |held| held.since.elapsed() > HOLD || held.node.strong_count() == 0);
        let mut holds = holds.lock();
        if holds.files.is_empty() {
            holds.tended = false;
            return;
        }
    }
}

impl Contested {
    pub fn expect_retry(&self, thread: u32) {
        let mut retries = self.retries.lock();
        retries.retain(|retry| retry.thread != thread);
        if retries.len() == MAX_RETRIES {
            retries.pop_front();
        }
        retries.push_back(Retry { thread, since: Instant::now(), holds_left: HOLDS_PER_RETRY });
    }

    pub fn is_retrying(&self, thread: u32) -> bool {
        let mut retries = self.retries.lock();
        while retries.front().is_some_and(|retry| retry.since.elapsed() > HOLD) {
            retries.pop_front();
        }
        retries.iter().any(|retry| retry.thread == thread && retry.holds_left > 0)
    }

    pub fn hold(&self, thread: u32, node: &Arc<Node>, file: File) {
        if let Some(retry) = self.retries.lock().iter_mut().find(|retry| retry.thread == thread) {
            retry.holds_left = retry.holds_left.saturating_sub(1);
        }
        let (file, weak) = (Arc::new(file), Arc::downgrade(node));
        node.add_file(&file);
        close(&self.holds, |held| held.node.strong_count() == 0 || held.node.ptr_eq(&weak));
        let mut holds = self.holds.lock();
        if !holds.tended {
            let (thread, tended) = (std::thread::Builder::new(), self.holds.clone());
            holds.tended = thread.name("held-files".into()).spawn(move || tend(&tended)).is_ok();
        }
        holds.files.push(Held { node: weak, since: Instant::now(), _file: file });
        let _oldest = (holds.files.len() > MAX_HELD).then(|| holds.files.remove(0));
        drop(holds);
    }

    /// Closes a file that is about to be removed, or those in such a directory. NFS would only hide them.
    pub fn let_go(&self, id: u64) {
        let concerned = |node: Arc<Node>| node.id == id || node.place().0 == id;
        close(&self.holds, |held| held.node.upgrade().is_none_or(concerned));
    }
}
