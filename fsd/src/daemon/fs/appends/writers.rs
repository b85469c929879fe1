//! Who a writing thread is: its process, and that process's task and job.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plaitfs_engine::Stamp;
use plaitfs_engine::format::Writer;

use crate::fs::Caller;

/// A thread id may be used again.
const WRITER_LIFE: Duration = Duration::from_secs(1);
/// No process execs, and so changes its environment, between two writes that are closer than this.
const SHORTEST_EXEC: Duration = Duration::from_micros(150);
const MAX_ANCESTORS: usize = 64;
const MAX_WRITERS: usize = 16_384;
const MAX_ENVIRONMENTS: usize = 128;

#[derive(Clone, Copy)]
struct Known {
    /// The kernel's lock owner.
    process: u64,
    writer: Writer,
    identified: Stamp,
    wrote: Stamp,
}

/// Both maps are by thread.
#[derive(Default)]
pub struct Writers {
    known: Mutex<HashMap<u32, Known>>,
    /// An open `/proc/TID/environ` reads as empty once its process has exec'd.
    environments: Mutex<HashMap<u32, Arc<File>>>,
}

fn insert_within<T>(map: &Mutex<HashMap<u32, T>>, limit: usize, thread: u32, value: T) {
    let mut map = map.lock();
    if map.len() >= limit {
        map.clear();
    }
    map.insert(thread, value);
}

/// A process's parent, and those before it.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| {
        let status = Caller { request: 0, thread: *pid, uid: 0, gid: 0 }.status()?;
        status.get("PPid")?.parse().ok().filter(|parent| *parent > 0)
    };
    std::iter::successors(Some(pid), parent).skip(1).take(MAX_ANCESTORS)
}

impl Caller {
    pub fn identify(&self) -> Writer {
        self.writer(self.pid()).0
    }

    /// With the file that it was read from.
    fn writer(&self, pid: u32) -> (Writer, Option<File>) {
        let (file, mut text) =
            (File::open(format!("/proc/{}/environ", self.thread)).ok(), Vec::with_capacity(8192));
        file.iter().for_each(|mut file| _ = file.read_to_end(&mut text));
        let (task, job) = plaitfs_client::launcher::task_and_job(&text);
        (Writer { pid, task, job }, file)
    }
}

impl Writers {
    pub fn writer(&self, caller: &Caller, process: u64, now: Stamp) -> Writer {
        let before = self.known.lock().get_mut(&caller.thread).and_then(|known| {
            let valid = known.process == process && now.since(known.identified) < WRITER_LIFE;
            valid.then(|| std::mem::replace(known, Known { wrote: now, ..*known }))
        });
        let unchanged =
            |known: &Known| now.since(known.wrote) < SHORTEST_EXEC || self.is_same_program(caller);
        if let Some(known) = before.filter(unchanged) {
            return known.writer;
        }
        let (pid, identified) =
            before.map_or_else(|| (caller.pid(), now), |it| (it.writer.pid, it.identified));
        let (writer, file) = caller.writer(pid);
        if let Some(file) = file {
            insert_within(&self.environments, MAX_ENVIRONMENTS, caller.thread, Arc::new(file));
        }
        let known = Known { process, writer, identified, wrote: now };
        insert_within(&self.known, MAX_WRITERS, caller.thread, known);
        known.writer
    }

    fn is_same_program(&self, caller: &Caller) -> bool {
        let file = self.environments.lock().get(&caller.thread).cloned();
        file.is_some_and(|file| file.read_at(&mut [0], 0).is_ok_and(|len| len == 1))
    }

    /// The process of a thread that has just appended. An `ioctl` does not name it.
    pub fn process(&self, caller: &Caller) -> Option<u64> {
        let known = *self.known.lock().get(&caller.thread)?;
        (Stamp::now().since(known.wrote) < WRITER_LIFE).then_some(known.process)
    }
}
