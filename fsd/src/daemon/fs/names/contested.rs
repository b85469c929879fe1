//! Names that are being replaced, whose files are held open from the lookup to the call that follows it.
//!
//! If the file has gone by then, that call fails with `ESTALE` and the kernel starts again, but only once.
//! Holding every file instead would cost each lookup an open, and delay the freeing of removed files.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::nodes::Node;

/// How long a name stays contested, and a file held.
const HOLD: Duration = Duration::from_secs(2);
const MAX_NAMES: usize = 1024;
const MAX_HELD: usize = 64;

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
    /// With their directories' nodes. The oldest comes first.
    names: Mutex<VecDeque<(Instant, (u64, OsString))>>,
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
    /// Call it when a node is found to have lost its name.
    pub fn note(&self, node: &Node) {
        let (place, mut names) = (node.place(), self.names.lock());
        names.retain(|(_, other)| *other != place);
        if names.len() == MAX_NAMES {
            names.pop_front();
        }
        names.push_back((Instant::now(), place));
    }

    pub fn has(&self, parent: u64, name: &OsStr) -> bool {
        let mut names = self.names.lock();
        while names.front().is_some_and(|(since, _)| since.elapsed() > HOLD) {
            names.pop_front();
        }
        names.iter().any(|(_, place)| place.0 == parent && place.1 == name)
    }

    pub fn hold(&self, node: &Arc<Node>, file: File) {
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
