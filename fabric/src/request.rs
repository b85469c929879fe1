//! Sends and receives in progress.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use bytes::Bytes;

use crate::{
    Error, PeerId,
    machine::{Event, MessageId},
    shared::{Shared, now},
};

pub(crate) enum Operation<T> {
    Send { to: PeerId, done: fn() -> T },
    Receive { decode: fn(PeerId, Bytes) -> Result<T, Error> },
}

/// A send or a receive, which can be awaited, tested, waited for or cancelled.
///
/// Dropping a send does not cancel it. A receive takes its message only at the moment when it
/// returns it, so dropping one loses nothing.
pub struct Request<T> {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: MessageId,
    pub(crate) operation: Operation<T>,
}

impl<T> Request<T> {
    /// The result, if there is one yet. Never blocks.
    pub fn test(&self) -> Option<Result<T, Error>> {
        self.take(None)
    }

    /// Blocks until there is a result. After [`Error::TimedOut`] the request can be used again.
    pub fn wait(&self, timeout: Duration) -> Result<T, Error> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let start = Instant::now();
        loop {
            if let Some(result) = self.take(Some(&waker)) {
                return result;
            }
            thread::park_timeout(timeout.checked_sub(start.elapsed()).ok_or(Error::TimedOut)?);
        }
    }

    /// Ends the request with [`Error::Cancelled`], unless it is complete. A message that has
    /// already left whole may still arrive.
    pub fn cancel(&self) {
        let mut state = self.shared.state.lock();
        if let Operation::Send { to, .. } = self.operation {
            state.machine.handle(now(), Event::Cancel(to, self.id));
        }
        let waker = state.finish(self.id, Err(Error::Cancelled));
        self.shared.notify(state);
        waker.into_iter().for_each(Waker::wake);
    }

    fn take(&self, waker: Option<&Waker>) -> Option<Result<T, Error>> {
        let mut guard = self.shared.state.lock();
        let state = &mut *guard;
        let Some(ticket) = state.tickets.get_mut(&self.id) else {
            return Some(Err(Error::Finished));
        };
        let result = match (ticket.result.take(), &self.operation) {
            (Some(Err(error)), _) => Err(error),
            (Some(Ok(())), Operation::Send { done, .. }) => Ok(done()),
            (_, Operation::Receive { decode }) if !state.unread.is_empty() => {
                let (peer, bytes) = state.unread.pop_front()?;
                state.machine.handle(now(), Event::Read(bytes.len()));
                state.tickets.remove(&self.id);
                drop(guard);
                return Some(decode(peer, bytes.into()));
            }
            _ if state.closed => Err(Error::Closed),
            (_, Operation::Send { .. }) => {
                ticket.waker = Some(waker?.clone());
                return None;
            }
            (_, Operation::Receive { .. }) => {
                state.receivers.insert(self.id, waker?.clone());
                return None;
            }
        };
        state.tickets.remove(&self.id);
        Some(result)
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.take(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        let wakers = (state.tickets.remove(&self.id), state.receivers.remove(&self.id));
        // Dropping a waker can drop a task, and with it other requests that need the lock.
        drop(state);
        drop(wakers);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
