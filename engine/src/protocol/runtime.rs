//! What the protocol's tasks wait on: virtual timers, operations that the driver performs, each other.
//!
//! All tasks run on one thread and switch only at an `await`, so a task that checks a condition and then
//! waits cannot miss a wake-up. A task never drops a pending operation, which would go on without it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures::channel::oneshot;
use futures::executor::LocalSpawner;
use futures::future::{Either, select};
use futures::task::LocalSpawnExt;

use super::Action;
use crate::backing::{Op, Output};
use crate::error::Kind;
use crate::{Result, Stamp};

/// An operation is overdue once it has taken as long as its bytes would at this many a second.
const SLOWEST_RATE: f64 = (16 << 20) as f64;
/// No operation has more to move, though a copy may be padded by any length.
const MOST_BYTES: u64 = 16 << 20;

pub struct Runtime {
    spawner: LocalSpawner,
    now: Cell<Stamp>,
    serial: Cell<u64>,
    rng: RefCell<fastrand::Rng>,
    actions: RefCell<VecDeque<Action>>,
    timers: RefCell<BTreeMap<(Stamp, u64), Waker>>,
    operations: RefCell<BTreeMap<u64, oneshot::Sender<Result<Output>>>>,
    /// When each of them is due.
    due: RefCell<BTreeSet<(Stamp, u64)>>,
}

impl Runtime {
    pub fn new(spawner: LocalSpawner, seed: u64) -> Self {
        Self {
            spawner,
            now: Cell::new(Stamp::MIN),
            serial: Cell::new(0),
            rng: RefCell::new(fastrand::Rng::with_seed(seed)),
            actions: RefCell::default(),
            timers: RefCell::default(),
            operations: RefCell::default(),
            due: RefCell::default(),
        }
    }

    pub fn now(&self) -> Stamp {
        self.now.get()
    }

    pub fn advance(&self, now: Stamp) {
        self.now.set(self.now().max(now));
        for (_, waker) in
            self.timers.borrow_mut().extract_if(..=(self.now(), u64::MAX), |_, _| true)
        {
            waker.wake();
        }
    }

    pub fn next_timeout(&self) -> Option<Stamp> {
        self.timers.borrow().first_key_value().map(|((due, _), _)| *due)
    }

    pub fn act(&self, action: Action) {
        self.actions.borrow_mut().push_back(action);
    }

    pub fn next_action(&self) -> Option<Action> {
        self.actions.borrow_mut().pop_front()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawner.spawn_local(task).expect("the pool outlives its tasks");
    }

    /// A number, above zero, that this incarnation has not used before.
    pub fn serial(&self) -> u64 {
        self.serial.update(|serial| serial + 1);
        self.serial.get()
    }

    pub fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    pub async fn perform(&self, op: Op) -> Result<Output> {
        let (id, (sender, result)) = (self.serial(), oneshot::channel());
        self.operations.borrow_mut().insert(id, sender);
        let due =
            self.now() + Duration::from_secs_f64(op.size().min(MOST_BYTES) as f64 / SLOWEST_RATE);
        self.due.borrow_mut().insert((due, id));
        self.act(Action::Perform { id, op });
        let result = result.await.expect("the sender is kept until it is used");
        self.due.borrow_mut().remove(&(due, id));
        result.map_err(|error| error.of_kind(Kind::Fault))
    }

    /// By how much the slowest operation that is under way is overdue.
    pub fn overdue(&self, now: Stamp) -> Duration {
        self.due.borrow().first().map_or(Duration::ZERO, |(due, _)| now.since(*due))
    }

    pub fn performed(&self, id: u64, result: Result<Output>) {
        if let Some(sender) = self.operations.borrow_mut().remove(&id) {
            let _ = sender.send(result);
        }
    }

    pub async fn sleep(&self, span: Duration) {
        self.sleep_until(self.now() + span).await;
    }

    pub async fn sleep_until(&self, due: Stamp) {
        struct Timer<'a>(&'a Runtime, (Stamp, u64));
        impl Drop for Timer<'_> {
            fn drop(&mut self) {
                self.0.timers.borrow_mut().remove(&self.1);
            }
        }
        let timer = Timer(self, (due, self.serial()));
        poll_fn(|context| {
            if self.now() >= due {
                return Poll::Ready(());
            }
            self.timers.borrow_mut().insert(timer.1, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Sleeps for a random time of up to `limit`, so that rivals fall out of step.
    pub async fn jitter(&self, limit: Duration) {
        let share = self.rng.borrow_mut().f64();
        self.sleep(limit.mul_f64(share)).await;
    }

    /// Waits for a signal until `due`, and says whether it came.
    pub async fn wait_until(&self, due: Stamp, signal: &Signal) -> bool {
        matches!(select(pin!(signal.wait()), pin!(self.sleep_until(due))).await, Either::Left(_))
    }
}

/// How often a request is made again after a fault, before its caller hears of that.
pub const FAULT_RETRIES: u32 = 2;

/// The pause before trying again what has failed `failures` times running.
pub fn backoff(failures: u32) -> Duration {
    (Duration::from_millis(25) * (1 << failures.min(7))).min(Duration::from_secs(2))
}

/// Wakes the tasks that are waiting at the time.
#[derive(Default)]
pub struct Signal {
    raised: Cell<u64>,
    waiting: RefCell<Vec<Waker>>,
}

impl Signal {
    pub fn raise(&self) {
        self.raised.update(|count| count + 1);
        self.waiting.take().into_iter().for_each(Waker::wake);
    }

    pub async fn wait(&self) {
        let before = self.raised.get();
        poll_fn(|context| {
            if self.raised.get() != before {
                return Poll::Ready(());
            }
            let mut waiting = self.waiting.borrow_mut();
            if !waiting.last().is_some_and(|waker| waker.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }
}

/// Shares out a budget, first come first served.
pub struct Semaphore {
    total: u64,
    free: Cell<u64>,
    queue: RefCell<VecDeque<(u64, oneshot::Sender<()>)>>,
}

pub struct Permit<'a>(&'a Semaphore, u64);

impl Semaphore {
    pub fn new(total: u64) -> Self {
        Self { total, free: Cell::new(total), queue: RefCell::default() }
    }

    pub async fn acquire(&self, amount: u64) -> Permit<'_> {
        let (amount, (sender, granted)) = (amount.min(self.total), oneshot::channel());
        self.queue.borrow_mut().push_back((amount, sender));
        self.grant();
        granted.await.expect("the sender is kept until it is used");
        Permit(self, amount)
    }

    pub fn is_taken(&self) -> bool {
        self.free.get() < self.total
    }

    fn grant(&self) {
        let mut queue = self.queue.borrow_mut();
        while let Some((amount, sender)) =
            queue.pop_front_if(|(amount, _)| *amount <= self.free.get())
        {
            if sender.send(()).is_ok() {
                self.free.update(|free| free - amount);
            }
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.free.update(|free| free + self.1);
        self.0.grant();
    }
}
