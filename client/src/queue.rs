//! Runs a handle's requests, in the order in which they were started.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

pub const MAX_WAITING: u64 = 1 << 20;

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it waits for its jobs, so that a program that ends has made the writes that it started.
#[derive(Debug, Default)]
pub struct Queue {
    worker: Mutex<Option<Sender<Job>>>,
    progress: Arc<(Mutex<Counts>, Condvar)>,
}

#[derive(Debug, Default)]
struct Counts {
    started: u64,
    finished: u64,
}

impl Queue {
    pub fn push(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut worker = self.worker.lock();
        let sender = match &mut *worker {
            Some(sender) => sender,
            none => none.insert(self.spawn_worker()?),
        };
        let mut counts = self.progress.0.lock();
        if counts.started - counts.finished >= MAX_WAITING {
            return Err(Error::TooManyRequests);
        }
        counts.started += 1;
        sender.send(Box::new(job)).expect("the worker runs until the sender is dropped");
        Ok(())
    }

    fn spawn_worker(&self) -> Result<Sender<Job>> {
        let ((sender, jobs), progress) = (channel::<Job>(), self.progress.clone());
        thread::Builder::new().name("plait-requests".into()).spawn(move || {
            for job in jobs {
                job();
                progress.0.lock().finished += 1;
                progress.1.notify_all();
            }
        })?;
        Ok(sender)
    }

    /// Waits for the jobs that have been pushed so far.
    pub fn catch_up(&self) {
        let (counts, changed) = &*self.progress;
        let mut counts = counts.lock();
        let started = counts.started;
        changed.wait_while(&mut counts, |counts| counts.finished < started);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.catch_up();
    }
}
