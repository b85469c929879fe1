//! What the protocol's tasks wait on: virtual timers, operations that the driver performs, each other.
//!
//! A task never drops a pending operation, which would go on without it.

mod sync;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures::channel::oneshot;
use futures::executor::LocalSpawner;
use futures::future::{Either, select};
use futures::task::LocalSpawnExt;
use rustix::io::Errno;

pub use self::sync::{Permit, Semaphore, Shared, Signal};
use crate::command::Action;
use crate::error::Kind;
use crate::store::{Op, Output};
use crate::{Error, Result, Stamp};

/// An operation is overdue once it has taken as long as its bytes would at this many a second.
const SLOWEST_RATE: f64 = (16 << 20) as f64;
/// No operation has more to move, though a copy may be padded by any length.
const MOST_BYTES: u64 = 16 << 20;
/// How often a request is made again after a fault, before its caller hears of that.
pub const FAULT_RETRIES: u32 = 2;
/// How often a command starts over because the file's state came or went under it.
pub const MAX_RESTARTS: u32 = 12;

#[derive(Clone)]
pub struct Runtime {
    spawner: LocalSpawner,
    state: Shared<State>,
}

#[derive(Default)]
struct State {
    now: Option<Stamp>,
    serial: u64,
    rng: fastrand::Rng,
    leaving: bool,
    actions: VecDeque<Action>,
    timers: BTreeMap<(Stamp, u64), Waker>,
    operations: BTreeMap<u64, oneshot::Sender<Result<Output>>>,
    /// When each of them is due.
    due: BTreeSet<(Stamp, u64)>,
}

impl Runtime {
    pub fn new(spawner: LocalSpawner, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { spawner, state: Shared::new(State { rng, ..State::default() }) }
    }

    pub fn now(&self) -> Stamp {
        self.state.with(|state| state.now.unwrap_or(Stamp::MIN))
    }

    pub fn advance(&self, now: Stamp) {
        let now = self.now().max(now);
        self.state.with(|state| {
            state.now = Some(now);
            let due = state.timers.extract_if(..=(now, u64::MAX), |_, _| true);
            due.for_each(|(_, waker)| waker.wake());
        });
    }

    pub fn next_timeout(&self) -> Option<Stamp> {
        self.state.with(|state| state.timers.first_key_value().map(|((due, _), _)| *due))
    }

    pub fn act(&self, action: Action) {
        self.state.with(|state| state.actions.push_back(action));
    }

    pub fn next_action(&self) -> Option<Action> {
        self.state.with(|state| state.actions.pop_front())
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawner.spawn_local(task).expect("the pool outlives its tasks");
    }

    /// The rank has merged its own records, and takes no more work from others.
    pub fn leave(&self) {
        self.state.with(|state| state.leaving = true);
    }

    pub fn is_leaving(&self) -> bool {
        self.state.with(|state| state.leaving)
    }

    /// A number, above zero, that this incarnation has not used before.
    pub fn serial(&self) -> u64 {
        self.state.with(|state| {
            state.serial += 1;
            state.serial
        })
    }

    pub fn random(&self) -> u64 {
        self.state.with(|state| state.rng.u64(..))
    }

    pub async fn perform(&self, op: Op) -> Result<Output> {
        let (id, (sender, result)) = (self.serial(), oneshot::channel());
        let due =
            self.now() + Duration::from_secs_f64(op.size().min(MOST_BYTES) as f64 / SLOWEST_RATE);
        self.state.with(|state| (state.operations.insert(id, sender), state.due.insert((due, id))));
        self.act(Action::Perform { id, op });
        let result = result.await.expect("the sender is kept until it is used");
        self.state.with(|state| state.due.remove(&(due, id)));
        result.map_err(|error| error.of_kind(Kind::Fault))
    }

    /// By how much the slowest operation that is under way is overdue.
    pub fn overdue(&self, now: Stamp) -> Duration {
        self.state
            .with(|state| state.due.first().map_or(Duration::ZERO, |(due, _)| now.since(*due)))
    }

    pub fn performed(&self, id: u64, result: Result<Output>) {
        if let Some(sender) = self.state.with(|state| state.operations.remove(&id)) {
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
                self.0.state.with(|state| state.timers.remove(&self.1));
            }
        }
        let timer = Timer(self, (due, self.serial()));
        poll_fn(|context| {
            if self.now() >= due {
                return Poll::Ready(());
            }
            self.state.with(|state| state.timers.insert(timer.1, context.waker().clone()));
            Poll::Pending
        })
        .await;
    }

    /// Sleeps for a random time of up to `limit`, so that rivals fall out of step.
    pub async fn jitter(&self, limit: Duration) {
        self.sleep(limit.mul_f64(self.state.with(|state| state.rng.f64()))).await;
    }

    /// Waits for a signal until `due`, and says whether it came.
    pub async fn wait_until(&self, due: Stamp, signal: &Signal) -> bool {
        matches!(select(pin!(signal.wait()), pin!(self.sleep_until(due))).await, Either::Left(_))
    }

    /// Repeats an attempt that gives None, or meets a fault that may pass.
    pub async fn restarting<T>(&self, attempt: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
        let mut retries = 0..FAULT_RETRIES;
        for restarts in 0..MAX_RESTARTS {
            match attempt().await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if error.may_pass() && retries.next().is_some() => {}
                Err(error) => return Err(error),
            }
            self.jitter(backoff(restarts) - backoff(0)).await;
        }
        let message =
            "the file's state keeps changing; is there something foreign in .plait/files?";
        Err(Error::new(Errno::BUSY, message))
    }
}

/// The pause before trying again what has failed `failures` times running.
pub fn backoff(failures: u32) -> Duration {
    (Duration::from_millis(25) * (1 << failures.min(7))).min(Duration::from_secs(2))
}

/// Lets all who want the same work share one run of it, which begins after they have asked.
pub struct Batches<K, T>(Shared<BTreeMap<K, Vec<oneshot::Sender<T>>>>);

impl<K: Clone + Ord + 'static, T: Clone + 'static> Batches<K, T> {
    pub fn new() -> Self {
        Self(Shared::default())
    }

    pub async fn join(&self, runtime: &Runtime, key: K, work: impl AsyncFn() -> T + 'static) -> T {
        let (table, (sender, outcome)) = (self.0.clone(), oneshot::channel());
        let running = table.with(|table| table.contains_key(&key));
        table.with(|table| table.entry(key.clone()).or_default().push(sender));
        if !running {
            runtime.spawn(async move {
                let take = || table.with(|table| table.get_mut(&key).map(std::mem::take));
                while let Some(askers) = take().filter(|askers| !askers.is_empty()) {
                    let outcome = work().await;
                    askers.into_iter().for_each(|asker| _ = asker.send(outcome.clone()));
                }
                table.with(|table| table.remove(&key));
            });
        }
        outcome.await.expect("every asker is answered")
    }
}
