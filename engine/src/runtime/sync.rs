//! How tasks share state and wait for each other. The protocol's only cell is here.
//!
//! All tasks run on one thread and switch only at an `await`, so a task that checks a condition and then
//! waits cannot miss a wake-up.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use futures::channel::oneshot;

/// The state of a role that must answer while its tasks wait. Each use is one step, with no `await` in it.
#[derive(Default)]
pub struct Shared<T>(Rc<RefCell<T>>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Shared<T> {
    pub fn new(state: T) -> Self {
        Self(Rc::new(RefCell::new(state)))
    }

    pub fn with<R>(&self, step: impl FnOnce(&mut T) -> R) -> R {
        step(&mut self.0.borrow_mut())
    }
}

impl<T: Clone> Shared<T> {
    pub fn get(&self) -> T {
        self.0.borrow().clone()
    }
}

/// Wakes the tasks that are waiting at the time.
#[derive(Clone, Default)]
pub struct Signal(Shared<(u64, Vec<Waker>)>);

impl Signal {
    pub fn raise(&self) {
        self.0.with(|(raised, waiting)| {
            *raised += 1;
            std::mem::take(waiting).into_iter().for_each(Waker::wake);
        });
    }

    pub async fn wait(&self) {
        let before = self.0.with(|(raised, _)| *raised);
        poll_fn(|context| {
            self.0.with(|(raised, waiting)| {
                if *raised != before {
                    return Poll::Ready(());
                }
                if !waiting.last().is_some_and(|waker| waker.will_wake(context.waker())) {
                    waiting.push(context.waker().clone());
                }
                Poll::Pending
            })
        })
        .await;
    }

    /// For a condition that this signal is raised for.
    pub async fn until(&self, mut holds: impl FnMut() -> bool) {
        while !holds() {
            self.wait().await;
        }
    }
}

/// Shares out a budget, first come first served. No task may give up waiting for it.
#[derive(Clone)]
pub struct Semaphore(Shared<Budget>);

struct Budget {
    total: u64,
    free: u64,
    queue: VecDeque<(u64, oneshot::Sender<()>)>,
}

pub struct Permit(Semaphore, u64);

impl Budget {
    fn grant(&mut self) {
        while let Some((amount, sender)) = self.queue.pop_front_if(|(want, _)| *want <= self.free) {
            self.free -= if sender.send(()).is_ok() { amount } else { 0 };
        }
    }
}

/// For one task at a time.
impl Default for Semaphore {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Semaphore {
    pub fn new(total: u64) -> Self {
        Self(Shared::new(Budget { total, free: total, queue: VecDeque::new() }))
    }

    pub async fn acquire(&self, amount: u64) -> Permit {
        let (sender, granted) = oneshot::channel();
        let amount = self.0.with(|budget| {
            budget.queue.push_back((amount.min(budget.total), sender));
            budget.grant();
            amount.min(budget.total)
        });
        granted.await.expect("the sender is kept until it is used");
        Permit(self.clone(), amount)
    }

    pub fn is_taken(&self) -> bool {
        self.0.with(|budget| budget.free < budget.total)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.with(|budget| {
            budget.free += self.1;
            budget.grant();
        });
    }
}
