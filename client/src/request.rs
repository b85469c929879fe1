//! A call that is under way.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// Is told whether it has been cancelled.
pub(crate) type Work<T> = Box<dyn FnOnce(&AtomicBool) -> Result<T> + Send>;

/// A call that is under way. It can be waited for, tested, cancelled, or awaited on any executor.
///
/// If it is dropped, the call goes on, and its result is lost.
#[must_use = "the call may fail"]
pub struct Request<T> {
    shared: Arc<Shared<T>>,
    /// Keeps a collective call open until its result has been taken.
    open: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) struct Shared<T> {
    state: Mutex<State<T>>,
    finished: Condvar,
    cancelled: AtomicBool,
}

struct State<T> {
    work: Option<Work<T>>,
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Shared<T> {
    /// Does nothing if the request was cancelled first.
    pub fn run(&self) {
        if let Some(work) = self.begin() {
            self.finish(work(&self.cancelled));
        }
    }

    /// None if the request was cancelled first. Otherwise the caller must finish it.
    pub fn begin(&self) -> Option<Work<T>> {
        self.state.lock().work.take()
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    pub fn finish(&self, result: Result<T>) {
        let mut state = self.state.lock();
        (state.work, state.result) = (None, Some(result));
        let waker = state.waker.take();
        drop(state);
        self.finished.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Request<T> {
    pub(crate) fn new(
        work: Work<T>,
        open: Option<Arc<dyn Any + Send + Sync>>,
    ) -> (Self, Arc<Shared<T>>) {
        let shared = Arc::new(Shared {
            state: Mutex::new(State { work: Some(work), result: None, waker: None }),
            finished: Condvar::new(),
            cancelled: AtomicBool::new(false),
        });
        (Self { shared: shared.clone(), open }, shared)
    }

    /// Whether the call has finished, so that [`Request::wait`] returns at once.
    pub fn test(&self) -> bool {
        self.shared.state.lock().result.is_some()
    }

    /// Blocks until the call has finished.
    pub fn wait(self) -> Result<T> {
        let mut state = self.shared.state.lock();
        loop {
            if let Some(result) = state.result.take() {
                return result;
            }
            self.shared.finished.wait(&mut state);
        }
    }

    /// Stops a call that has not begun, or that is waiting for the rest of its round, and gives
    /// [`Error::Cancelled`]. Any other call finishes, and gives its own result, so nothing is lost.
    /// Cancelling an ordered write also cancels those that were started after it, while it was open.
    pub fn cancel(self) -> Result<T> {
        self.shared.cancelled.store(true, Ordering::Relaxed);
        if self.shared.state.lock().work.take().is_some() {
            return Err(Error::Cancelled);
        }
        self.wait()
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.shared.state.lock();
        let Some(result) = state.result.take() else {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        drop(state);
        self.open = None;
        Poll::Ready(result)
    }
}

impl<T> std::fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("finished", &self.test()).finish()
    }
}
