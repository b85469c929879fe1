//! The ordered writes that are open on a handle at once. They go to the daemon in *runs*, so that several
//! rounds land in one epoch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread};

use parking_lot::Mutex;

use crate::handle::Handle;
use crate::queue::MAX_WAITING;
use crate::request::{Shared, Work};
use crate::wire::{CHUNK, MAX_RUN};
use crate::{Error, Group, Result};

/// A run of up to this many bytes, and of `CHUNK` over the whole group, is not staged by its own rank.
const MAX_CARRIED: usize = 256 << 10;
/// A longer run is of parts that are worth a block each.
const MIN_STAGED_PART: usize = 32 << 10;
const MAX_STAGED_RUN: usize = 16 << 20;

#[derive(Debug)]
pub struct Series {
    handle: Handle,
    /// Parts that have been started, and not yet taken up.
    waiting: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queued: VecDeque<(Vec<u8>, Arc<Shared<()>>)>,
    running: bool,
    /// Why no more parts are written: each would be in an earlier round than its task meant.
    broken: Option<Error>,
}

/// A part whose request has begun.
struct Part {
    bytes: Vec<u8>,
    request: Arc<Shared<()>>,
    /// Keeps the series open.
    work: Work<()>,
}

impl Part {
    fn finish(self, result: Result<()>) {
        drop(self.work);
        self.request.finish(result);
    }
}

impl Series {
    pub fn new(handle: Handle) -> Arc<Self> {
        Arc::new(Self { handle, waiting: AtomicU64::new(0), state: Mutex::default() })
    }

    pub fn is_for(&self, group: &Option<Group>) -> bool {
        self.handle.group == *group
    }

    /// Has `start` see to a later [`Series::push`], if there is room for one.
    pub fn admit(&self, start: impl FnOnce() -> Result<()>) -> Result<()> {
        let full = self.waiting.fetch_add(1, Ordering::Relaxed) >= MAX_WAITING;
        let started = if full { Err(Error::TooManyRequests) } else { start() };
        started.inspect_err(|_| _ = self.waiting.fetch_sub(1, Ordering::Relaxed))
    }

    pub fn push(self: Arc<Self>, bytes: Vec<u8>, request: Arc<Shared<()>>) {
        let mut state = self.state.lock();
        state.queued.push_back((bytes, request));
        if std::mem::replace(&mut state.running, true) {
            return;
        }
        drop(state);
        let series = self.clone();
        let thread = thread::Builder::new().name("plait-rounds".into());
        if let Err(error) = thread.spawn(move || series.run()) {
            self.state.lock().broken.get_or_insert(error.into());
            self.run();
        }
    }

    fn run(&self) {
        // More parts are queued meanwhile. If it fails, so does the first run.
        let _ = self.handle.collective();
        let (mut parts, mut landed) = (VecDeque::new(), 1);
        while self.take_up(&mut parts) {
            if let Some(first) = parts.iter().position(|part| part.request.is_cancelled()) {
                self.fail(parts.drain(first..), Error::Cancelled);
                continue;
            }
            match self.write(&parts, landed) {
                Ok(count) => {
                    parts.drain(..count).for_each(|part| part.finish(Ok(())));
                    landed = count;
                }
                // The parts before the cancelled one are offered again.
                Err((Error::Cancelled, _)) if parts.iter().any(|it| it.request.is_cancelled()) => {}
                Err((error, count)) => {
                    // Any part of the run may have landed.
                    let count = if matches!(error, Error::Uncertain(_)) { count } else { 1 };
                    let failed: Vec<_> = parts.drain(..count).collect();
                    self.fail(parts.drain(..), not_written(&error));
                    failed.into_iter().for_each(|part| part.finish(Err(error.duplicate())));
                }
            }
        }
    }

    /// Begins queued requests, up to a run's worth. Says whether there are any parts to write.
    fn take_up(&self, parts: &mut VecDeque<Part>) -> bool {
        while parts.len() < MAX_RUN {
            let mut state = self.state.lock();
            let Some((bytes, request)) = state.queued.pop_front() else {
                state.running = !parts.is_empty();
                return state.running;
            };
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            let Some(work) = request.begin() else {
                state.broken.get_or_insert(Error::Cancelled);
                continue;
            };
            let (part, broken) =
                (Part { bytes, request, work }, state.broken.as_ref().map(Error::duplicate));
            // Finishing wakes the caller's executor, which may start another request.
            drop(state);
            match broken {
                Some(error) => part.finish(Err(error)),
                None => parts.push_back(part),
            }
        }
        true
    }

    /// Fails these parts, and all that come after them.
    fn fail(&self, parts: impl Iterator<Item = Part>, error: Error) {
        self.state.lock().broken = Some(error.duplicate());
        parts.for_each(|part| part.finish(Err(error.duplicate())));
    }

    /// Gives how many of the first parts have landed. A failure comes with how many were offered.
    fn write(&self, parts: &VecDeque<Part>, landed: usize) -> Result<usize, (Error, usize)> {
        let group = self.handle.group().map_err(|error| (error, 1))?;
        let count = run_length(parts.iter().map(|part| part.bytes.len()), group.tasks(), landed);
        let run: Vec<_> = parts.iter().take(count).map(|part| &part.bytes[..]).collect();
        let cancelled = || parts.iter().any(|part| part.request.is_cancelled());
        self.handle.write_run(group, &run, &cancelled).map_err(|error| (error, count))
    }
}

/// How many parts of these lengths go in the next run. What the other tasks do not match is sent again,
/// so a run that must be staged has at most twice as many as `landed` last time.
fn run_length(lens: impl Iterator<Item = usize>, tasks: u32, landed: usize) -> usize {
    let (carried, mut total) = ((CHUNK / tasks as usize).min(MAX_CARRIED), 0);
    let fits = |&(count, len): &(usize, usize)| {
        total += len;
        total <= carried
            || (count < 2 * landed && len >= MIN_STAGED_PART && total <= MAX_STAGED_RUN)
    };
    lens.enumerate().take_while(fits).count().max(1)
}

fn not_written(cause: &Error) -> Error {
    io::Error::other(format!("the part was not written, since an earlier one failed: {cause}"))
        .into()
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").field("queued", &self.queued.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    #[test]
    fn a_run_is_bounded_by_what_can_be_carried_or_by_what_landed_last() {
        assert_eq!(run_length(repeat_n(100, 2000), 4, 1), 2000);
        assert_eq!(run_length(repeat_n(100, 2000), 1000, 2000), 41);
        assert_eq!(run_length(repeat_n(1 << 20, 99), 4, 3), 6);
        assert_eq!(run_length(repeat_n(1 << 20, 99), 4, 16), 16);
        assert_eq!(run_length([1 << 30, 1].into_iter(), 4, 16), 1);
    }
}
